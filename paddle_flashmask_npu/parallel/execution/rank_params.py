"""Cutting the parameters of the whole attention down to one rank's heads, and then to one block."""

import numpy as np
import paddle
from paddle import Tensor

from ..._core.paddle_compat import full
from ..._core.rows import RowIndex
from ..._core.slices import add_at, narrow
from ..._dispatch.gradient_rules import backend_params
from ...backends.contract import AttentionParams
from .heads import HeadShare
from .rank_schedule import Block


class RankParams:
    """The parameters for the queries that one rank computes: its Ulysses group's tokens, with its own heads.

    A bias is ``[batch, heads, queries, keys]``. An axis of size 1 is broadcast, and so is never cut.

    Attributes:
        heads: This rank's query heads, among all.
        bias: The bias for those heads and queries, over all keys of the sequence, or None.
    """

    def __init__(self, sequence_params: AttentionParams, group_tokens: RowIndex, share: HeadShare) -> None:
        self._share = share
        self.heads = RowIndex(np.arange(share.query.start, share.query.stop), share.total_heads)

        self.bias = sequence_params.bias
        self._bias_cuts: dict[int, RowIndex] = {}  # By axis.
        for axis, index in ((1, self.heads), (2, group_tokens)):
            if self.bias is not None and self.bias.shape[axis] > 1:
                self._bias_cuts[axis] = index
                self.bias = index.take(self.bias, axis)

        slopes = sequence_params.alibi_slopes
        block_mask = sequence_params.block_mask
        if 0 < len(self.heads) < share.total_heads:
            if slopes is not None:
                slopes = self.heads.take(slopes, 1).contiguous()
            if block_mask is not None:
                block_mask = np.ascontiguousarray(block_mask[:, share.entries(block_mask.shape[1])])
        self._params = backend_params(sequence_params)._replace(
            alibi_slopes=slopes, block_mask=block_mask, first_head=sequence_params.first_head + share.query.start
        )

    def for_block(self, block: Block) -> AttentionParams:
        """Return the parameters for a backend's call on one block."""
        mask = block.mask
        mask_heads = mask.shape[1]
        if mask_heads > 1 and len(self.heads) < self._share.total_heads:
            own_heads = tuple(self._share.entries(mask_heads).tolist())
            mask = mask.derived(("heads", own_heads), lambda: block.mask.slice(heads=own_heads))
        bias = self.bias
        if bias is not None:
            bias = narrow(bias, 2, self._bias_rows(block))
            if bias.shape[3] > 1:
                bias = block.keys_in_sequence.take(bias, 3)
        return self._params._replace(mask=mask, positions=block.positions, bias=bias)

    def add_bias_gradient(self, total: Tensor | None, block: Block, block_gradient: Tensor | None) -> Tensor | None:
        """Return ``total``, the float32 gradient of `bias` so far or None, with one block's gradient added."""
        if self.bias is None or block_gradient is None:
            return total
        if total is None:
            total = full(self.bias.shape, 0, paddle.float32, self.bias.place)
        if self.bias.shape[3] > 1:
            block_gradient = block.keys_in_sequence.spread(block_gradient, 3)
        return add_at(total, 2, self._bias_rows(block), block_gradient)

    def spread_bias_gradient(self, gradient: Tensor) -> Tensor:
        """Return a gradient of `bias` in the shape of the uncut bias, with zeros for other ranks' heads and queries."""
        for axis, index in reversed(self._bias_cuts.items()):
            gradient = index.spread(gradient, axis)
        return gradient

    def _bias_rows(self, block: Block) -> slice:
        """Return the block's part of the query axis of `bias`, which is all of it if that axis is broadcast."""
        return block.rows if 2 in self._bias_cuts else slice(0, 1)
