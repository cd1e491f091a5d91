"""The checks that Paddle's own operators make around a backward pass, and a PyLayer does not."""

import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

import paddle
from paddle import Tensor

Layer = TypeVar("Layer")


class _Token:
    """Lives as long as one call's context."""


def guarded(layer: Layer) -> Layer:
    """Make a PyLayer with one output raise where it would crash, or give a second derivative of zero."""
    target: Any = layer
    unguarded_forward, unguarded_backward, unguarded_apply = target.forward, target.backward, target.apply

    def forward(ctx: Any, token: _Token, *args: Any, **kwargs: Any) -> Tensor:
        ctx.token = token
        return unguarded_forward(ctx, *args, **kwargs)

    def backward(ctx: Any, grad: Tensor) -> Any:
        if paddle.is_grad_enabled():
            raise RuntimeError("paddle_flashmask_npu's functions have no second derivative; drop create_graph=True")
        return unguarded_backward(ctx, grad)

    def apply(*args: Any, **kwargs: Any) -> Tensor:
        token = _Token()
        out, alive = unguarded_apply(token, *args, **kwargs), weakref.ref(token)
        if not out.stop_gradient:
            out._register_grad_hook(lambda _: _require_context(alive))
        return out

    target.forward, target.backward, target.apply = staticmethod(forward), staticmethod(backward), staticmethod(apply)
    return layer


def _require_context(token: weakref.ref[_Token]) -> None:
    if token() is None:
        raise RuntimeError(
            "backward() has already run through this call, and Paddle frees a PyLayer's context even with "
            "retain_graph=True; add the losses and call it once, or use paddle.grad for all but the last pass"
        )


def save_tensors(ctx: Any, tensors: Sequence[Tensor], out: Tensor) -> None:
    """Keep tensors for a PyLayer's backward pass. The layer's output, ``out``, may be among them."""
    # The output holds the layer's context. If that held the output too, only a backward pass would free the graph.
    ctx.save_for_backward(*[tensor.detach() if tensor is out else tensor for tensor in tensors])
    ctx.states = [(tensor.inplace_version, tensor.shape, tensor.element_size()) for tensor in tensors]


def saved_tensors(ctx: Any) -> Sequence[Tensor]:
    saved = ctx.saved_tensor()
    for tensor, (version, shape, element_size) in zip(saved, ctx.states, strict=True):
        if tensor.inplace_version > version or tensor.shape != shape or tensor.element_size() != element_size:
            raise RuntimeError(
                "an input or output of attention was changed in place before its backward pass, which needs "
                "the old values; use the operation's form without a trailing underscore, or clone the tensor first"
            )
    return saved
