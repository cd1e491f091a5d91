"""The intersection, union and complement of runs.

Each puts all columns end to end on one line, and sorts the starts and the ends of the runs on their own. Then the
points that lie in two runs or more are those from start ``n + 1`` to end ``n``, and the points in no run are those
from end ``n`` to start ``n + 1``::

    runs     [0, 3) and [2, 5) and [7, 8)
    starts    0  2  7
    ends      3  5  8
    twice    [2, 3)       since 2 < 3
    gap      [5, 7)       since 7 > 5
"""

from collections.abc import Callable, Iterator

import numpy as np

from .._core.arrays import Ints
from .ragged import ColumnRuns, MaskShape, RunList, collect, column_groups, column_sources

_ROW_BITS = 32
"""A point on the line is a column in its high bits, and a row in this many low bits."""


Operation = Callable[[RunList, RunList], RunList]
"""`intersection` or `union`."""


def combine(
    operation: Operation, first: ColumnRuns, first_shape: MaskShape, second: ColumnRuns, second_shape: MaskShape
) -> tuple[ColumnRuns, MaskShape]:
    """Return the runs and the shape that an operation makes of two masks, whose batch rows and heads broadcast."""
    sizes = list(zip(first_shape[:2], second_shape[:2], strict=True))
    if first_shape[2:] != second_shape[2:] or any(min(pair) not in (1, max(pair)) for pair in sizes):
        raise ValueError(
            "masks that & or | combine must have the same queries and keys, and batch sizes and head counts that are "
            f"equal or 1, got the shapes {list(first_shape)} and {list(second_shape)}"
        )
    batch, heads = map(max, sizes)
    first_sources = column_sources(first_shape, batch, heads).ravel()
    second_sources = column_sources(second_shape, batch, heads).ravel()
    counts = first.counts()[first_sources] + second.counts()[second_sources]

    def parts() -> Iterator[RunList]:
        for start, end in column_groups(counts):
            yield operation(first.pick(first_sources[start:end], start), second.pick(second_sources[start:end], start))

    return collect(parts(), len(counts)), (batch, heads, *first_shape[2:])


def invert(runs: ColumnRuns, num_rows: int) -> ColumnRuns:
    """Return the runs of the rows that lie in none of the given runs."""
    counts = runs.counts()
    parts = (_gaps(runs.between(first, end), np.arange(first, end), num_rows) for first, end in column_groups(counts))
    return collect(parts, len(counts))


def intersection(first: RunList, second: RunList) -> RunList:
    """Return the rows that lie in both lists. In each list, runs must not overlap."""
    starts, ends = _sorted_bounds(first, second)
    twice = np.flatnonzero(starts[1:] < ends[:-1])
    return _off_line(starts[twice + 1], ends[twice])


def union(first: RunList, second: RunList) -> RunList:
    """Return the rows that lie in either list. Runs may overlap, but must not be empty."""
    starts, ends = _sorted_bounds(first, second)
    after_gap = np.ones(len(starts), np.bool_)
    after_gap[1:] = starts[1:] > ends[:-1]
    before_gap = np.roll(after_gap, -1)
    return _off_line(starts[after_gap], ends[before_gap])


def _gaps(runs: RunList, columns: Ints, num_rows: int) -> RunList:
    """Return the rows of the given columns that lie in none of their runs. Some resulting runs may be empty."""
    # A gap starts at a column's top or at a run's end, and ends at a run's start or at the column's bottom.
    reversed_runs = RunList(column=runs.column, start=runs.end, end=runs.start)
    whole_columns = RunList(column=columns, start=np.zeros_like(columns), end=np.full_like(columns, num_rows))
    return _off_line(*_sorted_bounds(reversed_runs, whole_columns))


def _sorted_bounds(first: RunList, second: RunList) -> tuple[Ints, Ints]:
    """Return all starts and all ends of two lists as points on the line, each sorted."""
    origins = np.concatenate([first.column, second.column], dtype=np.int64) << _ROW_BITS
    starts = origins + np.concatenate([first.start, second.start])
    ends = origins + np.concatenate([first.end, second.end])
    # The stable sort finds the two sorted halves, and merges them in linear time.
    return np.sort(starts, kind="stable"), np.sort(ends, kind="stable")


def _off_line(starts: Ints, ends: Ints) -> RunList:
    """Return intervals of the line as runs."""
    row_bits = 2**_ROW_BITS - 1
    return RunList(column=starts >> _ROW_BITS, start=starts & row_bits, end=ends & row_bits)
