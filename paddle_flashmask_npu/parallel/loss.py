"""The mean of a loss whose tokens are spread over the ranks."""

from typing import Any

import paddle
from paddle import Tensor

from .._core.paddle_compat import full
from .._core.tensors import place_of, without_autocast
from .sharding import contiguous_layout, gathered, move
from .transport import Transport


def check_losses(losses: Any, valid: Any) -> None:
    if not isinstance(losses, Tensor) or not losses.is_floating_point():
        raise TypeError(f"token_losses must be a paddle.Tensor of floats, got {_kind(losses)}")
    if valid is None:
        return
    if not isinstance(valid, Tensor) or valid.dtype != paddle.bool:
        raise TypeError(f"valid must be a boolean paddle.Tensor, such as labels != -100, or None; got {_kind(valid)}")
    if list(valid.shape) != list(losses.shape) or not place_of(valid)._equals(place_of(losses)):
        raise ValueError(
            f"valid must have the shape and device of token_losses, {list(losses.shape)} on {losses.place}, "
            f"got {list(valid.shape)} on {valid.place}"
        )


@without_autocast
def mean_over_ranks(transport: Transport, losses: Tensor, valid: Tensor | None, gradient_factor: int) -> Tensor:
    """The float32 mean of all ranks' valid losses. Each has the gradient ``gradient_factor / their number``."""
    shape, dtype, place = losses.shape, losses.dtype, place_of(losses)
    weights = full(shape, 1, paddle.float32, place) if valid is None or 0 in shape else valid.astype("float32")
    sums = full([1, 2], 0, paddle.float32, place)
    if 0 not in shape:
        # A loss that isn't valid may be NaN, which a weight of 0 would not hide.
        counted = paddle.where(weights > 0, losses.detach().astype("float32"), weights)
        sums = paddle.stack([counted.sum(), weights.sum()]).unsqueeze(0)
    total, count = gathered(transport, contiguous_layout([1] * transport.size, transport.rank), sums, 0).sum(axis=0)
    count = count.clip(min=1.0)

    def backward(gradient: Tensor) -> Tensor:
        if 0 in shape:
            return full(shape, 0, dtype, place)
        return (weights * (gradient * gradient_factor / count)).astype(dtype)

    return move(losses, lambda _: total / count, backward)


def _kind(value: Any) -> str:
    return f"{type(value).__name__} of {value.dtype}" if hasattr(value, "dtype") else type(value).__name__
