"""FlashAttention's forward and backward passes, in ordinary Paddle operations.

Inputs and results are ``[batch, tokens, heads, dim]``. In between, each chunk of tokens is float32
``[batch, heads, tokens, dim]``, and each tile of scores is ``[batch, heads, rows, columns]``.
"""

from typing import NamedTuple

import paddle
from einops import rearrange
from paddle import Tensor

from ..._core.paddle_compat import DType, full
from ..._core.tensors import keep_where, without_autocast
from ..contract import AttentionParams, Gradients
from ..distant_rows import AlibiOrigins, forward_with_alibi, origins_for_backward
from ..merge import LOWEST, softmax_weight
from .bias_gradient import BiasGradient
from .tile_terms import TileTerms
from .tiling import Chunk, Tile, Tiling


class _KeyChunk(NamedTuple):
    """One chunk of keys and values, in which those that aren't finite are zeros."""

    key: Tensor
    value: Tensor
    nan_marks: Tensor
    """``[batch, query heads, 1, keys]``: NaN for such a key or value, and otherwise 0. It is added to the scores."""


class _KeyChunks:
    """The keys and values of some batch rows. Each chunk is converted when a tile first needs it."""

    def __init__(self, key: Tensor, value: Tensor, query_heads: int) -> None:
        self._key = key
        self._value = value
        self._query_heads = query_heads
        self._converted: dict[int, _KeyChunk] = {}

    def of(self, tile: Tile) -> _KeyChunk:
        """Return the chunk that holds a tile's keys."""
        if tile.columns.number not in self._converted:
            self._converted[tile.columns.number] = self._convert(tile.columns.indices)
        return self._converted[tile.columns.number]

    def _convert(self, tokens: slice) -> _KeyChunk:
        key, key_marks = _zero_non_finite(_heads_first(self._key[:, tokens]))
        value, value_marks = _zero_non_finite(_heads_first(self._value[:, tokens]))
        batch, kv_heads, count, _ = key.shape
        marks = (key_marks + value_marks).reshape([batch, kv_heads, 1, count])
        marks = marks.tile([1, 1, self._query_heads // kv_heads, 1]).reshape([batch, self._query_heads, 1, count])
        return _KeyChunk(key=key, value=value, nan_marks=marks)


class _QueryChunk(NamedTuple):
    """What the backward pass needs of one chunk of rows. ``lse`` and ``delta`` are ``[batch, heads, rows, 1]``."""

    scaled_query: Tensor
    grad_out: Tensor
    lse: Tensor
    delta: Tensor


@without_autocast
def forward(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, *, float32_out: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the output, ``[batch, queries, heads, value dim]``, and the LSE, ``[batch, heads, queries]``."""
    if params.alibi_slopes is not None:
        return forward_with_alibi(_forward_pass, query, key, value, params, float32_out)
    return _forward_pass(query, key, value, params, float32_out, origins=None)


def _forward_pass(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, float32_out: bool, origins: AlibiOrigins | None
) -> tuple[Tensor, Tensor]:
    """Attend with each chunk of rows in turn. With ``origins``, each row counts ALiBi's distances from its own."""
    tiling = Tiling(query, params)
    terms = TileTerms(query, params, tiling.side, origins)
    outs = []
    lses = []
    for batch in tiling.batches:
        keys = _KeyChunks(key[batch.indices], value[batch.indices], query_heads=query.shape[2])
        out_chunks = []
        lse_chunks = []
        for rows in tiling.rows:
            scaled_query = _heads_first(query[batch.indices, rows.indices]) * params.scale
            tiles = list(tiling.live_tiles(batch, rows))
            out, lse = _online_softmax(scaled_query, keys, tiles, terms, value_dim=value.shape[3])
            out_chunks.append(out)
            lse_chunks.append(lse)
        outs.append(_join_chunks(out_chunks, paddle.float32 if float32_out else query.dtype))
        lses.append(paddle.concat(lse_chunks, axis=2))
    return paddle.concat(outs), paddle.concat(lses)


def _online_softmax(
    scaled_query: Tensor, keys: _KeyChunks, tiles: list[Tile], terms: TileTerms, value_dim: int
) -> tuple[Tensor, Tensor]:
    """Return one chunk of rows' output, ``[batch, heads, rows, value dim]``, and its LSE, over that chunk's tiles."""
    batch, heads, rows, _ = scaled_query.shape
    place = scaled_query.place
    row_max = full([batch, heads, rows, 1], LOWEST, paddle.float32, place)
    row_sum = full([batch, heads, rows, 1], 0, paddle.float32, place)
    out = full([batch, heads, rows, value_dim], 0, paddle.float32, place)
    for tile in tiles:
        key_chunk = keys.of(tile)
        scores, _ = _tile_scores(scaled_query, key_chunk, terms, tile)
        scores = _unless_hidden(scores, terms.visible(tile), float("-inf"))

        new_max = paddle.maximum(row_max, scores.max(axis=-1, keepdim=True))
        weights = softmax_weight(scores - new_max)
        rescale = softmax_weight(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * rescale + weights.sum(axis=-1, keepdim=True)
        kept_weights = _times(weights, terms.dropout_factors(tile))
        out = out * rescale + _matmul_by_kv_head(kept_weights, key_chunk.value)

    lse = (row_max + paddle.log(row_sum)).squeeze(-1)
    return out / row_sum.clip(min=1.0), lse  # The sum is 0 for a row that sees nothing, and otherwise at least 1.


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
    """Return the gradients of the query, the key and the value, and that of the bias if it needs one."""
    origins = None
    if params.alibi_slopes is not None:
        origins, lse = origins_for_backward(_forward_pass, query, key, value, params, lse)
    tiling = Tiling(query, params)
    terms = TileTerms(query, params, tiling.side, origins)
    grad_bias = BiasGradient(params.bias, tiling) if params.bias_needs_grad else None
    dtype = paddle.float32 if float32_out else query.dtype

    grad_queries = []
    grad_keys = []
    grad_values = []
    for batch in tiling.batches:
        keys = _KeyChunks(key[batch.indices], value[batch.indices], query_heads=query.shape[2])
        grad_q = _zero_chunks(query, batch, tiling.rows)
        grad_k = _zero_chunks(key, batch, tiling.columns)
        grad_v = _zero_chunks(value, batch, tiling.columns)
        for rows in tiling.rows:
            i = rows.number
            tokens = (batch.indices, rows.indices)
            row_lse = lse[batch.indices, :, rows.indices]
            query_chunk = _query_chunk(query[tokens], out[tokens], grad_out[tokens], row_lse, params.scale)
            for tile in tiling.live_tiles(batch, rows):
                j = tile.columns.number
                grad_scaled_query, grad_key, grad_value = _backward_tile(
                    query_chunk, keys.of(tile), terms, tile, grad_bias
                )
                grad_q[i] = grad_q[i] + grad_scaled_query * params.scale
                grad_k[j] = grad_k[j] + grad_key
                grad_v[j] = grad_v[j] + grad_value
        grad_queries.append(_join_chunks(grad_q, dtype))
        grad_keys.append(_join_chunks(grad_k, dtype))
        grad_values.append(_join_chunks(grad_v, dtype))

    return Gradients(
        query=paddle.concat(grad_queries),
        key=paddle.concat(grad_keys),
        value=paddle.concat(grad_values),
        bias=None if grad_bias is None else grad_bias.total(),
    )


def _query_chunk(query: Tensor, out: Tensor, grad_out: Tensor, lse: Tensor, scale: float) -> _QueryChunk:
    """Convert one chunk of rows for the backward pass, and compute each row's ``delta = grad_out . out``.

    A row whose query or ``grad_out`` isn't finite gets zeros and an LSE of NaN, which reaches just the keys it sees.
    """
    scaled_query, query_marks = _zero_non_finite(_heads_first(query) * scale)
    grad_out, grad_out_marks = _zero_non_finite(_heads_first(grad_out))
    return _QueryChunk(
        scaled_query=scaled_query,
        grad_out=grad_out,
        lse=lse.unsqueeze(-1).clip(min=LOWEST) + query_marks + grad_out_marks,
        delta=(grad_out * _heads_first(out)).sum(axis=-1, keepdim=True),
    )


def _backward_tile(
    rows: _QueryChunk, keys: _KeyChunk, terms: TileTerms, tile: Tile, grad_bias: BiasGradient | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return one tile's share of the gradients of its scaled queries, its keys and its values; add to the bias's."""
    visible = terms.visible(tile)
    dropout_factors = terms.dropout_factors(tile)

    # P = exp(S - lse)
    scores, cap_derivative = _tile_scores(rows.scaled_query, keys, terms, tile)
    weights = _unless_hidden(softmax_weight(scores - rows.lse), visible, 0)

    # dP = dO V^T, and dS = P * (dP - delta)
    grad_weights = _times(_matmul_by_kv_head(rows.grad_out, keys.value, transpose=True), dropout_factors)
    grad_scores = _unless_hidden(weights * (grad_weights - rows.delta), visible, 0)

    # The bias is added after the soft cap, so its gradient is dS before the cap's derivative.
    if grad_bias is not None:
        grad_bias.add(grad_scores, tile)
    if cap_derivative is not None:
        grad_scores = _unless_hidden(grad_scores * cap_derivative, visible, 0)  # A hidden pair's derivative may be NaN.

    # dQ = dS K, dK = dS^T Q, and dV = P^T dO
    kv_heads = keys.key.shape[1]
    grad_scaled_query = _matmul_by_kv_head(grad_scores, keys.key)
    grad_key = _sum_rows_for_each_key(grad_scores, rows.scaled_query, kv_heads)
    grad_value = _sum_rows_for_each_key(_times(weights, dropout_factors), rows.grad_out, kv_heads)
    return grad_scaled_query, grad_key, grad_value


def _tile_scores(scaled_query: Tensor, keys: _KeyChunk, terms: TileTerms, tile: Tile) -> tuple[Tensor, Tensor | None]:
    """Return a tile's scores, with every term but not yet masked, and the soft cap's derivative if there is a cap."""
    products = _matmul_by_kv_head(scaled_query, keys.key, transpose=True)
    scores, cap_derivative = terms.apply_softcap(products)
    return terms.add_bias_and_alibi(scores + keys.nan_marks, tile), cap_derivative


def _zero_non_finite(chunk: Tensor) -> tuple[Tensor, Tensor]:
    """Zero the tokens that hold inf or NaN, which a weight of 0 would not hide, since ``0 * NaN`` is NaN.

    Also returns ``[batch, heads, tokens, 1]`` marks, which are NaN for those tokens and 0 for the others.
    """
    marks = (chunk - chunk).sum(axis=-1, keepdim=True)
    return keep_where(chunk, marks == 0, 0), marks


def _matmul_by_kv_head(left: Tensor, right: Tensor, *, transpose: bool = False) -> Tensor:
    """Multiply each query head's matrix in ``left`` by its key head's in ``right``, or by the transpose of that."""
    batch, heads, rows, depth = left.shape
    kv_heads = right.shape[1]
    stacked_heads = left.reshape([batch, kv_heads, -1, depth])
    return paddle.matmul(stacked_heads, right, transpose_y=transpose).reshape([batch, heads, rows, -1])


def _sum_rows_for_each_key(factors: Tensor, rows: Tensor, kv_heads: int) -> Tensor:
    """Return ``factors^T @ rows``, summed over the query heads of each key head: ``[batch, kv heads, keys, dim]``.

    ``factors`` is ``[batch, heads, rows, keys]``, and ``rows`` is ``[batch, heads, rows, dim]``.
    """
    batch, _, _, keys = factors.shape
    stacked_factors = factors.reshape([batch, kv_heads, -1, keys])
    stacked_rows = rows.reshape([batch, kv_heads, -1, rows.shape[3]])
    return paddle.matmul(stacked_factors, stacked_rows, transpose_x=True)


def _unless_hidden(values: Tensor, visible: Tensor | None, otherwise: float) -> Tensor:
    """Put ``otherwise`` in place of a tile's hidden values. ``visible`` is None if nothing is hidden."""
    return values if visible is None else keep_where(values, visible, otherwise)


def _times(values: Tensor, factors: Tensor | None) -> Tensor:
    return values if factors is None else values * factors


def _heads_first(tokens: Tensor) -> Tensor:
    return rearrange(tokens.astype("float32"), "batch tokens heads dim -> batch heads tokens dim").contiguous()


def _zero_chunks(like: Tensor, batch: Chunk, chunks: list[Chunk]) -> list[Tensor]:
    """Return float32 zeros, ``[batch, heads, tokens, dim]``, for each chunk of a tensor's tokens."""
    _, _, heads, dim = like.shape
    return [full([batch.size, heads, tokens.size, dim], 0, paddle.float32, like.place) for tokens in chunks]


def _join_chunks(chunks: list[Tensor], dtype: DType) -> Tensor:
    """Join ``[batch, heads, tokens, dim]`` chunks into one contiguous ``[batch, tokens, heads, dim]`` of ``dtype``."""
    joined = rearrange(paddle.concat(chunks, axis=2), "batch heads tokens dim -> batch tokens heads dim")
    return joined.contiguous().astype(dtype)
