"""The transport for HCCL, which queues its messages on a stream of its own so that the host is never held.

Paddle orders each asynchronous message after the computing by recording one event of the process group again. Before
paddle-custom-npu records an event again, it makes the host wait for any stream that is still waiting for that event.
So a step's second message would hold the host until the first had arrived, with no attention queued meanwhile. A
message on the *current* stream involves no event, so this transport makes a side stream current while it queues them.
"""

from collections import deque
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.device import Event, Stream

from .base import Message
from .groups import Group
from .streams import StreamTransport, Task


class HcclTransport(StreamTransport):
    def _queue(self, group: Group, operation: Callable[..., Any]) -> Task:
        side = _side_stream(group, paddle.get_device())
        inputs_ready = paddle.device.current_stream().record_event()
        side.stream.wait_event(inputs_ready)
        with paddle.device.stream_guard(side.stream):
            operation(group=group, sync_op=True, use_calc_stream=True)
        return _SideTask(side, inputs_ready, arrived=side.stream.record_event())

    def _queue_messages(self, group: Group, messages: list[Message]) -> list[Task]:
        def send_and_receive(**options: Any) -> None:
            for message in messages:
                operation = dist.stream.send if message.is_send else dist.stream.recv
                operation(message.tensor, group.ranks[message.peer], **options)

        return [self._queue(group, send_and_receive)]


class _SideStream:
    """The stream that carries one process group's messages, and the events that some stream may still wait for."""

    def __init__(self) -> None:
        self.stream = Stream()
        self._retired: deque[tuple[Event, tuple[Event, ...]]] = deque()

    def retire(self, *events: Event) -> None:
        """Keep events until the computing has come this far. Freeing one sooner would make the host wait for it."""
        while self._retired and self._retired[0][0].query():
            self._retired.popleft()
        self._retired.append((paddle.device.current_stream().record_event(), events))


@lru_cache(256)
def _side_stream(group: Group, device: str) -> _SideStream:
    """Return a group's side stream on the current device. Transports share it, which keeps their messages in order."""
    return _SideStream()


class _SideTask:
    """Messages that are queued on a side stream."""

    def __init__(self, side: _SideStream, inputs_ready: Event, arrived: Event) -> None:
        self._side = side
        self._inputs_ready = inputs_ready
        self._arrived = arrived

    def wait(self) -> None:
        paddle.device.current_stream().wait_event(self._arrived)
        self._side.retire(self._inputs_ready, self._arrived)
