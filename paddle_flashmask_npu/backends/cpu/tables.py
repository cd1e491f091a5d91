"""The table of live tiles, through which a block mask and a mask of many runs reach the kernel.

The kernel shows a pair if a few runs in its column and the table both do. ``native/tile_table.h`` is the reader.
"""

import numpy as np
from numpy.typing import NDArray

from ...masks import FlashMask
from ...masks.intervals import FEW_RUNS
from ...masks.positions import whole_positions
from ...masks.tile_bits import WORD_BITS
from ...masks.tile_list import TileList, list_tiles
from ...masks.tiles import BLOCK, PARTIAL, block_mask_tiles
from ..contract import AttentionParams

_ALL_WHOLE = np.zeros(0, np.int32)
"""The kernel takes an empty list of patterns to mean that every live tile is whole."""
_NO_PATTERNS = np.zeros((0, BLOCK, BLOCK // WORD_BITS), np.uint32)


def table_of(params: AttentionParams, by_keys: bool) -> TileList | None:
    """Return a call's table, or None if the mask's own few runs say everything.

    Its strips are rows of tiles, for the forward pass, or with ``by_keys`` columns of tiles, for the backward pass.
    """
    mask = params.mask
    block_mask = params.block_mask
    positions = params.positions
    if block_mask is None or block_mask.all():
        return None if mask.max_runs <= FEW_RUNS else _table_of_mask(mask, by_keys)

    # The kernel tests a few runs by itself. If each tile is then kept or dropped as a whole, none needs a pattern.
    if mask.max_runs <= FEW_RUNS:
        if positions is whole_positions(mask):
            return _list_kept_tiles(block_mask, by_keys)
        kept = block_mask_tiles(block_mask, positions.rows, positions.columns, BLOCK, BLOCK)
        if not (kept == PARTIAL).any():
            return _list_kept_tiles(kept.astype(np.bool_), by_keys)
    return list_tiles(mask, BLOCK, BLOCK, block_mask, positions, by_keys=by_keys)


def _table_of_mask(mask: FlashMask, by_keys: bool) -> TileList:
    """Return the table of a mask alone, which the mask keeps for later calls."""
    return mask.derived(("cpu table", by_keys), lambda: list_tiles(mask, BLOCK, BLOCK, by_keys=by_keys))


def _list_kept_tiles(kept: NDArray[np.bool_], by_keys: bool) -> TileList:
    """Return the table whose live tiles are ``[batch, heads, rows of tiles, columns of tiles]``, and are all whole."""
    strips = kept.swapaxes(2, 3) if by_keys else kept
    batch, heads, _, tiles_in_strip = strips.shape
    kept_on_line = strips.ravel().nonzero()[0]  # All strips lie end to end.
    return TileList(
        planes=(batch, heads),
        first=kept_on_line.searchsorted(np.arange(0, strips.size + 1, tiles_in_strip)),
        tile=(kept_on_line % tiles_in_strip).astype(np.int32),
        pattern=_ALL_WHOLE,
        bits=_NO_PATTERNS,
    )
