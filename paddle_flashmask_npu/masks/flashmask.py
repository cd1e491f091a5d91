"""`FlashMask`: who may see whom, as an immutable value on the host."""

from collections.abc import Iterable
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.arrays import Ints
from .._core.cache import LruCache
from .._core.checks import MAX_TOKENS, check_bool, check_int
from .._core.untraced import untraced, untraced_value_class
from . import algebra, dense, encoding, ragged, ranges, scanning, slicing, windows
from .immutable import Immutable
from .intervals import FEW_RUNS, Run, each_run, normal_form
from .ragged import ColumnRuns, MaskShape
from .scanning import VisibleFunction
from .slicing import Choice
from .windows import Window, window_sides

if TYPE_CHECKING:
    from matplotlib.axes import Axes

WINDOWS_KEPT = 16
"""A mask keeps this many of its windowed masks, as a model asks for the same few in every layer."""

MAX_STACKED_ENTRIES = 2**27
"""`FlashMask.starts` and `FlashMask.ends` are built on demand up to this many entries, which is 512 MiB for each."""

MAX_PLANES = 2**16
"""The most batch rows, and the most heads, that `FlashMask.from_function` takes."""


@untraced_value_class
class FlashMask(Immutable):
    """An attention mask of any pattern, held as the runs of query rows that see each key column.

    It is immutable NumPy data on the host, which compares and hashes by value, and pickles. The functions in
    ``fm.masks`` build the common ones, and `from_function`, `from_ranges` and `from_dense` build any other. ``a & b``
    keeps the pairs that both masks show, ``a | b`` those that either shows, and ``~a`` those that ``a`` hides.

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
        max_runs: The most runs in any column, and at least 1. Paddle's indices give at most 3.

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
    max_runs: int
    _many_runs: ColumnRuns | None
    """The runs, if a column has more than `FEW_RUNS`. Otherwise they are in `_bounds`."""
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
        """Give a new mask its contents from a few runs for each column."""
        starts, ends = map(np.ascontiguousarray, normal_form(runs))
        batch, heads, slots, keys = starts.shape
        shape = (batch, heads, num_queries, keys)
        if slots > FEW_RUNS:
            self._set_column_runs(ragged.list_runs(starts, ends), shape, prefers_causal)
            return
        _freeze(starts, ends)
        self.__dict__.update(
            shape=shape, max_runs=slots, _many_runs=None, _bounds=(starts, ends), _prefers_causal=prefers_causal
        )

    def _set_column_runs(self, runs: ColumnRuns, shape: MaskShape, prefers_causal: bool) -> None:
        """Give a new mask its contents from any runs. Equal masks end up in the same one of the two forms."""
        batch, heads, queries, keys = shape
        max_runs = int(runs.counts().max(initial=1))
        if max_runs <= FEW_RUNS:
            self._set_runs(each_run(*ragged.stack_runs(runs, (batch, heads, keys))), queries, prefers_causal)
            return
        _freeze(*runs)
        self.__dict__.update(shape=shape, max_runs=max_runs, _many_runs=runs, _prefers_causal=prefers_causal)

    @classmethod
    @untraced
    def from_function(
        cls, visible: VisibleFunction, num_queries: int, num_keys: int | None = None, *, batch: int = 1, heads: int = 1
    ) -> "FlashMask":
        """Make a mask from a function that says which pairs are visible, as FlexAttention's ``mask_mod`` does.

        The function is asked about every pair, a few at a time. So memory follows the mask's runs, but time follows
        ``batch * heads * num_queries * num_keys``.

        Args:
            visible: ``visible(b, h, i, j)`` gets int64 NumPy arrays of batch rows, heads, query rows and key columns,
                which broadcast against each other. It returns booleans, True where the query sees the key.
            num_queries: The number of rows.
            num_keys: The number of columns. By default the mask is square.
            batch: The number of batch rows. Leave it at 1 if the function ignores ``b``.
            heads: The number of heads. Leave it at 1 if the function ignores ``h``.

        Returns:
            A mask of shape ``(batch, heads, num_queries, num_keys)``.

        Raises:
            TypeError: If the function doesn't return booleans.
            ValueError: If its result has the wrong shape, or the mask has more than 2^28 runs in all.

        Example:
            >>> mask = fm.FlashMask.from_function(lambda b, h, i, j: (j <= i) & ((i - j) % 2 == 0), 4)
            >>> print(mask.to_dense()[0, 0].astype(int))
            [[1 0 0 0]
             [0 1 0 0]
             [1 0 1 0]
             [0 1 0 1]]
        """
        queries, keys = _checked_sides(num_queries, num_keys)
        batch = check_int("batch", batch, minimum=1, maximum=MAX_PLANES)
        heads = check_int("heads", heads, minimum=1, maximum=MAX_PLANES)
        shape = (batch, heads, queries, keys)
        return from_column_runs(scanning.scan(scanning.function_reader(visible), shape), shape, causal=True)

    @classmethod
    @untraced
    def from_ranges(
        cls,
        row_ranges: ArrayLike,
        column_ranges: ArrayLike,
        num_queries: int,
        num_keys: int | None = None,
        *,
        causal: bool | ArrayLike = False,
    ) -> "FlashMask":
        """Make a mask from a union of rectangles, as MagiAttention's slices do. The rectangles may overlap.

        Args:
            row_ranges: Integers ``[rectangles, 2]``: each rectangle's rows, as a half-open ``(start, end)``.
            column_ranges: Its columns, in the same form.
            num_queries: The number of rows.
            num_keys: The number of columns. By default the mask is square.
            causal: One flag for all rectangles, or a list with one for each. A causal rectangle hides what lies to the
                right of the diagonal through its bottom-right corner.

        Returns:
            A mask of shape ``(1, 1, num_queries, num_keys)``.

        Raises:
            ValueError: If a range lies outside the mask, the lists differ in length, or the mask has more than 2^28
                runs in all.

        Example:
            >>> mask = fm.FlashMask.from_ranges([(0, 2), (2, 4)], [(0, 2), (1, 4)], 4, causal=[False, True])
            >>> print(mask.to_dense()[0, 0].astype(int))
            [[1 1 0 0]
             [1 1 0 0]
             [0 1 1 0]
             [0 1 1 1]]
        """
        queries, keys = _checked_sides(num_queries, num_keys)
        rectangles = ranges.checked_rectangles(row_ranges, column_ranges, queries, keys)
        flags = ranges.checked_causal_flags(causal, len(rectangles.top))
        runs = ranges.runs_of_rectangles(rectangles, flags, keys)
        return from_column_runs(runs, (1, 1, queries, keys), causal=bool(flags.any()))

    @classmethod
    @untraced
    def from_dense(cls, visible: ArrayLike) -> "FlashMask":
        """Make a mask from a dense boolean one.

        Args:
            visible: Booleans, True where a query sees a key: ``[queries, keys]``, ``[batch, queries, keys]`` or
                ``[batch, heads, queries, keys]``, with at most 2^30 entries.

        Returns:
            The mask whose `to_dense` has these contents.

        Raises:
            TypeError: If ``visible`` is not boolean.
            ValueError: If it has another number of axes or too many entries, or more than 2^28 runs in all.

        Example:
            >>> visible = np.tril(np.ones((3, 3), bool))
            >>> fm.FlashMask.from_dense(visible) == fm.masks.causal(3)
            True
        """
        array = dense.checked_dense(visible)
        batch, heads, queries, keys = array.shape
        shape = (batch, heads, queries, keys)
        return from_column_runs(scanning.scan(scanning.dense_reader(array), shape), shape, causal=True)

    @property
    def starts(self) -> NDArray[np.int32]:
        """The first row of each run, as a read-only int32 ``[batch, heads, max_runs, keys]``.

        Row ``i`` sees a column when ``start <= i < end`` for one of the column's runs. Those ascend, and the slots that
        a column doesn't need come last and hold 0.

        Raises:
            ValueError: If a column has more than three runs and the array would have more than 2^27 entries.

        Example:
            >>> fm.masks.causal_document([2, 3]).starts.tolist()
            [[[[0, 1, 2, 3, 4]]]]
        """
        return self._bounds[0]

    @property
    def ends(self) -> NDArray[np.int32]:
        """One past the last row of each run, in the shape of `starts` and with its limit.

        Example:
            >>> fm.masks.causal_document([2, 3]).ends.tolist()
            [[[[2, 2, 5, 5, 5]]]]
        """
        return self._bounds[1]

    @cached_property
    def _bounds(self) -> tuple[Ints, Ints]:
        """The starts and the ends. A mask of few runs has them from the start, and any other builds them here."""
        batch, heads, _, keys = self.shape
        if batch * heads * self.max_runs * keys > MAX_STACKED_ENTRIES:
            raise ValueError(
                f"starts and ends have at most {MAX_STACKED_ENTRIES:,} entries each, and this mask's would have the "
                f"shape {[batch, heads, self.max_runs, keys]}; take them from mask.slice(columns=...), part by part"
            )
        starts, ends = ragged.stack_runs(column_runs(self), (batch, heads, keys))
        _freeze(starts, ends)
        return starts, ends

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
        *_, starts, ends = self._stored_arrays
        return int(ends.sum(dtype=np.int64) - starts.sum(dtype=np.int64))

    @property
    def startend_row_indices(self) -> NDArray[np.int32]:
        """Paddle's indices for this mask, window included: the narrowest int32 ``[batch, heads, keys, n]``.

        Pass them on together with `causal`.

        Raises:
            ValueError: If a column is hidden from more than two runs of rows, which the indices can't say. The
                message names the first such column. Attention takes the mask itself, whatever its runs.

        Example:
            >>> fm.masks.causal_document([2, 3]).startend_row_indices.tolist()
            [[[[2], [2], [5], [5], [5]]]]
        """
        indices, _ = self._encoding
        if indices is None:
            # A hidden run lies between each two visible ones, and maybe above the first and below the last.
            runs = column_runs(self)
            first_start, last_end = runs.first_and_last_rows()
            hidden_counts = runs.counts() + 1 - (first_start == 0) - (last_end == self.num_queries)
            raise encoding.no_encoding_error(hidden_counts.reshape(*self.shape[:2], self.num_keys))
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
        if self._many_runs is not None:
            return None, hides_later_keys(self)
        if self._prefers_causal:
            indices = encoding.encode_causal(self.starts, self.ends, self.num_queries)
            if indices is not None:
                return indices, True
        indices = encoding.encode_two_way(self.starts, self.ends, self.num_queries)
        if indices is not None:
            return indices, False
        return None, hides_later_keys(self)

    @untraced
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
        return dense.dense_of_runs(column_runs(self), self.shape)

    @untraced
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
            ValueError: If a side is negative, if ``positions`` doesn't fit the mask, or if the result has more than
                2^28 runs in all.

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
        prefers_causal = self._prefers_causal or sides[1] == 0
        if self._many_runs is not None:
            cut = windows.cut_many_to_column_window(self._many_runs, sides, self.num_queries, self.num_keys)
            return from_column_runs(cut, self.shape, prefers_causal)
        runs = windows.cut_to_column_window(each_run(self.starts, self.ends), sides, self.num_queries, self.num_keys)
        return from_runs(runs, self.num_queries, causal=prefers_causal)

    def _with_position_window(self, sides: tuple[int, int], position_ids: Ints) -> "FlashMask":
        """Build the mask within a checked ``(left, right)`` window, counted in ``[batch or 1, keys]`` position ids."""
        batch, heads, queries, keys = self.shape
        shape = (max(batch, len(position_ids)), heads, queries, keys)
        runs = windows.cut_to_position_window(column_runs(self), shape, sides, position_ids)
        return from_column_runs(runs, shape, causal=self._prefers_causal or sides[1] == 0)

    @untraced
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
        kept = slicing.checked_choices(self.shape, batch=batch, heads=heads, rows=rows, columns=columns)
        shape = kept.shape_from(self.shape)
        if self._many_runs is not None:
            return from_column_runs(slicing.slice_many(self._many_runs, self.shape, kept), shape, self._prefers_causal)
        return from_runs(slicing.slice_few(self.starts, self.ends, kept), shape[2], causal=self._prefers_causal)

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

    @untraced
    def __and__(self, other: "FlashMask") -> "FlashMask":
        """Return the mask of the pairs that both show. Batch sizes must be equal or 1, and so must head counts."""
        _check_operand(other)
        return self._combine(other, algebra.intersection, causal=self._prefers_causal or other._prefers_causal)

    @untraced
    def __or__(self, other: "FlashMask") -> "FlashMask":
        """Return the mask of the pairs that either shows. Batch sizes must be equal or 1, and so must head counts."""
        _check_operand(other)
        return self._combine(other, algebra.union, causal=self._prefers_causal and other._prefers_causal)

    # With an array on the left, the error is then ours too.
    __rand__ = __and__
    __ror__ = __or__

    @untraced
    def __invert__(self) -> "FlashMask":
        """Return the mask of the pairs that this one hides."""
        return from_column_runs(algebra.invert(column_runs(self), self.num_queries), self.shape, causal=False)

    def _combine(self, other: "FlashMask", operation: algebra.Operation, causal: bool) -> "FlashMask":
        runs, shape = algebra.combine(operation, column_runs(self), self.shape, column_runs(other), other.shape)
        return from_column_runs(runs, shape, causal)

    @property
    def _stored_arrays(self) -> tuple[Ints, ...]:
        """The arrays that hold the runs, in either form. The last two are the starts and the ends."""
        return self._many_runs or self._bounds

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, FlashMask):
            return NotImplemented
        same_form = self.shape == other.shape and self.max_runs == other.max_runs
        return same_form and all(map(np.array_equal, self._stored_arrays, other._stored_arrays))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.shape, *(hash(array.tobytes()) for array in self._stored_arrays)))

    def __getstate__(self) -> dict[str, Any]:
        """Return the stored form, which is a promise: each column's number of runs, and the runs end to end.

        Columns come in the order of ``[batch, heads, keys]``. What backends derived, which may live on a device, is
        left out.
        """
        runs = column_runs(self)
        run_counts = runs.counts()
        return {
            "shape": self.shape,
            "run_counts": run_counts.astype(np.min_scalar_type(run_counts.max(initial=0))),
            "starts": runs.starts,
            "ends": runs.ends,
            "prefers_causal": self._prefers_causal,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        runs = ColumnRuns(offsets=ragged.offsets_of(state["run_counts"]), starts=state["starts"], ends=state["ends"])
        self._set_column_runs(runs, state["shape"], state["prefers_causal"])

    def __repr__(self) -> str:
        return f"FlashMask(shape={list(self.shape)}, visible_pairs={self.visible_pairs})"


def from_runs(runs: Iterable[Run], num_queries: int, causal: bool) -> FlashMask:
    """Make a mask from the runs of rows that see each column, with no checks.

    Pickles of version 0.1.0 call this function, so its arguments must keep their order and meaning.

    Args:
        runs: A few ``(start, end)`` pairs that broadcast to ``[batch, heads, keys]``. In each column, those
            that aren't empty ascend, don't overlap, and lie within ``0..num_queries``.
        num_queries: The number of rows.
        causal: Only whether `FlashMask.startend_row_indices` should try the causal encodings first.
    """
    mask = FlashMask.__new__(FlashMask)
    mask._set_runs(runs, num_queries, causal)
    return mask


def from_column_runs(runs: ColumnRuns, shape: MaskShape, causal: bool) -> FlashMask:
    """Make a mask of shape ``(batch, heads, queries, keys)`` from any runs. ``causal`` is as in `from_runs`."""
    mask = FlashMask.__new__(FlashMask)
    mask._set_column_runs(runs, shape, causal)
    return mask


def column_runs(mask: FlashMask) -> ColumnRuns:
    """Return any mask's runs, end to end. A mask of many runs has them ready, and any other lists them afresh."""
    return mask._many_runs or ragged.list_runs(mask.starts, mask.ends)


