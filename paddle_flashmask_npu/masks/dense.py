"""Dense boolean masks: their checks, and how runs are written out as one. `scanning` goes the other way."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.checks import MAX_DENSE_CELLS, MAX_TOKENS, host_array
from .ragged import ColumnRuns, MaskShape


def check_dense_size(shape: Sequence[int]) -> None:
    """Refuse a dense mask that is too large, before any memory is taken for it."""
    if math.prod(shape) > MAX_DENSE_CELLS or max(shape, default=0) > MAX_TOKENS:
        raise ValueError(
            f"a dense mask has at most {MAX_DENSE_CELLS} cells and {MAX_TOKENS} tokens, and one of shape "
            f"{list(shape)} has more; use FlashMask.from_function, FlashMask.slice or FlashMask.plot"
        )


def checked_dense(visible: ArrayLike) -> NDArray[np.bool_]:
    """Check a boolean mask of 2 to 4 axes, and return it as ``[batch, heads, queries, keys]``."""
    check_dense_size(getattr(visible, "shape", ()))
    array = host_array("visible", visible)
    if array.dtype != np.bool_:
        raise TypeError(
            f"visible must be boolean, with True where a query sees a key, got {array.dtype}; "
            "pass `mask == 0` for an additive mask, or `mask != 0` for ones and zeros"
        )
    if array.ndim not in (2, 3, 4) or 0 in array.shape[:-2]:
        raise ValueError(
            "visible must be [queries, keys], [batch, queries, keys] or [batch, heads, queries, keys], "
            f"got {list(array.shape)}"
        )
    if array.ndim == 2:
        return array[None, None]
    if array.ndim == 3:
        return array[:, None]
    return array


def dense_of_runs(runs: ColumnRuns, shape: MaskShape) -> NDArray[np.bool_]:
    """Return a mask's runs as booleans of its shape, ``[batch, heads, queries, keys]``."""
    check_dense_size(shape)
    batch, heads, queries, keys = shape
    # A row is visible if an odd number of starts and ends lie at or above it.
    is_edge = np.zeros((batch * heads, queries + 1, keys), np.bool_)
    for part in runs.parts():
        plane, key = np.divmod(part.column, keys)
        is_edge[plane, part.start, key] = True
        is_edge[plane, part.end, key] = True
    return np.logical_xor.accumulate(is_edge[:, :queries], axis=1).reshape(shape)
