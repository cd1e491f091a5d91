"""The backend's functions: what it refuses, and its two passes behind their checks at first use."""

from collections.abc import Sequence

from paddle import Tensor

from .. import selfcheck as driver
from ..contract import AttentionParams, Gradients
from . import aclnn, movement, operator, passes, selfcheck
from .planning.limits import size_refusal


def unavailable() -> str | None:
    """Return why CANN's attention operator can't be launched on this machine, or None if it can."""
    return aclnn.missing(*operator.BATCHED, *operator.PACKED, *movement.OPERATORS)


def refusal(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> str | None:
    """Return why the operator can't run this call, forward and backward, or None if it can."""
    if params.softcap is not None:
        return "Ascend's operator has no softcap"
    if params.bias_needs_grad:
        return "Ascend's operator gives no gradient for a bias"
    if reason := size_refusal(heads=query.shape[2], dim=max(key.shape[3], value.shape[3])):
        return reason
    if params.dropout is not None and not aclnn.has(operator.DROPOUT):
        return aclnn.missing(operator.DROPOUT)
    if not operator.takes_a_bias(params.scale, query.dtype) and _needs_a_bias_tensor(query, params):
        return f"softmax_scale is too near 0 for Ascend's operator to take a bias in {query.dtype}"
    return None


def reservation(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> str | None:
    """Return why a call that names no backend should not come here, though the operator could run it, or None.

    A learned bias looks constant in recompute's first forward pass. If that pass took the operator, and its replay
    took a backend that gives the bias a gradient, the two would drop different weights. A call that names this
    backend can't change its route, so it needs no such care.
    """
    if params.bias is not None and params.dropout is not None:
        return "dropout with a bias must draw one pattern whether or not the bias needs a gradient"
    return None


def forward(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, *, float32_out: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE, after checking any kind of operator call that this device hasn't yet made."""
    _check_first_use(query, value, params)
    return passes.forward(query, key, value, params, float32_out=float32_out)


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
    """Return the gradients, after checking any kind of operator call that this device hasn't yet made."""
    _check_first_use(query, value, params)
    return passes.backward(query, key, value, out, lse, grad_out, params, float32_out=float32_out)


def forward_without_lse(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
) -> tuple[Tensor, Sequence[Tensor]] | None:
    """Return the output and the operator's own statistics, or None if the plan needs an LSE to merge its calls."""
    _check_first_use(query, value, params)
    return passes.forward_without_lse(query, key, value, params)


backward_without_lse = passes.backward_without_lse  # The check before the forward pass covered this one too.


def _needs_a_bias_tensor(query: Tensor, params: AttentionParams) -> bool:
    """Return whether the operator would be given a bias: the caller's own, or ALiBi in a dense call."""
    if params.bias is None and params.alibi_slopes is None:
        return False
    return bool(passes.plan_of(query, params).dense_calls)


def _check_first_use(query: Tensor, value: Tensor, params: AttentionParams) -> None:
    """Raise if this device gives wrong results for a kind of operator call that the plan needs."""
    dims = (query.shape[3], value.shape[3])
    for kind in selfcheck.kinds_in(passes.plan_of(query, params), params, query.dtype, dims):
        check = selfcheck.attention_check(kind, query.place)
        driver.require(check.name, query.place, check.mismatch)
