"""`FlashMask`: who may see whom, as an immutable value on the host."""

import math
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._core.arrays import Ints
from .._core.checks import MAX_TOKENS, check_bool, check_int, integer_list
from . import dense, encoding
from .intervals import diagonal_rows, each_run, hidden_runs, normal_form

T = TypeVar("T")
Window = int | tuple[int | None, int | None]


class Immutable:
    """A value that never changes, and so can keep what is computed from it."""

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable, so {name} can't be set; make a new one")

    def derived(self, key: Hashable, build: Callable[[], T]) -> T:
        """For backends: the result of ``build()``, made once for each ``key`` and kept while this value lives."""
        made = self.__dict__.setdefault("_derived", {})
        return made[key] if key in made else made.setdefault(key, build())


class FlashMask(Immutable):
    """An attention mask whose size is linear in the number of keys.

    Args:
        startend_row_indices: Paddle's indices, as a tensor or an array of integers: ``[batch, heads, keys, n]``,
            or ``[batch, heads, keys]`` or ``[batch, keys]`` for ``n = 1``.
        causal: Paddle's flag, which says what the indices mean.
        num_queries: The number of rows. By default the mask is square.
        window_size: A window to intersect with, as in `with_window`.

    Attributes:
        shape: ``(batch, heads, queries, keys)``. A batch or head count of 1 serves any number.
        starts, ends: Read-only int32 ``[batch, heads, runs, keys]``. Row ``i`` sees a column when
            ``start <= i < end`` for one of its runs, of which there are at most three.
    """

    shape: tuple[int, int, int, int]
    starts: Ints
    ends: Ints
    _prefers_causal: bool

    def __init__(
        self,
        startend_row_indices: Any,
        *,
        causal: bool,
        num_queries: int | None = None,
        window_size: Window | None = None,
    ) -> None:
        causal = check_bool("causal", causal)
        indices = encoding.checked_indices(startend_row_indices, causal)
        keys = indices.shape[2]
        queries = keys if num_queries is None else check_int("num_queries", num_queries, maximum=MAX_TOKENS)
        runs = encoding.decode(indices, causal, queries)
        if window_size is not None:
            runs = _within_window(runs, window_sides(window_size), queries, keys)
        _fill(self, runs, queries, causal)

    @classmethod
    def from_dense(cls, visible: Any) -> "FlashMask":
        """The mask of a boolean ``[queries, keys]``, ``[batch, queries, keys]`` or ``[batch, heads, queries, keys]``.

        Raises a `ValueError` that names the first column which ``startend_row_indices`` can't encode.
        """
        array = dense.checked_dense(visible)
        return from_runs(dense.runs_of_dense(array), array.shape[2], causal=True)

    @property
    def num_queries(self) -> int:
        return self.shape[2]

    @property
    def num_keys(self) -> int:
        return self.shape[3]

    @cached_property
    def visible_pairs(self) -> int:
        """The number of True cells in `to_dense`."""
        return int((self.ends - self.starts).sum(dtype=np.int64))

    @property
    def startend_row_indices(self) -> Ints:
        """The narrowest int32 ``[batch, heads, keys, n]`` that, with `causal`, means this whole mask."""
        indices = self._encoding[0]
        if indices is None:
            hidden_ends = hidden_runs(self.starts, self.ends, 0, self.num_queries)[1]
            raise encoding.no_encoding_error(np.count_nonzero(hidden_ends, axis=2))
        return indices.copy()

    @property
    def causal(self) -> bool:
        """The flag that goes with `startend_row_indices`."""
        return self._encoding[1]

    @cached_property
    def _encoding(self) -> tuple[Ints | None, bool]:
        runs = self.starts, self.ends, self.num_queries
        causal = encoding.encode_causal(*runs) if self._prefers_causal else None
        if causal is not None:
            return causal, True
        two_way = encoding.encode_two_way(*runs)
        return two_way, two_way is None and encoding.is_lower_triangular(*runs)

    def to_dense(self) -> NDArray[np.bool_]:
        """Boolean ``[batch, heads, queries, keys]``, True where visible."""
        return dense.dense_of_runs(self.starts, self.ends, self.num_queries)

    def with_window(self, size: Window | None) -> "FlashMask":
        """This mask, less what lies outside a window around the bottom-right diagonal.

        ``size`` is ``(left, right)`` or one number for both, and is inclusive. None leaves a side open.
        """
        if size is None:
            return self
        sides = window_sides(size)

        def build() -> FlashMask:
            runs = _within_window(each_run(self.starts, self.ends), sides, self.num_queries, self.num_keys)
            return from_runs(runs, self.num_queries, causal=self._prefers_causal or sides[1] == 0)

        return self.derived(("window", sides), build)

    def slice(self, rows: Any = None, columns: Any = None, *, batch: Any = None, heads: Any = None) -> "FlashMask":
        """The mask between some of the rows and some of the columns.

        Each argument is a Python slice, a list of positions, or None for all. Rows must ascend.
        """
        starts, ends, queries = self.starts, self.ends, self.num_queries
        for axis, name, choice in ((3, "columns", columns), (0, "batch", batch), (1, "heads", heads)):
            if choice is not None:
                chosen = _positions(name, choice, self.shape[axis])
                if axis != 3 and not chosen.size:
                    raise ValueError(f"{name} must choose at least one of the mask's {self.shape[axis]}, got none")
                starts, ends = starts.take(chosen, axis), ends.take(chosen, axis)
        if rows is not None:
            chosen = _positions("rows", rows, queries)
            if (np.diff(chosen) <= 0).any():
                at = np.argmax(np.diff(chosen) <= 0)
                raise ValueError(f"rows must ascend without repeats, got {chosen[at + 1]} after {chosen[at]}")
            starts, ends, queries = chosen.searchsorted(starts), chosen.searchsorted(ends), len(chosen)
        return from_runs(each_run(starts, ends), queries, causal=self._prefers_causal)

    def plot(self, path: Any = None, *, batch: int = 0, head: int = 0, ax: Any = None) -> Any:
        """Draw one batch row and head with matplotlib, save it to ``path`` if given, and return the axes."""
        from .plotting import plot

        return plot(self, path, batch=batch, head=head, ax=ax)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, FlashMask):
            return NotImplemented
        same_runs = np.array_equal(self.starts, other.starts) and np.array_equal(self.ends, other.ends)
        return self.shape == other.shape and same_runs

    def __hash__(self) -> int:
        return self.derived("hash", lambda: hash((self.shape, self.starts.tobytes(), self.ends.tobytes())))

    def __reduce__(self) -> tuple[Any, ...]:
        # Leaves out what backends derived, which may live on a device.
        return from_runs, (each_run(self.starts, self.ends), self.num_queries, self._prefers_causal)

    def __repr__(self) -> str:
        return f"FlashMask(shape={list(self.shape)}, visible_pairs={self.visible_pairs})"


