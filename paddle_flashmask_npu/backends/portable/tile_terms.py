"""Each tile's mask, score terms and dropout pattern, built on the device."""

import numpy as np
import paddle
from paddle import Tensor

from ..._core.arrays import Ints
from ..._core.paddle_compat import Place
from ..._core.tensors import device_name, on_device
from ...masks.tiles import BLOCK
from ..contract import AttentionParams
from ..distant_rows import AlibiOrigins
from .tiling import Tile, cut


class TileTerms:
    """Everything that shapes one call's scores and weights, besides its queries and keys.

    Every tensor that a method takes or returns is, or broadcasts to, a tile's ``[batch, heads, rows, columns]``.
    With ``origins``, each row counts ALiBi's distances from its own.
    """

    def __init__(self, query: Tensor, params: AttentionParams, origins: AlibiOrigins | None) -> None:
        self._params = params
        self._origins = origins
        batch, queries, heads, _ = query.shape
        mask = params.mask
        positions = params.positions
        place = query.place
        device = device_name(place)

        # An upload waits for the device, so the mask and the positions keep theirs for later calls.
        self._starts, self._ends, self._local_rows = mask.derived(
            ("portable runs", device, heads),
            lambda: _upload(
                [_each_head(mask.starts, heads), _each_head(mask.ends, heads), np.arange(queries)], "int32", place
            ),
        )
        self._global_rows, self._global_columns, self._diagonal = positions.derived(
            ("portable", device),
            lambda: _upload([positions.rows, positions.columns, positions.diagonal], "int64", place),
        )
        if params.dropout is not None:
            self._batch_rows, self._global_heads = mask.derived(
                ("portable dropout", device, batch, heads, params.first_head),
                lambda: _upload([np.arange(batch), params.first_head + np.arange(heads)], "int64", place),
            )
        if params.block_mask is not None:
            self._block_mask = on_device(_each_head(params.block_mask, heads).astype(np.int32), place)

    def visible(self, tile: Tile) -> Tensor | None:
        """Return True for each pair that no mask, block mask or bias of ``-inf`` hides, or None if that is all."""
        visible = None
        if not tile.fully_visible:
            visible = self._inside_runs(tile)
            if self._params.block_mask is not None:
                visible = visible & self._inside_kept_blocks(tile)
        if self._params.bias is not None:
            # Adding -inf would not hide a score of NaN or +inf.
            allowed = tile.part_of(self._params.bias).astype("float32") != float("-inf")
            visible = allowed if visible is None else visible & allowed
        return visible

    def _inside_runs(self, tile: Tile) -> Tensor:
        """Return True where a row lies in one of a column's runs."""
        rows = self._local_rows[tile.rows.indices].unsqueeze(-1)
        # Both are [batch, heads, runs, columns].
        starts = cut(self._starts, tile.batch.indices, None, None, tile.columns.indices)
        ends = cut(self._ends, tile.batch.indices, None, None, tile.columns.indices)
        inside_any = None
        for run in range(starts.shape[2]):
            inside = (starts[:, :, run : run + 1] <= rows) & (rows < ends[:, :, run : run + 1])
            inside_any = inside if inside_any is None else inside_any | inside
        return inside_any

    def _inside_kept_blocks(self, tile: Tile) -> Tensor:
        """Return True where the block mask keeps a pair's block."""
        row_blocks = self._global_rows[tile.rows.indices] // BLOCK
        column_blocks = self._global_columns[tile.columns.indices] // BLOCK
        of_rows = paddle.gather(cut(self._block_mask, tile.batch.indices), row_blocks, axis=2)
        return paddle.gather(of_rows, column_blocks, axis=3) > 0

    def apply_softcap(self, scores: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return ``cap * tanh(scores / cap)`` and its derivative, or the same scores and None if there is no cap."""
        cap = self._params.softcap
        if cap is None:
            return scores, None
        squashed = paddle.tanh(scores / cap)
        return squashed * cap, 1 - squashed * squashed

    def add_bias_and_alibi(self, scores: Tensor, tile: Tile) -> Tensor:
        """Return a tile's float32 scores plus its bias and minus its ALiBi penalties, where the call has those."""
        if self._params.bias is not None:
            scores = scores + tile.part_of(self._params.bias).astype("float32")
        if self._params.alibi_slopes is not None:
            slopes = cut(self._params.alibi_slopes, tile.batch.indices).unsqueeze([2, 3])
            scores = scores - slopes * self._alibi_distances(tile)
        return scores

    def _alibi_distances(self, tile: Tile) -> Tensor:
        """Return what ALiBi's slopes multiply: each pair's distance or its root, less that of the row's origin."""
        offsets = self._diagonal[tile.rows.indices].unsqueeze(-1) - self._global_columns[tile.columns.indices]
        distances = offsets.astype("float32").abs()
        if self._origins is None:
            return distances.sqrt() if self._params.alibi_sqrt else distances

        origins = self._origins.distances[tile.batch.indices, :, tile.rows.indices].unsqueeze(-1)
        # Subtracting as integers keeps the result exact, however distant the keys are.
        excess = (paddle.maximum(offsets, -offsets) - origins.astype("int64")).astype("float32")
        if not self._params.alibi_sqrt:
            return excess
        # The difference of two roots would cancel, and this quotient equals it. Its divisor is 0 or at least 1.
        sum_of_roots = distances.sqrt() + origins.astype("float32").sqrt()
        return excess / sum_of_roots.clip(min=1.0)

    def dropout_factors(self, tile: Tile) -> Tensor | None:
        """Return 0 for each dropped weight and ``1 / (1 - probability)`` for each other, or None without dropout."""
        dropout = self._params.dropout
        if dropout is None:
            return None
        kept = dropout.kept(
            batch=self._batch_rows[tile.batch.indices].reshape([-1, 1, 1, 1]),
            head=self._global_heads.reshape([1, -1, 1, 1]),
            row=self._global_rows[tile.rows.indices].reshape([1, 1, -1, 1]),
            column=self._global_columns[tile.columns.indices].reshape([1, 1, 1, -1]),
        )
        return kept.astype("float32") * (1 / (1 - dropout.probability))


def _upload(arrays: list[Ints], dtype: str, place: Place) -> list[Tensor]:
    return [paddle.to_tensor(np.array(array, dtype), place=place) for array in arrays]


def _each_head(array: Ints, heads: int) -> Ints:
    """Repeat a ``[batch, n, ...]`` array to ``heads`` heads, unless ``n`` is 1 and so broadcasts."""
    return array if array.shape[1] == 1 else array.repeat(heads // array.shape[1], axis=1)
