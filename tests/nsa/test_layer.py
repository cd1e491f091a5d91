import itertools

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle.distributed.fleet.utils import recompute

import paddle_flashmask_npu as fm
from paddle_flashmask_npu._core.paddle_compat import set_num_threads
from paddle_flashmask_npu.nsa import choice

from ..harness import DTYPES, normal, to_numpy
from ..reference import TOLERANCES, assert_close
from . import reference
from .harness import MAY_LACK_AN_NSA_KERNEL

pytestmark = MAY_LACK_AN_NSA_KERNEL

HIDDEN = 24
SMALL = {
    "num_heads": 4,
    "num_kv_heads": 2,
    "head_dim": 8,
    "value_dim": 6,
    "compress_size": 4,
    "compress_stride": 2,
    "block_size": 4,
    "block_count": 4,
    "initial_blocks": 1,
    "local_blocks": 1,
    "sliding_window": 5,
    "rope_theta": 100.0,
}
BOUNDS = [0, 45, 48, 48, 49, 82]


@pytest.fixture(autouse=True)
def several_steps_of_choice(monkeypatch):
    monkeypatch.setattr(choice, "MAX_STEP_WEIGHTS", 1000)


def make_layer(backend=None, dtype="float32", **changes):
    """No parameter is left at zero, where it would hide a mistake."""
    layer, rng = fm.NativeSparseAttention(HIDDEN, backend=backend, **SMALL | changes), np.random.default_rng(0)
    for parameter in layer.parameters():
        parameter.set_value(rng.standard_normal(parameter.shape, np.float32) * parameter.shape[0] ** -0.5)
    return layer.to(dtype=dtype)


def states(tokens, dtype="float32", seed=1):
    return normal(np.random.default_rng(seed), (tokens, HIDDEN), dtype)


def weights_of(layer):
    return {name: to_numpy(parameter) for name, parameter in layer.named_parameters()}


def expected_output(weights, x, bounds, lists, **changes):
    model, out = reference.Layer(weights, **SMALL | changes), np.zeros_like(x)
    for start, end in itertools.pairwise(bounds):
        if start < end:
            out[start:end] = model.output(x[start:end], lists[start:end])
    return out


def check_choice(weights, x, bounds, lists, **changes):
    """Each list has the importances of the best visible blocks; which of two equal ones it holds is open."""
    model = reference.Layer(weights, **SMALL | changes)
    for start, end in itertools.pairwise(bounds):
        if start < end:
            importance = np.pad(model.importance(x[start:end]), [(0, 0), (0, 0), (0, model.block_count)])
            importance[:, :, -model.block_count :] = -np.inf
            chosen = np.sort(np.take_along_axis(importance, lists[start:end], axis=2))
            np.testing.assert_allclose(chosen, np.sort(importance)[:, :, -model.block_count :], atol=1e-5)
            np.testing.assert_array_equal(np.isneginf(chosen).sum(axis=2), (lists[start:end] == -1).sum(axis=2))
    ordered = np.sort(lists)
    assert ((ordered[..., 1:] != ordered[..., :-1]) | (ordered[..., 1:] == -1)).all()
    assert (lists[bounds[-1] :] == -1).all()


