"""Which tiles of a mask hold anything visible, found without visiting the hidden ones."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .runs import Ints, ranges
from .value import FlashMask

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


def live_tiles(mask: FlashMask, height: int, width: int) -> Tiles:
    """The ``height`` by ``width`` tiles with at least one visible pair. Rows and columns are counted in tiles."""
    batch, heads, queries, keys = mask.shape
    tile_rows, tile_columns = -(-queries // height), -(-keys // width)
    # Lay all columns of tiles end to end on one line, so that a run of rows is an interval on that line.
    strips = np.arange(batch * heads).reshape(batch, heads, 1, 1) * tile_columns + np.arange(keys) // width
    origins = strips * (tile_rows + 1)
    touched = _points(origins, mask.starts // height, -(-mask.ends // height))
    last_covered = np.where(mask.ends == queries, tile_rows, mask.ends // height)
    covered = _points(origins, -(-mask.starts // height), last_covered)

    cuts = np.unique(np.concatenate([*touched, *covered]))
    live = _depth(touched, cuts[:-1]) > 0
    first, counts = cuts[:-1][live], np.diff(cuts)[live]
    strip, row = np.divmod(first, tile_rows + 1)
    plane, column = np.divmod(strip, max(tile_columns, 1))
    whole = _depth(covered, first) == np.minimum(width, keys - column * width)

    plane = plane.repeat(counts)
    return Tiles(plane // heads, plane % heads, ranges(row, counts), column.repeat(counts), whole.repeat(counts))


def _points(origins: Ints, first: Ints, last: Ints) -> tuple[Ints, Ints]:
    present = first < last
    return np.sort((origins + first)[present]), np.sort((origins + last)[present])


def _depth(intervals: tuple[Ints, Ints], points: Ints) -> Ints:
    """How many of the intervals hold each point."""
    return intervals[0].searchsorted(points, side="right") - intervals[1].searchsorted(points, side="right")
