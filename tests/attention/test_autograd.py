"""Attention among Paddle's other machinery: autograd, recompute, mixed precision and seeds."""

import gc
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from paddle.distributed.communication.group import Group
from paddle.distributed.fleet.utils import recompute

import paddle_flashmask_npu as fm
from paddle_flashmask_npu._core import pylayer_nodes

from .. import fallbacks, reference
from ..harness import check_attention, normal, random_inputs, to_numpy

CAUSAL = reference.window(20, 20, None, 0)


@pytest.mark.parametrize("wanted", [*itertools.combinations(range(5), 1), (0, 2), (1, 3, 4), ()])
@fallbacks.may_fall_back(fallbacks.BIAS)
def test_only_some_inputs_need_gradients(wanted, backend):
    rng = np.random.default_rng(0)
    *inputs, bias, sink = tensors = [*random_inputs(rng, 20), normal(rng, (20, 20)), normal(rng, (2,))]
    for number, tensor in enumerate(tensors):
        tensor.stop_gradient = number not in wanted
    check_attention(inputs, CAUSAL, causal=True, bias=bias, sink=sink, backend=backend)


def test_one_tensor_as_query_key_and_value(backend):
    x = normal(np.random.default_rng(1), (1, 20, 2, 8))
    fm.flashmask_attention(x, x, x, causal=True, backend=backend).sum().backward()
    expected = reference.attention(*[to_numpy(x)] * 3, CAUSAL, np.ones(x.shape))
    reference.assert_close(to_numpy(x.grad), sum(expected.grads.values()), "float32")


def test_no_grad_records_nothing(backend):
    inputs = random_inputs(np.random.default_rng(2), 20)
    with paddle.no_grad():
        out = fm.flashmask_attention(*inputs, backend=backend)
    assert out.stop_gradient
    np.testing.assert_array_equal(out.numpy(), fm.flashmask_attention(*inputs, backend=backend).numpy())


def test_a_loss_may_use_the_lse_as_a_constant(backend):
    inputs = random_inputs(np.random.default_rng(3), 20)
    out, lse = fm.flashmask_attention(*inputs, causal=True, return_softmax_lse=True, backend=backend)
    (out.sum() + lse.sum()).backward()
    expected = reference.attention(*map(to_numpy, inputs), CAUSAL, np.ones(out.shape))
    reference.assert_close(to_numpy(inputs[0].grad), expected.grads["query"], "float32")


def test_an_output_changed_in_place_is_an_error(backend):
    out = fm.flashmask_attention(*random_inputs(np.random.default_rng(4), 5), backend=backend)
    with pytest.raises(Exception, match="changed in place"):
        out.scale_(2).sum().backward()


@pytest.mark.filterwarnings("ignore:.*(amp_guard|For float16|For bfloat16)")
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_auto_cast(level, dtype, backend, device):
    inputs = random_inputs(np.random.default_rng(5), 20)
    with paddle.amp.auto_cast(level=level, dtype=dtype):
        out = fm.flashmask_attention(*inputs, causal=True, alibi_slopes=[0.5, 0.1], backend=backend)
        grads = paddle.grad([out], inputs, [paddle.ones_like(out)])
    computed_in = "float32" if device == "cpu" else dtype  # Paddle turns auto_cast off on the CPU.
    assert (out.dtype, grads[0].dtype) == (getattr(paddle, computed_in), paddle.float32)
    rounded = [to_numpy(x.astype(computed_in)) for x in inputs]
    expected = reference.attention(*rounded, CAUSAL, np.ones(out.shape), slopes=[0.5, 0.1])
    for actual, wanted in zip((out, *grads), (expected.out, *expected.grads.values()), strict=True):
        reference.assert_close(to_numpy(actual), wanted, computed_in)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("named", [True, False])
