"""Cutting one call into tiles, and finding those that hold a visible pair. This part runs on the host."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from paddle import Tensor

from ...masks import FlashMask
from ...masks.tiles import TileTable, block_mask_tiles, common_planes, live_tiles
from ..contract import AttentionParams

TILE_SIDES = (512, 256, 128, 64)
MAX_TILE_SCORES = 2**20
"""The most scores that a tile holds over its batch rows and heads, unless it is already the smallest."""


class Chunk(NamedTuple):
    """Neighbouring batch rows, query rows or keys, and the chunk's number along its axis."""

    number: int
    indices: slice

    @property
    def size(self) -> int:
        return int(self.indices.stop - self.indices.start)


class Tile(NamedTuple):
    """The scores of some batch rows, query rows and keys, in every head: ``[batch, heads, rows, columns]``."""

    batch: Chunk
    rows: Chunk
    columns: Chunk
    fully_visible: bool
    """Whether neither the mask nor the block mask hides any of its pairs."""

    def part_of(self, tensor: Tensor) -> Tensor:
        """Return this tile of a tensor that broadcasts to ``[batch, heads, queries, keys]``."""
        return cut(tensor, self.batch.indices, None, self.rows.indices, self.columns.indices)


def cut(tensor: Tensor, *slices: slice | None) -> Tensor:
    """Slice a tensor's leading axes, except those given None and those of size 1, which broadcast."""
    indices = [
        slice(None) if wanted is None or size == 1 else wanted
        for wanted, size in zip(slices, tensor.shape, strict=False)
    ]
    return tensor[tuple(indices)]


class Tiling:
    """The tiles of one call.

    Attributes:
        side: The rows, and the keys, in a tile. It is one of `TILE_SIDES`.
        batches: The batch rows that are worked on together: all of them if they share a mask, or else one at a time.
        rows: The query rows, in chunks of that size.
        columns: The keys, in chunks of the same size.
    """

    def __init__(self, query: Tensor, params: AttentionParams) -> None:
        mask = params.mask
        batch, _, heads, _ = query.shape
        batch_chunk = batch if mask.shape[0] == 1 else 1
        sides_that_fit = [side for side in TILE_SIDES if batch_chunk * heads * side**2 <= MAX_TILE_SCORES]
        side = max(sides_that_fit, default=min(TILE_SIDES))
        self.side = side
        self.batches = _chunks(batch, batch_chunk)
        self.rows = _chunks(mask.num_queries, side)
        self.columns = _chunks(mask.num_keys, side)

        if params.block_mask is None:
            self._live = mask.derived(("portable tiles", side), lambda: _live_columns(mask, side, kept=None))
        else:
            kept = block_mask_tiles(params.block_mask, params.positions.rows, params.positions.columns, side, side)
            self._live = _live_columns(mask, side, kept)

    def live_tiles(self, batch: Chunk, rows: Chunk) -> Iterator[Tile]:
        """Yield the tiles of these batch rows and query rows that hold a visible pair."""
        for column, fully_visible in self._live.get((batch.number, rows.number), {}).items():
            yield Tile(batch=batch, rows=rows, columns=self.columns[column], fully_visible=fully_visible)


def _chunks(length: int, size: int) -> list[Chunk]:
    """Cut ``range(length)`` into chunks of ``size``. The last may be shorter."""
    starts = range(0, length, size)
    return [Chunk(number=i, indices=slice(start, min(start + size, length))) for i, start in enumerate(starts)]


def _live_columns(mask: FlashMask, side: int, kept: TileTable | None) -> dict[tuple[int, int], dict[int, bool]]:
    """Map each chunk of the batch and chunk of rows to its live chunks of keys, and to whether each is fully visible.

    One tile here covers every head, and every batch row if they share the mask. It is live if it is live in any of
    them, and fully visible if it is so in all. A causal mask of four tokens in tiles of two gives
    ``{(0, 0): {0: False}, (0, 1): {0: True, 1: False}}``. ``kept`` is the block mask as tiles, if there is one.
    """
    batch_shares_mask = mask.shape[0] == 1
    batch, heads = common_planes(mask.shape, kept)
    planes_in_tile = batch * heads if batch_shares_mask else heads

    tiles = live_tiles(mask, side, side, kept)
    fields = (tiles.batch.tolist(), tiles.row.tolist(), tiles.column.tolist(), tiles.whole.tolist())
    fully_visible_planes: dict[tuple[int, int], Counter[int]] = defaultdict(Counter)
    for batch_row, row, column, fully_visible in zip(*fields, strict=True):
        batch_chunk = 0 if batch_shares_mask else batch_row
        fully_visible_planes[batch_chunk, row][column] += fully_visible
    return {
        row_of_tiles: {column: count == planes_in_tile for column, count in counts.items()}
        for row_of_tiles, counts in fully_visible_planes.items()
    }
