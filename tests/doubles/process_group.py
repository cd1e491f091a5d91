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

GARBAGE = 0xFF  # In every byte, this is NaN in each float dtype.
TIME_LIMIT = 120


class CommunicationError(AssertionError):
    """A use of the process group that would hang or corrupt data on a real library."""


class FakeProcessGroup:
    """``FakeProcessGroup(8).run(function)`` calls ``function(group)`` on each rank, and returns the results.

    Attributes:
        running: The rank whose thread runs now.
        unwaited: The tasks that were queued and not yet waited for.
        log: For each rank, the kind of each operation that it queued, in order.
        calls: The number of operations, by ``(rank, kind, group number)``.
        sent_bytes: The bytes in point-to-point messages, by ``(source, target)``.
    """

    def __init__(self, size):
        self.size = size
        self.running = 0
        self.unwaited = set()
        self.log = [[] for _ in range(size)]
        self.calls = Counter()
        self.sent_bytes = Counter()
        self._streams = defaultdict(lambda: [deque() for _ in range(size)])  # By group number, and then by rank.
        self._opened = set()
        self._can_go_on = {}  # For each rank that has not ended, a function that says whether its wait is over.
        self._failure = None
        self._wake_up = [threading.Semaphore(0) for _ in range(size)]
        self._all_ended = threading.Event()

    def group(self, rank, number=0):
        """Return one rank's Paddle group. Another ``number`` gives another group of the same ranks."""
        # Global ranks differ from ranks in the group, so that a mix-up shows.
        global_ranks = [100 + 2 * i for i in range(self.size)]
        return Group(rank, 1000 + number, global_ranks, _Endpoint(self, number, rank), f"double {number}")

    def run(self, function):
        """Return ``function(group)`` of each rank, or raise the first error that any rank met."""
        results = [None] * self.size

        def run_rank(rank):
            self._wake_up[rank].acquire()
            try:
                if self._failure is None:
                    results[rank] = function(self.group(rank))
            except BaseException as error:
                self._failure = self._failure or error
            del self._can_go_on[rank]
            self._hand_over()

        self._can_go_on = dict.fromkeys(range(self.size), lambda: True)
        for rank in range(self.size):
            threading.Thread(target=run_rank, args=(rank,), daemon=True).start()
        self._hand_over()
        if not self._all_ended.wait(TIME_LIMIT):
            self._failure = CommunicationError("out of time")
        if self._failure is not None:
            raise self._failure
        if self.unwaited:
            raise CommunicationError(f"never waited for: {self.unwaited}")
        return results

    def enqueue(self, group_number, task):
        """Put a task on its rank's stream, and count it."""
        if task.peer is not None and (group_number, task.rank) not in self._opened:
            raise CommunicationError("a group's first call must be one that all its ranks make")
        self._opened.add((group_number, task.rank))
        self._streams[group_number][task.rank].append(task)
        self.unwaited.add(task)
        self.log[task.rank].append(task.kind)
        self.calls[task.rank, task.kind, group_number] += 1
        if task.kind == "send":
            self.sent_bytes[task.rank, task.peer] += task.sent.nbytes

    def wait_for(self, task):
        """Let the other ranks run until the task has finished."""
        self.unwaited.discard(task)
        self._can_go_on[task.rank] = lambda: task.finished
        self._hand_over()
        self._wake_up[task.rank].acquire()
        if self._failure is not None:
            raise CommunicationError("another rank failed")

    def _hand_over(self):
        """Wake the next rank that can go on. After a failure that is any rank, so that all of them end."""
        if not self._can_go_on:
            self._all_ended.set()
            return
        try:
            while self._failure is None and not any(can_go_on() for can_go_on in self._can_go_on.values()):
                self._advance_streams()
        except CommunicationError as error:
            self._failure = error
        self.running = next(rank for rank, can_go_on in self._can_go_on.items() if self._failure or can_go_on())
        self._wake_up[self.running].release()

    def _advance_streams(self):
        """Finish the tasks that match at the front of each group's streams. If there are none, that is a deadlock."""
        num_finished = sum(_finish_matching_tasks(streams) for streams in self._streams.values())
        if not num_finished:
            stuck = [stream[0] for streams in self._streams.values() for stream in streams if stream]
            raise CommunicationError(f"deadlock, with unmatched or misordered messages: {stuck}")


