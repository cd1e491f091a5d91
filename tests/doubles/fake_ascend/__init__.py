"""What tests can ask of the Ascend test double. `tools/fake-ascend COMMAND` runs a command on it.

The double is a Paddle device named `npu` on host memory (plugin/), and stand-ins for CANN's libraries (cann/), written
from CANN's headers, operator documentation and tiling checks. It objects in three ways:

- A *refusal* is a non-zero status with a message in `aclGetRecentErrMsg`, for what the arguments show.
- A *fault* is found when the launch runs, such as a wrong compressed mask. It is printed, and fails the next wait.
- *Poison* (NaN, or 0xff bytes) fills new memory and every output that the sources leave undefined.

Launches run only when something waits for their stream. Paddle's own kernels fall back to the CPU and so do wait, but
are not counted as host waits. They also need a CPU kernel, which half precision mostly lacks.

Ranks on one machine can talk as they would over HCCL: set PADDLE_DISTRI_BACKEND=xccl, and FLAGS_selected_npus to the
rank. A transfer that no peer answers faults after HCCL_EXEC_TIMEOUT seconds (120).
"""

import contextlib
import ctypes
import dataclasses
import functools
import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pytest

from . import kernels

ROOT = Path(__file__).resolve().parents[3]
RELEASE = os.environ.get("FAKE_ASCEND")  # the value of --cann, or None when this process is not on the double
needed = pytest.mark.skipif(RELEASE is None, reason="runs under tools/fake-ascend")


@dataclasses.dataclass(frozen=True)
class Launch:
    """One launch. `computed_pairs` is what the sparse mode leaves to compute, for one head of all the sequences."""

    operator: str  # without "aclnn"
    sparse_mode: int = 0
    pse_type: int = 1
    sequences: int = 0
    heads: int = 0
    value_dim: int = 0
    computed_pairs: int = 0
    mask_bytes: int = 0
    pse_bytes: int = 0
    dropout_bytes: int = 0
    workspace_bytes: int = 0


@dataclasses.dataclass
class Activity:
    """What happened inside a `watch` block. It is filled in when the block ends."""

    calls: list[Launch] = dataclasses.field(default_factory=list)
    movements: list[tuple[str, int]] = dataclasses.field(default_factory=list)  # general operators, and bytes written
    refusals: list[str] = dataclasses.field(default_factory=list)
    faults: list[str] = dataclasses.field(default_factory=list)
    kernels: Counter[tuple[str, str]] = dataclasses.field(default_factory=Counter)  # Paddle's, as (name, dtype)
    host_waits: int = 0  # a blocking copy in either direction is one too
    uploads: int = 0  # copies to the device that don't block
    leaked_handles: int = 0  # tensors, int arrays and executors
    peak_bytes: int = 0  # of device memory, beyond what was in use at the start

    @property
    def operators(self) -> Counter[str]:
        return Counter(call.operator for call in self.calls)

    @property
    def largest_mask_bytes(self) -> int:
        return max((call.mask_bytes for call in self.calls), default=0)

    @property
    def other_launches(self) -> int:
        """Paddle's kernels and CANN's general operators: all the work around the attention calls."""
        return self.kernels.total() + len(self.movements)

    @property
    def compiling_kernels(self) -> list[str]:
        return sorted({name for name, _ in self.kernels} & kernels.COMPILING)

    @property
    def unsound_kernels(self) -> list[str]:
        return kernels.unsound(self.kernels)


class _Counters(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64)
        for name in ("host_waits", "live_handles", "pending_work", "live_bytes", "peak_bytes", "uploads")
    ]


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libnnopbase.so")
    library.fakeAscendCounters.restype = ctypes.POINTER(_Counters)
    library.fakeAscendJournalSize.restype = ctypes.c_size_t
    library.fakeAscendJournal.restype = ctypes.c_char_p
    library.fakeAscendJournal.argtypes = [ctypes.c_size_t]
    return library


@contextlib.contextmanager
def watch() -> Iterator[Activity]:
    """Records what the block does on the double. It waits for nothing: a launch still queued has not faulted yet."""
    now = _library().fakeAscendCounters().contents
    before, kernels_before = _Counters.from_buffer_copy(now), kernels.counts()
    journal_start = _library().fakeAscendJournalSize()
    now.peak_bytes = now.live_bytes
    activity = Activity()
    try:
        yield activity
    finally:
        records = [json.loads(line) for line in _library().fakeAscendJournal(journal_start).splitlines()]
        activity.calls = [Launch(**record) for record in records if "operator" in record]
        activity.movements = [(record["movement"], record["bytes"]) for record in records if "movement" in record]
        activity.uploads = now.uploads - before.uploads
        activity.refusals = [record["refusal"] for record in records if "refusal" in record]
        activity.faults = [record["fault"] for record in records if "fault" in record]
        activity.kernels = kernels.counts() - kernels_before
        activity.host_waits = now.host_waits - before.host_waits
        activity.host_waits += sum(calls for (name, _), calls in activity.kernels.items() if name in kernels.BLOCKING)
        activity.leaked_handles = now.live_handles - before.live_handles
        activity.peak_bytes = now.peak_bytes - before.live_bytes
        now.peak_bytes = max(now.peak_bytes, before.peak_bytes)  # for an enclosing block


def pending_work() -> int:
    """How many launches and copies are queued and have not run."""
    return _library().fakeAscendCounters().contents.pending_work


@contextlib.contextmanager
def failing(operator: str = "*", *, phase: str = "*") -> Iterator[None]:
    """Fails the block's first call of `operator` in `phase` ("prepare" is GetWorkspaceSize, or "launch").

    The status is 561000, and the message ends in "failure injected by the test".
    """
    _library().fakeAscendFailNext(operator.encode(), phase.encode())
    try:
        yield
    finally:
        _library().fakeAscendFailNext(b"", b"")


@contextlib.contextmanager
def wrong_results(operator: str = "*", *, output: str = "*") -> Iterator[None]:
    """Makes launches of `operator` succeed with a wrong `output`: out, softmaxMax, softmaxSum, dq, dk or dv."""
    _library().fakeAscendCorrupt(operator.encode(), output.encode())
    try:
        yield
    finally:
        _library().fakeAscendCorrupt(b"", b"")


def run_python(*arguments: str, cann: str = "latest") -> subprocess.CompletedProcess[str]:
    """Runs this Python in a new process on the double, from the repository's root. For `cann`, see build.RELEASES."""
    command = [sys.executable, str(ROOT / "tools" / "fake-ascend"), "--cann", cann, sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
