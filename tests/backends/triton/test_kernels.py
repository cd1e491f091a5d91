"""`flashmask_attention` on the triton backend, against the reference."""

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu import backends
from paddle_flashmask_npu.backends import distant_rows
from paddle_flashmask_npu.masks import gallery

from ... import reference
from ...attention.test_any_mask import check_random_many_runs
from ...attention.test_random import random_terms, strided
from ...harness import INDEX_FORMS, check_attention, normal, random_indices, random_inputs, to_numpy

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("gpu")]
HALVES = ("bfloat16", "float16")


def check(inputs, visible, mask=None, **options):
    check_attention(inputs, visible, mask, backend="triton", **options)


def run(inputs, mask):
    out, lse = fm.flashmask_attention(*inputs, mask, backend="triton", return_softmax_lse=True)
    grads = paddle.grad([out], inputs, [paddle.ones(out.shape).astype(out.dtype)])
    return [to_numpy(tensor) for tensor in (out, lse, *grads)]


@pytest.mark.parametrize("family", gallery.FAMILIES)
def test_every_family(family):
    mask, number = gallery.example(family, [270, 9, 54]), gallery.FAMILIES.index(family)
    inputs = random_inputs(np.random.default_rng(number), 333, heads=1, dtype=HALVES[number % 2])
    check(inputs, reference.dense_from_indices(mask.startend_row_indices, mask.causal, 333), mask)


