"""The checks that Paddle's own operators make around a backward pass, and a PyLayer does not."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import paddle
from paddle import Tensor

from .paddle_compat import before_gradient, inplace_version, node_address
from .pylayer_nodes import Node, refill, refill_later

Layer = TypeVar("Layer")


def guarded(layer: Layer) -> Layer:
    """Decorate a PyLayer with one output, so that it behaves as one of Paddle's own operators does.

    It then works with ``retain_graph``, and raises where it would crash or give a second derivative of 0.
    """
    target: Any = layer
    unguarded_forward = target.forward
    unguarded_backward = target.backward
    unguarded_apply = target.apply

    def forward(ctx: Any, node: Node, *args: Any, **kwargs: Any) -> Tensor:
        ctx.node = node
        return unguarded_forward(ctx, *args, **kwargs)

    def backward(ctx: Any, grad: Tensor) -> Any:
        if paddle.is_grad_enabled():
            raise RuntimeError("paddle_flashmask_npu's functions have no second derivative; drop create_graph=True")
        gradients = unguarded_backward(ctx, grad)
        refill_later(ctx.node, ctx)
        return gradients

    def apply(*args: Any, **kwargs: Any) -> Tensor:
        node = Node()
        out = unguarded_apply(node, *args, **kwargs)
        if not out.stop_gradient:
            guard = partial(_require_context, weakref.ref(node))
            before_gradient(out, guard)
            node.guard = weakref.ref(guard)
            node.address = node_address(out)
        return out

    target.forward = staticmethod(forward)
    target.backward = staticmethod(backward)
    target.apply = staticmethod(apply)
    return layer


def _require_context(node: weakref.ref[Node], _grad: Tensor | None) -> None:
    refill()  # An earlier backward pass that ended in an error has not done so.
    if node() is None:
        raise RuntimeError(
            "backward() has already run through this call, and freed what it needs; pass retain_graph=True to all but "
            "the last pass, or add the losses and call it once"
        )


def save_tensors(ctx: Any, tensors: Sequence[Tensor | None], out: Tensor) -> None:
    """Keep tensors for a PyLayer's backward pass. The layer's output, ``out``, and None may be among them."""
    # The output holds the layer's context. If that held the output too, only a backward pass would free the graph.
    ctx.save_for_backward(*[tensor.detach() if tensor is out else tensor for tensor in tensors if tensor is not None])
    ctx.states = [None if x is None else (inplace_version(x), x.shape, x.element_size()) for x in tensors]


def saved_tensors(ctx: Any) -> list[Any]:
    """Return what `save_tensors` kept, or raise if any of it has been changed since."""
    present = iter(ctx.saved_tensor())
    return [None if state is None else _unchanged(next(present), *state) for state in ctx.states]


def _unchanged(tensor: Tensor, version: int, shape: list[int], element_size: int) -> Tensor:
    # Assigning to `tensor.data` leaves the version as it was, but a kernel must not read past the new buffer.
    if inplace_version(tensor) > version or tensor.shape != shape or tensor.element_size() != element_size:
        raise RuntimeError(
            "an input or output of attention was changed in place before its backward pass, which needs "
            "the old values; use the operation's form without a trailing underscore, or clone the tensor first"
        )
    return tensor
