"""Any number of runs in a column, in memory that follows the runs that a mask really has.

`ColumnRuns` is the stored form. Work on it goes part by part, each a `RunList` of a few columns, so that temporary
arrays stay small. `collect` puts the resulting parts together again.

Here a column is an index into the flattened ``[batch, heads, keys]``.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .._core.arrays import Ints, concat_ranges

MaskShape = tuple[int, int, int, int]
"""``(batch, heads, queries, keys)``"""

MAX_TOTAL_RUNS = 2**28
"""The most runs that a mask may be given, over all its columns. They take 2 GiB."""

RUNS_AT_ONCE = 2**16
"""A part has about this many runs, so that NumPy's work on it stays in the processor's cache."""

_SAMPLED_COLUMNS = 64
_SURE_SHARES = {24: 0.09, 32: 0.17, 48: 0.38, 64: 0.75}
"""If so many of the sampled columns have a property, then this share of all do, but for a chance of 1 in 10^8."""


class RunList(NamedTuple):
    """Runs, ordered by column and then by row. Each field has one entry for each run."""

    column: Ints
    start: Ints
    end: Ints

    def take(self, choice: Ints | slice) -> "RunList":
        """Return the runs that a slice, a boolean array or an array of indices chooses."""
        return RunList(column=self.column[choice], start=self.start[choice], end=self.end[choice])


class ColumnRuns(NamedTuple):
    """The runs of all columns, end to end. A column's runs ascend, are not empty, and neither touch nor overlap.

    Three columns with the runs [0, 1) and [2, 5), with none, and with [3, 4) have the offsets ``[0, 2, 2, 3]``, the
    starts ``[0, 2, 3]`` and the ends ``[1, 5, 4]``.
    """

    offsets: Ints
    """int64 ``[columns + 1]``. Column ``c`` has the runs ``offsets[c] : offsets[c + 1]``."""
    starts: Ints
    """int32 ``[runs]``"""
    ends: Ints
    """int32 ``[runs]``"""

    def counts(self) -> Ints:
        """Return the number of runs in each column."""
        return np.diff(self.offsets)

    def between(self, first: int, end: int) -> RunList:
        """Return the runs of the columns ``first <= c < end``."""
        own = slice(self.offsets[first], self.offsets[end])
        columns = np.arange(first, end).repeat(np.diff(self.offsets[first : end + 1]))
        return RunList(column=columns, start=self.starts[own], end=self.ends[own])

    def pick(self, sources: Ints, first: int) -> RunList:
        """Return the runs of the columns ``sources``, as if those were the columns ``first``, ``first + 1``, ..."""
        counts = self.offsets[sources + 1] - self.offsets[sources]
        chosen = concat_ranges(self.offsets[sources], counts)
        columns = np.arange(first, first + len(sources)).repeat(counts)
        return RunList(column=columns, start=self.starts[chosen], end=self.ends[chosen])

    def parts(self, sources: Ints | None = None) -> Iterator[RunList]:
        """Yield all runs, a few whole columns at a time. With ``sources``, column ``c`` copies ``sources[c]``."""
        if sources is None:
            for first, end in column_groups(self.counts()):
                yield self.between(first, end)
            return
        for first, end in column_groups(self.offsets[sources + 1] - self.offsets[sources]):
            yield self.pick(sources[first:end], first)

    def first_and_last_rows(self) -> tuple[Ints, Ints]:
        """Return the start of each column's first run and the end of its last. A column with no run gives 0 and 0."""
        seen = np.flatnonzero(self.counts())
        first_start = np.zeros(len(self.offsets) - 1, np.int32)
        last_end = np.zeros_like(first_start)
        first_start[seen] = self.starts[self.offsets[seen]]
        last_end[seen] = self.ends[self.offsets[seen + 1] - 1]
        return first_start, last_end


def column_sources(shape: MaskShape, batch: int, heads: int) -> Ints:
    """Return ``[batch, heads, keys]``: the column that serves each, if a mask of this shape is broadcast to those."""
    own_batch, own_heads, _, keys = shape
    columns = np.arange(own_batch * own_heads * keys).reshape(own_batch, own_heads, keys)
    return np.broadcast_to(columns, (batch, heads, keys))


