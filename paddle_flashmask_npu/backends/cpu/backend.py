"""The backend's functions, which describe a call to the C++ kernel and launch it."""

import paddle
from paddle import Tensor

from ..._core.paddle_compat import full
from ..contract import AttentionParams, Gradients
from ..distant_rows import AlibiOrigins, forward_with_alibi, origins_for_backward
from .launch import Launch
from .records import kernel_mask, terms_record


def refusal(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> None:
    """Return no reason to refuse, since the kernel takes every call."""
    return None


def forward(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, *, float32_out: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the output, ``[batch, queries, heads, value dim]``, and the LSE, ``[batch, heads, queries]``."""
    if params.alibi_slopes is not None:
        return forward_with_alibi(_forward_pass, query, key, value, params, float32_out)
    return _forward_pass(query, key, value, params, float32_out, None)


def _forward_pass(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, float32_out: bool, origins: AlibiOrigins | None
) -> tuple[Tensor, Tensor]:
    """Run the forward kernel once. With ``origins``, each row counts ALiBi's distances from its own."""
    mask = kernel_mask(params, by_keys=False)
    bias = None if params.bias is None else _contiguous_float32(params.bias)
    records = (mask.runs, mask.table, terms_record(params, bias, None, origins))
    launch = Launch("flashmask_forward", query, value, params.scale, mask.pairs_per_head)
    return launch.forward(query, key, value, records, float32_out)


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
    """Return the gradients of the query, the key and the value, and that of the bias if it needs one."""
    origins = None
    if params.alibi_slopes is not None:
        origins, lse = origins_for_backward(_forward_pass, query, key, value, params, lse)

    bias = None if params.bias is None else _contiguous_float32(params.bias)
    grad_bias = None
    if bias is not None and params.bias_needs_grad:
        grad_bias = full(bias.shape, 0, paddle.float32, query.place)  # The kernel adds to it.

    mask = kernel_mask(params, by_keys=True)
    records = (mask.runs, mask.table, terms_record(params, bias, grad_bias, origins))
    launch = Launch("flashmask_backward", query, value, params.scale, mask.pairs_per_head)
    grads = launch.backward(query, key, value, out, lse, grad_out, records, float32_out)
    return grads if grad_bias is None else grads._replace(bias=grad_bias)


def _contiguous_float32(tensor: Tensor) -> Tensor:
    return tensor.detach().astype("float32").contiguous()
