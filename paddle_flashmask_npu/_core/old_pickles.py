"""COMPATIBILITY: lets plain ``pickle.load`` open what version 0.1.0 stored. Nothing else uses this module.

Those pickles name private modules, classes and functions. `MOVED` says where each of them is today, and imports
nothing until a pickle asks. A class whose fields have changed converts the old ones in its own ``__setstate__``.
``tests/stored`` holds such pickles.
"""

import sys
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from types import ModuleType

_PACKAGE = "paddle_flashmask_npu"

MOVED = {
    "masks.value:from_runs": "masks.flashmask:from_runs",
    "packing:_Pieces": "_batching.pieces:Pieces",
    "parallel.planning.schedules:Hop": "_core.old_pickles:Unread",
    "parallel.planning.spans:Keys": "_core.old_pickles:Unread",
    "parallel.planning.spans:Spans": "_core.old_pickles:Unread",
    "parallel.planning.workload:Needs": "_core.old_pickles:Unread",
}
"""``module:name`` as a pickle has it, and as it is today. Both are within the package."""

REMOVED_MODULES = ("masks.value", "parallel.planning.schedules", "parallel.planning.spans")
"""The old modules in `MOVED` that have no file. One that has a file says ``__getattr__ = moved_names(__name__)``."""


class Unread:
    """Stands for a stored record that its owner works out again on loading."""

    def __new__(cls, *fields: object) -> "Unread":
        return super().__new__(cls)


def moved_names(module: str) -> Callable[[str], object]:
    """Return a ``__getattr__`` for the module of this full name, which finds the names that have left it."""
    return partial(_find_moved, module)


def register_removed_modules() -> None:
    """Put an empty stand-in for each removed module where ``pickle`` looks for it. The package's import calls this."""
    for name in REMOVED_MODULES:
        stand_in = ModuleType(f"{_PACKAGE}.{name}")
        vars(stand_in)["__getattr__"] = moved_names(stand_in.__name__)
        sys.modules[stand_in.__name__] = stand_in


def _find_moved(module: str, name: str) -> object:
    old_name = f"{module}:{name}".removeprefix(f"{_PACKAGE}.")
    if old_name not in MOVED:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return resolve_name(f"{_PACKAGE}.{MOVED[old_name]}")
