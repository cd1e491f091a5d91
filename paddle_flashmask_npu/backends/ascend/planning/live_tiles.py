"""The live tiles of all planes, and how they join into strips that are several tiles tall.

They come in two forms. A block mask is a table already, and its live tiles stay one. Any other mask's are stretches,
whose number follows the mask's runs and not its area.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...._core.arrays import Ints, ceil_div, concat_ranges
from ....masks.tiles import Stretches


class TileGrid(NamedTuple):
    """``planes`` of ``num_queries`` by ``num_keys``, in square tiles. The last tile of a row or column may be short."""

    planes: int
    num_queries: int
    num_keys: int
    tile: int

    def tile_widths(self, columns: Ints) -> Ints:
        """Return the number of keys in these columns of tiles."""
        return np.minimum(self.tile, self.num_keys - columns * self.tile)


class LiveStretches(NamedTuple):
    """Live tiles as stretches, ordered by plane, column and row."""

    grid: TileGrid
    stretches: Stretches

    def area(self, tiles_in_strip: int) -> int:
        """Return the pairs that strips of this height compute, if each takes every column in which a tile is live."""
        first_strip, end_strip = self._strips_reached(tiles_in_strip)
        height = tiles_in_strip * self.grid.tile
        rows = np.minimum(end_strip * height, self.grid.num_queries) - first_strip * height
        return int(rows.clip(min=0) @ self.grid.tile_widths(self.stretches.column))

    def by_strip(self, tiles_in_strip: int) -> tuple[Ints, Ints]:
        """Return how many columns of tiles each of ``[planes * strips]`` takes, and all those columns end to end."""
        first_strip, end_strip = self._strips_reached(tiles_in_strip)
        strips_in_plane = ceil_div(self.grid.num_queries, tiles_in_strip * self.grid.tile)
        strip = concat_ranges(self.stretches.plane * strips_in_plane + first_strip, end_strip - first_strip)
        columns = self.stretches.column.astype(np.int32).repeat(end_strip - first_strip)
        counts = np.bincount(strip, minlength=self.grid.planes * strips_in_plane)
        return counts, columns[np.argsort(strip, kind="stable")]

    def _strips_reached(self, tiles_in_strip: int) -> tuple[Ints, Ints]:
        """Return the range of strips that each stretch reaches, less one that the stretch above it reaches too.

        In strips of 4 tiles, a column's stretches ``[1, 5)`` and ``[6, 9)`` give the ranges ``[0, 2)`` and ``[2, 3)``.
        """
        plane, column, top, bottom, _ = self.stretches
        first_strip = top // tiles_in_strip
        end_strip = ceil_div(bottom, tiles_in_strip)
        is_in_same_column = (plane[1:] == plane[:-1]) & (column[1:] == column[:-1])
        first_strip[1:] = np.maximum(first_strip[1:], end_strip[:-1] * is_in_same_column)
        return first_strip, end_strip


class LiveTable(NamedTuple):
    """Live tiles as a table. Its methods are those of `LiveStretches`."""

    grid: TileGrid
    is_live: NDArray[np.bool_]
    """``[planes, row tiles, column tiles]``"""

    def area(self, tiles_in_strip: int) -> int:
        joined = self._joined(tiles_in_strip)
        heights = np.diff(
            np.arange(0, self.grid.num_queries, tiles_in_strip * self.grid.tile), append=self.grid.num_queries
        )
        # Only the last column of tiles may be short.
        missing_keys = -self.grid.num_keys % self.grid.tile
        widths = np.count_nonzero(joined, axis=2) * self.grid.tile - joined[:, :, -1] * missing_keys
        return int(widths.sum(axis=0) @ heights)

    def by_strip(self, tiles_in_strip: int) -> tuple[Ints, Ints]:
        joined = self._joined(tiles_in_strip)
        columns = np.broadcast_to(np.arange(joined.shape[2], dtype=np.int32), joined.shape)
        return np.count_nonzero(joined, axis=2).ravel(), columns[joined]

    def _joined(self, tiles_in_strip: int) -> NDArray[np.bool_]:
        """Return ``[planes, strips, column tiles]``, True where any of a strip's tiles in that column is live."""
        joined = self.is_live[:, ::tiles_in_strip].copy()
        for row_in_strip in range(1, tiles_in_strip):
            rows = self.is_live[:, row_in_strip::tiles_in_strip]
            joined[:, : rows.shape[1]] |= rows
        return joined


LiveTiles = LiveStretches | LiveTable


def stretches_by_plane(stretches: Stretches, own_plane: Ints) -> Stretches:
    """Return a mask's stretches for all the planes of a plan, given the mask's own plane that serves each."""
    first = stretches.plane.searchsorted(own_plane)
    counts = stretches.plane.searchsorted(own_plane + 1) - first
    chosen = concat_ranges(first, counts)
    repeated = Stretches._make(field[chosen] for field in stretches)
    return repeated._replace(plane=np.arange(len(own_plane)).repeat(counts))
