"""The transport for Paddle's gloo backend, which has several limits to work around.

- Every call blocks, so a helper thread makes the calls while the rank computes.
- There is no all-to-all and no reduce-scatter, and float16 sums are wrong, so everything is sends and receives.
- A message's tag is the number of calls that its rank has made, so all ranks count through the same turns.
- A rank that is silent for 30 seconds counts as dead, so the helper thread keeps answering for a rank that is busy.
- A message shorter than its buffer is accepted, so ranks compare their calls every time.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import IntEnum
from queue import Empty, SimpleQueue

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor

from ..._core.arrays import Ints
from ..._core.paddle_compat import copy_to, empty
from .base import Message, Transport, Wait, message_turn
from .groups import Group

HEARTBEAT_SECONDS = 5.0


class _State(IntEnum):
    """What a rank's helper thread tells the other ranks about it."""

    BUSY = 0  # It is still computing.
    READY = 1  # It has started its next exchange.
    FINISHED = 2  # It has come to the end of the pass.
    FAILED = 3  # It has raised an error.


@dataclass
class _Job:
    """What the computing thread hands to the helper thread: an exchange, or the end of the pass."""

    state: _State
    messages: Sequence[Message] = ()
    done: Future[None] = field(default_factory=Future)


class GlooTransport(Transport):
    compares_every_call = True

    def __init__(self, group: Group) -> None:
        self.rank = group.rank
        self.size = group.nranks
        self._group = group
        pairs = [(source, target) for source in range(self.size) for target in range(self.size) if source != target]
        self._all_turns = sorted({message_turn(source, target, self.size) for source, target in pairs})

    def gather_integers(self, values: Sequence[int] | Ints) -> Ints:
        own = paddle.to_tensor(np.array(values, np.int64), place=paddle.CPUPlace())
        gathered = [empty(own.shape, own.dtype, own.place) for _ in range(self.size)]
        dist.all_gather(gathered, own, self._group)
        return np.stack([tensor.numpy() for tensor in gathered])

    @contextmanager
    def session(self) -> Iterator[None]:
        """Run the helper thread for one pass. If the pass raises on this rank, it raises on every rank."""
        self._jobs: SimpleQueue[_Job] = SimpleQueue()
        with ThreadPoolExecutor(1, "flashmask-gloo") as thread:
            self._helper = thread.submit(self._run_jobs)
            try:
                yield
            except BaseException:
                self._jobs.put(_Job(_State.FAILED))
                raise
            self._jobs.put(_Job(_State.FINISHED))
            self._helper.result()

    def _start(self, messages: list[Message]) -> Wait[dict[int, Tensor]]:
        """Queue the messages for the helper thread. Tensors of another device travel through host memory."""
        host_messages = [message._replace(tensor=_host_buffer(message)) for message in messages]
        target_places = {message.peer: message.tensor.place for message in messages if not message.is_send}
        job = _Job(_State.READY, host_messages)
        self._jobs.put(job)

        def finish() -> dict[int, Tensor]:
            wait([job.done, self._helper], return_when=FIRST_COMPLETED)
            if not job.done.done():
                self._helper.result()  # The helper stopped early, so this raises its error.
            receives = [message for message in host_messages if not message.is_send]
            return {message.peer: copy_to(message.tensor, target_places[message.peer]) for message in receives}

        return finish

    def _run_jobs(self) -> None:
        """On the helper thread, carry out each queued exchange, until the pass ends."""
        while (job := self._next_job()).state == _State.READY:
            self._take_turns(job.messages)
            job.done.set_result(None)
            del job  # Or its buffers would live until the next exchange.

    def _next_job(self) -> _Job:
        """Return this rank's next job, once every rank has one. Until then, ranks tell each other that they live."""
        job = _Job(_State.BUSY)
        while True:
            if job.state == _State.BUSY:
                with suppress(Empty):
                    job = self._jobs.get(timeout=HEARTBEAT_SECONDS)
            states = self.gather_integers([job.state])[:, 0].tolist()
            if _State.FAILED in states:
                failed_rank = states.index(_State.FAILED)
                raise RuntimeError(f"context parallelism stopped, because rank {failed_rank} raised an error")
            if _State.BUSY not in states:
                if len(set(states)) > 1:
                    raise RuntimeError("ranks are in different calls; all must make the same calls in the same order")
                return job

    def _take_turns(self, messages: Sequence[Message]) -> None:
        """Send or receive each message in its turn. Every turn is one gloo call, so the ranks' tags stay equal."""
        message_in_turn = {message.turn: message for message in messages}
        for turn in self._all_turns:
            message = message_in_turn.get(turn)
            if message is None:
                # This uses up a tag and involves no peer: Paddle counts the call, and then gloo refuses it as empty.
                with suppress(RuntimeError):
                    dist.all_reduce(empty([0], paddle.float32, paddle.CPUPlace()), group=self._group)
            elif message.is_send:
                dist.send(message.tensor, self._group.ranks[message.peer], self._group)
            else:
                dist.recv(message.tensor, self._group.ranks[message.peer], self._group)


def _host_buffer(message: Message) -> Tensor:
    """Return the message's tensor in host memory. A buffer to receive into needs no copy of its contents."""
    tensor = message.tensor
    if tensor.place.is_cpu_place():
        return tensor
    if message.is_send:
        return copy_to(tensor, paddle.CPUPlace())
    return empty(tensor.shape, tensor.dtype, paddle.CPUPlace())
