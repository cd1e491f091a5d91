"""Differentiable moves between a whole tensor and the ranks' parts."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from .._core.checks import check_int, integer_list
from .._core.paddle_compat import full
from .._core.pylayer_guards import guarded
from .._core.rows import RowIndex
from .._core.slices import join
from .._core.tensors import dtype_name, without_autocast
from .agreement import CallSignature
from .planning.plan import Plan
from .transport import Transport

SENDABLE_DTYPES = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64", "bool")

Move = Callable[[Tensor], Tensor]


class Layout(NamedTuple):
    """How an axis is shared out."""

    sizes: Sequence[int]
    own: RowIndex
    order: RowIndex
    """Puts the ranks' parts, laid end to end, in the order of the whole."""


def plan_layout(plan: Plan, rank: int) -> Layout:
    def build() -> Layout:
        order = plan._rank_of_token.argsort(kind="stable").argsort(kind="stable")
        return Layout(
            plan._shard_sizes, RowIndex(plan.positions(rank), plan.num_tokens), RowIndex(order, plan.num_tokens)
        )

    return plan.derived(("layout", rank), build)


def contiguous_layout(sizes: Sequence[int], rank: int) -> Layout:
    total, first = sum(sizes), sum(sizes[:rank])
    return Layout(sizes, RowIndex(np.arange(first, first + sizes[rank]), total), RowIndex(np.arange(total), total))


def gather(transport: Transport, layout: Layout, tensor: Tensor, axis: int) -> Tensor:
    return move(tensor, lambda part: gathered(transport, layout, part, axis), lambda x: layout.own.take(x, axis))


def split(
    transport: Transport, layout: Layout, tensor: Tensor, axis: int, check_backward: Callable[[], None]
) -> Tensor:
    def backward(gradient: Tensor) -> Tensor:
        check_backward()
        return gathered(transport, layout, gradient, axis)

    return move(tensor, lambda whole: layout.own.take(whole, axis), backward)


def gathered(transport: Transport, layout: Layout, part: Tensor, axis: int) -> Tensor:
    with transport.session():
        parts = transport.all_gather(part, axis, layout.sizes)()
    return layout.order.take(join(parts, axis), axis)


def move(tensor: Tensor, forward: Move, backward: Move) -> Tensor:
    """``forward(tensor)``, in memory of its own, with the gradient ``backward(gradient)``."""
    return _Move.apply(tensor, _owning(forward), _owning(backward))


@guarded
class _Move(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Move, backward: Move) -> Tensor:
        ctx.reverse = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return ctx.reverse(gradient)


def _owning(function: Move) -> Move:
    """A view would keep the whole alive, and Paddle treats a PyLayer that returns its input as working in place."""

    @without_autocast
    def owning(tensor: Tensor) -> Tensor:
        with paddle.no_grad():
            result = function(tensor)
            if 0 in result.shape:
                return full(result.shape, 0, result.dtype, result.place)
            shared = 0 not in tensor.shape and result._is_shared_buffer_with(tensor)
            return result.clone().contiguous() if shared else result

    return owning


def checked_axis(tensor: Any, axis: Any) -> int:
    if not tensor.ndim:
        raise ValueError("tensor must have an axis of tokens, got a scalar")
    name = f"axis, for a tensor of shape {list(tensor.shape)},"
    return check_int(name, axis, minimum=-tensor.ndim, maximum=tensor.ndim - 1) % tensor.ndim


def check_length(tensor: Any, axis: int, expected: int, whose: str) -> None:
    if tensor.shape[axis] != expected:
        raise ValueError(
            f"tensor must have {whose} {expected} tokens along axis {axis}, got shape {list(tensor.shape)}"
        )


def sendable_axis(tensor: Any, axis: Any, facts: CallSignature) -> int:
    """The checked axis. What ranks must agree on, to join their tensors along it, goes into ``facts``."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor must be a paddle.Tensor, got {type(tensor).__name__}")
    axis, dtype = checked_axis(tensor, axis), dtype_name(tensor.dtype)
    if dtype not in SENDABLE_DTYPES:
        raise TypeError(f"tensor must have one of the dtypes {', '.join(SENDABLE_DTYPES)}, got {dtype}")
    shape = ", ".join("tokens" if n == axis else str(size) for n, size in enumerate(tensor.shape))
    facts |= {"the shape": f"[{shape}]", "the dtype": dtype}
    return axis


def checked_sizes(sizes: Any, world_size: int) -> list[int]:
    checked = integer_list("sizes", sizes, maximum=2**31 - 1).tolist()
    if len(checked) != world_size:
        raise ValueError(f"sizes must have one entry for each of the {world_size} ranks, got {len(checked)}")
    return checked
