"""Dense-mask calls over live tiles, for the parts of a mask that have no shape that the operator knows.

A *live* tile holds at least one visible pair. A *strip* is one or more rows of tiles, and it becomes one sequence of a
call, with the columns of its live tiles as its keys. A call's strips are equally tall, and are padded to one width::

    live tiles      strips        calls
    x . . .         [0]           [0, 1, 3] and [0, 2, padding]
    x . x .         [0, 2]        [0]
    x x . x         [0, 1, 3]
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...._core.arrays import Ints, ceil_div, concat_ranges
from .calls import DenseCall
from .live_tiles import LiveTiles, TileGrid

_MAX_WASTE = 1.3
"""The most pairs that are computed, for each pair in a live tile."""
_MAX_STRIP_WASTE = 1.2
"""The part of that waste which goes to making strips taller. The rest lets strips of unequal widths share a call."""
_STRIP_HEIGHTS = (16, 8, 4, 2)
"""The heights to try for a strip, in tiles. The device counts a strip's rows in float16, which is exact to 2048."""


class _Strips(NamedTuple):
    """Strips, or parts of strips that were too wide. Each field has one entry for each."""

    plane: Ints
    top: Ints
    height: Ints
    part: Ints
    """Which part of its strip this is, from 0. A strip's parts hold the same rows, so they can't share a call."""
    first: Ints
    """Where its tiles start in the list of all strips' tiles."""
    num_tiles: Ints
    width: Ints
    """The number of keys in them."""

    def take(self, choice: Ints | slice) -> "_Strips":
        return _Strips._make(field[choice] for field in self)


def dense_calls(live: LiveTiles, *, max_keys: int, max_area: int, max_width: int) -> list[DenseCall]:
    """Return calls that cover the live tiles.

    ``max_keys`` and ``max_area`` bound the sum over a call's strips, and ``max_width`` bounds each strip's keys.
    """
    grid = live.grid
    live_area = live.area(1)
    if not live_area:
        return []
    tiles_in_strip, strip_waste = _tallest_strips(live, live_area, max_area)
    height = tiles_in_strip * grid.tile
    widest = min(max_keys, max_width, max_area // min(height, grid.num_queries))
    counts, tiles = live.by_strip(tiles_in_strip)
    strips = _cut_strips(counts, tiles, height, grid, max_tiles=max(1, widest // grid.tile))

    strips = strips.take(np.lexsort((-strips.width, strips.part, strips.height)))
    group_starts = np.flatnonzero(np.diff(strips.height) | np.diff(strips.part)) + 1
    calls = []
    for members in np.split(np.arange(len(strips.top)), group_starts):
        group = strips.take(members)
        keys_in_call = min(max_keys, max_area // int(group.height[0]))
        for batch in _batch_by_width(group.width, grid.tile, keys_in_call, max_waste=_MAX_WASTE / strip_waste):
            calls.append(_call_of(group.take(batch), tiles, grid))
    return calls


def _tallest_strips(live: LiveTiles, live_area: int, max_area: int) -> tuple[int, float]:
    """Find the tallest strips that waste little, since taller strips copy each key fewer times.

    Returns their height in tiles, and their area over the area of the live tiles.
    """
    for tiles_in_strip in _STRIP_HEIGHTS:
        if tiles_in_strip * live.grid.tile**2 <= max_area:
            waste = live.area(tiles_in_strip) / live_area
            if waste <= _MAX_STRIP_WASTE:
                return tiles_in_strip, waste
    return 1, 1.0


def _cut_strips(counts: Ints, tiles: Ints, height: int, grid: TileGrid, max_tiles: int) -> _Strips:
    """Return the strips that have live tiles, each cut into the fewest equal parts of at most ``max_tiles``.

    ``counts`` and ``tiles`` are the result of `LiveTiles.by_strip`.
    """
    parts_of_strip = ceil_div(counts, max_tiles)
    strip = np.arange(len(counts)).repeat(parts_of_strip)
    part = concat_ranges(0, parts_of_strip)
    origin = (counts.cumsum() - counts)[strip]
    first = origin + counts[strip] * part // parts_of_strip[strip]
    end = origin + counts[strip] * (part + 1) // parts_of_strip[strip]

    plane, strip_in_plane = np.divmod(strip, ceil_div(grid.num_queries, height))
    top = strip_in_plane * height
    return _Strips(
        plane=plane,
        top=top,
        height=np.minimum(height, grid.num_queries - top),
        part=part,
        first=first,
        num_tiles=end - first,
        width=(end - first - 1) * grid.tile + grid.tile_widths(tiles[end - 1]),
    )


def _batch_by_width(widths: Ints, tile: int, max_keys: int, max_waste: float) -> Iterator[slice]:
    """Yield batches of strips, given their widths in descending order.

    A batch is padded to the width of its first strip. It ends where one more strip would take it past ``max_keys``,
    or past ``max_waste`` times the keys that its strips need.
    """
    first = 0
    while first < len(widths):
        tiled_width = ceil_div(widths[first], tile) * tile  # A mask is built from whole tiles.
        candidates = widths[first : first + max(1, max_keys // tiled_width)]
        padded_keys = np.arange(1, len(candidates) + 1) * widths[first]
        # The waste only grows along the candidates, so those that fit are the first ones.
        count = int(np.count_nonzero(padded_keys <= max_waste * candidates.cumsum()))
        yield slice(first, first + count)
        first += count


def _call_of(strips: _Strips, tiles: Ints, grid: TileGrid) -> DenseCall:
    """Return the call for these strips, of which the first is the widest. ``tiles`` lists the tiles of all strips."""
    tile_past_the_keys = ceil_div(grid.num_keys, grid.tile)
    is_used = np.arange(strips.num_tiles[0]) < strips.num_tiles[:, None]
    own_tiles = np.full(is_used.shape, tile_past_the_keys, np.int32)
    own_tiles[is_used] = tiles[concat_ranges(strips.first, strips.num_tiles)]
    return DenseCall(
        plane=strips.plane,
        top=strips.top,
        height=int(strips.height[0]),
        tiles=own_tiles,
        tile=grid.tile,
        width=int(strips.width[0]),
    )
