"""The adaptive placement: every Ulysses group (or single rank) gets equal tokens and equal work, and few cuts.

The documents that are not yet placed lie on one line, from the least work a token to the most. Each group in turn
takes tokens from both ends of the line, in the proportion that gives it a fair share of the work. The heavy end is the
tail of the heaviest document, so that document goes to as few groups as possible. The light end is short documents,
which are taken uncut.

For example, take causal documents of 1, 1 and 4 tokens, and two groups of three tokens:

    work of each token    1 | 1 | 1 2 3 4      a fair share is 12 / 2 = 6
    group                 0 | 0 | 1 1 1 0      group 0 takes two light tokens and one heavy one
"""

import numpy as np

from ..._core.arrays import Ints
from .token_ranges import TokenRanges, change_points

WORK_SLACK = 0.01
"""How far a group's work may be from its share, as a fraction of it, if that saves cutting a document."""
CHUNKS_PER_GROUP = 16
"""Inside a document, tokens are sorted by work in chunks. This many chunks make one group's tokens."""
DOCUMENTS_PER_GROUP = 256
"""Documents so short that more than this many fit in a group are joined, which bounds the planning time."""


def balanced_groups(work: Ints, document_bounds: Ints, group_sizes: Ints) -> Ints:
    """Return each token's group, as int16 ``[tokens]``.

    Args:
        work: ``[tokens]``, the number of keys that each query sees.
        document_bounds: ``[documents + 1]``, from 0 to the number of tokens.
        group_sizes: ``[groups]``, how many tokens each group must get, largest first.
    """
    largest = int(group_sizes[0])
    document_bounds = _join_short_documents(document_bounds, spacing=max(largest // DOCUMENTS_PER_GROUP, 1))
    order = _lightest_first(work, document_bounds, chunk_size=max(largest // CHUNKS_PER_GROUP, 1))

    # From here on, a token is known by its index in that order. Documents keep their bounds.
    work = work[order]
    work_before = np.append(0, work.cumsum())
    unplaced = TokenRanges(starts=document_bounds[:-1], ends=document_bounds[1:])
    group_of_token = np.empty(len(work), np.int16)
    for group, size in enumerate(group_sizes[group_sizes > 0].tolist()):
        document_work = work_before[unplaced.ends] - work_before[unplaced.starts]
        light_to_heavy = (document_work / unplaced.lengths).argsort(kind="stable")
        line = TokenRanges(starts=unplaced.starts[light_to_heavy], ends=unplaced.ends[light_to_heavy])

        light_end = _part_of_line(line, 0, size)
        heavy_end = _part_of_line(line, line.size - size, line.size)
        fair_share = document_work.sum() / np.count_nonzero(group_sizes[group:])
        num_light = _count_light_tokens(work, light_end, heavy_end, fair_share)
        num_heavy = size - num_light

        group_of_token[order[light_end.positions()[:num_light]]] = group
        group_of_token[order[heavy_end.positions()[num_light:]]] = group
        unplaced = _part_of_line(line, num_light, line.size - num_heavy)
    return group_of_token


def _count_light_tokens(work: Ints, light_end: TokenRanges, heavy_end: TokenRanges, fair_share: float) -> int:
    """Return the ``n`` for which a group should take the first ``n`` of ``light_end``, and ``heavy_end`` from ``n`` on.

    Both ends hold one group's worth of tokens, one range for each document. Among the counts whose work is close to
    ``fair_share``, it picks those that cut the fewest documents, and among them the closest.
    """
    light_work = work[light_end.positions()]
    heavy_work = work[heavy_end.positions()]
    # Each array below has one entry for each count, from 0 to the group's size.
    group_work = heavy_work.sum() + np.append(0, (light_work - heavy_work).cumsum())
    error = np.abs(group_work - fair_share)

    # A count cuts a document at each end, unless it falls on a bound there, or takes nothing from that end.
    cuts = np.full(len(error), 2)
    for end in (light_end, heavy_end):
        cuts[end.lengths.cumsum()[:-1]] -= 1
    cuts[[0, -1]] = 1

    is_fair = error <= max(WORK_SLACK * fair_share, error.min())
    is_candidate = is_fair & (cuts == cuts[is_fair].min())
    return int(np.where(is_candidate, error, np.inf).argmin())


def _part_of_line(line: TokenRanges, first: int, end: int) -> TokenRanges:
    """Return ``line.positions()[first:end]``, as ranges."""
    lengths = line.lengths
    tokens_before = lengths.cumsum() - lengths
    starts = line.starts + np.clip(first - tokens_before, 0, lengths)
    ends = line.starts + np.clip(end - tokens_before, 0, lengths)
    has_tokens = starts < ends
    return TokenRanges(starts=starts[has_tokens], ends=ends[has_tokens])


def _join_short_documents(document_bounds: Ints, spacing: int) -> Ints:
    """Return only the first and the last bound within every ``spacing`` tokens.

    With a spacing of 4, ``[0, 1, 2, 3, 9]`` becomes ``[0, 3, 9]``.
    """
    edges = change_points(document_bounds // spacing)
    first_bounds = document_bounds[edges[:-1]]
    last_bounds = document_bounds[edges[1:] - 1]
    return np.union1d(first_bounds, last_bounds)


def _lightest_first(work: Ints, document_bounds: Ints, chunk_size: int) -> Ints:
    """Return all tokens, with each document's chunks sorted by their mean work.

    The work in a causal document or a causal window never falls, so those keep their order.
    """
    chunk_bounds = np.union1d(document_bounds, np.arange(0, len(work), chunk_size))
    starts = chunk_bounds[:-1]
    ends = chunk_bounds[1:]
    mean_work = np.add.reduceat(work, starts) / (ends - starts)
    document_of_chunk = document_bounds.searchsorted(starts, side="right")
    order = np.lexsort((mean_work, document_of_chunk))
    return TokenRanges(starts=starts[order], ends=ends[order]).positions()
