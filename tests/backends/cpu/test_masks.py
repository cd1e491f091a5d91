"""How the kernel reads masks: the table of live tiles, the order of the keys, and the rows that tasks share."""

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.backends import cpu
from paddle_flashmask_npu.backends.contract import AttentionParams
from paddle_flashmask_npu.backends.cpu.tables import table_of
from paddle_flashmask_npu.masks import gallery
from paddle_flashmask_npu.masks.positions import Positions, whole_positions

from ... import reference
from ...attention.test_random import random_terms
from ...harness import DTYPES, check_attention, random_inputs, to_numpy

pytestmark = pytest.mark.usefixtures("instruction_set")


def patchwork(rng, shape):
    """Visible pairs in squares of one size, each of which is hidden, whole, sparse or dense."""
    *planes, queries, keys = shape
    side = rng.choice([7, 64, 128, 200])
    density = rng.choice([0, 0, 1, 0.002, 0.5], (*planes, queries // side + 1, keys // side + 1))
    return rng.random(shape) < density.repeat(side, axis=2).repeat(side, axis=3)[..., :queries, :keys]


@pytest.mark.parametrize("seed", range(18))
def test_any_mask_with_any_score_terms(seed):
    rng = np.random.default_rng(seed)
    batch, kv_heads, group = rng.integers(1, [3, 3, 4]).tolist()
    heads = kv_heads * group
    queries, keys = rng.integers(9, 420, 2).tolist()
    dtype = DTYPES[seed % 3]
    visible = patchwork(rng, (rng.choice([1, batch]), rng.choice([1, kv_heads, heads]), queries, keys))
    inputs = random_inputs(rng, queries, keys, batch=batch, heads=heads, kv_heads=kv_heads, dim=8, dtype=dtype)
    options = random_terms(rng, batch, heads, kv_heads, queries, keys, dtype) if seed % 2 else {}
    check_attention(inputs, visible, fm.FlashMask.from_dense(visible), backend="cpu", **options)


@pytest.mark.parametrize("name", gallery.MANY_RUNS)
def test_the_gallery(name):
    mask = gallery.example(name, [600])
    check_attention(random_inputs(np.random.default_rng(0), 600, heads=1, dim=8), mask.to_dense(), mask, backend="cpu")


@pytest.mark.parametrize("queries", [1, 3])
def test_a_few_queries_on_keys_that_are_split(queries):
    rng = np.random.default_rng(queries)
    visible = rng.random((1, 1, queries, 2000)) < 0.6
    blocks = rng.integers(0, 2, (1, 2, 1, 16))
    inputs = random_inputs(rng, queries, 2000, heads=2, kv_heads=1, dim=8)
    check_attention(inputs, visible, fm.FlashMask.from_dense(visible), block_mask=blocks, backend="cpu")


def test_a_block_mask_that_keeps_nothing():
    inputs = random_inputs(np.random.default_rng(0), 130, dim=8)
    check_attention(inputs, np.ones((130, 130), bool), block_mask=np.zeros((1, 1, 2, 2), np.int32), backend="cpu")


@pytest.mark.parametrize("layout", ["aligned", "shifted", "shuffled"])
def test_a_block_mask_on_a_part_of_a_sequence(layout):
    rng = np.random.default_rng(1)
    blocks = rng.random((1, 2, 6, 6)) < 0.6
    rows = np.arange(300) + (256 if layout == "aligned" else 200)
    columns = rng.permutation(768)[:330] if layout == "shuffled" else np.arange(330) + (rows[0] - 128)
    mask = fm.masks.causal(330, num_queries=300)
    params = AttentionParams(mask, Positions(rows, columns, rows), 0.3, block_mask=blocks)
    inputs = [x.detach() for x in random_inputs(rng, 300, 330, heads=2, kv_heads=1, dim=8)]
    out, lse = cpu.forward(*inputs, params)
    grads = cpu.backward(*inputs, out, lse, out, params)
    visible = mask.to_dense() & blocks[:, :, rows // 128][..., columns // 128]
    expected = reference.attention(*map(to_numpy, inputs), visible, to_numpy(out), scale=0.3)
    for actual, wanted in zip((out, *grads[:3]), (expected.out, *expected.grads.values()), strict=True):
        reference.assert_close(to_numpy(actual), wanted, "float32")


def test_a_block_mask_on_few_runs_takes_no_more_memory_than_it_came_in():
    rng = np.random.default_rng(0)
    mask = gallery.example("eviction", [2**15])
    blocks = rng.random((1, 1, 256, 256)) < 0.5
    _, *arrays = table_of(AttentionParams(mask, whole_positions(mask), 1.0, block_mask=blocks), by_keys=True)
    assert sum(array.nbytes for array in arrays) <= blocks.astype(np.int32).nbytes


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("mask_heads", [1, 2, 4])
@pytest.mark.parametrize("kind", ["dropped keys", "scattered rows", "documents"])
def test_keys_that_are_reordered_and_rows_that_are_shared(kind, mask_heads, dtype):
    rng = np.random.default_rng(mask_heads)
    tokens = np.arange(500)
    shape = (2, mask_heads, 1, 500)
    if kind == "dropped keys":
        visible = (tokens[:, None] >= tokens) & (rng.random(shape) < 0.2)
    elif kind == "scattered rows":
        starts = rng.integers(0, 400, shape)
        visible = (tokens[:, None] >= starts) & (tokens[:, None] < starts + rng.integers(0, 40, shape))
    else:
        document = (rng.random(shape) < 0.015).cumsum(axis=3)
        visible = (document == document.swapaxes(2, 3)) & (tokens[:, None] >= tokens) & (document % 4 != 1)
    inputs = random_inputs(rng, 500, batch=2, heads=4, kv_heads=2, dim=5, dtype=dtype)
    check_attention(inputs, visible, fm.FlashMask.from_dense(visible), backend="cpu")


def test_a_key_that_the_table_hides_may_be_nan():
    rng = np.random.default_rng(0)
    visible = rng.random((1, 1, 200, 200)) < 0.5
    visible[..., 1:199, 77] = False
    visible[..., [0, 199], 77] = True
    query, key, value = random_inputs(rng, 200, heads=1, dim=8)
    spoiled = key.numpy()
    spoiled[:, 77] = np.nan
    mask = fm.FlashMask.from_dense(visible)
    out = fm.flashmask_attention(query, paddle.to_tensor(spoiled), value, mask, backend="cpu").numpy()
    assert np.isnan(out[:, [0, 199]]).all()
    np.testing.assert_array_equal(out[:, 1:199], fm.flashmask_attention(query, key, value, mask).numpy()[:, 1:199])
