"""Picking positions along an axis, and putting them back, in any dtype and on any device. No gradients are recorded."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._core.arrays import Ints
from .._core.host_memory import allocate, host_view, in_host_memory, take_on_host
from .._core.tensors import empty, full


class Selection:
    """Some of the ``total`` positions of an axis, in any order. Their copies on devices are made once."""

    def __init__(self, positions: Ints, total: int) -> None:
        self.positions, self.total = positions, total
        first = int(positions[0]) if len(positions) else 0
        self._run = slice(first, first + len(positions)) if (np.diff(positions) == 1).all() else None
        self._uploads: dict[tuple[str, str], Tensor] = {}

    def __len__(self) -> int:
        return len(self.positions)

    def take(self, tensor: Tensor, axis: int) -> Tensor:
        """The selected entries. They may share the tensor's memory."""
        if self._run is not None:
            return narrow(tensor, axis, self._run)
        if 0 in tensor.shape:
            return zeros(tensor, axis, len(self))
        if in_host_memory(tensor):
            return take_on_host(tensor, self.positions, axis)
        return paddle.gather(tensor, self._on_device("positions", tensor.place), axis=axis)

    def spread(self, part: Tensor, axis: int) -> Tensor:
        """The reverse of `take`, with zeros at the other positions. Positions must not repeat."""
        if 0 in part.shape:
            return zeros(part, axis, self.total)
        if self._run is not None:
            return join(
                [zeros(part, axis, self._run.start), part, zeros(part, axis, self.total - self._run.stop)], axis
            )
        if in_host_memory(part):
            whole, memory = allocate(resized(part, axis, self.total), part.dtype)
            memory.fill(0)
            memory[_along(axis, self.positions)] = host_view(part)
            return whole
        return paddle.gather(
            join([part, zeros(part, axis, 1)], axis), self._on_device("origins", part.place), axis=axis
        )

    def _on_device(self, which: str, place: Any) -> Tensor:
        if (which, str(place)) not in self._uploads:
            index = self.positions
            if which == "origins":
                index = np.full(self.total, len(self))
                index[self.positions] = np.arange(len(self))
            self._uploads[which, str(place)] = paddle.to_tensor(index.astype(np.int32), place=place)
        return self._uploads[which, str(place)]


def resized(tensor: Tensor, axis: int, size: int) -> list[int]:
    return [size if n == axis else old for n, old in enumerate(tensor.shape)]


def zeros(like: Tensor, axis: int, size: int) -> Tensor:
    return full(resized(like, axis, size), 0, like.dtype, place_of(like))


# Paddle's operators are unreliable on empty tensors, which ranks without tokens or heads have; these go round them.
def place_of(tensor: Tensor) -> Any:
    """An empty tensor may say that it is on the CPU whatever it came from, so it counts as on the current device."""
    return paddle.framework._current_expected_place_() if 0 in tensor.shape else tensor.place


def narrow(tensor: Tensor, axis: int, run: slice) -> Tensor:
    if run.stop - run.start == tensor.shape[axis]:
        return tensor
    if run.stop == run.start or 0 in tensor.shape:
        return zeros(tensor, axis, run.stop - run.start)
    return tensor[_along(axis, run)]


def join(parts: Sequence[Tensor], axis: int) -> Tensor:
    filled = [part for part in parts if 0 not in part.shape]
    if not filled:
        return zeros(parts[0], axis, sum(part.shape[axis] for part in parts))
    return paddle.concat(filled, axis) if len(filled) > 1 else filled[0]


def split(tensor: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    ends = np.cumsum(sizes).tolist()
    return [narrow(tensor, axis, slice(end - size, end)) for size, end in zip(sizes, ends, strict=True)]


def cast(tensor: Tensor, dtype: Any) -> Tensor:
    return empty(tensor.shape, dtype, tensor.place) if 0 in tensor.shape else tensor.astype(dtype)


def add(total: Tensor, part: Tensor) -> Tensor:
    return total if 0 in total.shape else total + part


def put_at(total: Tensor, axis: int, run: slice, part: Tensor) -> Tensor:
    """``total`` with ``part`` in place of a run of its entries. It may change ``total``, which must be the caller's."""
    if in_host_memory(total) and total.is_contiguous():
        host_view(total)[_along(axis, run)] = host_view(part)
        return total
    before, after = (narrow(total, axis, rest) for rest in (slice(0, run.start), slice(run.stop, total.shape[axis])))
    return join([before, part, after], axis)


def add_at(total: Tensor, axis: int, run: slice, part: Tensor) -> Tensor:
    return put_at(total, axis, run, narrow(total, axis, run) + part)


def _along(axis: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, index)
