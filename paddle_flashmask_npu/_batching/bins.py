"""Bin packing over a histogram of lengths.

A row is a *pattern*, a count for each length. A pattern is repeated as often as the stock allows, so the work follows
the number of distinct lengths and not the number of documents.
"""

from bisect import bisect_left, bisect_right

import numpy as np

Pattern = dict[int, int]

_TOLERATED_WASTE = 1 / 512
_MOST_TAKEN_BACK = 4


def fill_rows(lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Share out ``lengths`` (int64 ``[documents]``, each at most ``capacity``) among few rows.

    Returns the document numbers row after row, and the ``[rows + 1]`` bounds of the rows in that array. Documents of
    equal length are used in their given order, full-length ones come first, and empty ones join the last row.
    """
    stock = _Stock(lengths[lengths > 0])
    slots: list[int] = []
    row_sizes = [0]
    while stock.lengths:
        row = _tighten(_longest_first(stock, capacity), stock, capacity)
        repeats = stock.remove(row)
        row_lengths = [length for length, count in row.items() for _ in range(count)]
        slots += row_lengths * repeats
        row_sizes += [len(row_lengths)] * repeats
    if empty := len(lengths) - len(slots):
        slots += [0] * empty
        row_sizes.append(empty + (row_sizes.pop() if len(row_sizes) > 1 else 0))
    documents = np.empty(len(lengths), np.int64)
    documents[np.argsort(np.array(slots, np.int64), kind="stable")] = np.argsort(lengths, kind="stable")
    return documents, np.cumsum(row_sizes)


class _Stock:
    """The documents that have no row yet: their distinct lengths, ascending, and a count for each."""

    def __init__(self, lengths: np.ndarray) -> None:
        distinct, counts = np.unique(lengths, return_counts=True)
        self.lengths: list[int] = distinct.tolist()
        self.counts: Pattern = dict(zip(self.lengths, counts.tolist(), strict=True))

    def longest(self, room: int, row: Pattern) -> int:
        """The longest length up to ``room`` that ``row`` has not used up, or 0."""
        for place in range(bisect_right(self.lengths, room) - 1, -1, -1):
            length = self.lengths[place]
            if self.counts[length] > row.get(length, 0):
                return length
        return 0

    def remove(self, row: Pattern) -> int:
        """Take out as many copies of ``row`` as there are documents for, and say how many."""
        repeats = min(self.counts[length] // count for length, count in row.items())
        for length, count in row.items():
            self.counts[length] -= count * repeats
            if not self.counts[length]:
                del self.lengths[bisect_left(self.lengths, length)]
        return repeats


def _longest_first(stock: _Stock, room: int) -> Pattern:
    row: Pattern = {}
    limit = room
    while length := stock.longest(limit, row):
        row[length] = min(stock.counts[length], room // length)
        room -= length * row[length]
        limit = min(room, length - 1)
    return row


def _tighten(row: Pattern, stock: _Stock, capacity: int) -> Pattern:
    """Close a gap that no single document fits, by trading the row's last few documents for more, shorter ones."""
    gap = capacity - sum(length * count for length, count in row.items())
    best, kept, room = row, dict(row), gap
    # The longest document stays: it would only be harder to place later.
    for taken_back in range(1, min(_MOST_TAKEN_BACK, sum(row.values()) - 1) + 1):
        if gap <= capacity * _TOLERATED_WASTE:
            break
        shortest = min(kept)
        room += shortest
        kept = {length: count for length, count in _changed(kept, shortest, -1).items() if count}
        for count in (taken_back, taken_back + 1):
            candidate, left = _refill(kept, room, count, stock)
            if left < gap:
                best, gap = candidate, left
    return best


def _refill(row: Pattern, room: int, count: int, stock: _Stock) -> tuple[Pattern, int]:
    """Add up to ``count`` documents, each near an even share of the room. Returns the row and the room left."""
    for remaining in range(count, 0, -1):
        if length := stock.longest(room // remaining, row):
            row, room = _changed(row, length, 1), room - length
    return row, room


def _changed(row: Pattern, length: int, change: int) -> Pattern:
    return {**row, length: row.get(length, 0) + change}
