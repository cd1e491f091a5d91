"""Cutting the whole attention's score terms down to one rank's heads and one block."""

import numpy as np
import paddle
from paddle import Tensor

from ..._core.paddle_compat import full
from ..._core.rows import RowIndex
from ..._core.slices import add_at, narrow
from ..._core.tensors import cast
from ..._dispatch.gradient_rules import learns_row_bias, row_bias_gradient
from ...backends.contract import AttentionParams
from .heads import HeadShare
from .itinerary import Block


class Terms:
    """The score terms of a team's ``rows`` and a member's heads, for one pass. It also sums the bias's gradient."""

    def __init__(self, whole: AttentionParams, rows: RowIndex, share: HeadShare) -> None:
        self._share = share
        self.heads = RowIndex(np.arange(share.query.start, share.query.stop), share.total)
        self._bias_cuts = [] if whole.bias is None else _cuts(whole.bias, {1: self.heads, 2: rows})
        self._bias_gradient: Tensor | None = None
        bias, slopes, blocks = whole.bias, whole.alibi_slopes, whole.block_mask
        for axis, selection in self._bias_cuts:
            bias = selection.take(bias, axis)
        if 0 < len(self.heads) < share.total:
            slopes = None if slopes is None else self.heads.take(slopes, 1).contiguous()
            blocks = None if blocks is None else np.ascontiguousarray(blocks[:, share.entries(blocks.shape[1])])
        first_head = whole.first_head + share.query.start
        self._own = whole._replace(bias=bias, alibi_slopes=slopes, block_mask=blocks, first_head=first_head)
        if learns_row_bias(whole):
            self._own = self._own._replace(bias_needs_grad=False)

    def of(self, block: Block) -> AttentionParams:
        mask, bias = block.mask, self._own.bias
        if mask.shape[1] > 1 and len(self.heads) < self._share.total:
            entries = tuple(self._share.entries(mask.shape[1]).tolist())
            mask = mask.derived(("heads", entries), lambda: block.mask.slice(heads=entries))
        if bias is not None:
            bias = narrow(bias, 2, self._bias_rows(block))
            bias = block.columns.take(bias, 3) if bias.shape[3] > 1 else bias
        return self._own._replace(mask=mask, positions=block.positions, bias=bias)

    def add_bias_gradient(self, block: Block, gradient: Tensor | None) -> None:
        bias = self._own.bias
        if bias is None or gradient is None:
            return
        if self._bias_gradient is None:
            self._bias_gradient = full(bias.shape, 0, paddle.float32, bias.place)
        gradient = block.columns.spread(gradient, 3) if bias.shape[3] > 1 else gradient
        self._bias_gradient = add_at(self._bias_gradient, 2, self._bias_rows(block), gradient)

    def set_row_bias_gradient(self, sink: Tensor | None, out: Tensor, lse: Tensor, grad_out: Tensor) -> None:
        """In place of the blocks' gradients, where `learns_row_bias`. The sink is that of the member's heads."""
        self._bias_gradient = row_bias_gradient(self._own.bias, sink, out, lse, grad_out)

    def bias_gradient(self, bias: Tensor) -> Tensor:
        """This rank's share of the whole bias's gradient, with zeros for other ranks' rows and heads."""
        if self._bias_gradient is None:
            return full(bias.shape, 0, bias.dtype, bias.place)
        gradient = cast(self._bias_gradient, bias.dtype)
        for axis, selection in reversed(self._bias_cuts):
            gradient = selection.spread(gradient, axis)
        return gradient

    def _bias_rows(self, block: Block) -> slice:
        return block.rows if any(axis == 2 for axis, _ in self._bias_cuts) else slice(0, 1)


def _cuts(bias: Tensor, selections: dict[int, RowIndex]) -> list[tuple[int, RowIndex]]:
    """The selections along which the bias doesn't broadcast."""
    return [(axis, selection) for axis, selection in selections.items() if bias.shape[axis] > 1]
