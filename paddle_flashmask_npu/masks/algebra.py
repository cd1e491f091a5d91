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

import numpy as np

from .._core.arrays import Ints
from .ragged import RunList

_ROW_BITS = 32
"""A point on the line is a column in its high bits, and a row in this many low bits."""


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


def complement(runs: RunList, columns: Ints, num_rows: int) -> RunList:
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
