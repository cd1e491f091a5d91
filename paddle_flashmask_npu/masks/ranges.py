"""The runs of a union of rectangles, each of which may be cut at its bottom-right diagonal.

Rectangles may overlap a great deal, so listing each one's run in each of its columns could cost far more than the
answer. Instead, the columns are cut into segments at the rectangles' sides, and a segment tree joins the rectangles'
rows from its root down to the segments. Only then are segments spread out into columns.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.arrays import Ints
from .._core.checks import host_array, integer_array
from .algebra import union
from .ragged import ColumnRuns, RunList, check_run_count, collect, column_groups, offsets_of

_PITCH = 2**27
"""Nodes lie this far apart on one line. A start is between -2^24 and 2^24, so they never meet."""


class Rectangles(NamedTuple):
    """Half-open rectangles. Each field has one entry for each."""

    top: Ints
    bottom: Ints
    left: Ints
    right: Ints

    def without_empty(self) -> "Rectangles":
        """Return the rectangles that have a row and a column."""
        present = (self.top < self.bottom) & (self.left < self.right)
        return Rectangles._make(field[present] for field in self)


def checked_rectangles(row_ranges: ArrayLike, column_ranges: ArrayLike, num_queries: int, num_keys: int) -> Rectangles:
    """Check two lists of ``(start, end)``, and return the rectangles that they pair up to."""
    rows = _checked_ranges("row_ranges", row_ranges, num_queries)
    columns = _checked_ranges("column_ranges", column_ranges, num_keys)
    if len(rows) != len(columns):
        raise ValueError(f"row_ranges and column_ranges must have the same length, got {len(rows)} and {len(columns)}")
    return Rectangles(top=rows[:, 0], bottom=rows[:, 1], left=columns[:, 0], right=columns[:, 1])


def _checked_ranges(name: str, ranges: ArrayLike, size: int) -> Ints:
    """Return a list of ranges within ``0..size`` as int64 ``[ranges, 2]``."""
    array = integer_array(name, ranges).astype(np.int64)
    if array.shape == (0,):
        return array.reshape(0, 2)
    if array.ndim != 2 or array.shape[1] != 2:
        raise ValueError(f"{name} must be a list of (start, end), of shape [ranges, 2], got {list(array.shape)}")
    wrong = np.flatnonzero((array[:, 0] < 0) | (array[:, 0] > array[:, 1]) | (array[:, 1] > size))
    if wrong.size:
        raise ValueError(f"{name}[{wrong[0]}] must have 0 <= start <= end <= {size}, got {array[wrong[0]].tolist()}")
    return array


def checked_causal_flags(causal: bool | ArrayLike, count: int) -> NDArray[np.bool_]:
    """Check one flag for all rectangles, or one for each, and return them as ``[count]``."""
    flags = host_array("causal", causal)
    if flags.dtype != np.bool_ and flags.size:
        raise TypeError(f"causal must be True, False or a list of those, got {causal!r:.60}")
    if flags.shape not in ((), (count,)):
        raise ValueError(f"causal must be one flag, or one for each of {count} ranges, got shape {list(flags.shape)}")
    return np.broadcast_to(flags.astype(np.bool_), count)


def runs_of_rectangles(rectangles: Rectangles, causal: NDArray[np.bool_], num_keys: int) -> ColumnRuns:
    """Return the runs of the union of the rectangles. A causal one keeps the rows from its bottom-right diagonal on."""
    # On a rectangle's diagonal, row = column + shift. A causal rectangle is level up to the column at which its
    # diagonal meets its top, and sloped from there on.
    top, bottom, left, right = rectangles
    shift = bottom - right
    bend = np.where(causal, np.clip(top - shift, left, right), right)
    level = Rectangles(top=top, bottom=bottom, left=left, right=bend).without_empty()
    sloped = Rectangles(top=shift, bottom=bottom, left=bend, right=right).without_empty()

    segment_edges = np.unique(np.concatenate([[0, num_keys], left, bend, right]))
    level_runs = _segment_runs(level, segment_edges, slope=0)
    sloped_runs = _segment_runs(sloped, segment_edges, slope=1)
    segment_of_column = np.arange(len(segment_edges) - 1).repeat(np.diff(segment_edges))

    def parts() -> Iterator[RunList]:
        counts = level_runs.counts() + sloped_runs.counts()
        for first, end in column_groups(counts[segment_of_column]):
            segments = segment_of_column[first:end]
            shifts = sloped_runs.pick(segments, first)
            yield union(level_runs.pick(segments, first), shifts._replace(start=shifts.start + shifts.column))

    return collect(parts(), num_keys)


def _segment_runs(rectangles: Rectangles, segment_edges: Ints, slope: int) -> ColumnRuns:
    """Return the joined runs of each segment. In column ``j``, a rectangle's run starts at ``top + slope * j``.

    Node ``n`` of height ``h`` covers the segments from ``n * 2**h`` to ``(n + 1) * 2**h``. Its runs are its parent's,
    joined with those of the rectangles that cover it but not its parent. Three segments and two rectangles::

        rectangle           segments   nodes (height, n)
        rows [0, 2)         [0, 3)     (1, 0) and (0, 2)
        rows [2, 5)         [1, 2)     (0, 1)

    Node (1, 0) hands [0, 2) down to segments 0 and 1. Segment 1 joins it with its own [2, 5) to [0, 5).
    """
    num_segments = len(segment_edges) - 1
    nothing = np.zeros(0, np.int64)
    runs = RunList(column=nothing, start=nothing, end=nothing)  # In this function, "column" holds a node.
    for height, own in reversed(list(enumerate(_covering_nodes(rectangles, segment_edges)))):
        runs = RunList(
            column=np.concatenate([2 * runs.column, 2 * runs.column + 1, own.column]),
            start=np.concatenate([runs.start, runs.start, own.start]),
            end=np.concatenate([runs.end, runs.end, own.end]),
        )
        node_edges = segment_edges[:: 2**height]
        runs = _join_in_nodes(runs, start_moves=slope * (node_edges[1:] - 1))
        check_run_count(int(np.diff(node_edges)[runs.column].sum()))
    counts = np.bincount(runs.column, minlength=num_segments)
    return ColumnRuns(offsets=offsets_of(counts), starts=runs.start, ends=runs.end)


def _covering_nodes(rectangles: Rectangles, segment_edges: Ints) -> Iterator[RunList]:
    """Yield, for each height from 0 up, the nodes that a rectangle covers without their parent, with its rows."""
    first = segment_edges.searchsorted(rectangles.left)
    end = segment_edges.searchsorted(rectangles.right)
    while (first < end).any():
        at_left = np.flatnonzero((first < end) & (first % 2 == 1))
        at_right = np.flatnonzero((first < end) & (end % 2 == 1))
        owners = np.concatenate([at_left, at_right])
        nodes = np.concatenate([first[at_left], end[at_right] - 1])
        yield RunList(column=nodes, start=rectangles.top[owners], end=rectangles.bottom[owners])
        first = (first + 1) // 2
        end = end // 2


def _join_in_nodes(runs: RunList, start_moves: Ints) -> RunList:
    """Sort runs, and join those of one node that touch even when their starts move down by the node's amount."""
    runs = runs.take(np.argsort(runs.column * _PITCH + runs.start, kind="stable"))
    origins = runs.column * _PITCH
    reached = np.maximum.accumulate(origins + runs.end)
    is_first = np.ones(len(origins), np.bool_)
    is_first[1:] = (origins + runs.start + start_moves[runs.column])[1:] > reached[:-1]
    is_last = np.roll(is_first, -1)
    return RunList(column=runs.column[is_first], start=runs.start[is_first], end=(reached - origins)[is_last])
