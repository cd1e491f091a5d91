"""Batching pieces into as few variable-length calls as their shapes and rows allow."""

import heapq
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ...._core.arrays import Ints
from .calls import Mode, PackedCall
from .limits import Limits
from .pieces import Pieces

Fit = NDArray[np.bool_]


def layers_of(pieces: Pieces, alibi_offsets: Ints) -> Iterator[tuple[Pieces, int]]:
    """Sets of pieces that one mode describes and that share no row, each in order of rows, with its ALiBi offset."""
    # The piece that fewest modes describe chooses first, and takes along all that its choice describes too.
    order = np.argsort(_freedom(pieces), kind="stable")
    pieces, alibi_offsets = pieces[order], alibi_offsets[order]
    while len(pieces):
        together = _fit(pieces, *_description(pieces[:1])) & (alibi_offsets == alibi_offsets[0])
        for layer in _without_shared_rows(pieces[together]):
            yield layer, int(alibi_offsets[0])
        pieces, alibi_offsets = pieces[~together], alibi_offsets[~together]


def calls_of(layer: Pieces, alibi_offset: int, limits: Limits, keys: int, cells: int) -> Iterator[PackedCall]:
    """The layer, in calls of at most so many keys and cells."""
    sequences = limits.prefix_sequences if layer.has_prefix.any() else limits.sequences
    sizes = (layer.height, limits.tokens), (layer.width, keys), (layer.height * layer.width, cells)
    totals = [(np.append(0, size.cumsum()), most) for size, most in sizes]
    first = 0
    while first < len(layer):
        fitting = min(int(total.searchsorted(total[first] + most, side="right")) - 1 for total, most in totals)
        last = max(first + 1, min(fitting, first + sequences))
        yield PackedCall(layer[first:last], *_description(layer[first:last]), alibi_offset)
        first = last


def _sides(pieces: Pieces) -> tuple[Ints, Ints]:
    """How far each piece reaches before and after its bottom-right diagonal."""
    diagonal = pieces.right - pieces.bottom
    return diagonal - pieces.low, pieces.high - diagonal


def _fit(pieces: Pieces, mode: Mode, window: tuple[int, int] = (0, 0)) -> Fit:
    """Which of the pieces this mode describes exactly."""
    open_above, open_below = pieces.hidden_above == 0, pieces.hidden_below == 0
    before, after = _sides(pieces)
    if mode is Mode.PREFIX:
        return open_below & (pieces.has_prefix | open_above | (after == 0))
    if mode is Mode.FULL:
        fits = open_below & open_above
    elif mode is Mode.CAUSAL:
        fits = open_below & (after == 0)
    elif mode is Mode.TOP_LEFT_CAUSAL:
        fits = open_below & (pieces.high == pieces.left - pieces.top)
    else:
        fits = np.where(open_below, before <= window[0], before == window[0])
        fits &= np.where(open_above, after <= window[1], after == window[1])
    return fits & ~pieces.has_prefix


_PLAINEST_FIRST = (Mode.FULL, Mode.CAUSAL, Mode.TOP_LEFT_CAUSAL)


def _description(pieces: Pieces) -> tuple[Mode, tuple[int, int]]:
    """The plainest mode, with its window, for pieces that some mode describes together."""
    for mode in _PLAINEST_FIRST:
        if _fit(pieces, mode).all():
            return mode, (0, 0)
    before, after = _sides(pieces)
    window = int(before.max()), int(after.max())
    return (Mode.BAND, window) if _fit(pieces, Mode.BAND, window).all() else (Mode.PREFIX, (0, 0))


def _freedom(pieces: Pieces) -> Ints:
    """Lowest for prefixes and then for bands, the widest of which leave room for the most others."""
    is_plain = [_fit(pieces, mode) for mode in _PLAINEST_FIRST]
    open_side = (pieces.hidden_above == 0) | (pieces.hidden_below == 0)
    rank = np.select([pieces.has_prefix, *is_plain, open_side], [0, 5, 4, 3, 2], 1)
    return rank * 2**32 - (pieces.high - pieces.low)


def _without_shared_rows(pieces: Pieces) -> list[Pieces]:
    """The fewest layers in which no row occurs twice."""
    pieces = pieces[np.argsort(pieces.top, kind="stable")]
    bottoms = pieces.bottom - pieces.padding
    if (pieces.top[1:] >= bottoms[:-1]).all():
        return [pieces]
    layers: list[list[int]] = []
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    for n, (top, bottom) in enumerate(zip(pieces.top.tolist(), bottoms.tolist(), strict=True)):
        while busy and busy[0][0] <= top:
            heapq.heappush(free, heapq.heappop(busy)[1])
        if not free:
            free.append(len(layers))
            layers.append([])
        layer = heapq.heappop(free)
        layers[layer].append(n)
        heapq.heappush(busy, (bottom, layer))
    return [pieces[layer] for layer in layers]
