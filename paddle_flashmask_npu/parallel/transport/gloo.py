"""The transport for Paddle's gloo backend, which has several limits to work around.

- Every call blocks, so a thread makes the calls while the rank computes.
- There is no all-to-all and no reduce-scatter, and float16 sums are wrong, so everything is sends and receives.
- A message's tag is the number of calls that its rank has made, so all ranks count through the same turns.
- A rank that is silent for 30 seconds counts as dead, so that thread keeps answering for a rank that is busy.
- A message shorter than its buffer is accepted, so ranks compare their calls every time.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor

from ..._core.arrays import Ints
from ..._core.paddle_compat import empty
from .base import TURNS_PER_SHIFT, Message, Transport, Wait, turn

HEARTBEAT_SECONDS = 5.0
_BUSY, _READY, _FINISHED, _FAILED = range(4)


class _Job(NamedTuple):
    state: int
    messages: Sequence[Message] = ()
    done: Any = None


class GlooTransport(Transport):
    compares_every_call = True

    def __init__(self, group: Any) -> None:
        self.rank, self.size, self._group = group.rank, group.nranks, group
        peers = range(self.size)
        self._turns = [
            n
            for n in range((self.size - 1) * TURNS_PER_SHIFT)
            if any(turn(peer, (peer + n // TURNS_PER_SHIFT + 1) % self.size, self.size) == n for peer in peers)
        ]

    def gather_integers(self, values: Sequence[int] | Ints) -> Ints:
        own = paddle.to_tensor(np.array(values, np.int64), place=paddle.CPUPlace())
        gathered = [empty(own.shape, own.dtype, own.place) for _ in range(self.size)]
        dist.all_gather(gathered, own, self._group)
        return np.stack([tensor.numpy() for tensor in gathered])

    @contextmanager
    def session(self) -> Iterator[None]:
        self._jobs: SimpleQueue[_Job] = SimpleQueue()
        with ThreadPoolExecutor(1, "flashmask-gloo") as thread:
            self._server = thread.submit(self._serve)
            try:
                yield
            except BaseException:
                self._jobs.put(_Job(_FAILED))
                raise
            self._jobs.put(_Job(_FINISHED))
            self._server.result()

    def _start(self, messages: list[Message]) -> Wait[dict[int, Tensor]]:
        on_host = [message._replace(tensor=_host_buffer(message)) for message in messages]
        places = {message.peer: message.tensor.place for message in messages if not message.outgoing}
        job = _Job(_READY, on_host, Future())
        self._jobs.put(job)

        def finish() -> dict[int, Tensor]:
            wait([job.done, self._server], return_when=FIRST_COMPLETED)
            if not job.done.done():
                self._server.result()
            return {peer: _moved(tensor, places[peer]) for _, outgoing, peer, tensor in on_host if not outgoing}

        return finish

    def _serve(self) -> None:
        while (job := self._next_job()).state == _READY:
            self._take_turns({message.turn: message for message in job.messages})
            job.done.set_result(None)
            del job  # Or its buffers would live until the next exchange.

    def _next_job(self) -> _Job:
        """Returns once every rank has come to the same job."""
        job = _Job(_BUSY)
        while True:
            if job.state == _BUSY:
                with suppress(Empty):
                    job = self._jobs.get(timeout=HEARTBEAT_SECONDS)
            states = self.gather_integers([job.state])[:, 0].tolist()
            if _FAILED in states:
                raise RuntimeError(f"context parallelism stopped, because rank {states.index(_FAILED)} raised an error")
            if _BUSY not in states:
                if len(set(states)) > 1:
                    raise RuntimeError("ranks are in different calls; all must make the same calls in the same order")
                return job

    def _take_turns(self, messages: dict[int, Message]) -> None:
        for n in self._turns:
            if n in messages:
                _, outgoing, peer, tensor = messages[n]
                (dist.send if outgoing else dist.recv)(tensor, self._group.ranks[peer], self._group)
            else:
                # This uses up a tag and involves no peer: Paddle counts the call, and then gloo refuses it as empty.
                with suppress(RuntimeError):
                    dist.all_reduce(empty([0], paddle.float32, paddle.CPUPlace()), group=self._group)


def _host_buffer(message: Message) -> Tensor:
    tensor = message.tensor
    if message.outgoing or tensor.place.is_cpu_place():
        return _moved(tensor, paddle.CPUPlace())
    return empty(tensor.shape, tensor.dtype, paddle.CPUPlace())


def _moved(tensor: Tensor, place: Any) -> Tensor:
    return tensor if tensor.place._equals(place) else tensor._copy_to(place, True)
