"""A mask as the kernels read it: which tiles each program visits, and what it needs to mask them. NumPy only.

A plane is one batch row and head of the mask and the block mask together. A strip is a row or a column of tiles.
A task is one strip for one batch row and query head.
"""

import heapq
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._core.arrays import Ints, ceil_div
from ...masks import FlashMask
from ...masks.intervals import FEW_RUNS
from ...masks.positions import Positions
from ...masks.tile_bits import WHOLE_TILE, whole_bits
from ...masks.tile_list import list_tiles
from ...masks.tiles import PARTIAL, block_mask_tiles, broadcast_planes, common_planes, live_tiles
from .spans import TileGrid, points_of_tiles, spans_of_mask, spans_of_points
from .tile_sizes import MAX_SIDE

L2_TOKENS = 2**16
"""Heads run together while they read at most this many tokens, which an L2 cache can about hold."""

BUSY_SHARE = 0.9
"""The keys' gradients split a group's heads over more programs until this share of the GPU's processors is busy."""


class Pattern(NamedTuple):
    """Who sees whom, as in `contract.AttentionParams`."""

    mask: FlashMask
    positions: Positions
    block_mask: NDArray[np.bool_] | None = None

    @property
    def planes(self) -> tuple[int, int]:
        """The batch rows and the heads that the mask and the block mask have between them."""
        return common_planes(self.mask.shape, self.block_mask)

    @property
    def runs(self) -> int:
        """The runs that the kernels test a pair against, or 0 if there are so many that they read bits instead."""
        return self.mask.max_runs if self.mask.max_runs <= FEW_RUNS else 0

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
    patterns: Ints
    """int32, and empty for a mask of few runs. Tile ``t`` of span ``s`` has ``bits[patterns[patterns[s] + t]]``."""
    bits: Ints
    """int32 ``[patterns, block_m / 32, block_n]``: those of `masks.tile_list`, with each word's columns together."""
    splits_blocks: bool
    """Whether the kernels must read the block mask: a tile holds both kept and dropped blocks, and has no bits."""
    program_tiles: Ints
    """``[programs]``: the number of tiles that each visits."""


