"""A mask as the kernels read it: which tiles each program visits, and what it needs to mask them. NumPy only.

A plane is one batch row and head of the mask and the block mask together. A strip is a row or a column of tiles.
"""

from math import lcm
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._core.arrays import Ints
from ...masks import FlashMask
from ...masks.positions import Positions
from ...masks.tiles import BLOCK, live_tiles
from .spans import Grid, spans_of_mask, spans_of_tiles
from .tile_sizes import MAX_SIDE

SECTION_TOKENS = 2**16
"""Heads run together while they read at most this many tokens, which an L2 cache can about hold."""


class Pattern(NamedTuple):
    """Who sees whom, as in `contract.AttentionParams`."""

    mask: FlashMask
    positions: Positions
    block_mask: NDArray[np.bool_] | None = None

    @property
    def planes(self) -> tuple[int, int]:
        batch, heads = (1, 1) if self.block_mask is None else self.block_mask.shape[:2]
        return max(batch, self.mask.shape[0]), lcm(heads, self.mask.shape[1])

    def each_plane(self, array: Ints) -> Ints:
        """``[batch or 1, n, ...]`` as ``[planes, ...]``."""
        batch, heads = self.planes
        repeated = array.repeat(batch // array.shape[0], 0).repeat(heads // array.shape[1], 1)
        return repeated.reshape(batch * heads, *array.shape[2:])


class Schedule(NamedTuple):
    tasks: Ints
    """int32 ``[programs, tasks of a program, 7]``: batch row, query head, strip, plane, and bounds ``a, b, c``.

    ``spans[a:b]`` are the strip's wholly visible tiles, and ``spans[b:c]`` are those that need masking.
    """
    spans: Ints
    """int32 ``[n, 2]``: half-open ranges of tiles. The kernels' inner loops then read memory in order."""
    splits_blocks: bool
    """Whether a tile may hold both kept and dropped blocks of the block mask, which takes positions with gaps."""


def padded(array: Ints) -> Ints:
    """With zeros on its last axis up to whole tiles, so that the kernels read it without a bounds check."""
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % MAX_SIDE)])


def run_bounds(pattern: Pattern) -> Ints:
    """int32 ``[planes, runs, 2, padded keys]``."""
    return pattern.each_plane(padded(np.stack([pattern.mask.starts, pattern.mask.ends], axis=3)))


def schedule(pattern: Pattern, batch: int, heads: int, group: int, height: int, width: int, by_keys: bool) -> Schedule:
    """One program for each query head and strip of queries, or if ``by_keys`` each key head and strip of keys."""
    mask, (plane_batch, plane_heads) = pattern.mask, pattern.planes
    grid = Grid(plane_batch * plane_heads, mask.num_queries, mask.num_keys, height, width, by_keys)
    if pattern.block_mask is None:
        (starts, ends), splits_blocks = spans_of_mask(grid, mask), False
    else:
        tiles, splits_blocks = _kept_tiles(pattern, pattern.block_mask, height, width)
        starts, ends = spans_of_tiles(grid, *tiles)
    planes, strips, _, pitch = grid.shape
    lists, spans = starts // pitch, np.stack([starts, ends], axis=-1) % pitch
    bounds = lists.searchsorted(np.arange(2 * planes * strips + 1))

    members = group if by_keys else 1
    row, owner, own_strip, member = np.indices((batch, heads // members, strips - 1, members)).reshape(4, -1, members)
    head = owner * members + member
    plane = row % plane_batch * plane_heads + head // (heads // plane_heads)
    at = plane * strips + own_strip
    tasks = np.stack([row, head, own_strip, plane, *(bounds[2 * at + n] for n in range(3))], axis=-1)

    work = np.bincount(lists // 2, ends - starts, planes * strips)[at].sum(axis=1)
    length = mask.num_queries if by_keys else mask.num_keys
    section = (row * heads + head)[:, 0] // group // max(1, SECTION_TOKENS // (length * members))
    return Schedule(tasks[np.lexsort((-work, section))].astype(np.int32), spans.astype(np.int32), splits_blocks)


def _kept_tiles(pattern: Pattern, block_mask: Ints, height: int, width: int) -> tuple[list[Ints], bool]:
    """The plane, row, column and wholeness of each live tile with a kept block, and `Schedule.splits_blocks`."""
    tiles = live_tiles(pattern.mask, height, width)
    top, bottom = _block_ranges(pattern.positions.rows, height)
    left, right = _block_ranges(pattern.positions.columns, width)
    mask_batch, mask_heads = pattern.mask.shape[:2]
    starts = (tiles.batch * mask_heads + tiles.head).searchsorted(np.arange(mask_batch * mask_heads + 1))
    sources = pattern.each_plane(np.arange(mask_batch * mask_heads).reshape(mask_batch, mask_heads))

    found, splits = [], False
    for plane, (source, blocks) in enumerate(zip(sources, pattern.each_plane(block_mask), strict=True)):
        row, column, whole = (field[starts[source] : starts[source + 1]] for field in tiles[2:])
        t, b, le, r = top[row], bottom[row], left[column], right[column]
        sums = np.pad(blocks.cumsum(0).cumsum(1), [(1, 0), (1, 0)])
        kept = sums[b, r] - sums[t, r] - sums[b, le] + sums[t, le]
        live, all_kept = kept > 0, kept == (b - t) * (r - le)
        splits |= bool((live & ~all_kept).any())
        found.append((np.full(live.sum(), plane), row[live], column[live], (whole & all_kept)[live]))
    return [np.concatenate(field) for field in zip(*found, strict=True)], splits


def _block_ranges(positions: Ints, side: int) -> tuple[Ints, Ints]:
    """For each tile along one axis, the half-open range of blocks that holds its positions."""
    blocks, firsts = positions.astype(np.int64) // BLOCK, np.arange(0, len(positions), side)
    return np.minimum.reduceat(blocks, firsts), np.maximum.reduceat(blocks, firsts) + 1
