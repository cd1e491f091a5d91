"""The mean of a loss whose tokens are spread over the ranks."""

import paddle
from paddle import Tensor

from .._core.paddle_compat import full, same_place
from .._core.tensors import place_of, without_autocast
from .sharding import all_gather_shards, contiguous_layout, with_gradient
from .transport import Transport


def check_losses(token_losses: object, valid: object) -> None:
    """Raise unless the losses are a tensor of floats, and ``valid`` is None or booleans of their shape and device."""
    if not isinstance(token_losses, Tensor) or not token_losses.is_floating_point():
        raise TypeError(f"token_losses must be a paddle.Tensor of floats, got {_type_and_dtype(token_losses)}")
    if valid is None:
        return
    if not isinstance(valid, Tensor) or valid.dtype != paddle.bool:
        raise TypeError(
            f"valid must be a boolean paddle.Tensor, such as labels != -100, or None; got {_type_and_dtype(valid)}"
        )
    if list(valid.shape) != list(token_losses.shape) or not same_place(place_of(valid), place_of(token_losses)):
        raise ValueError(
            f"valid must have the shape and device of token_losses, {list(token_losses.shape)} on "
            f"{token_losses.place}, got {list(valid.shape)} on {valid.place}"
        )


@without_autocast
def mean_over_ranks(transport: Transport, losses: Tensor, valid: Tensor | None, gradient_factor: int) -> Tensor:
    """Return the float32 mean of all ranks' valid losses. Each gets the gradient ``gradient_factor / their number``."""
    shape = losses.shape
    dtype = losses.dtype
    place = place_of(losses)
    has_tokens = 0 not in shape
    weights = valid.astype("float32") if valid is not None and has_tokens else full(shape, 1, paddle.float32, place)
    if has_tokens:
        # A loss that is not valid may be NaN, which a weight of 0 would not hide.
        valid_losses = paddle.where(weights > 0, losses.detach().astype("float32"), weights)
        sum_and_count = paddle.stack([valid_losses.sum(), weights.sum()]).unsqueeze(0)
    else:
        sum_and_count = full([1, 2], 0, paddle.float32, place)

    one_row_each = contiguous_layout([1] * transport.size, transport.rank)
    loss_sum, count = all_gather_shards(transport, one_row_each, sum_and_count, axis=0).sum(axis=0)
    count = count.clip(min=1.0)  # With no valid token on any rank, the mean is 0.

    def backward(gradient: Tensor) -> Tensor:
        if not has_tokens:
            return full(shape, 0, dtype, place)
        return (weights * (gradient * gradient_factor / count)).astype(dtype)

    return with_gradient(losses, forward=lambda _: loss_sum / count, backward=backward)


def _type_and_dtype(value: object) -> str:
    """Return words such as ``"Tensor of paddle.int64"`` or ``"list"``, for an error message."""
    return f"{type(value).__name__} of {value.dtype}" if hasattr(value, "dtype") else type(value).__name__