def from_runs(runs: Iterable[tuple[Any, Any]], num_queries: int, causal: bool) -> FlashMask:
    """The mask of at most three ascending runs (see `normal_form`), which must lie within ``0..num_queries``.

    ``causal`` only says whether the export should try the causal encodings first.
    """
    mask = FlashMask.__new__(FlashMask)
    _fill(mask, runs, num_queries, causal)
    return mask


def window_sides(size: Any) -> tuple[int, int]:
    """``(left, right)``. An open side is wider than any sequence."""
    sides = size if isinstance(size, (tuple, list)) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"window_size must be an integer or (left, right), got {size!r}")
    left, right = (MAX_TOKENS if side is None else check_int("window_size", side, minimum=-math.inf) for side in sides)
    if min(left, right) < 0:
        raise ValueError(f"window_size must be at least 0 on each side, or None to leave one open, got {size!r}")
    return min(left, MAX_TOKENS), min(right, MAX_TOKENS)


def _fill(mask: FlashMask, runs: Iterable[tuple[Any, Any]], num_queries: int, causal: bool) -> None:
    starts, ends = (np.ascontiguousarray(bounds) for bounds in normal_form(runs))
    starts.flags.writeable = ends.flags.writeable = False
    shape = (*starts.shape[:2], num_queries, starts.shape[3])
    mask.__dict__.update(starts=starts, ends=ends, shape=shape, _prefers_causal=causal)


def _within_window(
    runs: Iterable[tuple[Any, Any]], sides: tuple[int, int], num_queries: int, num_keys: int
) -> list[tuple[Any, Any]]:
    first = diagonal_rows(num_queries, num_keys, -sides[1])
    last = diagonal_rows(num_queries, num_keys, sides[0] + 1)
    return [(np.maximum(start, first), np.minimum(end, last)) for start, end in runs]


def _positions(name: str, choice: Any, size: int) -> Ints:
    if not isinstance(choice, slice):
        return integer_list(name, choice, maximum=size - 1, longest=MAX_TOKENS)
    try:
        return np.arange(*choice.indices(size))
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a slice of integers with a step other than 0, got {choice}") from None
