"""The part of the doctor that needs Paddle: devices, backends and timings."""

from collections.abc import Callable
from functools import partial
from importlib import import_module

import numpy as np
import paddle

from .. import backends
from .._core.tensors import FLOAT_DTYPES
from ..attention import flashmask_attention
from ..backends import cpu
from ..backends.selfcheck import difference, random_tensors, to_host
from ..masks import causal_document
from ..masks.gallery import FAMILIES, example
from .timing import forward_and_backward, median_seconds

_DEVICE_OF_BACKEND = backends.DEVICE_OF_BACKEND
_CHECKED_LENGTHS = (37, 1, 92)
_DOCUMENT_SHARES = np.array([1311, 97, 2460, 533, 1790, 41, 868, 1092]) / 8192


class Checkup:
    """Runs every check, whatever the earlier ones did, and says each result as it comes."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._healthy = True

    def run(self, tokens: int | None) -> bool:
        devices = _device_counts()
        self._say("\nMachine")
        self._line("devices", lambda: ", ".join(f"{count} x {name}" for name, count in devices.items()))
        self._line("default device", paddle.get_device)
        self._line("instruction sets", _instruction_sets)
        self._line("threads", lambda: str(cpu.thread_count()))
        self._say("\nBackends (a small call in each dtype, forward and backward, against float64)")
        passed = [name for name in backends.DEVICE_OF_BACKEND if self._check_backend(name, devices)]
        if "npu" in devices and not backends.load("ascend").unavailable():
            self._check_ascend_calls()
        for name in [name for name in passed if name != "portable"] or passed:
            self._time_families(name, tokens)
        return self._healthy

    def _line(self, name: str, probe: Callable[[], str]) -> bool:
        try:
            self._say(f"  {name:23} {probe()}")
        except Exception as error:
            self._fail(name, f"{type(error).__name__}: {error}")
            return False
        return True

    def _fail(self, name: str, problem: str) -> None:
        self._healthy = False
        self._say(f"  {name:23} FAILED: {problem}")

    def _check_backend(self, name: str, devices: dict[str, int]) -> bool:
        device = _device_for(name)
        reason = backends.load(name).unavailable() if device in devices else f"Paddle sees no {device} device"
        if reason:
            self._say(f"  {name:23} can't run: {reason}")
            return False
        return self._line(name, partial(_small_check, name))

    def _check_ascend_calls(self) -> None:
        self._say("\nAscend operator calls (each kind, forward and backward, against the portable backend)")
        try:
            for module in ("..backends.ascend", "..backends.ascend.nsa"):
                for name, problem in import_module(module, __package__).first_use_checks():
                    self._fail(name, problem) if problem else self._say(f"  {name:23} ok")
        except Exception as error:
            self._fail("the remaining calls", f"{type(error).__name__}: {error}")

    def _time_families(self, backend: str, tokens: int | None) -> None:
        device = _device_for(backend)
        default_tokens, heads, dim, dtype = (2048, 4, 64, "float32") if device == "cpu" else (16384, 8, 128, "bfloat16")
        tokens = tokens or default_tokens
        lengths = np.diff(np.unique(np.round(np.append(0, _DOCUMENT_SHARES).cumsum() * tokens))).astype(int).tolist()
        self._say(
            f"\nMask families on {backend} ({tokens} tokens, {heads} heads of {dim}, {dtype}, forward and backward)"
        )
        tensors = random_tensors([(1, tokens, heads, dim)] * 4, dtype, _place(device))

        def timed(family: str) -> str:
            mask = example(family, lengths)
            attend = partial(flashmask_attention, startend_row_indices=mask, backend=backend)
            seconds = median_seconds(lambda: forward_and_backward(attend, tensors)[-1])
            rate = 14 * dim * heads * mask.visible_pairs / seconds / 1e9
            return f"{mask.visible_pairs / tokens**2:4.0%} visible {1000 * seconds:9.1f} ms {rate:9.1f} GFLOP/s"

        for family in FAMILIES:
            self._line(family, partial(timed, family))


def _device_counts() -> dict[str, int]:
    counts = {"cpu": 1, "gpu": paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0}
    for device in paddle.device.get_available_custom_device() or ():
        kind = device.partition(":")[0]
        counts[kind] = counts.get(kind, 0) + 1
    return {kind: count for kind, count in counts.items() if count}


def _device_for(backend: str) -> str:
    return _DEVICE_OF_BACKEND.get(backend) or paddle.get_device().partition(":")[0]


def _place(device: str) -> str:
    """The default device if it is of this kind, and otherwise the first that is."""
    return (
        paddle.get_device() if paddle.get_device().startswith(device) else device if device == "cpu" else f"{device}:0"
    )


def _instruction_sets() -> str:
    usable = cpu.instruction_sets()
    return f"{', '.join(usable)} (using {cpu.instruction_set()})" if usable else "none built"


def _small_check(backend: str) -> str:
    mask, place = causal_document(_CHECKED_LENGTHS), _place(_device_for(backend))
    attend = partial(flashmask_attention, startend_row_indices=mask, backend=backend)
    names = "the output", "the gradient of query", "the gradient of key", "the gradient of value"
    for dtype, dtype_name in FLOAT_DTYPES.items():
        tensors = random_tensors([(1, mask.num_keys, 2, 64)] * 4, dtype, place)
        expected = _dense_attention(mask.to_dense(), *(to_host(tensor).astype(np.float64) for tensor in tensors))
        for name, ours, theirs in zip(names, forward_and_backward(attend, tensors), expected, strict=True):
            if problem := difference(name, to_host(ours), theirs, dtype):
                raise ArithmeticError(f"in {dtype_name}, {problem}")
    return f"ok on {place}"


def _dense_attention(visible: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
    """The textbook formulas, which share no code with any backend."""
    query, key, value, grad = (array.swapaxes(1, 2) for array in arrays)
    scale = query.shape[-1] ** -0.5
    weights = np.exp(scale * query @ key.swapaxes(2, 3)) * visible
    weights /= weights.sum(-1, keepdims=True)
    out = weights @ value
    grad_scores = scale * weights * (grad @ value.swapaxes(2, 3) - (grad * out).sum(-1, keepdims=True))
    results = out, grad_scores @ key, grad_scores.swapaxes(2, 3) @ query, weights.swapaxes(2, 3) @ grad
    return [result.swapaxes(1, 2) for result in results]
