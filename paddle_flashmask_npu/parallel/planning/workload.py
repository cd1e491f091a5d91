"""What a mask asks of its tokens: how much work each one is, and whose keys it needs.

A mask gives, for each key column, a few runs ``start <= row < end`` of the query rows that see it.
``mask.starts`` and ``mask.ends`` are ``[batch, heads, runs, keys]``, and a run that is not used is ``(0, 0)``.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..._core.arrays import Ints
from ...masks import FlashMask
from .token_ranges import KeySet, TokenRanges, change_points


class Needs(NamedTuple):
    """The keys that are seen from outside the Ulysses group (or single rank) that owns them."""

    by_pair: dict[tuple[int, int], KeySet]
    """For each ``(owner, reader)``, the owner's keys that the reader's queries see. Empty sets are left out."""
    by_owner: dict[int, KeySet]
    """For each owner, its keys that any other group sees."""
    held: dict[int, KeySet]
    """For each owner, all of its keys, needed or not."""


def row_work(mask: FlashMask) -> Ints:
    """Return int64 ``[tokens]``: how many keys each query sees, summed over the mask's batch rows and heads."""
    runs_starting = np.bincount(mask.starts.ravel(), minlength=mask.num_queries + 1)
    runs_ending = np.bincount(mask.ends.ravel(), minlength=mask.num_queries + 1)
    return (runs_starting - runs_ending).cumsum()[:-1]


def document_bounds(mask: FlashMask) -> Ints:
    """Return 0, each position that no visible (query, key) pair reaches across, and the number of tokens.

    Causal documents of 2 and 3 tokens give ``[0, 2, 5]``.
    """
    tokens = np.arange(mask.num_keys, dtype=np.int32)
    # The first and the last token that each key is tied to: itself, or a query that sees it.
    first_reader = np.where(mask.ends > 0, mask.starts, tokens).min(axis=(0, 1, 2))
    last_reader = mask.ends.max(axis=(0, 1, 2)) - 1
    first_tied = np.minimum(first_reader, tokens)
    last_tied = np.maximum(last_reader, tokens)

    # A bound may lie before a token if no earlier key reaches it, and no key from it onward reaches back.
    candidates = tokens[1:]
    reach_of_earlier_keys = np.maximum.accumulate(last_tied)[:-1]
    reach_of_later_keys = np.minimum.accumulate(first_tied[::-1])[::-1][1:]
    is_bound = (reach_of_earlier_keys < candidates) & (reach_of_later_keys >= candidates)
    return np.concatenate([[0], np.flatnonzero(is_bound) + 1, [len(tokens)]])


def needed_keys(mask: FlashMask, group_of_token: Ints) -> Needs:
    """Return the keys that each Ulysses group needs from each other one. ``group_of_token`` is ``[tokens]``.

    To stay linear in the tokens, it works on *segments*, which are consecutive tokens of one group, and on ranges of
    keys that the same segments see. Under a causal mask:

        token                     0    1    2    3    4
        group                     0    0    1    1    0
        segment                   0    0    1    1    2
        segments that see it    0..2 0..2 1..2 1..2 2..2

    The key ranges are {0, 1}, {2, 3} and {4}. Group 1 holds segment 1, so it needs {0, 1} from group 0.
    Group 0 holds segment 2, so it needs {2, 3} from group 1.
    """
    segment_bounds = change_points(group_of_token)
    group_of_segment = group_of_token[segment_bounds[:-1]]
    num_segments = len(group_of_segment)
    segment_of_token = np.arange(num_segments, dtype=np.int32).repeat(np.diff(segment_bounds))

    # Each run of rows as a range of segments: [all runs of a column, keys].
    run_starts = mask.starts.reshape(-1, mask.num_keys)
    run_ends = mask.ends.reshape(-1, mask.num_keys)
    first_segment = segment_of_token[run_starts]
    end_segment = np.where(run_ends > 0, segment_of_token[run_ends - 1] + 1, 0)

    # One column stands for each range of keys: [all runs of a column, key ranges].
    range_bounds = change_points(np.vstack([first_segment, end_segment, group_of_token]))
    first_keys = range_bounds[:-1]
    first_segment = first_segment.take(first_keys, axis=1).astype(np.intp)
    end_segment = end_segment.take(first_keys, axis=1)
    owner_of_range = group_of_token[first_keys]

    key_ranges = _OwnedRanges(range_bounds, owner_of_range)
    held = key_ranges.key_sets(np.ones(len(first_keys), np.bool_))
    seen_by_any_reader = np.zeros(len(first_keys), np.bool_)
    by_pair = {}
    for reader in held:
        # A run reaches the reader if the reader's next segment, from the run's first one on, lies inside the run.
        next_segment = _next_true(group_of_segment == reader)
        seen = (next_segment.take(first_segment) < end_segment).any(axis=0) & (owner_of_range != reader)
        seen_by_any_reader |= seen
        for owner, keys in key_ranges.key_sets(seen).items():
            by_pair[owner, reader] = keys
    return Needs(by_pair=by_pair, by_owner=key_ranges.key_sets(seen_by_any_reader), held=held)


def _next_true(flags: Ints) -> Ints:
    """Return, for each index up to ``len(flags)``, the first index from there on that is True, or ``len(flags)``.

    ``[False, True, False]`` gives ``[1, 1, 3, 3]``.
    """
    stops = np.append(np.flatnonzero(flags), len(flags)).astype(np.int32)
    return stops.repeat(np.diff(stops, prepend=-1))


class _OwnedRanges:
    """The key ranges ``bounds[i] .. bounds[i + 1]``, sorted once by their owners, ``owner_of_range[i]``."""

    def __init__(self, bounds: Ints, owner_of_range: Ints) -> None:
        # NumPy sorts only narrow integers in linear time.
        self._order = owner_of_range.astype(np.int16).argsort(kind="stable")
        self._lengths = np.diff(bounds).astype(np.int32)[self._order]
        self._owner_bounds = change_points(owner_of_range[self._order])
        self._owners: list[tuple[int, TokenRanges, slice]] = []
        for first, end in pairwise(self._owner_bounds.tolist()):
            indices = self._order[first:end]
            ranges = TokenRanges(starts=bounds[indices], ends=bounds[indices + 1])
            self._owners.append((int(owner_of_range[indices[0]]), ranges, slice(first, end)))

    def key_sets(self, chosen: Ints) -> dict[int, KeySet]:
        """Return each owner's keys in the ranges that the boolean ``[ranges]`` chooses. Empty sets are left out."""
        chosen = chosen.take(self._order)
        sizes = np.add.reduceat(self._lengths * chosen, self._owner_bounds[:-1], dtype=np.int32).tolist()
        return {
            owner: KeySet(ranges=ranges, chosen_bits=np.packbits(chosen[owners_part]), size=size)
            for (owner, ranges, owners_part), size in zip(self._owners, sizes, strict=True)
            if size
        }
