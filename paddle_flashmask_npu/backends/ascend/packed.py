"""Preparing one variable-length call on the device."""

from typing import NamedTuple

import numpy as np
from paddle import Tensor

from ..._core.arrays import Ints, concat_ranges
from ..._core.paddle_compat import Place
from ..._core.rows import RowIndex
from ..._core.tensors import device_name
from ..contract import AttentionParams
from . import operator
from .accumulators import SPARE_CHUNK, Chunking, Chunkings, TouchedChunks
from .indices import DeviceRowIndex, upload_int32
from .operator import Alibi, OperatorArguments, SequenceEnds
from .planning import PackedCall, SparseMode


class _PackedIndices(NamedTuple):
    """The lists of tokens that a call needs. They are made once, and kept with the call."""

    rows: RowIndex
    lse_rows: RowIndex
    columns: RowIndex
    row_target: TouchedChunks
    column_target: TouchedChunks
    planes: RowIndex
    """The plane that each sequence lies in."""
    lse_to_token_order: DeviceRowIndex | None
    lse_to_operator_order: DeviceRowIndex | None
    """These two reorder a flat LSE. They are None if the sequences are equally long, as a transpose then does it."""


class PackedLaunch:
    """Where a variable-length call's tokens come from and its results go, and the arguments for its mask and ALiBi.

    Attributes:
        rows: The query tokens that the call reads. A row that pads a sequence repeats the sequence's last.
        lse_rows: The rows of the LSE that backward reads. A padding row reads a spare one after the last token.
        columns: The key tokens that the call reads.
        row_target: Where the output and the query's gradient go.
        column_target: Where the gradients of key and value go.
        arguments: The operator's arguments, less the scale and dropout.
    """

    def __init__(
        self, call: PackedCall, params: AttentionParams, query: Tensor, slopes: Tensor | None, chunkings: Chunkings
    ) -> None:
        """``query`` is ``[tokens, heads, dim]``. ``slopes`` are ``[planes, heads]``, or ``[heads]`` for all planes."""
        self._heads = query.shape[1]
        self._sequences = call.sequences
        self._indices = call.derived(
            (device_name(query.place), self._heads, chunkings),
            lambda: _indices_of(call, params.mask.num_queries, self._heads, chunkings, query.place),
        )
        self.rows = self._indices.rows
        self.lse_rows = self._indices.lse_rows
        self.columns = self._indices.columns
        self.row_target = self._indices.row_target
        self.column_target = self._indices.column_target
        self.arguments = _mask_arguments(call, query.place)
        if slopes is not None:
            sequence_slopes = slopes if slopes.ndim == 1 else self._indices.planes.take(slopes)
            alibi = Alibi(slopes=sequence_slopes, offset=call.alibi_offset, sqrt=params.alibi_sqrt)
            self.arguments = self.arguments._replace(alibi=alibi)

    def to_operator_layout(self, tokens: Tensor) -> Tensor:
        """Return ``[tokens, heads, dim]`` as the operator takes it, which for this kind of call is unchanged."""
        return tokens

    def read_results(self, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """Return the operator's output as ``[tokens, heads, dim]``, and its flat LSE as ``[tokens, heads]``."""
        reorder = self._indices.lse_to_token_order
        if reorder is None:
            lse = lse.reshape([self._sequences, self._heads, -1]).transpose([0, 2, 1])
        else:
            lse = reorder.take(lse)
        return out, lse.reshape([-1, self._heads])

    def lse_for_backward(self, lse: Tensor) -> Tensor:
        """Return a ``[tokens, heads]`` LSE in the operator's order: each sequence's ``[heads, queries]`` in turn."""
        reorder = self._indices.lse_to_operator_order
        if reorder is None:
            return lse.reshape([self._sequences, -1, self._heads]).transpose([0, 2, 1])
        return reorder.take(lse.reshape([-1]))


def _mask_arguments(call: PackedCall, place: Place) -> OperatorArguments:
    """Return the operator's arguments that say what each row sees."""
    mode = call.mode
    ends = SequenceEnds(queries=call.pieces.height.cumsum().tolist(), keys=call.pieces.width.cumsum().tolist())
    if mode is SparseMode.FULL:
        return OperatorArguments(mode=mode, mask=None, sequence_ends=ends)
    if mode is SparseMode.PREFIX:
        return OperatorArguments(
            mode=mode, mask=operator.prefix_mask(place), sequence_ends=ends, prefixes=call.prefixes
        )
    window = call.window if mode is SparseMode.BAND else None
    return OperatorArguments(mode=mode, mask=operator.triangle_mask(place), sequence_ends=ends, window=window)


def _indices_of(call: PackedCall, num_queries: int, heads: int, chunkings: Chunkings, place: Place) -> _PackedIndices:
    """List the tokens that the call reads and writes. ``num_queries`` is the number of rows in one plane."""
    pieces = call.pieces
    query_tokens = chunkings.rows.tokens
    padded_rows = concat_ranges(pieces.top, pieces.height)
    last_real_rows = (pieces.bottom - pieces.padding_rows - 1).repeat(pieces.height)
    is_padding = padded_rows > last_real_rows
    rows = RowIndex(np.minimum(padded_rows, last_real_rows), query_tokens)
    lse_rows = RowIndex(np.where(is_padding, query_tokens, padded_rows), query_tokens + 1) if is_padding.any() else rows

    to_token_order = None
    to_operator_order = None
    if (pieces.height != pieces.height[0]).any():
        stored_at = _statistics_order(pieces.height, heads)
        inverse = np.empty_like(stored_at)
        inverse[stored_at] = np.arange(len(stored_at), dtype=np.int32)
        # These have an entry for every head of every token, so only the device keeps them.
        to_token_order = DeviceRowIndex(upload_int32(stored_at, place), len(stored_at))
        to_operator_order = DeviceRowIndex(upload_int32(inverse, place), len(inverse))

    return _PackedIndices(
        rows=rows,
        lse_rows=lse_rows,
        columns=RowIndex(concat_ranges(pieces.left, pieces.width), chunkings.columns.tokens),
        row_target=_target(pieces.top, pieces.height, pieces.padding_rows, chunkings.rows),
        column_target=_target(pieces.left, pieces.width, np.zeros_like(pieces.width), chunkings.columns),
        planes=RowIndex(pieces.top // num_queries, query_tokens // num_queries),
        lse_to_token_order=to_token_order,
        lse_to_operator_order=to_operator_order,
    )


def _target(first_tokens: Ints, lengths: Ints, padding: Ints, chunking: Chunking) -> TouchedChunks:
    """Return where the results for these ranges of tokens go. The last ``padding`` of each go to the spare chunk."""
    last_real_tokens = first_tokens + lengths - padding - 1
    chunks, shifts = chunking.touched_by(first_tokens, last_real_tokens)
    positions = concat_ranges(first_tokens + shifts, lengths)
    joined_length = chunking.joined_length(chunks)
    if padding.any():
        is_padding = positions > (last_real_tokens + shifts).repeat(lengths)
        positions[is_padding] = joined_length
        chunks.append(SPARE_CHUNK)
        joined_length += 1
    return TouchedChunks(chunks=chunks, tokens=RowIndex(positions, joined_length))


def _statistics_order(lengths: Ints, heads: int) -> Ints:
    """Return where each (token, head) lies in statistics that hold each sequence's ``[heads, length]`` in turn.

    Two heads, over sequences of two tokens and three::

        token     0  1    2  3  4
        head 0    0  1    4  5  6
        head 1    2  3    7  8  9

    The result reads this table column by column: ``[0, 2, 1, 3, 4, 7, 5, 8, 6, 9]``.
    """
    sequence_origins = (lengths.cumsum() - lengths) * heads
    in_head_0 = concat_ranges(sequence_origins, lengths).astype(np.int32)
    head_strides = lengths.astype(np.int32).repeat(lengths)
    return (in_head_0[:, None] + head_strides[:, None] * np.arange(heads, dtype=np.int32)).reshape(-1)