@pytest.mark.parametrize("seed", range(16))
def test_random_masks_shapes_strides_and_terms(seed):
    rng = np.random.default_rng(seed)
    dtype, (causal, n) = HALVES[seed // 4 % 2], INDEX_FORMS[seed % 4]
    batch, kv_heads, group = rng.permutation([1, 2, int(rng.integers(1, 3))]).tolist()
    heads, (queries, keys) = kv_heads * group, rng.integers(1, 200, 2).tolist()
    dim, value_dim = rng.choice([1, 5, 16, 27, 64, 80], 2).tolist()
    shapes = (queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, value_dim)
    inputs = [strided(rng, (batch, *shape), dtype) for shape in shapes]
    planes = {"batch": rng.choice([1, batch]), "heads": rng.choice([1, kv_heads, heads])}
    indices = random_indices(rng, n, queries, keys, **planes)
    visible = reference.dense_from_indices(indices, causal, queries)
    options = random_terms(rng, batch, heads, kv_heads, queries, keys, dtype)
    options.pop("bias", None)
    if seed % 3 == 0:
        options["window_size"] = tuple(rng.integers(0, 100, 2).tolist())
        visible &= reference.window(queries, keys, *options["window_size"])
    check(inputs, visible, indices, causal=causal, **options)


@pytest.mark.parametrize("seed", range(12))
def test_random_masks_of_many_runs(gpu, seed):
    if gpu is not None:
        gpu.capability = [80, 90][seed % 2]
    check_random_many_runs(seed, "triton", HALVES[seed // 2 % 2], longest=200, without=["bias"])


def test_whole_and_ragged_tiles_of_a_mask_of_many_runs():
    visible = np.ones((200, 150), bool)
    visible[:20:2, 0] = False
    inputs = random_inputs(np.random.default_rng(0), 200, 150, heads=1, dtype="float16")
    check(inputs, visible, fm.FlashMask.from_dense(visible))


@pytest.mark.parametrize(("processors", "program_heads"), [(1, 4), (4, 2), (132, 1)])
def test_a_groups_heads_are_split_over_as_many_programs_as_keep_the_gpu_busy(interpreted, processors, program_heads):
    interpreted.processors = processors
    inputs = random_inputs(np.random.default_rng(0), 30, heads=8, kv_heads=2, dim=24, value_dim=8, dtype="bfloat16")
    check(inputs, np.tri(30, dtype=bool), causal=True)
    assert interpreted.launches[2].arguments["program_heads"].value == program_heads


@pytest.mark.parametrize("scale", [1.3 * 2.0**-126, -1.3 * 2.0**-126])
def test_products_that_are_finite_only_once_scaled(scale):
    rng = np.random.default_rng(1)
    arrays = [rng.normal(0, size, (1, 40, 1, 16)).astype(np.float32) for size in (2.0**63, 2.0**63, 1)]
    inputs = [paddle.to_tensor(array).astype("bfloat16") for array in arrays]
    for tensor in inputs:
        tensor.stop_gradient = False
    check(inputs, np.ones((40, 40), bool), softmax_scale=scale)


@pytest.mark.parametrize("options", [{"alibi_slopes": [0.7, 1e3]}, {"alibi_slopes": [1.0, 3e4], "alibi_mode": "sqrt"}])
def test_alibi_on_rows_whose_nearest_key_is_far_away(options):
    # Rows 0 to 2 see only the first keys, row 3 sees its neighbours too, and row 4 sees nothing.
    visible = np.zeros((5, 2000), bool)
    visible[:4, :40] = True
    visible[3, -9:] = True
    inputs = random_inputs(np.random.default_rng(8), 5, 2000, dtype="float16")
    check(inputs, visible, fm.FlashMask.from_dense(visible), **options)


def test_alibi_waits_for_the_gpu_only_if_a_row_misses_its_own_key(monkeypatch):
    reads = []
    monkeypatch.setattr(distant_rows, "_find_origins", lambda *call: reads.append(call))
    inputs = random_inputs(np.random.default_rng(0), 9, heads=1, dtype="float16")
    for mask, blocks, waits in [
        (fm.masks.causal_document([4, 5]), None, False),
        (fm.masks.qk_sparse(9, dropped_rows=(2, 4)), [[[[1]]]], False),
        (fm.masks.qk_sparse(9, dropped_keys=[3]), None, True),
        (fm.masks.causal(9), [[[[0]]]], True),
    ]:
        reads.clear()
        fm.flashmask_attention(*inputs, mask, alibi_slopes=[0.5], block_mask=blocks, backend="triton")
        assert bool(reads) == waits


@pytest.mark.parametrize(
    ("capability", "dim", "value_dim"),
    [
        (80, 64, 64),
        (80, 128, 128),
        (80, 256, 256),
        (90, 64, 64),
        (90, 128, 128),
        (90, 192, 128),
        (100, 128, 128),
        (100, 256, 256),
        (120, 256, 256),
    ],
)
def test_every_tile_size(gpu, capability, dim, value_dim):
    if gpu is not None:
        gpu.capability = capability
    inputs = random_inputs(np.random.default_rng(0), 130, 140, heads=1, dim=dim, value_dim=value_dim, dtype="float16")
    check(inputs, np.ones((130, 140), bool))


@pytest.mark.parametrize(
    "options",
    [
        {"softcap": 0.5},
        {"softcap": 1e6},
        {"softcap": 3e38},
        {"softmax_scale": -0.3},
        {"alibi_slopes": [0.5, 0.01]},
        {"alibi_slopes": [0.5, 0.01], "alibi_mode": "sqrt"},
        {"dropout": 0.4},
    ],
    ids=str,
)
def test_each_term_on_whole_and_masked_tiles(options):
    inputs = random_inputs(np.random.default_rng(0), 70, 140, kv_heads=1, dtype="float16")
    check(inputs, np.ones((70, 140), bool), **options)


def test_block_mask_for_each_head_with_a_mask_for_each_batch_row():
    rng = np.random.default_rng(0)
    indices = np.array([140, 100]).reshape(2, 1, 1, 1).repeat(140, axis=2)
    blocks = np.array([[[[1, 0], [0, 1]], [[0, 1], [1, 1]]]], np.int32)
    inputs = random_inputs(rng, 140, batch=2, kv_heads=1, dtype="float16")
    check(inputs, reference.dense_from_indices(indices, True, 140), indices, causal=True, block_mask=blocks)


def test_one_mask_with_block_masks_that_change():
    inputs, mask = random_inputs(np.random.default_rng(0), 3, 130, heads=1, dtype="float16"), fm.masks.full(130)
    mask = mask.slice(slice(3))
    for blocks in ([1, 0], [0, 1], [0, 0]):
        check(inputs, np.ones((3, 130), bool), mask, block_mask=np.array([[[blocks]]]))


@pytest.mark.parametrize(
    ("values", "queries", "indices", "window", "means"),
    [
        ([1, 2, 3, 4], 4, [[2, 2, 2, 2]], None, [1, 1.5, 0, 0]),
        ([1, 2, 3], 3, [[3, 1, 3]], None, [1, 1, 2]),
        ([1, 2, 3], 3, None, None, [1, 1.5, 2]),
        ([1, 2, 3, 4], 4, None, 2, [1, 1.5, 2, 3]),
        ([10, 20], 4, None, None, [0, 0, 10, 15]),
        ([1, 2], 2, [[0, 0]], None, [0, 0]),
    ],
)
def test_equal_scores_give_the_mean_of_the_visible_values(values, queries, indices, window, means):
    arrays = np.zeros(queries), np.zeros(len(values)), np.array(values)
    inputs = [paddle.to_tensor(array.astype(np.float16).reshape(1, -1, 1, 1)) for array in arrays]
    out = fm.flashmask_attention(*inputs, indices, causal=True, window_size=window, backend="triton")
    assert to_numpy(out).ravel().tolist() == means


def test_a_hidden_key_changes_nothing_however_large():
    rng = np.random.default_rng(0)
    mask = fm.masks.qk_sparse(70, dropped_keys=[3, 66], dropped_rows=(20, 30))
    query, key, value = random_inputs(rng, 70, heads=1, dtype="bfloat16")
    loud = [to_numpy(key).astype(np.float32), to_numpy(value).astype(np.float32)]
    for array in loud:
        array[:, [3, 66]] = 3e38
    loud = [paddle.to_tensor(array).astype("bfloat16").detach() for array in loud]
    for tensor in loud:
        tensor.stop_gradient = False
    for quiet_result, loud_result in zip(run([query, key, value], mask), run([query, *loud], mask), strict=True):
        np.testing.assert_array_equal(loud_result, quiet_result)


@pytest.mark.parametrize("document", [np.ones((128, 128), bool), np.indices((128, 128)).sum(axis=0) % 2 == 0])
def test_only_live_tiles_are_computed(interpreted, document):
    mask = fm.masks.join([fm.FlashMask.from_dense(document)] * 4)
    run(random_inputs(np.random.default_rng(0), 512, heads=1, dtype="float16"), mask)
    tiles = [4 * 128**2 // (launch.size.block_m * launch.size.block_n) for launch in interpreted.launches]
    assert interpreted.products == np.dot(tiles, [2, 3, 4])


def test_a_new_mask_costs_one_upload_for_both_passes(interpreted, monkeypatch):
    inputs = random_inputs(np.random.default_rng(0), 20, dtype="float16")
    mask = fm.masks.causal(20)
    launches_before_upload = []
    to_tensor = paddle.to_tensor

    def counted(*arguments, **options):
        launches_before_upload.append(len(interpreted.launches))
        return to_tensor(*arguments, **options)

    monkeypatch.setattr(paddle, "to_tensor", counted)
    run(inputs, mask)
    run(inputs, mask)
    assert launches_before_upload == [0]


@pytest.mark.parametrize(
    ("dtype", "dim", "with_bias", "reason"),
    [("float32", 8, False, "not float32"), ("float16", 257, False, "up to 256"), ("float16", 8, True, "no bias")],
)
def test_what_it_cannot_do_goes_to_portable_with_one_warning(dtype, dim, with_bias, reason):
    rng = np.random.default_rng(0)
    inputs, visible = random_inputs(rng, 9, dim=dim, dtype=dtype), np.ones((9, 9), bool)
    options = {"bias": normal(rng, (9, 9), dtype)} if with_bias else {}
    backends.registry.warn_of_fallback.cache_clear()
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        check_attention(inputs, visible, **options)
        check_attention(inputs, visible, **options)
    assert sum(reason in str(warning.message) for warning in caught) == 1
    with pytest.raises(ValueError, match=reason):
        check(inputs, visible, **options)


def test_gpus_before_ampere_are_refused(interpreted):
    interpreted.capability = 75
    with pytest.raises(ValueError, match=r"capability 8\.0"):
        check(random_inputs(np.random.default_rng(0), 9, dtype="float16"), np.ones((9, 9), bool))
