"""Worked examples, each family, and the edges of the arithmetic."""

import math

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.backends.merge import merge
from paddle_flashmask_npu.masks import gallery

from .. import fallbacks, reference
from ..harness import DTYPES, check_attention, normal, random_inputs, to_numpy


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([1, 2, 3, 4], {"startend_row_indices": [[2, 2, 2, 2]]}, [1, 1.5, 0, 0]),
        ([1, 2, 3], {"startend_row_indices": [[3, 1, 3]]}, [1, 1, 2]),
        ([1, 2, 3], {}, [1, 1.5, 2]),
        ([1, 2, 3, 4], {"window_size": 2}, [1, 1.5, 2, 3]),
        ([10, 20], {}, [0, 0, 10, 15]),
    ],
)
def test_equal_scores_give_the_mean_of_the_visible_values(values, options, expected, backend):
    value = paddle.to_tensor(values, dtype="float32").reshape([1, -1, 1, 1])
    query = paddle.zeros([1, len(expected), 1, 1])
    out = fm.flashmask_attention(query, value * 0, value, causal=True, backend=backend, **options)
    np.testing.assert_allclose(out.numpy().ravel(), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ((0, -math.inf), (0, -math.inf), (0, -math.inf)),
        ((2, 0), (6, math.log(3)), (5, math.log(4))),
        ((0, -math.inf), (6, -1e30), (6, -1e30)),
        ((1e38, -200), (6, 1), (6, 1)),
    ],
)
def test_merging(a, b, expected):
    out, lse = merge(*(paddle.full([1] * rank, x) for pair in (a, b) for rank, x in zip((4, 3), pair, strict=True)))
    np.testing.assert_allclose([out.item(), lse.item()], expected, rtol=1e-6)


@pytest.mark.parametrize("family", gallery.FAMILIES)
def test_families(family, backend):
    mask, dtype = gallery.example(family, [131, 9, 246, 53]), DTYPES[len(family) % 3]
    inputs = random_inputs(np.random.default_rng(0), 439, heads=2, kv_heads=1, dtype=dtype)
    check_attention(inputs, mask.to_dense(), mask, backend=backend)


def test_a_mask_with_no_encoding_still_runs(backend):
    parts = [fm.masks.global_window(90, 4, 9), fm.masks.causal_blockwise([20, 30, 40]), fm.masks.full(7, num_queries=2)]
    mask = fm.masks.join(parts)
    check_attention(random_inputs(np.random.default_rng(0), 182, 187), mask.to_dense(), mask, backend=backend)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("dim", "value_dim"), [(192, 128), (1024, 1024), (3, 257)])
@fallbacks.may_fall_back(fallbacks.WIDE_HEADS)
def test_wide_heads(dim, value_dim, dtype, backend):
    inputs = random_inputs(np.random.default_rng(1), 40, 53, dim=dim, value_dim=value_dim, dtype=dtype)
    check_attention(inputs, reference.window(40, 53, None, 0), causal=True, backend=backend)


@pytest.mark.parametrize(("queries", "heads", "kv_heads"), [(1, 2, 2), (2, 8, 2), (3, 130, 1)])
def test_a_few_queries_on_many_keys(queries, heads, kv_heads, backend):
    inputs = random_inputs(np.random.default_rng(2), queries, 2500, heads=heads, kv_heads=kv_heads)
    options = {"window_size": (1700, 0), "alibi_slopes": fm.alibi_slopes(heads) / 64}
    check_attention(inputs, reference.window(queries, 2500, 1700, 0), backend=backend, **options)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(1, 0, 5), (1, 5, 0), (1, 0, 0), (0, 5, 5)])
def test_empty_axes(batch, queries, keys, backend):
    inputs = random_inputs(np.random.default_rng(3), queries, keys, batch=batch)
    out, lse = fm.flashmask_attention(*inputs, causal=True, return_softmax_lse=True, backend=backend)
    np.testing.assert_array_equal(out.numpy(), np.zeros((batch, queries, 2, 16)))
    np.testing.assert_array_equal(lse.numpy(), np.full((batch, 2, queries), -np.inf))
    out.backward(paddle.ones_like(out))
    for tensor in inputs:
        assert 0 in tensor.shape or np.array_equal(tensor.grad.numpy(), np.zeros(tensor.shape))


@pytest.mark.parametrize("with_sink", [False, True])
@pytest.mark.parametrize("shape", [(1,), (2, 1, 150, 1), (2, 1, 1)])
@fallbacks.may_fall_back(fallbacks.BIAS)
def test_a_bias_that_is_the_same_for_every_key(shape, with_sink, backend):
    rng = np.random.default_rng(11)
    terms = {"bias": normal(rng, shape)} | ({"sink": normal(rng, (2,))} if with_sink else {})
    inputs = random_inputs(rng, 150, 9, batch=2, dim=64, dtype="float16")
    check_attention(inputs, np.ones((150, 9), bool), backend=backend, **terms)


def test_a_row_that_sees_nothing_has_its_sink_as_lse(backend):
    inputs, sink = random_inputs(np.random.default_rng(4), 3), paddle.to_tensor([0.5, -math.inf], stop_gradient=False)
    out, lse = fm.flashmask_attention(
        *inputs, [[0] * 3], causal=True, sink=sink, return_softmax_lse=True, backend=backend
    )
    assert lse.tolist() == [[[0.5] * 3, [-math.inf] * 3]]
    assert not any(x.numpy().any() for x in (out, *paddle.grad([out], [*inputs, sink])))


