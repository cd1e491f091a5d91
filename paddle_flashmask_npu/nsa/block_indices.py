"""Checks of ``topk_indices``: the key blocks that the caller lists for each query and each group of heads."""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._core.arrays import Ints, ceil_div
from .._core.checks import integer_array
from .._core.paddle_compat import Place, full, same_place

UNUSED = -1
# This is out of range for any sequence, and exact in float32, through which Paddle passes the bounds of a clip.
_OUT_OF_RANGE = 2**30


def checked_topk_indices(topk_indices: Any, queries: int, kv_heads: int) -> Tensor | Ints:
    """Return the indices as an int32 or int64 tensor or array, once their type and shape fit. No value is read."""
    if not isinstance(topk_indices, Tensor) or topk_indices.dtype not in (paddle.int32, paddle.int64):
        topk_indices = integer_array("topk_indices", topk_indices)
    shape = list(topk_indices.shape)
    if len(shape) != 3 or shape[:2] != [queries, kv_heads]:
        raise ValueError(
            f"topk_indices must be [queries, kv heads, count] = [{queries}, {kv_heads}, count], "
            f"with one list for each group of heads, got {shape}"
        )
    return topk_indices


def int32_copy(block_indices: Tensor | Ints, place: Place) -> Tensor:
    """Return a contiguous int32 copy on ``place``, with at least one slot in each list.

    It is a copy because the caller may reuse its tensor before the backward pass. An index that is out of range
    stays out of range, where a plain cast could wrap it round to a real block.
    """
    queries, kv_heads, count = block_indices.shape
    if not count:
        return full([queries, kv_heads, 1], UNUSED, paddle.int32, place)
    if isinstance(block_indices, Tensor) and same_place(block_indices.place, place):
        return block_indices.contiguous().clip(UNUSED, _OUT_OF_RANGE).astype("int32")
    on_host = np.asarray(block_indices).clip(UNUSED, _OUT_OF_RANGE)
    return paddle.to_tensor(on_host.astype(np.int32, order="C"), place=place)


def check_in_range(block_indices: Ints, query_bounds: Ints, key_bounds: Ints, block_size: int) -> None:
    """Raise for the first index that is neither -1 nor a block of its row's own sequence.

    ``block_indices`` is ``[query_bounds[-1], kv heads, count]``, and the bounds are cumulative lengths.
    """
    keys_of_row = np.diff(key_bounds).repeat(np.diff(query_bounds))
    blocks_of_row = ceil_div(keys_of_row, block_size)
    is_wrong = (block_indices < UNUSED) | (block_indices >= blocks_of_row[:, None, None])
    if is_wrong.any():
        row, head, slot = np.unravel_index(is_wrong.argmax(), is_wrong.shape)
        allowed = f"a block in 0..{blocks_of_row[row] - 1}, or -1" if blocks_of_row[row] else "-1"
        raise ValueError(
            f"topk_indices[{row}, {head}, {slot}] must be {allowed} for an unused slot, "
            f"got {block_indices[row, head, slot]}: blocks of {block_size} are counted from the start of the row's "
            f"own sequence of {keys_of_row[row]} keys"
        )


def check_no_repeats(block_indices: Ints) -> None:
    """Raise for the first list of ``[queries, kv heads, count]`` that names a block twice."""
    ordered = np.sort(block_indices, axis=2)
    is_repeat = (ordered[:, :, 1:] == ordered[:, :, :-1]) & (ordered[:, :, 1:] != UNUSED)
    if is_repeat.any():
        row, head, slot = np.unravel_index(is_repeat.argmax(), is_repeat.shape)
        raise ValueError(
            f"topk_indices[{row}, {head}] lists block {ordered[row, head, slot]} more than once; "
            "list each block once, and put -1 in unused slots"
        )


def uses_all_slots(block_indices: Ints, visible_keys: Ints, block_size: int) -> bool:
    """Return whether every list holds as many visible blocks as it can: ``count``, or all that its row can see.

    ``block_indices`` is ``[queries, kv heads, count]``, with no repeats. Row ``i`` may see the first
    ``visible_keys[i]`` keys of its sequence.
    """
    count = block_indices.shape[2]
    visible_blocks = ceil_div(visible_keys, block_size)[:, None]
    is_visible = (block_indices >= 0) & (block_indices < visible_blocks[:, :, None])
    is_full = is_visible.sum(axis=2) == np.minimum(visible_blocks, count)
    return count > 0 and bool(is_full.all())
