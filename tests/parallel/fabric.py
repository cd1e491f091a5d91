"""A strict in-process double of NCCL and HCCL, under Paddle's own Python layer.

Each rank is a thread, and only one runs at a time. A group is one stream for each rank, on which operations finish
strictly in order, and a send finishes only together with its receive. That is the least that either library promises.
Data moves as late as it may: a receive's buffer holds garbage until its own task is waited for.
"""

import threading
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

import numpy as np
import paddle
from paddle.distributed.communication.group import Group

from paddle_flashmask_npu._core.host_memory import host_view

GARBAGE = 0xFF  # In every byte: NaN in each float dtype.
TIME_LIMIT = 120


class FabricError(AssertionError):
    pass


def _bytes(tensor):
    """The tensor's own memory, writable."""
    if not tensor.is_contiguous() or 0 in tensor.shape:
        raise FabricError(f"a buffer must be contiguous and not empty, got shape {tensor.shape}")
    return host_view(tensor).reshape(-1).view(np.uint8)


@dataclass(eq=False)
class Task:
    fabric: "Fabric"
    rank: int
    kind: str
    peer: int | None
    source: paddle.Tensor | None
    target: paddle.Tensor | None
    result: np.ndarray | None = None
    finished: bool = False

    def __post_init__(self):
        self.sent = None if self.source is None else _bytes(self.source).copy()
        if self.target is not None:
            _bytes(self.target)[:] = GARBAGE

    def wait(self):
        self.fabric.unwaited.discard(self)
        self.fabric.block(self.rank, lambda: self.finished)
        if self.source is not None and not np.array_equal(_bytes(self.source), self.sent):
            raise FabricError(f"{self} had its input changed before its wait")
        if self.target is not None:
            if (_bytes(self.target) != GARBAGE).any():
                raise FabricError(f"{self} had its output written before its wait")
            _bytes(self.target)[:] = self.result
        self.source = self.target = self.sent = self.result = None

    def __repr__(self):
        return f"rank {self.rank}'s {self.kind}" + ("" if self.peer is None else f" with {self.peer}")


class ProcessGroup:
    def __init__(self, fabric, number, rank):
        self._fabric, self._number, self._rank = fabric, number, rank

    def name(self):
        return "XCCL"

    def send(self, tensor, peer, sync_op):
        return self._post("send", peer, tensor, None, sync_op)

    def recv(self, tensor, peer, sync_op):
        return self._post("recv", peer, None, tensor, sync_op)

    def all_gather_into_tensor(self, whole, part, sync_op):
        return self._post("all_gather", None, part, whole, sync_op)

    def reduce_scatter_tensor(self, part, whole, operation, sync_op):
        if whole.dtype != paddle.float32:
            raise FabricError(f"sums must be in float32, got {whole.dtype}")
        return self._post("reduce_scatter", None, whole, part, sync_op)

    def _start_coalescing(self):
        pass

    def _end_coalescing(self, tasks=None):
        pass

    def _post(self, kind, peer, source, target, sync_op):
        fabric = self._fabric
        if sync_op or peer == self._rank:
            raise FabricError(f"rank {self._rank}'s {kind} blocks, or is with itself")
        if peer is not None and (self._number, self._rank) not in fabric.opened:
            raise FabricError("a group's first call must be one that all its ranks make")
        fabric.opened.add((self._number, self._rank))
        task = Task(fabric, self._rank, kind, peer, source, target)
        fabric.streams[self._number][self._rank].append(task)
        fabric.unwaited.add(task)
        fabric.log[self._rank].append(kind)
        fabric.calls[self._rank, kind, self._number] += 1
        if kind == "send":
            fabric.sent_bytes[self._rank, peer] += task.sent.nbytes
        return task


class Fabric:
    """``Fabric(8).run(function)`` calls ``function(group)`` on each rank, and returns the results."""

    def __init__(self, size):
        self.size = size
        self.streams = defaultdict(lambda: [deque() for _ in range(size)])
        self.opened, self.unwaited = set(), set()
        self.log, self.calls, self.sent_bytes = [[] for _ in range(size)], Counter(), Counter()
        self.running, self._ready, self._failure = 0, {}, None
        self._turns = [threading.Semaphore(0) for _ in range(size)]
        self._over = threading.Event()

    def group(self, rank, number=0):
        # Global ranks differ from ranks in the group, so that a mix-up shows.
        ranks = [100 + 2 * n for n in range(self.size)]
        return Group(rank, 1000 + number, ranks, ProcessGroup(self, number, rank), f"double {number}")

    def run(self, function):
        results = [None] * self.size

        def main(rank):
            self._turns[rank].acquire()
            try:
                if self._failure is None:
                    results[rank] = function(self.group(rank))
            except BaseException as error:
                self._failure = self._failure or error
            del self._ready[rank]
            self._hand_over()

        self._ready = dict.fromkeys(range(self.size), lambda: True)
        for rank in range(self.size):
            threading.Thread(target=main, args=(rank,), daemon=True).start()
        self._hand_over()
        if not self._over.wait(TIME_LIMIT):
            self._failure = FabricError("out of time")
        if self._failure is not None:
            raise self._failure
        if self.unwaited:
            raise FabricError(f"never waited for: {self.unwaited}")
        return results

    def block(self, rank, is_ready):
        self._ready[rank] = is_ready
        self._hand_over()
        self._turns[rank].acquire()
        if self._failure is not None:
            raise FabricError("another rank failed")

    def _hand_over(self):
        """Lets the next rank that can go on do so. After a failure that is any rank, so that all of them end."""
        if not self._ready:
            self._over.set()
            return
        try:
            while self._failure is None and not any(is_ready() for is_ready in self._ready.values()):
                if not sum(self._advance(streams) for streams in self.streams.values()):
                    stuck = [stream[0] for streams in self.streams.values() for stream in streams if stream]
                    raise FabricError(f"deadlock, with unmatched or misordered messages: {stuck}")
        except FabricError as error:
            self._failure = error
        self.running = next(rank for rank, is_ready in self._ready.items() if self._failure or is_ready())
        self._turns[self.running].release()

    def _advance(self, streams):
        """Finishes what matches at the heads of one group's streams, and says whether anything did."""
        heads = [stream[0] if stream else None for stream in streams]
        finished = []
        if all(head and head.peer is None for head in heads):
            _collective(heads)
            finished = heads
        for send in (head for head in heads if head and head.kind == "send"):
            receive = heads[send.peer]
            if receive and (receive.kind, receive.peer) == ("recv", send.rank):
                _require_alike(send, send.source, receive, receive.target)
                receive.result = send.sent
                finished += [send, receive]
        for task in finished:
            task.finished = True
            streams[task.rank].popleft()
        return bool(finished)


def _collective(tasks):
    first = tasks[0]
    for task in tasks:
        if task.kind != first.kind:
            raise FabricError(f"misordered collectives: {first} meets {task}")
        _require_alike(first, first.source, task, task.source)
    if first.kind == "all_gather":
        results = [np.concatenate([task.sent for task in tasks])] * len(tasks)
    else:
        results = np.split(sum(task.sent.view(np.float32) for task in tasks).view(np.uint8), len(tasks))
    for task, result in zip(tasks, results, strict=True):
        task.result = result


def _require_alike(task, tensor, other_task, other):
    if (tensor.shape, tensor.dtype) != (other.shape, other.dtype):
        raise FabricError(f"{task}, {tensor.shape} {tensor.dtype}, meets {other_task}, {other.shape} {other.dtype}")