@fallbacks.may_fall_back(fallbacks.BIAS)
def test_a_bias_of_minus_infinity_hides(backend):
    rng = np.random.default_rng(5)
    bias = np.where(rng.random((120, 120)) < 0.5, -np.inf, 0).astype(np.float32)
    bias[7] = -np.inf
    bias = paddle.to_tensor(bias, stop_gradient=False)
    check_attention(random_inputs(rng, 120), np.ones((120, 120), bool), bias=bias, backend=backend)


@pytest.mark.parametrize("softcap", [0.01, 1e4])
@fallbacks.may_fall_back(fallbacks.SOFTCAP)
def test_very_small_and_very_large_caps(softcap, backend):
    check_attention(
        random_inputs(np.random.default_rng(6), 50), np.ones((50, 50), bool), softcap=softcap, backend=backend
    )


@pytest.mark.parametrize("strange", [1e15, 3e38, math.inf, math.nan])
@pytest.mark.parametrize("which", range(4), ids=["query", "key", "value", "grad_out"])
@pytest.mark.parametrize("options", [{}, {"softcap": 5.0, "dropout": 0.2, "fixed_seed_offset": (1, 2)}])
@fallbacks.may_fall_back(fallbacks.BIAS, fallbacks.SOFTCAP)
def test_one_document_never_affects_another(strange, which, options, backend):
    if backend is None and strange != 1e15:
        pytest.skip("the accelerators' matrix units turn 0 times inf into NaN")

    def run(arrays):
        *inputs, grad_out = (paddle.to_tensor(array, stop_gradient=False) for array in arrays)
        out = fm.flashmask_attention(*inputs, fm.masks.causal_document([29, 5, 30]), backend=backend, **options)
        return np.stack([x.numpy() for x in (out, *paddle.grad([out], inputs, [grad_out]))])

    arrays = np.random.default_rng(7).standard_normal((4, 1, 64, 2, 8), np.float32)
    clean = run(arrays)
    arrays[which, :, 31] = strange
    changed, others = run(arrays), np.r_[:29, 34:64]
    np.testing.assert_array_equal(changed[:, :, others], clean[:, :, others])
    if math.isnan(strange):
        assert np.isnan(changed[1, :, 31]).all(), "a NaN must still reach the rows that see it"


@pytest.mark.parametrize("size", [1e4, 1e30])
def test_visible_keys_far_below_a_hidden_one_keep_their_weights(size, backend):
    query, key, value = (
        paddle.to_tensor(numbers, dtype="float32").reshape([1, 3, 1, 1])
        for numbers in ([1, 1, 1], [-size, -size, size], [1, 3, 100])
    )
    assert fm.flashmask_attention(query, key, value, causal=True, backend=backend).flatten().tolist() == [1, 2, 100]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_alibi_on_rows_whose_nearest_key_is_thousands_away(dtype, backend):
    inputs = random_inputs(np.random.default_rng(8), 4, 6000, dtype=dtype)
    mask = fm.FlashMask([[4] * 40 + [0] * 5960], causal=True, num_queries=4)
    check_attention(inputs, mask.to_dense(), mask, alibi_slopes=[0.7071, 0.03], backend=backend)


def test_indices_changed_in_place_are_read_again(backend):
    inputs, indices = random_inputs(np.random.default_rng(9), 6), paddle.full([1, 6], 6, "int32")
    check_attention(inputs, reference.window(6, 6, None, 0), indices, causal=True, backend=backend)
    indices.set_value(np.array([[2, 2, 6, 6, 6, 6]], np.int32))
    check_attention(inputs, fm.masks.causal_document([2, 4]).to_dense(), indices, causal=True, backend=backend)


def test_broadcast_views_are_read_by_their_strides(backend):
    rng = np.random.default_rng(10)
    query, key = normal(rng, (2, 9, 2, 8), grad=False), normal(rng, (1, 9, 1, 8), grad=False)
    value = normal(rng, (2, 18, 2, 16), grad=False)[:, ::2, :, ::2]
    check_attention([query, key.expand([2, 9, 2, 8]), value], np.ones((9, 9), bool), backend=backend)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_dropout_on_many_rows_that_see_one_key(dtype, backend, device):
    rng = np.random.default_rng(0)
    inputs = random_inputs(rng, 600, 1, heads=4, kv_heads=1, dim=64, dtype=dtype)
    if device != "npu" or backend == "portable":
        check_attention(inputs, np.ones((600, 1), bool), dropout=0.1, backend=backend)
        return
    # Ascend's operator draws its own pattern. With one key, a row's output is 0 where that key was dropped.
    out = fm.flashmask_attention(*inputs, dropout=0.1, fixed_seed_offset=(1, 0), backend="ascend")
    kept = to_numpy(out).any(axis=-1, keepdims=True).swapaxes(1, 2)
    assert kept.mean() == pytest.approx(0.9, abs=0.03)
    grad_out = normal(rng, out.shape, dtype, grad=False)
    grads = dict(zip(("query", "key", "value"), paddle.grad([out], inputs, [grad_out]), strict=True))
    expected = reference.attention(
        *map(to_numpy, inputs), np.ones((600, 1), bool), to_numpy(grad_out), factors=kept / 0.9
    )
    reference.assert_close(to_numpy(out), expected.out, dtype, "the output")
    for name in ("query", "key", "value"):
        reference.assert_close(to_numpy(grads[name]), expected.grads[name], dtype, f"the gradient of {name}")
