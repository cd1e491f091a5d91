"""`FlashMask`: who may see whom, as an immutable value on the host."""

from collections.abc import Iterable
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.arrays import Ints
from .._core.cache import LruCache
from .._core.checks import MAX_TOKENS, check_bool, check_int, integer_list
from . import dense, encoding, windows
from .immutable import Immutable
from .intervals import Run, each_run, hidden_runs, normal_form
from .ragged import RunList, list_runs, stack_runs
from .windows import Window, window_sides

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Choice = slice | ArrayLike | None
"""Some entries of an axis: a Python slice, a list of positions, or None for all."""

WINDOWS_KEPT = 16
"""A mask keeps this many of its windowed masks, as a model asks for the same few in every layer."""


class FlashMask(Immutable):
    """An attention mask whose size is linear in the number of keys.

    It says which query rows see which key columns. It is immutable NumPy data on the host, which compares and hashes
    by value, and pickles. The functions in ``fm.masks`` build the common ones.

    Args:
        startend_row_indices: Paddle's indices, as a tensor, an array or lists of integers: ``[batch, heads, keys, n]``,
            or ``[batch, heads, keys]`` or ``[batch, keys]`` for ``n = 1``. They name the rows from which each key is
            hidden.
        causal: Paddle's flag, which says what the indices mean. True hides the rows above the diagonal, and with
            ``(a)`` the rows ``i >= a``, or with ``(a, b)`` the rows ``a <= i < b``. False with ``(a, b)`` hides
            ``i >= a`` and ``i < b``, and with ``(a, b, c, d)`` it hides ``a <= i < b`` and ``c <= i < d``.
        num_queries: The number of rows. By default the mask is square.
        window_size: A sliding window to apply as well, as in `with_window`.

    Attributes:
        shape: ``(batch, heads, queries, keys)``. A batch or head count of 1 serves any number.
        starts: Read-only int32 ``[batch, heads, runs, keys]``. Row ``i`` sees a column when ``start <= i < end`` for
            one of the column's runs, of which there are at most three.
        ends: The ends of those runs, in the same shape.

    Raises:
        TypeError: If the indices are not integers.
        ValueError: If an index is negative, the shape is none of those above, or ``n`` doesn't go with ``causal``.

    Example:
        Two causal documents end before rows 2 and 4.

        >>> mask = fm.FlashMask([[2, 2, 4, 4]], causal=True)
        >>> print(mask.to_dense()[0, 0].astype(int))
        [[1 0 0 0]
         [1 1 0 0]
         [0 0 1 0]
         [0 0 1 1]]
    """

    __module__ = "paddle_flashmask_npu.masks"  # Pickles then name the public module, and this file may move.

    shape: tuple[int, int, int, int]
    starts: Ints
    ends: Ints
    _prefers_causal: bool
    """Whether `startend_row_indices` tries the causal encodings first. It changes nothing that a row sees."""

    def __init__(
        self,
        startend_row_indices: ArrayLike,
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
        self._set_runs(runs, queries, causal)

    def _set_runs(self, runs: Iterable[Run], num_queries: int, prefers_causal: bool) -> None:
        """Give a new mask its contents, as read-only arrays in normal form. Every way to make a mask ends here."""
        starts, ends = map(np.ascontiguousarray, normal_form(runs))
        starts.flags.writeable = False
        ends.flags.writeable = False
        batch, heads, _, keys = starts.shape
        shape = (batch, heads, num_queries, keys)
        self.__dict__.update(starts=starts, ends=ends, shape=shape, _prefers_causal=prefers_causal)

    @classmethod
    def from_dense(cls, visible: ArrayLike) -> "FlashMask":
        """Make a mask from a dense boolean one.

        Args:
            visible: Booleans, True where a query sees a key: ``[queries, keys]``, ``[batch, queries, keys]`` or
                ``[batch, heads, queries, keys]``, with at most 2^30 entries.

        Returns:
            The mask whose `to_dense` has these contents.

        Raises:
            TypeError: If ``visible`` is not boolean.
            ValueError: If a column is hidden from more than two runs of rows. The message names the first such column.

        Example:
            >>> visible = np.tril(np.ones((3, 3), bool))
            >>> fm.FlashMask.from_dense(visible) == fm.masks.causal(3)
            True
        """
        array = dense.checked_dense(visible)
        return from_runs(dense.runs_of_dense(array), array.shape[2], causal=True)

    @property
    def num_queries(self) -> int:
        """The number of query rows.

        Example:
            >>> fm.masks.causal(5, num_queries=2).num_queries
            2
        """
        return self.shape[2]

    @property
    def num_keys(self) -> int:
        """The number of key columns.

        Example:
            >>> fm.masks.causal(5, num_queries=2).num_keys
            5
        """
        return self.shape[3]

    @cached_property
    def visible_pairs(self) -> int:
        """The number of (query, key) pairs that are visible, over all the mask's batch rows and heads.

        Example:
            >>> fm.masks.causal(4).visible_pairs
            10
        """
        return int((self.ends - self.starts).sum(dtype=np.int64))

    @property
    def startend_row_indices(self) -> NDArray[np.int32]:
        """Paddle's indices for this mask, window included: the narrowest int32 ``[batch, heads, keys, n]``.

        Pass them on together with `causal`.

        Raises:
            ValueError: If a column is hidden from more than two runs of rows, which the indices can't say. A joined,
                sliced or windowed mask may have such a column, and the message names the first.

        Example:
            >>> fm.masks.causal_document([2, 3]).startend_row_indices.tolist()
            [[[[2], [2], [5], [5], [5]]]]
        """
        indices, _ = self._encoding
        if indices is None:
            _, hidden_ends = hidden_runs(self.starts, self.ends, 0, self.num_queries)
            raise encoding.no_encoding_error(np.count_nonzero(hidden_ends, axis=2))
        return indices.copy()

    @property
    def causal(self) -> bool:
        """The flag that goes with `startend_row_indices`.

        Example:
            >>> fm.masks.causal_document([2, 3]).causal, fm.masks.document([2, 3]).causal
            (True, False)
        """
        _, causal = self._encoding
        return causal

    @cached_property
    def _encoding(self) -> tuple[Ints | None, bool]:
        """Paddle's indices and causal flag. A mask that no indices mean gives None, and whether it is causal."""
        if self._prefers_causal:
            indices = encoding.encode_causal(self.starts, self.ends, self.num_queries)
            if indices is not None:
                return indices, True
        indices = encoding.encode_two_way(self.starts, self.ends, self.num_queries)
        if indices is not None:
            return indices, False
        return None, encoding.is_lower_triangular(self.starts, self.ends, self.num_queries)

    def to_dense(self) -> NDArray[np.bool_]:
        """Write the mask out in full, for a test or a look at a small one.

        Returns:
            Booleans ``[batch, heads, queries, keys]``, True where a query sees a key.

        Raises:
            ValueError: If that array would have more than 2^30 entries.

        Example:
            >>> fm.masks.causal(2).to_dense().tolist()
            [[[[True, False], [True, True]]]]
        """
        return dense.dense_of_runs(self.starts, self.ends, self.num_queries)

    def with_window(self, size: Window | None, *, positions: ArrayLike | None = None) -> "FlashMask":
        """Return this mask without the pairs that lie outside a sliding window.

        Args:
            size: ``(left, right)``, or one number for both. A row keeps the keys from ``left`` before its own to
                ``right`` after it, both included. None for a side leaves it open, and ``size=None`` leaves both.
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
            >>> print(mask.to_dense()[0, 0].astype(int))
            [[1 0 0 0]
             [1 1 0 0]
             [0 1 1 0]
             [0 1 0 1]]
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
        """Build the mask within a checked ``(left, right)`` window around the diagonal."""
        runs = windows.cut_to_column_window(each_run(self.starts, self.ends), sides, self.num_queries, self.num_keys)
        prefers_causal = self._prefers_causal or sides[1] == 0
        return from_runs(runs, self.num_queries, causal=prefers_causal)

    def _with_position_window(self, sides: tuple[int, int], position_ids: Ints) -> "FlashMask":
        """Build the mask within a checked ``(left, right)`` window, counted in ``[batch or 1, keys]`` position ids."""
        starts, ends = windows.cut_to_position_window(self.starts, self.ends, sides, position_ids, self.num_queries)
        prefers_causal = self._prefers_causal or sides[1] == 0
        return from_runs(each_run(starts, ends), self.num_queries, causal=prefers_causal)

    def slice(
        self, rows: Choice = None, columns: Choice = None, *, batch: Choice = None, heads: Choice = None
    ) -> "FlashMask":
        """Return the mask between some of the rows and some of the columns.

        Each argument is a Python slice, a list of positions, or None for all.

        Args:
            rows: The query rows to keep. They must ascend, without repeats.
            columns: The key columns to keep, in any order.
            batch: The batch rows to keep, at least one.
            heads: The heads to keep, at least one.

        Returns:
            The mask whose `to_dense` is that part of this one's.

        Raises:
            ValueError: If a listed position is out of range, the rows don't ascend, or no batch row or head is kept.

        Example:
            >>> corner = fm.masks.causal(5).slice(slice(2, 4), [0, 3, 4])
            >>> print(corner.to_dense()[0, 0].astype(int))
            [[1 0 0]
             [1 1 0]]
        """
        starts = self.starts
        ends = self.ends
        for axis, name, choice in ((3, "columns", columns), (0, "batch", batch), (1, "heads", heads)):
            if choice is None:
                continue
            chosen = _chosen_positions(name, choice, self.shape[axis])
            if name != "columns" and not chosen.size:
                raise ValueError(f"{name} must choose at least one of the mask's {self.shape[axis]}, got none")
            starts = starts.take(chosen, axis)
            ends = ends.take(chosen, axis)

        num_queries = self.num_queries
        if rows is not None:
            chosen = _chosen_positions("rows", rows, num_queries)
            _check_rows_ascend(chosen)
            # A bound's new row is the number of chosen rows above it.
            starts = chosen.searchsorted(starts)
            ends = chosen.searchsorted(ends)
            num_queries = len(chosen)
        return from_runs(each_run(starts, ends), num_queries, causal=self._prefers_causal)

    def plot(
        self, path: str | PathLike[str] | None = None, *, batch: int = 0, head: int = 0, ax: "Axes | None" = None
    ) -> "Axes":
        """Draw one batch row and head with matplotlib. A mask of any length takes at most 1024 by 1024 pixels.

        Args:
            path: A file to save the figure to. Its suffix chooses the format.
            batch: The batch row to draw.
            head: The head to draw.
            ax: The axes to draw on. By default a new figure's.

        Returns:
            The axes.

        Raises:
            ImportError: If matplotlib is not installed.
            ValueError: If the mask has no row or no column, or no such batch row or head.

        Example:
            >>> ax = fm.masks.causal(2).plot("causal.png")
            >>> ax.images[0].get_array().tolist()
            [[1.0, 0.0], [1.0, 1.0]]
        """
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
        self._set_runs(each_run(starts, ends), queries, state["prefers_causal"])

    def __repr__(self) -> str:
        return f"FlashMask(shape={list(self.shape)}, visible_pairs={self.visible_pairs})"


def from_runs(runs: Iterable[Run], num_queries: int, causal: bool) -> FlashMask:
    """Make a mask from the runs of rows that see each column, with no checks.

    Pickles of version 0.1.0 call this function, so its arguments must keep their order and meaning.

    Args:
        runs: At most three ``(start, end)`` pairs that broadcast to ``[batch, heads, keys]``. In each column, those
            that aren't empty ascend, don't overlap, and lie within ``0..num_queries``.
        num_queries: The number of rows.
        causal: Only whether `FlashMask.startend_row_indices` should try the causal encodings first.
    """
    mask = FlashMask.__new__(FlashMask)
    mask._set_runs(runs, num_queries, causal)
    return mask


def _chosen_positions(name: str, choice: slice | ArrayLike, size: int) -> Ints:
    """Return the positions that a slice or a list chooses on an axis of ``size`` entries."""
    if not isinstance(choice, slice):
        return integer_list(name, choice, maximum=size - 1, longest=MAX_TOKENS)
    try:
        return np.arange(*choice.indices(size))
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a slice of integers with a step other than 0, got {choice}") from None


def _check_rows_ascend(rows: Ints) -> None:
    out_of_order = np.flatnonzero(np.diff(rows) <= 0)
    if out_of_order.size:
        i = out_of_order[0]
        raise ValueError(f"rows must ascend without repeats, got {rows[i + 1]} after {rows[i]}")
