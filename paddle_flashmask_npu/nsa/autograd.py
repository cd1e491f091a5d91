"""One differentiable call of attention over selected blocks, on any backend."""

from typing import Any

import paddle
from paddle import Tensor

from .. import backends
from .._core.pylayer_guards import guarded, save_tensors, saved_tensors
from .._core.tensors import device_type, without_autocast
from ..backends.nsa_contract import SelectedBackend, Selection


def attend_selected(
    query: Tensor, key: Tensor, value: Tensor, selection: Selection, backend: str | None
) -> tuple[Tensor, Tensor]:
    """The output and the LSE for checked ``[1, tokens, heads, dim]`` inputs with no empty axis."""
    chosen = backends.choose_nsa(backend, device_type(query), query, key, value, selection)
    if not paddle.is_grad_enabled() or (query.stop_gradient and key.stop_gradient and value.stop_gradient):
        return chosen.forward(query, key, value, selection)
    call = _Call(chosen, selection)
    return _SelectedAttention.apply(call, query, key, value), call.lse


class _Call:
    """Hides the blocks from Paddle, which would want a gradient for them, and brings the LSE out without one."""

    lse: Tensor

    def __init__(self, backend: SelectedBackend, selection: Selection) -> None:
        self.backend, self.selection = backend, selection


@guarded
class _SelectedAttention(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, call: _Call, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        out, call.lse = call.backend.forward(query, key, value, call.selection)
        save_tensors(ctx, (query, key, value, out, call.lse), out)
        ctx.backend, ctx.selection = call.backend, call.selection
        ctx.frozen = [x.stop_gradient for x in (query, key, value)]
        return out

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        saved = saved_tensors(ctx)
        grads = ctx.backend.backward(*saved, grad_out.astype(saved[0].dtype), ctx.selection)
        return tuple(None if stopped else grad for grad, stopped in zip(grads[:3], ctx.frozen, strict=True))
