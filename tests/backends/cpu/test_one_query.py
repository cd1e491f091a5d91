"""The forward pass for one query on a cache of keys."""

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm

from ...attention.test_random import random_terms, strided
from ...harness import DTYPES, check_attention, random_inputs

pytestmark = pytest.mark.usefixtures("instruction_set")


@pytest.mark.parametrize("seed", range(24))
def test_random_caches(seed):
    rng = np.random.default_rng(seed)
    batch, kv_heads, group = rng.integers(1, [4, 4, 8]).tolist()
    heads = kv_heads * group
    keys = int(rng.integers(1, rng.choice([30, 700])))
    dim, value_dim = rng.choice([16, 32, 48], 2).tolist()
    dtype = DTYPES[seed % 3]
    shapes = (1, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, value_dim)
    inputs = [strided(rng, (batch, *shape), dtype) for shape in shapes]
    mask_batch = rng.choice([1, batch])
    visible = rng.random((mask_batch, 1, 1, keys)) < rng.choice([0, 0.1, 0.9, 1, 1], (mask_batch, 1, 1, 1))
    options = random_terms(rng, batch, heads, kv_heads, 1, keys, dtype) if seed % 4 else {}
    options.pop("block_mask", None)  # It would take the call to the general pass.
    check_attention(inputs, visible, fm.FlashMask.from_dense(visible), backend="cpu", **options)


@pytest.mark.parametrize("spoiled", ["key", "value", "bias"])
@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf])
def test_a_number_that_is_not_finite_acts_as_it_does_on_two_queries(spoiled, number):
    query, key, value = (x.numpy() for x in random_inputs(np.random.default_rng(0), 1, 200, batch=3))
    bias = np.zeros((3, 2, 1, 200), np.float32)
    visible = np.ones((3, 1, 1, 200), bool)
    visible[0, ..., 70] = False  # Batch row 0 hides the key by the mask, row 1 by the bias, and row 2 sees it.
    bias[1, ..., 70] = -np.inf
    target = {"key": key[:, 70, 0], "value": value[:, 70, 0], "bias": bias[::2, :, 0, 70]}[spoiled]
    target[:, 0] = number

    def results(rows):
        inputs = map(paddle.to_tensor, (query.repeat(rows, axis=1), key, value))
        mask = fm.FlashMask.from_dense(visible.repeat(rows, axis=2))
        out, lse = fm.flashmask_attention(*inputs, mask, bias=paddle.to_tensor(bias), return_softmax_lse=True)
        return out.numpy()[:, 0], lse.numpy()[..., 0]

    for actual, wanted in zip(results(1), results(2), strict=True):
        assert np.isfinite(actual[:2]).all()
        np.testing.assert_allclose(actual, wanted, atol=1e-5)
