"""The triton backend's functions, as `contract.Backend` describes them."""

import paddle
from paddle import Tensor

from ...masks.intervals import FEW_RUNS
from ..contract import AttentionParams, Gradients
from . import adapter, selfcheck
from .tile_sizes import MAX_DIM, MIN_CAPABILITY


def refusal(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> str | None:
    """Return why the kernels can't run this call, or None if they can."""
    if params.mask.max_runs > FEW_RUNS:
        return f"it takes at most {FEW_RUNS} runs of rows in a column"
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
    return adapter.forward(query, key, value, params, float32_out=float32_out)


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
    return adapter.backward(query, key, value, out, lse, grad_out, params, float32_out=float32_out)
