"""The live tiles of one call, and each tile's mask, score terms and dropout pattern, built on the device."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ..._core.tensors import on_device
from ...masks import FlashMask
from ...masks.tiles import BLOCK, live_tiles
from ..contract import AttentionParams
from ..distant_rows import AlibiOrigins

TILE_CELLS = 2**20
"""The most scores that a tile holds over its batch rows and heads, unless it is already the smallest."""
TILE_SIDES = (512, 256, 128, 64)


class Tile(NamedTuple):
    batch: slice
    rows: slice
    columns: slice
    whole: bool


def cut(tensor: Tensor, *spans: slice | None) -> Tensor:
    """Slice the leading axes, except those of size 1, which broadcast."""
    return tensor[tuple(s if s and size > 1 else slice(None) for s, size in zip(spans, tensor.shape, strict=False))]


class Tiling:
    """Batch rows that share a mask are worked on together, as one of the ``batches``."""

    def __init__(self, query: Tensor, params: AttentionParams, origins: AlibiOrigins | None = None) -> None:
        self._origins = origins
        mask, positions, place = params.mask, params.positions, query.place
        batch, _, heads, _ = query.shape
        together = batch if mask.shape[0] == 1 else 1
        side = next((side for side in TILE_SIDES if together * heads * side**2 <= TILE_CELLS), TILE_SIDES[-1])
        self.batches, self.rows = spans(batch, together), spans(mask.num_queries, side)
        self.columns = spans(mask.num_keys, side)
        self._params = params
        self._live = mask.derived(("portable tiles", side), lambda: _live_columns(mask, side))

        def upload(array: Any, dtype: str) -> Tensor:
            return paddle.to_tensor(np.array(array, dtype), place=place)

        self._starts, self._ends, self._local_rows = mask.derived(
            ("portable runs", str(place), heads),
            lambda: [
                upload(array, "int32")
                for array in (_each_head(mask.starts, heads), _each_head(mask.ends, heads), np.arange(mask.num_queries))
            ],
        )
        self._global_rows, self._global_columns, self._diagonal = positions.derived(
            ("portable", str(place)),
            lambda: [upload(array, "int64") for array in (positions.rows, positions.columns, positions.diagonal)],
        )
        if params.dropout is not None:
            self._global_batch, self._global_heads = mask.derived(
                ("portable dropout", str(place), batch, heads, params.first_head),
                lambda: [upload(np.arange(batch), "int64"), upload(np.arange(heads) + params.first_head, "int64")],
            )
        if params.block_mask is not None:
            self._blocks = on_device(_each_head(params.block_mask, heads).astype(np.int32), place)

    def strip(self, batch: int, row: int) -> Iterator[tuple[int, Tile]]:
        """The live tiles of ``self.batches[batch]`` and ``self.rows[row]``, each with its number in ``columns``."""
        for column, whole in self._live.get((batch, row), {}).items():
            tile = Tile(self.batches[batch], self.rows[row], self.columns[column], whole)
            if self._params.block_mask is None:
                yield column, tile
                continue
            blocks = self._blocks_of(tile, self._params.block_mask)
            if blocks.any():
                yield column, tile._replace(whole=whole and bool(blocks.all()))

    def _blocks_of(self, tile: Tile, block_mask: np.ndarray) -> np.ndarray:
        positions = self._params.positions
        rows, columns = (np.unique(at // BLOCK) for at in (positions.rows[tile.rows], positions.columns[tile.columns]))
        return block_mask[tile.batch if len(block_mask) > 1 else slice(None)][:, :, rows[:, None], columns]

    def visible(self, tile: Tile) -> Tensor | None:
        """Booleans that broadcast to ``[batch, heads, rows, columns]``, or None if all are True."""
        visible = self._unmasked(tile)
        if self._params.bias is None:
            return visible
        # Adding -inf would not hide a score of NaN or +inf.
        bias = cut(self._params.bias, tile.batch, None, tile.rows, tile.columns).astype("float32")
        allowed = bias != float("-inf")
        return allowed if visible is None else visible & allowed

    def _unmasked(self, tile: Tile) -> Tensor | None:
        if tile.whole:
            return None
        rows = self._local_rows[tile.rows].unsqueeze(-1)
        starts, ends = (cut(bounds, tile.batch, None, None, tile.columns) for bounds in (self._starts, self._ends))
        visible = None
        for run in range(starts.shape[2]):
            inside = (starts[:, :, run : run + 1] <= rows) & (rows < ends[:, :, run : run + 1])
            visible = inside if visible is None else visible | inside
        if self._params.block_mask is not None:
            blocks = paddle.gather(cut(self._blocks, tile.batch), self._global_rows[tile.rows] // BLOCK, axis=2)
            visible = visible & (paddle.gather(blocks, self._global_columns[tile.columns] // BLOCK, axis=3) > 0)
        return visible

    def with_added_terms(self, logits: Tensor, tile: Tile) -> Tensor:
        """Add the bias and ALiBi to float32 ``[batch, heads, rows, columns]``."""
        bias, slopes = self._params.bias, self._params.alibi_slopes
        if bias is not None:
            logits = logits + cut(bias, tile.batch, None, tile.rows, tile.columns).astype("float32")
        if slopes is not None:
            offsets = self._diagonal[tile.rows].unsqueeze(-1) - self._global_columns[tile.columns]
            distance = offsets.astype("float32").abs()
            distance = distance.sqrt() if self._params.alibi_sqrt else distance
            if self._origins is not None:
                origins = self._origins.distances[tile.batch, :, tile.rows].unsqueeze(-1)
                excess = (paddle.maximum(offsets, -offsets) - origins.astype("int64")).astype("float32")
                roots = distance + origins.astype("float32").sqrt()
                distance = excess / roots.clip(min=1.0) if self._params.alibi_sqrt else excess
            logits = logits - cut(slopes, tile.batch).unsqueeze([2, 3]) * distance
        return logits

    def dropout_factors(self, tile: Tile) -> Tensor | None:
        """float32 ``[batch, heads, rows, columns]``: 0 where dropped, and ``1 / (1 - probability)`` elsewhere."""
        dropout = self._params.dropout
        if dropout is None:
            return None
        kept = dropout.kept(
            self._global_batch[tile.batch].reshape([-1, 1, 1, 1]),
            self._global_heads.reshape([1, -1, 1, 1]),
            self._global_rows[tile.rows].reshape([1, 1, -1, 1]),
            self._global_columns[tile.columns].reshape([1, 1, 1, -1]),
        )
        return kept.astype("float32") * (1 / (1 - dropout.probability))


def spans(length: int, step: int) -> list[slice]:
    step = max(step, 1)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def _each_head(array: np.ndarray, heads: int) -> np.ndarray:
    return array if array.shape[1] == 1 else array.repeat(heads // array.shape[1], axis=1)


def _live_columns(mask: FlashMask, side: int) -> dict[tuple[int, int], dict[int, bool]]:
    """For each batch row and row of tiles: the tiles live in any head, and whether each is whole in all heads."""
    tiles = live_tiles(mask, side, side)
    whole_heads: dict[tuple[int, int], dict[int, int]] = defaultdict(lambda: defaultdict(int))
    for batch, _, row, column, whole in zip(*(field.tolist() for field in tiles), strict=True):
        whole_heads[batch, row][column] += whole
    return {
        strip: {column: count == mask.shape[1] for column, count in counts.items()}
        for strip, counts in whole_heads.items()
    }
