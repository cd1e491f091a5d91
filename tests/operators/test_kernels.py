"""Paddle's own attention functions and operators, on our kernels, in dynamic graphs."""

import numpy as np
import paddle
import pytest
from paddle import _C_ops
from paddle.distributed.fleet.utils import recompute
from paddle.nn.functional import flashmask_attention  # Before install(), as a model's module would.

import paddle_flashmask_npu as fm
from paddle_flashmask_npu._dispatch import mask_cache
from paddle_flashmask_npu._dispatch.operators import kernels, with_host_copy

from .. import fallbacks, reference
from ..harness import DTYPES, INDEX_FORMS, normal, random_indices, random_inputs, to_numpy

CAUSAL = reference.window(20, 20, None, 0)
DOCUMENTS = np.int32([8] * 8 + [20] * 12).reshape(1, 1, 20, 1)
IN_DOCUMENTS = reference.dense_from_indices(DOCUMENTS, True, 20)


def check(inputs, out, visible, lse=None, dtype="float32", **terms):
    grad_out = normal(np.random.default_rng(0), out.shape, dtype, grad=False)
    expected = reference.attention(*map(to_numpy, inputs), visible, to_numpy(grad_out), **terms)
    assert out.dtype == inputs[0].dtype
    reference.assert_close(to_numpy(out), expected.out, dtype, "the output")
    if lse is not None:
        reference.assert_close(to_numpy(lse), expected.lse, dtype, "the LSE")
    for name, grad in zip(("query", "key", "value"), paddle.grad([out], inputs, [grad_out]), strict=True):
        assert grad.dtype == out.dtype
        reference.assert_close(to_numpy(grad), expected.grads[name], dtype, f"the gradient of {name}")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("causal", "n"), INDEX_FORMS)
def test_every_form_of_indices(causal, n, dtype):
    rng = np.random.default_rng(n)
    inputs = random_inputs(rng, 30, 37, batch=2, heads=4, kv_heads=2, value_dim=8, dtype=dtype)
    indices = random_indices(rng, n, 30, 37, batch=2, heads=2)
    out, lse = flashmask_attention(*inputs, paddle.to_tensor(indices), causal=causal, return_softmax_lse=True)
    check(inputs, out, reference.dense_from_indices(indices, causal, 30), lse, dtype)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [None, 3])
def test_no_indices(causal, window):
    inputs = random_inputs(np.random.default_rng(1), 20)
    out = flashmask_attention(*inputs, causal=causal, window_size=window)
    check(inputs, out, reference.window(20, 20, window, 0 if causal else window))


def test_strided_inputs_one_gradient_and_a_retained_graph():
    leaves = [normal(np.random.default_rng(seed), (1, 2, 20, 16)) for seed in range(3)]
    inputs = [leaf.transpose([0, 2, 1, 3]) for leaf in leaves]
    loss = flashmask_attention(*inputs, paddle.to_tensor(DOCUMENTS), causal=True).sum()
    expected = reference.attention(*map(to_numpy, inputs), IN_DOCUMENTS, np.ones((1, 20, 2, 16)))
    (grad_key,) = paddle.grad([loss], [inputs[1]], retain_graph=True)
    reference.assert_close(to_numpy(grad_key), expected.grads["key"], "float32")
    loss.backward(retain_graph=True)
    loss.backward()
    reference.assert_close(to_numpy(leaves[2].grad).swapaxes(1, 2), 2 * expected.grads["value"], "float32")


def test_version_3_takes_a_scale_and_a_block_mask(version_3):
    inputs = random_inputs(np.random.default_rng(2), 130, heads=1, dim=128)
    indices = np.full((1, 1, 130, 1), 130, np.int32)
    blocks = np.int32([[[[1, 1], [0, 1]]]])
    out, lse = flashmask_attention(
        *inputs,
        paddle.to_tensor(indices),
        causal=True,
        softmax_scale=0.125,
        block_mask=paddle.to_tensor(blocks),
        return_softmax_lse=True,
    )
    visible = reference.window(130, 130, None, 0) & reference.dense_from_blocks(blocks, 130, 130)
    check(inputs, out, visible, lse, scale=0.125)