def column_groups(counts: Ints) -> Iterator[tuple[int, int]]:
    """Cut columns that have ``counts`` runs into groups of about `RUNS_AT_ONCE`, and yield each as ``(first, end)``."""
    group_of_column = (counts + 1).cumsum() // RUNS_AT_ONCE
    firsts = np.flatnonzero(np.diff(group_of_column, prepend=-1))
    return pairwise([*firsts.tolist(), len(counts)])


def collect(parts: Iterable[RunList], num_columns: int) -> ColumnRuns:
    """Store parts that come in the order of their columns, with no column in two. Raise if they have too many runs.

    Runs must not overlap. Empty ones are dropped, and those that touch are joined.
    """
    offsets = np.zeros(num_columns + 1, np.int64)
    starts = [np.zeros(0, np.int32)]
    ends = [np.zeros(0, np.int32)]
    total = 0
    for part in parts:
        runs = merge_touching(part.take(part.start < part.end))
        if not len(runs.column):
            continue
        total += len(runs.column)
        check_run_count(total)
        first_column = runs.column[0]
        offsets[first_column + 1 : runs.column[-1] + 2] = np.bincount(runs.column - first_column)
        starts.append(runs.start.astype(np.int32, copy=False))
        ends.append(runs.end.astype(np.int32, copy=False))
    return ColumnRuns(offsets=offsets.cumsum(), starts=np.concatenate(starts), ends=np.concatenate(ends))


def merge_touching(runs: RunList) -> RunList:
    """Return the runs with each that starts where the one before it ends, in the same column, joined to that one."""
    is_first = np.ones(len(runs.column), np.bool_)
    is_first[1:] = (runs.column[1:] != runs.column[:-1]) | (runs.start[1:] != runs.end[:-1])
    if is_first.all():
        return runs
    is_last = np.roll(is_first, -1)
    return RunList(column=runs.column[is_first], start=runs.start[is_first], end=runs.end[is_last])


def list_runs(starts: Ints, ends: Ints) -> ColumnRuns:
    """Return the runs of ``[batch, heads, runs, keys]`` bounds in normal form, without the unused slots."""
    starts_by_column = starts.swapaxes(2, 3)
    ends_by_column = ends.swapaxes(2, 3)
    used = ends_by_column > 0
    return ColumnRuns(
        offsets=offsets_of(np.count_nonzero(ends, axis=2).ravel()),
        starts=starts_by_column[used],
        ends=ends_by_column[used],
    )


def stack_runs(runs: ColumnRuns, shape: tuple[int, int, int]) -> tuple[Ints, Ints]:
    """Return runs as int32 starts and ends, ``[batch, heads, runs, keys]``. This undoes `list_runs`.

    ``shape`` is ``(batch, heads, keys)``. A column's unused slots hold ``(0, 0)``.
    """
    counts = runs.counts().reshape(shape)
    slots = counts.max(initial=1)
    used = np.arange(slots) < counts[..., None]
    batch, heads, keys = shape
    starts = np.zeros((batch, heads, slots, keys), np.int32)
    ends = np.zeros_like(starts)
    starts.swapaxes(2, 3)[used] = runs.starts
    ends.swapaxes(2, 3)[used] = runs.ends
    return starts, ends


def offsets_of(counts: Ints) -> Ints:
    """Return `ColumnRuns.offsets` for columns that have ``counts`` runs."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, dtype=np.int64, out=offsets[1:])
    return offsets


def check_run_count(count: int) -> None:
    """Refuse a mask that is known to need ``count`` runs, if that is over the limit."""
    if count > MAX_TOTAL_RUNS:
        raise ValueError(
            f"a FlashMask holds at most {MAX_TOTAL_RUNS:,} runs of visible rows over all its columns, and this one "
            f"needs {count:,} or more. Give it one batch row or head if they are alike, put tokens that see the same "
            "keys next to each other, or say a pattern of 128 by 128 blocks with block_mask"
        )


def check_sampled_run_count(runs_in_column: Callable[[int], int], num_columns: int) -> None:
    """Refuse at once a mask that is far over the limit, from the runs in a seeded sample of its columns.

    The estimate is a lower bound, so a few busy columns don't cause a refusal.
    """
    sample = np.random.default_rng(0).integers(num_columns, size=_SAMPLED_COLUMNS)
    counts = sorted(runs_in_column(column) for column in sample.tolist())
    check_run_count(max(int(counts[-busiest] * share * num_columns) for busiest, share in _SURE_SHARES.items()))
