"""Which tiles of a mask hold anything visible, found without visiting the hidden ones.

A tile is ``block_m`` rows by ``block_n`` columns, or less at the mask's edges. It is live if it holds a visible pair,
and whole if all its pairs are visible. A block is a 128 by 128 square of a block mask, in global positions.

`live_stretches` finds the live tiles. `live_tiles` lists them one by one, and `tile_table` lays them out as a table.
Those two also take a block mask, in the form that `block_mask_tiles` gives. `tile_list` adds which pairs are visible.
"""

from math import lcm
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.arrays import Ints, ceil_div, concat_ranges, sum_intervals
from .._core.checks import host_array
from .flashmask import FlashMask
from .intervals import FEW_RUNS
from .tile_bits import WHOLE_TILE, PatternedStretches, patterned_stretches

BLOCK = 128
"""The side of a block in a block mask."""

HIDDEN = 0
PARTIAL = 1
WHOLE = 2
TileTable = NDArray[np.int8]
"""`HIDDEN`, `PARTIAL` or `WHOLE` for each tile: ``[batch, heads, rows of tiles, columns of tiles]``."""


class Tiles(NamedTuple):
    """Live tiles, ordered by batch row, head, column and row. Each field has one entry for each tile."""

    batch: Ints
    head: Ints
    row: Ints
    column: Ints
    whole: NDArray[np.bool_]
    """True where every pair in the tile is visible."""

    def take(self, choice: Ints) -> "Tiles":
        """Return the tiles that a boolean array or an array of indices chooses."""
        return Tiles._make(field[choice] for field in self)


class Stretches(NamedTuple):
    """A stretch is live tiles that lie one below another and are alike. Each field has one entry for each stretch.

    The number of stretches is linear in the runs, while that of tiles may be quadratic.
    """

    plane: Ints
    """The batch row times the mask's heads, plus the head."""
    column: Ints
    top: Ints
    bottom: Ints
    """One past the last row of tiles."""
    whole: NDArray[np.bool_]


def live_stretches(mask: FlashMask, block_m: int, block_n: int) -> Stretches:
    """Return a mask's live tiles as stretches, ordered by plane, column and row, which are counted in tiles."""
    if mask.max_runs > FEW_RUNS:
        return as_stretches(patterned_stretches(mask, block_m, block_n))
    return _stretches_of_runs(mask.starts, mask.ends, mask.num_queries, block_m, block_n)


def as_stretches(patterned: PatternedStretches) -> Stretches:
    """Return stretches without their patterns."""
    plane, column, top, bottom, pattern, _ = patterned
    return Stretches(plane=plane, column=column, top=top, bottom=bottom, whole=pattern == WHOLE_TILE)


def live_tiles(mask: FlashMask, block_m: int, block_n: int, kept: TileTable | None = None) -> Tiles:
    """List a mask's live tiles. Rows and columns are counted in tiles.

    ``kept`` is a block mask from `block_mask_tiles`. With it, a tile must be live in both masks to be listed, and whole
    in both to be whole. The batch rows and heads are then those of `common_planes`.
    """
    tiles, _ = tiles_of(live_stretches(mask, block_m, block_n), mask.shape, kept)
    return tiles


def tiles_of(stretches: Stretches, mask_shape: tuple[int, ...], kept: TileTable | None) -> tuple[Tiles, Ints]:
    """Return the tiles of a mask's stretches that ``kept`` leaves live, and the number of each tile's stretch."""
    batch, heads = common_planes(mask_shape, kept)
    chosen, plane = _stretches_of_planes(stretches, mask_shape[:2], (batch, heads))
    batch_row, head = np.divmod(plane, heads)
    column = stretches.column[chosen]
    top = stretches.top[chosen]
    bottom = stretches.bottom[chosen]

    # Whichever of the two masks has fewer live tiles is listed, so a sparse one never pays for a dense one.
    if kept is not None and np.count_nonzero(kept) < (bottom - top).sum():
        kept_batch, kept_heads, tile_rows, tile_columns = kept.shape
        kept_on_line = np.flatnonzero(kept.swapaxes(2, 3) != HIDDEN)
        kept_plane = batch_row % kept_batch * kept_heads + head // (heads // kept_heads)
        origin = (kept_plane * tile_columns + column) * tile_rows
        first = kept_on_line.searchsorted(origin + top)
        heights = kept_on_line.searchsorted(origin + bottom) - first
        row = kept_on_line[concat_ranges(first, heights)] - origin.repeat(heights)
    else:
        heights = bottom - top
        row = concat_ranges(top, heights)

    stretch_of_tile = chosen.repeat(heights)
    tiles = Tiles(
        batch=batch_row.repeat(heights),
        head=head.repeat(heights),
        row=row,
        column=column.repeat(heights),
        whole=stretches.whole[stretch_of_tile],
    )
    if kept is None:
        return tiles, stretch_of_tile
    states = broadcast_planes(kept, batch, heads)[tiles.batch, tiles.head, tiles.row, tiles.column]
    tiles = tiles._replace(whole=tiles.whole & (states == WHOLE))
    live = np.flatnonzero(states != HIDDEN)
    return tiles.take(live), stretch_of_tile[live]


