"""The forward and backward passes over a `Tiling`. Pieces are float32 ``[batch, heads, tokens, dim]``."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import paddle
from einops import rearrange
from paddle import Tensor

from ..._core.paddle_compat import full
from ..._core.tensors import without_autocast
from ..contract import AttentionParams, Gradients
from ..distant_rows import AlibiOrigins, find_origins
from ..merge import LOWEST, softmax_weight
from .tiling import Tile, Tiling

_HIDDEN = float("-inf")


class _Keys(NamedTuple):
    key: Tensor
    value: Tensor
    poison: Tensor
    """``[batch, heads, 1, keys]``: NaN for a key or value that isn't finite, and otherwise 0."""


@without_autocast
def forward(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, *, float32_out: bool = False
) -> tuple[Tensor, Tensor]:
    out, lse = _forward(query, key, value, params, float32_out)
    if params.alibi_slopes is not None and (origins := find_origins(lse, query, params)):
        out, shifted_lse = _forward(query, key, value, params, float32_out, origins)
        lse = origins.true_lse(shifted_lse)
    return out, lse


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    params: AttentionParams,
    float32_out: bool,
    origins: AlibiOrigins | None = None,
) -> tuple[Tensor, Tensor]:
    tiling, outs, lses = Tiling(query, params, origins), [], []
    for b, batch in enumerate(tiling.batches):
        keys_of = _key_pieces(key[batch], value[batch], tiling, query.shape[2])
        strips = [
            _forward_strip(_piece(query[batch, rows]), value.shape[3], keys_of, tiling, params, b, r)
            for r, rows in enumerate(tiling.rows)
        ]
        outs.append(_whole([out for out, _ in strips], "float32" if float32_out else query.dtype))
        lses.append(paddle.concat([lse for _, lse in strips], axis=2))
    return paddle.concat(outs), paddle.concat(lses)


def _forward_strip(
    query: Tensor,
    value_dim: int,
    keys_of: Callable[[int], _Keys],
    tiling: Tiling,
    params: AttentionParams,
    b: int,
    r: int,
) -> tuple[Tensor, Tensor]:
    """Online softmax over one row of tiles."""
    rows, query = list(query.shape[:3]), query * params.scale
    highest, total = (full([*rows, 1], start, paddle.float32, query.place) for start in (LOWEST, 0))
    out = full([*rows, value_dim], 0, paddle.float32, query.place)
    for column, tile in tiling.strip(b, r):
        keys = keys_of(column)
        logits = _where(tiling.visible(tile), _logits(query, keys, tiling, params, tile)[0], _HIDDEN)
        previous, highest = highest, paddle.maximum(highest, logits.max(axis=-1, keepdim=True))
        weights, fade = softmax_weight(logits - highest), softmax_weight(previous - highest)
        total = total * fade + weights.sum(axis=-1, keepdim=True)
        out = out * fade + _per_head(_times(weights, tiling.dropout_factors(tile)), keys.value)
    return out / total.clip(min=1.0), (highest + paddle.log(total)).squeeze(-1)


@without_autocast
def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    params: AttentionParams,
    *,
    float32_out: bool = False,
) -> Gradients:
    origins = None if params.alibi_slopes is None else find_origins(lse, query, params)
    if origins is not None:
        lse = origins.shifted_lse(lse, _forward(query, key, value, params, False, origins)[1])
    tiling, dtype, kv_heads = Tiling(query, params, origins), "float32" if float32_out else query.dtype, key.shape[2]
    grad_bias = _BiasGradient(params.bias, tiling) if params.bias_needs_grad else None
    results = []
    for b, batch in enumerate(tiling.batches):
        keys_of = _key_pieces(key[batch], value[batch], tiling, query.shape[2])
        grad_q, grad_k, grad_v = (
            [_zero_piece(tensor, batch, span) for span in spans]
            for tensor, spans in ((query, tiling.rows), (key, tiling.columns), (value, tiling.columns))
        )
        for r, rows in enumerate(tiling.rows):
            q, q_poison = _finite(_piece(query[batch, rows]) * params.scale)
            d_out, d_out_poison = _finite(_piece(grad_out[batch, rows]))
            expected = (d_out * _piece(out[batch, rows])).sum(axis=-1, keepdim=True)
            row_lse = lse[batch, :, rows].unsqueeze(-1).clip(min=LOWEST) + q_poison + d_out_poison
            for column, tile in tiling.strip(b, r):
                keys, visible, factors = keys_of(column), tiling.visible(tile), tiling.dropout_factors(tile)
                logits, cap_slope = _logits(q, keys, tiling, params, tile)
                weights = _where(visible, softmax_weight(logits - row_lse), 0)
                d_weights = _times(_per_head(d_out, keys.value, transpose=True), factors)
                d_logits = _where(visible, weights * (d_weights - expected), 0)
                if grad_bias is not None:
                    grad_bias.add(d_logits, b, r, column)
                if cap_slope is not None:
                    d_logits = _where(visible, d_logits * cap_slope, 0)  # A hidden pair's slope may be NaN.
                grad_q[r] = grad_q[r] + _per_head(d_logits, keys.key) * params.scale
                grad_k[column] = grad_k[column] + _per_key_head(d_logits, q, kv_heads)
                grad_v[column] = grad_v[column] + _per_key_head(_times(weights, factors), d_out, kv_heads)
        results.append([_whole(pieces, dtype) for pieces in (grad_q, grad_k, grad_v)])
    grad_query, grad_key, grad_value = (paddle.concat(batches) for batches in zip(*results, strict=True))
    return Gradients(grad_query, grad_key, grad_value, None if grad_bias is None else grad_bias.whole())


