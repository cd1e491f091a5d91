"""A mask as the kernels read it: which tiles each program visits, and what it needs to mask them. NumPy only.

A plane is one batch row and head of the mask and the block mask together. A strip is a row or a column of tiles.
A task is one strip for one batch row and query head.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._core.arrays import Ints, ceil_div
from ...masks import FlashMask
from ...masks.positions import Positions
from ...masks.tiles import PARTIAL, block_mask_tiles, broadcast_planes, common_planes, live_tiles
from .spans import TileGrid, spans_of_mask, spans_of_tiles
from .tile_sizes import MAX_SIDE

L2_TOKENS = 2**16
"""Heads run together while they read at most this many tokens, which an L2 cache can about hold."""


class Pattern(NamedTuple):
    """Who sees whom, as in `contract.AttentionParams`."""

    mask: FlashMask
    positions: Positions
    block_mask: NDArray[np.bool_] | None = None

    @property
    def planes(self) -> tuple[int, int]:
        """The batch rows and the heads that the mask and the block mask have between them."""
        return common_planes(self.mask.shape, self.block_mask)

    def each_plane(self, array: Ints) -> Ints:
        """Return a ``[batch or 1, n, ...]`` array of the mask or the block mask as ``[planes, ...]``."""
        batch, heads = self.planes
        return broadcast_planes(array, batch, heads).reshape(batch * heads, *array.shape[2:])


class TileSchedule(NamedTuple):
    """The work of one kernel launch."""

    tasks: Ints
    """int32 ``[programs, tasks of a program, 7]``: batch row, query head, strip, plane, and bounds ``a, b, c``.

    ``spans[a:b]`` are the strip's wholly visible tiles, and ``spans[b:c]`` are those that need masking.
    """
    spans: Ints
    """int32 ``[n, 2]``: half-open ranges of tiles. The kernels' inner loops then read memory in order."""
    splits_blocks: bool
    """Whether a tile holds both kept and dropped blocks of the block mask, which takes positions with gaps."""


def padded_length(tokens: int) -> int:
    """Round a number of tokens up to one that every tile size divides."""
    return ceil_div(tokens, MAX_SIDE) * MAX_SIDE


def padded(array: Ints) -> Ints:
    """Append zeros to the last axis up to `padded_length`, so that the kernels read it without a bounds check."""
    tokens = array.shape[-1]
    leading_axes = [(0, 0)] * (array.ndim - 1)
    return np.pad(array, [*leading_axes, (0, padded_length(tokens) - tokens)])


def run_bounds(pattern: Pattern) -> Ints:
    """Return the start and the end of each run of the mask, as int32 ``[planes, runs, 2, padded keys]``."""
    bounds = np.stack([pattern.mask.starts, pattern.mask.ends], axis=3)
    return padded(pattern.each_plane(bounds))


def schedule(
    pattern: Pattern, batch: int, heads: int, group_size: int, block_m: int, block_n: int, by_keys: bool
) -> TileSchedule:
    """Share a call's live tiles out among programs, and order the programs.

    There is one program for each query head and strip of queries. With ``by_keys`` there is one for each key head and
    strip of keys, and it has a task for each of that head's ``group_size`` query heads.
    """
    plane_batch, plane_heads = pattern.planes
    grid = TileGrid(
        planes=plane_batch * plane_heads,
        queries=pattern.mask.num_queries,
        keys=pattern.mask.num_keys,
        block_m=block_m,
        block_n=block_n,
        by_keys=by_keys,
    )
    line_starts, line_ends, splits_blocks = _spans_on_line(pattern, grid)

    # Strip s of the line has two lists of spans: number 2s of whole tiles, and number 2s + 1 of masked ones.
    _, strips_per_plane, _, list_length = grid.line_shape
    line_strips = grid.planes * strips_per_plane
    list_of_span = line_starts // list_length
    first_span = list_of_span.searchsorted(np.arange(2 * line_strips + 1))
    spans = np.stack([line_starts, line_ends], axis=-1) % list_length

    # From here on, each array is [programs, tasks of a program]. A plane's spare last strip gets no program.
    tasks_per_program = group_size if by_keys else 1
    task_shape = (batch, heads // tasks_per_program, strips_per_plane - 1, tasks_per_program)
    batch_row, program_head, strip, task_number = np.indices(task_shape).reshape(4, -1, tasks_per_program)
    head = program_head * tasks_per_program + task_number
    plane = (batch_row % plane_batch) * plane_heads + head // (heads // plane_heads)
    line_strip = plane * strips_per_plane + strip
    bounds = [first_span[2 * line_strip + i] for i in range(3)]
    tasks = np.stack([batch_row, head, strip, plane, *bounds], axis=-1)

    # The programs with the most tiles start first, within each wave of key heads whose tokens fit the L2 cache.
    tiles_of_strip = np.bincount(list_of_span // 2, weights=line_ends - line_starts, minlength=line_strips)
    tiles_of_program = tiles_of_strip[line_strip].sum(axis=1)
    tokens_of_kv_head = grid.queries * group_size if by_keys else grid.keys
    kv_head_in_batch = (batch_row[:, 0] * heads + head[:, 0]) // group_size
    wave = kv_head_in_batch // max(1, L2_TOKENS // tokens_of_kv_head)
    order = np.lexsort((-tiles_of_program, wave))
    return TileSchedule(tasks=tasks[order].astype(np.int32), spans=spans.astype(np.int32), splits_blocks=splits_blocks)


def _spans_on_line(pattern: Pattern, grid: TileGrid) -> tuple[Ints, Ints, bool]:
    """Return the starts and ends of the live tiles' spans on the grid's line, and `TileSchedule.splits_blocks`."""
    if pattern.block_mask is None:
        starts, ends = spans_of_mask(grid, pattern.mask)
        return starts, ends, False

    positions = pattern.positions
    kept = block_mask_tiles(pattern.block_mask, positions.rows, positions.columns, grid.block_m, grid.block_n)
    tiles = live_tiles(pattern.mask, grid.block_m, grid.block_n, kept)
    _, plane_heads = pattern.planes
    starts, ends = spans_of_tiles(grid, tiles.batch * plane_heads + tiles.head, tiles.row, tiles.column, tiles.whole)
    return starts, ends, bool((kept == PARTIAL).any())
