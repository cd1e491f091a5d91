"""Our own C++ kernel, in ``native/``. It takes pointers and strides, so one build serves every Paddle release."""

import paddle
from paddle import Tensor

from ..._core.tensors import full
from ..contract import AttentionParams, Gradients
from .launch import backward_pass, forward_pass
from .library import instruction_set, instruction_sets, thread_count, unavailable
from .records import mask_record, terms_record

__all__ = ["backward", "forward", "instruction_set", "instruction_sets", "refusal", "thread_count", "unavailable"]


def refusal(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> None:
    return None


def forward(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, *, float32_out: bool = False
) -> tuple[Tensor, Tensor]:
    bias = _float_bias(params)
    records = mask_record(params.mask), terms_record(params, query, bias)
    return forward_pass("flashmask_forward", query, key, value, params.scale, _pairs(params), records, float32_out)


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
    bias = _float_bias(params)
    grad_bias = (
        full(bias.shape, 0, paddle.float32, query.place) if bias is not None and params.bias_needs_grad else None
    )
    records = mask_record(params.mask), terms_record(params, query, bias, grad_bias)
    tensors = query, key, value, out, lse, grad_out
    return backward_pass("flashmask_backward", *tensors, params.scale, _pairs(params), records, float32_out)._replace(
        bias=grad_bias
    )


def _float_bias(params: AttentionParams) -> Tensor | None:
    return None if params.bias is None else params.bias.detach().astype("float32").contiguous()


def _pairs(params: AttentionParams) -> int:
    mask = params.mask
    return mask.visible_pairs // (mask.shape[0] * mask.shape[1])
