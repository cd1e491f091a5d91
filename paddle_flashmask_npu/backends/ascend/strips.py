"""The strips of a dense call on the device: their rows and columns, and the mask and bias that are built over them.

A strip is ``height`` consecutive rows of one plane, against the ``width`` columns of its live tiles. A mask or a bias
is built for each launch, and never kept.
"""

from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ..._core.arrays import Ints
from ..._core.paddle_compat import Place, full
from ..._core.rows import gather_rows
from ..._core.tensors import device_name
from .indices import upload_int32
from .planning import CallPlan, DenseCall


class _PlanTables(NamedTuple):
    """The arrays of a `CallPlan` that its dense calls look up, on the device."""

    runs: list[tuple[Tensor, Tensor]]
    """Each run's starts and ends, ``[planes * (keys + 1)]``. Each plane ends in an extra column that no row sees."""
    diagonal: Tensor
    columns: Tensor
    callers_columns: Tensor
    """The caller's number for each of the plan's columns."""
    row_blocks: Tensor
    column_blocks: Tensor
    dropped_blocks: Tensor | None
    """``[planes, row blocks, column blocks]``, True where the block mask hides a block."""


class _CallTables(NamedTuple):
    """The arrays of a `DenseCall`, on the device."""

    plane: Tensor
    """``[strips, 1]``"""
    rows: Tensor
    """``[strips, height]``"""
    tile_starts: Tensor
    """``[strips, tiles, 1]``: each tile's first column."""
    within_tile: Tensor
    """``[tile]``: the numbers 0, 1, 2 and so on."""


class Strips:
    """A dense call's strips. Their rows and columns are int32, and are counted within each strip's plane.

    Attributes:
        rows: ``[strips, height]``.
        columns: ``[strips, width]``. A padding column repeats the last key, and `hidden` hides it.
        tiled_columns: The same as ``[strips, tiles, tile]``, before they are cut to the width.
    """

    def __init__(self, call: DenseCall, plan: CallPlan, place: Place) -> None:
        self._call = call
        self._head_groups = plan.head_groups
        self._num_keys = len(plan.columns)
        device = device_name(place)
        self._tables = plan.derived(("dense tables", device), lambda: _upload_plan(plan, place))
        call_tables = call.derived(("strips", device), lambda: _upload_call(call, place))
        self._plane = call_tables.plane
        self._unclipped_columns = call_tables.tile_starts + call_tables.within_tile
        self.rows = call_tables.rows
        self.tiled_columns = self._unclipped_columns.clip(max=self._num_keys - 1)
        self.columns = self.untiled(self.tiled_columns)

    def untiled(self, columns: Tensor) -> Tensor:
        """Turn ``[strips, tiles, tile]`` into ``[strips, width]``."""
        return columns.reshape([self._call.sequences, -1])[:, : self._call.width]

    def plane_origins(self, plane_size: int) -> Tensor:
        """Return ``[strips, 1]``: where each strip's plane begins, among planes of this size that lie end to end."""
        # An NPU would multiply by a Python number in float32, and round.
        return self._plane * full([1], plane_size, paddle.int32, self._plane.place)

    def hidden(self) -> Tensor:
        """Build the mask: boolean ``[strips, 1, height, width]``, and True where a row can't see a column."""
        # Padding columns look up the extra column at the end of their plane, which no row sees.
        columns = self.untiled(self._unclipped_columns).clip(max=self._num_keys)
        table_columns = self.plane_origins(self._num_keys + 1) + columns
        rows = self.rows.unsqueeze([1, 3])

        def outside(starts: Tensor, ends: Tensor) -> Tensor:
            """Return where a row lies outside this run of its column."""
            start = _look_up(starts, table_columns).unsqueeze([1, 2])
            end = _look_up(ends, table_columns).unsqueeze([1, 2])
            return (rows < start) | (rows >= end)

        first_run, *other_runs = self._tables.runs
        hidden = outside(*first_run)
        for run in other_runs:
            hidden = hidden & outside(*run)
        dropped_blocks = self._tables.dropped_blocks
        return hidden if dropped_blocks is None else hidden | self._blocks_by_pair(dropped_blocks)

    def _blocks_by_pair(self, blocks: Tensor) -> Tensor:
        """Return ``[strips, 1, height, width]``: each pair's entry in ``[planes, row blocks, column blocks]``."""
        _, row_blocks_in_plane, column_blocks_in_plane = blocks.shape
        table = blocks.reshape([-1, column_blocks_in_plane])
        table_rows = self.plane_origins(row_blocks_in_plane) + _look_up(self._tables.row_blocks, self.rows)
        table_columns = _look_up(self._tables.column_blocks, self.columns)
        call = self._call
        strips = []
        for i in range(call.sequences):
            strip_rows = gather_rows(table, table_rows[i])
            strips.append(gather_rows(strip_rows, table_columns[i], axis=1))
        return paddle.concat(strips).reshape([call.sequences, 1, call.height, call.width])

    def alibi(self, slopes: Tensor, *, sqrt: bool) -> Tensor:
        """Build ALiBi as a float32 ``[strips, heads, height, width]`` bias.

        ``slopes`` are ``[planes, heads]``, or ``[heads]`` for all planes.
        """
        diagonal = _look_up(self._tables.diagonal, self.rows).unsqueeze([1, 3])
        columns = _look_up(self._tables.columns, self.columns).unsqueeze([1, 2])
        distance = (diagonal - columns).astype("float32").abs()
        if sqrt:
            distance = distance.sqrt()
        heads = slopes.shape[-1]
        if slopes.ndim == 2:
            slopes = gather_rows(slopes, self._plane.reshape([-1]))
        return -slopes.reshape([-1, heads, 1, 1]) * distance

    def cut_bias(self, bias: Tensor, heads: int) -> Tensor:
        """Cut the strips out of the caller's bias, as float32 ``[strips, heads, height, width]``.

        ``bias`` broadcasts to ``[batch, all heads, queries, keys]``, and ``heads`` is the number in one plane.
        """
        call = self._call
        columns = _look_up(self._tables.callers_columns, self.columns)
        strips = []
        for i, (plane, top) in enumerate(zip(call.plane.tolist(), call.top.tolist(), strict=True)):
            batch_row, head_group = divmod(plane, self._head_groups)
            strip = bias[
                _slice_unless_broadcast(bias.shape[0], start=batch_row, length=1),
                _slice_unless_broadcast(bias.shape[1], start=head_group * heads, length=heads),
                _slice_unless_broadcast(bias.shape[2], start=top, length=call.height),
            ]
            if bias.shape[3] > 1:
                strip = gather_rows(strip, columns[i], axis=3)
            strips.append(strip.astype("float32").expand([1, heads, call.height, call.width]))
        return paddle.concat(strips)