def tile_table(
    starts: Ints, ends: Ints, num_queries: int, block_m: int, block_n: int, kept: TileTable | None = None
) -> TileTable:
    """Return the state of every tile, for a caller that bounds their number. ``kept`` is as in `live_tiles`.

    ``starts`` and ``ends`` are ``[batch, heads, runs, keys]``: a mask's runs, or any others that don't overlap. Those
    with ``start >= end`` are ignored.
    """
    batch, heads, _, keys = starts.shape
    used = starts < ends
    stretches = _stretches_of_runs(starts * used, ends * used, num_queries, block_m, block_n)
    states = np.where(stretches.whole, WHOLE, PARTIAL)

    # Going down a column of tiles, the state steps up at a stretch's top and down at its bottom.
    tile_rows = ceil_div(num_queries, block_m)
    tile_columns = ceil_div(keys, block_n)
    steps = np.zeros((batch * heads, tile_rows + 1, tile_columns), np.int8)
    steps[stretches.plane, stretches.top, stretches.column] += states
    steps[stretches.plane, stretches.bottom, stretches.column] -= states
    table = steps[:, :-1].cumsum(axis=1, dtype=np.int8).reshape(batch, heads, tile_rows, tile_columns)
    if kept is None:
        return table
    planes = common_planes(starts.shape, kept)
    return np.minimum(broadcast_planes(table, *planes), broadcast_planes(kept, *planes))


def block_mask_array(block_mask: ArrayLike, queries: int, keys: int) -> NDArray[np.bool_]:
    """Return a caller's block mask as booleans on the host, after checking its values and its numbers of blocks."""
    array = host_array("block_mask", block_mask)
    row_blocks = ceil_div(queries, BLOCK)
    column_blocks = ceil_div(keys, BLOCK)
    if array.dtype.kind == "f":
        raise TypeError(f"block_mask must be int32, with 1 for a block to keep, got {array.dtype}")
    if array.ndim != 4 or array.shape[2:] != (row_blocks, column_blocks):
        raise ValueError(
            f"block_mask must be [batch, heads, {row_blocks}, {column_blocks}], with one entry for each {BLOCK} by "
            f"{BLOCK} block of {queries} queries and {keys} keys, got {list(array.shape)}"
        )
    if array.size and (array.min() < 0 or array.max() > 1):
        raise ValueError(f"block_mask must hold only 0 and 1, got values from {array.min()} to {array.max()}")
    return array.astype(np.bool_, order="C")


def block_mask_tiles(block_mask: NDArray[np.bool_], rows: Ints, columns: Ints, block_m: int, block_n: int) -> TileTable:
    """Return a block mask as tiles: `WHOLE` where all the blocks that a tile touches are kept, `HIDDEN` where none is.

    Args:
        block_mask: ``[batch, heads, row blocks, column blocks]``, True where a block is kept.
        rows, columns: The global position of each of the call's rows and columns, in any order.
        block_m, block_n: The rows and the columns in a tile.
    """
    any_kept = block_mask
    all_kept = block_mask
    for axis, positions, side in ((2, rows, block_m), (3, columns, block_n)):
        blocks, first_of_tile = _touched_blocks(positions, side, block_mask.shape[axis])
        any_kept = any_kept.take(blocks, axis)
        all_kept = all_kept.take(blocks, axis)
        if len(blocks) > len(first_of_tile):
            any_kept = np.logical_or.reduceat(any_kept, first_of_tile, axis)
            all_kept = np.logical_and.reduceat(all_kept, first_of_tile, axis)
    return np.add(any_kept, all_kept, dtype=np.int8)


