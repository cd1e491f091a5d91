"""The part of the doctor that needs Paddle: devices, backends and timings. It names no backend but the fallback."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ... import backends
from ...attention import flashmask_attention
from ...backends import selfcheck
from ...masks import FlashMask
from ...masks.gallery import FAMILIES, example
from ..timing import forward_and_backward, median_seconds
from .reference import check_across_ranks, check_against_float64
from .trial import run_trial

# The timed masks hold documents of these uneven relative lengths.
_DOCUMENT_SHARES = np.array([1311, 97, 2460, 533, 1790, 41, 868, 1092]) / 8192
# A visible pair takes two matrix products forward and five backward, each of two operations for each dim.
_FLOPS_PER_PAIR_AND_DIM = 14
_ALGORITHMS = ("adaptive", "ring", "allgather", "ulysses")


class _TimedSizes(NamedTuple):
    """The mask families are timed on inputs of these sizes."""

    tokens: int
    heads: int
    dim: int
    dtype: str


_CPU_SIZES = _TimedSizes(tokens=2048, heads=4, dim=64, dtype="float32")
ACCELERATOR_SIZES = _TimedSizes(tokens=16384, heads=8, dim=128, dtype="bfloat16")


class Diagnostics:
    """This runs every check, whatever the earlier ones did, and passes each line of the report to ``say``."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._healthy = True
        self._device_counts = _count_devices()

    def run(self, tokens: int | None) -> bool:
        """Write the report, timing masks of ``tokens`` or of a default length. Return whether no check failed."""
        self._describe_machine()
        # This comes before the long checks, so that no rank waits for another until its transport gives up.
        if paddle.distributed.get_world_size() > 1:
            self._check_ranks()

        self._say("\nBackends (a small call in each dtype, forward and backward, against float64)")
        runnable = []
        passed = []
        untried = []
        for backend in backends.DEVICE_OF_BACKEND:
            if reason := self._why_unavailable(backend):
                self._say_row(backend, f"can't run: {reason}")
                continue
            if backend in backends.ON_REQUEST_ONLY:
                self._say_row(backend, "is tried below, in a process of its own")
                untried.append(backend)
                continue
            runnable.append(backend)
            if self._try_row(backend, partial(check_against_float64, backend, _device_for(backend))):
                passed.append(backend)

        for backend in runnable:
            self._run_selfchecks(backend)
        # The slow fallback is timed only where it is all that works.
        fast = [backend for backend in passed if backend != backends.FALLBACK]
        for backend in fast or passed:
            self._time_families(backend, tokens)
        # These come last, because a kernel that hangs may leave its device unusable.
        for backend in untried:
            self._healthy &= run_trial(backend, _device_for(backend), tokens, self._say)
        return self._healthy

    def _describe_machine(self) -> None:
        """List the devices, and whatever each backend's optional ``details`` module says about them."""
        self._say("\nMachine")
        self._say_row("devices", ", ".join(f"{count} x {kind}" for kind, count in self._device_counts.items()))
        self._try_row("default device", paddle.get_device)
        for backend in backends.DEVICE_OF_BACKEND:
            module = backends.load(backend, "details")
            if module is not None and _device_kind(backend) in self._device_counts:
                for label, describe in module.details().items():
                    self._try_row(label, describe)

    def _check_ranks(self) -> None:
        """Join the other ranks that the launcher started, and try each context-parallel algorithm with them."""
        self._say("\nRanks (context-parallel attention, forward and backward, against float64)")
        if self._try_row("group", _join_ranks):
            for algorithm in _ALGORITHMS:
                self._try_row(algorithm, partial(check_across_ranks, algorithm))

    def _why_unavailable(self, backend: str) -> str | None:
        """Return why a backend can't run on this machine, or None if it can."""
        kind = _device_kind(backend)
        if kind not in self._device_counts:
            return f"Paddle sees no {kind} device"
        return backends.load(backend).unavailable()

    def _run_selfchecks(self, backend: str) -> None:
        """Run every check that a backend makes at first use, if it makes any."""
        try:
            if backends.load(backend, "selfcheck") is None:
                return
            self._say(f"\n{backend.capitalize()} operator calls (each kind, against the portable backend)")
            place = paddle.to_tensor([0], place=_device_for(backend)).place
            for name, problem in selfcheck.run_all(backend, place):
                if problem:
                    self._fail(name, problem)
                else:
                    self._say_row(name, "ok")
        except Exception as error:
            self._fail("the remaining calls", f"{type(error).__name__}: {error}")

    def _time_families(self, backend: str, tokens: int | None) -> None:
        """Time a typical mask of each family on a backend."""
        sizes = _CPU_SIZES if _device_kind(backend) == "cpu" else ACCELERATOR_SIZES
        tokens = tokens or sizes.tokens
        self._say(
            f"\nMask families on {backend} "
            f"({tokens} tokens, {sizes.heads} heads of {sizes.dim}, {sizes.dtype}, forward and backward)"
        )
        tensors = selfcheck.random_tensors([(1, tokens, sizes.heads, sizes.dim)] * 4, sizes.dtype, _device_for(backend))
        for family in FAMILIES:
            self._try_row(family, partial(_time_family, family, backend, tensors))

    def _try_row(self, label: str, probe: Callable[[], str]) -> bool:
        """Report the text that ``probe`` returns, or the error that it raises. Return whether it succeeded."""
        try:
            self._say_row(label, probe())
        except Exception as error:
            self._fail(label, f"{type(error).__name__}: {error}")
            return False
        return True

    def _fail(self, label: str, problem: str) -> None:
        self._healthy = False
        self._say_row(label, f"FAILED: {problem}")

    def _say_row(self, label: str, text: str) -> None:
        self._say(f"  {label:23} {text}")