def _slice_unless_broadcast(axis_size: int, *, start: int, length: int) -> slice:
    return slice(None) if axis_size == 1 else slice(start, start + length)


def _look_up(table: Tensor, index: Tensor) -> Tensor:
    """Return ``table[index]``, for a flat table and an index of any shape."""
    return gather_rows(table, index.reshape([-1])).reshape(index.shape)


def _upload_call(call: DenseCall, place: Place) -> _CallTables:
    return _CallTables(
        plane=upload_int32(call.plane[:, None], place),
        rows=upload_int32(call.top[:, None] + np.arange(call.height), place),
        tile_starts=upload_int32(call.tiles[..., None] * call.tile, place),
        within_tile=upload_int32(np.arange(call.tile), place),
    )


def _upload_plan(plan: CallPlan, place: Place) -> _PlanTables:
    def with_unseen_column(bounds: Ints) -> Tensor:
        """Upload ``[planes, keys]`` starts or ends, flat, with a 0 after each plane."""
        return upload_int32(np.pad(bounds, [(0, 0), (0, 1)]).reshape(-1), place)

    runs = zip(plan.starts, plan.ends, strict=True)
    callers_columns = np.arange(len(plan.columns)) if plan.column_order is None else plan.column_order
    return _PlanTables(
        runs=[(with_unseen_column(starts), with_unseen_column(ends)) for starts, ends in runs],
        diagonal=upload_int32(plan.diagonal, place),
        columns=upload_int32(plan.columns, place),
        callers_columns=upload_int32(callers_columns, place),
        row_blocks=upload_int32(plan.row_blocks, place),
        column_blocks=upload_int32(plan.column_blocks, place),
        dropped_blocks=None if plan.blocks is None else paddle.to_tensor(~plan.blocks, place=place),
    )
