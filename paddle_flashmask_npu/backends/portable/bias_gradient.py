"""The bias's gradient: the scores' gradient, summed over the axes along which the bias broadcasts.

One entry of a bias can serve millions of scores, and the error of a plain float32 sum grows with its length. Not every
device has float64, so a tile is summed pairwise, and the tiles are added up by Kahan's method.
"""

import paddle
from paddle import Tensor

from ..._core.paddle_compat import full
from .tiling import Chunk, Tile, Tiling

_LONGEST_PLAIN_SUM = 512


class BiasGradient:
    """Collects the gradient of a ``[batch or 1, heads or 1, queries or 1, keys or 1]`` bias, one tile at a time."""

    def __init__(self, bias: Tensor, tiling: Tiling) -> None:
        batch, heads, queries, keys = bias.shape
        self._broadcast_axes = [axis for axis, size in enumerate(bias.shape) if size == 1]

        # There is one sum for each tile of the bias itself, which has a single chunk on an axis that broadcasts.
        single = [Chunk(number=0, indices=slice(0, 1))]
        self._batches = single if batch == 1 else tiling.batches
        self._rows = single if queries == 1 else tiling.rows
        self._columns = single if keys == 1 else tiling.columns
        self._sums = {
            (batch_rows.number, rows.number, columns.number): _KahanSum(
                full([batch_rows.size, heads, rows.size, columns.size], 0, paddle.float32, bias.place)
            )
            for batch_rows in self._batches
            for rows in self._rows
            for columns in self._columns
        }

    def add(self, grad_scores: Tensor, tile: Tile) -> None:
        """Add the gradient of one tile's ``[batch, heads, rows, columns]`` scores."""
        for axis in self._broadcast_axes:
            grad_scores = _pairwise_sum(grad_scores, axis)
        batch = 0 if 0 in self._broadcast_axes else tile.batch.number
        rows = 0 if 2 in self._broadcast_axes else tile.rows.number
        columns = 0 if 3 in self._broadcast_axes else tile.columns.number
        self._sums[batch, rows, columns].add(grad_scores)

    def total(self) -> Tensor:
        """Return the gradient, as float32 in the bias's shape."""

        def join_columns(batch: Chunk, rows: Chunk) -> Tensor:
            sums = [self._sums[batch.number, rows.number, columns.number].total for columns in self._columns]
            return paddle.concat(sums, axis=3)

        def join_rows(batch: Chunk) -> Tensor:
            return paddle.concat([join_columns(batch, rows) for rows in self._rows], axis=2)

        return paddle.concat([join_rows(batch) for batch in self._batches], axis=0)


class _KahanSum:
    """A running sum that carries each addition's rounding error into the next, so that the errors don't pile up."""

    def __init__(self, zeros: Tensor) -> None:
        self.total = zeros
        self._excess = zeros  # How far rounding has put the total above the true sum.

    def add(self, term: Tensor) -> None:
        corrected = term - self._excess
        total = self.total + corrected
        self._excess = (total - self.total) - corrected
        self.total = total


def _pairwise_sum(terms: Tensor, axis: int) -> Tensor:
    """Sum along an axis, which is kept. A long one is halved first, since Paddle may add in a single chain."""
    length = terms.shape[axis]
    if length <= _LONGEST_PLAIN_SUM:
        return terms.sum(axis=axis, keepdim=True)
    first, second = paddle.split(terms, [length // 2, length - length // 2], axis)
    return _pairwise_sum(first, axis) + _pairwise_sum(second, axis)
