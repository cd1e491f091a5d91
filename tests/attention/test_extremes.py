"""Long sums, huge products, distant keys and hidden NaNs, on the backends that promise to get them right."""

import math

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm

from .. import reference
from ..harness import check_attention, normal, random_inputs, to_numpy


@pytest.fixture(autouse=True)
def cpu_and_portable_only(backend):
    if backend is None:
        pytest.skip("the accelerators' own kernels make none of these promises")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "bias_shape"),
    [
        ((4, 16, 16384), (1, 1, 1, 3)),
        ((1, 1, 2**16), (1, 1, 1, 3)),
        ((2**16, 1, 1), (1, 1, 1, 3)),
        ((2**16, 2, 2), (1, 2, 2, 3)),
        ((2, 2**16, 2), (2, 1, 2, 3)),
        ((2, 2, 2**16), (2, 2, 1, 3)),
    ],
)
def test_a_broadcast_bias_sums_any_number_of_rows(rows, bias_shape, backend):
    # Every row is the same, so the rounding errors of a float32 chain don't cancel.
    batch, heads, queries = rows
    rng = np.random.default_rng(0)
    one_row = [normal(rng, (1, length, 1, 2), grad=False) for length in (1, 3, 3, 1)]
    query, grad_out = (one_row[n].tile([batch, queries, heads, 1]) for n in (0, 3))
    key, value = (one_row[n].tile([batch, 1, 1, 1]) for n in (1, 2))
    bias = paddle.zeros(bias_shape)
    bias.stop_gradient = False
    fm.flashmask_attention(query, key, value, bias=bias, backend=backend).backward(grad_out)

    *inputs, grad_row = map(to_numpy, one_row)
    expected = reference.attention(*inputs, np.ones((1, 3), bool), grad_row, bias=np.zeros(3)).grads["bias"]
    rows_per_entry = math.prod(rows) // math.prod(bias_shape[:3])
    reference.assert_close(to_numpy(bias.grad), np.broadcast_to(expected * rows_per_entry, bias_shape), "float32")


@pytest.mark.parametrize("shape_bits", range(8))
def test_every_way_to_broadcast_a_bias_over_rows(shape_bits, backend):
    rng = np.random.default_rng(shape_bits)
    shape = [size if shape_bits >> axis & 1 else 1 for axis, size in enumerate((2, 4, 150))]
    inputs = random_inputs(rng, 150, 110, batch=2, heads=4, kv_heads=2, dim=4)
    check_attention(inputs, np.ones((150, 110), bool), bias=normal(rng, (*shape, 110)), backend=backend)


@pytest.mark.parametrize("hider", ["bias", "block_mask", "mask"])
@pytest.mark.parametrize("which", range(4), ids=["query", "key", "value", "grad_out"])
@pytest.mark.parametrize(
    "options", [{}, {"softcap": 5.0, "dropout": 0.2, "fixed_seed_offset": (1, 2), "alibi_slopes": [0.5, 0.1]}]
)
def test_a_hidden_token_reaches_nothing_however_it_is_hidden(hider, which, options, backend):
    documents = fm.masks.document([128, 12])
    hiding = {
        "bias": {},
        "block_mask": {"block_mask": np.eye(2, dtype=np.int32)[None, None]},
        "mask": {"startend_row_indices": documents},
    }[hider]
    biases = np.where(documents.to_dense() | (hider != "bias"), 0, -np.inf).astype(np.float32)

    def results_of_the_first_document(arrays):
        *inputs, grad_out, bias = (paddle.to_tensor(array, stop_gradient=False) for array in (*arrays, biases))
        out = fm.flashmask_attention(*inputs, bias=bias, backend=backend, **hiding, **options)
        *grads, grad_bias = (grad.numpy() for grad in paddle.grad([out], [*inputs, bias], [grad_out]))
        per_token = [result[:, :128] for result in (out.numpy(), *grads)]
        return [*per_token, grad_bias[..., :128, :], grad_bias[..., :128]], grads[0][:, 128:]

    arrays = np.random.default_rng(7).standard_normal((4, 1, 140, 2, 8), np.float32)
    clean, _ = results_of_the_first_document(arrays)
    for strange in (3e38, math.inf, math.nan):
        arrays[which, :, 131] = strange
        changed, grad_second_document = results_of_the_first_document(arrays)
        for actual, expected in zip(changed, clean, strict=True):
            assert np.isfinite(actual).all()
            np.testing.assert_array_equal(actual, expected)
    assert np.isnan(grad_second_document[:, 3]).all(), "a NaN must still reach the rows that see it"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("scale", [1.3 * 2.0**-126, -1.3 * 2.0**-126])
def test_products_that_are_finite_only_once_scaled(scale, dtype, backend):
    rng = np.random.default_rng(1)
    query, key = (paddle.to_tensor(rng.normal(0, 2.0**63, (1, 40, 2, 16)).astype(np.float32)) for _ in range(2))
    inputs = [query.astype(dtype), key.astype(dtype), normal(rng, (1, 40, 2, 16), dtype)]
    for tensor in inputs:
        tensor.stop_gradient = False
    check_attention(inputs, np.ones((40, 40), bool), softmax_scale=scale, backend=backend)


@pytest.mark.parametrize(
    "options",
    [
        {"alibi_slopes": [0.7071, 0.03]},
        {"alibi_slopes": [[-0.7071, 0.0], [0.3, 0.9]]},
        {"alibi_slopes": [60.0, 7.0], "alibi_mode": "sqrt"},
        {"alibi_slopes": [0.7071, 0.3], "softcap": 3.0, "dropout": 0.2},
    ],
)
def test_float32_alibi_on_rows_whose_nearest_key_is_thousands_away(options, backend):
    # Rows 0 to 2 see only the first keys, row 3 sees its neighbours too, and row 4 sees nothing.
    visible = np.zeros((5, 6000), bool)
    visible[:4, :40] = True
    visible[3, -9:] = True
    mask = fm.FlashMask.from_dense(visible)
    inputs = random_inputs(np.random.default_rng(8), 5, 6000, batch=2)
    check_attention(inputs, visible, mask, backend=backend, **options)


@pytest.mark.slow
def test_float32_alibi_with_distant_keys_on_both_sides_and_a_sink(backend):
    rng = np.random.default_rng(9)
    key_bias = np.full(1500, -np.inf, np.float32)
    key_bias[:9] = key_bias[-9:] = 0
    terms = {"bias": paddle.to_tensor(key_bias, stop_gradient=False), "sink": paddle.to_tensor([-math.inf, 0.5])}
    check_attention(
        random_inputs(rng, 1500), np.ones((1500, 1500), bool), alibi_slopes=[2.1, 1.3], backend=backend, **terms
    )
