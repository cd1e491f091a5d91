"""Each strip's live tiles, as spans of consecutive ones. NumPy only.

A strip has two lists of spans: whole tiles, and masked ones. Only masked tiles are read with a bounds check, so a
strip's ragged last tile is one. All lists lie end to end on one line, and a span is a half-open interval on it.
"""

from typing import NamedTuple

import numpy as np

from ..._core.arrays import Ints, concat_ranges, sum_intervals
from ...masks import FlashMask
from ...masks.tiles import live_stretches


class Grid(NamedTuple):
    planes: int
    queries: int
    keys: int
    height: int
    width: int
    by_keys: bool
    """Whether a strip is a column of tiles, and not a row."""

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The line as ``[plane, strip, masked, tile]``. A spare strip and a spare tile keep neighbours apart."""
        rows, columns = -(-self.queries // self.height) + 1, -(-self.keys // self.width) + 1
        return (self.planes, columns, 2, rows) if self.by_keys else (self.planes, rows, 2, columns)


def spans_of_tiles(grid: Grid, plane: Ints, row: Ints, column: Ints, whole: Ints) -> tuple[Ints, Ints]:
    """The sorted starts and ends of the spans that these tiles make."""
    strip, tile = (column, row) if grid.by_keys else (row, column)
    ragged = grid.queries // grid.height if grid.by_keys else grid.keys // grid.width
    line = np.sort(np.ravel_multi_index((plane, strip, ~whole | (tile == ragged), tile), grid.shape))
    return line[np.diff(line, prepend=-2) != 1], line[np.diff(line, append=-2) != 1] + 1


def spans_of_mask(grid: Grid, mask: FlashMask) -> tuple[Ints, Ints]:
    """The same for a mask's live tiles, without listing them: one long document has millions."""
    _, queries, keys, height, width, by_keys = grid
    _, columns, _, rows = by_columns = grid._replace(by_keys=True).shape
    plane, column, top, bottom, whole = live_stretches(mask, height, width)
    first_ragged = queries // height if by_keys else np.where(column < keys // width, rows, 0)
    first_masked = np.where(whole, np.clip(first_ragged, top, bottom), top)
    origins = 2 * rows * (plane * columns + column)
    starts = np.concatenate([origins + top, origins + rows + first_masked])
    ends = np.concatenate([origins + first_masked, origins + rows + bottom])
    if by_keys:
        return sum_intervals((starts, ends, 1))[:2]

    # A row's span starts or ends wherever a column differs from the one before.
    starts, ends, changes = sum_intervals((starts, ends, 1), (starts + 2 * rows, ends + 2 * rows, -1))
    plane, column, masked, row = np.unravel_index(concat_ranges(starts, ends - starts), by_columns)
    line, starting = np.ravel_multi_index((plane, row, masked, column), grid.shape), changes.repeat(ends - starts) > 0
    return np.sort(line[starting]), np.sort(line[~starting])