@dataclass(eq=False)
class _Task:
    """One queued operation. It reads ``source`` and writes ``target``. A collective has no ``peer``."""

    ranks: FakeProcessGroup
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
        self.ranks.wait_for(self)
        if self.source is not None and not np.array_equal(_bytes(self.source), self.sent):
            raise CommunicationError(f"{self} had its input changed before its wait")
        if self.target is not None:
            if (_bytes(self.target) != GARBAGE).any():
                raise CommunicationError(f"{self} had its output written before its wait")
            _bytes(self.target)[:] = self.result
        self.source = self.target = self.sent = self.result = None

    def __repr__(self):
        return f"rank {self.rank}'s {self.kind}" + ("" if self.peer is None else f" with {self.peer}")


class _Endpoint:
    """One rank's end of one group, with the methods that Paddle's Python layer calls on a C++ ``ProcessGroup``."""

    def __init__(self, ranks, group_number, rank):
        self._ranks = ranks
        self._group_number = group_number
        self._rank = rank

    def name(self):
        return "XCCL"

    def send(self, tensor, peer, sync_op):
        return self._start("send", sync_op, peer=peer, source=tensor)

    def recv(self, tensor, peer, sync_op):
        return self._start("recv", sync_op, peer=peer, target=tensor)

    def all_gather_into_tensor(self, joined, part, sync_op):
        return self._start("all_gather", sync_op, source=part, target=joined)

    def reduce_scatter_tensor(self, part, joined, operation, sync_op):
        if joined.dtype != paddle.float32:
            raise CommunicationError(f"sums must be in float32, got {joined.dtype}")
        return self._start("reduce_scatter", sync_op, source=joined, target=part)

    def _start_coalescing(self):
        pass

    def _end_coalescing(self, tasks=None):
        pass

    def _start(self, kind, sync_op, *, peer=None, source=None, target=None):
        if sync_op or peer == self._rank:
            raise CommunicationError(f"rank {self._rank}'s {kind} blocks, or is with itself")
        task = _Task(ranks=self._ranks, rank=self._rank, kind=kind, peer=peer, source=source, target=target)
        self._ranks.enqueue(self._group_number, task)
        return task


def _bytes(tensor):
    """Return the tensor's own memory, as writable bytes."""
    if not tensor.is_contiguous() or 0 in tensor.shape:
        raise CommunicationError(f"a buffer must be contiguous and not empty, got shape {tensor.shape}")
    return host_view(tensor).reshape(-1).view(np.uint8)


def _finish_matching_tasks(streams):
    """Finish what matches at the front of one group's streams, and return how many tasks that was."""
    fronts = [stream[0] if stream else None for stream in streams]
    finished = []
    if all(task and task.peer is None for task in fronts):
        _compute_collective(fronts)
        finished = fronts
    for send in (task for task in fronts if task and task.kind == "send"):
        receive = fronts[send.peer]
        if receive and receive.kind == "recv" and receive.peer == send.rank:
            _require_alike(send, send.source, receive, receive.target)
            receive.result = send.sent
            finished += [send, receive]
    for task in finished:
        task.finished = True
        streams[task.rank].popleft()
    return len(finished)


def _compute_collective(tasks):
    """Give each rank's task its result of one all-gather or reduce-scatter."""
    first = tasks[0]
    for task in tasks:
        if task.kind != first.kind:
            raise CommunicationError(f"misordered collectives: {first} meets {task}")
        _require_alike(first, first.source, task, task.source)
    if first.kind == "all_gather":
        results = [np.concatenate([task.sent for task in tasks])] * len(tasks)
    else:
        total = sum(task.sent.view(np.float32) for task in tasks)
        results = np.split(total.view(np.uint8), len(tasks))
    for task, result in zip(tasks, results, strict=True):
        task.result = result


def _require_alike(task, tensor, other_task, other):
    """Raise unless the tensors of two tasks that meet have one shape and dtype."""
    if tensor.shape != other.shape or tensor.dtype != other.dtype:
        raise CommunicationError(
            f"{task}, {tensor.shape} {tensor.dtype}, meets {other_task}, {other.shape} {other.dtype}"
        )