@fallbacks.may_fall_back(fallbacks.SOFTCAP)
def test_version_3_without_indices(version_3):
    inputs = random_inputs(np.random.default_rng(3), 20)
    out, lse = _C_ops.flash_attn_v3(*inputs, None, None, None, None, 0.5, False, 4, -1, 2.0, 1, False, False, 0)
    check(inputs, out, reference.window(20, 20, 4, None), lse, scale=0.5, softcap=2.0)


@pytest.mark.parametrize("boolean", [True, False])
@fallbacks.may_fall_back(fallbacks.BIAS)
def test_flash_attn_takes_a_dense_mask(boolean):
    rng = np.random.default_rng(4)
    inputs = random_inputs(rng, 20)
    visible = (rng.random((1, 1, 20, 20)) < 0.6) | np.eye(20, dtype=bool)
    attn_mask = paddle.to_tensor(visible if boolean else np.where(visible, 0, -np.inf).astype(np.float32))
    out = _C_ops.flash_attn(*inputs, None, attn_mask, 0.0, True, False, False, "")[0]
    check(inputs, out, visible & CAUSAL)


def test_paddles_other_attention_functions_stay_right():
    inputs = random_inputs(np.random.default_rng(5), 20)
    check(inputs, paddle.nn.functional.scaled_dot_product_attention(*inputs), np.ones((20, 20), bool))
    with paddle.nn.functional.sdp_kernel(enable_math=False, enable_flash=True, enable_mem_efficient=False):
        out, _ = paddle.nn.functional.flash_attention.flash_attention(*inputs, causal=True)
    check(inputs, out, CAUSAL)


@pytest.mark.skipif(not hasattr(_C_ops, "flashmask_attention_grad"), reason="this Paddle hides the operator")
def test_the_gradient_operator_takes_a_callers_own_output_and_padded_lse():
    inputs = random_inputs(np.random.default_rng(6), 20)
    grad_out = paddle.ones([1, 20, 2, 16])
    expected = reference.attention(*map(to_numpy, inputs), IN_DOCUMENTS, to_numpy(grad_out), sink=np.array([0.5, 2]))
    out = paddle.to_tensor(expected.out, "float32")
    lse = paddle.to_tensor(np.pad(expected.lse, ((0, 0), (0, 0), (0, 108))), "float32")

    def gradients(out, lse, dropout=0.0):
        zero_seed = paddle.zeros([2], "int64")
        indices = paddle.to_tensor(DOCUMENTS)
        return _C_ops.flashmask_attention_grad(*inputs, indices, out, lse, zero_seed, grad_out, dropout, True)

    for name, grad in zip(("query", "key", "value"), gradients(out, lse), strict=True):
        reference.assert_close(to_numpy(grad), expected.grads[name], "float32")
    with pytest.raises(ValueError, match="out and out_grad must be"):
        gradients(out[:, :5], lse)
    with pytest.raises(ValueError, match="softmax_lse must be"):
        gradients(out, lse[:, :, :5])
    with pytest.raises(ValueError, match="the one that the forward operator returned"):
        gradients(out, lse, dropout=0.5)


@pytest.mark.parametrize("indices", [DOCUMENTS, None], ids=["indices", "no indices"])
def test_dropout_repeats_in_backward_and_under_recompute(indices):
    indices = None if indices is None else paddle.to_tensor(indices)

    def gradients(attention, *, recomputed=False, **options):
        def layer(*inputs):
            return attention(*inputs, indices, causal=True, dropout=0.25, **options) ** 2

        paddle.seed(7)
        inputs = random_inputs(np.random.default_rng(7), 20)
        (recompute(layer, *inputs) if recomputed else layer(*inputs)).sum().backward()
        return np.stack([x.grad.numpy() for x in inputs])

    dropped = gradients(fm.flashmask_attention)
    np.testing.assert_allclose(gradients(flashmask_attention), dropped, atol=1e-5)
    np.testing.assert_allclose(gradients(flashmask_attention, recomputed=True), dropped, atol=1e-5)
    kept = gradients(fm.flashmask_attention, training=False)
    np.testing.assert_allclose(gradients(flashmask_attention, training=False), kept, atol=1e-5)
    assert np.abs(dropped - kept).max() > 0.1


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_no_queries_or_no_keys(queries, keys):
    inputs = random_inputs(np.random.default_rng(8), queries, keys)
    out = _C_ops.flash_attn(*inputs, None, None, 0.0, False, False, False, "")[0]
    np.testing.assert_array_equal(out.numpy(), np.zeros((1, queries, 2, 16)))


