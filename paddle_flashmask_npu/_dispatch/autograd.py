"""The one autograd wrapper. Local, NSA and context-parallel attention each give it an `AttentionOp`."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import paddle
from paddle import Tensor

from .._core.pylayer_guards import guarded, save_tensors, saved_tensors
from .._core.tensors import cast, without_autocast


class Operands(NamedTuple):
    """The differentiable tensors of one call, or their gradients."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None = None
    sink: Tensor | None = None


class ForwardResult(NamedTuple):
    out: Tensor
    """In the query's dtype."""
    lse: Tensor | None
    """float32, with no gradient. It may be None where the caller didn't ask for it."""
    saved: Sequence[Tensor | None]
    """What the backward pass needs. Changing one of these tensors in place before then is an error."""


class AttentionOp(Protocol):
    """One attention call, with everything about it but its `Operands`. Neither pass records gradients."""

    def forward(self, operands: Operands, *, for_backward: bool) -> ForwardResult:
        """Compute the output. Unless ``for_backward`` is set, nothing needs to be saved."""

    def backward(self, saved: Sequence[Any], grad_out: Tensor) -> Operands:
        """Return the gradients, in any float dtype, given the forward pass's ``saved`` tensors.

        ``grad_out`` has the query's dtype. A bias that asked for no gradient may get None.
        """


def needs_gradients(operands: Operands) -> bool:
    """Return whether Paddle would record a call on these operands."""
    if paddle.is_grad_enabled():
        for tensor in operands:
            if tensor is not None and not tensor.stop_gradient:
                return True
    return False


def run(op: AttentionOp, operands: Operands) -> tuple[Tensor, Tensor | None]:
    """Return the op's output and LSE, and record the call if any operand needs a gradient."""
    if not needs_gradients(operands):
        result = op.forward(operands, for_backward=False)
        return result.out, result.lse
    pending = _PendingCall(op, operands)
    out = _Attention.apply(pending, *[tensor for tensor in operands if tensor is not None])
    return out, pending.lse


class _PendingCall:
    """Carries the op into the PyLayer and the LSE out of it, unseen by Paddle, which would track any tensor."""

    __slots__ = ("lse", "op", "operands")
    lse: Tensor | None

    def __init__(self, op: AttentionOp, operands: Operands) -> None:
        self.op = op
        self.operands = operands


@guarded
class _Attention(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, pending: _PendingCall, *tracked: Tensor) -> Tensor:
        """Run the op. ``tracked`` are the operands that are not None, each of which Paddle wants a gradient for."""
        out, pending.lse, saved = pending.op.forward(pending.operands, for_backward=True)
        save_tensors(ctx, saved, out)
        ctx.op = pending.op
        ctx.out_dtype = out.dtype
        # For each tracked tensor: its number among the operands, and its gradient's dtype, or None if it wants none.
        ctx.wanted = [
            (number, None if tensor.stop_gradient else tensor.dtype)
            for number, tensor in enumerate(pending.operands)
            if tensor is not None
        ]
        return out

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.op.backward(saved_tensors(ctx), cast(grad_out, ctx.out_dtype))
        return tuple(None if dtype is None else cast(gradients[number], dtype) for number, dtype in ctx.wanted)
