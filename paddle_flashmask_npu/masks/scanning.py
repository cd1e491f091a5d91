"""Finding the runs of a mask that is given pair by pair, as a dense array or a function, in bounded memory."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.arrays import Ints, ceil_div
from . import ragged
from .ragged import ColumnRuns, MaskShape, RunList

VisibleFunction = Callable[[Ints, Ints, Ints, Ints], ArrayLike]
"""``visible(b, h, i, j)``, as `FlashMask.from_function` takes it."""

PairReader = Callable[[int, int, slice, slice], NDArray[np.bool_]]
"""Given a batch row, a head, some rows and some columns, it returns booleans that broadcast to ``[columns, rows]``."""

_PAIRS_AT_ONCE = 2**16
"""A reader is asked for this many pairs, so that a function's int64 temporaries stay in the processor's cache."""

_COLUMNS_AT_ONCE = 32
"""What a function works out for each row serves this many columns, or more if the mask has few rows."""

_STRIP_PAIRS = 2**24
"""The most pairs that are held at once. One column never has more."""


def scan(read: PairReader, shape: MaskShape) -> ColumnRuns:
    """Return the runs of a mask of shape ``[batch, heads, queries, keys]``, whose pairs ``read`` gives."""
    batch, heads, queries, keys = shape
    num_columns = batch * heads * keys
    width = max(_COLUMNS_AT_ONCE, _PAIRS_AT_ONCE // max(queries, 1))
    width = min(width, _STRIP_PAIRS // max(queries, 1))

    def runs_in_column(column: int) -> int:
        plane, key = divmod(column, keys)
        return len(_strip_runs(read, shape, plane, slice(key, key + 1)).column)

    def strips() -> Iterator[RunList]:
        for plane in range(batch * heads):
            for first in range(0, keys, width):
                yield _strip_runs(read, shape, plane, slice(first, min(first + width, keys)))

    if num_columns * ceil_div(queries, 2) > ragged.MAX_TOTAL_RUNS:
        ragged.check_sampled_run_count(runs_in_column, num_columns)
    return ragged.collect(strips(), num_columns)


def _strip_runs(read: PairReader, shape: MaskShape, plane: int, columns: slice) -> RunList:
    """Return the runs in some columns of one plane, which is a batch row times the heads, plus a head.

    An edge is a row that differs from the one above it. With a hidden row added at each end, the column ``1 0 0 1 1``
    has the edges 0, 1, 3 and 5, which pair up as the runs [0, 1) and [3, 5).
    """
    _, heads, queries, keys = shape
    batch_row, head = divmod(plane, heads)
    width = columns.stop - columns.start
    framed = np.zeros((width, queries + 2), np.bool_)
    height = _PAIRS_AT_ONCE // width
    for first in range(0, queries, height):
        rows = slice(first, min(first + height, queries))
        framed[:, rows.start + 1 : rows.stop + 1] = read(batch_row, head, rows, columns)

    line = framed.ravel()
    edges = np.flatnonzero(line[1:] != line[:-1])
    column = edges[0::2] // (queries + 2)
    origin = column * (queries + 2)
    return RunList(column=column + plane * keys + columns.start, start=edges[0::2] - origin, end=edges[1::2] - origin)


def dense_reader(visible: NDArray[np.bool_]) -> PairReader:
    """Return the reader of a ``[batch, heads, queries, keys]`` array."""
    # A compact copy is several times faster to transpose than rows that lie far apart.
    return lambda batch_row, head, rows, columns: visible[batch_row, head, rows, columns].copy().T


def function_reader(visible: VisibleFunction) -> PairReader:
    """Return the reader that calls a user's ``visible(b, h, i, j)`` and checks what it returns."""
    if not callable(visible):
        raise TypeError(
            f"visible must be a function of (b, h, i, j), got {type(visible).__name__}; from_dense takes an array"
        )

    def read(batch_row: int, head: int, rows: slice, columns: slice) -> NDArray[np.bool_]:
        i = np.arange(rows.start, rows.stop, dtype=np.int64)[None, :]
        j = np.arange(columns.start, columns.stop, dtype=np.int64)[:, None]
        b = np.array([[batch_row]], np.int64)
        h = np.array([[head]], np.int64)
        try:
            result = np.asarray(visible(b, h, i, j))
        except ValueError as error:
            if "truth value of an array" not in str(error):
                raise
            raise ValueError(
                "visible(b, h, i, j) gets arrays, which `and`, `or`, `not`, `if`, `min`, `max` and `a <= i < b` can't "
                "take; use &, |, ~, np.where, np.minimum and np.maximum, as in `(a <= i) & (i < b)`"
            ) from error
        if result.dtype != np.bool_:
            raise TypeError(f"visible(b, h, i, j) must return booleans, as `j <= i` does, got {result.dtype}")
        if result.shape not in ((), (1, 1), i.shape, j.shape, (j.size, i.size)):
            raise ValueError(
                f"visible(b, h, i, j) must work entry by entry, so that i of shape {list(i.shape)} and j of shape "
                f"{list(j.shape)} give a result of shape {[j.size, i.size]}, got {list(result.shape)}"
            )
        return result

    return read
