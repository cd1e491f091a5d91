"""Which pairs of each tile are hidden, for a block mask and for a mask that has many runs in a column.

A *pattern* is one tile's pairs as bits. Reading one costs the same however many runs its columns have.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...._core.arrays import Ints, ceil_div
from ....masks.tile_bits import WHOLE_TILE, Bits, pack, unpack
from ....masks.tile_list import TileList
from ....masks.tiles import HIDDEN

ALL_HIDDEN = 0
ALL_VISIBLE = 1
_FIRST_PARTIAL = 2
"""These are numbers of patterns. Those of the tile list's own partial tiles follow the first two."""

MAX_KEPT_BYTES = 2**24
"""Patterns up to this size stay on the device. Beyond it, each launch uploads those of its own tiles."""
_PATTERNS_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class TilePatterns:
    """The pattern of every tile of a plan."""

    source: TileList | Ints
    """A list of tiles. A block mask that keeps or drops only whole tiles needs none, and is its own `TileTable`."""
    own_plane: Ints
    """``[planes]``: the source's plane that serves each plane of the plan."""
    tile: int

    def numbers(self, plane: Ints, row: Ints, column: Ints) -> Ints:
        """Return the numbers of some tiles' patterns. The arguments broadcast, and a column may lie past the keys."""
        plane = self.own_plane[plane]
        if not isinstance(self.source, TileList):
            table = self.source.reshape(-1, *self.source.shape[2:])
            is_kept = table[plane, row, column.clip(max=table.shape[2] - 1)] != HIDDEN
            return np.where(is_kept, ALL_VISIBLE, ALL_HIDDEN)

        tiles = self.source
        rows_in_plane = (len(tiles.first) - 1) // math.prod(tiles.planes)
        wanted = _sort_key(plane * rows_in_plane + row, column)
        entry = self._sort_keys.searchsorted(wanted).clip(max=len(tiles.tile) - 1)
        pattern = tiles.pattern[entry]
        number = np.where(pattern == WHOLE_TILE, ALL_VISIBLE, _FIRST_PARTIAL + pattern)
        return np.where(self._sort_keys[entry] == wanted, number, ALL_HIDDEN)

    @cached_property
    def _sort_keys(self) -> Ints:
        """One ascending number for each listed tile."""
        assert isinstance(self.source, TileList)
        counts = np.diff(self.source.first)
        return _sort_key(np.arange(len(counts)).repeat(counts), self.source.tile)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of `hidden_bits`: ``[patterns, rows of a tile, words]``."""
        partial_patterns = len(self.source.bits) if isinstance(self.source, TileList) else 0
        return _FIRST_PARTIAL + partial_patterns, self.tile, ceil_div(self.tile, 32)

    @property
    def kept_bytes(self) -> int:
        """The memory in which the device keeps the patterns, or 0 if they are too many to keep."""
        size = 4 * math.prod(self.shape)
        return size if size <= MAX_KEPT_BYTES else 0

    @cached_property
    def hidden_bits(self) -> Bits:
        """Bit ``j % 32`` of word ``j // 32`` is set where a row of the tile can't see its column ``j``.

        A tile list has a column's rows in one word, and the operator's mask has a row's columns side by side.
        """
        hidden = np.zeros(self.shape, np.uint32)
        hidden[ALL_HIDDEN] = np.iinfo(np.uint32).max
        if isinstance(self.source, TileList):
            for first in range(0, len(self.source.bits), _PATTERNS_AT_ONCE):
                chosen = slice(first, first + _PATTERNS_AT_ONCE)
                visible = unpack(self.source.bits[chosen], self.tile)
                hidden[_FIRST_PARTIAL:][chosen] = ~pack(visible.swapaxes(1, 2))
        return hidden


def _sort_key(row_of_tiles: Ints, column: Ints) -> Ints:
    return (row_of_tiles.astype(np.int64) << 32) + column
