"""The lists of blocks that the caller gives, and their checks."""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._core.arrays import Ints
from .._core.checks import integer_array
from .._core.paddle_compat import full

_LARGEST_BLOCK = 2**30  # Out of range for any sequence, and exact in float32, through which Paddle passes a bound.


def checked_lists(topk_indices: Any, queries: int, kv_heads: int) -> Tensor | Ints:
    """The lists as int32 or int64, wherever they are, once their type and shape fit."""
    if not isinstance(topk_indices, Tensor) or topk_indices.dtype not in (paddle.int32, paddle.int64):
        topk_indices = integer_array("topk_indices", topk_indices)
    shape = list(topk_indices.shape)
    if len(shape) != 3 or shape[:2] != [queries, kv_heads]:
        raise ValueError(
            f"topk_indices must be [queries, kv heads, count] = [{queries}, {kv_heads}, count], "
            f"with one list for each group of heads, got {shape}"
        )
    return topk_indices


def own_copy(lists: Tensor | Ints, place: Any) -> Tensor:
    """`Selection.blocks`. The caller may reuse its tensor before the backward pass."""
    if not lists.shape[2]:
        return full([*lists.shape[:2], 1], -1, paddle.int32, place)
    if not isinstance(lists, Tensor) or not lists.place._equals(place):
        return paddle.to_tensor(np.asarray(lists).clip(-1, _LARGEST_BLOCK).astype(np.int32, order="C"), place=place)
    return lists.contiguous().clip(-1, _LARGEST_BLOCK).astype("int32")


def check_blocks(lists: Ints, query_bounds: Ints, key_bounds: Ints, block_size: int) -> None:
    """Raise for the first block that is out of range or repeated. Rows past the last bound may hold anything."""
    lists = lists[: query_bounds[-1]]
    lengths = np.diff(key_bounds).repeat(np.diff(query_bounds))
    counts = -(-lengths // block_size)
    wrong = (lists < -1) | (lists >= counts[:, None, None])
    if wrong.any():
        row, head, slot = np.unravel_index(wrong.argmax(), wrong.shape)
        allowed = f"a block in 0..{counts[row] - 1}, or -1" if counts[row] else "-1"
        raise ValueError(
            f"topk_indices[{row}, {head}, {slot}] must be {allowed} for an unused slot, got {lists[row, head, slot]}: "
            f"blocks of {block_size} are counted from the start of the row's own sequence of {lengths[row]} keys"
        )
    ordered = np.sort(lists, axis=2)
    repeated = (ordered[:, :, 1:] == ordered[:, :, :-1]) & (ordered[:, :, 1:] >= 0)
    if repeated.any():
        row, head, slot = np.unravel_index(repeated.argmax(), repeated.shape)
        raise ValueError(
            f"topk_indices[{row}, {head}] lists block {ordered[row, head, slot]} more than once; "
            "list each block once, and put -1 in unused slots"
        )


def are_filled(lists: Ints, first_key: Ints, key_limit: Ints, block_size: int) -> bool:
    """`Selection.all_slots_used`, for lists that passed `check_blocks`."""
    visible = -((first_key - key_limit) // block_size)[:, None]
    used = ((lists >= 0) & (lists < visible[:, :, None])).sum(axis=2)
    return bool(lists.shape[2] and (used == np.minimum(visible, lists.shape[2])).all())
