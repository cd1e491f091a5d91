"""Tile-skipping Triton kernels for NVIDIA GPUs.

Only `backend` imports Paddle, and it loads on first use. So the kernels, their tables and their launcher serve
any framework that can give an address, strides and a stream.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

_RELEASES = ("3.6", "3.7", "3.8", "3.9")
"""Those whose way of passing arguments to a kernel the launcher is known to match."""


def unavailable() -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed (this package's [triton] extra brings it)"
    version = import_module("triton").__version__
    if ".".join(version.split(".")[:2]) not in _RELEASES:
        return f"it needs Triton {_RELEASES[0]} to {_RELEASES[-1]}, not {version}"
    from .cuda import driver_problem

    return driver_problem()


def __getattr__(name: str) -> Any:
    if name in ("refusal", "forward", "backward"):
        return getattr(import_module(".backend", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
