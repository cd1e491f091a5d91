"""Dense boolean masks, to and from runs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.arrays import Ints
from .._core.checks import MAX_DENSE_CELLS, MAX_TOKENS, host_array
from .encoding import no_encoding_error
from .intervals import Run, each_run


def check_dense_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_DENSE_CELLS or max(shape, default=0) > MAX_TOKENS:
        raise ValueError(
            f"a dense mask has at most {MAX_DENSE_CELLS} cells and {MAX_TOKENS} tokens, and one of shape "
            f"{list(shape)} has more; use the builders in paddle_flashmask_npu.masks, FlashMask.slice or FlashMask.plot"
        )


def checked_dense(visible: Any) -> NDArray[np.bool_]:
    """The mask as ``[batch, heads, queries, keys]``."""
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
    return array[None, None] if array.ndim == 2 else array[:, None] if array.ndim == 3 else array


def runs_of_dense(visible: NDArray[np.bool_]) -> list[Run]:
    """The runs of a ``[batch, heads, queries, keys]`` mask that ``startend_row_indices`` can encode."""
    batch, heads, _, keys = visible.shape
    # With a visible row added at each end, every hidden run has an edge at its start and one at its end.
    framed = np.pad(visible, ((0, 0), (0, 0), (1, 1), (0, 0)), constant_values=True)
    edges = framed[:, :, 1:] != framed[:, :, :-1]
    counts = edges.sum(axis=2)
    if (counts > 4).any():
        raise no_encoding_error(counts // 2)
    bounds = np.full((batch, heads, keys, 6), visible.shape[2], np.int32)
    bounds[..., 0] = 0
    bounds[..., 1:5][np.arange(4) < counts[..., None]] = np.nonzero(edges.swapaxes(2, 3))[3]
    return [(bounds[..., n], bounds[..., n + 1]) for n in (0, 2, 4)]


def dense_of_runs(starts: Ints, ends: Ints, num_queries: int) -> NDArray[np.bool_]:
    shape = (*starts.shape[:2], num_queries, starts.shape[3])
    check_dense_size(shape)
    rows = np.arange(num_queries, dtype=np.int32)[:, None]
    visible = np.zeros(shape, np.bool_)
    for start, end in each_run(starts, ends):
        visible |= (start[:, :, None] <= rows) & (rows < end[:, :, None])
    return visible
