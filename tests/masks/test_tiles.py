import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from paddle_flashmask_npu import explain, masks
from paddle_flashmask_npu.masks import gallery, ragged
from paddle_flashmask_npu.masks.positions import Positions
from paddle_flashmask_npu.masks.tile_bits import WHOLE_TILE, unpack
from paddle_flashmask_npu.masks.tile_list import list_tiles
from paddle_flashmask_npu.masks.tiles import BLOCK, HIDDEN, WHOLE, block_mask_tiles, live_tiles, tile_table

from .test_value import random_mask, seeds


@given(seeds, st.integers(1, 5), st.integers(1, 5))
def test_live_tiles_are_those_of_the_dense_mask(seed, height, width):
    mask, dense = random_mask(np.random.default_rng(seed))
    batch, heads, queries, keys = dense.shape
    expected = []
    for b, h, column, row in np.ndindex(batch, heads, -(-keys // width), -(-queries // height)):
        tile = dense[b, h, row * height : (row + 1) * height, column * width : (column + 1) * width]
        expected += [(b, h, row, column, tile.all())] if tile.any() else []
    assert list(zip(*live_tiles(mask, height, width), strict=True)) == expected


def test_hidden_tiles_are_never_listed():
    tiles = live_tiles(masks.causal_document([4] * 2**16), 2, 2)
    assert (len(tiles.row), tiles.whole.sum()) == (3 * 2**16, 2**16)


def dense_table(dense, block_m, block_n):
    """0 for a tile with nothing visible, 2 for one with nothing hidden, and 1 for the rest."""
    batch, heads, queries, keys = dense.shape
    table = np.zeros((batch, heads, len(range(0, queries, block_m)), len(range(0, keys, block_n))), np.int8)
    for b, h, row, column in np.ndindex(table.shape):
        tile = dense[b, h, row * block_m : (row + 1) * block_m, column * block_n : (column + 1) * block_n]
        table[b, h, row, column] = int(tile.any()) + int(tile.all())
    return table


@given(seeds, st.integers(1, 5), st.integers(1, 5))
def test_a_mask_and_a_block_mask_meet_in_one_table(seed, block_m, block_n):
    rng = np.random.default_rng(seed)
    mask, dense = random_mask(rng)
    blocks = rng.random((rng.integers(1, 3), rng.integers(1, 4), 4, 5)) < 0.6
    rows = np.sort(rng.choice(4 * BLOCK, mask.num_queries, replace=False))
    columns = rng.choice(5 * BLOCK, mask.num_keys, replace=False)

    kept = block_mask_tiles(blocks, rows, columns, block_m, block_n)
    dense_blocks = blocks[:, :, rows // BLOCK][..., columns // BLOCK]
    assert_array_equal(kept, dense_table(dense_blocks, block_m, block_n), strict=True)
    own = dense_table(dense, block_m, block_n)
    assert_array_equal(tile_table(mask.starts, mask.ends, mask.num_queries, block_m, block_n), own, strict=True)

    heads = np.lcm(own.shape[1], kept.shape[1])
    both = np.minimum(own.repeat(heads // own.shape[1], 1), kept.repeat(heads // kept.shape[1], 1))
    assert_array_equal(tile_table(mask.starts, mask.ends, mask.num_queries, block_m, block_n, kept), both, strict=True)
    live = np.argwhere(both.swapaxes(2, 3) != HIDDEN)
    expected = [(b, h, row, column, both[b, h, row, column] == WHOLE) for b, h, column, row in live]
    assert list(zip(*live_tiles(mask, block_m, block_n, kept), strict=True)) == expected


def test_a_table_takes_any_number_of_runs_and_ignores_empty_ones():
    starts = np.array([0, 2, 4, 6, 8, 13, 15]).reshape(1, 1, 7, 1)
    ends = np.array([1, 3, 5, 7, 9, 13, 14]).reshape(1, 1, 7, 1)
    assert tile_table(starts, ends, 20, 10, 1).ravel().tolist() == [1, 0]


@settings(max_examples=150)
@given(seeds, st.booleans())
def test_the_list_of_tiles_holds_every_visible_pair_and_no_idle_tile(seed, by_keys):
    rng = np.random.default_rng(seed)
    longest, sides = [(14, [1, 2, 3, 5]), (200, [16, 32, 48, 64, 128])][rng.integers(2)]
    block_m, block_n = rng.choice(sides, 2).tolist()
    mask, dense = random_mask(rng, longest=longest)
    blocks = positions = None
    if rng.random() < 0.6:
        blocks = rng.random((rng.integers(1, 3), rng.integers(1, 4), 4, 5)) < rng.random()
        rows = np.sort(rng.choice(4 * BLOCK, mask.num_queries, replace=False))
        columns = rng.choice(5 * BLOCK, mask.num_keys, replace=False)
        columns = np.sort(columns) if rng.random() < 0.5 else columns
        positions = Positions(rows, columns, rows)
        heads = np.lcm(dense.shape[1], blocks.shape[1])
        dense_blocks = blocks[:, :, rows // BLOCK][..., columns // BLOCK]
        dense = dense.repeat(heads // dense.shape[1], 1) & dense_blocks.repeat(heads // blocks.shape[1], 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ragged, "RUNS_AT_ONCE", int(rng.choice([20, 2**16])))
        tiles = list_tiles(mask, block_m, block_n, blocks, positions, by_keys=by_keys)

    states = dense_table(dense, block_m, block_n)
    states = states.swapaxes(2, 3) if by_keys else states
    assert tiles.planes == dense.shape[:2]
    assert tiles.first.tolist() == [0, *np.count_nonzero(states, axis=3).cumsum()]
    assert tiles.tile.tolist() == np.nonzero(states)[3].tolist()
    assert (tiles.pattern == WHOLE_TILE).tolist() == (states[states != HIDDEN] == WHOLE).tolist()
    padded = np.pad(dense, [(0, 0), (0, 0), (0, block_m), (0, block_n)])
    for (b, h, strip, tile), pattern in zip(np.argwhere(states), tiles.pattern, strict=True):
        row, column = (tile, strip) if by_keys else (strip, tile)
        if pattern != WHOLE_TILE:
            expected = padded[b, h, row * block_m :, column * block_n :][:block_m, :block_n]
            assert np.array_equal(unpack(tiles.bits[pattern], block_m), expected)


def test_a_regular_mask_stores_few_patterns():
    mask = gallery.example("dilated_window", [2048])
    tiles = list_tiles(mask, 32, 32)
    assert (len(tiles.tile), len(tiles.bits)) == (5 * 64 - 6, 3)
    cost = explain(mask, "portable")  # In tiles of 256 by 256, three in each strip but the first and the last.
    assert (cost.calls, cost.computed_pairs, cost.mask_bytes) == (22, 22 * 256**2, 3 * 256**2 // 8 + 22 * 4)
