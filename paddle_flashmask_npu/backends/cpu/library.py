"""Which build of the kernel runs, and on how many threads. ``setup.py`` makes one build for each instruction set."""

import ctypes
import os
from functools import cache
from importlib.util import find_spec
from itertools import takewhile

from .structs import find_mismatch

_ISA_VARIABLE = "FLASHMASK_CPU_ISA"
_X86_BUILDS = ("plain", "avx2", "avx512", "avx512_bf16")  # Each needs all that the one before it does.
_MAX_THREADS = 1024


class StaleKernelError(ImportError):
    """A build of the kernel comes from other source than this Python code, and would misread its arguments."""


def unavailable() -> str | None:
    """Return why the kernel can't run here, or None if it can."""
    try:
        if instruction_sets():
            return None
    except StaleKernelError as error:
        return str(error)
    return "its kernel was not compiled at install; install a C++17 compiler such as g++, then reinstall this package"


@cache
def instruction_sets() -> tuple[str, ...]:
    """Return the instruction sets that were built and that this processor can run, the fastest first."""
    supported: tuple[str, ...] = ("neon",)  # Arm has this one build, and no plain one.
    if _path("plain"):
        wider_sets = load("plain").flashmask_wider_instruction_sets()
        supported = _X86_BUILDS[: 1 + wider_sets]
    usable = list(takewhile(_path, supported))
    for name in usable:
        load(name)  # A stale build is found now, while the backend can still decline calls.
    return tuple(reversed(usable))


def instruction_set() -> str:
    """Return the instruction set in use: the fastest, unless ``FLASHMASK_CPU_ISA`` names another."""
    return _choose_instruction_set(os.environ.get(_ISA_VARIABLE))


def kernel(bfloat16: bool) -> ctypes.CDLL:
    """Return the build that serves a call whose inputs are, or are not, bfloat16."""
    return _choose_build(os.environ.get(_ISA_VARIABLE), bfloat16)


def _choose_instruction_set(wanted: str | None) -> str:
    """Return ``wanted``, which must be usable here, or the fastest instruction set if none is wanted."""
    usable = instruction_sets()
    if wanted and wanted not in usable:
        raise ValueError(f"{_ISA_VARIABLE} must be one of {', '.join(usable)} on this machine, got {wanted!r}")
    return wanted or usable[0]


@cache
def _choose_build(wanted: str | None, bfloat16: bool) -> ctypes.CDLL:
    name = _choose_instruction_set(wanted)
    if name == "avx512_bf16" and not bfloat16:
        name = "avx512"  # The build with bfloat16 dot products would round any other inputs.
    return load(name)


@cache
def load(name: str) -> ctypes.CDLL:
    """Load the build for one instruction set, and check that it lays out every struct as Python does."""
    library = ctypes.CDLL(_path(name))
    mismatch = find_mismatch(library)
    if mismatch is not None:
        raise StaleKernelError(f"its {name} kernel was compiled from other source ({mismatch}); reinstall this package")
    return library


def _path(name: str) -> str | None:
    """Return the file of the build for one instruction set, or None if it wasn't built."""
    spec = find_spec(f"{__package__}._kernel_{name}")
    return spec.origin if spec else None


def thread_count() -> int:
    """Return ``FLASHMASK_NUM_THREADS``, or ``OMP_NUM_THREADS`` if above 1, or this rank's share of the cores."""
    if wanted := os.environ.get("FLASHMASK_NUM_THREADS"):
        count = _parse_count(wanted)
        if not count:
            raise ValueError(f"FLASHMASK_NUM_THREADS must be a whole number from 1 to {_MAX_THREADS}, got {wanted!r}")
        return count

    # Importing Paddle sets OMP_NUM_THREADS to 1, so that value says nothing of what the user wants.
    openmp_threads = _parse_count(os.environ.get("OMP_NUM_THREADS", ""))
    if openmp_threads > 1:
        return openmp_threads

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ranks_on_host = _parse_count(os.environ.get("PADDLE_LOCAL_SIZE", "")) or 1
    return max(1, cores // ranks_on_host)


def _parse_count(text: str) -> int:
    """Return the whole number in ``text``, or 0 if it holds anything else or one above `_MAX_THREADS`."""
    return int(text) if text.strip().isdecimal() and int(text) <= _MAX_THREADS else 0
