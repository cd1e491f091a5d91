"""Cutting, joining and padding tensors along one axis, in any dtype and on any device.

Every function takes empty tensors, on which Paddle's own operators are unreliable. A result may be a view of its
input. For rows that don't lie side by side, see `rows`.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import paddle
from paddle import Tensor

from .host_memory import host_view, in_host_memory
from .paddle_compat import full
from .tensors import place_of


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """Return the subscript that applies ``index`` to ``axis``: ``x[along(1, i)]`` is ``x[:, i]``."""
    return (slice(None),) * axis + (index,)


def resized(tensor: Tensor, axis: int, size: int) -> list[int]:
    """Return the tensor's shape, with ``size`` on ``axis``."""
    shape = list(tensor.shape)
    shape[axis] = size
    return shape


def zeros(like: Tensor, axis: int, size: int) -> Tensor:
    """Return zeros with the dtype, device and shape of ``like``, but with ``size`` on ``axis``."""
    return full(resized(like, axis, size), 0, like.dtype, place_of(like))


def narrow(tensor: Tensor, axis: int, rows: slice) -> Tensor:
    """Return the entries from ``rows.start`` up to ``rows.stop`` on ``axis``."""
    size = rows.stop - rows.start
    if size == tensor.shape[axis]:
        return tensor
    if size == 0 or 0 in tensor.shape:
        return zeros(tensor, axis, size)
    return tensor[along(axis, rows)]


def split(tensor: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    """Cut the tensor into consecutive parts of the given sizes."""
    bounds = accumulate(map(int, sizes), initial=0)
    return [narrow(tensor, axis, slice(start, end)) for start, end in pairwise(bounds)]


def join(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Concatenate the parts, without a copy if only one of them has any entries."""
    filled = [part for part in parts if 0 not in part.shape]
    if not filled:
        return zeros(parts[0], axis, sum(part.shape[axis] for part in parts))
    return paddle.concat(filled, axis) if len(filled) > 1 else filled[0]


def pad(tensor: Tensor, axis: int, size: int, *, before: int = 0, value: float = 0) -> Tensor:
    """Grow ``axis`` to ``size``, with ``before`` entries of ``value`` in front of the tensor and the rest behind."""

    def padding(count: int) -> list[Tensor]:
        return [full(resized(tensor, axis, count), value, tensor.dtype, place_of(tensor))] if count else []

    after = size - before - tensor.shape[axis]
    return join([*padding(before), tensor, *padding(after)], axis)


def put_at(total: Tensor, axis: int, rows: slice, part: Tensor) -> Tensor:
    """Return ``total`` with ``part`` in place of its ``rows``. On the CPU it changes ``total``, so own that tensor."""
    if in_host_memory(total) and total.is_contiguous():
        host_view(total)[along(axis, rows)] = host_view(part)
        return total
    size = total.shape[axis]
    front = [narrow(total, axis, slice(0, rows.start))] if rows.start else []
    back = [narrow(total, axis, slice(rows.stop, size))] if rows.stop < size else []
    return join([*front, part, *back], axis)


def add_at(total: Tensor, axis: int, rows: slice, part: Tensor) -> Tensor:
    """Return ``total`` with ``part`` added to its ``rows``. Like `put_at`, it may change ``total``."""
    return put_at(total, axis, rows, narrow(total, axis, rows) + part)