def _join_ranks() -> str:
    """Start the process group of all ranks, and describe it."""
    paddle.distributed.init_parallel_env()
    rank = paddle.distributed.get_rank()
    transport = paddle.distributed.get_backend()
    if paddle.get_device().startswith("npu") and transport.startswith("XCCL"):
        transport = "HCCL"  # XCCL is Paddle's word for any plugin's library.
    return f"rank {rank} of {paddle.distributed.get_world_size()} on {paddle.get_device()}, over {transport}"


def _count_devices() -> Counter[str]:
    """Return how many devices of each kind, such as ``"npu"``, Paddle sees."""
    kinds = ["cpu"]
    if paddle.is_compiled_with_cuda():
        kinds += ["gpu"] * paddle.device.cuda.device_count()
    kinds += [device.partition(":")[0] for device in paddle.device.get_available_custom_device() or ()]
    return Counter(kinds)


def _device_kind(backend: str) -> str:
    """Return the kind of device that a backend serves, or the default device's kind if it serves all."""
    return backends.DEVICE_OF_BACKEND[backend] or paddle.get_device().partition(":")[0]


def _device_for(backend: str) -> str:
    """Return a name such as ``"npu:0"``: the default device if the backend serves it, or else its first device."""
    kind = _device_kind(backend)
    if paddle.get_device().startswith(kind):
        return paddle.get_device()
    return "cpu" if kind == "cpu" else f"{kind}:0"


def timed_mask(family: str, tokens: int) -> FlashMask:
    """Return the mask on which a family is timed."""
    # Rounding can leave a short document with no tokens, which np.unique drops.
    bounds = np.unique(np.round(np.append(0, _DOCUMENT_SHARES.cumsum()) * tokens))
    return example(family, np.diff(bounds).astype(int).tolist())


def seconds_for_both_passes(mask: FlashMask, backend: str, tensors: list[Tensor]) -> float:
    """Return the time of a forward and a backward pass. ``tensors`` are q, k, v and the output's gradient."""
    attend = partial(flashmask_attention, startend_row_indices=mask, backend=backend)
    return median_seconds(lambda: forward_and_backward(attend, tensors)[-1])


def _time_family(family: str, backend: str, tensors: list[Tensor]) -> str:
    """Return a mask family's density, time and speed as text. ``tensors`` are q, k, v and the output's gradient."""
    _, tokens, heads, dim = tensors[0].shape
    mask = timed_mask(family, tokens)
    seconds = seconds_for_both_passes(mask, backend, tensors)
    gflops = _FLOPS_PER_PAIR_AND_DIM * dim * heads * mask.visible_pairs / seconds / 1e9
    return f"{mask.visible_pairs / tokens**2:4.0%} visible {1000 * seconds:9.1f} ms {gflops:9.1f} GFLOP/s"
