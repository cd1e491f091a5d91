"""A mask on the device, in the form that gives a tile's visible pairs in the fewest operations.

Both classes return booleans that broadcast to a tile's ``[batch, heads, rows, columns]``.
"""

import numpy as np
import paddle
from paddle import Tensor

from ..._core.arrays import Ints, ceil_div
from ..._core.paddle_compat import Place
from ..._core.tensors import device_name
from ...masks import FlashMask
from ...masks.intervals import FEW_RUNS
from ...masks.tile_bits import WHOLE_TILE, WORD_BITS
from ...masks.tile_list import list_tiles
from .tiling import Tile, cut


def mask_on_device(mask: FlashMask, heads: int, side: int, place: Place) -> "RunBounds | TilePatterns":
    """Return the mask for a call with this many query heads and this tile side. It is uploaded once."""
    if mask.max_runs <= FEW_RUNS:
        return mask.derived(("portable runs", device_name(place), heads), lambda: RunBounds(mask, heads, place))
    key = ("portable patterns", device_name(place), heads, side)
    return mask.derived(key, lambda: TilePatterns(mask, heads, side, place))


class RunBounds:
    """A mask of few runs, which compares a tile's rows with each run's start and end."""

    def __init__(self, mask: FlashMask, heads: int, place: Place) -> None:
        self._starts = upload(each_head(mask.starts, heads), "int32", place)
        self._ends = upload(each_head(mask.ends, heads), "int32", place)
        self._rows = upload(np.arange(mask.num_queries), "int32", place)

    def visible(self, tile: Tile) -> Tensor:
        """Return True where a row lies in one of a column's runs."""
        rows = self._rows[tile.rows.indices].unsqueeze(-1)
        # Both are [batch, heads, runs, columns].
        starts = cut(self._starts, tile.batch.indices, None, None, tile.columns.indices)
        ends = cut(self._ends, tile.batch.indices, None, None, tile.columns.indices)
        inside_any = (starts[:, :, :1] <= rows) & (rows < ends[:, :, :1])
        for run in range(1, starts.shape[2]):
            inside_any = inside_any | ((starts[:, :, run : run + 1] <= rows) & (rows < ends[:, :, run : run + 1]))
        return inside_any


class TilePatterns:
    """A mask of many runs, which looks up a tile's bits in the table of `masks.tile_list`."""

    def __init__(self, mask: FlashMask, heads: int, side: int, place: Place) -> None:
        tiles = list_tiles(mask, side, side)
        mask_batch, mask_heads = tiles.planes

        # A tile here covers all heads, so it also needs patterns for the heads in which it is hidden or whole.
        hidden = len(tiles.bits)
        whole = hidden + 1
        zeros = np.zeros((1, *tiles.bits.shape[1:]), np.uint32)
        bits = np.concatenate([tiles.bits, zeros, ~zeros])
        self._bits = upload(bits.swapaxes(1, 2).view(np.int32), "int32", place)
        self._bit_of_row = upload((2 ** np.arange(WORD_BITS)).astype(np.uint32).view(np.int32)[:, None], "int32", place)

        self._grid = (mask_batch, ceil_div(mask.num_queries, side), ceil_div(mask.num_keys, side))
        strip = np.arange(len(tiles.first) - 1).repeat(np.diff(tiles.first))
        batch_row, head, row = np.unravel_index(strip, (mask_batch, mask_heads, self._grid[1]))
        tile_numbers = np.ravel_multi_index((batch_row, row, tiles.tile), self._grid)
        self._live_tiles, slot = np.unique(tile_numbers, return_inverse=True)
        patterns = np.full((len(self._live_tiles), mask_heads), hidden)
        patterns[slot, head] = np.where(tiles.pattern == WHOLE_TILE, whole, tiles.pattern)
        self._patterns = upload(each_head(patterns, heads), "int32", place)

    def visible(self, tile: Tile) -> Tensor:
        """Return True where the bit of a pair is set. The tile must be live."""
        number = np.ravel_multi_index((tile.batch.number, tile.rows.number, tile.columns.number), self._grid)
        patterns = self._patterns[int(self._live_tiles.searchsorted(number))]
        words = paddle.gather(self._bits, patterns).unsqueeze(2)  # [heads, words, 1, side]
        heads, _, _, side = words.shape
        visible = ((words & self._bit_of_row) != 0).reshape([1, heads, -1, side])
        return visible[:, :, : tile.rows.size, : tile.columns.size]


def upload(array: Ints, dtype: str, place: Place) -> Tensor:
    return paddle.to_tensor(np.array(array, dtype, order="C"), place=place)


def each_head(array: Ints, heads: int) -> Ints:
    """Repeat a ``[batch, n, ...]`` array to ``heads`` heads, unless ``n`` is 1 and so broadcasts."""
    return array if array.shape[1] == 1 else array.repeat(heads // array.shape[1], axis=1)
