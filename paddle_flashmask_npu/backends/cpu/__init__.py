"""Our own C++ kernel, in ``native/``. It takes pointers and strides, so one build serves every Paddle release."""

import paddle
from paddle import Tensor

from ...tensors import full
from ..contract import Gradients, Scores
from .launch import backward_pass, forward_pass
from .library import instruction_set, instruction_sets, thread_count, unavailable
from .records import mask_record, terms_record

__all__ = ["backward", "forward", "instruction_set", "instruction_sets", "refusal", "thread_count", "unavailable"]


def refusal(query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> None:
    return None


def forward(
    query: Tensor, key: Tensor, value: Tensor, scores: Scores, *, partial: bool = False
) -> tuple[Tensor, Tensor]:
    bias = _float_bias(scores)
    records = mask_record(scores.mask), terms_record(scores, query, bias)
    return forward_pass("flashmask_forward", query, key, value, scores.scale, _pairs(scores), records, partial)


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    scores: Scores,
    *,
    partial: bool = False,
) -> Gradients:
    bias = _float_bias(scores)
    grad_bias = (
        full(bias.shape, 0, paddle.float32, query.place) if bias is not None and scores.bias_needs_grad else None
    )
    records = mask_record(scores.mask), terms_record(scores, query, bias, grad_bias)
    tensors = query, key, value, out, lse, grad_out
    return backward_pass("flashmask_backward", *tensors, scores.scale, _pairs(scores), records, partial)._replace(
        bias=grad_bias
    )


def _float_bias(scores: Scores) -> Tensor | None:
    return None if scores.bias is None else scores.bias.detach().astype("float32").contiguous()


def _pairs(scores: Scores) -> int:
    mask = scores.mask
    return mask.visible_pairs // (mask.shape[0] * mask.shape[1])
