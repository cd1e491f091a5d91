"""The backend's functions, which describe a call to the C++ kernel and launch it."""

import paddle
from paddle import Tensor

from ..._core.paddle_compat import full
from ..contract import AttentionParams, Gradients
from ..distant_rows import AlibiOrigins, find_origins
from .launch import backward_pass, forward_pass
from .records import mask_record, terms_record


def refusal(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> None:
    return None


def forward(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, *, float32_out: bool = False
) -> tuple[Tensor, Tensor]:
    out, lse = _forward(query, key, value, params, float32_out)
    if params.alibi_slopes is not None and (origins := find_origins(lse, query, params)):
        out, shifted_lse = _forward(query, key, value, params, float32_out, origins)
        lse = origins.true_lse(shifted_lse)
    return out, lse


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    params: AttentionParams,
    float32_out: bool,
    origins: AlibiOrigins | None = None,
) -> tuple[Tensor, Tensor]:
    bias = _float_bias(params)
    records = mask_record(params.mask), terms_record(params, query, bias, None, origins and origins.distances)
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
    origins = None if params.alibi_slopes is None else find_origins(lse, query, params)
    if origins is not None:
        lse = origins.shifted_lse(lse, _forward(query, key, value, params, False, origins)[1])
    bias = _float_bias(params)
    grad_bias = (
        full(bias.shape, 0, paddle.float32, query.place) if bias is not None and params.bias_needs_grad else None
    )
    records = mask_record(params.mask), terms_record(params, query, bias, grad_bias, origins and origins.distances)
    tensors = query, key, value, out, lse, grad_out
    return backward_pass("flashmask_backward", *tensors, params.scale, _pairs(params), records, float32_out)._replace(
        bias=grad_bias
    )


def _float_bias(params: AttentionParams) -> Tensor | None:
    return None if params.bias is None else params.bias.detach().astype("float32").contiguous()


def _pairs(params: AttentionParams) -> int:
    mask = params.mask
    return mask.visible_pairs // (mask.shape[0] * mask.shape[1])
