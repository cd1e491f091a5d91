"""The form in which most masks are held: for each key column, the runs of query rows that see it.

A run is a half-open range of rows. In normal form a column's runs ascend and neither touch nor overlap, and
its unused runs come last, as ``(0, 0)``. Equal masks then have equal arrays.
"""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from .._core.arrays import Ints

Run = tuple[Ints | int, Ints | int]
"""One run for each column, as ``(start, end)``. Both broadcast to ``[batch, heads, keys]``."""

FEW_RUNS = 3
"""A mask with at most this many runs in each column is held in this form, and kernels test a pair against each run.

Paddle's indices give no more. Other masks are held as `ragged.ColumnRuns`, and kernels read `tile_list.TileList`.
"""


def normal_form(runs: Iterable[Run]) -> tuple[Ints, Ints]:
    """Merge the runs that touch, drop the empty ones, and move the rest to the front.

    Two runs in each of three columns::

        column   given             normal form
        0        [0, 2)  [2, 5)    [0, 5)  (0, 0)      they touch
        1        [1, 1)  [3, 5)    [3, 5)  (0, 0)      the first is empty
        2        [0, 1)  [4, 5)    [0, 1)  [4, 5)

    Args:
        runs: In each column, the runs that aren't empty must ascend and not overlap.

    Returns:
        ``starts`` and ``ends``, int32 ``[batch, heads, runs, keys]``, with as few runs as will do, and at least one.
    """
    given = [(np.asarray(start, np.int32), np.asarray(end, np.int32)) for start, end in runs]
    shape = np.broadcast_shapes((1, 1, 1), *(bound.shape for run in given for bound in run))
    zeros = np.broadcast_to(np.int32(0), shape)

    # Going from the last run to the first, each one only has to meet the front of the result.
    result = [(zeros, zeros)]
    for start, end in reversed(given):
        result = _prepend(start, end, result)

    starts, ends = zip(*result, strict=True)
    if len(result) == 1:  # Most masks have one run, and stacking would copy it.
        return starts[0][:, :, None], ends[0][:, :, None]
    return np.stack(starts, axis=2), np.stack(ends, axis=2)


def _prepend(start: Ints, end: Ints, runs: list[tuple[Ints, Ints]]) -> list[tuple[Ints, Ints]]:
    """Return ``runs``, which are in normal form, with an earlier run put in front of them.

    In each column the new run is empty and changes nothing, or touches the first run and extends it, or is separate
    and moves every run back by one slot.
    """
    present = start < end
    if not present.any():
        return runs
    first_start, first_end = runs[0]
    separate = present & (end != first_start)

    result = [(np.where(present, start, first_start), np.where(separate, end, first_end))]
    for (previous_start, previous_end), (own_start, own_end) in pairwise(runs):
        result.append((np.where(separate, previous_start, own_start), np.where(separate, previous_end, own_end)))

    last_start, last_end = runs[-1]
    needs_new_slot = separate & (last_end > 0)
    if needs_new_slot.any():
        result.append((last_start * separate, last_end * separate))
    return result


def each_run(starts: Ints, ends: Ints) -> list[tuple[Ints, Ints]]:
    """Split ``[batch, heads, runs, keys]`` bounds into a ``(start, end)`` of ``[batch, heads, keys]`` for each run."""
    return [(starts[:, :, slot], ends[:, :, slot]) for slot in range(starts.shape[2])]


def hidden_runs(starts: Ints, ends: Ints, first_row: Ints | int, num_rows: int) -> tuple[Ints, Ints]:
    """Return the runs of rows, from ``first_row`` on, that do not see each column. All runs are in normal form.

    Of 5 rows, from row 0 on, the visible runs [1, 2) and [3, 5) leave the hidden runs [0, 1) and [2, 3).
    """
    gaps: list[Run] = []
    gap_start = first_row
    for start, end in each_run(starts, ends):
        gaps.append((gap_start, start))
        gap_start = np.maximum(gap_start, end)
    gaps.append((gap_start, num_rows))
    return normal_form(gaps)


def diagonal_rows(num_queries: int, num_keys: int, shift: int = 0) -> Ints:
    """Return int32 ``[keys]``: the row ``shift`` below the bottom-right diagonal, cut to ``0..num_queries``.

    With 3 queries and 5 keys, a shift of 0 gives ``[0, 0, 0, 1, 2]``.
    """
    row_of_first_key = num_queries - num_keys + shift
    # A huge shift would not fit in int32, and gives the same rows as one that just leaves the mask.
    row_of_first_key = max(-num_keys, min(num_queries, row_of_first_key))
    return np.arange(row_of_first_key, row_of_first_key + num_keys, dtype=np.int32).clip(0, num_queries)
