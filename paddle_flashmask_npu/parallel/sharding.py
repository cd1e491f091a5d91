"""Differentiable moves between a full tensor and the ranks' shards of it, along one axis."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from .._core.checks import check_int, integer_list
from .._core.paddle_compat import full, shares_memory
from .._core.pylayer_guards import guarded
from .._core.rows import RowIndex
from .._core.slices import join
from .._core.tensors import dtype_name, without_autocast
from .agreement import CallSignature
from .planning.plan import Plan
from .transport import Transport

SENDABLE_DTYPES = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64", "bool")

TensorFunction = Callable[[Tensor], Tensor]


class ShardLayout(NamedTuple):
    """How the positions of one axis are shared among the ranks."""

    sizes: Sequence[int]
    """How many each rank holds."""
    own_positions: RowIndex
    """Those that this rank holds."""
    sequence_order: RowIndex
    """Sorts the ranks' shards, laid end to end, into the order of the full tensor."""


def plan_layout(plan: Plan, rank: int) -> ShardLayout:
    """Return the layout of a plan's tokens, which is built once for each plan."""

    def build() -> ShardLayout:
        tokens_by_rank = plan._rank_of_token.argsort(kind="stable")
        return ShardLayout(
            sizes=plan._shard_sizes,
            own_positions=RowIndex(plan.positions(rank), plan.num_tokens),
            sequence_order=RowIndex(tokens_by_rank.argsort(kind="stable"), plan.num_tokens),
        )

    return plan.derived(("layout", rank), build)


def contiguous_layout(sizes: Sequence[int], rank: int) -> ShardLayout:
    """Return the layout in which each rank in turn holds the next ``sizes[rank]`` positions."""
    total = sum(sizes)
    first = sum(sizes[:rank])
    return ShardLayout(
        sizes=sizes,
        own_positions=RowIndex(np.arange(first, first + sizes[rank]), total),
        sequence_order=RowIndex(np.arange(total), total),
    )


def shard(layout: ShardLayout, tensor: Tensor, axis: int) -> Tensor:
    """Return this rank's shard of a full tensor. Backward puts zeros at other ranks' positions, and sends nothing."""
    own = layout.own_positions
    return with_gradient(tensor, forward=partial(own.take, axis=axis), backward=partial(own.spread, axis=axis))


def gather(transport: Transport, layout: ShardLayout, tensor: Tensor, axis: int) -> Tensor:
    """Return the full tensor, given this rank's shard. Backward keeps this rank's slice, and sends nothing."""
    return with_gradient(
        tensor,
        forward=partial(all_gather_shards, transport, layout, axis=axis),
        backward=partial(layout.own_positions.take, axis=axis),
    )


def split(
    transport: Transport, layout: ShardLayout, tensor: Tensor, axis: int, check_backward: Callable[[], None]
) -> Tensor:
    """Return this rank's shard of a full tensor. Backward runs ``check_backward``, and gathers the full gradient."""

    def backward(gradient: Tensor) -> Tensor:
        check_backward()
        return all_gather_shards(transport, layout, gradient, axis)

    return with_gradient(tensor, forward=partial(layout.own_positions.take, axis=axis), backward=backward)


def all_gather_shards(transport: Transport, layout: ShardLayout, own_shard: Tensor, axis: int) -> Tensor:
    """Return the full tensor that all ranks' shards make up. It records no gradient."""
    with transport.session():
        shards = transport.all_gather(own_shard, axis, layout.sizes)()
    return layout.sequence_order.take(join(shards, axis), axis)


def with_gradient(tensor: Tensor, *, forward: TensorFunction, backward: TensorFunction) -> Tensor:
    """Return ``forward(tensor)``, in memory of its own. Its gradient reaches ``tensor`` as ``backward(gradient)``."""
    return _WithGradient.apply(tensor, forward, backward)


@guarded
class _WithGradient(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: TensorFunction, backward: TensorFunction) -> Tensor:
        ctx.gradient_function = backward
        return _call_into_own_memory(forward, tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _call_into_own_memory(ctx.gradient_function, gradient)


@without_autocast
def _call_into_own_memory(function: TensorFunction, tensor: Tensor) -> Tensor:
    """Return ``function(tensor)``, copied if it shares memory with ``tensor``.

    A view would keep the full tensor alive, and Paddle treats a PyLayer that returns its input as working in place.
    """
    with paddle.no_grad():
        result = function(tensor)
        if 0 in result.shape:
            return full(result.shape, 0, result.dtype, result.place)
        if 0 not in tensor.shape and shares_memory(result, tensor):
            return result.clone().contiguous()
        return result


def checked_axis(tensor: Tensor | np.ndarray, axis: int) -> int:
    """Return an axis of the tensor, which may be given as a negative number, as a number from 0."""
    if not tensor.ndim:
        raise ValueError("tensor must have an axis of tokens, got a scalar")
    name = f"axis, for a tensor of shape {list(tensor.shape)},"
    return check_int(name, axis, minimum=-tensor.ndim, maximum=tensor.ndim - 1) % tensor.ndim


def check_length(tensor: Tensor | np.ndarray, axis: int, expected: int, whose: str) -> None:
    """Raise unless the axis has the ``expected`` size. ``whose``, such as "the plan's", is for the message."""
    if tensor.shape[axis] != expected:
        raise ValueError(
            f"tensor must have {whose} {expected} tokens along axis {axis}, got shape {list(tensor.shape)}"
        )


def check_sendable(tensor: object) -> None:
    """Raise unless this is a tensor of a dtype that every transport can send."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor must be a paddle.Tensor, got {type(tensor).__name__}")
    dtype = dtype_name(tensor.dtype)
    if dtype not in SENDABLE_DTYPES:
        raise TypeError(f"tensor must have one of the dtypes {', '.join(SENDABLE_DTYPES)}, got {dtype}")


def tensor_signature(tensor: Tensor, token_axis: int) -> CallSignature:
    """Return what ranks must agree on to join their tensors along an axis: the dtype, and every other axis's size."""
    sizes = [str(size) for size in tensor.shape]
    sizes[token_axis] = "tokens"
    return {"the shape": f"[{', '.join(sizes)}]", "the dtype": dtype_name(tensor.dtype)}


def checked_sizes(sizes: object, world_size: int) -> list[int]:
    """Return the ``sizes`` argument as a list with one count of tokens for each rank."""
    checked = integer_list("sizes", sizes, maximum=2**31 - 1).tolist()
    if len(checked) != world_size:
        raise ValueError(f"sizes must have one entry for each of the {world_size} ranks, got {len(checked)}")
    return checked
