"""Where a call's rows and columns lie in the whole sequence."""

import numpy as np
from numpy.typing import ArrayLike

from .._core.arrays import Ints
from .flashmask import FlashMask
from .immutable import Immutable


class Positions(Immutable):
    """Global positions, so that ALiBi, dropout and block masks don't depend on how the work was cut up.

    Plans that version 0.1.0 pickled name this class and its attributes. See `_core.old_pickles` before moving it.

    Attributes:
        rows: int32 ``[queries]``, ascending. Dropout and block masks use these.
        columns: int32 ``[keys]``, in any order.
        diagonal: int32 ``[queries]``, the global column on each row's diagonal, which may lie outside the keys.
            ALiBi's distance is ``abs(diagonal[i] - columns[j])``.
    """

    rows: Ints
    columns: Ints
    diagonal: Ints

    def __init__(self, rows: ArrayLike, columns: ArrayLike, diagonal: ArrayLike) -> None:
        self.__dict__.update(rows=_frozen(rows), columns=_frozen(columns), diagonal=_frozen(diagonal))

    def take(self, rows: Ints | slice, columns: Ints | slice) -> "Positions":
        """Return the positions that go with ``mask.slice(rows, columns)``."""
        return Positions(rows=self.rows[rows], columns=self.columns[columns], diagonal=self.diagonal[rows])


def whole_positions(mask: FlashMask) -> Positions:
    """Return the positions of a mask that is not a part of a larger one: rows and columns that count from 0."""

    def build() -> Positions:
        rows = np.arange(mask.num_queries, dtype=np.int32)
        columns = np.arange(mask.num_keys, dtype=np.int32)
        return Positions(rows=rows, columns=columns, diagonal=rows + (mask.num_keys - mask.num_queries))

    return mask.derived("positions", build)


def _frozen(values: ArrayLike) -> Ints:
    """Return a read-only int32 copy."""
    array = np.array(values, np.int32)
    array.flags.writeable = False
    return array
