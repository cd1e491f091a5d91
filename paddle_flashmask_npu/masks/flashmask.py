"""`FlashMask`: who may see whom, as an immutable value on the host."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.arrays import Ints
from .._core.cache import LruCache
from .._core.checks import MAX_TOKENS, check_bool, check_int, integer_list
from . import dense, encoding, windows
from .immutable import Immutable
from .intervals import each_run, hidden_runs, normal_form
from .ragged import RunList, list_runs, stack_runs
from .windows import Window, window_sides

WINDOWS_KEPT = 16
"""A mask keeps this many of its windowed masks, as a model asks for the same few in every layer."""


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

    __module__ = "paddle_flashmask_npu.masks"  # Pickles then name the public module, and this file may move.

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
            runs = windows.cut_to_column_window(runs, window_sides(window_size), queries, keys)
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

    def with_window(self, size: Window | None, *, positions: ArrayLike | None = None) -> "FlashMask":
        """Return this mask without the pairs that lie outside a sliding window.

        Args:
            size: ``(left, right)``, or one number for both. A row keeps the keys from ``left`` before its own to
                ``right`` after it, both included. None leaves a side open, or in place of the pair, both.
            positions: Integer position ids of the keys, ``[keys]`` or ``[batch, keys]``. The queries have the last
                ``num_queries`` of them. With these, distances are counted in positions, so that answers which share
                a prompt each get the window that they would have alone. Without them, distances are counted in
                columns from the bottom-right diagonal.

        Returns:
            A mask of the same shape. If only ``positions`` has several batch rows, the mask gets that many.

        Raises:
            ValueError: If a side is negative, if ``positions`` doesn't fit the mask, or if a column would need more
                than three runs of rows, as when the window cuts into four answers of one prompt.

        Example:
            A prompt of two tokens has two answers of one token. Each answer sees the prompt's last token.

            >>> mask = fm.masks.shared_question([[2, 1, 1]]).with_window(1, positions=[0, 1, 2, 2])
            >>> mask.to_dense()[0, 0].astype(int).tolist()
            [[1, 0, 0, 0], [1, 1, 0, 0], [0, 1, 1, 0], [0, 1, 0, 1]]
        """
        if size is None:
            return self
        if positions is None:
            sides = window_sides(size)
            return self._windows.get(sides, lambda: self._with_column_window(sides))
        sides = window_sides(size, widest=windows.POSITION_RANGE)
        position_ids = windows.checked_position_ids(positions, self.shape)
        key = (sides, position_ids.shape, position_ids.tobytes())
        return self._windows.get(key, lambda: self._with_position_window(sides, position_ids))

    @cached_property
    def _windows(self) -> LruCache:
        return LruCache(WINDOWS_KEPT)

    def _with_column_window(self, sides: tuple[int, int]) -> "FlashMask":
        runs = windows.cut_to_column_window(each_run(self.starts, self.ends), sides, self.num_queries, self.num_keys)
        sees_no_later_key = sides[1] == 0
        return from_runs(runs, self.num_queries, causal=self._prefers_causal or sees_no_later_key)

    def _with_position_window(self, sides: tuple[int, int], position_ids: Ints) -> "FlashMask":
        starts, ends = windows.cut_to_position_window(self.starts, self.ends, sides, position_ids, self.num_queries)
        sees_no_later_position = sides[1] == 0
        return from_runs(
            each_run(starts, ends), self.num_queries, causal=self._prefers_causal or sees_no_later_position
        )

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
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.shape, self.starts.tobytes(), self.ends.tobytes()))

    def __getstate__(self) -> dict[str, Any]:
        """Return the stored form, which is a promise: each column's number of runs, and the runs end to end.

        Columns come in the order of ``[batch, heads, keys]``. What backends derived, which may live on a device, is
        left out.
        """
        batch, heads, _, keys = self.shape
        runs = list_runs(self.starts, self.ends)
        run_counts = np.bincount(runs.column, minlength=batch * heads * keys)
        return {
            "shape": self.shape,
            "run_counts": run_counts.astype(np.min_scalar_type(run_counts.max(initial=0))),
            "starts": runs.start,
            "ends": runs.end,
            "prefers_causal": self._prefers_causal,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        batch, heads, queries, keys = state["shape"]
        columns = np.arange(batch * heads * keys).repeat(state["run_counts"])
        runs = RunList(column=columns, start=state["starts"], end=state["ends"])
        starts, ends = stack_runs(runs, (batch, heads, keys))
        _fill(self, each_run(starts, ends), queries, state["prefers_causal"])

    def __repr__(self) -> str:
        return f"FlashMask(shape={list(self.shape)}, visible_pairs={self.visible_pairs})"


def from_runs(runs: Iterable[tuple[Any, Any]], num_queries: int, causal: bool) -> FlashMask:
    """The mask of at most three ascending runs (see `normal_form`), which must lie within ``0..num_queries``.

    ``causal`` only says whether the export should try the causal encodings first.
    """
    mask = FlashMask.__new__(FlashMask)
    _fill(mask, runs, num_queries, causal)
    return mask


def _fill(mask: FlashMask, runs: Iterable[tuple[Any, Any]], num_queries: int, causal: bool) -> None:
    starts, ends = (np.ascontiguousarray(bounds) for bounds in normal_form(runs))
    starts.flags.writeable = ends.flags.writeable = False
    shape = (*starts.shape[:2], num_queries, starts.shape[3])
    mask.__dict__.update(starts=starts, ends=ends, shape=shape, _prefers_causal=causal)


def _positions(name: str, choice: Any, size: int) -> Ints:
    if not isinstance(choice, slice):
        return integer_list(name, choice, maximum=size - 1, longest=MAX_TOKENS)
    try:
        return np.arange(*choice.indices(size))
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a slice of integers with a step other than 0, got {choice}") from None
