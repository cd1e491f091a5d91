"""The bounded cache for results that belong to one object, or whose key is not a function's arguments."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeVar

T = TypeVar("T")

_clock = count()


@dataclass(slots=True)
class _Entry:
    value: Any
    last_used: int


class LruCache:
    """Keeps the ``capacity`` values that were used last.

    Threads may share it. Each change is a single dictionary operation, so there is no lock that a hit would pay for,
    or that a forked DataLoader worker could inherit while it is held.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[Hashable, _Entry] = {}

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        """Return the value kept for ``key``. If there is none, call ``build()`` and keep its result.

        Threads that miss at the same time each call ``build``, and all get the result that was stored first.
        """
        entry = self._entries.get(key)
        if entry is None:
            entry = self._entries.setdefault(key, _Entry(value=build(), last_used=next(_clock)))
            self._drop_oldest()
        entry.last_used = next(_clock)
        return entry.value

    def __len__(self) -> int:
        return len(self._entries)

    def _drop_oldest(self) -> None:
        if len(self._entries) <= self._capacity:
            return
        # Sorts a copy, because another thread may change the entries meanwhile.
        oldest_first = sorted(self._entries.copy().items(), key=lambda item: item[1].last_used)
        for key, _ in oldest_first[: -self._capacity]:
            self._entries.pop(key, None)