def test_an_error_arrives_with_our_message_and_the_next_call_works(monkeypatch):
    query, key, value = inputs = random_inputs(np.random.default_rng(9), 20)
    indices = paddle.to_tensor(DOCUMENTS)
    with pytest.raises(ValueError, match=r"run by paddle_flashmask_npu.*negative"):
        flashmask_attention(*inputs, paddle.to_tensor(-DOCUMENTS), causal=True)
    with pytest.raises(TypeError, match="must all be float32"):
        flashmask_attention(query, key.astype("float16"), value, indices, causal=True)
    with pytest.raises(ValueError, match="return_softmax must be False"):
        _C_ops.flash_attn(*inputs, None, None, 0.5, True, True, False, "")
    with pytest.raises(ValueError, match=r"must each be \[batch, length, heads, dim\]|4"):
        _C_ops.flash_attn(query[0], key[0], value[0], None, None, 0.0, True, False, False, "")

    out = flashmask_attention(*inputs, indices, causal=True)
    with monkeypatch.context() as patch:
        patch.setattr(kernels, "_backward", lambda *_: 1 / 0)
        with pytest.raises(RuntimeError, match=r"flashmask_attention_grad.*ZeroDivisionError"):
            out.sum().backward()
    check(inputs, flashmask_attention(*inputs, indices, causal=True), IN_DOCUMENTS)


def test_layers_share_a_mask_that_is_found_by_its_contents():
    inputs = random_inputs(np.random.default_rng(10), 20)
    indices = paddle.full([1, 1, 20, 1], 20, "int32")
    mask_cache._decoded_mask.cache_clear()
    for _ in range(3):
        check(inputs, flashmask_attention(*inputs, indices.clone(), causal=True), CAUSAL)
    assert mask_cache._decoded_mask.cache_info().misses == 1
    flashmask_attention(*inputs, indices, causal=True)
    indices.set_value(DOCUMENTS)
    check(inputs, flashmask_attention(*inputs, indices, causal=True), IN_DOCUMENTS)


def test_indices_with_a_host_copy_are_never_read(device, monkeypatch):
    if device == "cpu":
        pytest.skip("a read on the CPU waits for nothing")
    inputs = random_inputs(np.random.default_rng(11), 20)
    flashmask_attention(*inputs, paddle.to_tensor(DOCUMENTS), causal=True, dropout=0.5).sum().backward()
    indices = with_host_copy(DOCUMENTS, inputs[0].place)
    with monkeypatch.context() as patch:
        patch.setattr(paddle.Tensor, "numpy", lambda _: pytest.fail("the device was read"))
        flashmask_attention(*inputs, indices, causal=True, dropout=0.5).sum().backward()
        out = flashmask_attention(*inputs, indices, causal=True)
    check(inputs, out, IN_DOCUMENTS)


def check_that_the_lse_is_a_constant(indices):
    query, key, value = random_inputs(np.random.default_rng(0), 20)
    _, lse = flashmask_attention(query, key, value, indices, causal=True, return_softmax_lse=True)
    (lse.sum() + query.sum()).backward()
    assert (to_numpy(query.grad) == 1).all()
    assert not to_numpy(key.grad).any()


def test_a_loss_may_use_the_lse_and_not_the_output():
    check_that_the_lse_is_a_constant(paddle.to_tensor(DOCUMENTS))
    check_that_the_lse_is_a_constant(None)


def test_a_loss_may_use_the_lse_and_not_the_output_in_version_3(version_3):
    check_that_the_lse_is_a_constant(paddle.to_tensor(DOCUMENTS))
