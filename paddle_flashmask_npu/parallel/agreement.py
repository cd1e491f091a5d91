"""Checks that all ranks make the same calls in the same order, so that a mistake on one is an error on all.

Messages carry no names: a rank takes whatever arrives next. So each call gets a number, and each pass that exchanges
tensors, forward or backward, is written to a log that all ranks must have alike.

On gloo, ranks compare before every pass. On NCCL and HCCL a comparison makes the host wait for the device, so ranks
compare only before a call that they have not made with this plan, and once in `MAX_UNCOMPARED_CALLS` calls.
"""

import hashlib
import inspect
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from paddle.autograd import PyLayerContext

from .._core.arrays import ceil_div
from .transport import Transport

MAX_UNCOMPARED_CALLS = 256
"""A program that uses one plan for ever still has its order of passes compared this often."""

CallSignature = dict[str, object]
"""What must be equal on all ranks in one call, by the words that an error uses for it, such as ``"the dtype"``."""

KnownSignatures = dict[str, set[str]]
"""By the name of a method, the digests of the signatures that the ranks have already compared."""

_ORDER_ADVICE = (
    ". Every rank must run every backward pass, in one order. Paddle's order of independent passes depends on the "
    "operations around them, so run the same operations on every rank, or call backward() on each output in turn"
)


class _Report(NamedTuple):
    """What one rank tells the others when they compare. It travels as JSON."""

    uncompared_passes: list[str]
    signature: CallSignature
    error: str | None
    """Why this rank refuses the call, if it does."""


class CallLog:
    """One rank's record of the passes on a process group. Every `ContextParallel` of that group shares it."""

    def __init__(self) -> None:
        self._call_count = 0
        self._last_compared = 0  # The count of calls at the last comparison.
        self._uncompared_passes: list[str] = []
        self._first_call_inside: WeakKeyDictionary[PyLayerContext, int] = WeakKeyDictionary()
        self.latest_call = ""
        """The name and number of the last call that passed its checks, such as ``"attention #3"``."""

    @contextmanager
    def check_same_call(self, transport: Transport, method: str, known: KnownSignatures) -> Iterator[CallSignature]:
        """Surround a method's argument checks, which fill in the signature. Then compare it across ranks, if due.

        Raises:
            ValueError: On every rank, if the ranks differ, or if another rank's checks failed.
        """
        signature: CallSignature = {"the call": method}
        is_due = transport.compares_every_call or self._call_count >= self._last_compared + MAX_UNCOMPARED_CALLS
        try:
            yield signature
        except (TypeError, ValueError) as error:
            if is_due or method not in known:
                # The other ranks are waiting to compare. Tell them, and then raise this rank's own error.
                self._differing_reports(transport, signature={}, error=str(error))
            raise

        digest = f"{_digest(json.dumps(signature, default=str)):014x}"
        name = method + self._recompute_note()
        if is_due or digest not in known.get(method, ()):
            self._compare(transport, signature | {"the call": name})
            known.setdefault(method, set()).add(digest)
        else:
            self._uncompared_passes.append(f"{name} with signature {digest}")
        self._call_count += 1
        self.latest_call = f"{method} #{self._call_count}"

    def check_same_backward(self, transport: Transport, call: str) -> None:
        """Compare, or log, that this rank starts the backward pass of ``call``, an earlier `latest_call`."""
        name = f"the backward pass of {call}"
        if transport.compares_every_call:
            self._compare(transport, {"the call": name})
        else:
            self._uncompared_passes.append(name)

    def _recompute_note(self) -> str:
        """Return words that tell apart the calls that ``recompute`` repeats during backward, or "" for other calls.

        A repeated call gets a new number, which is the same on two ranks even if they repeat different blocks.
        But a block keeps one PyLayer context for both of its runs, so the context remembers the number of the first.
        """
        for context in _running_pylayers("forward"):
            self._first_call_inside.setdefault(context, self._call_count + 1)
        first_calls = [self._first_call_inside.get(context) for context in _running_pylayers("backward")]
        return "".join(f" in the backward pass of the block with call #{first}" for first in first_calls if first)

    def _compare(self, transport: Transport, signature: CallSignature) -> None:
        reports = self._differing_reports(transport, signature, error=None)
        if reports:
            raise ValueError(_describe_difference(reports))

    def _differing_reports(self, transport: Transport, signature: CallSignature, error: str | None) -> list[_Report]:
        """Return every rank's report, or an empty list if they are all the same. It empties the log."""
        report = _Report(uncompared_passes=self._uncompared_passes, signature=signature, error=error)
        text = json.dumps(report, default=str)
        self._uncompared_passes = []

        # Every comparison starts with a message of this one size, so ranks that are in different passes still meet.
        digests, lengths, call_counts = transport.gather_integers([_digest(text), len(text), self._call_count]).T
        self._call_count = int(call_counts.max())  # The ranks count alike again, even after an error.
        self._last_compared = self._call_count
        if (digests == digests[0]).all():
            return []
        padded_text = text.encode().ljust(8 * ceil_div(int(lengths.max()), 8))
        all_texts = transport.gather_integers(np.frombuffer(padded_text, np.int64))
        return [_Report(*json.loads(row.tobytes())) for row in all_texts]


_LOGS: WeakKeyDictionary[object, CallLog] = WeakKeyDictionary()


def call_log(group: object | None) -> CallLog:
    """Return the log of a process group, or a new log for a rank that has no group."""
    return CallLog() if group is None else _LOGS.setdefault(group, CallLog())


def _running_pylayers(method: str) -> Iterator[PyLayerContext]:
    """Yield the context of each PyLayer whose ``method``, "forward" or "backward", is among our callers."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == method and frame.f_code.co_varnames[:1] == ("ctx",):
            context = frame.f_locals.get("ctx")
            if isinstance(context, PyLayerContext):
                yield context
        frame = frame.f_back


def _digest(text: str) -> int:
    """Return a hash that fits in an int64, and is the same in every process."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")


def _describe_difference(reports: list[_Report]) -> str:
    """Return the error message for reports that differ. It names the earliest difference."""
    for passes in zip_longest(*(report.uncompared_passes for report in reports), fillvalue="no further pass"):
        if len(set(passes)) > 1:
            return (
                "ranks ran different passes since they last compared, so results and gradients since then may be "
                f"wrong ({_ranks_by_value(passes)}){_ORDER_ADVICE}"
            )
    for rank, report in enumerate(reports):
        if report.error is not None:
            return f"rank {rank} refused this call: {report.error}"

    start = "ranks must make the same call, but they disagree on "
    calls = [str(report.signature["the call"]) for report in reports]
    if len(set(calls)) > 1:
        advice = _ORDER_ADVICE if any("backward pass" in call for call in calls) else ""
        return f"{start}the call ({_ranks_by_value(calls)}){advice}"
    differences = []
    for name in reports[0].signature:
        values = [str(report.signature.get(name)) for report in reports]
        if len(set(values)) > 1:
            differences.append(f"{name} ({_ranks_by_value(values)})")
    return start + " and on ".join(differences)


def _ranks_by_value(values: Sequence[str]) -> str:
    """Return ``"a on rank 0, 2; b on rank 1"`` for the values ``["a", "b", "a"]``."""
    ranks = defaultdict(list)
    for rank, value in enumerate(values):
        ranks[value].append(str(rank))
    return "; ".join(f"{value} on rank {', '.join(holders)}" for value, holders in ranks.items())
