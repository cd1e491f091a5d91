"""Dense-mask calls over live tiles, for what has no shape that the operator knows."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...._core.arrays import Ints
from .calls import DenseCall

MOST_TILES = 4096
"""Along one side. Longer sequences get larger tiles, so that the table of live ones stays small."""
MOST_WASTE = 1.3
"""The pairs that are computed, over those in live tiles."""
_MOST_STRIP_WASTE = 1.2
"""The part of that which goes to making strips taller. The rest lets strips of unequal widths share a call."""
_STRIP_TILES = (16, 8, 4, 2)

Live = NDArray[np.bool_]


class _Strip(NamedTuple):
    width: int
    plane: int
    top: int
    tiles: Ints


def live_table(starts: Ints, ends: Ints, num_queries: int, tile: int) -> Live:
    """``[planes, row tiles, column tiles]``: whether any of the ``[runs, planes, keys]`` runs touches the tile."""
    _, planes, keys = starts.shape
    live = np.empty((planes, -(-num_queries // tile), -(-keys // tile)), bool)
    rows, columns = live.shape[1:]
    column = np.arange(keys) // tile
    for plane in range(planes):
        start, end = starts[:, plane], ends[:, plane]
        enter, leave = (
            np.bincount((row * columns + column)[start < end], minlength=(rows + 1) * columns)
            for row in (start // tile, -(-end // tile))
        )
        live[plane] = (enter - leave).reshape(-1, columns)[:-1].cumsum(axis=0) > 0
    return live


def kept_table(blocks: Live, row_blocks: Ints, column_blocks: Ints, tile: int) -> Live:
    """The tiles that may touch a kept block of ``[planes, n, m]``, given each row's and column's ascending block."""
    for axis, block in ((1, row_blocks), (2, column_blocks)):
        first = np.arange(0, len(block), tile)
        last = np.minimum(first + tile, len(block)) - 1
        kept_before = np.insert(blocks.cumsum(axis, dtype=np.int32), 0, 0, axis)
        blocks = kept_before.take(block[last] + 1, axis) > kept_before.take(block[first], axis)
    return blocks


def dense_calls(live: Live, shape: tuple[int, int], tile: int, keys: int, cells: int, width: int) -> list[DenseCall]:
    """Calls of at most so many keys and cells, and this width, that cover the live tiles of planes of this shape."""
    if not live.any():
        return []
    live_pairs = _pairs(live, tile, tile, shape)
    # Taller strips copy each key fewer times.
    for height in (*(tile * count for count in _STRIP_TILES if tile * count * tile <= cells), tile):
        strips = np.logical_or.reduceat(live, np.arange(0, live.shape[1], height // tile), axis=1)
        waste = _pairs(strips, height, tile, shape) / live_pairs
        if waste <= _MOST_STRIP_WASTE:
            break
    most_tiles = max(1, min(keys, width, cells // min(height, shape[0])) // tile)
    return [
        _call(batch, rows, tile, filler=live.shape[2])
        for (rows, _), group in _grouped_strips(strips, height, tile, shape, most_tiles).items()
        for batch in _batches(group, min(keys, cells // rows), MOST_WASTE / waste)
    ]


def _pairs(live: Live, height: int, width: int, shape: tuple[int, int]) -> int:
    heights, widths = (
        np.diff(np.arange(0, size, step), append=size) for size, step in zip(shape, (height, width), strict=True)
    )
    return int(heights @ live.sum(axis=0) @ widths)


def _grouped_strips(
    live: Live, height: int, tile: int, shape: tuple[int, int], most_tiles: int
) -> dict[tuple[int, int], list[_Strip]]:
    """Strips by their height and their number. One that is too wide is cut into parts, which can't share a call."""
    groups = defaultdict(list)
    for plane, row in np.argwhere(live.any(axis=2)).tolist():
        tiles, top = np.flatnonzero(live[plane, row]), row * height
        for number, part in enumerate(np.array_split(tiles, -(-len(tiles) // most_tiles))):
            width = (len(part) - 1) * tile + min(tile, shape[1] - int(part[-1]) * tile)
            groups[min(height, shape[0] - top), number].append(_Strip(width, plane, top, part))
    return groups


def _batches(strips: list[_Strip], most_keys: int, most_waste: float) -> Iterator[list[_Strip]]:
    """Runs of strips of similar widths, the widest first."""
    batch: list[_Strip] = []
    needed = 0
    for strip in sorted(strips, key=lambda strip: -strip.width):
        if batch and (len(batch) + 1) * batch[0].width > min(most_keys, most_waste * (needed + strip.width)):
            yield batch
            batch, needed = [], 0
        batch.append(strip)
        needed += strip.width
    yield batch


def _call(strips: list[_Strip], height: int, tile: int, filler: int) -> DenseCall:
    tiles = np.full((len(strips), len(strips[0].tiles)), filler, np.int32)
    for row, strip in zip(tiles, strips, strict=True):
        row[: len(strip.tiles)] = strip.tiles
    plane, top = np.array([(strip.plane, strip.top) for strip in strips]).T
    return DenseCall(plane, top, height, tiles, tile, strips[0].width)
