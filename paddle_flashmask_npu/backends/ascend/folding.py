"""Changing tensors between the caller's layout and the one that a plan's calls read."""

import math

from paddle import Tensor

from ..._core.slices import pad
from . import aclnn, movement, operator
from .planning import CallPlan
from .tables import tables_of
from .views import View


def takes_dims_unpadded(dim: int, value_dim: int) -> bool:
    """Return whether the operator takes a value dim that differs from the key dim. CANN 8.0 needs them equal."""
    return (dim, value_dim) == operator.UNEQUAL_DIMS and aclnn.has(*operator.PACKED_BY_TOKEN)


class Folding:
    """Folds ``[batch, length, heads, dim]`` into a plan's ``[tokens, heads of one plane, dim]``, and back.

    A plane is one batch row's group of heads that share a mask. Planes lie end to end on the token axis, so that one
    call can serve many. With 2 batch rows, 5 tokens, and 4 heads in 2 groups, ``[2, 5, 4, dim]`` becomes
    ``[20, 2, dim]``. Where all heads share a mask, folding is a reshape.

    The smaller of the key dim and the value dim is padded to the larger, unless the operator takes them as they are.
    """

    def __init__(self, plan: CallPlan, key: Tensor, value: Tensor) -> None:
        self._plan = plan
        self._batch = plan.options.batch
        self._head_groups = plan.head_groups
        self._kv_heads = key.shape[2]
        dims = (key.shape[3], value.shape[3])
        self._least_dim = min(dims) if takes_dims_unpadded(*dims) else max(dims)
        # Where planes share a key head, each needs a copy of it.
        self._kv_copies = math.lcm(plan.head_groups, self._kv_heads) // self._kv_heads

    def fold_rows(self, tensor: Tensor) -> Tensor:
        """Fold the query, the output or the output's gradient."""
        tensor = movement.as_tensor(tensor)
        if tensor.shape[3] < self._least_dim:
            tensor = pad(tensor, axis=3, size=self._least_dim)
        batch, length, heads, dim = tensor.shape
        heads_in_plane = heads // self._head_groups
        if self._head_groups > 1:
            by_group = View.of(tensor).reshape([batch, length, self._head_groups, heads_in_plane, dim])
            tensor = movement.as_tensor(by_group.transpose([0, 2, 1, 3, 4]))
        return tensor.reshape([-1, heads_in_plane, dim])

    def fold_columns(self, tensor: Tensor) -> Tensor:
        """Fold the key or the value. This also sorts the tokens by position, and copies heads that planes share."""
        tensor = self._reordered(tensor, "to sorted")
        if self._kv_copies > 1:
            batch, keys, kv_heads, dim = tensor.shape
            single = View.of(movement.as_tensor(tensor)).reshape([batch, keys, kv_heads, 1, dim])
            copies = movement.copy(single.expand([batch, keys, kv_heads, self._kv_copies, dim]))
            tensor = copies.reshape([batch, keys, -1, dim])
        return self.fold_rows(tensor)

    def fold_lse(self, lse: Tensor) -> Tensor:
        """Fold a contiguous ``[batch, heads, queries]`` into ``[tokens, heads of one plane]``."""
        heads = self._plan.heads_in_plane
        by_plane = View.of(lse).reshape([self._plan.planes, heads, lse.shape[2]])
        return movement.as_tensor(by_plane.transpose([0, 2, 1])).reshape([-1, heads])

    def fold_slopes(self, slopes: Tensor) -> Tensor:
        """Fold ``[batch or 1, heads]`` slopes into ``[planes, heads of one plane]``, or ``[heads]`` for all planes."""
        slope_rows, heads = slopes.shape
        if slope_rows == 1 and self._head_groups == 1:
            return slopes.reshape([heads])
        return slopes.expand([self._batch, heads]).reshape([-1, heads // self._head_groups])

    def unfold_rows(self, tokens: Tensor, dim: int) -> Tensor:
        """Unfold the output or the query's gradient into ``[batch, length, heads, dim]``, without the padded dims."""
        num_tokens, heads, padded_dim = tokens.shape
        length = num_tokens // self._plan.planes
        if self._head_groups > 1 or dim < padded_dim:
            by_group = View.of(tokens).reshape([self._batch, self._head_groups, length, heads, padded_dim])
            tokens = movement.as_tensor(by_group.narrow(4, 0, dim).transpose([0, 2, 1, 3, 4]))
        return tokens.reshape([self._batch, length, -1, dim])

    def unfold_columns(self, grads: Tensor, dim: int) -> Tensor:
        """Unfold the key's or the value's gradient. This also sums the copies of a head, and restores the order."""
        grads = self.unfold_rows(grads, dim)
        if self._kv_copies > 1:
            copies = grads.astype("float32").reshape([self._batch, -1, self._kv_heads, self._kv_copies, dim])
            grads = copies.sum(axis=3)
        return self._reordered(grads, "from sorted")

    def unfold_lse(self, lse: View) -> Tensor:
        """Unfold ``[tokens, heads of one plane]``, with any strides, into ``[batch, heads, queries]``."""
        num_queries = len(self._plan.diagonal)
        by_plane = lse.split_first_axis([self._plan.planes, num_queries])
        return movement.as_tensor(by_plane.transpose([0, 2, 1])).reshape([self._batch, -1, num_queries])

    def _reordered(self, keys: Tensor, table: str) -> Tensor:
        """Return ``[batch, keys, ...]`` in the order that a table gives, if the caller's keys aren't sorted."""
        if self._plan.column_order is None:
            return keys
        return movement.gather(keys, tables_of(self._plan, keys.place).view(table), axis=1)
