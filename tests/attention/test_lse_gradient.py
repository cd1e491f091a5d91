"""Gradients through the LSE."""

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm

from .. import fallbacks, reference
from ..harness import DTYPES, normal, random_inputs, to_numpy

WITH_LSE = {"return_softmax_lse": True, "lse_gradient": True}
# The first four rows see nothing.
VISIBLE = reference.window(24, 20, None, 0)


def test_the_references_lse_gradient_matches_differences():
    rng = np.random.default_rng(0)
    arrays = {name: rng.standard_normal((1, 3, 1, 2)) for name in ("query", "key", "value")} | {"sink": np.ones(1)}
    visible = reference.window(3, 3, None, 0)
    grad_lse = rng.standard_normal((1, 1, 3))
    expected = reference.attention(**arrays, visible=visible, grad_out=np.zeros((1, 3, 1, 2)), grad_lse=grad_lse)
    for name, array in arrays.items():
        step = 1e-6 * rng.standard_normal(array.shape)
        moved = reference.attention(**arrays | {name: array + step}, visible=visible)
        change = ((moved.lse - expected.lse) * grad_lse).sum()
        assert change == pytest.approx((expected.grads[name] * step).sum(), abs=1e-10)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("terms", ["", "sink", "bias", "row_bias", "row_bias sink", "dropout sink", "alibi softcap"])
@fallbacks.may_fall_back(fallbacks.BIAS, fallbacks.SOFTCAP)
def test_against_the_reference(terms, dtype, backend, device):
    terms = terms.split()
    rng = np.random.default_rng(1)
    query, key, value = random_inputs(rng, 24, 20, batch=2, heads=4, kv_heads=2, dtype=dtype)
    leaves = {"query": query, "key": key, "value": value}
    options = {}
    in_reference = {}
    if "sink" in terms:
        leaves["sink"] = normal(rng, (4,))
    if "bias" in terms or "row_bias" in terms:
        leaves["bias"] = normal(rng, (4, 24, 20 if "bias" in terms else 1))
    if "alibi" in terms:
        options = {"alibi_slopes": [0.5, 0.25, 0.1, 0.0], "softcap": 3.0}
        in_reference = {"slopes": options["alibi_slopes"], "softcap": 3.0}
    grad_out = normal(rng, query.shape, dtype, grad=False)
    if "dropout" in terms:
        options = {"dropout": 0.25, "fixed_seed_offset": [1, 2]}
        in_reference = {"factors": reference.dropout_factors(0.25, 1, 2, 2, 4, 24, 20)}
        if device == "npu" and backend is None:  # Its pattern is its own, but the LSE's gradient has none.
            grad_out = paddle.zeros(query.shape, dtype)

    out, lse = fm.flashmask_attention(**leaves, causal=True, backend=backend, **WITH_LSE, **options)
    grad_lse = normal(rng, lse.shape, grad=False)
    grads = paddle.grad([out, lse], list(leaves.values()), [grad_out, grad_lse])
    arrays = {name: to_numpy(tensor) for name, tensor in leaves.items()}
    expected = reference.attention(
        **arrays, visible=VISIBLE, grad_out=to_numpy(grad_out), grad_lse=to_numpy(grad_lse), **in_reference
    )
    for name, grad in zip(leaves, grads, strict=True):
        reference.assert_close(to_numpy(grad), expected.grads[name], dtype, f"the gradient of {name}")


@pytest.mark.parametrize("slopes", [None, [[0.5, 0.1], [0.2, 0.3]]])
def test_a_loss_on_the_lse_alone_of_packed_sequences(slopes, backend):
    inputs = [normal(np.random.default_rng(seed), (12, 2, 16)) for seed in range(3)]
    bounds = [0, 5, 12]
    _, lse = fm.varlen_attention(*inputs, bounds, bounds, alibi_slopes=slopes, backend=backend, **WITH_LSE)
    (lse**2).sum().backward()
    for number, rows in enumerate((slice(0, 5), slice(5, 12))):
        arrays = [to_numpy(x)[None, rows] for x in inputs]
        visible = np.ones((rows.stop - rows.start,) * 2, bool)
        own_slopes = slopes and slopes[number]
        grad_lse = 2 * reference.attention(*arrays, visible, slopes=own_slopes).lse
        expected = reference.attention(*arrays, visible, 0 * arrays[0], slopes=own_slopes, grad_lse=grad_lse)
        reference.assert_close(to_numpy(inputs[0].grad)[None, rows], expected.grads["query"], "float32")
        reference.assert_close(to_numpy(inputs[1].grad)[None, rows], expected.grads["key"], "float32")


def test_with_no_keys_the_lse_is_the_sink():
    sink = normal(np.random.default_rng(2), (2,))
    _, lse = fm.flashmask_attention(*random_inputs(np.random.default_rng(2), 3, 0), sink=sink, **WITH_LSE)
    lse.sum().backward()
    np.testing.assert_allclose(sink.grad.numpy(), [3, 3], rtol=1e-6)


def test_it_needs_the_lse():
    with pytest.raises(ValueError, match="needs return_softmax_lse=True"):
        fm.flashmask_attention(*random_inputs(np.random.default_rng(3), 3), lse_gradient=True)
