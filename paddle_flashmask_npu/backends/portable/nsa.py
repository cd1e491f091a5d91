"""Attention over selected blocks from ordinary Paddle operations: a few rows at a time gather the keys they list.

Pieces are float32 ``[rows, kv heads, heads of a group, n]``.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from einops import rearrange
from paddle import Tensor

from ..._core.paddle_compat import full
from ..._core.tensors import on_device, without_autocast
from ..contract import Gradients
from ..merge import LOWEST, softmax_weight
from ..nsa_contract import Selection
from .tiling import spans

STEP_CELLS = 2**21
"""The most numbers in one array of a step, unless the keys themselves are more."""


def refusal(query: Tensor, key: Tensor, value: Tensor, selection: Selection) -> None:
    return None


@without_autocast
def forward(query: Tensor, key: Tensor, value: Tensor, selection: Selection) -> tuple[Tensor, Tensor]:
    steps, keys, values = _Steps(query, key, value, selection), _table(key), _table(value)
    outs, lses = [], []
    for rows in steps.rows:
        q = _piece(query, rows, key) * selection.scale
        highest, total, out = (full([*q.shape[:3], 1], start, paddle.float32, q.place) for start in (LOWEST, 0, 0))
        for index, visible in steps.listed_keys(rows):
            logits = _where(visible, paddle.matmul(q, _take(keys, index), transpose_y=True), float("-inf"))
            previous, highest = highest, paddle.maximum(highest, logits.max(axis=-1, keepdim=True))
            weights, fade = softmax_weight(logits - highest), softmax_weight(previous - highest)
            total = total * fade + weights.sum(axis=-1, keepdim=True)
            out = out * fade + paddle.matmul(weights, _take(values, index))
        outs.append((out / total.clip(min=1.0)).astype(query.dtype))
        lses.append(highest + paddle.log(total))
    lse = rearrange(paddle.concat(lses), "rows kv group 1 -> 1 (kv group) rows")
    return _whole(outs), lse.contiguous()


@without_autocast
def backward(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor, selection: Selection
) -> Gradients:
    steps, keys, values = _Steps(query, key, value, selection), _table(key), _table(value)
    grad_keys, grad_values = (full(table.shape, 0, paddle.float32, table.place) for table in (keys, values))
    lse = rearrange(lse, "1 heads rows -> 1 rows heads 1").clip(min=LOWEST)
    grad_queries = []
    for rows in steps.rows:
        q, d_out = _piece(query, rows, key) * selection.scale, _piece(grad_out, rows, key)
        expected, row_lse = (d_out * _piece(out, rows, key)).sum(axis=-1, keepdim=True), _piece(lse, rows, key)
        grad_q = full(q.shape, 0, paddle.float32, q.place)
        for index, visible in steps.listed_keys(rows):
            k = _take(keys, index)
            weights = softmax_weight(paddle.matmul(q, k, transpose_y=True) - row_lse)
            d_logits = weights * (paddle.matmul(d_out, _take(values, index), transpose_y=True) - expected)
            d_logits = _where(visible, d_logits, 0)
            grad_q = grad_q + paddle.matmul(d_logits, k)
            grad_keys = _add(grad_keys, index, paddle.matmul(d_logits, q, transpose_x=True))
            grad_values = _add(grad_values, index, paddle.matmul(weights, d_out, transpose_x=True))
        grad_queries.append((grad_q * selection.scale).astype(query.dtype))
    return Gradients(_whole(grad_queries), _tokens(grad_keys, key), _tokens(grad_values, value))


class _Steps:
    """Cuts a call into steps over rows, then over the slots of their lists, then over the keys of a block."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, selection: Selection) -> None:
        _, queries, heads, dim = query.shape
        _, keys, kv_heads, value_dim = value.shape
        widest, group = max(dim, value_dim), heads // kv_heads
        # Adding to a gradient copies all of it. Steps of at least its size keep the cost independent of the length.
        pairs = max(STEP_CELLS // kv_heads, keys * widest) // max(widest, group)
        width = max(min(selection.block_size, int((selection.key_limit - selection.first_key).max())), 1)
        self._offset_spans = spans(width, pairs)
        self._slot_spans = spans(selection.block_indices.shape[2], pairs // width)
        self.rows = spans(queries, pairs // max(width * selection.block_indices.shape[2], min(widest, group)))
        self._blocks = selection.block_indices

        def table(values: Any) -> Tensor:
            return on_device(np.array(values, np.int64), query.place)

        self._first_key, self._key_limit = (
            table(bound[:, None, None, None]) for bound in (selection.first_key, selection.key_limit)
        )
        self._offsets, self._heads = table(np.arange(width)), table(np.arange(kv_heads)[:, None, None])
        # Tensors, because the NPU multiplies integers by a Python number in float32.
        self._size, self._kv_heads = table([selection.block_size]), table([kv_heads])
        self._zero_row = table([keys * kv_heads])

    def listed_keys(self, rows: slice) -> Iterator[tuple[Tensor, Tensor]]:
        """Rows of a `_table`, int64 ``[rows, kv heads, n]``, and whether each is visible.

        A hidden key is replaced by the row of zeros, so that not even a NaN in it has any effect.
        """
        for slots in self._slot_spans:
            blocks = self._blocks[rows, :, slots].astype("int64").unsqueeze(-1)
            starts = self._first_key[rows] + blocks * self._size
            for offsets in self._offset_spans:
                keys = starts + self._offsets[offsets]
                visible = (keys >= self._first_key[rows]) & (keys < self._key_limit[rows])
                index = paddle.where(visible, keys * self._kv_heads + self._heads, self._zero_row.expand(keys.shape))
                yield index.flatten(2), visible.flatten(2).unsqueeze(2)


def _where(condition: Tensor, values: Tensor, number: float) -> Tensor:
    return paddle.where(condition.expand(values.shape), values, full(values.shape, number, values.dtype, values.place))


def _table(tokens: Tensor) -> Tensor:
    """float32 ``[tokens * kv heads + 1, dim]``, ending in a row of zeros."""
    dim = tokens.shape[3]
    return paddle.concat([tokens.astype("float32").reshape([-1, dim]), full([1, dim], 0, paddle.float32, tokens.place)])


def _tokens(table: Tensor, like: Tensor) -> Tensor:
    return table[:-1].reshape(like.shape).astype(like.dtype)


def _take(table: Tensor, index: Tensor) -> Tensor:
    return paddle.gather(table, index.flatten(), axis=0).reshape([*index.shape, -1])


def _add(table: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    # On the NPU, scatter_nd_add waits for the device, and scatter agrees with other devices only on a base of zeros.
    zeros = full(table.shape, 0, paddle.float32, table.place)
    return table + paddle.scatter(zeros, index.flatten(), rows.flatten(0, 2), overwrite=False)


def _piece(tokens: Tensor, rows: slice, key: Tensor) -> Tensor:
    piece = tokens[0, rows].astype("float32")
    return rearrange(piece, "rows (kv group) n -> rows kv group n", kv=key.shape[2]).contiguous()


def _whole(pieces: list[Tensor]) -> Tensor:
    return rearrange(paddle.concat(pieces), "rows kv group n -> 1 rows (kv group) n")
