"""Paddle's function and ours under to_static, jit.save and Paddle Inference."""

import runpy

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

import paddle_flashmask_npu as fm

from .. import reference
from ..harness import normal, random_inputs, to_numpy
from ..pages import python_blocks
from .test_kernels import CAUSAL, DOCUMENTS, IN_DOCUMENTS

FUNCTIONS = {"paddle": paddle.nn.functional.flashmask_attention, "ours": fm.flashmask_attention}
HAS_VERSION_3 = hasattr(paddle._C_ops, "flashmask_attention_v2")


def check(function, visible, *others, dtype="float32", **terms):
    """Compare the output of ``function(query, key, value, *others)``, and its gradients, with the reference's."""
    inputs = random_inputs(np.random.default_rng(0), 20, dtype=dtype)
    out = function(*inputs, *others)
    grad_out = normal(np.random.default_rng(1), out.shape, dtype, grad=False)
    out.backward(grad_out)
    expected = reference.attention(*map(to_numpy, inputs), visible, to_numpy(grad_out), **terms)
    reference.assert_close(to_numpy(out), expected.out, dtype)
    for name, tensor in zip(("query", "key", "value"), inputs, strict=True):
        reference.assert_close(to_numpy(tensor.grad), expected.grads[name], dtype, f"the gradient of {name}")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("full_graph", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_to_static(name, full_graph, dtype):
    attention = FUNCTIONS[name]

    def layer(query, key, value, indices):
        return attention(query, key, value, indices, causal=True)

    static = paddle.jit.to_static(layer, full_graph=full_graph)
    check(static, IN_DOCUMENTS, paddle.to_tensor(DOCUMENTS), dtype=dtype)
    check(static, CAUSAL, paddle.full([1, 1, 20, 1], 20, "int32"), dtype=dtype)
    with pytest.raises(ValueError, match="negative"):
        check(static, CAUSAL, paddle.to_tensor(-DOCUMENTS), dtype=dtype)


def full_graph_of(mask=None, **options):
    def layer(query, key, value, indices=None):
        return fm.flashmask_attention(query, key, value, mask if indices is None else indices, **options)

    return paddle.jit.to_static(layer, full_graph=True)


def test_other_calls_that_fit_the_operator():
    check(full_graph_of(causal=True), CAUSAL)
    check(full_graph_of(causal=True, dropout=0.5, training=False), CAUSAL)
    check(full_graph_of(causal=True), IN_DOCUMENTS, paddle.to_tensor(DOCUMENTS.reshape(1, 20), "int64"))
    check(full_graph_of(DOCUMENTS, causal=True), IN_DOCUMENTS)
    windowed = IN_DOCUMENTS & reference.window(20, 20, 3, 0)
    check(full_graph_of(fm.masks.causal_document([8, 12]), window_size=3), windowed)


def test_a_scale_needs_version_3():
    if HAS_VERSION_3:
        check(full_graph_of(causal=True, softmax_scale=0.5), CAUSAL, scale=0.5)
        check(full_graph_of(DOCUMENTS, causal=True, softmax_scale=0.5), IN_DOCUMENTS, scale=0.5)
    else:
        with pytest.raises(ValueError, match="takes no softmax_scale"):
            check(full_graph_of(softmax_scale=0.5), CAUSAL)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_dropout_and_the_lse_are_those_of_a_dynamic_graph(dtype):
    options = {"causal": True, "dropout": 0.25, "fixed_seed_offset": [3, 4], "return_softmax_lse": True}
    results = []
    for attention in (full_graph_of(**options), lambda *tensors: fm.flashmask_attention(*tensors, **options)):
        inputs = random_inputs(np.random.default_rng(2), 20, dtype=dtype)
        out, lse = attention(*inputs, paddle.to_tensor(DOCUMENTS))
        out.backward(paddle.ones_like(out))
        assert lse.dtype == paddle.float32
        results.append([to_numpy(tensor) for tensor in (out, lse, inputs[1].grad)])
    for static, dynamic in zip(*results, strict=True):
        reference.assert_close(static, dynamic, dtype)


def test_a_call_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="takes no softcap"):
        check(full_graph_of(softcap=3.0), CAUSAL)
    with pytest.raises(ValueError, match="window_size only without a tensor"):
        check(full_graph_of(causal=True, window_size=3), CAUSAL, paddle.to_tensor(DOCUMENTS))

    def packed(x):
        return fm.varlen_attention(x, x, x, [0, 4], [0, 4])

    with pytest.raises(TypeError, match="varlen_attention can't be part of a static graph"):
        paddle.jit.to_static(packed, full_graph=True)(paddle.ones([4, 1, 8]))


class Model(paddle.nn.Layer):
    def __init__(self, name):
        super().__init__()
        self.attention = FUNCTIONS[name]
        self.gain = self.create_parameter([1], default_initializer=paddle.nn.initializer.Constant(2))

    def forward(self, x, indices):
        return self.attention(x * self.gain, x, x, indices, causal=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_saved_model_runs_in_paddle_inference(name, tmp_path, device):
    specs = [InputSpec([1, None, 2, 16]), InputSpec([1, 1, None, 1], "int32")]
    paddle.jit.save(Model(name), str(tmp_path / "model"), input_spec=specs)
    x = normal(np.random.default_rng(3), (1, 20, 2, 16), grad=False)
    indices = paddle.to_tensor(DOCUMENTS)
    expected = reference.attention(2 * to_numpy(x), to_numpy(x), to_numpy(x), IN_DOCUMENTS).out
    reference.assert_close(to_numpy(paddle.jit.load(str(tmp_path / "model"))(x, indices)), expected, "float32")

    config = paddle.inference.Config(str(tmp_path / "model.json"), str(tmp_path / "model.pdiparams"))
    config.disable_glog_info()
    if device != "cpu":
        config.enable_custom_device(device)
    predictor = paddle.inference.create_predictor(config)
    reference.assert_close(to_numpy(predictor.run([x, indices])[0]), expected, "float32")
    with pytest.raises(ValueError, match="negative"):
        predictor.run([x, paddle.to_tensor(-DOCUMENTS)])


def test_the_manuals_example(tmp_path):
    script = tmp_path / "example.py"  # A full graph is built from a function's source file.
    script.write_text("".join(code for _, code in python_blocks("docs/install.md")))
    runpy.run_path(str(script))


@pytest.mark.parametrize("length", [6, None], ids=["fixed length", "any length"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_graph_knows_the_shape_and_the_dtype_of_the_lse(length, dtype):
    def weigh(x):
        out, lse = fm.flashmask_attention(x, x, x, causal=True, return_softmax_lse=True)
        return out.astype("float32") * lse.transpose([0, 2, 1]).unsqueeze(3)

    x = paddle.randn([1, 6, 2, 8]).astype(dtype)
    graph = paddle.jit.to_static(weigh, [InputSpec([1, length, 2, 8], dtype)], full_graph=True)
    np.testing.assert_allclose(graph(x).numpy(), weigh(x).numpy(), rtol=1e-6)


def test_a_mask_without_indices_is_told_to_leave_the_full_graph():
    mask = fm.FlashMask.from_function(lambda b, h, i, j: i % 2 == j % 2, 20)

    def attend(x):
        return fm.flashmask_attention(x, x, x, mask)

    with pytest.raises(ValueError, match="two runs of rows in a column; change the call, or use to_static without"):
        paddle.jit.to_static(attend, full_graph=True)(paddle.ones([1, 20, 2, 16]))
