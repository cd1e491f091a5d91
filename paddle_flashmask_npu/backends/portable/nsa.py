"""Attention over selected blocks from ordinary Paddle operations: a few rows at a time gather the keys they list.

Within a step, whatever belongs to the queries is float32 ``[rows, kv heads, heads of a group, n]``.
"""

from collections.abc import Iterator

import numpy as np
import paddle
from einops import rearrange
from numpy.typing import ArrayLike
from paddle import Tensor

from ..._core.paddle_compat import full
from ..._core.rows import gather_rows, scatter_add_rows
from ..._core.slices import pad
from ..._core.tensors import keep_where, on_device, without_autocast
from ..contract import Gradients
from ..merge import LOWEST, softmax_weight
from ..nsa_contract import Selection

MAX_STEP_NUMBERS = 2**21
"""The most numbers in one array of a step, unless the keys themselves are more."""


def refusal(query: Tensor, key: Tensor, value: Tensor, selection: Selection) -> None:
    """Return None, because this backend takes every call."""
    return None


@without_autocast
def forward(query: Tensor, key: Tensor, value: Tensor, selection: Selection) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE, by an online softmax over each row's listed keys."""
    kv_heads = key.shape[2]
    steps = _Steps(query, value, selection)
    key_table = _to_table(key)
    value_table = _to_table(value)
    outs = []
    lses = []
    for rows in steps.row_slices:
        q = _grouped_rows(query, rows, kv_heads) * selection.scale
        one_per_head = [*q.shape[:3], 1]
        row_max = full(one_per_head, LOWEST, paddle.float32, q.place)
        row_sum = full(one_per_head, 0, paddle.float32, q.place)
        out = full(one_per_head, 0, paddle.float32, q.place)
        for table_rows, is_visible in steps.listed_keys(rows):
            k = _look_up(key_table, table_rows)
            v = _look_up(value_table, table_rows)
            logits = keep_where(paddle.matmul(q, k, transpose_y=True), is_visible, float("-inf"))
            new_max = paddle.maximum(row_max, logits.max(axis=-1, keepdim=True))
            weights = softmax_weight(logits - new_max)
            rescale = softmax_weight(row_max - new_max)
            row_max = new_max
            row_sum = row_sum * rescale + weights.sum(axis=-1, keepdim=True)
            out = out * rescale + paddle.matmul(weights, v)
        # The sum is 0 for a row that sees nothing, and otherwise at least 1.
        outs.append((out / row_sum.clip(min=1.0)).astype(query.dtype))
        lses.append(row_max + paddle.log(row_sum))
    lse = rearrange(paddle.concat(lses), "rows kv group 1 -> 1 (kv group) rows")
    return _join_rows(outs), lse.contiguous()


@without_autocast
def backward(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor, selection: Selection
) -> Gradients:
    """Return the gradients of query, key and value, recomputing each step's weights from the LSE."""
    kv_heads = key.shape[2]
    steps = _Steps(query, value, selection)
    key_table = _to_table(key)
    value_table = _to_table(value)
    grad_key_table = full(key_table.shape, 0, paddle.float32, key.place)
    grad_value_table = full(value_table.shape, 0, paddle.float32, value.place)
    lse = rearrange(lse, "1 heads rows -> 1 rows heads 1").clip(min=LOWEST)
    grad_queries = []
    for rows in steps.row_slices:
        q = _grouped_rows(query, rows, kv_heads) * selection.scale
        row_lse = _grouped_rows(lse, rows, kv_heads)
        row_grad_out = _grouped_rows(grad_out, rows, kv_heads)
        delta = (row_grad_out * _grouped_rows(out, rows, kv_heads)).sum(axis=-1, keepdim=True)
        grad_q = full(q.shape, 0, paddle.float32, q.place)
        for table_rows, is_visible in steps.listed_keys(rows):
            k = _look_up(key_table, table_rows)
            v = _look_up(value_table, table_rows)
            # A hidden key's weight is meaningless. What it adds goes to the tables' last row, which is dropped.
            weights = softmax_weight(paddle.matmul(q, k, transpose_y=True) - row_lse)
            grad_weights = paddle.matmul(row_grad_out, v, transpose_y=True)
            grad_logits = keep_where(weights * (grad_weights - delta), is_visible, 0)
            grad_q = grad_q + paddle.matmul(grad_logits, k)
            grad_k = paddle.matmul(grad_logits, q, transpose_x=True)
            grad_v = paddle.matmul(weights, row_grad_out, transpose_x=True)
            grad_key_table = _add_at(grad_key_table, table_rows, grad_k)
            grad_value_table = _add_at(grad_value_table, table_rows, grad_v)
        grad_queries.append((grad_q * selection.scale).astype(query.dtype))
    return Gradients(
        query=_join_rows(grad_queries),
        key=_from_table(grad_key_table, like=key),
        value=_from_table(grad_value_table, like=value),
    )


