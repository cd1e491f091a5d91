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
    if order is not None:
        work = work[order]
    line = _Line(work, document_bounds)
    remaining_work = work.sum()
    group_of_token = np.empty(len(work), np.int16)
    sizes = group_sizes[group_sizes > 0].tolist()
    for group, size in enumerate(sizes):
        light_end, heavy_end = line.ends(size)
        light_tokens = light_end.positions()
        heavy_tokens = heavy_end.positions()
        fair_share = remaining_work / (len(sizes) - group)
        num_light = _count_light_tokens(work[light_tokens], work[heavy_tokens], light_end, heavy_end, fair_share)

        tokens = np.concatenate([light_tokens[:num_light], heavy_tokens[num_light:]])
        group_of_token[tokens if order is None else order[tokens]] = group
        remaining_work -= work[tokens].sum()
        line.remove(num_light, size - num_light)
    return group_of_token


class _Line:
    """The documents that are not yet placed, from the least work a token to the most. Only its ends are ever read."""

    def __init__(self, work: Ints, document_bounds: Ints) -> None:
        self._work = work
        mean_work = np.add.reduceat(work, document_bounds[:-1]) / np.diff(document_bounds)
        light_to_heavy = mean_work.argsort(kind="stable")
        # The line is the part from _first up to _end of these three arrays.
        self._starts = document_bounds[:-1][light_to_heavy]
        self._ends = document_bounds[1:][light_to_heavy]
        self._mean_work = mean_work[light_to_heavy]
        self._first = 0
        self._end = len(mean_work)

    def ends(self, size: int) -> tuple[TokenRanges, TokenRanges]:
        """Return the first ``size`` tokens and the last ``size``, with one range for each document."""
        light = self._documents(self._first, self._first + self._reach(size, from_heavy_end=False)[0] + 1)
        heavy = self._documents(self._end - self._reach(size, from_heavy_end=True)[0] - 1, self._end)
        return _part_of_line(light, 0, size), _part_of_line(heavy, heavy.size - size, heavy.size)

    def remove(self, num_light: int, num_heavy: int) -> None:
        """Take tokens off both ends. What is left of a cut document moves to where its own mean work belongs."""
        whole, light_cut = self._reach(num_light, from_heavy_end=False)
        self._first += whole
        if light_cut:
            self._starts[self._first] += light_cut
        whole, heavy_cut = self._reach(num_heavy, from_heavy_end=True)
        self._end -= whole
        if heavy_cut:
            self._ends[self._end - 1] -= heavy_cut

        remainders = []
        if light_cut and self._first < self._end:
            remainders.append((self._starts[self._first], self._ends[self._first], False))
            self._first += 1
        if heavy_cut and self._first < self._end:
            self._end -= 1
            remainders.append((self._starts[self._end], self._ends[self._end], True))
        for start, end, after_equals in remainders:
            self._insert(start, end, after_equals)

    def _documents(self, first: int, end: int) -> TokenRanges:
        """Return the documents ``first <= i < end`` of the arrays, as far as they are on the line."""
        part = slice(max(first, self._first), min(end, self._end))
        return TokenRanges(starts=self._starts[part], ends=self._ends[part])

    def _reach(self, tokens: int, *, from_heavy_end: bool) -> tuple[int, int]:
        """Return how many whole documents that many tokens from one end cover, and how many tokens of the next."""
        count = DOCUMENTS_PER_GROUP
        while True:
            if from_heavy_end:
                lengths = self._documents(self._end - count, self._end).lengths[::-1]
            else:
                lengths = self._documents(self._first, self._first + count).lengths
            tokens_before = np.append(0, lengths.cumsum())
            if tokens_before[-1] >= tokens:
                whole = int(tokens_before.searchsorted(tokens, side="right")) - 1
                return whole, tokens - int(tokens_before[whole])
            count *= 2

    def _insert(self, start: int, end: int, after_equals: bool) -> None:
        """Put a document on the line. The documents on its shorter side move over, if there is room on that side."""
        mean_work = self._work[start:end].sum() / (end - start)
        on_line = self._mean_work[self._first : self._end]
        index = self._first + int(on_line.searchsorted(mean_work, side="right" if after_equals else "left"))
        is_near_light_end = index - self._first < self._end - index
        if self._end == len(self._starts) or (is_near_light_end and self._first > 0):
            moved = slice(self._first, index)
            target = slice(self._first - 1, index - 1)
            self._first -= 1
            index -= 1
        else:
            moved = slice(index, self._end)
            target = slice(index + 1, self._end + 1)
            self._end += 1
        for array, value in ((self._starts, start), (self._ends, end), (self._mean_work, mean_work)):
            array[target] = array[moved]
            array[index] = value


def _count_light_tokens(
    light_work: Ints, heavy_work: Ints, light_end: TokenRanges, heavy_end: TokenRanges, fair_share: float
) -> int:
    """Return the ``n`` for which a group should take the first ``n`` of ``light_end``, and ``heavy_end`` from ``n`` on.

    Both ends hold one group's worth of tokens, one range for each document, and the two arrays give those tokens' work.
    Among the counts whose work is close to ``fair_share``, it picks those that cut the fewest documents, and among them
    the closest.
    """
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


def _lightest_first(work: Ints, document_bounds: Ints, chunk_size: int) -> Ints | None:
    """Return all tokens, with each document's chunks sorted by their mean work, or None if no token moves.

    The work in a causal document or a causal window never falls, so those keep their order.
    """
    chunk_bounds = np.union1d(document_bounds, np.arange(0, len(work), chunk_size))
    starts = chunk_bounds[:-1]
    ends = chunk_bounds[1:]
    mean_work = np.add.reduceat(work, starts) / (ends - starts)
    document_of_chunk = document_bounds.searchsorted(starts, side="right")
    order = np.lexsort((mean_work, document_of_chunk))
    if (np.diff(order) > 0).all():
        return None
    return TokenRanges(starts=starts[order], ends=ends[order]).positions()
