"""The table in which a mask and a block mask meet: each strip's live tiles, and the visible pairs of the partial ones.

A kernel that reads it needs to know neither runs nor blocks. A strip is a row of tiles, or for the keys' gradients a
column of tiles. A plane is one batch row and head of the two masks together.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._core.arrays import Ints, ceil_div
from .flashmask import FlashMask
from .positions import Positions, whole_positions
from .ragged import offsets_of
from .tile_bits import WHOLE_TILE, Bits, PatternStore, pack, patterned_stretches, whole_bits
from .tiles import BLOCK, PARTIAL, Tiles, as_stretches, block_mask_tiles, broadcast_planes, common_planes, tiles_of


class TileList(NamedTuple):
    """Live tiles, ordered by plane, strip and place in the strip.

    A causal mask of five tokens, in rows of 2 by 2 tiles, where the last row of tiles is one token high::

        first      0, 1, 3, 6
        tile       0,   0, 1,    0,  1,  2
        pattern    0,  -1, 0,   -1, -1, -1
        bits       [[[0b11], [0b10]]]
    """

    planes: tuple[int, int]
    """The batch rows and the heads that the two masks have between them."""
    first: Ints
    """int64 ``[planes * strips + 1]``. Strip ``s`` of plane ``p`` starts at entry ``first[p * strips + s]``."""
    tile: Ints
    """int32 ``[live tiles]``: the tile's place in its strip, which is its column of tiles if the strip is a row."""
    pattern: Ints
    """int32 ``[live tiles]``: an index into ``bits``, or `WHOLE_TILE` if every pair in the tile is visible."""
    bits: Bits
    """uint32 ``[patterns, block_n, words]``, as `tile_bits` describes them. No two are equal."""


def list_tiles(
    mask: FlashMask,
    block_m: int,
    block_n: int,
    block_mask: NDArray[np.bool_] | None = None,
    positions: Positions | None = None,
    *,
    by_keys: bool = False,
) -> TileList:
    """Return the tiles of ``block_m`` rows by ``block_n`` columns that hold a pair which both masks leave visible.

    Args:
        mask: Any mask.
        block_m, block_n: The rows and the columns in a tile.
        block_mask: ``[batch or 1, n, row blocks, column blocks]``, True where a block is kept.
        positions: Where the mask's rows and columns lie among the blocks. By default they count from 0.
        by_keys: Whether a strip is a column of tiles, and not a row.
    """
    stretches = patterned_stretches(mask, block_m, block_n)
    positions = positions or whole_positions(mask)
    kept = None
    if block_mask is not None:
        kept = block_mask_tiles(block_mask, positions.rows, positions.columns, block_m, block_n)
    batch, heads = common_planes(mask.shape, kept)
    tiles, stretch_of_tile = tiles_of(as_stretches(stretches), mask.shape, kept)
    pattern = stretches.pattern[stretch_of_tile]
    bits = stretches.bits

    if block_mask is not None and kept is not None and (kept == PARTIAL).any():
        is_cut = broadcast_planes(kept, batch, heads)[tiles.batch, tiles.head, tiles.row, tiles.column] == PARTIAL
        cutter = _BlockCutter(mask, broadcast_planes(block_mask, batch, heads), positions, bits, block_m)
        is_live = np.ones(len(pattern), np.bool_)
        pattern[is_cut], is_live[is_cut] = cutter.cut(tiles.take(is_cut), pattern[is_cut])
        bits = cutter.store.bits()
        tiles = tiles.take(is_live)
        pattern = pattern[is_live]

    strips = ceil_div(mask.num_keys, block_n) if by_keys else ceil_div(mask.num_queries, block_m)
    strip, tile = (tiles.column, tiles.row) if by_keys else (tiles.row, tiles.column)
    strip_on_line = (tiles.batch * heads + tiles.head) * strips + strip
    order = np.argsort(strip_on_line, kind="stable")
    return TileList(
        planes=(batch, heads),
        first=offsets_of(np.bincount(strip_on_line, minlength=batch * heads * strips)),
        tile=tile[order].astype(np.int32),
        pattern=pattern[order].astype(np.int32),
        bits=bits,
    )


class _BlockCutter:
    """Makes the patterns of tiles that hold both kept and dropped blocks. `store` starts with the mask's own."""

    def __init__(
        self, mask: FlashMask, block_mask: NDArray[np.bool_], positions: Positions, bits: Bits, block_m: int
    ) -> None:
        self._mask = mask
        self._block_mask = block_mask
        self._row_blocks = positions.rows // BLOCK
        self._column_blocks = positions.columns // BLOCK
        self._bits = bits
        self._block_m = block_m
        self._block_n = bits.shape[1]
        self.store = PatternStore(block_m, self._block_n)
        self.store.add(bits)

    def cut(self, tiles: Tiles, pattern: Ints) -> tuple[Ints, NDArray[np.bool_]]:
        """Return the patterns that these tiles have without the dropped blocks, and which tiles are still live."""
        cut_pattern = np.zeros_like(pattern)
        is_live = np.zeros(len(pattern), np.bool_)
        order = np.lexsort((tiles.row, tiles.head, tiles.batch))
        changes = np.diff([tiles.batch[order], tiles.head[order], tiles.row[order]], prepend=-1).any(axis=0)
        for same_rows in np.split(order, np.flatnonzero(changes))[1:]:
            bits = self._cut_row_of_tiles(tiles.take(same_rows), pattern[same_rows])
            is_live[same_rows] = bits.any(axis=(1, 2))
            cut_pattern[same_rows] = self.store.add(bits)
        return cut_pattern, is_live

    def _cut_row_of_tiles(self, tiles: Tiles, pattern: Ints) -> Bits:
        """Return the bits of tiles that share their batch row, head and row."""
        bits = whole_bits(self._mask, self._block_m, self._block_n, tiles.row, tiles.column)
        is_partial = pattern != WHOLE_TILE
        bits[is_partial] = self._bits[pattern[is_partial]]

        # Rows and columns past the mask's edges borrow the last one's block, and their bits are 0 already.
        rows = tiles.row[0] * self._block_m + np.arange(self._block_m)
        columns = tiles.column[:, None] * self._block_n + np.arange(self._block_n)
        blocks = self._block_mask[tiles.batch[0], tiles.head[0]]
        bits_of_column_block = pack(blocks[self._row_blocks.take(rows, mode="clip")])
        return bits & bits_of_column_block[self._column_blocks.take(columns, mode="clip")]
