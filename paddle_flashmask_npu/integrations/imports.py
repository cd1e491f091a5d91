"""Runs a function once a module has been imported, without importing it.

The trainers take seconds to import, and a process has at most one of them. So their classes are hooked as they appear.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_waiting: dict[str, list[Callable[[ModuleType], None]]] = defaultdict(list)


def when_imported(name: str, function: Callable[[ModuleType], None]) -> None:
    """Call ``function(module)`` as soon as the submodule of this name has run, or at once if it has already."""
    if name in sys.modules:
        function(sys.modules[name])
        return
    _waiting[name].append(function)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Finder(MetaPathFinder):
    """Finds an awaited module as Python would, and adds the waiting functions to the end of its loading."""

    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _waiting or name in self._searching:
            return None
        # An editable install is found by a finder of its own, and not on the search path.
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later_finders if hasattr(finder, "find_spec"))
        self._searching.add(name)  # One of those may ask all finders again.
        try:
            spec = next(filter(None, specs), None)
        finally:
            self._searching.discard(name)
        if spec is None or spec.loader is None:
            return None
        run_module = spec.loader.exec_module

        def run_and_tell(module: ModuleType) -> None:
            run_module(module)
            for function in _waiting.pop(name, []):
                function(module)

        spec.loader.exec_module = run_and_tell  # type: ignore[method-assign]
        return spec


_FINDER = _Finder()
