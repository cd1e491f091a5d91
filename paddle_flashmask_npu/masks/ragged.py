"""A mask's runs as one flat list, whose size follows the runs that the mask really has."""

from typing import NamedTuple

import numpy as np

from .._core.arrays import Ints, concat_ranges


class RunList(NamedTuple):
    """Runs that are not empty, ordered by column and then by row. Each field has one entry for each run."""

    column: Ints
    """The run's column, as an index into the flattened ``[batch, heads, keys]``."""
    start: Ints
    end: Ints

    def take(self, choice: Ints | slice) -> "RunList":
        """Return the runs that a slice, a boolean array or an array of indices chooses."""
        return RunList(column=self.column[choice], start=self.start[choice], end=self.end[choice])


def list_runs(starts: Ints, ends: Ints) -> RunList:
    """Return the runs of ``[batch, heads, runs, keys]`` bounds as a list."""
    slots = starts.shape[2]
    flat_starts = starts.swapaxes(2, 3).ravel()
    flat_ends = ends.swapaxes(2, 3).ravel()
    used = np.flatnonzero(flat_starts < flat_ends)
    return RunList(column=used // slots, start=flat_starts[used], end=flat_ends[used])


def stack_runs(runs: RunList, shape: tuple[int, int, int]) -> tuple[Ints, Ints]:
    """Return listed runs as int32 starts and ends, ``[batch, heads, runs, keys]``. This undoes `list_runs`.

    ``shape`` is ``(batch, heads, keys)``. A column's unused slots hold ``(0, 0)``.
    """
    batch, heads, keys = shape
    counts = np.bincount(runs.column)
    slots = counts.max(initial=1)
    slot = concat_ranges(0, counts)
    bounds = np.zeros((2, batch * heads * keys, slots), np.int32)
    bounds[0, runs.column, slot] = runs.start
    bounds[1, runs.column, slot] = runs.end
    starts, ends = bounds.reshape(2, batch, heads, keys, slots).swapaxes(3, 4)
    return starts, ends


def merge_touching(runs: RunList) -> RunList:
    """Return the runs with each that starts where the one before it ends, in the same column, joined to that one."""
    is_first = np.ones(len(runs.column), np.bool_)
    is_first[1:] = (runs.column[1:] != runs.column[:-1]) | (runs.start[1:] != runs.end[:-1])
    is_last = np.roll(is_first, -1)
    return RunList(column=runs.column[is_first], start=runs.start[is_first], end=runs.end[is_last])
