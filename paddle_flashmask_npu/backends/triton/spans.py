"""Each strip's live tiles, as spans of consecutive ones. NumPy only.

A strip is a row or a column of tiles. It has two lists of spans: whole tiles, and masked ones. Only masked tiles are
read with a bounds check, so a strip's ragged last tile, which the end of the sequence cuts short, is one of those.
All lists lie end to end on one line, and a span is a half-open interval on it.
"""

from typing import NamedTuple

import numpy as np

from ..._core.arrays import Ints, ceil_div, concat_ranges, sum_intervals
from ...masks import FlashMask
from ...masks.tiles import live_stretches


class TileGrid(NamedTuple):
    """How a call's pairs are cut into tiles and strips."""

    planes: int
    queries: int
    keys: int
    block_m: int
    block_n: int
    by_keys: bool
    """Whether a strip is a column of tiles, and not a row."""

    @property
    def line_shape(self) -> tuple[int, int, int, int]:
        """The line as ``[plane, strip, masked, tile]``. A spare strip and a spare tile keep neighbours apart."""
        rows = ceil_div(self.queries, self.block_m) + 1
        columns = ceil_div(self.keys, self.block_n) + 1
        return (self.planes, columns, 2, rows) if self.by_keys else (self.planes, rows, 2, columns)


def points_of_tiles(grid: TileGrid, plane: Ints, strip: Ints, tile: Ints, whole: Ints) -> Ints:
    """Return where live tiles lie on the grid's line. ``tile`` is each one's place in its strip."""
    ragged_tile = grid.queries // grid.block_m if grid.by_keys else grid.keys // grid.block_n
    masked = ~whole | (tile == ragged_tile)
    return np.asarray(np.ravel_multi_index((plane, strip, masked, tile), grid.line_shape))


def spans_of_points(points: Ints) -> tuple[Ints, Ints]:
    """Return the starts and the ends of the spans that ascending points on the line make."""
    starts_span = np.diff(points, prepend=-2) != 1
    ends_span = np.diff(points, append=-2) != 1
    return points[starts_span], points[ends_span] + 1


def spans_of_mask(grid: TileGrid, mask: FlashMask) -> tuple[Ints, Ints]:
    """Return the sorted starts and ends, on the grid's line, of the spans of a mask's live tiles.

    The tiles are never listed, because one long document has millions. The mask gives them as stretches down each
    column, which already are the spans of strips of keys. For strips of queries, we compare each column with the one
    before it: a row's span starts where the row gains a tile, and ends where it loses one.

    A causal mask of six tokens in 2 by 2 tiles, with W for whole and M for masked::

        column   0 1 2     rows with W    gained   lost
        row 0    M . .     column 0: 1 2  1 2
        row 1    W M .     column 1: 2             1
        row 2    W W M     column 2:               2

    So the whole tiles of row 1 are the span [0, 1), and those of row 2 are [0, 2). Masked tiles go the same way.
    """
    line_by_keys = grid._replace(by_keys=True).line_shape
    _, columns, _, list_length = line_by_keys
    column_length = 2 * list_length
    plane, column, top, bottom, whole = live_stretches(mask, grid.block_m, grid.block_n)

    # Each stretch is cut in two: whole tiles from its top, and masked tiles from first_masked to its bottom.
    if grid.by_keys:
        first_ragged = np.full_like(top, grid.queries // grid.block_m)
    else:
        in_ragged_column = column == grid.keys // grid.block_n
        first_ragged = np.where(in_ragged_column, top, bottom)
    first_masked = np.where(whole, np.clip(first_ragged, top, bottom), top)
    whole_list = (plane * columns + column) * column_length
    masked_list = whole_list + list_length
    starts = np.concatenate([whole_list + top, masked_list + first_masked])
    ends = np.concatenate([whole_list + first_masked, masked_list + bottom])
    if grid.by_keys:
        merged_starts, merged_ends, _ = sum_intervals((starts, ends, 1))
        return merged_starts, merged_ends

    # Each column less the one before it is 1 where a tile is gained, and -1 where one is lost.
    change_starts, change_ends, changes = sum_intervals(
        (starts, ends, 1), (starts + column_length, ends + column_length, -1)
    )
    change_lengths = change_ends - change_starts
    gained = changes.repeat(change_lengths) > 0
    plane, column, masked, row = np.unravel_index(concat_ranges(change_starts, change_lengths), line_by_keys)
    points = np.ravel_multi_index((plane, row, masked, column), grid.line_shape)
    return np.sort(points[gained]), np.sort(points[~gained])
