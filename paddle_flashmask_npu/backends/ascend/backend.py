"""The backend's functions: what it refuses, and its passes behind their checks at first use."""

import functools
from collections.abc import Iterator

import paddle
from paddle import Tensor

from .. import selfcheck
from ..contract import AttentionParams, Gradients
from . import aclnn, operator, passes, trials
from .dense import LARGEST_BIAS
from .planning import Mode

_NEGLIGIBLE_BIAS = 100
"""A key whose bias lies this far below its row's largest has no weight."""


def unavailable() -> str | None:
    return aclnn.missing(*operator.BATCHED, *operator.PACKED)


def refusal(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> str | None:
    if params.softcap is not None:
        return "Ascend's operator has no softcap"
    if params.bias_needs_grad:
        return "Ascend's operator gives no gradient for a bias"
    heads, dim = query.shape[2], max(key.shape[3], value.shape[3])
    if dim > operator.MAX_DIM:
        return f"Ascend's operator takes head dims up to {operator.MAX_DIM}"
    if heads > operator.MAX_HEADS:
        return f"Ascend's operator takes up to {operator.MAX_HEADS} heads"
    if heads * operator.aligned(dim) > operator.MAX_TOKEN_STRIDE:
        return f"Ascend's operator takes up to {operator.MAX_TOKEN_STRIDE} elements a token, over all heads"
    if params.dropout is not None and not aclnn.has(operator.DROPOUT):
        return aclnn.missing(operator.DROPOUT)
    # The operator scales a bias too, so it is given the bias over the scale.
    if abs(params.scale) * LARGEST_BIAS[query.dtype] < _NEGLIGIBLE_BIAS and _builds_a_bias(query, params):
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


def _builds_a_bias(query: Tensor, params: AttentionParams) -> bool:
    has_terms = params.bias is not None or params.alibi_slopes is not None
    return has_terms and any(call.mode is Mode.DENSE for call in passes.plan_of(query, params).calls)


def forward(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, *, float32_out: bool = False
) -> tuple[Tensor, Tensor]:
    _check_first_use(query, params)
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
    _check_first_use(query, params)
    return passes.backward(query, key, value, out, lse, grad_out, params, float32_out=float32_out)


def _check_first_use(query: Tensor, params: AttentionParams) -> None:
    for kind in trials.kinds_in(passes.plan_of(query, params), params, query.dtype):
        selfcheck.require(kind.name, query.place, functools.partial(trials.mismatch, kind, query.place))


def first_use_checks() -> Iterator[tuple[str, str | None]]:
    """Run every kind of call on the current device, and give its name with what went wrong, or None."""
    place = paddle.empty([1]).place
    for kind in trials.every_kind():
        try:
            problem = trials.mismatch(kind, place)
        except (RuntimeError, OSError) as error:  # CANN refused the call, or the device failed it.
            problem = str(error)
        yield kind.name, problem
