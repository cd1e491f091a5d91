"""One call of CANN's NSA operator, with zeros to bring dims and lengths up to the sizes that it demands.

The operator has no unused slots, and its causal backward pass doesn't mask by position as its forward pass does. A row
that can see all its slots' worth of keys must list no block after its own, and any earlier row is taken to list
0, 1, 2 and so on, whatever it lists. Lists can be put in that form only if `Selection.all_slots_used`.
"""

import numpy as np
import paddle
from paddle import Tensor

from ..._core.arrays import Ints, ceil_div, concat_ranges
from ..._core.paddle_compat import Place, empty
from ..._core.rows import gather_rows
from ..._core.slices import narrow, pad
from ..._core.tensors import on_device, without_autocast
from ..contract import Gradients
from ..nsa_contract import Selection
from . import aclnn, movement, operator
from .operator import Statistics
from .planning import SparseMode
from .views import View

NSA = operator.OperatorNames(forward="NsaSelectedAttention", backward="NsaSelectedAttentionGrad")
DIM = 192
"""The only dim of query and key that the operator takes."""
VALUE_DIM = 128
"""The only dim of the value that it takes."""


class NsaCall:
    """A selection as the operator sees it: only the sequences that have queries, each with its keys padded.

    The tensors that `forward` and `backward` take and return are ``[1, tokens, heads, dim]``.

    Attributes:
        num_rows: The number of queries that lie in a sequence. Any after them see nothing.
        query_lengths: ``[sequences]``.
        padded_key_lengths: ``[sequences]``. Each is whole blocks, and at least as many as a query lists.
        mode: The sparse mode that shows each row exactly its keys, or None if the operator has none that does.
    """

    def __init__(self, selection: Selection, place: Place) -> None:
        self._selection = selection
        self._place = place
        self.block_size = selection.block_size
        self.block_count = selection.block_indices.shape[2]
        self.num_rows = int(selection.query_bounds[-1])

        has_queries = np.diff(selection.query_bounds) > 0
        self.query_lengths = np.diff(selection.query_bounds)[has_queries]
        self._key_lengths = np.diff(selection.key_bounds)[has_queries]
        self._first_keys = selection.key_bounds[:-1][has_queries]
        key_blocks = np.maximum(ceil_div(self._key_lengths, self.block_size), self.block_count)
        self.padded_key_lengths = key_blocks * self.block_size

        self._visible_keys = (selection.key_limit - selection.first_key)[: self.num_rows]
        self.mode = self._matching_mode()

    def _matching_mode(self) -> SparseMode | None:
        """Return the mode in which each row sees as many keys as it should, and so sees no padding, or None."""
        all_keys = self.padded_key_lengths.repeat(self.query_lengths)
        if np.array_equal(self._visible_keys, all_keys):
            return SparseMode.FULL
        keys_to_diagonal = concat_ranges(1, self.query_lengths)
        if np.array_equal(self._visible_keys, np.minimum(keys_to_diagonal, all_keys)):
            return SparseMode.TOP_LEFT_CAUSAL
        return None

    @without_autocast
    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Launch the operator. Return the output, and the float32 LSE, ``[1, heads, queries]``."""
        _, num_queries, heads, _ = query.shape
        statistics = Statistics.allocate(self.num_rows * heads, self._place)
        out = empty([self.num_rows, heads, VALUE_DIM], query.dtype, self._place)
        query_ends, key_ends = self._sequence_ends()
        inputs = [*self._padded_inputs(query, key, value), self._block_indices(), self._mask(), query_ends, key_ends]
        attributes = [self._selection.scale, heads, "TND", self.mode, self.block_size, self.block_count]
        aclnn.launch(NSA.forward, self._place, *inputs, *attributes, *self._by_row(statistics, heads), out)

        lse = movement.copy(statistics.lse().split_first_axis([1, self.num_rows, heads]).transpose([0, 2, 1]))
        lse = pad(lse, axis=2, size=num_queries, value=float("-inf"))
        return _callers_rows(out, num_queries, dim=value.shape[3]), lse

    @without_autocast
    def backward(
        self, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor
    ) -> Gradients:
        """Launch the operator's gradient. Return the gradients of query, key and value."""
        _, num_queries, heads, dim = query.shape
        inputs = self._padded_inputs(query, key, value)
        out = self._operators_rows(out, VALUE_DIM)
        grad_out = self._operators_rows(grad_out, VALUE_DIM)
        lse_by_row = movement.copy(View.of(lse).narrow(2, 0, self.num_rows).transpose([0, 2, 1]))
        row_max, row_sum = self._by_row(Statistics.from_lse(View.of(lse_by_row)), heads)
        query_ends, key_ends = self._sequence_ends()
        tensors = [*inputs, out, grad_out, row_max, row_sum, self._block_indices(), query_ends, key_ends, self._mask()]
        attributes = [self._selection.scale, self.block_size, self.block_count, heads, "TND", self.mode]
        grad_query, grad_key, grad_value = (empty(tensor.shape, tensor.dtype, self._place) for tensor in inputs)
        aclnn.launch(NSA.backward, self._place, *tensors, *attributes, grad_query, grad_key, grad_value)
        return Gradients(
            query=_callers_rows(grad_query, num_queries, dim),
            key=self._callers_columns(grad_key, key.shape),
            value=self._callers_columns(grad_value, value.shape),
        )

    def _by_row(self, statistics: Statistics, heads: int) -> list[View]:
        """Return the statistics as ``[num_rows, heads, lanes]``, which for this operator is also their order."""
        return [statistic.split_first_axis([self.num_rows, heads]) for statistic in statistics]

    def _padded_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Return query, key and value in the operator's sizes."""
        return [
            self._operators_rows(query, DIM),
            self._operators_columns(key, DIM),
            self._operators_columns(value, VALUE_DIM),
        ]

    def _operators_rows(self, tensor: Tensor, dim: int) -> Tensor:
        """Turn the caller's query, output or output gradient into ``[num_rows, heads, dim]``."""
        return narrow(_padded_tokens(tensor, dim), axis=0, rows=slice(0, self.num_rows))

    def _operators_columns(self, tensor: Tensor, dim: int) -> Tensor:
        """Turn the caller's key or value into ``[padded keys, kv heads, dim]``."""
        callers, padded = self._key_positions()
        total = int(self.padded_key_lengths.sum())
        return _move_tokens(_padded_tokens(tensor, dim), sources=callers, targets=padded, total=total)

    def _callers_columns(self, grad: Tensor, shape: list[int]) -> Tensor:
        """Turn the operator's gradient of key or value into one of the caller's ``shape``."""
        _, num_keys, _, dim = shape
        callers, padded = self._key_positions()
        return _move_tokens(grad[:, :, :dim], sources=padded, targets=callers, total=num_keys).reshape(shape)

    def _key_positions(self) -> tuple[Ints, Ints]:
        """Return where the keys that take part lie among the caller's keys, and among the padded ones."""
        first_padded_keys = self.padded_key_lengths.cumsum() - self.padded_key_lengths
        return concat_ranges(self._first_keys, self._key_lengths), concat_ranges(first_padded_keys, self._key_lengths)

    def _block_indices(self) -> Tensor:
        """Return the ``[num_rows, kv heads, count]`` lists. A row that lists all it can see gets 0, 1, 2 and so on."""
        block_indices = self._selection.block_indices[: self.num_rows]
        lists_all = self._visible_keys[:, None, None] <= self.block_size * self.block_count
        condition = on_device(lists_all, self._place).expand(block_indices.shape)
        in_order = on_device(np.arange(self.block_count, dtype=np.int32), self._place).expand(block_indices.shape)
        return paddle.where(condition, in_order, block_indices)

    def _mask(self) -> Tensor | None:
        """Return a mask for a causal call. Nothing reads it, but without one the forward pass ignores the mode."""
        return operator.triangle_mask(self._place) if self.mode is SparseMode.TOP_LEFT_CAUSAL else None

    def _sequence_ends(self) -> operator.SequenceEnds:
        return operator.SequenceEnds(
            queries=self.query_lengths.cumsum().tolist(), keys=self.padded_key_lengths.cumsum().tolist()
        )


def _padded_tokens(tensor: Tensor, dim: int) -> Tensor:
    """Turn ``[1, tokens, heads, a smaller dim]`` into ``[tokens, heads, dim]``, with zeros."""
    return pad(tensor.reshape(tensor.shape[1:]), axis=2, size=dim)


def _callers_rows(rows: Tensor, num_queries: int, dim: int) -> Tensor:
    """Turn the operator's output or query gradient into ``[1, num_queries, heads, dim]``. Later rows are zeros."""
    return pad(rows[:, :, :dim], axis=0, size=num_queries).reshape([1, num_queries, -1, dim]).contiguous()


def _move_tokens(tokens: Tensor, *, sources: Ints, targets: Ints, total: int) -> Tensor:
    """Return ``total`` tokens, with those from ``sources`` at ``targets``, and zeros elsewhere. Both lists ascend."""
    num_tokens = tokens.shape[0]
    if len(sources) == num_tokens == total:
        return tokens
    # Each token of the result is gathered: from the given ones, or from one more of zeros behind them.
    gathered_from = np.full(total, num_tokens, np.int32)
    gathered_from[targets] = sources
    return gather_rows(pad(tokens, axis=0, size=num_tokens + 1), on_device(gathered_from, tokens.place))
