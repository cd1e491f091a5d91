"""Cutting a mask's runs to a sliding window, whose distances are counted in columns or in position ids."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from .._core.arrays import Ints
from .._core.checks import MAX_TOKENS, check_int, integer_array
from . import ragged
from .intervals import Run, diagonal_rows
from .ragged import ColumnRuns, MaskShape, RunList

Window = int | tuple[int | None, int | None]

POSITION_RANGE = 2**32
"""Position ids fit in int32, so no two are this far apart."""

_RUNS_AT_ONCE = 2**17
"""`_PositionWindow` works on about this many runs at a time, or on one column's, which bounds its memory."""


def window_sides(size: Window | None, widest: int = MAX_TOKENS) -> tuple[int, int]:
    """Check a window's size and return it as ``(left, right)``. An open side becomes ``widest``, and none is wider."""
    sides = size if isinstance(size, (tuple, list)) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"window_size must be an integer or (left, right), got {size!r}")
    left, right = (widest if side is None else check_int("window_size", side, minimum=-math.inf) for side in sides)
    if min(left, right) < 0:
        raise ValueError(f"window_size must be at least 0 on each side, or None to leave one open, got {size!r}")
    return min(left, widest), min(right, widest)


def cut_to_column_window(runs: Iterable[Run], sides: tuple[int, int], num_queries: int, num_keys: int) -> list[Run]:
    """Return the runs without the rows that lie outside a ``(left, right)`` window around the diagonal."""
    left, right = sides
    window_start = diagonal_rows(num_queries, num_keys, shift=-right)
    window_end = diagonal_rows(num_queries, num_keys, shift=left + 1)
    return [(np.maximum(start, window_start), np.minimum(end, window_end)) for start, end in runs]


def cut_many_to_column_window(runs: ColumnRuns, sides: tuple[int, int], num_queries: int, num_keys: int) -> ColumnRuns:
    """Do what `cut_to_column_window` does, for a mask with any number of runs in a column."""
    [(window_start, window_end)] = cut_to_column_window([(0, num_queries)], sides, num_queries, num_keys)

    def cut(part: RunList) -> RunList:
        key = part.column % num_keys
        start = np.maximum(part.start, np.take(window_start, key))
        end = np.minimum(part.end, np.take(window_end, key))
        return RunList(column=part.column, start=start, end=end)

    return ragged.collect(map(cut, runs.parts()), len(runs.offsets) - 1)


def checked_position_ids(positions: ArrayLike, mask_shape: MaskShape) -> Ints:
    """Check the position ids of a mask's keys, and return them as int32 ``[batch or 1, keys]``."""
    batch, _, queries, keys = mask_shape
    array = integer_array("positions", positions)
    if array.ndim not in (1, 2) or array.shape[-1] != keys or 0 in array.shape[:-1]:
        raise ValueError(
            f"positions must be [keys] or [batch, keys] with the mask's {keys} keys, got {list(array.shape)}"
        )
    array = np.atleast_2d(array)
    if batch != 1 and len(array) not in (1, batch):
        raise ValueError(f"positions must have 1 batch row or the mask's {batch}, got {len(array)}")
    if queries > keys:
        raise ValueError(
            f"positions are the keys' and the queries take the last of them, so the mask needs at least as many keys "
            f"as queries; got {queries} queries and {keys} keys. Slice off the first rows, or leave positions out"
        )
    narrow = array.astype(np.int32)
    if (narrow != array).any():
        raise ValueError(f"positions must fit in int32, got {array[narrow != array][0]}")
    return narrow


def cut_to_position_window(
    runs: ColumnRuns, shape: MaskShape, sides: tuple[int, int], position_ids: Ints
) -> ColumnRuns:
    """Keep row ``i`` of column ``j`` only if ``position[i] - left <= position[j] <= position[i] + right``.

    Args:
        runs: The mask's runs. They may have one batch row, which then serves all.
        shape: The result's ``(batch, heads, queries, keys)``.
        sides: ``(left, right)``.
        position_ids: ``[batch or 1, keys]``. The rows have the last ``queries`` of them.
    """
    batch, heads, queries, keys = shape
    sources = np.resize(np.arange(len(runs.offsets) - 1), batch * heads * keys)
    window = _PositionWindow(np.broadcast_to(position_ids, (batch, keys)).astype(np.int64), sides, heads, queries)

    def cut(parts: Iterable[RunList]) -> Iterator[RunList]:
        # The batch rows lie end to end while the window is cut, as if they were one sequence.
        for part in parts:
            for result in window.cut(_moved_down(part, heads * keys, queries)):
                yield _moved_down(result, heads * keys, -queries)

    def runs_in_column(column: int) -> int:
        own_runs = runs.pick(sources[column : column + 1], column)
        return sum(len(ragged.merge_touching(result).column) for result in cut([own_runs]))

    if window.num_ramps * heads * keys > ragged.MAX_TOTAL_RUNS:
        ragged.check_sampled_run_count(runs_in_column, len(sources))
    return ragged.collect(cut(runs.parts(sources)), len(sources))


def _moved_down(runs: RunList, columns_per_batch_row: int, rows: int) -> RunList:
    """Return the runs, each moved down by ``rows`` times the number of its batch row."""
    shift = runs.column // columns_per_batch_row * rows
    return RunList(column=runs.column, start=runs.start + shift, end=runs.end + shift)


