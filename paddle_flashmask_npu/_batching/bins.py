"""Bin packing over a histogram of lengths.

A row is planned as a *pattern*, which gives a count for each length: ``{7: 1, 3: 2}`` is one document of 7 tokens and
two of 3. A pattern is repeated for as long as there are documents for it. So the work grows with the number of distinct
lengths, and not with the number of documents.
"""

from bisect import bisect_left, bisect_right, insort

import numpy as np

Pattern = dict[int, int]

_TOLERATED_WASTE = 1 / 512  # A row with no more than this share empty is not worth improving.
_MAX_TAKEN_BACK = 4


def fill_rows(lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Share documents out among few rows. ``lengths`` is int64 ``[documents]``, and none exceeds ``capacity``.

    Returns the document numbers, row after row, and the ``[rows + 1]`` bounds of the rows in that array. Lengths
    6 3 7 4 at a capacity of 10 give the numbers 2 1 0 3 and the bounds 0 2 4.

    Documents of equal length are used in their given order. Full-length ones come first, and empty ones join the last
    row.
    """
    # First plan the rows as slots, each of which waits for a document of a certain length.
    unplaced = Histogram(lengths[lengths > 0])
    slot_lengths: list[int] = []
    slots_per_row: list[int] = []
    while unplaced.lengths:
        pattern = plan_row(unplaced, capacity)
        repeats = unplaced.take_all(pattern)
        row = [length for length, count in pattern.items() for _ in range(count)]
        slot_lengths += row * repeats
        slots_per_row += [len(row)] * repeats

    empty_documents = len(lengths) - len(slot_lengths)
    if empty_documents:
        slot_lengths += [0] * empty_documents
        slots_per_row = slots_per_row or [0]
        slots_per_row[-1] += empty_documents

    # Sorted by length, the slots and the documents match one to one.
    slots_by_length = np.argsort(np.array(slot_lengths, np.int64), kind="stable")
    documents = np.empty(len(lengths), np.int64)
    documents[slots_by_length] = np.argsort(lengths, kind="stable")
    return documents, np.cumsum([0, *slots_per_row])


class Histogram:
    """The documents that have no row yet: their distinct lengths, ascending, and a count for each."""

    def __init__(self, lengths: np.ndarray) -> None:
        distinct, counts = np.unique(lengths, return_counts=True)
        self.lengths: list[int] = distinct.tolist()
        self.counts: dict[int, int] = dict(zip(self.lengths, counts.tolist(), strict=True))

    def longest_spare(self, limit: int, pattern: Pattern) -> int:
        """Return the longest length up to ``limit`` that has more documents than ``pattern`` uses, or 0 if none has."""
        for i in range(bisect_right(self.lengths, limit) - 1, -1, -1):
            length = self.lengths[i]
            if self.counts[length] > pattern.get(length, 0):
                return length
        return 0

    def take_all(self, pattern: Pattern) -> int:
        """Remove as many rows of ``pattern`` as there are documents for, and return their number."""
        repeats = min(self.counts[length] // count for length, count in pattern.items())
        for length, count in pattern.items():
            self.remove(length, count * repeats)
        return repeats

    def add(self, length: int) -> None:
        """Count one more document of ``length``."""
        if length not in self.counts:
            insort(self.lengths, length)
        self.counts[length] = self.counts.get(length, 0) + 1

    def remove(self, length: int, count: int) -> None:
        """Count ``count`` fewer documents of ``length``."""
        self.counts[length] -= count
        if not self.counts[length]:
            del self.counts[length]
            del self.lengths[bisect_left(self.lengths, length)]


def plan_row(unplaced: Histogram, capacity: int) -> Pattern:
    """Choose lengths from ``unplaced`` that nearly fill ``capacity`` tokens. The pattern is empty if none fits."""
    return _close_gap(_fill_longest_first(unplaced, capacity), unplaced, capacity)


def _fill_longest_first(unplaced: Histogram, capacity: int) -> Pattern:
    """Plan one row by adding the longest document that still fits, until none does."""
    pattern: Pattern = {}
    room = capacity
    limit = capacity
    while length := unplaced.longest_spare(limit, pattern):
        pattern[length] = min(unplaced.counts[length], room // length)
        room -= length * pattern[length]
        limit = min(room, length - 1)
    return pattern


def _close_gap(pattern: Pattern, unplaced: Histogram, capacity: int) -> Pattern:
    """Fill a gap that no single document fits, by trading the row's shortest few documents for others.

    At a capacity of 12, longest-first gives 6 + 5 and a gap of 1. Taking the 5 back makes room for 3 + 3.
    """
    best = pattern
    best_gap = capacity - sum(length * count for length, count in pattern.items())
    kept = pattern
    room = best_gap
    # The longest document stays: it would only be harder to fit later.
    max_taken_back = min(_MAX_TAKEN_BACK, sum(pattern.values()) - 1)
    for taken_back in range(1, max_taken_back + 1):
        if best_gap <= capacity * _TOLERATED_WASTE:
            break
        shortest = min(kept)
        kept = _add_documents(kept, shortest, -1)
        room += shortest
        for count in (taken_back, taken_back + 1):
            candidate, gap = _fill_evenly(kept, room, count, unplaced)
            if gap < best_gap:
                best = candidate
                best_gap = gap
    return best


def _fill_evenly(pattern: Pattern, room: int, count: int, unplaced: Histogram) -> tuple[Pattern, int]:
    """Add up to ``count`` documents, each near an even share of ``room``. Return the new pattern and the room left."""
    for remaining in range(count, 0, -1):
        if length := unplaced.longest_spare(room // remaining, pattern):
            pattern = _add_documents(pattern, length, 1)
            room -= length
    return pattern, room


def _add_documents(pattern: Pattern, length: int, count: int) -> Pattern:
    """Return a copy of ``pattern`` with ``count`` more documents of ``length``. A negative count removes some."""
    changed = {**pattern, length: pattern.get(length, 0) + count}
    if not changed[length]:
        del changed[length]
    return changed
