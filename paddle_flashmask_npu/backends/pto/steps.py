"""A mask's live tiles, cut into the steps that the kernel takes, with the bits of the steps that need masking."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._core.arrays import Ints, ceil_div
from ...masks import FlashMask
from ...masks.positions import Positions
from ...masks.ragged import offsets_of
from ...masks.tile_bits import WHOLE_TILE, Bits, pack, unpack
from ...masks.tile_list import list_tiles

TILE = 128
STEP_TILES = 4
STEP_SIZES = (4, 2, 1)
UNMASKED = -1

_PATTERNS_AT_ONCE = 1024
"""So many patterns take 16 MiB while they are transposed."""


class Steps(NamedTuple):
    """The steps of one sweep, ordered by plane and strip. Every strip has at least one.

    A strip with the live tiles 0 to 6, of which the tiles 0 and 6 are partly hidden, has three steps::

        tiles                4                    2          1
        first_other_tokens   128, 256, 384, 512   640, 0     768
        bits_start           UNMASKED             0          1024
    """

    planes: tuple[int, int]
    """The batch rows and the heads that the mask and the block mask have between them."""
    strips: int
    """The strips in each plane."""
    first: Ints
    """``[planes * strips + 1]``: each strip's first step."""
    tiles: Ints
    """``[steps]``: one of `STEP_SIZES`."""
    first_other_tokens: Ints
    """``[steps, STEP_TILES]``: where each of a step's tiles begins."""
    bits_start: Ints
    """``[steps]``: the word of ``bits`` at which a step's own begin, or `UNMASKED`."""
    bits: Bits
    """``[words]``. A step's are ``[TILE own tokens, tiles * TILE / 32]``. Steps with equal bits share them."""


def list_steps(mask: FlashMask, block_mask: NDArray[np.bool_] | None, positions: Positions, *, by_keys: bool) -> Steps:
    """Return the steps of a sweep whose strips are of queries, or with ``by_keys`` of keys."""
    live = list_tiles(mask, TILE, TILE, block_mask, positions, by_keys=by_keys)
    own_length = mask.num_keys if by_keys else mask.num_queries
    other_length = mask.num_queries if by_keys else mask.num_keys

    # Three more patterns follow the mask's own: all of a tile, the part of a short last tile that exists, and none.
    visible_tokens = np.array([TILE, other_length % TILE, 0])
    extra_patterns = pack(np.broadcast_to(np.arange(TILE)[:, None] < visible_tokens[:, None, None], (3, TILE, TILE)))
    patterns = np.concatenate([live.bits if by_keys else _transposed(live.bits), extra_patterns])
    all_visible, short_tile, none_visible = range(len(live.bits), len(patterns))

    first_token = live.tile.astype(np.int64) * TILE
    unmasked_pattern = np.where(first_token + TILE > other_length, short_tile, all_visible)
    pattern = np.where(live.pattern == WHOLE_TILE, unmasked_pattern, live.pattern)

    # A strip that sees nothing must still write its results, so it gets one tile past the last token.
    live_counts = np.diff(live.first)
    empty_at = live.first[:-1][live_counts == 0]
    first_token = np.insert(first_token, empty_at, other_length)
    pattern = np.insert(pattern, empty_at, none_visible)
    counts = np.maximum(live_counts, 1)

    # One masked tile makes its whole step pay for masking, so a strip's masked tiles go together, at its end.
    strip = np.repeat(np.arange(len(counts)), counts)
    order = np.lexsort((pattern != all_visible, strip))
    first_tile, tiles = _cut_into_steps(counts, strip)
    # A short step repeats its last tile in the places that it doesn't use.
    tiles_of_step = order[first_tile[:, None] + np.minimum(np.arange(STEP_TILES), tiles[:, None] - 1)]
    bits_start, bits = _join_patterns(patterns, pattern[tiles_of_step], tiles, all_visible)
    return Steps(
        planes=live.planes,
        strips=ceil_div(own_length, TILE),
        first=offsets_of(np.bincount(strip[first_tile])),
        tiles=tiles,
        first_other_tokens=first_token[tiles_of_step],
        bits_start=bits_start,
        bits=bits,
    )


def _transposed(bits: Bits) -> Bits:
    """Return ``[patterns, keys, words of queries]`` as ``[patterns, queries, words of keys]``."""
    transposed = np.empty_like(bits)
    for start in range(0, len(bits), _PATTERNS_AT_ONCE):
        some = slice(start, start + _PATTERNS_AT_ONCE)
        transposed[some] = pack(unpack(bits[some], TILE).swapaxes(1, 2))
    return transposed


def _cut_into_steps(counts: Ints, strip: Ints) -> tuple[Ints, Ints]:
    """Return each step's first tile and its number of tiles, given each strip's count and each tile's strip.

    Strips of 7 and 5 tiles become steps of 4, 2, 1 and 4, 1, which begin at the tiles 0, 4, 6 and 7, 11.
    """
    in_strip = np.arange(len(strip)) - offsets_of(counts)[strip]
    count = counts[strip]
    step_size = np.select([in_strip < count - count % size for size in STEP_SIZES], STEP_SIZES)
    first_tile = np.flatnonzero(in_strip % step_size == 0)
    return first_tile, step_size[first_tile]


def _join_patterns(patterns: Bits, patterns_of_step: Ints, tiles: Ints, all_visible: int) -> tuple[Ints, Bits]:
    """Lay each masked step's patterns side by side. Return `Steps.bits_start` and `Steps.bits`."""
    is_masked = (patterns_of_step != all_visible).any(axis=1)
    bits_start = np.full(len(tiles), UNMASKED, np.int64)
    parts: list[Bits] = []
    for size in STEP_SIZES:
        chosen = is_masked & (tiles == size)
        distinct, which = np.unique(patterns_of_step[chosen, :size], axis=0, return_inverse=True)
        words_per_step = size * patterns[0].size
        bits_start[chosen] = sum(map(len, parts)) + which.ravel() * words_per_step
        parts.append(patterns[distinct].swapaxes(1, 2).ravel())
    return bits_start, np.concatenate(parts)
