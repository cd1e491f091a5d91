"""Which pairs of a tile are visible, as bits, so that reading a tile costs the same however many runs a column has.

A pattern is uint32 ``[block_n, words]``, with ``words = ceil(block_m / 32)``. Bit ``i % 32`` of word ``i // 32`` says
that row ``i`` of the tile sees that column. Pairs past the mask's last row or column have the bit 0.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._core.arrays import Ints, ceil_div
from .flashmask import FlashMask, column_runs
from .ragged import RunList, column_groups

WORD_BITS = 32
Bits = NDArray[np.uint32]

WHOLE_TILE = -1
"""Stands in place of a pattern's number for a tile whose pairs are all visible."""

_FULL_WORD = np.uint32(2**WORD_BITS - 1)


class PatternedStretches(NamedTuple):
    """Stretches of live tiles that lie one below another and have one pattern, ordered by plane, column and row.

    Each field but ``bits`` has one entry for each stretch. Rows and columns are counted in tiles.
    """

    plane: Ints
    """The batch row times the mask's heads, plus the head."""
    column: Ints
    top: Ints
    bottom: Ints
    """One past the last row of tiles."""
    pattern: Ints
    """An index into ``bits``, or `WHOLE_TILE`."""
    bits: Bits
    """``[patterns, block_n, words]``. No two are equal."""


class PatternStore:
    """Numbers patterns, and keeps equal ones once. A regular mask, such as a dilated window, has only a few."""

    def __init__(self, block_m: int, block_n: int) -> None:
        self._shape = (block_n, ceil_div(block_m, WORD_BITS))
        self._numbers: dict[bytes, int] = {}

    def add(self, bits: Bits) -> Ints:
        """Return the number of each of ``[patterns, block_n, words]``."""
        known = self._numbers
        return np.array([known.setdefault(pattern.tobytes(), len(known)) for pattern in bits], np.int32)

    def bits(self) -> Bits:
        """Return all patterns in the order of their numbers, as a read-only ``[patterns, block_n, words]``."""
        return np.frombuffer(b"".join(self._numbers), np.uint32).reshape(-1, *self._shape)


def pack(visible: NDArray[np.bool_]) -> Bits:
    """Return booleans ``[..., block_m, columns]`` as bits ``[..., columns, words]``."""
    *leading, block_m, columns = visible.shape
    padded = np.zeros((*leading, columns, ceil_div(block_m, WORD_BITS) * WORD_BITS), np.bool_)
    padded[..., :block_m] = visible.swapaxes(-1, -2)
    return np.packbits(padded, axis=-1, bitorder="little").view(np.uint32)


def unpack(bits: Bits, block_m: int) -> NDArray[np.bool_]:
    """Return bits ``[..., block_n, words]`` as booleans ``[..., block_m, block_n]``."""
    by_column = np.unpackbits(np.ascontiguousarray(bits).view(np.uint8), axis=-1, count=block_m, bitorder="little")
    return by_column.view(np.bool_).swapaxes(-1, -2)


def whole_bits(mask: FlashMask, block_m: int, block_n: int, row: Ints, column: Ints) -> Bits:
    """Return the ``[tiles, block_n, words]`` patterns of whole tiles at these rows and columns of tiles."""
    rows_in_tile = np.minimum(block_m, mask.num_queries - row * block_m)
    rows_in_word = np.clip(rows_in_tile[:, None] - np.arange(0, block_m, WORD_BITS), 0, WORD_BITS)
    words = (2 ** rows_in_word.astype(np.int64) - 1).astype(np.uint32)
    is_key = column[:, None] * block_n + np.arange(block_n) < mask.num_keys
    return words[:, None, :] * is_key[:, :, None]


def patterned_stretches(mask: FlashMask, block_m: int, block_n: int) -> PatternedStretches:
    """Return a mask's live tiles with their patterns. The cost follows the runs, and the mask keeps the result."""
    return mask.derived(("patterned stretches", block_m, block_n), lambda: _find_stretches(mask, block_m, block_n))


