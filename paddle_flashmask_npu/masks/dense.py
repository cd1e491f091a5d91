"""Dense boolean masks, to and from runs."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.arrays import Ints
from .._core.checks import MAX_DENSE_CELLS, MAX_TOKENS, host_array
from .encoding import MAX_HIDDEN_RUNS, no_encoding_error
from .intervals import Run, each_run


def check_dense_size(shape: Sequence[int]) -> None:
    """Refuse a dense mask that is too large, before any memory is taken for it."""
    if math.prod(shape) > MAX_DENSE_CELLS or max(shape, default=0) > MAX_TOKENS:
        raise ValueError(
            f"a dense mask has at most {MAX_DENSE_CELLS} cells and {MAX_TOKENS} tokens, and one of shape "
            f"{list(shape)} has more; use the builders in paddle_flashmask_npu.masks, FlashMask.slice or FlashMask.plot"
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


def runs_of_dense(visible: NDArray[np.bool_]) -> list[Run]:
    """Return the runs of a ``[batch, heads, queries, keys]`` mask. Raise if a column has more than two hidden runs.

    An edge is a row at which a column changes between visible and hidden. The column ``1 0 0 1 1`` has the edges 1 and
    3. With 0 before them and the row count after them, they pair up as the runs [0, 1), [3, 5) and [5, 5).
    """
    batch, heads, queries, keys = visible.shape
    # With a visible row added at each end, every hidden run has an edge at its start and one at its end.
    framed = np.pad(visible, ((0, 0), (0, 0), (1, 1), (0, 0)), constant_values=True)
    is_edge = framed[:, :, 1:] != framed[:, :, :-1]
    edge_counts = is_edge.sum(axis=2)
    max_edges = 2 * MAX_HIDDEN_RUNS
    if (edge_counts > max_edges).any():
        raise no_encoding_error(edge_counts // 2)

    edges = np.full((batch, heads, keys, max_edges), queries, np.int32)
    used_slots = np.arange(max_edges) < edge_counts[..., None]
    edges[used_slots] = np.nonzero(is_edge.swapaxes(2, 3))[3]
    return [(0, edges[..., 0]), (edges[..., 1], edges[..., 2]), (edges[..., 3], queries)]


def dense_of_runs(starts: Ints, ends: Ints, num_queries: int) -> NDArray[np.bool_]:
    """Return ``[batch, heads, runs, keys]`` runs as a boolean ``[batch, heads, queries, keys]``."""
    batch, heads, _, keys = starts.shape
    shape = (batch, heads, num_queries, keys)
    check_dense_size(shape)
    rows = np.arange(num_queries, dtype=np.int32)[:, None]
    visible = np.zeros(shape, np.bool_)
    for start, end in each_run(starts, ends):
        visible |= (start[:, :, None] <= rows) & (rows < end[:, :, None])
    return visible