def common_planes(mask_shape: tuple[int, ...], block_mask: Ints | None) -> tuple[int, int]:
    """Return the fewest batch rows and heads that tell apart those of a mask and of a block mask, if there is one."""
    batch, heads = mask_shape[:2]
    if block_mask is None:
        return batch, heads
    return max(batch, block_mask.shape[0]), lcm(heads, block_mask.shape[1])


def broadcast_planes(array: Ints, batch: int, heads: int) -> Ints:
    """Return ``[batch or 1, n, ...]`` as a read-only ``[batch, heads, ...]``. Each of the ``n`` serves a head group."""
    if array.shape[1] not in (1, heads):
        array = array.repeat(heads // array.shape[1], axis=1)
    return np.broadcast_to(array, (batch, heads, *array.shape[2:]))


def _stretches_of_runs(starts: Ints, ends: Ints, num_queries: int, block_m: int, block_n: int) -> Stretches:
    """Return the live tiles of ``[batch, heads, runs, keys]`` runs that don't overlap. Unused ones are ``(0, 0)``.

    A run touches the tiles that hold any of its rows, and covers those that hold only its rows. A tile is live if a run
    touches it, and whole if a run of each of its columns covers it. Both are ranges of tiles, so we add up ranges.

    The first column of 2 by 2 tiles, in a causal mask of five tokens::

        key   run      touches tiles   covers tiles
        0     [0, 5)   [0, 3)          [0, 3)
        1     [1, 5)   [0, 3)          [1, 3)

    Tile 0 is covered once, and tiles 1 and 2 twice. That gives a partial stretch [0, 1) and a whole one [1, 3).
    """
    batch, heads, slots, keys = starts.shape
    tile_rows = ceil_div(num_queries, block_m)
    tile_columns = ceil_div(keys, block_n)

    # All columns of tiles lie end to end on one line, with a spare tile between neighbours.
    pitch = tile_rows + 1
    planes = np.arange(batch * heads).reshape(batch, heads, 1, 1)
    origins = (planes * tile_columns + np.arange(keys) // block_n) * pitch

    touched_start = starts // block_m
    touched_end = ceil_div(ends, block_m)
    covered_start = ceil_div(starts, block_m)
    # The last row of tiles may be short, and a run that reaches the last row covers it.
    covered_end = np.where(ends == num_queries, tile_rows, ends // block_m).clip(min=covered_start)

    # A cover weighs more than all the touches that a tile can get, so that one sum holds both counts.
    cover_weight = (slots + 1) * block_n
    line_starts, line_ends, levels = sum_intervals(
        (origins + touched_start, origins + touched_end, 1),
        (origins + covered_start, origins + covered_end, cover_weight),
    )

    column_on_line, top = np.divmod(line_starts, pitch)
    plane, column = np.divmod(column_on_line, max(tile_columns, 1))
    keys_in_tile = np.minimum(block_n, keys - column * block_n)
    return Stretches(
        plane=plane,
        column=column,
        top=top,
        bottom=top + (line_ends - line_starts),
        whole=levels // cover_weight == keys_in_tile,
    )


def _stretches_of_planes(
    stretches: Stretches, own_planes: tuple[int, ...], planes: tuple[int, int]
) -> tuple[Ints, Ints]:
    """Repeat the stretches of a mask that has ``own_planes`` batch rows and heads, as if it had ``planes``.

    Returns the number of each resulting stretch among the given ones, and its plane.
    """
    own_numbers = np.arange(own_planes[0] * own_planes[1]).reshape(own_planes)
    sources = broadcast_planes(own_numbers, *planes).ravel()
    first = stretches.plane.searchsorted(sources)
    counts = stretches.plane.searchsorted(sources + 1) - first
    return concat_ranges(first, counts), np.arange(len(sources)).repeat(counts)


def _touched_blocks(positions: Ints, side: int, num_blocks: int) -> tuple[Ints, Ints]:
    """Return the blocks that each tile along one axis touches, end to end, and where each tile's blocks start.

    Positions ``[0, 1, 127, 128, 400]`` in tiles of 2 give the blocks ``[0, 0, 1, 3]`` and the starts ``[0, 1, 3]``.
    """
    tile_of_token = np.arange(len(positions)) // side
    pairs = np.unique(tile_of_token * num_blocks + positions // BLOCK)
    tiles, blocks = np.divmod(pairs, max(num_blocks, 1))
    return blocks, np.flatnonzero(np.diff(tiles, prepend=-1))