def test_recompute_draws_the_same_dropout(reentrant, named, backend):
    name = f"recomputed {reentrant} {backend}" if named else ""
    if named:
        paddle.base.core.set_random_seed_generator(name, 5)

    def layer(*inputs):
        return fm.flashmask_attention(*inputs, causal=True, dropout=0.4, rng_name=name, backend=backend) ** 2

    def gradients(run):
        paddle.seed(11)
        inputs = random_inputs(np.random.default_rng(6), 20)
        (run(*inputs) + run(*inputs[::-1])).sum().backward()
        return np.stack([x.grad.numpy() for x in inputs])

    again = gradients(lambda *inputs: recompute(layer, *inputs, use_reentrant=reentrant))
    np.testing.assert_allclose(again, gradients(layer), rtol=1e-5, atol=1e-5)


def test_what_controls_dropout(backend):
    inputs = random_inputs(np.random.default_rng(7), 20)

    def run(**options):
        out, seed = fm.flashmask_attention(*inputs, dropout=0.5, return_seed_offset=True, backend=backend, **options)
        return out.numpy().tobytes(), seed

    paddle.seed(3)
    (first, seed), (second, _) = run(), run()
    paddle.seed(3)
    assert run()[0] == first != second
    assert run(fixed_seed_offset=seed)[0] == first != run(fixed_seed_offset=(int(seed[0]), 4))[0]
    assert run(training=False)[0] == fm.flashmask_attention(*inputs, backend=backend).numpy().tobytes()

    by_name = []
    for rank, seed in enumerate((5, 5, 6)):
        paddle.base.core.set_random_seed_generator(f"{backend} {rank}", seed)
        paddle.seed(3)
        by_name.append(run(rng_name=f"{backend} {rank}")[0])
    assert by_name[0] == by_name[1] != by_name[2]


def test_the_dropout_pattern_has_the_right_rate_and_no_correlation():
    kept = reference.dropout_factors(0.25, 1, 0, 4, 4, 256, 256) > 0
    other_offset = reference.dropout_factors(0.25, 1, 1, 4, 4, 256, 256) > 0
    assert kept.mean() == pytest.approx(0.75, abs=0.002)
    for neighbour in (*(np.roll(kept, 1, axis) for axis in range(4)), kept.swapaxes(2, 3)[:, ::-1], other_offset):
        assert abs(np.corrcoef(kept.ravel(), neighbour.ravel())[0, 1]) < 0.005
    for axis in (2, 3):
        assert kept.mean(axis).std() == pytest.approx((0.75 * 0.25 / 256) ** 0.5, rel=0.05)


def test_a_graph_is_freed_without_a_backward_pass(backend):
    mask = fm.masks.causal(20)
    held_by_the_graph = weakref.ref(mask)
    fm.flashmask_attention(*random_inputs(np.random.default_rng(8), 20), mask, backend=backend)
    del mask
    gc.collect()
    assert held_by_the_graph() is None


def on_one_rank(x):
    parallel = fm.parallel.ContextParallel()
    plan = parallel.plan(fm.masks.causal(5))
    shard = parallel.shard(x, plan)
    return parallel.gather(parallel.attention(shard, shard, shard, plan), plan)


DIFFERENTIABLE = {
    "attention": lambda x: fm.flashmask_attention(x, x, x),
    "index_first_axis": lambda x: fm.index_first_axis(x, [0, 0]),
    "index_put_first_axis": lambda x: fm.index_put_first_axis(x, [1], 2),
    "varlen": lambda x: fm.varlen_attention(*[x[0]] * 3, [0, 2, 5], [0, 2, 5]),
    "unpad_input": lambda x: fm.unpad_input(x, [[1, 1, 0, 1, 0]])[0],
    "context parallel": on_one_rank,
    "nsa": lambda x: fm.nsa_selected_attention(
        *[x[0]] * 3, paddle.zeros([5, 2, 1], "int32"), [0, 5], [0, 5], block_size=8, backend="portable"
    ),
}


