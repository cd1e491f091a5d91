"""The strips of a dense call on the device: their rows and columns, and the mask and bias that are built over them.

A strip is ``height`` consecutive rows of one plane, against the ``width`` columns of its live tiles. A mask or a bias
is built for each launch, and never kept.
"""

import numpy as np
import paddle
from paddle import Tensor

from ..._core.arrays import ceil_div
from ..._core.paddle_compat import full, queue_upload
from ..._core.tensors import negated
from . import movement
from .planning import CallPlan, DenseCall
from .tables import Tables, pattern_numbers
from .views import View


class Strips:
    """A dense call's strips. Their rows and columns are int32, and are counted within each strip's plane.

    Attributes:
        rows: ``[strips, height]``.
        columns: ``[strips, width]``. A padding column repeats the last key, and `hidden` hides it.
    """

    def __init__(self, call: DenseCall, number: int, plan: CallPlan, tables: Tables) -> None:
        self._call = call
        self._number = number
        self._plan = plan
        self._tables = tables
        self._num_keys = len(plan.columns)
        self._plane = tables.tensor("plane", number)
        self._top = tables.tensor("top", number)
        self._row_in_strip = self._count_to(call.height)
        self.rows = self._top + self._row_in_strip

        tiled_columns = tables.tensor("tile starts", number) + self._count_to(call.tile)
        all_columns = View.of(tiled_columns.reshape([call.sequences, -1]))
        self._unclipped_columns = movement.as_tensor(all_columns.narrow(1, 0, call.width))
        self.columns = self._unclipped_columns.clip(max=self._num_keys - 1)

    def _count_to(self, count: int) -> Tensor:
        """Return the numbers 0, 1, 2 and so on. Paddle's `arange` would wait for the device."""
        return movement.copy(self._tables.view("counting").narrow(0, 0, count))

    def _constant(self, value: int) -> Tensor:
        """Return an int32 to compute with. Given a Python number, an NPU would compile a kernel, and round."""
        return full([1], value, paddle.int32, self._plane.place)

    def _as_rows(self, per_row: Tensor) -> Tensor:
        """Return ``[strips, height]`` so that it broadcasts against a mask."""
        return per_row.reshape([self._call.sequences, 1, -1, 1])

    def _as_columns(self, per_column: Tensor) -> Tensor:
        """Return ``[strips, width]`` so that it broadcasts against a mask."""
        return per_column.reshape([self._call.sequences, 1, 1, -1])

    def plane_origins(self, plane_size: int) -> Tensor:
        """Return ``[strips, 1]``: where each strip's plane begins, among planes of this size that lie end to end."""
        return self._plane * self._constant(plane_size)

    def hidden(self) -> Tensor:
        """Build the mask: boolean ``[strips, 1, height, width]``, and True where a row can't see a column."""
        if self._plan.runs is None:
            hidden = self._as_columns(self._unclipped_columns >= self._constant(self._num_keys))
        else:
            hidden = self._outside_all_runs()
        return hidden if self._plan.patterns is None else hidden | self._hidden_by_patterns()

    def _outside_all_runs(self) -> Tensor:
        """Return where a row lies in none of its column's runs."""
        # Padding columns look up the extra column at the end of their plane, which no row sees.
        table_columns = self.plane_origins(self._num_keys + 1) + self._unclipped_columns.clip(max=self._num_keys)
        # A comparison takes scratch in its inputs' dtype. Counted from the strip's top, rows are exact in float16.
        rows = self._row_in_strip.astype("float16").reshape([1, 1, -1, 1])

        def edge(table: str, run: int) -> Tensor:
            """Return one run's start or end in each column, as a row of the strip."""
            in_plane = _look_up(self._tables.view(table).select(0, run), table_columns)
            return self._as_columns((in_plane - self._top).clip(0, self._call.height).astype("float16"))

        def outside(run: int) -> Tensor:
            return (rows < edge("starts", run)) | (rows >= edge("ends", run))

        hidden = outside(0)
        for run in range(1, self._tables.view("starts").shape[0]):
            hidden = hidden & outside(run)
        return hidden

    def _hidden_by_patterns(self) -> Tensor:
        """Return where the tiles' patterns hide a pair. Each word of 32 bits becomes 32 booleans."""
        call = self._call
        strips, tiles = call.tiles.shape
        patterns = self._plan.patterns
        assert patterns is not None
        if patterns.kept_bytes:
            words = movement.gather(
                self._tables.view("hidden bits"), self._tables.view("pattern numbers", self._number)
            )
        else:
            own_bits = patterns.hidden_bits[pattern_numbers(call, self._plan)]
            words = queue_upload(own_bits.view(np.int32), self._plane.place)

        words_in_row = patterns.shape[2]
        by_tile = View.of(words).reshape([strips, ceil_div(call.height, call.tile), tiles, call.tile, words_in_row])
        by_row = movement.copy(by_tile.transpose([0, 1, 3, 2, 4])).reshape([strips, -1, tiles, words_in_row, 1])
        del words, by_tile
        by_row = movement.as_tensor(View.of(by_row).narrow(1, 0, call.height))
        bits = (by_row & self._tables.tensor("bit of a word")).astype("bool").reshape([strips, call.height, tiles, -1])
        bits = movement.as_tensor(View.of(bits).narrow(3, 0, call.tile)).reshape([strips, 1, call.height, -1])
        return movement.as_tensor(View.of(bits).narrow(3, 0, call.width))

    def alibi(self, slopes: Tensor, *, sqrt: bool, origins: Tensor | None) -> Tensor:
        """Build ALiBi as a float32 ``[strips, heads, height, width]`` bias.

        ``slopes`` are ``[planes, heads]``, or ``[heads]`` for all planes. ``origins`` are int32 ``[strips, heads,
        height, 1]``: the distance whose penalty each row leaves out (see `distant_rows`).
        """
        diagonal = self._as_rows(_look_up(self._tables.view("diagonal"), self.rows))
        columns = self._as_columns(_look_up(self._tables.view("column positions"), self.columns))
        # Positions are below 2**24, so these are exact.
        distance = (diagonal.astype("float32") - columns.astype("float32")).abs()
        if origins is not None:
            origins = origins.astype("float32")
            # The difference of two roots, without the cancellation.
            divisor = (distance.sqrt() + origins.sqrt()).clip(min=1) if sqrt else None
            distance = distance - origins if divisor is None else (distance - origins) / divisor
        elif sqrt:
            distance = distance.sqrt()
        heads = slopes.shape[-1]
        if slopes.ndim == 2:
            slopes = movement.gather(slopes, self._plane.reshape([-1]))
        return negated(slopes).reshape([-1, heads, 1, 1]) * distance

    def cut_bias(self, bias: Tensor, heads: int) -> Tensor:
        """Cut the strips out of the caller's bias, as float32 ``[strips, heads, height, width]``.

        ``bias`` broadcasts to ``[batch, all heads, queries, keys]``, and ``heads`` is the number in one plane.
        """
        call = self._call
        columns = self.columns
        if self._plan.column_order is not None:
            columns = _look_up(self._tables.view("to sorted"), columns)
        strips = []
        for i, (plane, top) in enumerate(zip(call.plane.tolist(), call.top.tolist(), strict=True)):
            batch_row, head_group = divmod(plane, self._plan.head_groups)
            rows = _narrow_unless_broadcast(View.of(bias), axis=0, start=batch_row, length=1)
            rows = _narrow_unless_broadcast(rows, axis=1, start=head_group * heads, length=heads)
            rows = _narrow_unless_broadcast(rows, axis=2, start=top, length=call.height)
            has_keys = bias.shape[3] > 1
            strip = movement.gather(rows, View.of(columns).select(0, i), axis=3) if has_keys else movement.copy(rows)
            strips.append(strip.astype("float32").expand([1, heads, call.height, call.width]))
        return paddle.concat(strips)


def _narrow_unless_broadcast(view: View, *, axis: int, start: int, length: int) -> View:
    return view if view.shape[axis] == 1 else view.narrow(axis, start, length)


def _look_up(table: View, index: Tensor) -> Tensor:
    """Return ``table[index]``, for a flat table and an index of any shape."""
    return movement.gather(table, index.reshape([-1])).reshape(index.shape)