class _LiveSpans(NamedTuple):
    """The spans of live tiles on a `TileGrid`'s line. The last three fields are `TileSchedule`'s."""

    starts: Ints
    ends: Ints
    patterns: Ints = np.zeros(0, np.int32)
    bits: Ints = np.zeros(0, np.int32)
    splits_blocks: bool = False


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
    pattern: Pattern,
    batch: int,
    heads: int,
    group_size: int,
    block_m: int,
    block_n: int,
    by_keys: bool,
    *,
    processors: int = 1,
    most_splits: int = 1,
) -> TileSchedule:
    """Share a call's live tiles out among programs, and order the programs.

    There is one program for each query head and strip of queries. With ``by_keys`` there is one for each key head and
    strip of keys, and it has a task for each of that head's ``group_size`` query heads. If that leaves many of a GPU's
    ``processors`` idle, each group is split over up to ``most_splits`` programs.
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
    live = _live_spans(pattern, grid)
    best = _share_out(live, grid, pattern.planes, batch, heads, group_size, group_size if by_keys else 1)
    for splits in range(2, min(group_size, most_splits) + 1):
        if group_size % splits:
            continue
        best_share = busy_share(best.program_tiles, processors)
        if best_share >= BUSY_SHARE:
            break
        split = _share_out(live, grid, pattern.planes, batch, heads, group_size, group_size // splits)
        if busy_share(split.program_tiles, processors) > best_share:
            best = split
    return best


def busy_share(program_tiles: Ints, processors: int) -> float:
    """Return the share of the time that processors work, if each takes the next program as soon as it is free."""
    finish_times = [0] * processors
    for tiles in program_tiles.tolist():
        heapq.heapreplace(finish_times, finish_times[0] + tiles)
    return sum(finish_times) / (processors * max(finish_times)) if any(finish_times) else 1.0


def _share_out(
    live: _LiveSpans,
    grid: TileGrid,
    planes: tuple[int, int],
    batch: int,
    heads: int,
    group_size: int,
    tasks_per_program: int,
) -> TileSchedule:
    """Return the schedule in which each program has one strip, for ``tasks_per_program`` neighbouring query heads."""
    plane_batch, plane_heads = planes
    span_tiles = live.ends - live.starts

    # Strip s of the line has two lists of spans: number 2s of whole tiles, and number 2s + 1 of masked ones.
    _, strips_per_plane, _, list_length = grid.line_shape
    line_strips = grid.planes * strips_per_plane
    list_of_span = live.starts // list_length
    first_span = list_of_span.searchsorted(np.arange(2 * line_strips + 1))
    spans = np.stack([live.starts, live.ends], axis=-1) % list_length

    # From here on, each array is [programs, tasks of a program]. A plane's spare last strip gets no program.
    task_shape = (batch, heads // tasks_per_program, strips_per_plane - 1, tasks_per_program)
    batch_row, program_head, strip, task_number = np.indices(task_shape).reshape(4, -1, tasks_per_program)
    head = program_head * tasks_per_program + task_number
    plane = (batch_row % plane_batch) * plane_heads + head // (heads // plane_heads)
    line_strip = plane * strips_per_plane + strip
    bounds = [first_span[2 * line_strip + i] for i in range(3)]
    tasks = np.stack([batch_row, head, strip, plane, *bounds], axis=-1)

    # The programs with the most tiles start first, within each wave of key heads whose tokens fit the L2 cache.
    tiles_of_strip = np.bincount(list_of_span // 2, weights=span_tiles, minlength=line_strips)
    tiles_of_program = tiles_of_strip[line_strip].sum(axis=1)
    tokens_of_kv_head = grid.queries * group_size if grid.by_keys else grid.keys
    kv_head_in_batch = (batch_row[:, 0] * heads + head[:, 0]) // group_size
    wave = kv_head_in_batch // max(1, L2_TOKENS // tokens_of_kv_head)
    order = np.lexsort((-tiles_of_program, wave))
    return TileSchedule(
        tasks=tasks[order].astype(np.int32),
        spans=spans.astype(np.int32),
        patterns=live.patterns,
        bits=live.bits,
        splits_blocks=live.splits_blocks,
        program_tiles=tiles_of_program[order].astype(np.int64),
    )


def _live_spans(pattern: Pattern, grid: TileGrid) -> _LiveSpans:
    """Return the spans of the tiles that the mask and the block mask leave live."""
    if not pattern.runs:
        return _live_spans_with_bits(pattern, grid)
    if pattern.block_mask is None:
        starts, ends = spans_of_mask(grid, pattern.mask)
        return _LiveSpans(starts=starts, ends=ends)

    positions = pattern.positions
    kept = block_mask_tiles(pattern.block_mask, positions.rows, positions.columns, grid.block_m, grid.block_n)
    tiles = live_tiles(pattern.mask, grid.block_m, grid.block_n, kept)
    _, plane_heads = pattern.planes
    strip, tile = (tiles.column, tiles.row) if grid.by_keys else (tiles.row, tiles.column)
    points = points_of_tiles(grid, tiles.batch * plane_heads + tiles.head, strip, tile, tiles.whole)
    starts, ends = spans_of_points(np.sort(points))
    return _LiveSpans(starts=starts, ends=ends, splits_blocks=bool((kept == PARTIAL).any()))


def _live_spans_with_bits(pattern: Pattern, grid: TileGrid) -> _LiveSpans:
    """Return the spans of a mask of many runs, with the pattern of each tile in the order of the line."""
    mask = pattern.mask
    tiles = list_tiles(mask, grid.block_m, grid.block_n, pattern.block_mask, pattern.positions, by_keys=grid.by_keys)
    tile_counts = np.diff(tiles.first)
    plane, strip = np.divmod(np.arange(len(tile_counts)).repeat(tile_counts), len(tile_counts) // grid.planes)
    is_whole = tiles.pattern == WHOLE_TILE
    points = points_of_tiles(grid, plane, strip, tiles.tile, is_whole)
    order = np.argsort(points, kind="stable")
    starts, ends = spans_of_points(points[order])

    # A strip's ragged last tile is masked even if it is whole. One more pattern serves all of those.
    row, column = (grid.queries // grid.block_m, 0) if grid.by_keys else (0, grid.keys // grid.block_n)
    ragged_bits = whole_bits(mask, grid.block_m, grid.block_n, np.array([row]), np.array([column]))
    bits = np.concatenate([tiles.bits, ragged_bits]).swapaxes(1, 2)
    pattern_of_tile = np.where(is_whole, len(tiles.bits), tiles.pattern)[order]

    # The array starts with one entry for each span, which says where that span's tile 0 would be in the rest.
    span_tiles = ends - starts
    first_entry = len(starts) + span_tiles.cumsum() - span_tiles
    patterns = np.concatenate([first_entry - starts % grid.line_shape[3], pattern_of_tile])
    return _LiveSpans(starts=starts, ends=ends, patterns=patterns.astype(np.int32), bits=bits.view(np.int32))
