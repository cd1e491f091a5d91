"""The base class of values that never change."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import TypeVar

from .._core.cache import LruCache

T = TypeVar("T")

DERIVED_KEPT = 32
"""One call derives fewer than ten things from a value, so this serves layers of several shapes or backends."""


class Immutable:
    """A value that never changes, and so can keep what is computed from it."""

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable, so {name} can't be set; make a new one")

    def derived(self, key: Hashable, build: Callable[[], T]) -> T:
        """Return ``build()``, or its earlier result if ``key`` is among the last `DERIVED_KEPT` that were used.

        This is for backends, which keep their tables and device copies here. A result may be dropped and built again,
        so it must hold no state, and the caller must keep its own reference while it uses the result's memory.
        """
        return self._derived.get(key, build)

    @cached_property
    def _derived(self) -> LruCache:
        return LruCache(DERIVED_KEPT)
