"""The two kinds of call in a plan. No call holds a row twice, but its sequences may share keys."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from ...._core.arrays import Ints
from ....masks.immutable import Immutable
from .pieces import Pieces

TRIANGLE_SHAPE = (2048, 2048)
PREFIX_SHAPE = (3072, 2048)
"""The compressed masks, which all calls share."""


class Mode(IntEnum):
    """The operator's ``sparseMode``."""

    FULL = 0
    DENSE = 1
    TOP_LEFT_CAUSAL = 2
    CAUSAL = 3
    BAND = 4
    PREFIX = 6

    @property
    def label(self) -> str:
        return self.name.lower().replace("top_left_", "top-left ")


@dataclass(frozen=True, eq=False)
class PackedCall(Immutable):
    """A variable-length call, with one sequence for each piece and a compressed mask or none."""

    pieces: Pieces
    mode: Mode
    window: tuple[int, int]
    """For `Mode.BAND`: how many keys a row sees before and after its sequence's bottom-right diagonal."""
    alibi_offset: int
    """ALiBi's distance between row ``i`` and column ``j`` of any sequence is ``abs(i + alibi_offset - j)``."""

    @property
    def sequences(self) -> int:
        return len(self.pieces)

    @property
    def cells(self) -> int:
        return int(self.pieces.height @ self.pieces.width)

    @property
    def computed_pairs(self) -> int:
        return int(self.pieces.pairs.sum())

    @property
    def prefixes(self) -> list[int]:
        """For `Mode.PREFIX`. A piece with none gets the one that changes nothing: all that its first row sees."""
        pieces = self.pieces
        return (np.maximum(pieces.prefix_end, pieces.top + pieces.high + 1) - pieces.left).tolist()

    @property
    def rows_are_consecutive(self) -> bool:
        return not self.pieces.padding.any() and bool((self.pieces.top[1:] == self.pieces.bottom[:-1]).all())


@dataclass(frozen=True, eq=False)
class DenseCall(Immutable):
    """A batched call with a dense mask. Each sequence is a strip of rows, against the columns of its live tiles."""

    plane: Ints
    top: Ints
    """``[strips]``, like ``plane``: the first row, counted within the plane."""
    height: int
    tiles: Ints
    """``[strips, tiles]``, ascending. Short lists are filled up with a tile that lies past the last key."""
    tile: int
    width: int
    """The call takes only the first ``width`` of the tiles' columns."""

    mode = Mode.DENSE

    @property
    def sequences(self) -> int:
        return len(self.top)

    @property
    def cells(self) -> int:
        return self.sequences * self.height * self.width

    @property
    def computed_pairs(self) -> int:
        return self.cells


Call = PackedCall | DenseCall
