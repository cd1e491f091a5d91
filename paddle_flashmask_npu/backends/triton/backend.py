"""The triton backend's functions, as `contract.Backend` describes them."""

import math

import paddle
from paddle import Tensor

from ..contract import AttentionParams, Gradients
from ..distant_rows import forward_with_alibi, origins_for_backward
from . import adapter, selfcheck
from .alibi import may_have_distant_rows
from .tile_sizes import MAX_DIM, MIN_CAPABILITY

_SMALLEST_PLAIN_SCALE = 2.0**-16
"""With a scale of at least this, a ``q.k`` that overflows float32 has a score above 10^33."""


def refusal(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> str | None:
    """Return why the kernels can't run this call, or None if they can."""
    if adapter.device_of(query.place).gpu.capability < MIN_CAPABILITY:
        return "it needs a GPU of compute capability 8.0 or higher"
    if query.dtype == paddle.float32:
        return "it takes bfloat16 and float16, not float32"
    if max(query.shape[3], value.shape[3]) > MAX_DIM:
        return f"it takes head dims up to {MAX_DIM}"
    if params.bias is not None:
        return "it takes no bias"
    return None


def forward(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, *, float32_out: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE. The first call of each kind checks the kernels before it trusts them."""
    kind = selfcheck.kind_of(query, value, params, float32_out)
    selfcheck.check_at_first_use(kind, query.place)
    query, params, _ = _with_scale_on_query(query, params)
    if may_have_distant_rows(params):
        return forward_with_alibi(adapter.forward, query, key, value, params, float32_out)
    return adapter.forward(query, key, value, params, float32_out)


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
    """Return the gradients. The first call of each kind checks the kernels before it trusts them."""
    kind = selfcheck.kind_of(query, value, params, float32_out, reads_float32_out=out.dtype == paddle.float32)
    selfcheck.check_at_first_use(kind, query.place)
    query, params, factor = _with_scale_on_query(query, params)
    origins = None
    if may_have_distant_rows(params):
        origins, lse = origins_for_backward(adapter.forward, query, key, value, params, lse)
    grads = adapter.backward(query, key, value, out, lse, grad_out, params, float32_out=float32_out, origins=origins)
    return grads if factor == 1 else grads._replace(query=grads.query * factor)


def _with_scale_on_query(query: Tensor, params: AttentionParams) -> tuple[Tensor, AttentionParams, float]:
    """Move a tiny scale's power of two onto the query, so that ``q.k`` doesn't overflow while its score is moderate.

    Returns the query, the parameters and that factor. Multiplying by it is exact. Products of float16 can't overflow.
    """
    if query.dtype != paddle.bfloat16 or not 0 < abs(params.scale) < _SMALLEST_PLAIN_SCALE:
        return query, params, 1.0
    _, exponent = math.frexp(params.scale)
    factor = math.ldexp(1.0, max(exponent, -126))
    return query * factor, params._replace(scale=params.scale / factor), factor
