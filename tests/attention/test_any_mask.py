"""Attention over masks with any number of runs in a column, against the reference."""

import numpy as np
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.masks import gallery

from .. import fallbacks
from ..harness import DTYPES, check_attention, random_inputs
from ..masks.test_value import random_dense
from .test_random import random_terms


def random_many_runs(rng, shape):
    """Patches that are hidden, whole or speckled, so that every kind of tile occurs."""
    batch, heads, queries, keys = shape
    side = int(rng.choice([50, 128]))
    patches = rng.integers(0, 3, (batch, heads, queries // side + 1, keys // side + 1))
    patches = patches.repeat(side, axis=2).repeat(side, axis=3)[:, :, :queries, :keys]
    visible = np.where(patches == 1, random_dense(rng, shape), patches == 2)
    visible[0, 0, :9, rng.integers(keys)] = np.arange(9) % 2 == 0
    return visible


def check_random_many_runs(seed, backend, dtype, *, longest=300, without=()):
    rng = np.random.default_rng(seed)
    batch, kv_heads, group = rng.permutation([1, 2, int(rng.integers(1, 3))]).tolist()
    heads = kv_heads * group
    queries, keys = rng.integers([9, 1], longest).tolist()
    visible = random_many_runs(rng, (rng.choice([1, batch]), rng.choice([1, kv_heads, heads]), queries, keys))
    mask = fm.FlashMask.from_dense(visible)
    assert mask.max_runs > 3
    inputs = random_inputs(rng, queries, keys, batch=batch, heads=heads, kv_heads=kv_heads, dtype=dtype)
    options = random_terms(rng, batch, heads, kv_heads, queries, keys, dtype) if seed % 4 else {}
    options = {name: value for name, value in options.items() if name not in without}
    check_attention(inputs, visible, mask, backend=backend, **options)


@pytest.mark.parametrize("seed", range(24))
@fallbacks.may_fall_back(fallbacks.BIAS, fallbacks.SOFTCAP)
def test_random_masks_with_random_terms(seed, backend, device):
    # Ascend's operator draws its own dropout pattern.
    without = ["dropout"] if device == "npu" and backend != "portable" else []
    check_random_many_runs(seed, backend, DTYPES[seed % 3], without=without)


@pytest.mark.parametrize("name", gallery.MANY_RUNS)
def test_the_gallery(name, backend):
    visible = gallery.rule(name, 400)(0, 0, *np.ogrid[:400, :400])
    inputs = random_inputs(np.random.default_rng(0), 400, heads=1)
    check_attention(inputs, visible, gallery.example(name, [400]), backend=backend)
