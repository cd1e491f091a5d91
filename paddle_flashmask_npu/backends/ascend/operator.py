"""CANN's attention operator: its limits, its arguments in their order, its compressed masks and its dropout mask."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ..._core.arrays import ceil_div
from ..._core.paddle_compat import Place, empty, full
from . import aclnn
from .planning.calls import PREFIX_SHAPE, TRIANGLE_SHAPE, SparseMode


class OperatorNames(NamedTuple):
    """The names, without ``aclnn``, of an operator and of its gradient."""

    forward: str
    backward: str


BATCHED = OperatorNames(forward="FlashAttentionScore", backward="FlashAttentionScoreGrad")
PACKED = OperatorNames(forward="FlashAttentionVarLenScore", backward="FlashAttentionUnpaddingScoreGrad")
PACKED_WITH_ALIBI = OperatorNames(forward="FlashAttentionVarLenScoreV2", backward="FlashAttentionUnpaddingScoreGradV2")
DROPOUT = "DropoutGenMask"

MAX_HEADS = 256
MAX_DIM = 512
MAX_TOKEN_STRIDE = 65535
"""The most elements from one token to the next. Beyond it CANN transposes batched inputs, but not packed ones."""
LANES = 8
"""The operator stores each softmax statistic this many times in a row."""
LARGEST_BIAS = {paddle.float16: 6e4, paddle.bfloat16: 1e30, paddle.float32: 1e30}
"""A bias has the query's dtype, and is clipped to this size so that it stays finite there."""
HUGE_LSE = 1e30
"""As a row's LSE in backward, this gives all its keys a weight of 0. The operator needs a finite LSE."""

_UNLIMITED = 2**31 - 1
"""The ``preTokens`` or ``nextTokens`` of a side that has no window."""
_ALLOW_EMPTY_ROWS = 2
"""The ``innerPrecise`` under which a row may see nothing."""
_PSE_TYPE_LINEAR_ALIBI = 2
_PSE_TYPE_SQRT_ALIBI = 3


class Alibi(NamedTuple):
    """The operator's own ALiBi: minus the slope times the distance ``abs(i + offset - j)``, or times its root."""

    slopes: Tensor
    """float32 ``[heads]`` or ``[sequences, heads]``."""
    offset: int
    sqrt: bool


class SequenceEnds(NamedTuple):
    """Cumulative lengths without the leading 0: where each sequence's queries and keys end."""

    queries: list[int]
    keys: list[int]


class OperatorArguments(NamedTuple):
    """Everything that the forward and backward launches of one call share, besides query, key and value.

    Those are ``[tokens, heads, dim]`` if there are ``sequence_ends``, and otherwise ``[batch, length, heads, dim]``.
    """

    mode: SparseMode
    mask: Tensor | None
    """Boolean, and True where hidden: a dense ``[batch, heads or 1, queries, keys]``, or a compressed mask."""
    window: tuple[int, int] | None = None
    """For a band: how many keys a row sees before and after its diagonal."""
    sequence_ends: SequenceEnds | None = None
    prefixes: list[int] | None = None
    """For the prefix mode: how many leading keys all rows of each sequence see."""
    alibi: Alibi | None = None
    bias: Tensor | None = None
    """``[batch, heads, queries, keys]``, in the query's dtype. It is added **before** the scale."""
    scale: float = 1.0
    keep_probability: float = 1.0
    dropout_mask: Tensor | None = None


def padded_dim(dim: int) -> int:
    """Return the most that CANN pads a head dim to. Backward pads further than forward."""
    multiple = 16 if dim < 128 else 128
    return ceil_div(dim, multiple) * multiple


def forward(query: Tensor, key: Tensor, value: Tensor, arguments: OperatorArguments) -> tuple[Tensor, Tensor]:
    """Launch the operator. Return the output, shaped as the query, and the LSE.

    The LSE is flat, and in the operator's order: each sequence's ``[heads, queries]`` in turn.
    """
    place = query.place
    row_max = empty([*_statistics_shape(query), LANES], paddle.float32, place)
    row_sum = empty(row_max.shape, paddle.float32, place)
    unused_softmax_out = empty([1], query.dtype, place)
    out = empty(query.shape, query.dtype, place)
    inputs = [query, key, value, *_score_tensors(arguments)]
    outputs = [row_max, row_sum, unused_softmax_out, out]
    aclnn.launch(_names(arguments).forward, place, *inputs, *_attributes(query, arguments), *outputs)
    return out, _first_lane(row_max) + paddle.log(_first_lane(row_sum))


