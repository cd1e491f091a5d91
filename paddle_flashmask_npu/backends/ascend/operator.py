"""CANN's attention operator: its arguments in their order, its compressed masks and its dropout mask."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ..._core.paddle_compat import empty, full
from . import aclnn
from .planning.calls import PREFIX_SHAPE, TRIANGLE_SHAPE, Mode

BATCHED = "FlashAttentionScore", "FlashAttentionScoreGrad"
PACKED = "FlashAttentionVarLenScore", "FlashAttentionUnpaddingScoreGrad"
PACKED_WITH_ALIBI = "FlashAttentionVarLenScoreV2", "FlashAttentionUnpaddingScoreGradV2"
DROPOUT = "DropoutGenMask"

MAX_HEADS, MAX_DIM = 256, 512
MAX_TOKEN_STRIDE = 65535
"""Elements from one token to the next. Beyond it CANN transposes batched inputs, but not packed ones."""
LANES = 8
"""Each softmax statistic is stored this many times in a row."""

_NO_WINDOW = 2**31 - 1
_ALLOW_EMPTY_ROWS = 2
_LINEAR_ALIBI, _SQRT_ALIBI = 2, 3


class Alibi(NamedTuple):
    slopes: Tensor
    """float32 ``[heads]`` or ``[sequences, heads]``."""
    offset: int
    sqrt: bool


class Arguments(NamedTuple):
    """What the two directions of a call share. Inputs are ``[tokens, heads, dim]`` if there are ``lengths``, and
    otherwise ``[batch, length, heads, dim]``."""

    mode: Mode
    mask: Tensor | None
    """Boolean, and True where hidden."""
    window: tuple[int, int] | None = None
    lengths: tuple[list[int], list[int]] | None = None
    """Where each sequence's queries and keys end."""
    prefix: list[int] | None = None
    alibi: Alibi | None = None
    bias: Tensor | None = None
    """``[batch, heads, queries, keys]``, in the query's dtype. It is added **before** the scale."""
    scale: float = 1.0
    keep: float = 1.0
    kept: Tensor | None = None
    """From `dropout_mask`."""


def aligned(dim: int) -> int:
    """The most that CANN pads a head dim to. Backward pads further than forward."""
    return dim + -dim % (16 if dim < 128 else 128)


def forward(query: Tensor, key: Tensor, value: Tensor, arguments: Arguments) -> tuple[Tensor, Tensor]:
    """The output, and the LSE, in the operator's order: each sequence's ``[heads, queries]`` in turn."""
    place, rows = query.place, _statistics_shape(query)
    highest, total = (empty([*rows, LANES], paddle.float32, place) for _ in range(2))
    unused, out = empty([1], query.dtype, place), empty(query.shape, query.dtype, place)
    inputs = query, key, value, *_score_tensors(arguments)
    aclnn.launch(_names(arguments)[0], place, *inputs, *_attributes(query, arguments), highest, total, unused, out)
    highest, total = (lanes.reshape([-1, LANES])[:, 0] for lanes in (highest, total))
    return out, highest + paddle.log(total)


def backward(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor, arguments: Arguments
) -> list[Tensor]:
    """The gradients of query, key and value, given a finite LSE in the order of `forward`'s."""
    place, rows = query.place, _statistics_shape(query)
    # The operator's weights are exp(score - highest) / total, so any split of the LSE between those two will do.
    highest = lse.reshape([*rows, 1]).expand([*rows, LANES])
    total = full([*rows, LANES], 1, paddle.float32, place)
    grads = [empty(x.shape, x.dtype, place) for x in (query, key, value)]
    inputs = query, key, value, grad_out, *_score_tensors(arguments), highest, total, None, out
    aclnn.launch(_names(arguments)[1], place, *inputs, *_attributes(query, arguments), *grads, None)
    return grads


def _statistics_shape(query: Tensor) -> list[int]:
    *batch, tokens, heads, _ = query.shape
    return [*batch, heads, tokens] if batch else [tokens, heads]


def _names(arguments: Arguments) -> tuple[str, str]:
    return PACKED_WITH_ALIBI if arguments.alibi else PACKED if arguments.lengths else BATCHED


def _score_tensors(arguments: Arguments) -> tuple[Tensor | None, ...]:
    """``pse``, ``dropMask``, ``paddingMask`` and ``attenMask``."""
    return arguments.alibi.slopes if arguments.alibi else arguments.bias, arguments.kept, None, arguments.mask


def _attributes(query: Tensor, arguments: Arguments) -> list[aclnn.Argument]:
    """From ``prefix`` to ``sparseMode``, or to ``pseType`` with ALiBi."""
    mode, alibi = arguments.mode, arguments.alibi
    causal = mode in (Mode.CAUSAL, Mode.TOP_LEFT_CAUSAL)
    return [
        arguments.prefix,
        *(arguments.lengths or ()),
        *(([max(alibi.offset, 0)], [max(-alibi.offset, 0)]) if alibi else ()),
        float(arguments.scale),
        float(arguments.keep),
        *(arguments.window or (_NO_WINDOW, 0 if causal else _NO_WINDOW)),
        query.shape[-2],
        "TND" if arguments.lengths else "BSND",
        _ALLOW_EMPTY_ROWS if mode is Mode.DENSE else 0,
        int(mode),
        *([_SQRT_ALIBI if alibi.sqrt else _LINEAR_ALIBI] if alibi else ()),
    ]


def dropout_mask(cells: int, probability: float, seed: int, offset: int, place: Any) -> Tensor:
    """One bit for each score of a call."""
    kept = empty([-(-cells // 128) * 16], paddle.uint8, place)
    aclnn.launch(DROPOUT, place, [cells], float(probability), seed, offset, kept)
    return kept


def triangle(place: Any) -> Tensor:
    """The compressed mask of the causal and band modes."""
    return _compressed_mask(TRIANGLE_SHAPE, place.custom_device_id())


def prefix_triangle(place: Any) -> Tensor:
    """That of the prefix mode: the triangle, over rows whose right half is hidden."""
    return _compressed_mask(PREFIX_SHAPE, place.custom_device_id())


@cache
def _compressed_mask(shape: tuple[int, int], device: int) -> Tensor:
    hidden, side = ~np.tri(*shape, dtype=bool), shape[1]
    hidden[side:, side // 2 :] = True
    return paddle.to_tensor(hidden, place=paddle.CustomPlace("npu", device))