class _BiasGradient:
    """Sums tiles of the scores' gradient over the axes along which the bias broadcasts."""

    def __init__(self, bias: Tensor, tiling: Tiling) -> None:
        self._shared = [size == 1 for size in bias.shape]
        batches, rows, columns = (
            [1] if shared else [span.stop - span.start for span in spans]
            for spans, shared in zip(
                (tiling.batches, tiling.rows, tiling.columns), (self._shared[0], *self._shared[2:]), strict=True
            )
        )
        self._sums = [
            [
                [_CompensatedSum(full([b, bias.shape[1], r, c], 0, paddle.float32, bias.place)) for c in columns]
                for r in rows
            ]
            for b in batches
        ]

    def add(self, d_logits: Tensor, batch: int, row: int, column: int) -> None:
        axes = [axis for axis, shared in enumerate(self._shared) if shared]
        batch, _, row, column = (0 if axis in axes else at for axis, at in enumerate((batch, 0, row, column)))
        for axis in axes:
            d_logits = _pairwise_sum(d_logits, axis)
        self._sums[batch][row][column].add(d_logits)

    def whole(self) -> Tensor:
        return paddle.concat(
            [paddle.concat([paddle.concat([tile.total for tile in row], 3) for row in rows], 2) for rows in self._sums]
        )


class _CompensatedSum:
    """Kahan's running sum, whose error doesn't grow with the number of terms. Not every device has float64."""

    def __init__(self, zeros: Tensor) -> None:
        self.total = zeros
        self._excess = zeros

    def add(self, term: Tensor) -> None:
        corrected = term - self._excess
        total = self.total + corrected
        self._excess = (total - self.total) - corrected
        self.total = total


def _pairwise_sum(terms: Tensor, axis: int) -> Tensor:
    """Sum along an axis, which is kept. Paddle may add in one chain, whose error grows with its length."""
    length = terms.shape[axis]
    if length <= 512:
        return terms.sum(axis=axis, keepdim=True)
    first, second = paddle.split(terms, [length // 2, length - length // 2], axis)
    return _pairwise_sum(first, axis) + _pairwise_sum(second, axis)


def _logits(
    query: Tensor, keys: _Keys, tiling: Tiling, params: AttentionParams, tile: Tile
) -> tuple[Tensor, Tensor | None]:
    """A tile's scores for queries that are already scaled, and the derivative of the soft cap if there is one."""
    logits, cap_slope = _per_head(query, keys.key, transpose=True), None
    if params.softcap is not None:
        squashed = paddle.tanh(logits / params.softcap)
        logits, cap_slope = squashed * params.softcap, 1 - squashed * squashed
    return tiling.with_added_terms(logits + keys.poison, tile), cap_slope


def _key_pieces(key: Tensor, value: Tensor, tiling: Tiling, heads: int) -> Callable[[int], _Keys]:
    @cache
    def piece(column: int) -> _Keys:
        (k, k_poison), (v, v_poison) = (_finite(_piece(x[:, tiling.columns[column]])) for x in (key, value))
        batch, kv_heads, count, _ = k.shape
        poison = (k_poison + v_poison).reshape([batch, kv_heads, 1, count]).tile([1, 1, heads // kv_heads, 1])
        return _Keys(k, v, poison.reshape([batch, heads, 1, count]))

    return piece


def _finite(piece: Tensor) -> tuple[Tensor, Tensor]:
    """Zero the tokens that hold inf or NaN, which a weight of 0 would not hide, and mark them with NaN."""
    poison = (piece - piece).sum(axis=-1, keepdim=True)
    return _where(poison == 0, piece, 0), poison


def _per_head(left: Tensor, right: Tensor, *, transpose: bool = False) -> Tensor:
    """Multiply each query head's matrix by that of its key head."""
    batch, heads, rows, _ = left.shape
    grouped = left.reshape([batch, right.shape[1], -1, left.shape[3]])
    return paddle.matmul(grouped, right, transpose_y=transpose).reshape([batch, heads, rows, -1])


def _per_key_head(weights: Tensor, rows: Tensor, kv_heads: int) -> Tensor:
    """For each key, the weighted sum of rows over all the query heads in its group."""
    weights, rows = (x.reshape([x.shape[0], kv_heads, -1, x.shape[3]]) for x in (weights, rows))
    return paddle.matmul(weights, rows, transpose_x=True)


def _where(condition: Tensor | None, values: Tensor, otherwise: float) -> Tensor:
    if condition is None:
        return values
    return paddle.where(
        condition.expand(values.shape), values, full(values.shape, otherwise, values.dtype, values.place)
    )


def _times(values: Tensor, factors: Tensor | None) -> Tensor:
    return values if factors is None else values * factors


def _piece(tokens: Tensor) -> Tensor:
    return rearrange(tokens.astype("float32"), "batch tokens heads dim -> batch heads tokens dim").contiguous()


def _zero_piece(tensor: Tensor, batch: slice, tokens: slice) -> Tensor:
    shape = [batch.stop - batch.start, tensor.shape[2], tokens.stop - tokens.start, tensor.shape[3]]
    return full(shape, 0, paddle.float32, tensor.place)


def _whole(pieces: list[Tensor], dtype: object) -> Tensor:
    joined = rearrange(paddle.concat(pieces, axis=2), "batch heads tokens dim -> batch tokens heads dim")
    return joined.contiguous().astype(dtype)
