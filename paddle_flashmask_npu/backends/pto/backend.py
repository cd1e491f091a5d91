"""The backend's functions: what it refuses, and its two passes behind their check at first use."""

import paddle
from paddle import Tensor

from .. import selfcheck as driver
from ..contract import AttentionParams, Gradients
from . import library, passes, selfcheck

_MAX_DIM = 256
_MAX_TOKEN_STRIDE = 2**16 - 1
"""The cube core's loads have a 16-bit stride."""
_MAX_SOFTCAP = 1024
"""The kernel's tanh is off by about 1e-7, and the cap multiplies that."""


def unavailable() -> str | None:
    """Return why the kernel can't be built on this machine, or None if it can."""
    return library.missing()


def refusal(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> str | None:
    """Return why the kernel can't run this call, forward and backward, or None if it can."""
    if query.dtype == paddle.float32:
        return "it takes bfloat16 and float16, not float32"
    if params.dropout is not None:
        return "it has no dropout"
    if params.bias is not None:
        return "it takes no bias"
    dim = max(key.shape[3], value.shape[3])
    if dim > _MAX_DIM:
        return f"it takes head dims up to {_MAX_DIM}"
    if query.shape[2] * dim > _MAX_TOKEN_STRIDE:
        return f"it takes up to {_MAX_TOKEN_STRIDE} elements a token, over all heads"
    if params.softcap is not None and params.softcap > _MAX_SOFTCAP:
        return f"it takes a softcap of up to {_MAX_SOFTCAP}"
    return None


def forward(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, *, float32_out: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE, after checking the kernel if this device hasn't yet run such a call."""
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
    """Return the gradients, after checking the kernel if this device hasn't yet run such a call."""
    _check_first_use(query, value, params)
    return passes.backward(query, key, value, out, lse, grad_out, params, float32_out=float32_out)


def _check_first_use(query: Tensor, value: Tensor, params: AttentionParams) -> None:
    """Raise if this device gives wrong results for this kind of call."""
    check = selfcheck.check_of(selfcheck.kind_of(query, value, params), query.place)
    driver.require(check.name, query.place, check.mismatch)
