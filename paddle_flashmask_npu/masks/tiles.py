"""Which tiles of a mask hold anything visible, found without visiting the hidden ones."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._core.arrays import Ints, concat_ranges, sum_intervals
from .flashmask import FlashMask

BLOCK = 128
"""The side of a block in a block mask."""


class Tiles(NamedTuple):
    """Live tiles, ordered by batch row, head, column and row. Each field has one entry for each tile."""

    batch: Ints
    head: Ints
    row: Ints
    column: Ints
    whole: NDArray[np.bool_]
    """True where every pair in the tile is visible."""


class Stretches(NamedTuple):
    """Live tiles that lie one below another and are alike. Unlike the tiles, they are linear in the keys."""

    plane: Ints
    """The batch row times the mask's heads, plus the head."""
    column: Ints
    top: Ints
    bottom: Ints
    """One past the last row of tiles."""
    whole: NDArray[np.bool_]


def live_tiles(mask: FlashMask, height: int, width: int) -> Tiles:
    """The ``height`` by ``width`` tiles with at least one visible pair. Rows and columns are counted in tiles."""
    plane, column, top, bottom, whole = live_stretches(mask, height, width)
    counts = bottom - top
    batch, head = np.divmod(plane.repeat(counts), mask.shape[1])
    return Tiles(batch, head, concat_ranges(top, counts), column.repeat(counts), whole.repeat(counts))


def live_stretches(mask: FlashMask, height: int, width: int) -> Stretches:
    """The `live_tiles`, in the same order, without listing them."""
    batch, heads, queries, keys = mask.shape
    tile_rows, tile_columns = -(-queries // height), -(-keys // width)
    # Lay all columns of tiles end to end on one line, so that a run of rows is an interval on that line.
    strips = np.arange(batch * heads).reshape(batch, heads, 1, 1) * tile_columns + np.arange(keys) // width
    origins = strips * (tile_rows + 1)
    touched = origins + mask.starts // height, origins - (-mask.ends // height)
    first_covered = -(-mask.starts // height)
    last_covered = np.where(mask.ends == queries, tile_rows, mask.ends // height).clip(first_covered)
    covers = 4 * width  # More than the runs that can touch a tile, so that one sum holds both counts.
    starts, ends, levels = sum_intervals((*touched, 1), (origins + first_covered, origins + last_covered, covers))
    strip, top = np.divmod(starts, tile_rows + 1)
    plane, column = np.divmod(strip, max(tile_columns, 1))
    whole = levels // covers == np.minimum(width, keys - column * width)
    return Stretches(plane, column, top, top + ends - starts, whole)
