"""A variable-length call on the device."""

from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ..._core.arrays import Ints, concat_ranges
from ..contract import AttentionParams
from . import operator
from .planning import Mode, PackedCall
from .tokens import Index, index_of, upload
from .totals import SPARE, Banding, Bandings, Reach


class _Uploads(NamedTuple):
    rows: Index
    targets: Index
    columns: Index
    row_reach: Reach
    column_reach: Reach
    planes: Tensor
    to_tokens: Tensor | None
    to_sequences: Tensor | None
    """These reorder the statistics, unless all sequences are as long as each other."""


class PackedStep:
    """Where a call's tokens come from and its results go, and the operator's arguments for its mask and ALiBi.

    ``targets`` are ``rows``, but for those that pad a sequence, which are the spare row after the last.
    """

    def __init__(
        self, call: PackedCall, params: AttentionParams, slopes: Tensor | None, query: Tensor, bandings: Bandings
    ) -> None:
        """``query`` is folded, and ``slopes`` are ``[planes, heads]``, or ``[heads]`` if all planes share them."""
        (_, self._heads, _), place, self._sequences = query.shape, query.place, call.sequences
        self._uploads = uploads = call.derived(
            (str(place), self._heads, bandings),
            lambda: _uploaded(call, params.mask.num_queries, bandings, self._heads, place),
        )
        self.rows, self.targets, self.columns = uploads.rows, uploads.targets, uploads.columns
        self.row_reach, self.column_reach = uploads.row_reach, uploads.column_reach
        self.arguments = _mask_arguments(call, place)
        if slopes is not None:
            slopes = slopes if slopes.ndim == 1 else paddle.gather(slopes, uploads.planes)
            alibi = operator.Alibi(slopes, call.alibi_offset, params.alibi_sqrt)
            self.arguments = self.arguments._replace(alibi=alibi)

    def shaped(self, tokens: Tensor) -> Tensor:
        return tokens

    def results(self, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """The operator's output and LSE, as ``[tokens, heads, dim]`` and ``[tokens, heads]``."""
        if self._uploads.to_tokens is None:
            lse = lse.reshape([self._sequences, self._heads, -1]).transpose([0, 2, 1])
        else:
            lse = paddle.gather(lse, self._uploads.to_tokens)
        return out, lse.reshape([-1, self._heads])

    def operator_lse(self, lse: Tensor) -> Tensor:
        """A ``[tokens, heads]`` LSE, as the operator takes it."""
        if self._uploads.to_sequences is None:
            return lse.reshape([self._sequences, -1, self._heads]).transpose([0, 2, 1])
        return paddle.gather(lse.reshape([-1]), self._uploads.to_sequences)


def _mask_arguments(call: PackedCall, place: Any) -> operator.Arguments:
    pieces, mode = call.pieces, call.mode
    lengths = pieces.height.cumsum().tolist(), pieces.width.cumsum().tolist()
    if mode is Mode.PREFIX:
        return operator.Arguments(mode, operator.prefix_triangle(place), lengths=lengths, prefix=call.prefixes)
    mask = None if mode is Mode.FULL else operator.triangle(place)
    return operator.Arguments(mode, mask, call.window if mode is Mode.BAND else None, lengths)


def _uploaded(call: PackedCall, num_queries: int, bandings: Bandings, heads: int, place: Any) -> _Uploads:
    pieces = call.pieces
    rows, last = concat_ranges(pieces.top, pieces.height), (pieces.bottom - pieces.padding - 1).repeat(pieces.height)
    sources = index_of(np.minimum(rows, last), place)
    targets = upload(np.where(rows > last, bandings.rows.tokens, rows), place) if pieces.padding.any() else sources
    columns = index_of(concat_ranges(pieces.left, pieces.width), place)
    row_reach = _reach(pieces.top, pieces.height, pieces.padding, bandings.rows, place)
    column_reach = _reach(pieces.left, pieces.width, np.zeros_like(pieces.width), bandings.columns, place)
    planes = upload(pieces.top // num_queries, place)
    if (pieces.height == pieces.height[0]).all():
        return _Uploads(sources, targets, columns, row_reach, column_reach, planes, None, None)
    stored_at = _statistics_order(pieces.height, heads)
    inverse = np.empty_like(stored_at)
    inverse[stored_at] = np.arange(len(stored_at), dtype=np.int32)
    orders = upload(stored_at, place), upload(inverse, place)
    return _Uploads(sources, targets, columns, row_reach, column_reach, planes, *orders)


def _reach(firsts: Ints, lengths: Ints, padding: Ints, banding: Banding, place: Any) -> Reach:
    """Of runs of tokens whose lengths include the padding at their ends."""
    lasts = firsts + lengths - padding - 1
    bands, shifts = banding.touched(firsts, lasts)
    tokens = concat_ranges(firsts + shifts, lengths)
    if padding.any():
        tokens[tokens > (lasts + shifts).repeat(lengths)] = banding.joined_length(bands)
        bands.append(SPARE)
    return Reach(bands, index_of(tokens, place))


def _statistics_order(lengths: Ints, heads: int) -> Ints:
    """Where each (token, head) lies in statistics that are stored as each sequence's ``[heads, length]`` in turn."""
    first_head = concat_ranges((lengths.cumsum() - lengths) * heads, lengths).astype(np.int32)
    steps = lengths.astype(np.int32).repeat(lengths)
    return (first_head[:, None] + steps[:, None] * np.arange(heads, dtype=np.int32)).reshape(-1)
