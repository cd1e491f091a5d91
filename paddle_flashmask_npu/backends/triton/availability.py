"""Whether this machine can run the Triton backend. Asking must not need Triton."""

from importlib import import_module
from importlib.util import find_spec

_RELEASES = ("3.6", "3.7", "3.8", "3.9")
"""The releases of Triton whose way of passing arguments to a kernel the launcher is known to match."""


def unavailable() -> str | None:
    """Return why the backend can't run here, or None if a known Triton and NVIDIA's driver are both there."""
    if find_spec("triton") is None:
        return "Triton is not installed (this package's [triton] extra brings it)"
    version = import_module("triton").__version__
    if ".".join(version.split(".")[:2]) not in _RELEASES:
        return f"it needs Triton {_RELEASES[0]} to {_RELEASES[-1]}, not {version}"
    from .cuda import driver_problem

    return driver_problem()