class _PositionWindow:
    """Cuts runs to the rows whose position lies in their column's window.

    A ramp is a longest sequence of rows whose positions never fall, such as a document or an answer. Within one ramp,
    the rows in a window are consecutive, and a binary search finds them. A run that crosses several ramps is kept or
    dropped as it is, if all their positions are inside the window or all lie to one side of it. Otherwise it is halved.

    A prompt of two tokens with two answers, and ``left = 1``::

        row         0  1  2  3  4  5
        position    0  1  2  3  2  3
        ramp        0  0  0  0  1  1

    Column 1 has the run [1, 6), and its window holds positions 1 and 2. The run is halved into [1, 4) and [4, 6), and
    those are cut to [1, 3) and [4, 5).
    """

    def __init__(self, position_ids: Ints, sides: tuple[int, int], heads: int, num_queries: int) -> None:
        _, keys = position_ids.shape
        self._left, self._right = sides
        self._column_positions = position_ids.repeat(heads, axis=0).ravel()

        row_positions = position_ids[:, keys - num_queries :].ravel()
        starts_ramp = np.diff(row_positions, prepend=POSITION_RANGE) < 0
        self._ramp_of_row = starts_ramp.cumsum() - 1
        self._ramp_starts = np.flatnonzero(starts_ramp)
        self.num_ramps = len(self._ramp_starts)
        # Each ramp is lifted above the one before, so that one binary search serves them all.
        self._lifted_positions = row_positions + self._ramp_of_row * POSITION_RANGE
        self._lowest = _RangeTable(row_positions[starts_ramp], np.minimum)
        self._highest = _RangeTable(row_positions[np.roll(starts_ramp, -1)], np.maximum)

    def cut(self, runs: RunList) -> Iterator[RunList]:
        """Yield what is left of the runs in the window, a few whole columns at a time. Some results may touch."""
        while len(runs.column) <= _RUNS_AT_ONCE or runs.column[0] == runs.column[-1]:
            runs, undecided = self._trim(runs)
            if not undecided.any():
                yield runs
                return
            runs = self._halve(runs, undecided)

        middle = runs.column.searchsorted((runs.column[0] + runs.column[-1]) // 2, side="right")
        yield from self.cut(runs.take(slice(middle)))
        yield from self.cut(runs.take(slice(middle, None)))

    def _trim(self, runs: RunList) -> tuple[RunList, Ints]:
        """Cut off what is surely outside the window. Return the rest, and which of those runs may hold more of it."""
        window_low = self._column_positions[runs.column] - self._right
        window_high = self._column_positions[runs.column] + self._left
        first_ramp = self._ramp_of_row[runs.start]
        last_ramp = self._ramp_of_row[runs.end - 1]

        in_one_ramp = first_ramp == last_ramp
        lift = first_ramp * POSITION_RANGE
        window_start = self._lifted_positions.searchsorted(window_low + lift, side="left")
        window_end = self._lifted_positions.searchsorted(window_high + lift, side="right")
        start = np.where(in_one_ramp, np.maximum(runs.start, window_start), runs.start)
        end = np.where(in_one_ramp, np.minimum(runs.end, window_end), runs.end)

        lowest = self._lowest.between(first_ramp, last_ramp)
        highest = self._highest.between(first_ramp, last_ramp)
        all_inside = (window_low <= lowest) & (highest <= window_high)
        all_outside = (highest < window_low) | (window_high < lowest)
        kept = (start < end) & ~all_outside
        undecided = ~in_one_ramp & ~all_inside
        return RunList(column=runs.column, start=start, end=end).take(kept), undecided[kept]

    def _halve(self, runs: RunList, chosen: Ints) -> RunList:
        """Return the runs, with each chosen one cut in two at the start of its middle ramp."""
        first_ramp = self._ramp_of_row[runs.start[chosen]]
        last_ramp = self._ramp_of_row[runs.end[chosen] - 1]
        middle_rows = self._ramp_starts[(first_ramp + last_ramp + 1) // 2]
        copies = 1 + chosen
        halved = runs.take(np.arange(len(chosen)).repeat(copies))
        second_halves = copies.cumsum()[chosen] - 1
        halved.end[second_halves - 1] = middle_rows
        halved.start[second_halves] = middle_rows
        return halved


class _RangeTable:
    """Gives the minimum or the maximum of any range of an array in constant time. It is known as a sparse table."""

    def __init__(self, values: Ints, extreme: np.ufunc) -> None:
        self._extreme = extreme
        # _table[level, i] is the extreme of values[i : i + 2**level].
        levels = max(len(values).bit_length(), 1)
        self._table = np.tile(values.astype(np.int32), (levels, 1))
        for level in range(1, levels):
            half = 2 ** (level - 1)
            below = self._table[level - 1]
            self._table[level, :-half] = extreme(below[:-half], below[half:])

    def between(self, first: Ints, last: Ints) -> Ints:
        """Return the extreme of ``values[first : last + 1]``, from two ranges of a power of two that cover it."""
        level = np.log2(last - first + 1).astype(np.int64)
        return self._extreme(self._table[level, first], self._table[level, last + 1 - 2**level])
