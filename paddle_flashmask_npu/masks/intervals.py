"""The form in which masks are stored: for each key column, the runs of query rows that see it.

A run is a half-open range of rows. In normal form a column's runs ascend and neither touch nor overlap, and
its unused runs come last, as ``(0, 0)``. Equal masks then have equal arrays.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np

from .._core.arrays import Ints

Run = tuple[Ints, Ints]

MAX_RUNS = 3
"""The most runs in a column of a mask. The kernels rely on this."""


def normal_form(runs: Iterable[tuple[Any, Any]]) -> tuple[Ints, Ints]:
    """Merge touching runs and drop empty ones.

    Args:
        runs: ``(start, end)`` pairs that broadcast to ``[batch, heads, keys]``. In each column, those
            that aren't empty ascend and don't overlap.

    Returns:
        ``starts`` and ``ends``, int32 ``[batch, heads, runs, keys]``, with as few runs as will do, and at least one.
    """
    bounds = [np.asarray(bound, np.int32) for run in runs for bound in run]
    shape = np.broadcast_shapes((1, 1, 1), *(bound.shape for bound in bounds))
    nothing = np.broadcast_to(np.int32(0), shape)
    kept = [(nothing, nothing)]
    for start, end in reversed(list(zip(bounds[::2], bounds[1::2], strict=True))):
        kept = _prepend(start, end, kept)
    starts, ends = zip(*kept, strict=True)
    if len(kept) == 1:  # Most masks. Stacking would copy them.
        return starts[0][:, :, None], ends[0][:, :, None]
    return np.stack(starts, axis=2), np.stack(ends, axis=2)


def _prepend(start: Ints, end: Ints, kept: list[Run]) -> list[Run]:
    present = start < end
    if not present.any():
        return kept
    first_start, first_end = kept[0]
    pushes = present & (first_start != end)
    runs = [(np.where(present, start, first_start), np.where(pushes, end, first_end))]
    for (start_before, end_before), (own_start, own_end) in pairwise(kept):
        runs.append((np.where(pushes, start_before, own_start), np.where(pushes, end_before, own_end)))
    last_start, last_end = kept[-1]
    if (pushes & (last_end > 0)).any():
        runs.append((last_start * pushes, last_end * pushes))
    return runs


def each_run(starts: Ints, ends: Ints) -> list[Run]:
    """The inverse of `normal_form`'s stacking: a pair of ``[batch, heads, keys]`` arrays for each run."""
    return [(starts[:, :, run], ends[:, :, run]) for run in range(starts.shape[2])]


def hidden_runs(starts: Ints, ends: Ints, first_row: Any, num_rows: int) -> tuple[Ints, Ints]:
    """The runs of rows, from ``first_row`` on, that do not see each column, in normal form."""
    gaps = []
    for start, end in each_run(starts, ends):
        gaps.append((first_row, start))
        first_row = np.maximum(first_row, end)
    return normal_form([*gaps, (first_row, num_rows)])


def diagonal_rows(num_queries: int, num_keys: int, shift: int = 0) -> Ints:
    """For each column, the row ``shift`` below the bottom-right diagonal, cut to ``0..num_queries``."""
    first = max(-num_keys, min(num_queries, num_queries - num_keys + shift))
    return np.arange(first, first + num_keys, dtype=np.int32).clip(0, num_queries)
