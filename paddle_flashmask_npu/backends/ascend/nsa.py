"""Attention over selected blocks through CANN's NSA operator, with zeros to bring dims and lengths up to its sizes.

The operator has no unused slots, and its causal backward pass doesn't mask by position as its forward pass does. A row
that can see all its slots' worth of keys must list no block after its own, and any earlier row is taken to list
0, 1, 2 and so on, whatever it lists. Only filled lists (see `Selection.all_slots_used`) can be put in that form.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import paddle
from einops import rearrange
from paddle import Tensor

from ..._core.arrays import Ints, concat_ranges
from ..._core.paddle_compat import empty, full
from ..._core.tensors import FLOAT_DTYPES, on_device, without_autocast
from .. import selfcheck
from ..contract import Gradients
from ..nsa_contract import Selection, key_ranges
from ..portable import nsa as portable
from . import aclnn, operator
from .tokens import spread, take, widened

FORWARD, BACKWARD = "NsaSelectedAttention", "NsaSelectedAttentionGrad"
DIM, VALUE_DIM = 192, 128
_TWO_WAY, _TOP_LEFT_CAUSAL = 0, 2


def refusal(query: Tensor, key: Tensor, value: Tensor, selection: Selection) -> str | None:
    if not aclnn.has(FORWARD, BACKWARD):
        return aclnn.missing(FORWARD, BACKWARD)
    heads, call = query.shape[2], _Call(selection, query.place)
    needs = {
        "bfloat16 or float16": query.dtype != paddle.float32,
        f"dims of at most {DIM} and {VALUE_DIM}": key.shape[3] <= DIM and value.shape[3] <= VALUE_DIM,
        "at most 128 heads, and 32 in a group": heads <= 128 and heads // key.shape[2] <= 32,
        "a block_size of 16, 32, 48 and so on to 128": selection.block_size in range(16, 129, 16),
        "at most 32 blocks a query": call.count <= 32,
        "1 to 1024 sequences": 1 <= len(call.heights) <= 1024,
        "sequences of at most 128K tokens": np.append(call.heights, call.widths).max(initial=0) <= 2**17,
        "at most 2M tokens, with their padding": max(call.rows, call.widths.sum()) <= 2**21,
        "a diagonal from the top left that stays within the keys, or else whole blocks of keys": call.mode is not None,
        "lists with no slot to spare while a visible block is left out, and validate=True to see it": (
            selection.all_slots_used
        ),
    }
    return next((f"Ascend's NSA operator needs {need}" for need, met in needs.items() if not met), None)


def forward(query: Tensor, key: Tensor, value: Tensor, selection: Selection) -> tuple[Tensor, Tensor]:
    call = _Call(selection, query.place)
    # CANN has different kernels for different counts and sizes.
    kind = call.mode == _TOP_LEFT_CAUSAL, call.count, call.size, query.dtype
    selfcheck.require(_name(*kind), query.place, partial(_mismatch, *kind, query.place))
    return call.forward(query, key, value)


def backward(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor, selection: Selection
) -> Gradients:
    return _Call(selection, query.place).backward(query, key, value, out, lse, grad_out)


class _Call:
    """A selection as the operator sees it: only sequences that have queries, each with its keys padded."""

    def __init__(self, selection: Selection, place: Any) -> None:
        self.selection, self.place = selection, place
        self.size, self.count = selection.block_size, selection.block_indices.shape[2]
        self.rows, live = int(selection.query_bounds[-1]), np.diff(selection.query_bounds) > 0
        self.heights, self._lengths = np.diff(selection.query_bounds)[live], np.diff(selection.key_bounds)[live]
        self.widths = np.maximum(-(-self._lengths // self.size), self.count) * self.size
        self._first_keys = selection.key_bounds[:-1][live]
        self._seen = (selection.key_limit - selection.first_key)[: self.rows]
        widths, diagonal = self.widths.repeat(self.heights), concat_ranges(np.ones_like(self.heights), self.heights)
        modes = {_TWO_WAY: widths, _TOP_LEFT_CAUSAL: np.minimum(diagonal, widths)}
        self.mode = next((mode for mode, seen in modes.items() if np.array_equal(seen, self._seen)), None)

    @without_autocast
    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        _, queries, heads, _ = query.shape
        highest, total = (empty([self.rows, heads, operator.LANES], paddle.float32, self.place) for _ in range(2))
        out = empty([self.rows, heads, VALUE_DIM], query.dtype, self.place)
        inputs = *self._inputs(query, key, value), self._blocks(), self._mask(), *self._ends()
        attributes = self.selection.scale, heads, "TND", self.mode, self.size, self.count
        aclnn.launch(FORWARD, self.place, *inputs, *attributes, highest, total, out)
        lse = spread(highest[:, :, 0] + paddle.log(total[:, :, 0]), slice(0, self.rows), queries, float("-inf"))
        return self._all_rows(out, queries, value.shape[3]), rearrange(lse, "rows heads -> 1 heads rows").contiguous()

    @without_autocast
    def backward(
        self, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor
    ) -> Gradients:
        _, queries, heads, dim = query.shape
        lanes = [self.rows, heads, operator.LANES]
        highest = rearrange(lse, "1 heads rows -> rows heads 1")[: self.rows].expand(lanes)
        inputs = self._inputs(query, key, value)
        results = *(self._rows(x, VALUE_DIM) for x in (out, grad_out)), highest, full(lanes, 1, lse.dtype, self.place)
        lists = self._blocks(), *self._ends(), self._mask()
        attributes = self.selection.scale, self.size, self.count, heads, "TND", self.mode
        grad_q, grad_k, grad_v = grads = [empty(x.shape, x.dtype, self.place) for x in inputs]
        aclnn.launch(BACKWARD, self.place, *inputs, *results, *lists, *attributes, *grads)
        own, padded = self._key_places()
        grad_k, grad_v = (
            _moved(grad[:, :, : x.shape[3]], padded, own, x.shape[1]).reshape(x.shape)
            for grad, x in ((grad_k, key), (grad_v, value))
        )
        return Gradients(self._all_rows(grad_q, queries, dim), grad_k, grad_v)

    def _inputs(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        places, count = self._key_places(), int(self.widths.sum())
        columns = (_moved(_widened(x, dim), *places, count) for x, dim in ((key, DIM), (value, VALUE_DIM)))
        return [self._rows(query, DIM), *columns]

    def _rows(self, tensor: Tensor, dim: int) -> Tensor:
        return take(_widened(tensor, dim), slice(0, self.rows))

    def _all_rows(self, rows: Tensor, queries: int, dim: int) -> Tensor:
        return spread(rows[:, :, :dim], slice(0, self.rows), queries).reshape([1, queries, -1, dim]).contiguous()

    def _key_places(self) -> tuple[Ints, Ints]:
        """Where the keys that take part lie among the caller's, and among the padded ones."""
        return concat_ranges(self._first_keys, self._lengths), concat_ranges(
            self.widths.cumsum() - self.widths, self._lengths
        )

    def _blocks(self) -> Tensor:
        blocks = self.selection.block_indices[: self.rows]
        takes_all = on_device(self._seen[:, None, None] <= self.size * self.count, self.place).expand(blocks.shape)
        in_order = on_device(np.arange(self.count, dtype=np.int32), self.place).expand(blocks.shape)
        return paddle.where(takes_all, in_order, blocks)

    def _mask(self) -> Tensor | None:
        """Nothing reads it, but without one the forward pass ignores the mode."""
        return operator.triangle(self.place) if self.mode == _TOP_LEFT_CAUSAL else None

    def _ends(self) -> tuple[list[int], list[int]]:
        return self.heights.cumsum().tolist(), self.widths.cumsum().tolist()


