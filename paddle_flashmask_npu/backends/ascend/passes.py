"""The backend's passes: plan the calls, fold the tensors, run the calls in place or merged, and unfold the results."""

from collections.abc import Sequence

import paddle
from paddle import Tensor

from ..._core.paddle_compat import DType
from ..._core.tensors import without_autocast
from ..contract import AttentionParams, Gradients
from ..distant_rows import AlibiOrigins, forward_with_alibi, origins_for_backward
from . import aclnn, in_place, merged, movement, operator
from .delta import output_with_same_delta
from .folded import FoldedAttention
from .operator import Statistics
from .planning import CallPlan, PlanOptions, plan_for
from .views import View


def plan_of(query: Tensor, params: AttentionParams, *, has_origins: bool = False) -> CallPlan:
    """Return the operator calls that compute this attention. ALiBi that ``has_origins`` is always a bias."""
    has_alibi = params.alibi_slopes is not None
    has_bias = params.bias is not None
    # One argument of the operator holds either the slopes or a bias.
    own_alibi = has_alibi and not has_bias and not has_origins and aclnn.has(*operator.PACKED_WITH_ALIBI)
    options = PlanOptions(
        batch=query.shape[0],
        heads=query.shape[2],
        alibi=own_alibi,
        bias=has_bias or (has_alibi and not own_alibi),
        dropout=params.dropout is not None,
    )
    return plan_for(params.mask, params.positions, options, params.block_mask)


def _checks_for_distant_rows(query: Tensor, params: AttentionParams) -> bool:
    """Return whether a pass reads its LSE on the host, to find the rows whose ALiBi float32 would round.

    That waits for the device. Half precision's bound is wide enough to do without. A pass that finds such a row has
    other calls, and so another dropout pattern, which backward might not draw again.
    """
    if params.alibi_slopes is None or query.dtype != paddle.float32 or params.dropout is not None:
        return False
    return operator.takes_a_bias(params.scale, query.dtype)


def forward(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, *, float32_out: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the output, ``[batch, queries, heads, value dim]``, and the float32 LSE, ``[batch, heads, queries]``."""
    if _checks_for_distant_rows(query, params):
        return forward_with_alibi(_forward, query, key, value, params, float32_out)
    return _forward(query, key, value, params, float32_out, None)


@without_autocast
def _forward(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, float32_out: bool, origins: AlibiOrigins | None
) -> tuple[Tensor, Tensor]:
    plan = plan_of(query, params, has_origins=origins is not None)
    attention = FoldedAttention(query, key, value, params, plan, is_backward=False)
    if plan.runs_in_place:
        out, statistics = in_place.forward(attention, for_lse=True)
        lse = in_place.lse_of(attention, statistics)
    else:
        out, lse = merged.forward(attention, None if origins is None else origins.distances)
    out = attention.with_dropout_factor(out).astype("float32" if float32_out else query.dtype)
    return attention.folding.unfold_rows(out, value.shape[3]), lse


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
    """Return the gradients of query, key and value. ``out`` and ``lse`` may come from a larger attention."""
    origins = None
    if _checks_for_distant_rows(query, params):
        origins, lse = origins_for_backward(_forward, query, key, value, params, lse)
    plan = plan_of(query, params, has_origins=origins is not None)
    attention = FoldedAttention(query, key, value, params, plan, is_backward=True)
    out = attention.folding.fold_rows(output_with_same_delta(out, grad_out))
    grad_out = attention.folding.fold_rows(grad_out)
    lse = movement.as_tensor(lse)
    if plan.runs_in_place:
        grads = in_place.backward(attention, out, in_place.statistics_of(attention, lse), grad_out)
    else:
        distances = None if origins is None else origins.distances
        grads = merged.backward(attention, out, lse, grad_out, distances, float32_out=float32_out)
    return _unfolded(attention, grads, key, value, paddle.float32 if float32_out else query.dtype)


@without_autocast
def forward_without_lse(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
) -> tuple[Tensor, Sequence[Tensor]] | None:
    """Return the output and the operator's own statistics, or None if the plan needs an LSE to merge its calls."""
    plan = plan_of(query, params)
    if not plan.runs_in_place or _checks_for_distant_rows(query, params):
        return None
    attention = FoldedAttention(query, key, value, params, plan, is_backward=False)
    out, statistics = in_place.forward(attention, for_lse=False)
    return attention.folding.unfold_rows(out, value.shape[3]), tuple(view.tensor for view in statistics)


@without_autocast
def backward_without_lse(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    statistics: Sequence[Tensor],
    grad_out: Tensor,
    params: AttentionParams,
) -> Gradients:
    """Return the gradients of query, key and value, from the results of `forward_without_lse`."""
    attention = FoldedAttention(query, key, value, params, plan_of(query, params), is_backward=True)
    out = attention.folding.fold_rows(out)
    grad_out = attention.folding.fold_rows(grad_out)
    grads = in_place.backward(attention, out, Statistics._make(map(View.of, statistics)), grad_out)
    return _unfolded(attention, grads, key, value, query.dtype)


def _unfolded(attention: FoldedAttention, grads: list[Tensor], key: Tensor, value: Tensor, dtype: DType) -> Gradients:
    """Return the folded gradients of query, key and value in the caller's layout."""
    grad_query, grad_key, grad_value = grads
    folding = attention.folding
    return Gradients(
        query=folding.unfold_rows(grad_query, key.shape[3]).astype(dtype),
        key=folding.unfold_columns(grad_key, key.shape[3]).astype(dtype),
        value=folding.unfold_columns(grad_value, value.shape[3]).astype(dtype),
    )
