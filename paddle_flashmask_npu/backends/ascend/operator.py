"""CANN's attention operator: its limits, its arguments in their order, its compressed masks and its dropout mask."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ..._core.arrays import ceil_div
from ..._core.paddle_compat import DType, Place, empty
from . import aclnn
from .planning.calls import PREFIX_SHAPE, TRIANGLE_SHAPE, SparseMode
from .views import View


class OperatorNames(NamedTuple):
    """The names, without ``aclnn``, of an operator and of its gradient."""

    forward: str
    backward: str


BATCHED = OperatorNames(forward="FlashAttentionScore", backward="FlashAttentionScoreGrad")
PACKED = OperatorNames(forward="FlashAttentionVarLenScore", backward="FlashAttentionUnpaddingScoreGrad")
PACKED_WITH_ALIBI = OperatorNames(forward="FlashAttentionVarLenScoreV2", backward="FlashAttentionUnpaddingScoreGradV2")
PACKED_BY_TOKEN = OperatorNames(forward="FlashAttentionVarLenScoreV4", backward="FlashAttentionUnpaddingScoreGradV4")
"""The form of newer releases, whose statistics can be in the order of the tokens. It has no ALiBi."""
DROPOUT = "DropoutGenMask"

UNEQUAL_DIMS = (192, 128)
"""The dims of key and value that a CANN with `PACKED_BY_TOKEN` takes as they are. It would pad others itself."""
LANES = 8
"""The operator stores each softmax statistic this many times in a row."""
LARGEST_BIAS = {paddle.float16: 6e4, paddle.bfloat16: 1e30, paddle.float32: 1e30}
"""A bias has the query's dtype, and is clipped to this size so that it stays finite there."""
HUGE_LSE = 1e30
"""As a row's LSE in backward, this gives all its keys a weight of 0. The operator needs a finite LSE."""

_NEGLIGIBLE_BIAS = 100
"""A key whose bias lies this far below its row's largest has no weight."""
_UNLIMITED = 2**31 - 1
"""The ``preTokens`` or ``nextTokens`` of a side that has no window."""
_ALLOW_EMPTY_ROWS = 2
"""The ``innerPrecise`` under which a row may see nothing."""
_STATISTICS_BY_TOKEN = "same_as_input"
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
    statistics_by_token: bool = False
    """Whether the statistics are a true ``[tokens, heads]``, and not each sequence's ``[heads, queries]`` in turn."""


class Inputs(NamedTuple):
    """What a launch reads, or the gradients that it writes, in the layout that `OperatorArguments` describes."""

    query: View
    key: View
    value: View


class Statistics(NamedTuple):
    """The softmax statistics of some rows, each float32 ``[rows * heads, LANES]``. The LSE is ``max + log(sum)``."""

    row_max: View
    row_sum: View

    @classmethod
    def allocate(cls, count: int, place: Place) -> "Statistics":
        """Return room for the statistics of ``count`` rows and heads."""
        row_max = empty([count, LANES], paddle.float32, place)
        row_sum = empty([count, LANES], paddle.float32, place)
        return cls(row_max=View.of(row_max), row_sum=View.of(row_sum))

    @classmethod
    def from_lse(cls, lse: View) -> "Statistics":
        """Return statistics that a backward launch can take for a finite, contiguous LSE in the operator's order.

        The operator's weights are ``exp(score - max) / sum``, so the LSE as the maximum and 1 as the sum will do.
        CANN spreads both over their lanes itself.
        """
        count = math.prod(lse.shape)
        one = View.of(_one(lse.place.custom_device_id()))
        return cls(row_max=lse.reshape([count, 1]).expand([count, LANES]), row_sum=one.expand([count, LANES]))

    def narrow(self, start: int, length: int) -> "Statistics":
        """Return the statistics of ``length`` rows and heads from ``start``."""
        return Statistics._make(statistic.narrow(0, start, length) for statistic in self)

    def lse(self) -> View:
        """Return the flat LSE, in the same order, of statistics that are whole tensors."""
        all_lanes = self.row_max.tensor + paddle.log(self.row_sum.tensor)
        return View.of(all_lanes).select(1, 0)


@lru_cache(64)
def _one(device: int) -> Tensor:
    return paddle.to_tensor(np.ones((1, 1), np.float32), place=paddle.CustomPlace("npu", device))


def takes_a_bias(scale: float, dtype: DType) -> bool:
    """Return whether a bias can be given. The operator scales it too, so it is divided by the scale, and must fit."""
    return abs(scale) * LARGEST_BIAS[dtype] >= _NEGLIGIBLE_BIAS


def forward(inputs: Inputs, arguments: OperatorArguments, out: View, statistics: Statistics) -> None:
    """Launch the operator, which writes ``out`` and ``statistics``."""
    query = inputs.query
    unused_softmax_out = empty([1], query.dtype, query.place)
    order = [_STATISTICS_BY_TOKEN] if arguments.statistics_by_token else []
    attributes = [*_attributes(query, arguments), *order]
    outputs = [*_shaped_for(query, statistics), unused_softmax_out, out]
    aclnn.launch(_names(arguments).forward, query.place, *inputs, *_score_tensors(arguments), *attributes, *outputs)


def backward(
    inputs: Inputs, arguments: OperatorArguments, out: View, statistics: Statistics, grad_out: View, grads: Inputs
) -> None:
    """Launch the operator's gradient, which writes ``grads``."""
    query = inputs.query
    unused_softmax_in = None
    unused_grad_bias = None
    order = [_STATISTICS_BY_TOKEN] if arguments.statistics_by_token else []
    tensors = [*inputs, grad_out, *_score_tensors(arguments), *_shaped_for(query, statistics), unused_softmax_in, out]
    outputs = [*grads, unused_grad_bias]
    aclnn.launch(_names(arguments).backward, query.place, *tensors, *_attributes(query, arguments), *outputs, *order)


def _shaped_for(query: View, statistics: Statistics) -> list[View]:
    """Return the statistics in the shape that the operator demands, whatever order they are in."""
    *batch, tokens, heads, _ = query.shape
    shape = [*batch, heads, tokens] if batch else [tokens, heads]
    return [statistic.split_first_axis(shape) for statistic in statistics]


def _names(arguments: OperatorArguments) -> OperatorNames:
    """Return the form of the operator that takes these arguments."""
    if arguments.alibi is not None:
        return PACKED_WITH_ALIBI
    if arguments.sequence_ends is None:
        return BATCHED
    return PACKED_BY_TOKEN if arguments.statistics_by_token else PACKED


def _score_tensors(arguments: OperatorArguments) -> list[Tensor | None]:
    """Return the operator's arguments ``pse``, ``dropMask``, ``paddingMask`` and ``attenMask``."""
    pse = arguments.bias if arguments.alibi is None else arguments.alibi.slopes
    unused_padding_mask = None
    return [pse, arguments.dropout_mask, unused_padding_mask, arguments.mask]


def _attributes(query: View, arguments: OperatorArguments) -> list[aclnn.Argument]:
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