def _find_stretches(mask: FlashMask, block_m: int, block_n: int) -> PatternedStretches:
    """Build `patterned_stretches`, a few columns of tiles at a time."""
    batch, heads, _, keys = mask.shape
    runs = column_runs(mask)
    # A strip is a column of tiles in one plane. These are the strips' first columns among those of all planes.
    strip_starts = (np.arange(batch * heads)[:, None] * keys + np.arange(0, keys, block_n)).ravel()
    strip_edges = np.append(strip_starts, batch * heads * keys)
    strips_per_plane = ceil_div(keys, block_n)

    store = PatternStore(block_m, block_n)
    found = [np.zeros((5, 0), np.int64)]
    for first, end in column_groups(np.diff(runs.offsets[strip_edges])):
        part = runs.between(strip_edges[first], strip_edges[end])
        strip, top, bottom, bits = _stretch_bits(part, mask, block_m, block_n)
        plane, column = np.divmod(strip, strips_per_plane)
        whole = whole_bits(mask, block_m, block_n, top, column)
        bits &= whole
        is_live = bits.any(axis=(1, 2))
        is_partial = is_live & (bits != whole).any(axis=(1, 2))
        pattern = np.full(len(strip), WHOLE_TILE)
        pattern[is_partial] = store.add(bits[is_partial])
        found.append(np.stack([plane, column, top, bottom, pattern])[:, is_live])

    plane, column, top, bottom, pattern = np.concatenate(found, axis=1)
    return PatternedStretches(plane=plane, column=column, top=top, bottom=bottom, pattern=pattern, bits=store.bits())


def _stretch_bits(runs: RunList, mask: FlashMask, block_m: int, block_n: int) -> tuple[Ints, Ints, Ints, Bits]:
    """Cut whole strips into stretches, and return the strip, top, bottom and bits of each. Some have no visible pair.

    A tile that holds an edge, which is a run's start or end, is a stretch by itself. The tiles from there to the next
    such tile are all alike. Each edge sets one bit, and then a row is visible if an odd number of bits are set in its
    column up to that row. One column with the runs [1, 3) and [5, 14), in tiles of four rows::

        stretch    tile 0    tile 1    tile 2    tile 3
        edges      0 1 0 1   0 1 0 0   0 0 0 0   0 0 1 0
        visible    0 1 1 0   0 1 1 1   1 1 1 1   1 1 0 0

    Bits that stand for no row of the tile, such as those past ``block_m``, may be set.
    """
    words = ceil_div(block_m, WORD_BITS)
    plane = runs.column // mask.num_keys
    tile_column, column_in_tile = np.divmod(runs.column - plane * mask.num_keys, block_n)
    strip_of_run = plane * ceil_div(mask.num_keys, block_n) + tile_column

    # All strips lie end to end on one line. An end may lie one past the last row, and a spare tile follows that.
    pitch = mask.num_queries // block_m + 2
    tile_row, row_in_tile = np.divmod(np.stack([runs.start, runs.end], axis=1), block_m)
    tile_on_line = (strip_of_run[:, None] * pitch + tile_row).ravel()

    # A column's edges that fall in one word are neighbours in the list, so they are added up first.
    word_of_edge = (row_in_tile // WORD_BITS).ravel()
    word_in_tile = column_in_tile.repeat(2) * words + word_of_edge
    starts_word = np.flatnonzero(np.diff(tile_on_line, prepend=-1) | np.diff(word_in_tile, prepend=-1))
    edge_bits = np.uint32(1) << (row_in_tile % WORD_BITS).astype(np.uint32).ravel()
    edge_words = np.bitwise_or.reduceat(edge_bits, starts_word)
    edge_tiles = tile_on_line[starts_word]

    # Neighbours often share a tile too, and dropping those repeats makes the sort cheap.
    distinct_tiles = np.unique(edge_tiles[np.diff(edge_tiles, prepend=-1) != 0])
    tops = np.union1d(distinct_tiles, distinct_tiles + 1)
    line = np.zeros((block_n, len(tops), words), np.uint32)
    line[column_in_tile[starts_word // 2], tops.searchsorted(edge_tiles), word_of_edge[starts_word]] = edge_words
    bits = _running_parity(line.reshape(block_n, -1)).reshape(line.shape).swapaxes(0, 1)

    strip, top = np.divmod(tops, pitch)
    bottom = top + np.diff(tops, append=tops[-1:])
    return strip, top, bottom, np.ascontiguousarray(bits)


def _running_parity(words: Bits) -> Bits:
    """Return, for each line of bits ``[lines, words]``, whether an odd number of bits are set up to each bit."""
    for shift in (1, 2, 4, 8, 16):
        words = words ^ (words << np.uint32(shift))
    # A word's top bit now holds the parity of the whole word, which flips all later words.
    flips = (words >> np.uint32(WORD_BITS - 1)) * _FULL_WORD
    return words ^ flips ^ np.bitwise_xor.accumulate(flips, axis=1)
