"""The one autograd wrapper. Local, NSA and context-parallel attention each give it an `AttentionOp`."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import paddle
from paddle import Tensor

from .._core.paddle_compat import dynamic_mode, empty, node_address
from .._core.pylayer_guards import guarded, save_tensors, saved_tensors
from .._core.pylayer_nodes import Node, refill_later
from .._core.tensors import cast, without_autocast

with dynamic_mode():  # This module may first be imported while a static graph is being built.
    _DUMMY = empty((1,), paddle.float32, paddle.CPUPlace())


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
    return bool(_learned(operands))


def run(op: AttentionOp, operands: Operands) -> tuple[Tensor, Tensor | None]:
    """Return the op's output and LSE, and record the call if any operand needs a gradient."""
    learned = _learned(operands)
    if not learned:
        result = op.forward(operands, for_backward=False)
        return result.out, result.lse
    pending = _PendingCall(op, operands)
    tracked = learned if len(learned) == 1 else [_Anchor.apply(pending.anchor_node, *learned), *learned]
    return _Attention.apply(pending, tracked), pending.lse


def _learned(operands: Operands) -> list[Tensor]:
    """Return the operands for which Paddle would record a gradient."""
    learned = [tensor for tensor in operands if tensor is not None and not tensor.stop_gradient]
    return learned if learned and paddle.is_grad_enabled() else []


class _PendingCall:
    """Carries the op into the PyLayer and the LSE out of it, unseen by Paddle, which would track any tensor."""

    __slots__ = ("anchor_node", "lse", "op", "operands")
    lse: Tensor | None

    def __init__(self, op: AttentionOp, operands: Operands) -> None:
        self.op = op
        self.operands = operands
        self.anchor_node = Node()


class _Anchor(paddle.autograd.PyLayer):
    """Gives a dummy tensor that depends on all its inputs, and passes no gradient back to them.

    When ``paddle.grad`` wants only some inputs, Paddle raises if a PyLayer returns a gradient for another, and doesn't
    tell it which. But of a list of inputs it checks only the first, and this tensor is wanted whenever any input is.

    It always runs after `_Attention`, whose guard therefore serves both, and which fills in its `Node`.
    """

    @staticmethod
    def forward(ctx: Any, node: Node, *inputs: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.input_count = len(inputs)
        ctx.node = node
        return _DUMMY.detach()

    @staticmethod
    def backward(ctx: Any, _grad: None) -> tuple[None, ...]:
        refill_later(ctx.node, ctx)
        return (None,) * ctx.input_count


@guarded
class _Attention(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, pending: _PendingCall, tracked: list[Tensor]) -> Tensor:
        """Run the op. ``tracked`` are the operands that need a gradient, after an `_Anchor` if there are several."""
        out, pending.lse, saved = pending.op.forward(pending.operands, for_backward=True)
        save_tensors(ctx, saved, out)
        ctx.op = pending.op
        ctx.anchor = tracked[0] if len(tracked) > 1 else None
        ctx.anchor_node = pending.anchor_node
        ctx.out_dtype = out.dtype
        # For each of those operands: its number among all of them, and its gradient's dtype.
        ctx.wanted = [
            (number, tensor.dtype)
            for number, tensor in enumerate(pending.operands)
            if tensor is not None and not tensor.stop_gradient
        ]
        return out

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad_out: Tensor) -> list[Tensor | None]:
        gradients = ctx.op.backward(saved_tensors(ctx), cast(grad_out, ctx.out_dtype))
        wanted = [None if gradients[number] is None else cast(gradients[number], dtype) for number, dtype in ctx.wanted]
        if ctx.anchor is None:
            return wanted
        ctx.anchor_node.address = node_address(ctx.anchor)
        ctx.anchor_node.guard = ctx.node.guard
        return [None, *wanted]
