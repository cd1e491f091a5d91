"""Preparing one dense-mask call on the device."""

from typing import NamedTuple

from paddle import Tensor

from ..._core.arrays import Ints
from ..._core.paddle_compat import Place
from ..._core.tensors import device_name, masked_fill
from ..contract import AttentionParams
from ..merge import LOWEST
from .accumulators import Chunking, Chunkings, TouchedChunks
from .indices import DeviceRowIndex, upload_int32
from .operator import HUGE_LSE, LARGEST_BIAS, OperatorArguments
from .planning import CallPlan, DenseCall, SparseMode
from .strips import Strips

_MINUS_INFINITY = float("-inf")


class _JoinedChunks(NamedTuple):
    """The chunks of a result that a call's rows, or its columns, touch."""

    chunks: list[int]
    length: int
    """The number of tokens in them."""
    plane_origins: Tensor
    """For each strip or tile: add this to a position within its plane to get one within the joined chunks."""

    def target(self, positions: Tensor) -> TouchedChunks:
        """Return the target for tokens at these positions within the joined chunks."""
        return TouchedChunks(chunks=self.chunks, tokens=DeviceRowIndex(positions.reshape([-1]), self.length))


class DenseLaunch:
    """Where a dense call's tokens come from and its results go, and the arguments for its mask and bias.

    Attributes:
        rows: The query tokens that the call reads, strip by strip.
        lse_rows: The rows of the LSE that backward reads, which are the same.
        columns: The key tokens that the call reads, strip by strip.
        row_target: Where the output and the query's gradient go.
        column_target: Where the gradients of key and value go.
        arguments: The operator's arguments, less the scale and dropout.
    """

    def __init__(
        self,
        call: DenseCall,
        plan: CallPlan,
        params: AttentionParams,
        query: Tensor,
        slopes: Tensor | None,
        chunkings: Chunkings,
        key_poison: Tensor | None,
    ) -> None:
        """``query`` is ``[tokens, heads, dim]``. ``slopes`` are ``[planes, heads]``, or ``[heads]`` for all planes.

        ``key_poison`` is added to the bias. It is ``[key tokens, kv heads]``: NaN for a key that isn't finite, or 0.
        """
        self._num_strips = call.sequences
        self._heads = query.shape[1]
        num_queries, num_keys = params.mask.shape[2:]
        strips = Strips(call, plan, query.place)
        row_tokens = strips.plane_origins(num_queries) + strips.rows
        column_tokens = strips.plane_origins(num_keys) + strips.columns
        self.rows = DeviceRowIndex(row_tokens.reshape([-1]), chunkings.rows.tokens)
        self.lse_rows = self.rows
        self.columns = DeviceRowIndex(column_tokens.reshape([-1]), chunkings.columns.tokens)

        row_chunks, column_chunks = call.derived(
            ("chunks", device_name(query.place), chunkings),
            lambda: _touched_chunks(call, num_queries, num_keys, chunkings, query.place),
        )
        self.row_target = row_chunks.target(row_chunks.plane_origins + strips.rows)
        self.column_target = column_chunks.target(strips.untiled(column_chunks.plane_origins + strips.tiled_columns))

        # These two are [strips, heads or 1, height].
        self._sees_nothing: Tensor
        self._bias_shift: Tensor | None = None
        hidden = strips.hidden()
        if params.bias is None and slopes is None:
            self._sees_nothing = hidden.all(axis=-1)
            self.arguments = OperatorArguments(mode=SparseMode.DENSE, mask=hidden)
            return

        bias = masked_fill(self._bias_with_alibi(strips, params, slopes), hidden, _MINUS_INFINITY)
        if params.bias is not None:
            # The operator adds a bias, which a large enough score outweighs. It overwrites a score that its mask hides.
            hidden = bias < LOWEST
        bias = self._shift_rows(bias)
        # The operator scales the bias along with the scores.
        largest = LARGEST_BIAS[query.dtype]
        bias = (bias * (1 / params.scale)).clip(-largest, largest)
        if key_poison is not None:
            bias = self._add_to_columns(bias, key_poison)
        self.arguments = OperatorArguments(mode=SparseMode.DENSE, mask=hidden, bias=bias.astype(query.dtype))

    def _bias_with_alibi(self, strips: Strips, params: AttentionParams, slopes: Tensor | None) -> Tensor:
        """Return the caller's bias plus ALiBi, of which one may be absent: ``[strips, heads, height, width]``."""
        if slopes is None:
            return strips.cut_bias(params.bias, self._heads)
        alibi = strips.alibi(slopes, sqrt=params.alibi_sqrt)
        return alibi if params.bias is None else alibi + strips.cut_bias(params.bias, self._heads)

    def _shift_rows(self, bias: Tensor) -> Tensor:
        """Subtract each row's largest bias from the row. Remember that shift for the LSE, and which rows see nothing.

        Only the differences within a row matter to its weights. In half precision, a bias far from 0 would lose them.
        """
        row_max = bias.max(axis=-1)
        self._sees_nothing = row_max < LOWEST
        self._bias_shift = row_max.clip(min=LOWEST)
        return bias - self._bias_shift.unsqueeze(-1)

    def _add_to_columns(self, bias: Tensor, per_key: Tensor) -> Tensor:
        """Add ``[key tokens, kv heads]`` numbers to the columns of a ``[strips, heads, height, width]`` bias."""
        by_strip = self.to_operator_layout(self.columns.take(per_key))
        num_strips, width, kv_heads = by_strip.shape
        by_kv_head = bias.reshape([num_strips, kv_heads, -1, width])
        return (by_kv_head + by_strip.transpose([0, 2, 1]).unsqueeze(2)).reshape(bias.shape)

    def to_operator_layout(self, tokens: Tensor) -> Tensor:
        """Return the call's ``[tokens, ...]`` as the batch that the operator takes, ``[strips, length, ...]``."""
        return tokens.reshape([self._num_strips, -1, *tokens.shape[1:]])

    def read_results(self, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """Return the operator's output as float32 ``[tokens, heads, dim]``, and its flat LSE as ``[tokens, heads]``.

        A row that sees nothing in this call gets an output of 0 and an LSE of ``-inf``.
        """
        lse = lse.reshape([self._num_strips, self._heads, -1])
        if self._bias_shift is not None:
            lse = lse + self._bias_shift
        lse = masked_fill(lse, self._sees_nothing, _MINUS_INFINITY)
        lse = lse.transpose([0, 2, 1]).reshape([-1, self._heads])
        out = out.astype("float32").reshape([-1, *out.shape[2:]])
        return masked_fill(out, (lse < LOWEST).unsqueeze(-1), 0), lse

    def lse_for_backward(self, lse: Tensor) -> Tensor:
        """Return a ``[tokens, heads]`` LSE for the operator: ``[strips, heads, height]``, shifted and finite."""
        lse = self.to_operator_layout(lse).transpose([0, 2, 1])
        if self._bias_shift is not None:
            lse = (lse - self._bias_shift).clip(max=HUGE_LSE)
        return masked_fill(lse, self._sees_nothing, HUGE_LSE)


def _touched_chunks(
    call: DenseCall, num_queries: int, num_keys: int, chunkings: Chunkings, place: Place
) -> tuple[_JoinedChunks, _JoinedChunks]:
    """Return the chunks that the strips' rows touch, and those that their tiles' columns touch."""

    def touched(chunking: Chunking, plane_origins: Ints, first: Ints, last: Ints) -> _JoinedChunks:
        chunks, shifts = chunking.touched_by(plane_origins + first, plane_origins + last)
        return _JoinedChunks(
            chunks=chunks,
            length=chunking.joined_length(chunks),
            plane_origins=upload_int32(plane_origins + shifts, place),
        )

    plane = call.plane.astype("int64")
    first_rows = call.top[:, None]
    last_rows = first_rows + call.height - 1
    tile_starts = call.tiles[..., None] * call.tile
    first_columns = tile_starts.clip(max=num_keys - 1)
    last_columns = (tile_starts + call.tile - 1).clip(max=num_keys - 1)
    return (
        touched(chunkings.rows, plane[:, None] * num_queries, first_rows, last_rows),
        touched(chunkings.columns, plane[:, None, None] * num_keys, first_columns, last_columns),
    )
