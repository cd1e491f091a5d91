"""A plan, and the two kinds of call in it. No call holds a query row twice, but its sequences may share keys."""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from ...._core.arrays import Ints
from ....masks.immutable import Immutable
from .pieces import Pieces

TRIANGLE_SHAPE = (2048, 2048)
"""The shape of the compressed mask that every causal or band call takes, whatever its length."""
PREFIX_SHAPE = (3072, 2048)
"""The shape of the compressed mask that every prefix call takes."""

_BYTES_TO_BUILD_A_MASK_PAIR = 4


class SparseMode(IntEnum):
    """The operator's ``sparseMode``, which says what row ``i`` of a sequence sees."""

    FULL = 0
    """Every key."""
    DENSE = 1
    """What a dense mask says."""
    TOP_LEFT_CAUSAL = 2
    """The keys ``j <= i``."""
    CAUSAL = 3
    """The keys up to the diagonal that ends in the bottom right corner."""
    BAND = 4
    """A window of keys around that diagonal."""
    PREFIX = 6
    """As `CAUSAL`, and also the sequence's first keys."""

    @property
    def label(self) -> str:
        """The mode's name in a message, such as "top-left causal"."""
        return self.name.lower().replace("top_left_", "top-left ")


@dataclass(frozen=True, eq=False)
class PackedCall(Immutable):
    """A variable-length call. Each piece is one of its sequences, and it takes a compressed mask or none."""

    pieces: Pieces
    mode: SparseMode
    window: tuple[int, int]
    """For `SparseMode.BAND`: how many keys a row sees before and after its sequence's bottom-right diagonal."""
    alibi_offset: int
    """ALiBi's distance between row ``i`` and column ``j`` of any sequence is ``abs(i + alibi_offset - j)``."""

    @property
    def sequences(self) -> int:
        return len(self.pieces)

    @property
    def area(self) -> int:
        """Rows times columns, summed over the sequences."""
        return int(self.pieces.height @ self.pieces.width)

    @property
    def computed_pairs(self) -> int:
        """The (row, column) pairs that the operator is asked for, which are the visible ones."""
        return int(self.pieces.pairs.sum())

    @property
    def prefixes(self) -> list[int]:
        """For `SparseMode.PREFIX`: the number of leading keys that every row of each sequence sees.

        A piece with no prefix gets the keys that its first row sees anyway, which changes nothing.
        """
        pieces = self.pieces
        first_row_end = pieces.top + pieces.max_offset + 1
        return (np.maximum(pieces.prefix_end, first_row_end) - pieces.left).tolist()

    @property
    def rows_are_consecutive(self) -> bool:
        """Whether the sequences' rows are one unbroken slice of the query."""
        pieces = self.pieces
        return not pieces.padding_rows.any() and bool((pieces.top[1:] == pieces.bottom[:-1]).all())


@dataclass(frozen=True, eq=False)
class DenseCall(Immutable):
    """A batched call with a dense mask.

    Each sequence is a *strip*: ``height`` consecutive rows of one plane, against the columns of its live tiles.
    """

    plane: Ints
    """``[strips]``: the plane that each strip lies in."""
    top: Ints
    """``[strips]``: each strip's first row, counted within its plane."""
    height: int
    tiles: Ints
    """``[strips, tiles]``: column tiles, ascending. Short lists are filled up with a tile past the last key."""
    tile: int
    """The number of columns in a tile."""
    width: int
    """The call takes only the first ``width`` of the tiles' columns."""

    mode = SparseMode.DENSE

    @property
    def sequences(self) -> int:
        return len(self.top)

    @property
    def area(self) -> int:
        """Rows times columns, summed over the strips."""
        return self.sequences * self.height * self.width

    @property
    def computed_pairs(self) -> int:
        """The (row, column) pairs that the operator is asked for, which include the hidden ones."""
        return self.area


OperatorCall = PackedCall | DenseCall


@dataclass(frozen=True, eq=False)
class CallPlan(Immutable):
    """Calls that together compute each visible pair once, and the tables from which dense calls build their masks."""

    calls: tuple[OperatorCall, ...]
    head_groups: int
    """The number of planes in each batch row. Each has its own mask, and an equal share of the heads."""
    column_order: Ints | None
    """``[keys]``: the caller's number for each of the plan's columns, or None if they are the same."""
    diagonal: Ints
    """``[queries]``: the global position of the key on each row's diagonal, from which ALiBi measures."""
    columns: Ints
    """``[keys]``: each column's global position."""
    starts: Ints
    ends: Ints
    """``[runs, planes, keys]``, like ``starts``: the runs of visible rows that are left to the dense calls."""
    blocks: NDArray[np.bool_] | None
    """``[planes, row blocks, column blocks]``: the block mask, where True keeps a block."""
    row_blocks: Ints
    """``[queries]``: the block that each row lies in."""
    column_blocks: Ints
    """``[keys]``: the block that each column lies in."""

    @property
    def computed_pairs(self) -> int:
        return sum(call.computed_pairs for call in self.calls)

    @property
    def mask_bytes(self) -> int:
        """The most memory that masks take at once, counting the scratch in which a dense one is built."""
        largest_dense_area = max((call.area for call in self.calls if isinstance(call, DenseCall)), default=0)
        total = _BYTES_TO_BUILD_A_MASK_PAIR * largest_dense_area
        modes = {call.mode for call in self.calls}
        if modes & {SparseMode.CAUSAL, SparseMode.TOP_LEFT_CAUSAL, SparseMode.BAND}:
            total += math.prod(TRIANGLE_SHAPE)
        if SparseMode.PREFIX in modes:
            total += math.prod(PREFIX_SHAPE)
        return total
