"""Cutting pieces until each fits a call."""

import math
from dataclasses import replace

import numpy as np

from ...._core.arrays import Ints, ceil_div, concat_ranges
from .limits import BIAS_COST
from .pieces import Pieces, concat_pieces, without_prefixes

_SQUARING_ROUNDS = 3


def cut_to_size(pieces: Pieces, *, max_side: int, max_area: int) -> Pieces:
    """Cut each piece that has too many rows, too many columns or too large an area into a grid of parts that fit."""
    too_long = np.maximum(pieces.height, pieces.width) > max_side
    too_large = too_long | (pieces.height * pieces.width > max_area)
    if not too_large.any():
        return pieces
    side = min(max_side, math.isqrt(max_area))
    strips = _cut_rows(without_prefixes(pieces[too_large]), side)
    return concat_pieces([pieces[~too_large], _cut_columns(strips, side)])


def cut_into_squares(pieces: Pieces, diagonal: Ints, columns: Ints, call_cost: int) -> tuple[Pieces, Ints]:
    """Cut and pad pieces into squares of consecutive positions, which is all that the operator's own ALiBi takes.

    Each square may need a call of its own. So a piece is given up if it would fall into so many squares that building
    its ALiBi as a bias is cheaper.

    Args:
        pieces: The pieces to cut.
        diagonal: The global position of each query token's diagonal.
        columns: The global position of each key token.
        call_cost: The cost of one more call, in pairs.

    Returns:
        The squares, and the `Pieces.parent` numbers of the pieces that were given up.
    """
    row_gaps = _gaps(diagonal)
    column_gaps = _gaps(columns)
    row_segments = _count_segments(row_gaps, pieces.top, pieces.bottom)
    column_segments = _count_segments(column_gaps, pieces.left, pieces.right)
    gapless_parts = row_segments * column_segments
    is_ready = (gapless_parts == 1) & (pieces.height == pieces.width)
    unready = pieces[~is_ready]

    # These two have an entry for each parent. Parts are counted before they are made, as there could be millions.
    affordable_parts = np.bincount(unready.parent, unready.pairs) * BIAS_COST / call_cost
    given_up = np.bincount(unready.parent, gapless_parts[~is_ready]) > affordable_parts
    parts = _cut_at_gaps(without_prefixes(unready[~given_up[unready.parent]]), row_gaps, column_gaps)
    for _ in range(_SQUARING_ROUNDS):
        parts_after_cut = np.maximum(ceil_div(parts.height, parts.width), parts.width // parts.height)
        given_up |= np.bincount(parts.parent, parts_after_cut, minlength=len(given_up)) > affordable_parts
        parts = _cut_off_squares(parts[~given_up[parts.parent]])

    # A part that is still too wide can take padding rows. Padding keys would be seen, so a tall one has no cure.
    given_up[parts.parent[parts.height > parts.width]] = True
    given_up_parents = np.flatnonzero(given_up)
    squares = concat_pieces([pieces[is_ready], _padded_to_squares(parts)])
    return squares[~np.isin(squares.parent, given_up_parents)], given_up_parents


def _cut_off_squares(pieces: Pieces) -> Pieces:
    """Cut squares off the top of tall pieces, and off the right of wide ones, which is where a diagonal lies.

    What is left of a tall piece is a part of its own. What is left of a wide one stays with the leftmost square::

        a a          b b b a a
        a a          b b b a a
        b b
    """
    is_tall = pieces.height > pieces.width
    tall = pieces[is_tall]
    wide = pieces[~is_tall]

    counts = wide.width // wide.height
    owner, part_number = _number_parts(counts)
    parts = wide[owner]
    right = parts.right - part_number * parts.height
    is_leftmost = part_number == counts[owner] - 1
    left = np.where(is_leftmost, parts.left, right - parts.height)
    return concat_pieces([_cut_rows(tall, tall.width), replace(parts, left=left, right=right).trimmed()])


def _padded_to_squares(pieces: Pieces) -> Pieces:
    """Add rows at the bottom of each wide piece until it is square."""
    padding_rows = pieces.width - pieces.height
    # Where nothing is hidden below, the offset follows the corner down, so that the piece keeps its sparse mode.
    min_offset = np.where(pieces.hidden_below == 0, pieces.min_offset - padding_rows, pieces.min_offset)
    return replace(pieces, bottom=pieces.bottom + padding_rows, min_offset=min_offset, padding_rows=padding_rows)


def _cut_rows(pieces: Pieces, height: int | Ints) -> Pieces:
    """Cut each piece, from its top, into parts of this height, which may be one number or one for each piece."""
    owner, part_number = _number_parts(ceil_div(pieces.height, height))
    parts = pieces[owner]
    part_height = np.broadcast_to(height, len(pieces))[owner]
    top = parts.top + part_number * part_height
    return replace(parts, top=top, bottom=np.minimum(top + part_height, parts.bottom)).trimmed()


def _cut_columns(pieces: Pieces, width: int) -> Pieces:
    """Cut each piece, from its left, into parts of this width."""
    owner, part_number = _number_parts(ceil_div(pieces.width, width))
    parts = pieces[owner]
    left = parts.left + part_number * width
    return replace(parts, left=left, right=np.minimum(left + width, parts.right)).trimmed()


def _cut_at_gaps(pieces: Pieces, row_gaps: Ints, column_gaps: Ints) -> Pieces:
    """Cut the pieces before each of these rows and columns."""
    owner, top, bottom = _split_at_gaps(row_gaps, pieces.top, pieces.bottom)
    strips = replace(pieces[owner], top=top, bottom=bottom).trimmed()
    owner, left, right = _split_at_gaps(column_gaps, strips.left, strips.right)
    return replace(strips[owner], left=left, right=right).trimmed()


def _gaps(positions: Ints) -> Ints:
    """Return the tokens whose position doesn't follow that of the token before: ``[0, 1, 2, 8, 9]`` gives ``[3]``."""
    return np.flatnonzero(np.diff(positions) != 1) + 1


def _count_segments(gaps: Ints, starts: Ints, ends: Ints) -> Ints:
    """Return into how many segments the gaps divide each range of tokens. A gap at ``n`` lies before token ``n``."""
    gaps_inside = gaps.searchsorted(ends) - gaps.searchsorted(starts, side="right")
    return gaps_inside + 1


def _split_at_gaps(gaps: Ints, starts: Ints, ends: Ints) -> tuple[Ints, Ints, Ints]:
    """Split ranges of tokens at the gaps. Return, for each segment, the number of its range, its start and its end.

    A gap at 3 splits the ranges ``0..2`` and ``2..5`` into ``0..2`` of range 0, and ``2..3`` and ``3..5`` of range 1.
    """
    owner, segment_number = _number_parts(_count_segments(gaps, starts, ends))
    edges = np.concatenate([[0], gaps, [ends.max(initial=0)]])
    edge_before = gaps.searchsorted(starts, side="right")[owner] + segment_number
    segment_starts = np.maximum(edges[edge_before], starts[owner])
    segment_ends = np.minimum(edges[edge_before + 1], ends[owner])
    return owner, segment_starts, segment_ends


def _number_parts(counts: Ints) -> tuple[Ints, Ints]:
    """Given how many parts each piece has, return each part's piece, and its number within that piece.

    Counts ``[2, 3]`` give the pieces ``[0, 0, 1, 1, 1]`` and the numbers ``[0, 1, 0, 1, 2]``.
    """
    return np.arange(len(counts)).repeat(counts), concat_ranges(0, counts)
