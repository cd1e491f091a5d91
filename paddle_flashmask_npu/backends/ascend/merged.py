"""Running any plan: each call's tokens are gathered, and its results are merged or summed with the other calls'.

A call's scratch is freed when the function that launches it returns.
"""

import math

import paddle
from paddle import Tensor

from ..._core.paddle_compat import empty
from . import operator
from .accumulators import Accumulator, OutputAccumulator
from .dense import DenseInputs, DenseLaunch
from .folded import BackwardLse, FoldedAttention
from .operator import Inputs, Statistics
from .packed import PackedLaunch
from .planning import PackedCall, Uses
from .views import View

Launch = PackedLaunch | DenseLaunch


def forward(attention: FoldedAttention, alibi_origins: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the folded output, in the query's dtype or in float32, and the ``[batch, heads, queries]`` LSE."""
    plan = attention.plan
    value_dim = attention.value.shape[2]
    totals = OutputAccumulator(attention.query, value_dim, plan.row_uses)
    dense_inputs = DenseInputs.of(attention, alibi_origins) if plan.dense_calls else None

    def run(launch: Launch) -> None:
        rows_and_heads = launch.inputs.query.shape[:-1]
        out = empty([*rows_and_heads, value_dim], attention.query.dtype, attention.place)
        statistics = Statistics.allocate(math.prod(rows_and_heads), attention.place)
        operator.forward(launch.inputs, launch.arguments, View.of(out), statistics)
        out, lse = launch.read_results(out, statistics)
        totals.merge(launch.real_rows, out, lse, may_see_nothing=launch.may_see_nothing)

    for number in range(len(plan.calls)):
        run(_prepare(attention, number, dense_inputs))
    return totals.out.total, attention.folding.unfold_lse(View.of(totals.lse.total))


def backward(
    attention: FoldedAttention,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    alibi_origins: Tensor | None,
    *,
    float32_out: bool,
) -> list[Tensor]:
    """Return the folded gradients of query, key and value, given the folded output and its gradient."""
    plan = attention.plan
    lse_layouts = BackwardLse(lse, attention)
    dense_inputs = DenseInputs.of(attention, alibi_origins) if plan.dense_calls else None

    def accumulator(like: Tensor, uses: Uses) -> Accumulator:
        # A sum of two is rounded once in any dtype. But CANN may widen all of a bfloat16 total to add to some rows.
        is_one_addition = uses.most == 2 and len(plan.calls) <= 2 and not float32_out
        return Accumulator(like, like.shape, like.dtype if uses.most < 2 or is_one_addition else paddle.float32, uses)

    grad_query = accumulator(attention.query, plan.row_uses)
    grad_key = accumulator(attention.key, plan.column_uses)
    grad_value = accumulator(attention.value, plan.column_uses)

    def run(launch: Launch) -> None:
        query_part, key_part, value_part = (empty(view.shape, view.dtype, view.place) for view in launch.inputs)
        operator.backward(
            inputs=launch.inputs,
            arguments=launch.arguments,
            out=launch.take_rows(out),
            statistics=launch.statistics_for_backward(lse_layouts),
            grad_out=launch.take_rows(grad_out),
            grads=Inputs(query=View.of(query_part), key=View.of(key_part), value=View.of(value_part)),
        )
        grad_query.add(launch.real_rows, launch.without_padding(query_part))
        grad_key.add(launch.columns, key_part.reshape([-1, *key_part.shape[-2:]]))
        grad_value.add(launch.columns, value_part.reshape([-1, *value_part.shape[-2:]]))

    for number in range(len(plan.calls)):
        run(_prepare(attention, number, dense_inputs))
    return [grad_query.total, grad_key.total, grad_value.total]


def _prepare(attention: FoldedAttention, number: int, dense_inputs: DenseInputs | None) -> Launch:
    """Gather a call's tokens, and build its mask and bias."""
    call = attention.plan.calls[number]
    if isinstance(call, PackedCall):
        return PackedLaunch(call, number, attention)
    assert dense_inputs is not None
    return DenseLaunch(call, number, attention, dense_inputs)