@pytest.mark.parametrize("function", DIFFERENTIABLE.values(), ids=DIFFERENTIABLE)
def test_a_retained_graph_serves_any_number_of_passes(function):
    x = normal(np.random.default_rng(9), (1, 5, 2, 8))
    loss = (function(x) ** 2).sum()
    (first,) = paddle.grad([loss], [x], retain_graph=True)
    loss.backward(retain_graph=True)
    (again,) = paddle.grad([loss], [x], retain_graph=True)
    paddle.autograd.backward([loss], retain_graph=True)
    loss.backward()
    np.testing.assert_array_equal(again.numpy(), first.numpy())
    np.testing.assert_allclose(x.grad.numpy(), 3 * first.numpy(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("function", DIFFERENTIABLE.values(), ids=DIFFERENTIABLE)
def test_a_pass_through_a_graph_that_was_not_retained_is_an_error(function):
    x = normal(np.random.default_rng(9), (1, 5, 2, 8))
    out = function(x)
    out.sum().backward()
    with pytest.raises(Exception, match="retain_graph"):
        out.sum().backward()
    with pytest.raises(Exception, match="retain_graph"):
        paddle.grad([out.sum()], [x])


def test_the_last_backward_pass_frees_what_was_saved():
    mask = fm.masks.causal(20)
    held_by_the_graph = weakref.ref(mask)
    loss = fm.flashmask_attention(*random_inputs(np.random.default_rng(8), 20), mask).sum()
    del mask
    loss.backward(retain_graph=True)
    gc.collect()
    assert held_by_the_graph() is not None
    loss.backward()
    gc.collect()
    assert held_by_the_graph() is None


def test_a_retained_graph_survives_a_pass_that_failed():
    x = normal(np.random.default_rng(9), (1, 5, 2, 8))
    scaled = x * 2
    hook = scaled.register_hook(lambda _: 1 / 0)
    loss = fm.flashmask_attention(scaled, scaled, scaled).sum()
    with pytest.raises(Exception, match="division by zero"):
        loss.backward(retain_graph=True)
    hook.remove()
    loss.backward()
    (expected,) = paddle.grad([fm.flashmask_attention(x * 2, x * 2, x * 2).sum()], [x])
    np.testing.assert_allclose(x.grad.numpy(), expected.numpy(), atol=1e-5)


def test_threads_run_backward_passes_at_once(monkeypatch):
    monkeypatch.setattr(pylayer_nodes, "_other_threads_run_passes", threading.Event())

    def retained_pass(seed):
        values = np.random.default_rng(seed).standard_normal((1, 5, 2, 8), np.float32)
        x = paddle.to_tensor(values, place=paddle.CPUPlace(), stop_gradient=False)
        loss = fm.flashmask_attention(fm.flashmask_attention(x, x, x), x, x).sum()
        loss.backward(retain_graph=True)
        return x, loss

    with ThreadPoolExecutor(4) as pool:
        passes = list(pool.map(retained_pass, range(200)))
    for x, loss in [*passes, retained_pass(0)]:  # paddle.grad itself is not safe on several threads.
        np.testing.assert_array_equal(paddle.grad([loss], [x])[0].numpy(), x.grad.numpy())


def test_an_unknown_node_layout_gives_an_error_for_a_second_pass(monkeypatch):
    monkeypatch.setattr(pylayer_nodes, "_context_offset", None)
    monkeypatch.setattr(pylayer_nodes, "_NODE_NAME_START", b"another name")
    loss = fm.flashmask_attention(*random_inputs(np.random.default_rng(8), 5)).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(Exception, match="already run through this call"):
        loss.backward()


@fallbacks.may_fall_back(fallbacks.BIAS)
def test_paddle_grad_of_some_inputs(backend):
    rng = np.random.default_rng(12)
    query, key, value = random_inputs(rng, 20)
    leaves = {"query": query, "key": key, "value": value, "bias": normal(rng, (20, 20)), "sink": normal(rng, (2,))}
    loss = fm.flashmask_attention(**leaves, causal=True, backend=backend).sum()
    arrays = {name: to_numpy(tensor) for name, tensor in leaves.items()}
    expected = reference.attention(**arrays, visible=CAUSAL, grad_out=np.ones(query.shape))
    for names in (*itertools.combinations(leaves, 1), ("key", "sink")):
        grads = paddle.grad([loss], [leaves[name] for name in names], retain_graph=True)
        for name, grad in zip(names, grads, strict=True):
            reference.assert_close(to_numpy(grad), expected.grads[name], "float32")
    assert all(tensor.grad is None for tensor in leaves.values())


def test_a_repeated_call_is_still_checked():
    rng = np.random.default_rng(14)
    mask = fm.masks.full(20)
    query, key, value = inputs = random_inputs(rng, 20)
    for scale in (None, 0.5, None):
        out = fm.flashmask_attention(*inputs, mask, softmax_scale=scale)
        expected = reference.attention(*map(to_numpy, inputs), np.ones((20, 20), bool), scale=scale)
        reference.assert_close(to_numpy(out), expected.out, "float32")
    assert fm.flashmask_attention(*random_inputs(rng, 20, dtype="float16"), mask).dtype == paddle.float16
    with pytest.raises(TypeError, match="must all be float32"):
        fm.flashmask_attention(query, key.astype("float16"), value, mask)
    with pytest.raises(ValueError, match="describe 20 queries"):
        fm.flashmask_attention(query[:, :5], key, value, mask)
    with pytest.raises(ValueError, match="causal=True contradicts"):
        fm.flashmask_attention(*inputs, mask, causal=True)


def test_a_group_must_hold_one_rank():
    inputs = random_inputs(np.random.default_rng(13), 5)
    out = fm.flashmask_attention(*inputs, group=Group(0, 0, [0]))
    np.testing.assert_array_equal(out.numpy(), fm.flashmask_attention(*inputs).numpy())
    with pytest.raises(ValueError, match=r"got 2 ranks.*ContextParallel"):
        fm.flashmask_attention(*inputs, group=Group(0, 0, [0, 1]))
    with pytest.raises(TypeError, match="group must be None or"):
        fm.flashmask_attention(*inputs, group=1)


@pytest.mark.parametrize("function", DIFFERENTIABLE.values(), ids=DIFFERENTIABLE)
def test_a_second_derivative_is_an_error(function):
    x = normal(np.random.default_rng(10), (1, 5, 2, 8))
    with pytest.raises(Exception, match="no second derivative"):
        paddle.grad([function(x).sum()], [x], create_graph=True)


def test_an_input_whose_data_was_replaced_is_an_error():
    query, key, value = random_inputs(np.random.default_rng(11), 20)
    out = fm.flashmask_attention(query, key, value)
    key.data = paddle.zeros([1, 2, 2, 16])
    with pytest.raises(Exception, match="changed in place"):
        out.sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 7))
def test_a_sinks_gradient_does_not_sum_the_outputs_rounding(seed):
    mask, sink = fm.masks.causal_document([16] * 64), paddle.zeros([1])
    sink.stop_gradient = False
    inputs = random_inputs(np.random.default_rng(seed), 1024, heads=1, dim=64, dtype="bfloat16")
    check_attention(inputs, mask.to_dense(), mask, sink=sink, backend="portable")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("seed", [1, 2])
def test_with_a_sink_a_lone_keys_gradient_does_not_sum_the_outputs_rounding(seed, dtype, backend):
    rng = np.random.default_rng(seed)
    inputs = random_inputs(rng, 4096, 1, heads=4, kv_heads=1, dim=16, dtype=dtype)
    sink = paddle.full([4], -6.0)
    check_attention(inputs, np.ones((4096, 1), bool), sink=sink, backend=backend)
