"""The paddle backend's functions, as `contract.Backend` describes them."""

import paddle
from paddle import Tensor

from ..contract import AttentionParams, Gradients
from . import rules, selfcheck
from .passes import KernelPasses
from .uploads import DeviceMask, device_mask


def unavailable() -> str | None:
    """Return why the backend can't run here, or None on a build of Paddle for NVIDIA GPUs."""
    if not paddle.is_compiled_with_cuda() or paddle.is_compiled_with_rocm():
        return "this build of Paddle is not for NVIDIA GPUs"
    return None


def refusal(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> str | None:
    """Return why Paddle's kernel can't run this call, or None if it can."""
    reason = rules.refusal(query, key, value, params)
    return reason or selfcheck.build_problem(rules.version_for(query.shape[3]), query)


def reservation(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> str | None:
    """Return why a call that names no backend should go elsewhere, or None."""
    return "it rounds the output, which makes the gradients with a sink less exact" if params.has_sink else None


def forward(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, *, float32_out: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE."""
    passes = checked_passes(query, device_mask(params, query.shape[0], query.place))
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
    """Return the gradients."""
    if (reason := rules.refusal(query, key, value, params)) is not None:
        raise RuntimeError(
            f"Paddle's kernel can't run this backward pass: {reason}. Keep FLAGS_flash_attn_version and "
            "FLAGS_cudnn_deterministic as they were in the forward pass"
        )
    passes = checked_passes(query, device_mask(params, query.shape[0], query.place))
    return passes.backward(query, key, value, out, lse, grad_out, params, float32_out=float32_out)


def checked_passes(query: Tensor, mask: DeviceMask) -> KernelPasses:
    """Return the passes for a call that the kernel takes. The first call of each kind checks the kernel."""
    passes = KernelPasses(version=rules.version_for(query.shape[3]), mask=mask)
    selfcheck.check_at_first_use(passes, query)
    return passes
