"""Packing pieces into as few variable-length calls as their shapes and rows allow.

The sequences of one call share a sparse mode, a window and an ALiBi offset, and no two of them hold the same row.
"""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...._core.arrays import Ints
from .calls import PackedCall, SparseMode
from .limits import Limits
from .pieces import Pieces

_NO_WINDOW = (0, 0)
_PLAIN_MODES = (SparseMode.FULL, SparseMode.CAUSAL, SparseMode.TOP_LEFT_CAUSAL)
"""The modes that need no window and no prefix, in order of preference."""


class PieceGroup(NamedTuple):
    """Pieces, in order of their rows, that could be one call if calls had no limit on their size."""

    pieces: Pieces
    alibi_offset: int


def group_pieces(pieces: Pieces, alibi_offsets: Ints) -> Iterator[PieceGroup]:
    """Yield groups whose pieces fit one sparse mode, have one ALiBi offset and share no row.

    The piece with the least choice of modes picks one, and takes along every other piece that fits it. Then the rest
    do the same.
    """
    order = _least_choice_first(pieces)
    pieces = pieces[order]
    alibi_offsets = alibi_offsets[order]
    while len(pieces):
        mode, window = _common_mode(pieces[:1])
        alibi_offset = int(alibi_offsets[0])
        taken = _fits(pieces, mode, window) & (alibi_offsets == alibi_offset)
        for disjoint in _split_by_shared_rows(pieces[taken]):
            yield PieceGroup(pieces=disjoint, alibi_offset=alibi_offset)
        pieces = pieces[~taken]
        alibi_offsets = alibi_offsets[~taken]


def packed_calls(group: PieceGroup, limits: Limits, *, max_keys: int, max_area: int) -> Iterator[PackedCall]:
    """Yield the group's pieces in order, as calls that each take as many as these bounds allow."""
    pieces = group.pieces
    max_sequences = limits.prefix_sequences if pieces.has_prefix.any() else limits.sequences
    rows_before = np.append(0, pieces.height.cumsum())
    keys_before = np.append(0, pieces.width.cumsum())
    area_before = np.append(0, (pieces.height * pieces.width).cumsum())

    def end_within(size_before: Ints, first: int, bound: int) -> int:
        """Return the end of the longest slice from ``first`` whose sizes add up to ``bound`` at most."""
        return int(size_before.searchsorted(size_before[first] + bound, side="right")) - 1

    first = 0
    while first < len(pieces):
        end = min(
            first + max_sequences,
            end_within(rows_before, first, limits.tokens),
            end_within(keys_before, first, max_keys),
            end_within(area_before, first, max_area),
        )
        end = max(end, first + 1)  # Padding to a square may have taken one piece past the bound on area.
        sequences = pieces[first:end]
        mode, window = _common_mode(sequences)
        yield PackedCall(pieces=sequences, mode=mode, window=window, alibi_offset=group.alibi_offset)
        first = end


def _least_choice_first(pieces: Pieces) -> Ints:
    """Return the order of the pieces from those that the fewest sparse modes fit to those that the most do.

    Take causal documents of one, two and four tokens, where a row sees its own key and the one before::

        x         x .         x . . .
                  x x         x x . .
                              . x x .
                              . . x x
        full      causal      two-sided band
        rank 5    rank 4      rank 1

    The band goes first. Its window of one key fits the two shorter documents as well, so all three share a call. In
    the opposite order, each would pick a mode that the longer ones don't fit, and there would be three calls.
    """
    is_one_sided = (pieces.hidden_above == 0) | (pieces.hidden_below == 0)
    # `np.select` gives each piece the rank of the first of these lines that holds for it.
    shape_of_rank = {
        0: pieces.has_prefix,
        5: _fits(pieces, SparseMode.FULL),
        4: _fits(pieces, SparseMode.CAUSAL),
        3: _fits(pieces, SparseMode.TOP_LEFT_CAUSAL),
        2: is_one_sided,
    }
    two_sided_band_rank = 1
    rank = np.select(list(shape_of_rank.values()), list(shape_of_rank), default=two_sided_band_rank)
    # Within a rank the widest band goes first, because its window leaves room for the most others.
    band_width = pieces.max_offset - pieces.min_offset
    return np.lexsort((-band_width, rank))


def _window_sides(pieces: Pieces) -> tuple[Ints, Ints]:
    """Return how many keys each piece reaches before, and after, the diagonal that ends in its bottom right corner."""
    diagonal_offset = pieces.right - pieces.bottom
    return diagonal_offset - pieces.min_offset, pieces.max_offset - diagonal_offset


def _fits(pieces: Pieces, mode: SparseMode, window: tuple[int, int] = _NO_WINDOW) -> NDArray[np.bool_]:
    """Return, for each piece, whether the operator in this mode would show exactly the piece's visible pairs."""
    open_above = pieces.hidden_above == 0
    open_below = pieces.hidden_below == 0
    before, after = _window_sides(pieces)
    if mode is SparseMode.PREFIX:
        # A rectangle is all prefix, and a causal piece has a prefix that adds nothing.
        return open_below & (pieces.has_prefix | open_above | (after == 0))
    if mode is SparseMode.FULL:
        fits = open_below & open_above
    elif mode is SparseMode.CAUSAL:
        fits = open_below & (after == 0)
    elif mode is SparseMode.TOP_LEFT_CAUSAL:
        fits = open_below & (pieces.max_offset == pieces.left - pieces.top)
    else:
        # On a side where the piece hides nothing, a wider window changes nothing.
        window_before, window_after = window
        fits_before = np.where(open_below, before <= window_before, before == window_before)
        fits_after = np.where(open_above, after <= window_after, after == window_after)
        fits = fits_before & fits_after
    return fits & ~pieces.has_prefix


def _common_mode(pieces: Pieces) -> tuple[SparseMode, tuple[int, int]]:
    """Return the plainest sparse mode that fits all of these pieces, and its window. There must be one."""
    for mode in _PLAIN_MODES:
        if _fits(pieces, mode).all():
            return mode, _NO_WINDOW
    before, after = _window_sides(pieces)
    window = (int(before.max()), int(after.max()))
    if _fits(pieces, SparseMode.BAND, window).all():
        return SparseMode.BAND, window
    return SparseMode.PREFIX, _NO_WINDOW


def _split_by_shared_rows(pieces: Pieces) -> list[Pieces]:
    """Split the pieces into the fewest groups in which no row occurs twice.

    Going down the rows, each piece joins the first group whose last piece has ended. So pieces over the rows ``0..3``,
    ``1..2`` and ``3..5`` make two groups: the first piece with the third, and the second alone.
    """
    pieces = pieces[np.argsort(pieces.top, kind="stable")]
    bottoms = pieces.bottom - pieces.padding_rows
    if (pieces.top[1:] >= bottoms[:-1]).all():
        return [pieces]

    groups: list[list[int]] = []
    busy: list[tuple[int, int]] = []  # A heap of (the row where a group's last piece ends, that group).
    free: list[int] = []  # A heap of the groups whose last piece has ended.
    for piece, (top, bottom) in enumerate(zip(pieces.top.tolist(), bottoms.tolist(), strict=True)):
        while busy and busy[0][0] <= top:
            _, ended = heapq.heappop(busy)
            heapq.heappush(free, ended)
        if free:
            group = heapq.heappop(free)
        else:
            group = len(groups)
            groups.append([])
        groups[group].append(piece)
        heapq.heappush(busy, (bottom, group))
    return [pieces[members] for members in groups]