def backward(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor, arguments: OperatorArguments
) -> list[Tensor]:
    """Launch the operator's gradient. Return the gradients of query, key and value.

    ``lse`` must be finite, and hold each sequence's ``[heads, queries]`` in turn.
    """
    place = query.place
    row_max, row_sum = statistics_from_lse(lse.reshape([*_statistics_shape(query), 1]))
    grads = [empty(tensor.shape, tensor.dtype, place) for tensor in (query, key, value)]
    unused_softmax_in = None
    unused_grad_bias = None
    inputs = [query, key, value, grad_out, *_score_tensors(arguments), row_max, row_sum, unused_softmax_in, out]
    aclnn.launch(_names(arguments).backward, place, *inputs, *_attributes(query, arguments), *grads, unused_grad_bias)
    return grads


def statistics_from_lse(lse: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ``[..., LANES]`` row maximum and row sum that a backward launch takes, for a ``[..., 1]`` LSE.

    The operator's weights are ``exp(score - row_max) / row_sum``, so the LSE as the maximum and 1 as the sum will do.
    """
    shape = [*lse.shape[:-1], LANES]
    return lse.expand(shape), full(shape, 1, paddle.float32, lse.place)


def _first_lane(statistic: Tensor) -> Tensor:
    return statistic.reshape([-1, LANES])[:, 0]


def _statistics_shape(query: Tensor) -> list[int]:
    """Return the shape, less the lanes, that the operator demands of its statistics, whatever order they are in."""
    *batch, tokens, heads, _ = query.shape
    return [*batch, heads, tokens] if batch else [tokens, heads]


def _names(arguments: OperatorArguments) -> OperatorNames:
    """Return the form of the operator that takes these arguments."""
    if arguments.alibi is not None:
        return PACKED_WITH_ALIBI
    return BATCHED if arguments.sequence_ends is None else PACKED


def _score_tensors(arguments: OperatorArguments) -> list[Tensor | None]:
    """Return the operator's arguments ``pse``, ``dropMask``, ``paddingMask`` and ``attenMask``."""
    pse = arguments.bias if arguments.alibi is None else arguments.alibi.slopes
    unused_padding_mask = None
    return [pse, arguments.dropout_mask, unused_padding_mask, arguments.mask]


def _attributes(query: Tensor, arguments: OperatorArguments) -> list[aclnn.Argument]:
    """Return the operator's arguments from ``prefix`` to ``sparseMode``, or to ``pseType`` with ALiBi."""
    mode = arguments.mode
    alibi = arguments.alibi
    is_causal = mode in (SparseMode.CAUSAL, SparseMode.TOP_LEFT_CAUSAL)
    pre_tokens, next_tokens = arguments.window or (_UNLIMITED, 0 if is_causal else _UNLIMITED)
    heads = query.shape[-2]
    layout = "BSND" if arguments.sequence_ends is None else "TND"
    inner_precise = _ALLOW_EMPTY_ROWS if mode is SparseMode.DENSE else 0

    attributes: list[aclnn.Argument] = [arguments.prefixes]
    if arguments.sequence_ends is not None:
        attributes += [arguments.sequence_ends.queries, arguments.sequence_ends.keys]
    if alibi is not None:
        query_start = max(alibi.offset, 0)
        key_start = max(-alibi.offset, 0)
        attributes += [[query_start], [key_start]]
    attributes += [float(arguments.scale), float(arguments.keep_probability), pre_tokens, next_tokens]
    attributes += [heads, layout, inner_precise, int(mode)]
    if alibi is not None:
        attributes.append(_PSE_TYPE_SQRT_ALIBI if alibi.sqrt else _PSE_TYPE_LINEAR_ALIBI)
    return attributes


def dropout_mask(num_scores: int, drop_probability: float, seed: int, offset: int, place: Place) -> Tensor:
    """Draw one bit for each score of a call, where 1 keeps the score. The bits are uint8, in blocks of 128."""
    bits = empty([ceil_div(num_scores, 128) * 16], paddle.uint8, place)
    aclnn.launch(DROPOUT, place, [num_scores], float(drop_probability), seed, offset, bits)
    return bits


def triangle_mask(place: Place) -> Tensor:
    """Return the compressed mask of the causal and band modes, which is True strictly above the diagonal."""
    return _compressed_mask(TRIANGLE_SHAPE, place.custom_device_id())


def prefix_mask(place: Place) -> Tensor:
    """Return the compressed mask of the prefix mode: the causal triangle, over rows whose right half is True."""
    return _compressed_mask(PREFIX_SHAPE, place.custom_device_id())


@lru_cache(64)
def _compressed_mask(shape: tuple[int, int], device: int) -> Tensor:
    rows, side = shape
    hidden = ~np.tri(rows, side, dtype=bool)
    hidden[side:, side // 2 :] = True
    return paddle.to_tensor(hidden, place=paddle.CustomPlace("npu", device))