@pytest.mark.slow
@settings(max_examples=12)
@given(st.data())
def test_random_layers_match_the_reference(backend, data):
    draw = data.draw
    stride, strides, count = draw(st.integers(1, 3)), draw(st.integers(1, 3)), draw(st.integers(1, 4))
    initial = draw(st.integers(0, count // 2))
    changes = {
        "num_kv_heads": draw(st.sampled_from([1, 2, 4])),
        "compress_stride": stride,
        "compress_size": stride * draw(st.integers(1, strides)),
        "block_size": stride * strides,
        "block_count": count,
        "initial_blocks": initial,
        "local_blocks": draw(st.integers(0, count - initial)),
        "sliding_window": draw(st.integers(1, 9)),
        "rope_theta": draw(st.sampled_from([100.0, None])),
    }
    bounds = np.cumsum([0, *draw(st.permutations([draw(st.integers(20, 50)), draw(st.integers(0, 9)), 1]))])
    layer, x = make_layer(backend, **changes), states(int(bounds[-1]) + draw(st.integers(0, 2)))
    out, lists = layer(x, bounds, return_topk_indices=True)
    arguments = weights_of(layer), to_numpy(x), bounds, lists.numpy()
    check_choice(*arguments, **changes)
    assert_close(to_numpy(out), expected_output(*arguments, **changes), "float32")


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_output_and_every_gradient_match_the_reference(backend, dtype):
    bounds, rng = [0, 27, 30], np.random.default_rng(2)
    layer, x, grad_out = make_layer(backend, dtype), states(32, dtype), states(32, dtype, seed=3)
    out, lists = layer(x, bounds, return_topk_indices=True)
    out.backward(grad_out)
    leaves = dict(layer.named_parameters(), x=x)
    point, lists = {name: to_numpy(leaf) for name, leaf in leaves.items()}, lists.numpy()
    assert out.dtype == x.dtype
    assert_close(to_numpy(out), expected_output(point, point["x"], bounds, lists), dtype)

    def loss(values):
        return (expected_output(values, values["x"], bounds, lists) * to_numpy(grad_out)).sum()

    for name, leaf in leaves.items():
        step, grad = rng.standard_normal(leaf.shape), to_numpy(leaf.grad)
        slope = (loss(point | {name: point[name] + 1e-7 * step}) - loss(point)) / 1e-7
        assert abs((grad * step).sum() - slope) <= TOLERANCES[dtype] * np.linalg.norm(grad), name


@pytest.mark.parametrize("replacement", ["random", 1e4, np.nan])
def test_a_later_token_or_another_document_changes_nothing(backend, replacement, device):
    if replacement is np.nan and device != "cpu" and backend != "portable":
        pytest.skip("an accelerator's kernel gives a hidden key a weight of 0, which doesn't hide a NaN")
    layer, x = make_layer(backend), states(84).numpy()
    before = [result.numpy() for result in layer(paddle.to_tensor(x), BOUNDS, return_topk_indices=True)]
    for kept in (slice(0, 1), slice(0, 23), slice(0, 32), slice(45, 47), slice(49, 74)):
        changed = states(84, seed=5).numpy() if replacement == "random" else np.full_like(x, replacement)
        changed[kept] = x[kept]
        for old, new in zip(before, layer(paddle.to_tensor(changed), BOUNDS, return_topk_indices=True), strict=True):
            np.testing.assert_array_equal(new.numpy()[kept], old[kept])


def check_prefixes(layer, x, lengths):
    """The first tokens of a document, alone, give the blocks and the output that they have in the whole of it."""
    with paddle.no_grad():
        whole_out, whole_lists = layer(x, return_topk_indices=True)
        for length in lengths:
            out, lists = layer(x[:length], return_topk_indices=True)
            np.testing.assert_array_equal(lists.numpy(), whole_lists.numpy()[:length])
            assert_close(to_numpy(out), to_numpy(whole_out)[:length], str(x.dtype).removeprefix("paddle."))


@pytest.mark.parametrize("std", [1, 10, 100])
@pytest.mark.parametrize("num_heads", [2, 16])
def test_the_length_of_what_follows_changes_nothing(backend, std, num_heads, monkeypatch):
    """Large inputs give each head a weight of 1 on one block and 0 on the others, so that most importances tie."""
    monkeypatch.setattr(choice, "MAX_STEP_WEIGHTS", 2**15)
    layer = make_layer(backend, num_heads=num_heads, block_count=6)
    check_prefixes(layer, states(160) * std, [26, 67, 121])


@pytest.fixture(params=[1, 2])
def blas_threads(request):
    set_num_threads(request.param)
    yield
    set_num_threads(1)


@pytest.mark.slow
@pytest.mark.usefixtures("blas_threads")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_length_of_what_follows_changes_nothing_at_the_papers_sizes(device, dtype, monkeypatch):
    monkeypatch.setattr(choice, "MAX_STEP_WEIGHTS", 2**21)
    whole, first = (6000, 2500) if device == "cpu" else (1200, 1100)
    paddle.seed(0)
    x = (states(whole) * 10).astype(dtype)
    check_prefixes(fm.NativeSparseAttention(HIDDEN, 2), x, [first])


def test_of_equally_important_blocks_the_nearest_are_chosen():
    """With no queries, each compressed key has the same weight, and each block has one such key."""
    layer = make_layer(compress_stride=4)
    layer.q_proj.weight.set_value(np.zeros(layer.q_proj.weight.shape, np.float32))
    lists = np.sort(layer(states(200), return_topk_indices=True)[1].numpy())
    own = np.arange(16, 200)[:, None, None] // 4
    np.testing.assert_array_equal(lists[16:], np.broadcast_to(own * [0, 1, 1, 1] - [0, 2, 1, 0], (184, 2, 4)))


def test_a_document_of_nans_still_lists_distinct_visible_blocks():
    lists = np.sort(make_layer()(states(60) * np.nan, return_topk_indices=True)[1].numpy())[16:]
    assert (np.diff(lists) > 0).all() and (lists[..., 0] == 0).all()
    assert (lists[..., -1] == np.arange(16, 60)[:, None] // 4).all()


@pytest.mark.parametrize("extreme", [np.nan, np.inf])
@pytest.mark.parametrize("bounds", [[0, 27, 30], [0, 3], [0]], ids=str)
def test_tokens_past_the_last_document_give_zero_and_reach_no_gradient(backend, extreme, bounds):
    def results(filler):
        layer = make_layer(backend)
        in_document = np.arange(34)[:, None] < bounds[-1]
        x, grad_out = (np.where(in_document, states(34, seed=seed).numpy(), np.float32(filler)) for seed in (1, 2))
        x = paddle.to_tensor(x, stop_gradient=False)
        out = layer(x, bounds)
        out.backward(paddle.to_tensor(grad_out))
        return [tensor.numpy() for tensor in (out, x.grad, *(parameter.grad for parameter in layer.parameters()))]

    actual = results(extreme)
    assert not actual[0][bounds[-1] :].any() and not actual[1][bounds[-1] :].any()
    assert all(np.isfinite(result).all() for result in actual)
    np.testing.assert_equal(actual, results(0))


def test_no_gradient_reaches_a_later_token_or_another_document(backend):
    x = states(84)
    make_layer(backend)(x, BOUNDS)[70].sum().backward()
    reached = np.flatnonzero(x.grad.numpy().any(axis=1))
    assert (reached[0], reached[-1]) == (49, 70)


def test_documents_shorter_than_a_summary_give_every_parameter_a_gradient(backend):
    layer, x, bounds = make_layer(backend), states(6), [0, 3, 4, 6]
    out, lists = layer(x, bounds, return_topk_indices=True)
    assert_close(to_numpy(out), expected_output(weights_of(layer), to_numpy(x), bounds, lists.numpy()), "float32")
    out.sum().backward()
    for name, parameter in layer.named_parameters():
        assert parameter.grad.numpy().any() == ("compressor" not in name), name


def test_each_row_of_a_batch_is_a_document():
    layer, x = make_layer(), states(60)
    packed = layer(x, paddle.to_tensor([0, 20, 40, 60], "int32")).numpy()
    np.testing.assert_array_equal(layer(x.reshape([3, 20, HIDDEN])).numpy(), packed.reshape(3, 20, HIDDEN))
    np.testing.assert_allclose(layer(x[20:40]).numpy(), packed[20:40], atol=1e-5)


def test_choosing_holds_a_bounded_number_of_weights(monkeypatch):
    sizes, group_weights = [], choice._group_weights

    def watched(query, key, is_future_key):
        sizes.append(query.shape[1] * is_future_key.size)
        return group_weights(query, key, is_future_key)

    monkeypatch.setattr(choice, "MAX_STEP_WEIGHTS", 20_000)
    monkeypatch.setattr(choice, "_group_weights", watched)
    make_layer()(states(300))
    assert max(sizes) <= 20_000 < sum(sizes) / 4


def test_recompute_gives_the_same_gradients():
    layer, plain, recomputed = make_layer(), states(84), states(84)
    layer(plain, BOUNDS).sum().backward()
    recompute(lambda x: layer(x, BOUNDS), recomputed).sum().backward()
    np.testing.assert_allclose(recomputed.grad.numpy(), plain.grad.numpy(), atol=1e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("way", ["input", "auto_cast"])
def test_it_trains_in_half_precision(device, dtype, way):
    """The parameters stay float32, since Paddle's optimizers take nothing else on the CPU."""
    if way == "auto_cast" and device == "cpu":
        pytest.skip("Paddle has no auto_cast on the CPU")
    layer, x, target = make_layer(), states(40, dtype if way == "input" else "float32").detach(), states(40, seed=4)
    optimizer = paddle.optimizer.AdamW(0.02, parameters=layer.parameters())
    losses = []
    for _ in range(6):
        with paddle.amp.auto_cast(way == "auto_cast", dtype=dtype):
            out = layer(x, [0, 30, 40])
        assert out.dtype == getattr(paddle, dtype)
        losses.append((out.astype("float32") - target).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.clear_grad()
    assert losses[-1].item() < 0.7 * losses[0].item()


def test_the_layer_can_be_recomputed_and_given_other_projections():
    layer = fm.NativeSparseAttention(16, 2)
    x = paddle.to_tensor(np.random.default_rng(0).standard_normal((40, 16), np.float32), stop_gradient=False)
    layer(x).sum().backward()
    expected, plain = x.grad.numpy(), paddle.nn.Linear(16, 16, bias_attr=False)
    x.clear_grad()
    plain.weight.set_value(layer.q_proj.weight)
    layer.q_proj = plain
    paddle.distributed.fleet.utils.recompute(layer, x).sum().backward()
    np.testing.assert_allclose(x.grad.numpy(), expected, atol=1e-5)
