"""Changing tensors between the caller's layout and the one that a plan's calls read."""

import math

from einops import rearrange
from paddle import Tensor

from ..._core.rows import RowIndex
from ..._core.slices import narrow, pad
from .planning import CallPlan


class Folding:
    """Folds ``[batch, length, heads, dim]`` into a plan's ``[tokens, heads of one plane, dim]``, and back.

    A plane is one batch row's group of heads that share a mask. Planes lie end to end on the token axis, so that one
    call can serve many. With 2 batch rows, 5 tokens, and 4 heads in 2 groups, ``[2, 5, 4, dim]`` becomes
    ``[20, 2, dim]``.

    All dims are padded to the largest, because CANN 8.0 needs them equal and no symbol tells it from later releases.
    """

    def __init__(self, plan: CallPlan, query: Tensor, key: Tensor, value: Tensor) -> None:
        self._batch = query.shape[0]
        self._head_groups = plan.head_groups
        self._kv_heads = key.shape[2]
        self._dim = max(key.shape[3], value.shape[3])
        # Where planes share a key head, each needs a copy of it.
        self._kv_copies = math.lcm(plan.head_groups, self._kv_heads) // self._kv_heads
        self._to_sorted = None
        self._from_sorted = None
        order = plan.column_order
        if order is not None:
            self._to_sorted = plan.derived("to sorted", lambda: RowIndex(order, len(order)))
            self._from_sorted = plan.derived("from sorted", lambda: RowIndex(order.argsort(), len(order)))

    def fold_rows(self, tensor: Tensor) -> Tensor:
        """Fold the query, the output or the output's gradient."""
        tensor = pad(tensor, axis=3, size=self._dim)
        if self._head_groups == 1:
            return tensor.reshape([-1, *tensor.shape[2:]])
        pattern = "batch length (groups heads) dim -> (batch groups length) heads dim"
        return rearrange(tensor, pattern, groups=self._head_groups)

    def fold_columns(self, tensor: Tensor) -> Tensor:
        """Fold the key or the value. This also sorts the tokens by position, and copies heads that planes share."""
        if self._to_sorted is not None:
            tensor = self._to_sorted.take(tensor, axis=1)
        if self._kv_copies > 1:
            batch, keys, kv_heads, dim = tensor.shape
            copies = tensor.unsqueeze(3).expand([batch, keys, kv_heads, self._kv_copies, dim])
            tensor = copies.reshape([batch, keys, -1, dim])
        return self.fold_rows(tensor)

    def fold_lse(self, lse: Tensor) -> Tensor:
        """Fold ``[batch, heads, queries]`` into ``[tokens, heads of one plane]``."""
        return rearrange(lse, "batch (groups heads) length -> (batch groups length) heads", groups=self._head_groups)

    def fold_slopes(self, slopes: Tensor) -> Tensor:
        """Fold ``[batch or 1, heads]`` slopes into ``[planes, heads of one plane]``, or ``[heads]`` for all planes."""
        slope_rows, heads = slopes.shape
        if slope_rows == 1 and self._head_groups == 1:
            return slopes.reshape([heads])
        return slopes.expand([self._batch, heads]).reshape([-1, heads // self._head_groups])

    def unfold_rows(self, tokens: Tensor, dim: int) -> Tensor:
        """Unfold the output or the query's gradient into ``[batch, length, heads, dim]``, without the padded dims."""
        tokens = narrow(tokens, axis=2, rows=slice(0, dim))
        if self._head_groups == 1:
            return tokens.reshape([self._batch, -1, *tokens.shape[1:]])
        pattern = "(batch groups length) heads dim -> batch length (groups heads) dim"
        return rearrange(tokens, pattern, batch=self._batch, groups=self._head_groups)

    def unfold_columns(self, grads: Tensor, dim: int) -> Tensor:
        """Unfold the key's or the value's gradient. This also sums the copies of a head, and restores the order."""
        grads = self.unfold_rows(grads, dim)
        if self._kv_copies > 1:
            copies = grads.astype("float32").reshape([self._batch, -1, self._kv_heads, self._kv_copies, dim])
            grads = copies.sum(axis=3)
        return grads if self._from_sorted is None else self._from_sorted.take(grads, axis=1)

    def unfold_lse(self, lse: Tensor) -> Tensor:
        """Unfold ``[tokens, heads of one plane]`` into ``[batch, heads, queries]``."""
        pattern = "(batch groups length) heads -> batch (groups heads) length"
        return rearrange(lse, pattern, batch=self._batch, groups=self._head_groups).contiguous()
