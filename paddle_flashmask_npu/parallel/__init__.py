"""Context parallelism: one sequence on many ranks, with the one-device result.

Plans need only NumPy. What needs Paddle loads on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .planning.placements import split_sizes
from .planning.plan import Plan, make_plan

if TYPE_CHECKING:
    from .context import ContextParallel
    from .transport.groups import mesh_group

__all__ = ["ContextParallel", "Plan", "make_plan", "mesh_group", "split_sizes"]

_MODULE_OF_NAME = {"ContextParallel": ".context", "mesh_group": ".transport.groups"}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF_NAME[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