def stored_bytes(mask: FlashMask) -> int:
    """Return the memory that a mask's runs take."""
    return sum(array.nbytes for array in mask._stored_arrays)


def hides_later_keys(mask: FlashMask) -> bool:
    """Say whether no row sees a key to the right of the bottom-right diagonal."""

    def find() -> bool:
        if mask._many_runs is None:
            return encoding.is_lower_triangular(mask.starts[:, :, 0], mask.ends[:, :, 0], mask.num_queries)
        starts, ends = np.reshape(mask._many_runs.first_and_last_rows(), (2, *mask.shape[:2], mask.num_keys))
        return encoding.is_lower_triangular(starts, ends, mask.num_queries)

    return mask.derived("hides later keys", find)


def _freeze(*arrays: Ints) -> None:
    for array in arrays:
        array.flags.writeable = False


def _check_operand(other: object) -> None:
    if not isinstance(other, FlashMask):
        raise TypeError(
            f"unsupported operand for & or |, which combine two FlashMasks: got {type(other).__name__}; "
            "make one with FlashMask.from_dense or FlashMask.from_function"
        )


def _checked_sides(num_queries: int, num_keys: int | None) -> tuple[int, int]:
    """Return ``(queries, keys)`` for a mask that is square by default."""
    queries = check_int("num_queries", num_queries, maximum=MAX_TOKENS)
    return queries, queries if num_keys is None else check_int("num_keys", num_keys, maximum=MAX_TOKENS)
