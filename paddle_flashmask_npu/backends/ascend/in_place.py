"""Running a plan whose calls each take a slice of the queries and a slice of the keys, which no other call touches.

Packed documents are such a plan, with or without padding. The operator reads the caller's tensors and writes the
results where they lie. The statistics of all tokens share one pair of tensors, in which each call has its slice too.
"""

import paddle
from paddle import Tensor

from ..._core.paddle_compat import empty, full
from . import movement, operator
from .folded import FoldedAttention
from .operator import LANES, Inputs, Statistics
from .planning import PackedCall, Uses
from .tables import has_statistics_by_token
from .views import View


def forward(attention: FoldedAttention, *, for_lse: bool) -> tuple[Tensor, Statistics]:
    """Return the folded output, and the statistics. Those of a row that no call holds are set only ``for_lse``."""
    plan = attention.plan
    tokens, heads, _ = attention.query.shape
    out = _result([tokens, heads, attention.value.shape[2]], attention.query, plan.row_uses)
    if for_lse and not plan.row_uses.every_token:
        shape = [tokens * heads, LANES]
        row_max = full(shape, float("-inf"), paddle.float32, attention.place)
        row_sum = full(shape, 1, paddle.float32, attention.place)
        statistics = Statistics(row_max=View.of(row_max), row_sum=View.of(row_sum))
    else:
        statistics = Statistics.allocate(tokens * heads, attention.place)

    for number, call in enumerate(plan.packed_calls):
        inputs = _slices(call, attention.query, attention.key, attention.value)
        arguments = attention.packed_arguments(call, number)
        operator.forward(inputs, arguments, _rows(call, out), _statistics(call, statistics, heads))
    return out, statistics


def backward(attention: FoldedAttention, out: Tensor, statistics: Statistics, grad_out: Tensor) -> list[Tensor]:
    """Return the folded gradients of query, key and value, given the folded output and its gradient."""
    plan = attention.plan
    heads = attention.query.shape[1]
    grads = [
        _result(attention.query.shape, attention.query, plan.row_uses),
        _result(attention.key.shape, attention.key, plan.column_uses),
        _result(attention.value.shape, attention.value, plan.column_uses),
    ]
    for number, call in enumerate(plan.packed_calls):
        operator.backward(
            inputs=_slices(call, attention.query, attention.key, attention.value),
            arguments=attention.packed_arguments(call, number),
            out=_rows(call, out),
            statistics=_statistics(call, statistics, heads),
            grad_out=_rows(call, grad_out),
            grads=_slices(call, *grads),
        )
    return grads


def lse_of(attention: FoldedAttention, statistics: Statistics) -> Tensor:
    """Return the caller's ``[batch, heads, queries]`` LSE, from the statistics that `forward` made for it."""
    plan = attention.plan
    if has_statistics_by_token(plan):
        return attention.folding.unfold_lse(statistics.lse().split_first_axis(attention.query.shape[:2]))
    lse = movement.gather(statistics.lse(), attention.tables.view("statistics positions"))
    return lse.reshape([plan.options.batch, -1, len(plan.diagonal)])


def statistics_of(attention: FoldedAttention, lse: Tensor) -> Statistics:
    """Return statistics for `backward`, from a contiguous ``[batch, heads, queries]`` LSE."""
    if has_statistics_by_token(attention.plan):
        return Statistics.from_lse(View.of(attention.folding.fold_lse(lse)))
    return Statistics.from_lse(attention.tables.tokens("lse positions").take(lse.reshape([-1])))


def _result(shape: list[int], like: Tensor, uses: Uses) -> Tensor:
    """Return room for an output or a gradient. It is filled with zeros only if the calls leave some tokens out."""
    return empty(shape, like.dtype, like.place) if uses.every_token else full(shape, 0, like.dtype, like.place)


def _rows(call: PackedCall, tensor: Tensor) -> View:
    return View.of(tensor).narrow(0, int(call.pieces.top[0]), call.num_rows)


def _columns(call: PackedCall, tensor: Tensor) -> View:
    return View.of(tensor).narrow(0, int(call.pieces.left[0]), call.num_columns)


def _slices(call: PackedCall, query: Tensor, key: Tensor, value: Tensor) -> Inputs:
    return Inputs(query=_rows(call, query), key=_columns(call, key), value=_columns(call, value))


def _statistics(call: PackedCall, statistics: Statistics, heads: int) -> Statistics:
    return statistics.narrow(int(call.pieces.top[0]) * heads, call.num_rows * heads)
