"""Which build of the kernel runs, and on how many threads."""

import ctypes
import os
from functools import cache
from importlib.util import find_spec
from itertools import takewhile

_ISA_SWITCH = "FLASHMASK_CPU_ISA"


def unavailable() -> str | None:
    if instruction_sets():
        return None
    return "its kernel was not compiled at install; install a C++17 compiler such as g++, then reinstall this package"


@cache
def instruction_sets() -> tuple[str, ...]:
    """Those that were built and that this processor can run, the fastest first."""
    if _path("plain") is None:
        return ("neon",) if _path("neon") else ()
    count = 1 + load("plain").flashmask_wider_instruction_sets()
    return tuple(reversed(list(takewhile(_path, ("plain", "avx2", "avx512", "avx512_bf16")[:count]))))


def instruction_set() -> str:
    """The fastest, unless ``FLASHMASK_CPU_ISA`` names another."""
    return _usable(os.environ.get(_ISA_SWITCH))


def kernel(bfloat16: bool) -> ctypes.CDLL:
    return _build_for(os.environ.get(_ISA_SWITCH), bfloat16)


def _usable(wanted: str | None) -> str:
    usable = instruction_sets()
    if wanted and wanted not in usable:
        raise ValueError(f"{_ISA_SWITCH} must be one of {', '.join(usable)} on this machine, got {wanted!r}")
    return wanted or usable[0]


@cache
def _build_for(wanted: str | None, bfloat16: bool) -> ctypes.CDLL:
    """The build with bfloat16 dot products would round any other inputs."""
    name = _usable(wanted)
    return load("avx512" if name == "avx512_bf16" and not bfloat16 else name)


def thread_count() -> int:
    """``FLASHMASK_NUM_THREADS``, or ``OMP_NUM_THREADS`` if above 1, or this rank's share of the cores."""
    wanted = os.environ.get("FLASHMASK_NUM_THREADS")
    if wanted:
        if not _count(wanted):
            raise ValueError(f"FLASHMASK_NUM_THREADS must be a whole number from 1 to 1024, got {wanted!r}")
        return _count(wanted)
    # Importing Paddle sets OMP_NUM_THREADS to 1, so that value says nothing of what the user wants.
    open_mp = _count(os.environ.get("OMP_NUM_THREADS", ""))
    if open_mp > 1:
        return open_mp
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // (_count(os.environ.get("PADDLE_LOCAL_SIZE", "")) or 1))


def _count(text: str) -> int:
    return int(text) if text.strip().isdecimal() and int(text) <= 1024 else 0


@cache
def load(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(_path(name))


def _path(name: str) -> str | None:
    spec = find_spec(f"{__package__}._kernel_{name}")
    return spec.origin if spec else None
