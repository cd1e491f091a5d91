"""Each tile's mask, score terms and dropout pattern, built on the device."""

import numpy as np
import paddle
from paddle import Tensor

from ..._core.tensors import device_name, on_device
from ...masks.tiles import BLOCK
from ..contract import AttentionParams
from ..distant_rows import AlibiOrigins
from .device_mask import each_head, mask_on_device, upload
from .tiling import Tile, cut


class TileTerms:
    """Everything that shapes one call's scores and weights, besides its queries and keys.

    Every tensor that a method takes or returns is, or broadcasts to, a tile's ``[batch, heads, rows, columns]``.
    ``side`` is the tiles' size. With ``origins``, each row counts ALiBi's distances from its own.
    """

    def __init__(self, query: Tensor, params: AttentionParams, side: int, origins: AlibiOrigins | None) -> None:
        self._params = params
        self._origins = origins
        batch, _, heads, _ = query.shape
        mask = params.mask
        positions = params.positions
        place = query.place
        device = device_name(place)

        # An upload waits for the device, so the mask and the positions keep theirs for later calls.
        self._mask = mask_on_device(mask, heads, side, place)
        self._global_rows, self._global_columns, self._diagonal = positions.derived(
            ("portable", device),
            lambda: [
                upload(array, "int64", place) for array in (positions.rows, positions.columns, positions.diagonal)
            ],
        )
        if params.dropout is not None:
            self._batch_rows, self._global_heads = mask.derived(
                ("portable dropout", device, batch, heads, params.first_head),
                lambda: [
                    upload(array, "int64", place) for array in (np.arange(batch), params.first_head + np.arange(heads))
                ],
            )
        if params.block_mask is not None:
            self._block_mask = on_device(each_head(params.block_mask, heads).astype(np.int32), place)

    def visible(self, tile: Tile) -> Tensor | None:
        """Return True for each pair that no mask, block mask or bias of ``-inf`` hides, or None if that is all."""
        visible = None
        if not tile.fully_visible:
            visible = self._mask.visible(tile)
            if self._params.block_mask is not None:
                visible = visible & self._inside_kept_blocks(tile)
        if self._params.bias is not None:
            # Adding -inf would not hide a score of NaN or +inf.
            allowed = tile.part_of(self._params.bias).astype("float32") != float("-inf")
            visible = allowed if visible is None else visible & allowed
        return visible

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
