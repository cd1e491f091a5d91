"""The kinds of mask that attention-gym and MagiAttention offer, written from their descriptions. None is refused."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from paddle_flashmask_npu import FlashMask, masks

from ..pages import python_blocks

TOKENS = 192
DOCUMENT = np.arange(4).repeat([50, 7, 100, 35])
IMAGE_OF_TEXT = np.arange(TOKENS) // 70


def near_in_image(query_pixel, key_pixel, side=12, radius=2):
    """Each pixel of a 16 by 12 image sees a square, which is moved inwards at the edges."""
    rows = np.clip(query_pixel // side, radius, 15 - radius) - key_pixel // side
    columns = np.clip(query_pixel % side, radius, side - 1 - radius) - key_pixel % side
    return (abs(rows) <= radius) & (abs(columns) <= radius)


def stored_in_order(order):
    return lambda b, h, i, j: near_in_image(order[i], order[j])


def sliding_tiles(b, h, i, j):
    """A video of 4 by 4 by 5 tiles of two tokens, in which a tile sees 3 by 3 by 3 tiles, and then text."""
    visible = (i < 160) & (j < 160)
    for size, step in ((4, 40), (4, 10), (5, 2)):
        visible = visible & (abs(np.clip(i // step % size, 1, size - 2) - j // step % size) <= 1)
    return visible | (i >= 160) | (j >= 160)


def same_place_in_frames(b, h, i, j):
    return (abs(i % 24 - j % 24) <= 2) | (j < 24)


def block_diffusion(b, h, i, j):
    """Two samples, each 48 noisy and 48 clean tokens in blocks of 8."""
    query_block, key_block = i % 48 // 8, j % 48 // 8
    query_clean, key_clean = i % 96 >= 48, j % 96 >= 48
    own = (query_block == key_block) & (query_clean == key_clean)
    return (i // 96 == j // 96) & (own | (key_clean & (key_block < query_block)))


PIXELS = np.arange(TOKENS)
MORTON = sum(((PIXELS // 12 >> bit & 1) * 2 + (PIXELS % 12 >> bit & 1)) * 4**bit for bit in range(4))
RULES = {
    "causal": lambda b, h, i, j: j <= i,
    "sliding window": lambda b, h, i, j: (j <= i) & (i - j <= 20),
    "dilated window": lambda b, h, i, j: (abs(i - j) <= 30) & ((i - j) % 3 == 0),
    "a dilation for each head": lambda b, h, i, j: (j <= i) & ((i - j) % (h + 2) == 0),
    "a prefix for each batch row": lambda b, h, i, j: (j <= i) | (j < 30 * (b + 1)),
    "dilated documents": lambda b, h, i, j: (DOCUMENT[i] == DOCUMENT[j]) & ((i - j) % 2 == 0),
    "batchified": lambda b, h, i, j: (i // 48 == j // 48) & (j % 48 <= i % 48),
    "scattered global tokens": lambda b, h, i, j: (abs(i - j) <= 4) | (i % 37 == 5) | (j % 37 == 5),
    "neighbourhood": stored_in_order(PIXELS),
    "neighbourhood in tiles": stored_in_order(PIXELS.reshape(4, 4, 3, 4).swapaxes(1, 2).ravel()),
    "neighbourhood in Morton order": stored_in_order(np.argsort(MORTON)),
    "sliding tiles with text": sliding_tiles,
    "video, nearby frames": lambda b, h, i, j: (abs(i // 24 - j // 24) <= 1) | (j < 24),
    "video, one place over time": same_place_in_frames,
    "text on its latest image": lambda b, h, i, j: IMAGE_OF_TEXT[i] == j // 64,
    "packed block diffusion": block_diffusion,
}


@pytest.mark.parametrize("name", RULES)
def test_flex_attentions_kinds(name):
    shape = (2, 2, TOKENS, TOKENS)
    expected = np.broadcast_to(RULES[name](*np.indices(shape, sparse=True)), shape)
    mask = FlashMask.from_function(RULES[name], TOKENS, batch=2, heads=2)
    assert_array_equal(mask.to_dense(), expected)
    assert FlashMask.from_dense(expected) == mask


def block_sparse_slices():
    kept = np.argwhere(np.random.default_rng(0).random((24, 24)) < 0.3) * 8
    return [((top, top + 8), (left, left + 8), 0) for top, left in kept.tolist()]


SLICES = {
    "every type": [((0, 40), (0, 60), 0), ((40, 90), (20, 50), 1), ((90, 150), (10, 100), 2), ((150, 192), (0, 99), 3)],
    "overlapping rows": [((0, 192), (0, 16), 0), ((16, 100), (16, 100), 1), ((50, 192), (120, 192), 2)],
    "sliding window": [((0, 32), (0, 32), 1), ((32, 192), (1, 192), 3)],
    "block causal": [((top, top + 16), (0, top + 16), 0) for top in range(0, 192, 16)],
    "block sparse": block_sparse_slices(),
    "many bands": [((top, top + 8), (0, 20), 2 + top // 16 % 2) for top in range(0, 192, 16)],
}


@pytest.mark.parametrize("name", SLICES)
def test_magi_attentions_kinds_by_the_migration_pages_recipe(name):
    recipe = {"np": np}
    [code] = [code for _, code in python_blocks("docs/migration.md") if "def from_slices" in code]
    exec(code, recipe)

    expected = np.zeros((TOKENS, TOKENS), bool)
    for (top, bottom), (left, right), kind in SLICES[name]:
        i, j = np.ogrid[top:bottom, left:right]
        causal = (j - right <= i - bottom) | (kind in (0, 2))
        inverse_causal = (j - left >= i - top) | (kind in (0, 1))
        expected[top:bottom, left:right] |= causal & inverse_causal
    mask = recipe["from_slices"](*zip(*SLICES[name], strict=True), TOKENS)
    assert_array_equal(mask.to_dense()[0, 0], expected)


def test_a_draft_tree_after_a_cache():
    parents = [-1, *((node - 1) // 2 for node in range(1, 15))]
    draft = masks.tree([-1, *(parent + 1 for parent in parents)], [20] + [1] * 15).slice(slice(20, None))
    assert draft.to_dense()[0, 0, 14].nonzero()[0].tolist() == [*range(20), 20, 22, 26, 34]
