"""Seeded random masks, shapes, strides, dtypes and score terms, against the reference."""

import numpy as np
import pytest

import paddle_flashmask_npu as fm

from .. import fallbacks, reference
from ..harness import DTYPES, INDEX_FORMS, check_attention, normal, random_indices


def strided(rng, shape, dtype):
    """A leaf of this shape that is contiguous, or a view with some other strides."""
    batch, length, heads, dim = shape
    view = rng.choice(["contiguous", "heads first", "sequence first", "fused", "dim first"])
    if view == "fused":
        tensor = normal(rng, (batch, length + 1, heads, 3 * dim), dtype, grad=False)[:, 1:, :, dim : 2 * dim]
    else:
        order = {"heads first": (0, 2, 1, 3), "sequence first": (1, 0, 2, 3), "dim first": (0, 3, 2, 1)}.get(view)
        stored = normal(rng, [shape[axis] for axis in order or range(4)], dtype, grad=False)
        tensor = stored.transpose(order) if order else stored
    tensor.stop_gradient = False
    return tensor


def random_terms(rng, batch, heads, kv_heads, queries, keys, dtype):
    def some(*sizes):
        return [size if rng.random() < 0.6 else 1 for size in sizes]

    blocks = (*some(batch), rng.choice([1, kv_heads, heads]), -(-queries // 128), -(-keys // 128))
    terms = {
        "softmax_scale": lambda: rng.uniform(-0.1, 0.15),
        "dropout": lambda: rng.uniform(0.05, 0.5),
        "alibi_slopes": lambda: rng.uniform(0, 0.1, (batch, heads) if rng.random() < 0.5 else heads).astype("float32"),
        "alibi_mode": lambda: "sqrt",
        "softcap": lambda: rng.choice([0.5, 3.0, 50.0]),
        "bias": lambda: normal(rng, some(batch, heads, queries, keys)[rng.integers(0, 3) :], dtype),
        "sink": lambda: normal(rng, [heads], rng.choice(["float32", dtype]).item()),
        "block_mask": lambda: (rng.random(blocks) < 0.7).astype(np.int32),
    }
    return {name: make() for name, make in terms.items() if rng.random() < 0.4}


def check_random_case(seed, backend, *, longest=300, with_terms=True, with_dropout=True):
    rng = np.random.default_rng(seed)
    dtype, (causal, n) = DTYPES[seed % 3], INDEX_FORMS[seed % 4]
    batch, kv_heads, group = (int(rng.integers(1, top + 1)) for top in (2, 2, 3))
    heads = kv_heads * group
    queries, keys = (int(rng.integers(1, rng.choice([12, longest, longest]))) for _ in range(2))
    keys = queries if rng.random() < 0.4 else keys
    dim, value_dim = (int(rng.choice([1, 5, 8, 16, 27, 64, 80])) for _ in range(2))
    shapes = (queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, value_dim)
    inputs = [strided(rng, (batch, *shape), dtype) for shape in shapes]

    indices = random_indices(
        rng, n, queries, keys, batch=rng.choice([1, batch]), heads=rng.choice([1, kv_heads, heads])
    )
    visible = reference.dense_from_indices(indices, causal, queries)
    options = random_terms(rng, batch, heads, kv_heads, queries, keys, dtype) if with_terms else {}
    if not with_dropout:
        options.pop("dropout", None)
    if rng.random() < 0.3:
        options["window_size"] = tuple(rng.integers(0, longest // 2, 2).tolist())
        visible &= reference.window(queries, keys, *options["window_size"])
    if rng.random() < 0.5:
        check_attention(inputs, visible, indices, causal=causal, backend=backend, **options)
    else:
        mask = fm.FlashMask(indices, causal=causal, num_queries=queries)
        check_attention(inputs, visible, mask, backend=backend, **options)


@pytest.mark.parametrize("seed", range(24))
def test_random_masks_and_shapes(seed, backend):
    check_random_case(seed, backend, with_terms=False)


@pytest.mark.parametrize("seed", range(100, 148))
@fallbacks.may_fall_back(fallbacks.BIAS, fallbacks.SOFTCAP)
def test_random_score_terms(seed, backend, device):
    # Ascend's operator draws its own dropout pattern.
    check_random_case(seed, backend, with_dropout=device != "npu" or backend == "portable")
