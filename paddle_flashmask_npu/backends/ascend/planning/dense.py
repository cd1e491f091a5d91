"""Dense-mask calls over live tiles, for the parts of a mask that have no shape that the operator knows.

A *live* tile holds at least one visible pair. A *strip* is one or more rows of tiles, and it becomes one sequence of a
call, with the columns of its live tiles as its keys. A call's strips are equally tall, and are padded to one width::

    live tiles      strips        calls
    x . . .         [0]           [0, 1, 3] and [0, 2, padding]
    x . x .         [0, 2]        [0]
    x x . x         [0, 1, 3]
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...._core.arrays import Ints, ceil_div
from .calls import DenseCall

_MAX_TILES = 4096
"""The most tiles along one side of a plane. Longer sequences get larger tiles, so that the table stays small."""
_MAX_WASTE = 1.3
"""The most pairs that are computed, for each pair in a live tile."""
_MAX_STRIP_WASTE = 1.2
"""The part of that waste which goes to making strips taller. The rest lets strips of unequal widths share a call."""
_STRIP_HEIGHTS = (16, 8, 4, 2)
"""The heights to try for a strip, in tiles, before a single row of tiles."""

LiveTable = NDArray[np.bool_]
"""``[planes, row tiles, column tiles]``, True where a tile is live."""


class TileGrid(NamedTuple):
    """A plane of ``num_queries`` by ``num_keys`` in square tiles. The last tile of a row or column may be short."""

    num_queries: int
    num_keys: int
    tile: int

    @classmethod
    def for_plane(cls, num_queries: int, num_keys: int, min_tile: int) -> "TileGrid":
        """Return the grid whose tile is the smallest multiple of ``min_tile`` that keeps the tiles few enough."""
        multiple = ceil_div(max(num_queries, num_keys), min_tile * _MAX_TILES)
        return cls(num_queries=num_queries, num_keys=num_keys, tile=min_tile * multiple)


class _Strip(NamedTuple):
    plane: int
    top: int
    tiles: Ints
    """The column tiles that it takes, ascending."""
    width: int
    """The number of keys in those tiles."""


def dense_calls(live: LiveTable, grid: TileGrid, *, max_keys: int, max_area: int, max_width: int) -> list[DenseCall]:
    """Return calls that cover the live tiles.

    ``max_keys`` and ``max_area`` bound the sum over a call's strips, and ``max_width`` bounds each strip's keys.
    """
    if not live.any():
        return []
    height, live_strips, strip_waste = _tallest_strips(live, grid, max_area)
    widest = min(max_keys, max_width, max_area // min(height, grid.num_queries))
    groups = _group_strips(live_strips, height, grid, max_tiles=max(1, widest // grid.tile))

    calls = []
    for (rows, _), strips in groups.items():
        batches = _batch_by_width(strips, min(max_keys, max_area // rows), max_waste=_MAX_WASTE / strip_waste)
        calls += [_call_of(batch, rows, grid) for batch in batches]
    return calls


def _tallest_strips(live: LiveTable, grid: TileGrid, max_area: int) -> tuple[int, LiveTable, float]:
    """Join rows of tiles into the tallest strips that waste little, since taller strips copy each key fewer times.

    Returns:
        The strips' height in rows; ``[planes, strips, column tiles]``, True where any of a strip's tiles in that
        column is live; and the area of those, over the area of the live tiles.
    """
    live_area = _live_area(live, grid.tile, grid)
    for tiles_in_strip in _STRIP_HEIGHTS:
        height = tiles_in_strip * grid.tile
        if height * grid.tile > max_area:
            continue
        first_tile_rows = np.arange(0, live.shape[1], tiles_in_strip)
        live_strips = np.logical_or.reduceat(live, first_tile_rows, axis=1)
        waste = _live_area(live_strips, height, grid) / live_area
        if waste <= _MAX_STRIP_WASTE:
            return height, live_strips, waste
    return grid.tile, live, 1.0


def _live_area(live: LiveTable, height: int, grid: TileGrid) -> int:
    """Return the number of pairs under a table's live entries, each of which is ``height`` rows by one tile."""
    heights = np.diff(np.arange(0, grid.num_queries, height), append=grid.num_queries)
    widths = np.diff(np.arange(0, grid.num_keys, grid.tile), append=grid.num_keys)
    return int(heights @ live.sum(axis=0) @ widths)


def _group_strips(
    live_strips: LiveTable, height: int, grid: TileGrid, max_tiles: int
) -> dict[tuple[int, int], list[_Strip]]:
    """Return lists of strips that may share a call, by their number of rows and their part number.

    A strip with more than ``max_tiles`` live tiles is cut into parts 0, 1 and so on. Those hold the same rows, so they
    go to different lists.
    """
    groups = defaultdict(list)
    for plane, strip_number in np.argwhere(live_strips.any(axis=2)).tolist():
        top = strip_number * height
        rows = min(height, grid.num_queries - top)
        tiles = np.flatnonzero(live_strips[plane, strip_number])
        for part_number, part in enumerate(np.array_split(tiles, ceil_div(len(tiles), max_tiles))):
            last_tile_width = min(grid.tile, grid.num_keys - int(part[-1]) * grid.tile)
            width = (len(part) - 1) * grid.tile + last_tile_width
            groups[rows, part_number].append(_Strip(plane=plane, top=top, tiles=part, width=width))
    return groups


def _batch_by_width(strips: list[_Strip], max_keys: int, max_waste: float) -> Iterator[list[_Strip]]:
    """Yield batches of strips of similar widths, the widest first.

    A batch is padded to the width of its first strip. It ends where one more strip would take it past ``max_keys``,
    or past ``max_waste`` times the keys that its strips need.
    """
    batch: list[_Strip] = []
    needed_keys = 0
    for strip in sorted(strips, key=lambda strip: -strip.width):
        if batch:
            padded_keys = (len(batch) + 1) * batch[0].width
            if padded_keys > min(max_keys, max_waste * (needed_keys + strip.width)):
                yield batch
                batch = []
                needed_keys = 0
        batch.append(strip)
        needed_keys += strip.width
    yield batch


def _call_of(strips: list[_Strip], height: int, grid: TileGrid) -> DenseCall:
    """Return the call for these strips, of which the first is the widest."""
    widest = strips[0]
    tile_past_the_keys = ceil_div(grid.num_keys, grid.tile)
    tiles = np.full((len(strips), len(widest.tiles)), tile_past_the_keys, np.int32)
    for i, strip in enumerate(strips):
        tiles[i, : len(strip.tiles)] = strip.tiles
    return DenseCall(
        plane=np.array([strip.plane for strip in strips]),
        top=np.array([strip.top for strip in strips]),
        height=height,
        tiles=tiles,
        tile=grid.tile,
        width=widest.width,
    )
