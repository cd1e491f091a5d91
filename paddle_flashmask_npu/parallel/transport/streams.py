"""The transport for NCCL, where a message is queued on a stream and overlaps the computing. `hccl` builds on it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor

from ..._core.arrays import Ints
from ..._core.paddle_compat import empty, memory_owner, off_the_host
from ..._core.slices import join, narrow, pad, resized, split
from ..._core.tensors import place_of
from .base import TURNS_PER_DISTANCE, Message, Transport, Wait
from .groups import Group

T = TypeVar("T")


class Task(Protocol):
    """What Paddle returns for a queued operation."""

    def wait(self) -> object:
        """Make later computing on the device wait for the operation. The host does not wait."""


class StreamTransport(Transport):
    def __init__(self, group: Group, overlap_group: Group | None) -> None:
        self.rank = group.rank
        self.size = group.nranks
        self._group = group
        self._overlap_group = overlap_group
        self._unopened_groups = [group] if overlap_group is None else [group, overlap_group]

    def gather_integers(self, values: Sequence[int] | Ints) -> Ints:
        own = paddle.to_tensor(np.array(values, np.int64))
        wait = self._start_all_gather(own, self._group)
        return wait().numpy().reshape(self.size, -1)

    def all_gather(self, tensor: Tensor, axis: int, sizes: Sequence[int]) -> Wait[list[Tensor]]:
        """Start the library's all-gather. It takes equal shapes, so the tensors are padded, and trimmed afterwards."""
        tensor = off_the_host(tensor)  # A DataLoader yields pinned tensors, which the library refuses.
        padded = _padded(tensor, axis, max(sizes))
        if 0 in padded.shape:  # Every rank's tensor is empty, and nothing travels.
            return super().all_gather(tensor, axis, sizes)
        wait = self._start_all_gather(padded, self._group)

        def finish() -> list[Tensor]:
            padded_parts = split(wait(), 0, [padded.shape[0]] * self.size)
            return [narrow(part, axis, slice(0, size)) for part, size in zip(padded_parts, sizes, strict=True)]

        return finish

    def reduce_scatter(self, parts: Sequence[Tensor], axis: int) -> Wait[Tensor]:
        """Start the library's reduce-scatter. It takes equal shapes, so the parts are padded, and the sum trimmed."""
        own_part = parts[self.rank]
        longest = max(part.shape[axis] for part in parts)
        padded_sum = empty(resized(own_part, axis, longest), own_part.dtype, place_of(own_part))
        if 0 in padded_sum.shape:  # Every part is empty, and nothing travels.
            return super().reduce_scatter(parts, axis)
        stacked = join([_padded(part, axis, longest) for part in parts], 0)
        task = self._queue(self._group, partial(dist.stream.reduce_scatter, padded_sum, stacked))
        wait = _wait_for([task], padded_sum, in_use=[stacked])
        return lambda: narrow(wait(), axis, slice(0, own_part.shape[axis]))

    def _start(self, messages: list[Message]) -> Wait[dict[int, Tensor]]:
        """Queue the messages, as one batch on each process group."""
        self._open_groups()
        batches: dict[Group, list[Message]] = {}
        for message in messages:
            batches.setdefault(self._group_for(message), []).append(message)
        tasks = []
        for group in (self._group, self._overlap_group):
            if group in batches:
                tasks += self._queue_messages(group, batches[group])
        received = {message.peer: message.tensor for message in messages if not message.is_send}
        return _wait_for(tasks, received, in_use=[message.tensor for message in messages])

    def _start_all_gather(self, tensor: Tensor, group: Group) -> Wait[Tensor]:
        """Start joining every rank's tensor, all of one shape, along axis 0."""
        joined = empty(resized(tensor, 0, group.nranks * tensor.shape[0]), tensor.dtype, tensor.place)
        task = self._queue(group, partial(dist.stream.all_gather, joined, tensor))
        return _wait_for([task], joined, in_use=[tensor])

    def _queue(self, group: Group, operation: Callable[..., Any]) -> Task:
        """Queue a function of ``dist.stream``, whose tensors are given already, beside the computing."""
        return operation(group=group, sync_op=False)

    def _queue_messages(self, group: Group, messages: list[Message]) -> list[Task]:
        """Queue sends and receives on one process group, in their order."""
        batch = []
        for message in messages:
            operation = dist.isend if message.is_send else dist.irecv
            batch.append(dist.P2POp(operation, message.tensor, group.ranks[message.peer], group))
        return dist.batch_isend_irecv(batch)

    def _open_groups(self) -> None:
        """Make each group's communicator, once. A group's first call does that, and every rank must take part in it."""
        while self._unopened_groups:
            wait = self._start_all_gather(paddle.zeros([1], "int32"), self._unopened_groups.pop(0))
            wait()

    def _group_for(self, message: Message) -> Group:
        """Return the process group that carries a message.

        In a ring, a rank's send and its receive have neighbouring turns, so this gives them different streams.
        """
        if self._overlap_group is not None and message.turn % TURNS_PER_DISTANCE == 1:
            return self._overlap_group
        return self._group


def _wait_for(tasks: list[Task], result: T, in_use: list[Tensor]) -> Wait[T]:
    """Return a function that waits for the tasks and gives ``result``. Until then, ``in_use`` keep their memory."""
    # Holding the tensors is not enough: a reshape that falls back to the CPU gives its input a new buffer.
    owners = [memory_owner(tensor) for tensor in in_use]

    def wait() -> T:
        for task in tasks:
            task.wait()
        owners.clear()
        return result

    return wait


def _padded(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Return a contiguous tensor, grown with zeros to ``size`` on ``axis``."""
    padded = pad(tensor, axis, size)
    return padded if 0 in padded.shape else padded.contiguous()