class _Steps:
    """Steps keep the arrays small. They cut a call by rows, then by slots of a list, then by keys of a block."""

    def __init__(self, query: Tensor, value: Tensor, selection: Selection) -> None:
        _, queries, heads, dim = query.shape
        _, keys, kv_heads, value_dim = value.shape
        count = selection.block_indices.shape[2]
        widest_dim = max(dim, value_dim)
        group = heads // kv_heads
        most_visible_keys = int((selection.key_limit - selection.first_key).max())
        keys_per_block = max(min(selection.block_size, most_visible_keys), 1)

        # Adding to a gradient copies all of it. Steps of at least its size keep the cost independent of the length.
        numbers_per_kv_head = max(MAX_STEP_NUMBERS // kv_heads, keys * widest_dim)
        # A pair of a row and a key takes a gathered key, and a logit for each head of the group.
        pairs_per_step = numbers_per_kv_head // max(widest_dim, group)
        # A row with very few keys still takes group * dim numbers of its own.
        pairs_per_row = max(keys_per_block * count, min(widest_dim, group))
        self.row_slices = _slices(queries, pairs_per_step // pairs_per_row)
        self._slot_slices = _slices(count, pairs_per_step // keys_per_block)
        self._offset_slices = _slices(keys_per_block, pairs_per_step)

        def upload(values: ArrayLike) -> Tensor:
            return on_device(np.array(values, np.int64), query.place)

        self._block_indices = selection.block_indices
        self._offset_in_block = upload(np.arange(keys_per_block))
        # These broadcast to [rows, kv heads, n].
        self._first_key = upload(selection.first_key[:, None, None])
        self._key_limit = upload(selection.key_limit[:, None, None])
        self._kv_head = upload(np.arange(kv_heads)[:, None])
        # These are tensors because the NPU multiplies integers by a Python number in float32.
        self._block_size = upload([selection.block_size])
        self._kv_heads = upload([kv_heads])
        self._zero_row = upload([keys * kv_heads])

    def listed_keys(self, rows: slice) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the keys that these rows list, ``n`` at a time: their rows in a table, and whether each is visible.

        The two are int64 ``[rows, kv heads, n]`` and boolean ``[rows, kv heads, 1, n]``. A hidden key gets the table's
        row of zeros, so that not even a NaN in it has any effect. With one head and blocks of 2, a row that may see
        the first 3 of 6 keys and lists the blocks ``1 -1`` gets the table rows ``2 6 6 6``.
        """
        first_key = self._first_key[rows]
        key_limit = self._key_limit[rows]
        for slots in self._slot_slices:
            blocks = self._block_indices[rows, :, slots].astype("int64")
            block_starts = (first_key + blocks * self._block_size).unsqueeze(-1)
            for offsets in self._offset_slices:
                keys = (block_starts + self._offset_in_block[offsets]).flatten(2)
                is_visible = (keys >= first_key) & (keys < key_limit)
                own_rows = keys * self._kv_heads + self._kv_head
                table_rows = paddle.where(is_visible, own_rows, self._zero_row.expand(keys.shape))
                yield table_rows, is_visible.unsqueeze(2)


def _slices(length: int, size: int) -> list[slice]:
    """Cut ``range(length)`` into slices of ``size``, or of 1 if that is 0."""
    size = max(size, 1)
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def _to_table(tokens: Tensor) -> Tensor:
    """Turn ``[1, tokens, kv heads, dim]`` into float32 ``[tokens * kv heads + 1, dim]``, ending in a row of zeros."""
    rows = tokens.astype("float32").reshape([-1, tokens.shape[3]])
    return pad(rows, 0, rows.shape[0] + 1)


def _from_table(table: Tensor, like: Tensor) -> Tensor:
    """Undo `_to_table`: drop the last row, and restore the shape and dtype of ``like``."""
    return table[:-1].reshape(like.shape).astype(like.dtype)


def _look_up(table: Tensor, table_rows: Tensor) -> Tensor:
    """Return ``table[table_rows]``, which is ``[rows, kv heads, n, dim]``."""
    return gather_rows(table, table_rows.flatten()).reshape([*table_rows.shape, -1])


def _add_at(table: Tensor, table_rows: Tensor, updates: Tensor) -> Tensor:
    """Return the table with ``updates``, ``[rows, kv heads, n, dim]``, added at ``table_rows``, which may repeat."""
    return table + scatter_add_rows(updates.flatten(0, 2), table_rows.flatten(), table.shape[0])


def _grouped_rows(tokens: Tensor, rows: slice, kv_heads: int) -> Tensor:
    """Return some rows of ``[1, tokens, heads, n]`` as float32 ``[rows, kv heads, heads of a group, n]``."""
    float32_rows = tokens[0, rows].astype("float32")
    return rearrange(float32_rows, "rows (kv group) n -> rows kv group n", kv=kv_heads).contiguous()


def _join_rows(parts: list[Tensor]) -> Tensor:
    """Join the steps' ``[rows, kv heads, heads of a group, n]`` into ``[1, tokens, heads, n]``."""
    return rearrange(paddle.concat(parts), "rows kv group n -> 1 rows (kv group) n")
