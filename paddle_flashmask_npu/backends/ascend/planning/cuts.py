"""Cutting pieces until each fits a call."""

import math
from dataclasses import replace

import numpy as np

from ...._core.arrays import Ints, concat_ranges
from .limits import BIAS_COST, Limits
from .pieces import Pieces, joined, without_prefixes

_SQUARING_ROUNDS = 3


def within_bounds(pieces: Pieces, tokens: int, cells: int) -> Pieces:
    """Parts with at most ``tokens`` rows and columns, and at most ``cells`` cells."""
    large = (np.maximum(pieces.height, pieces.width) > tokens) | (pieces.height * pieces.width > cells)
    if not large.any():
        return pieces
    side = min(tokens, math.isqrt(cells))
    strips = _cut_rows(without_prefixes(pieces[large]), side)
    owner, number = _numbered(-(-strips.width // side))
    parts = strips[owner]
    left = parts.left + number * side
    return joined([pieces[~large], replace(parts, left=left, right=np.minimum(left + side, parts.right)).trimmed()])


def for_alibi(pieces: Pieces, diagonal: Ints, columns: Ints, limits: Limits) -> tuple[Pieces, Ints]:
    """Squares whose positions have no gaps, as the operator's own ALiBi needs.

    ``diagonal`` and ``columns`` are each token's position. The second result lists the `Pieces.whole` that are left
    out, because they would fall into so many squares that building their bias is cheaper.
    """
    row_gaps, column_gaps = (np.flatnonzero(np.diff(at) != 1) + 1 for at in (diagonal, columns))
    spans = _spans(row_gaps, pieces.top, pieces.bottom) * _spans(column_gaps, pieces.left, pieces.right)
    fits = (spans == 1) & (pieces.height == pieces.width)
    rest = pieces[~fits]
    budget = np.bincount(rest.whole, rest.pairs) * BIAS_COST / limits.call_cost
    refused = np.bincount(rest.whole, spans[~fits]) > budget
    parts = _cut_at_gaps(without_prefixes(rest[~refused[rest.whole]]), row_gaps, column_gaps)
    for _ in range(_SQUARING_ROUNDS):
        counts = np.maximum(-(-parts.height // parts.width), parts.width // parts.height)
        refused |= np.bincount(parts.whole, counts, len(budget)) > budget
        parts = _nearer_square(parts[~refused[parts.whole]])
    refused[parts.whole[parts.height > parts.width]] = True
    squares, left_out = joined([pieces[fits], _padded(parts)]), np.flatnonzero(refused)
    return squares[~np.isin(squares.whole, left_out)], left_out


def _nearer_square(pieces: Pieces) -> Pieces:
    """Cut squares off the top of tall pieces, and off the right of wide ones, which is where a diagonal lies."""
    tall = pieces.height > pieces.width
    wide = pieces[~tall]
    counts = wide.width // wide.height
    owner, number = _numbered(counts)
    parts = wide[owner]
    right = parts.right - number * parts.height
    left = np.where(number == counts[owner] - 1, parts.left, right - parts.height)
    return joined([_cut_rows(pieces[tall], pieces.width[tall]), replace(parts, left=left, right=right).trimmed()])


def _padded(pieces: Pieces) -> Pieces:
    padding = pieces.width - pieces.height
    low = np.where(pieces.hidden_below == 0, pieces.low - padding, pieces.low)
    return replace(pieces, bottom=pieces.bottom + padding, low=low, padding=padding)


def _cut_rows(pieces: Pieces, step: int | Ints) -> Pieces:
    owner, number = _numbered(-(-pieces.height // step))
    parts, step = pieces[owner], np.broadcast_to(step, len(pieces))[owner]
    top = parts.top + number * step
    return replace(parts, top=top, bottom=np.minimum(top + step, parts.bottom)).trimmed()


def _cut_at_gaps(pieces: Pieces, row_gaps: Ints, column_gaps: Ints) -> Pieces:
    owner, top, bottom = _between_gaps(row_gaps, pieces.top, pieces.bottom)
    pieces = replace(pieces[owner], top=top, bottom=bottom).trimmed()
    owner, left, right = _between_gaps(column_gaps, pieces.left, pieces.right)
    return replace(pieces[owner], left=left, right=right).trimmed()


def _spans(gaps: Ints, first: Ints, last: Ints) -> Ints:
    """Into how many spans the gaps divide each range. A gap at ``n`` lies before token ``n``."""
    return gaps.searchsorted(last) - gaps.searchsorted(first, side="right") + 1


def _between_gaps(gaps: Ints, first: Ints, last: Ints) -> tuple[Ints, Ints, Ints]:
    """For each of those spans, the number of its range, its first token and its end."""
    owner, number = _numbered(_spans(gaps, first, last))
    edges = np.concatenate([[0], gaps, [last.max(initial=0)]])
    at = gaps.searchsorted(first, side="right")[owner] + number
    return owner, np.maximum(edges[at], first[owner]), np.minimum(edges[at + 1], last[owner])


def _numbered(counts: Ints) -> tuple[Ints, Ints]:
    """For ``counts[n]`` parts of each piece ``n``: each part's piece, and its number within that piece."""
    return np.arange(len(counts)).repeat(counts), concat_ranges(0, counts)
