import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from paddle_flashmask_npu import masks
from paddle_flashmask_npu.masks.tiles import live_tiles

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
