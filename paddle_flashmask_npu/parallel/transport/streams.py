"""The transport for NCCL and HCCL, where a message is queued on a stream and overlaps the computing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor

from ..._core.arrays import Ints
from ..._core.paddle_compat import empty
from ..._core.slices import join, narrow, resized, split, zeros
from ..._core.tensors import place_of
from .base import TURNS_PER_SHIFT, Message, Transport, Wait


class StreamTransport(Transport):
    def __init__(self, group: Any, overlap_group: Any) -> None:
        self.rank, self.size = group.rank, group.nranks
        self._group, self._overlap_group = group, overlap_group
        self._unopened = [each for each in (group, overlap_group) if each is not None]

    def gather_integers(self, values: Sequence[int] | Ints) -> Ints:
        own = paddle.to_tensor(np.array(values, np.int64))
        return _all_gather(own, self._group)().numpy().reshape(self.size, -1)

    def all_gather(self, tensor: Tensor, axis: int, sizes: Sequence[int]) -> Wait[list[Tensor]]:
        padded = _padded(tensor, axis, max(sizes))
        if 0 in padded.shape:
            return super().all_gather(tensor, axis, sizes)
        wait = _all_gather(padded, self._group)
        return lambda: [
            narrow(part, axis, slice(0, size))
            for part, size in zip(split(wait(), 0, [padded.shape[0]] * self.size), sizes, strict=True)
        ]

    def reduce_scatter(self, parts: Sequence[Tensor], axis: int) -> Wait[Tensor]:
        own, longest = parts[self.rank], max(part.shape[axis] for part in parts)
        total = empty(resized(own, axis, longest), own.dtype, place_of(own))
        if 0 in total.shape:
            return super().reduce_scatter(parts, axis)
        stacked = join([_padded(part, axis, longest) for part in parts], 0)
        task = dist.stream.reduce_scatter(total, stacked, group=self._group, sync_op=False)
        wait = _after([task], total, in_use=[stacked])
        return lambda: narrow(wait(), axis, slice(0, own.shape[axis]))

    def _start(self, messages: list[Message]) -> Wait[dict[int, Tensor]]:
        # A communicator is made by its group's first call, in which every rank must take part.
        while self._unopened:
            _all_gather(paddle.zeros([1], "int32"), self._unopened.pop(0))()
        batches: dict[Any, list[Any]] = {self._group: [], self._overlap_group: []}
        for turn, outgoing, peer, tensor in messages:
            # In a ring, a rank's send and its receive have different turns, and so get different streams.
            group = (turn % TURNS_PER_SHIFT == 1 and self._overlap_group) or self._group
            batches[group].append(dist.P2POp(dist.isend if outgoing else dist.irecv, tensor, group.ranks[peer], group))
        tasks = [task for batch in batches.values() if batch for task in dist.batch_isend_irecv(batch)]
        received = {message.peer: message.tensor for message in messages if not message.outgoing}
        return _after(tasks, received, in_use=[message.tensor for message in messages])


def _all_gather(tensor: Tensor, group: Any) -> Wait[Tensor]:
    """Each rank's tensor, joined along the first axis."""
    whole = empty(resized(tensor, 0, group.nranks * tensor.shape[0]), tensor.dtype, tensor.place)
    return _after([dist.stream.all_gather(whole, tensor, group, sync_op=False)], whole, in_use=[tensor])


def _after(tasks: list[Any], result: Any, in_use: list[Tensor]) -> Wait[Any]:
    """Keeps the memory that is in use from the allocator until the wait.

    Holding the tensors isn't enough: a reshape that falls back to the CPU gives its input a new buffer.
    """
    owners = [paddle.base.core.DenseTensor() for _ in in_use]
    for owner, tensor in zip(owners, in_use, strict=True):
        owner._share_data_with(tensor.get_tensor())

    def wait() -> Any:
        for task in tasks:
            task.wait()
        owners.clear()
        return result

    return wait


def _padded(tensor: Tensor, axis: int, size: int) -> Tensor:
    padded = join([tensor, zeros(tensor, axis, size - tensor.shape[axis])], axis)
    return padded if 0 in padded.shape else padded.contiguous()
