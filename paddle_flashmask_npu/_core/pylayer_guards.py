"""The checks that Paddle's own operators make around a backward pass, and a PyLayer does not."""

import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

import paddle
from paddle import Tensor

from .paddle_compat import before_gradient

Layer = TypeVar("Layer")


class _Token:
    """Lives as long as one call's context."""


def guarded(layer: Layer) -> Layer:
    """Decorate a PyLayer with one output, so that it raises where it would crash or give a second derivative of 0."""
    target: Any = layer
    unguarded_forward = target.forward
    unguarded_backward = target.backward
    unguarded_apply = target.apply

    def forward(ctx: Any, token: _Token, *args: Any, **kwargs: Any) -> Tensor:
        ctx.token = token
        return unguarded_forward(ctx, *args, **kwargs)

    def backward(ctx: Any, grad: Tensor) -> Any:
        if paddle.is_grad_enabled():
            raise RuntimeError("paddle_flashmask_npu's functions have no second derivative; drop create_graph=True")
        return unguarded_backward(ctx, grad)

    def apply(*args: Any, **kwargs: Any) -> Tensor:
        token = _Token()
        out = unguarded_apply(token, *args, **kwargs)
        if not out.stop_gradient:
            alive = weakref.ref(token)
            before_gradient(out, lambda _: _require_context(alive))
        return out

    target.forward = staticmethod(forward)
    target.backward = staticmethod(backward)
    target.apply = staticmethod(apply)
    return layer


def _require_context(token: weakref.ref[_Token]) -> None:
    if token() is None:
        raise RuntimeError(
            "backward() has already run through this call, and Paddle frees a PyLayer's context even with "
            "retain_graph=True; add the losses and call it once, or use paddle.grad for all but the last pass"
        )


def save_tensors(ctx: Any, tensors: Sequence[Tensor | None], out: Tensor) -> None:
    """Keep tensors for a PyLayer's backward pass. The layer's output, ``out``, and None may be among them."""
    # The output holds the layer's context. If that held the output too, only a backward pass would free the graph.
    ctx.save_for_backward(*[tensor.detach() if tensor is out else tensor for tensor in tensors if tensor is not None])
    ctx.states = [None if x is None else (x.inplace_version, x.shape, x.element_size()) for x in tensors]


def saved_tensors(ctx: Any) -> list[Any]:
    """Return what `save_tensors` kept, or raise if any of it has been changed since."""
    present = iter(ctx.saved_tensor())
    return [None if state is None else _unchanged(next(present), *state) for state in ctx.states]


def _unchanged(tensor: Tensor, version: int, shape: list[int], element_size: int) -> Tensor:
    # Assigning to `tensor.data` leaves the version as it was, but a kernel must not read past the new buffer.
    if tensor.inplace_version > version or tensor.shape != shape or tensor.element_size() != element_size:
        raise RuntimeError(
            "an input or output of attention was changed in place before its backward pass, which needs "
            "the old values; use the operation's form without a trailing underscore, or clone the tensor first"
        )
    return tensor
