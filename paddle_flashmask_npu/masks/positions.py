"""Where a call's rows and columns lie in the whole sequence."""

from typing import Any

import numpy as np

from .._core.arrays import Ints
from .flashmask import FlashMask
from .immutable import Immutable


class Positions(Immutable):
    """Global positions, so that ALiBi, dropout and block masks don't depend on how the work was cut up.

    Attributes:
        rows: int32 ``[queries]``, ascending. Dropout and block masks use these.
        columns: int32 ``[keys]``, in any order.
        diagonal: int32 ``[queries]``, the global column on each row's diagonal, which may lie outside the keys.
            ALiBi's distance is ``abs(diagonal[i] - columns[j])``.
    """

    rows: Ints
    columns: Ints
    diagonal: Ints

    def __init__(self, rows: Any, columns: Any, diagonal: Any) -> None:
        for name, given in (("rows", rows), ("columns", columns), ("diagonal", diagonal)):
            self.__dict__[name] = np.array(given, np.int32)
            self.__dict__[name].flags.writeable = False

    def take(self, rows: Any, columns: Any) -> "Positions":
        """The positions that go with ``mask.slice(rows, columns)``."""
        return Positions(self.rows[rows], self.columns[columns], self.diagonal[rows])


def whole_positions(mask: FlashMask) -> Positions:
    """The positions of a mask that is the whole attention."""

    def build() -> Positions:
        rows = np.arange(mask.num_queries, dtype=np.int32)
        return Positions(rows, np.arange(mask.num_keys, dtype=np.int32), rows + (mask.num_keys - mask.num_queries))

    return mask.derived("positions", build)
