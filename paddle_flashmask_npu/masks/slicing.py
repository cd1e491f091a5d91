"""Taking some of a mask's batch rows, heads, rows and columns, in either of the forms in which runs are held."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._core.arrays import Ints
from .._core.checks import MAX_TOKENS, integer_list
from .intervals import Run, each_run
from .ragged import ColumnRuns, MaskShape, RunList, check_run_count, collect

Choice = slice | ArrayLike | None
"""Some entries of an axis: a Python slice, a list of positions, or None for all."""


class Kept(NamedTuple):
    """The positions to keep on each axis of a mask, or None for all."""

    batch: Ints | None
    heads: Ints | None
    rows: Ints | None
    columns: Ints | None

    def shape_from(self, shape: MaskShape) -> MaskShape:
        """Return the shape of what is kept of a mask with this shape."""
        batch, heads, queries, keys = (size if own is None else len(own) for size, own in zip(shape, self, strict=True))
        return batch, heads, queries, keys


def checked_choices(shape: MaskShape, batch: Choice, heads: Choice, rows: Choice, columns: Choice) -> Kept:
    """Check the arguments of `FlashMask.slice` for a mask of this shape."""
    kept = Kept(
        batch=_chosen_positions("batch", batch, shape[0]),
        heads=_chosen_positions("heads", heads, shape[1]),
        rows=_chosen_positions("rows", rows, shape[2]),
        columns=_chosen_positions("columns", columns, shape[3]),
    )
    for name, positions, size in (("batch", kept.batch, shape[0]), ("heads", kept.heads, shape[1])):
        if positions is not None and not positions.size:
            raise ValueError(f"{name} must choose at least one of the mask's {size}, got none")
    if kept.rows is not None and (out_of_order := np.flatnonzero(np.diff(kept.rows) <= 0)).size:
        i = out_of_order[0]
        raise ValueError(f"rows must ascend without repeats, got {kept.rows[i + 1]} after {kept.rows[i]}")
    return kept


def slice_few(starts: Ints, ends: Ints, kept: Kept) -> list[Run]:
    """Return what is kept of ``[batch, heads, runs, keys]`` runs."""
    for axis, positions in ((3, kept.columns), (0, kept.batch), (1, kept.heads)):
        if positions is not None:
            starts = starts.take(positions, axis)
            ends = ends.take(positions, axis)
    return list(each_run(_new_rows(starts, kept), _new_rows(ends, kept)))


def slice_many(runs: ColumnRuns, shape: MaskShape, kept: Kept) -> ColumnRuns:
    """Return what is kept of the runs of a mask with this shape."""
    batch, heads, _, keys = shape
    batch_rows = np.arange(batch) if kept.batch is None else kept.batch
    head_numbers = np.arange(heads) if kept.heads is None else kept.heads
    columns = np.arange(keys) if kept.columns is None else kept.columns
    planes = batch_rows[:, None] * heads + head_numbers
    sources = (planes[:, :, None] * keys + columns).ravel()
    if kept.rows is None:
        check_run_count(int((runs.offsets[sources + 1] - runs.offsets[sources]).sum()))
    parts = (
        RunList(column=part.column, start=_new_rows(part.start, kept), end=_new_rows(part.end, kept))
        for part in runs.parts(sources)
    )
    return collect(parts, len(sources))


def _new_rows(bounds: Ints, kept: Kept) -> Ints:
    """Return where starts or ends of runs lie in the slice: at the number of kept rows above them."""
    return bounds if kept.rows is None else kept.rows.searchsorted(bounds)


def _chosen_positions(name: str, choice: Choice, size: int) -> Ints | None:
    """Return the positions that a slice or a list chooses on an axis of ``size`` entries, or None for all."""
    if choice is None:
        return None
    if not isinstance(choice, slice):
        return integer_list(name, choice, maximum=size - 1, longest=MAX_TOKENS)
    try:
        return np.arange(*choice.indices(size))
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a slice of integers with a step other than 0, got {choice}") from None
