"""The kernel against the float64 reference, through the public call. On the simulator, a race fails the launch."""

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.masks import gallery

from ... import reference
from ...doubles import fake_ascend
from ...harness import check_attention, normal, random_indices, random_inputs, to_numpy

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("kernel")]


def check(mask, options=None, *, dtype="float16", heads=1, dim=128, **sizes):
    _, _, queries, keys = mask.shape
    inputs = random_inputs(np.random.default_rng(0), queries, keys, heads=heads, dim=dim, dtype=dtype, **sizes)
    check_attention(inputs, mask.to_dense(), mask, backend="pto", **(options or {}))


def random_mask(queries, keys, planes=(1, 1)):
    return fm.FlashMask.from_dense(np.random.default_rng(1).random((*planes, queries, keys)) < 0.6)


def results(inputs, mask):
    out = fm.flashmask_attention(*inputs, mask, backend="pto")
    return [to_numpy(tensor) for tensor in (out, *paddle.grad([out], inputs, [paddle.ones_like(out)]))]


@pytest.mark.parametrize("family", [*gallery.FAMILIES, *gallery.MANY_RUNS])
def test_every_family(family):
    check(gallery.example(family, [150, 30, 120]), dtype="bfloat16")


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 129), (64, 127), (65, 3), (128, 256), (193, 130)])
def test_ragged_lengths(queries, keys):
    check(fm.FlashMask(np.full((1, 1, keys, 1), queries), causal=True, num_queries=queries))


@pytest.mark.parametrize(("queries", "keys"), [(100, 1900), (1900, 100)])
def test_strips_of_many_steps(queries, keys):
    # Later keys have larger scores, so that each step rescales the ones before it.
    visible = np.ones((queries, keys), bool)
    visible[::3, 300:400] = False
    visible[300:400, ::3] = False
    check(fm.FlashMask.from_dense(visible), {"alibi_slopes": [0.004]})


@pytest.mark.parametrize(("dim", "value_dim"), [(1, 1), (24, 64), (100, 129), (192, 128), (256, 256)])
def test_head_dims(dim, value_dim):
    check(random_mask(70, 270), dim=dim, value_dim=value_dim)


@pytest.mark.parametrize("planes", [(1, 1), (2, 1), (1, 2), (2, 4)])
def test_grouped_heads_and_a_mask_for_each_plane(planes):
    check(random_mask(60, 90, planes), batch=2, heads=4, kv_heads=2, dim=32)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "options",
    [
        {"softcap": 1.5},
        {"softcap": 1024.0, "softmax_scale": -0.2},
        {"alibi_slopes": [[0.5, 0.01], [-0.02, 0.1]]},
        {"alibi_slopes": [0.5, 0.1], "alibi_mode": "sqrt", "softcap": 3.0},
    ],
    ids=["softcap", "largest softcap", "alibi", "root of alibi"],
)
def test_score_terms(options, dtype):
    batch = np.ndim(options.get("alibi_slopes", 0)) or 1
    check(random_mask(70, 140), options, dtype=dtype, batch=batch, heads=2, kv_heads=1, dim=64)


def test_a_sink():
    check(fm.masks.causal_document([100, 50]), {"sink": normal(np.random.default_rng(2), [2])}, heads=2)


def test_a_block_mask():
    blocks = np.array([[[[1, 0, 1], [0, 0, 0]], [[0, 1, 1], [1, 0, 0]]]], np.int32)
    check(random_mask(200, 300, (1, 2)), {"block_mask": blocks}, heads=2)


def test_strips_that_see_nothing():
    visible = np.zeros((400, 400), bool)
    visible[130:250, 260:300] = True
    check(fm.FlashMask.from_dense(visible))
    check(fm.FlashMask.from_dense(np.zeros((5, 7), bool)))


@pytest.mark.parametrize("seed", range(4))
def test_random_calls(seed):
    rng = np.random.default_rng(seed)
    queries, keys = rng.integers(1, 400, 2).tolist()
    indices = random_indices(rng, 4, queries, keys)
    dim, value_dim = rng.integers(1, 200, 2).tolist()
    inputs = random_inputs(rng, queries, keys, heads=2, kv_heads=1, dim=dim, value_dim=value_dim, dtype="bfloat16")
    check_attention(inputs, reference.dense_from_indices(indices, False, queries), indices, backend="pto")


def test_a_hidden_key_affects_nothing_however_large_its_score():
    mask = fm.masks.document([50, 20])
    arrays = np.random.default_rng(0).standard_normal((3, 1, 70, 1, 64), np.float32)

    def first_document():
        inputs = [paddle.to_tensor(array).astype("bfloat16") for array in arrays]
        for tensor in inputs:
            tensor.stop_gradient = False
        return [result[:, :50] for result in results(inputs, mask)[:2]]

    clean = first_document()
    arrays[1:, :, 60] = 1e38
    np.testing.assert_array_equal(first_document(), clean)


def test_the_bits_do_not_depend_on_how_the_work_is_shared(monkeypatch):
    inputs = random_inputs(np.random.default_rng(0), 260, heads=2, kv_heads=1, dtype="float16")
    mask = fm.masks.causal(260)
    expected = results(inputs, mask)
    monkeypatch.setattr("paddle_flashmask_npu.backends.pto.library.count_groups", lambda dtype, place: 7)
    for actual, wanted in zip(results(inputs, mask), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


@fake_ascend.needed
def test_a_known_mask_costs_no_wait_and_no_other_kernel():
    query, key, value = random_inputs(np.random.default_rng(0), 40, dtype="float16", heads=1)
    grad_out = paddle.ones_like(query)
    mask = fm.masks.causal(40)

    def both_passes():
        out = fm.flashmask_attention(query, key, value, mask, backend="pto")
        return paddle.grad([out], [query, key, value], [grad_out])

    both_passes()[0].numpy()
    with fake_ascend.watch() as activity:
        gradients = both_passes()
    assert fake_ascend.pending_work() >= 3, "the launches must wait on the stream"
    assert activity.host_waits == 0
    assert {name for name, _ in activity.kernels} <= {"empty"}
    assert np.isfinite(gradients[0].numpy()).all()