def _widened(tensor: Tensor, dim: int) -> Tensor:
    """``[1, tokens, heads, n]`` to ``[tokens, heads, dim]``."""
    return widened(tensor.reshape(tensor.shape[1:]), dim)


def _moved(tokens: Tensor, sources: Ints, targets: Ints, count: int) -> Tensor:
    """``count`` tokens, with those from ``sources`` at ``targets``, and zeros elsewhere."""
    if len(sources) == tokens.shape[0] == count:
        return tokens
    index = np.full(count, tokens.shape[0], np.int32)
    index[targets] = sources
    return take(spread(tokens, slice(0, tokens.shape[0]), tokens.shape[0] + 1), on_device(index, tokens.place))


def first_use_checks() -> Iterator[tuple[str, str | None]]:
    """If this CANN has the operator, a small call of each kind on the current device, and what went wrong, or None."""
    if aclnn.has(FORWARD, BACKWARD):
        for causal, dtype in product((True, False), (paddle.bfloat16, paddle.float16)):
            yield _name(causal, 2, 64, dtype), _mismatch(causal, 2, 64, dtype, paddle.empty([1]).place)


def _name(causal: bool, count: int, size: int, dtype: Any) -> str:
    return f"Ascend's {'causal' if causal else 'two-way'} NSA call on {count} blocks of {size} in {FLOAT_DTYPES[dtype]}"


def _mismatch(causal: bool, count: int, size: int, dtype: Any, place: Any) -> str | None:
    """Beside the portable backend, on one sequence with a block to spare and one without."""
    key_bounds = np.cumsum([0, size * count + 9, 5] if causal else [0, size * count + size, size * count])
    query_bounds = key_bounds if causal else np.array([0, 9, 14])
    queries, keys = int(query_bounds[-1]), int(key_bounds[-1])
    first, limit = key_ranges(query_bounds, key_bounds, queries, causal, "top_left")
    lists = (limit - first - 1)[:, None, None] // size - np.arange(count)
    blocks = paddle.to_tensor(lists.clip(-1).repeat(2, axis=1).astype(np.int32), place=place)
    selection = Selection(blocks, size, first, limit, 0.1, query_bounds, key_bounds, all_slots_used=True)
    shapes = (queries, 4, DIM), (keys, 2, DIM), (keys, 2, VALUE_DIM), (queries, 4, VALUE_DIM)
    query, key, value, grad_out = selfcheck.random_tensors([(1, *shape) for shape in shapes], dtype, place)
    with paddle.no_grad():
        call, (out, lse) = _Call(selection, place), portable.forward(query, key, value, selection)
        expected = out, lse, *portable.backward(query, key, value, out, lse, grad_out, selection)
        actual = *call.forward(query, key, value), *call.backward(query, key, value, out, lse, grad_out)
    return selfcheck.first_difference(actual, expected, dtype)
