"""A dense-mask call on the device. Its mask and bias are built for each launch, and never kept."""

from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ..._core.paddle_compat import full
from ..contract import AttentionParams
from ..merge import LOWEST
from ..portable.tiling import cut
from . import operator
from .planning import DenseCall, Mode, Plan
from .tokens import upload, where
from .totals import Bandings, Reach

UNREACHABLE = 1e30
"""As a row's LSE, this gives all its keys a weight of 0. The operator needs a finite one."""
LARGEST_BIAS = {paddle.float16: 6e4, paddle.bfloat16: 1e30, paddle.float32: 1e30}


class _Tables(NamedTuple):
    """What all of a plan's dense calls look up."""

    runs: list[tuple[Tensor, Tensor]]
    """Starts and ends, ``[planes * (keys + 1)]``. Each plane ends in a column that no row sees."""
    diagonal: Tensor
    columns: Tensor
    given_columns: Tensor
    row_blocks: Tensor
    column_blocks: Tensor
    dropped_blocks: Tensor | None


class DenseStep:
    """As `PackedStep`. ``_rows`` and ``_columns`` are ``[strips, height]`` and ``[strips, width]``, within a plane."""

    def __init__(
        self,
        call: DenseCall,
        plan: Plan,
        params: AttentionParams,
        slopes: Tensor | None,
        query: Tensor,
        bandings: Bandings,
        key_poison: Tensor | None,
    ) -> None:
        (_, self._heads, _), place, (queries, keys) = query.shape, query.place, params.mask.shape[2:]
        self._call, self._plan = call, plan
        self._tables = plan.derived(("dense tables", str(place)), lambda: _uploaded_tables(plan, place))
        self._plane, self._rows, firsts, steps = call.derived(str(place), lambda: _uploaded_strips(call, place))
        slots = firsts + steps
        columns = slots.clip(max=keys - 1)
        self._columns = self._by_strip(columns)
        self.rows = self.targets = (self._origin(queries) + self._rows).reshape([-1])
        self.columns = (self._origin(keys) + self._columns).reshape([-1])
        (row_bands, row_origins), (column_bands, column_origins) = call.derived(
            (str(place), bandings), lambda: _uploaded_origins(call, queries, keys, bandings, place)
        )
        self.row_reach = Reach(row_bands, (row_origins + self._rows).reshape([-1]))
        self.column_reach = Reach(column_bands, self._by_strip(column_origins + columns).reshape([-1]))

        hidden = self._hidden(self._origin(keys + 1) + self._by_strip(slots).clip(max=keys))
        self.arguments = operator.Arguments(Mode.DENSE, hidden)
        self._shift: Tensor | None = None
        if params.bias is None and slopes is None:
            self._empty = hidden.all(axis=-1)
            return
        # In half precision, a bias far from 0 would lose the differences between a row's keys, which alone matter.
        bias = where(hidden, float("-inf"), self._bias(params, slopes))
        if params.bias is not None:
            # The operator adds a bias, which a large enough score outweighs. It overwrites a score that its mask hides.
            self.arguments = self.arguments._replace(mask=bias < LOWEST)
        highest = bias.max(axis=-1)
        self._empty, self._shift = highest < LOWEST, highest.clip(min=LOWEST)
        bias, largest = (bias - self._shift.unsqueeze(-1)) * (1 / params.scale), LARGEST_BIAS[query.dtype]
        bias = bias.clip(-largest, largest)
        if key_poison is not None:
            poison = self.shaped(paddle.gather(key_poison, self.columns)).transpose([0, 2, 1]).unsqueeze(2)
            bias = (bias.reshape([*poison.shape[:2], -1, call.width]) + poison).reshape(bias.shape)
        self.arguments = self.arguments._replace(bias=bias.astype(query.dtype))

    def shaped(self, tokens: Tensor) -> Tensor:
        return tokens.reshape([self._call.sequences, -1, *tokens.shape[1:]])

    def results(self, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        lse = lse.reshape([self._call.sequences, self._heads, -1])
        lse = where(self._empty, float("-inf"), lse if self._shift is None else lse + self._shift)
        lse = lse.transpose([0, 2, 1]).reshape([-1, self._heads])
        return where((lse < LOWEST).unsqueeze(-1), 0, out.astype("float32").reshape([-1, *out.shape[2:]])), lse

    def operator_lse(self, lse: Tensor) -> Tensor:
        lse = self.shaped(lse).transpose([0, 2, 1])
        lse = lse if self._shift is None else (lse - self._shift).clip(max=UNREACHABLE)
        return where(self._empty, UNREACHABLE, lse)

    def _by_strip(self, columns: Tensor) -> Tensor:
        """From ``[strips, tiles, tile]`` to ``[strips, width]``."""
        return columns.reshape([self._call.sequences, -1])[:, : self._call.width]

    def _origin(self, stride: int) -> Tensor:
        """Where each strip's plane begins. An NPU would multiply by a Python number in float32, and round."""
        return self._plane * full([1], stride, paddle.int32, self._plane.place)

    def _hidden(self, slots: Tensor) -> Tensor:
        """Boolean ``[strips, 1, height, width]``."""
        rows, hidden = self._rows.unsqueeze([1, 3]), None
        for bounds in self._tables.runs:
            start, end = (_look_up(bound, slots).unsqueeze([1, 2]) for bound in bounds)
            hidden = (rows < start) | (rows >= end) if hidden is None else hidden & ((rows < start) | (rows >= end))
        dropped = self._tables.dropped_blocks
        return hidden if dropped is None else hidden | self._in_blocks(dropped)

    def _in_blocks(self, blocks: Tensor) -> Tensor:
        """Each cell's entry in ``[planes, row blocks, column blocks]``."""
        rows = self._origin(blocks.shape[1]) + _look_up(self._tables.row_blocks, self._rows)
        columns, table = _look_up(self._tables.column_blocks, self._columns), blocks.reshape([-1, blocks.shape[2]])
        strips = [paddle.gather(paddle.gather(table, rows[n]), columns[n], axis=1) for n in range(rows.shape[0])]
        return paddle.concat(strips).reshape([len(strips), 1, *strips[0].shape])

    def _bias(self, params: AttentionParams, slopes: Tensor | None) -> Tensor:
        """The bias and ALiBi together: float32 ``[strips, heads, height, width]``."""
        if slopes is None:
            return self._given_bias(params.bias)
        diagonal, columns = _look_up(self._tables.diagonal, self._rows), _look_up(self._tables.columns, self._columns)
        distance = (diagonal.unsqueeze([1, 3]) - columns.unsqueeze([1, 2])).astype("float32").abs()
        slopes = slopes if slopes.ndim == 1 else paddle.gather(slopes, self._plane.reshape([-1]))
        alibi = -slopes.reshape([-1, self._heads, 1, 1]) * (distance.sqrt() if params.alibi_sqrt else distance)
        return alibi if params.bias is None else alibi + self._given_bias(params.bias)

    def _given_bias(self, bias: Tensor) -> Tensor:
        call, heads, strips = self._call, self._heads, []
        columns = _look_up(self._tables.given_columns, self._columns)
        for n, (plane, top) in enumerate(zip(call.plane.tolist(), call.top.tolist(), strict=True)):
            batch, group = divmod(plane, self._plan.groups)
            own_heads, rows = slice(group * heads, (group + 1) * heads), slice(top, top + call.height)
            strip = cut(bias, slice(batch, batch + 1), own_heads, rows)
            strip = strip if strip.shape[3] == 1 else paddle.gather(strip, columns[n], axis=3)
            strips.append(strip.astype("float32").expand([1, heads, call.height, call.width]))
        return paddle.concat(strips)


def _look_up(table: Tensor, index: Tensor) -> Tensor:
    return paddle.gather(table, index.reshape([-1])).reshape(index.shape)


def _uploaded_strips(call: DenseCall, place: Any) -> list[Tensor]:
    """Each strip's plane and rows, each tile's first column, and the steps from that to its others."""
    rows = call.top[:, None] + np.arange(call.height)
    arrays = call.plane[:, None], rows, call.tiles[..., None] * call.tile, np.arange(call.tile)
    return [upload(array, place) for array in arrays]


def _uploaded_origins(
    call: DenseCall, queries: int, keys: int, bandings: Bandings, place: Any
) -> list[tuple[list[int], Tensor]]:
    """For rows and for columns: the bands touched, and where in their join each strip's or tile's plane would begin."""
    plane, top, left = call.plane.astype(np.int64), call.top[:, None], call.tiles[..., None] * call.tile
    rows = plane[:, None] * queries, top, top + call.height - 1
    columns = plane[:, None, None] * keys, left.clip(max=keys - 1), (left + call.tile - 1).clip(max=keys - 1)
    origins = []
    for banding, (origin, first, last) in zip(bandings, (rows, columns), strict=True):
        bands, shifts = banding.touched(origin + first, origin + last)
        origins.append((bands, upload(origin + shifts, place)))
    return origins


def _uploaded_tables(plan: Plan, place: Any) -> _Tables:
    def bounds(array: np.ndarray) -> Tensor:
        return upload(np.pad(array, [(0, 0), (0, 1)]).reshape(-1), place)

    runs = [(bounds(start), bounds(end)) for start, end in zip(plan.starts, plan.ends, strict=True)]
    given = np.arange(len(plan.columns)) if plan.column_order is None else plan.column_order
    dropped = None if plan.blocks is None else paddle.to_tensor(~plan.blocks, place=place)
    diagonal, columns, given_columns, row_blocks, column_blocks = (
        upload(array, place) for array in (plan.diagonal, plan.columns, given, plan.row_blocks, plan.column_blocks)
    )
    return _Tables(runs, diagonal, columns, given_columns, row_blocks, column_blocks, dropped)
