"""How the backend treats CANN, as only the test double can show."""

import ctypes
import threading
import warnings

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu import backends
from paddle_flashmask_npu.backends import selfcheck
from paddle_flashmask_npu.backends.ascend import aclnn, folded, passes
from paddle_flashmask_npu.backends.ascend import selfcheck as kinds
from paddle_flashmask_npu.backends.ascend.planning import SparseMode, plans
from paddle_flashmask_npu.masks.gallery import FAMILIES, MANY_RUNS, example

from ...doubles import fake_ascend
from ...harness import check_attention, normal, random_inputs, to_numpy

pytestmark = [fake_ascend.needed, pytest.mark.usefixtures("npu")]

LENGTHS = [70, 9, 81]


def step(mask, inputs=None, **options):
    """Forward and backward."""
    inputs = inputs or random_inputs(np.random.default_rng(0), mask.num_queries)
    out = fm.flashmask_attention(*inputs, mask, backend="ascend", **options)
    return paddle.grad([out], inputs, [out.detach()])


def watched_second_step(mask, dtype="bfloat16", **options):
    inputs = random_inputs(np.random.default_rng(0), mask.num_queries, kv_heads=1, value_dim=8, dtype=dtype)
    step(mask, inputs, **options)
    with fake_ascend.watch() as seen:
        step(mask, inputs, **options)
    assert (seen.host_waits, seen.leaked_handles, seen.unsound_kernels) == (0, 0, [])
    assert seen.compiling_kernels == []
    return seen


@pytest.mark.parametrize("family", FAMILIES + MANY_RUNS)
def test_the_launches_are_those_that_explain_lists(family):
    mask = example(family, LENGTHS)
    seen, costs = watched_second_step(mask), fm.explain(mask)
    assert len(seen.calls) == 2 * costs.calls
    assert sum(call.computed_pairs for call in seen.calls) == 2 * costs.computed_pairs
    assert seen.largest_mask_bytes <= costs.mask_bytes


@pytest.mark.parametrize("term", ["alibi_slopes", "bias", "block_mask", "dropout", "sink"])
def test_score_terms_wait_for_nothing_and_use_sound_kernels(term, monkeypatch):
    monkeypatch.setattr(plans, "LIMITS", plans.LIMITS._replace(call_cost=2000, tile=16))
    terms = {
        "alibi_slopes": fm.alibi_slopes(2),
        "bias": normal(np.random.default_rng(0), [2, 160, 160], "bfloat16", grad=False),
        "block_mask": np.array([[[[1, 0], [1, 1]], [[1, 1], [0, 1]]]], np.int32),
        "dropout": 0.1,
        "sink": paddle.zeros([2]),
    }
    watched_second_step(example("shared_question", LENGTHS), **{term: terms[term]})


@pytest.mark.slow
@pytest.mark.parametrize("route", ["packed", "dense"])
def test_each_further_call_moves_as_much_however_many_tokens_there_are(route, monkeypatch):
    monkeypatch.setattr(plans, "LIMITS", plans.LIMITS._replace(sequences=1, call_cost=1, bias_area=2 * 16**2, tile=16))
    options = {"bias": paddle.zeros([1, 1, 1, 1])} if route == "dense" else {}
    moved = []
    for documents in (2, 4, 6):
        mask = example("shared_question" if route == "packed" else "causal_document", [16] * documents)
        seen = watched_second_step(mask, **options)
        assert len(seen.calls) >= 2 * documents
        moved.append(sum(size for _, size in seen.movements))
    assert 0 < moved[2] - moved[1] <= moved[1] - moved[0]


def test_dense_masks_and_dropout_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(plans, "LIMITS", plans.LIMITS._replace(mask_area=2**16, dropout_area=2**16))
    eviction = example("eviction", [640])
    assert watched_second_step(eviction).largest_mask_bytes <= 2**16
    seen = watched_second_step(fm.masks.causal(400), dropout=0.1)
    assert 0 < max(call.dropout_bytes for call in seen.calls) <= 2**13
    assert (
        2**15 < max(call.workspace_bytes for call in seen.calls) <= 2**17
    )  # Besides a byte for each score, it holds sums.


@pytest.mark.parametrize("phase", ["prepare", "launch"])
@pytest.mark.parametrize(
    "operator", ["FlashAttentionVarLenScoreV4", "FlashAttentionUnpaddingScoreGradV4", "DropoutGenMask"]
)
def test_a_failing_call_raises_with_canns_message_and_leaks_nothing(operator, phase):
    mask = fm.masks.causal(10)
    step(mask, dropout=0.1)
    failure = pytest.raises(Exception, match=f"aclnn{operator}.* failed with status 561000: .*injected by the test")
    with fake_ascend.watch() as seen, fake_ascend.failing(operator, phase=phase), failure:
        step(mask, dropout=0.1)
    assert seen.leaked_handles == 0


def test_a_numpy_scalar_is_not_taken_for_another_c_type():
    with pytest.raises(TypeError, match="got int64"):
        aclnn.launch("DropoutGenMask", paddle.empty([1]).place, [8], 0.5, np.int64(1), 0, None)


def test_running_out_of_memory_for_the_workspace_leaks_nothing(monkeypatch):
    def no_memory(*arguments):
        raise MemoryError

    mask = fm.masks.causal(10)
    step(mask)
    monkeypatch.setattr(aclnn, "empty", no_memory)
    with fake_ascend.watch() as seen, pytest.raises(MemoryError):
        step(mask)
    assert seen.leaked_handles == 0


@pytest.mark.parametrize(
    ("output", "named"),
    [("out", "the output"), ("softmaxSum", "the LSE"), ("dq", "of query"), ("dk", "of key"), ("dv", "of value")],
)
def test_a_wrong_operator_is_caught_at_every_use(output, named, monkeypatch):
    monkeypatch.setattr(selfcheck, "_passed", set())
    message = f"Ascend's band call in float32 gives wrong results on .*npu:0.*{named} is off by"
    for _ in range(2):
        with fake_ascend.wrong_results(output=output), pytest.raises(RuntimeError, match=message):
            step(fm.masks.sliding_window(20, 3))


def test_a_dropout_that_doesnt_repeat_is_caught(monkeypatch):
    seeds = iter(range(9))
    monkeypatch.setattr(folded, "_dropout_seed", lambda *_: (next(seeds), 0))
    kind = kinds.CallKind(SparseMode.CAUSAL, kinds.Feature.DROPOUT, paddle.bfloat16)
    assert "the gradient of value is off" in kinds.attention_check(kind, paddle.empty([1]).place).mismatch()


def test_each_check_makes_the_call_that_it_is_named_for():
    query = paddle.empty([2, 1, 4, 64])
    for kind in kinds.every_kind():
        params = kinds.params_for(kind, query.place)
        assert kind in kinds.kinds_in(passes.plan_of(query, params), params, kind.dtype, kinds.dims_for(kind))


@pytest.mark.parametrize("operator", ["InplaceCopy", "GatherV2", "Lerp"])
def test_a_wrong_general_operator_is_caught(operator):
    check = kinds.attention_check(kinds.CallKind(None, None, paddle.float32), paddle.empty([1]).place)
    with fake_ascend.wrong_results(operator):
        assert "is off by" in check.mismatch()


def test_the_whole_set_reports_failures_without_raising():
    checks = selfcheck.run_all("ascend", paddle.empty([1]).place)
    with fake_ascend.failing():
        assert "injected by the test" in next(checks)[1]
    with fake_ascend.wrong_results():
        assert "is off by" in next(checks)[1]
    assert next(checks) == ("Ascend's full call with square-root ALiBi in float32", None)


@pytest.mark.parametrize(
    ("sizes", "options", "reason"),
    [
        ({}, {"softcap": 5.0}, "has no softcap"),
        ({}, {"bias": True}, "no gradient for a bias"),
        ({"dim": 520}, {}, "head dims up to 512"),
        ({"heads": 257, "dim": 2}, {}, "up to 256 heads"),
        ({"heads": 256, "dim": 130}, {}, "up to 65535 elements a token"),
        ({"dtype": "float16"}, {"bias": False, "softmax_scale": 1e-4}, "softmax_scale is too near 0"),
    ],
)
def test_what_the_operator_cant_do_takes_the_portable_path_with_one_warning(sizes, options, reason):
    rng, visible = np.random.default_rng(0), np.ones((5, 5), bool)
    inputs = random_inputs(rng, 5, **sizes)
    options = options | ({"bias": normal(rng, [5, 5], grad=options["bias"])} if "bias" in options else {})
    backends.registry.warn_of_fallback.cache_clear()
    with warnings.catch_warnings(record=True) as caught, fake_ascend.watch() as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            check_attention(inputs, visible, **options)
    assert sum(reason in str(warning.message) for warning in caught) == 1 and not seen.calls
    with pytest.raises(ValueError, match=reason):
        fm.flashmask_attention(*inputs, backend="ascend", **options)


def test_dropout_with_a_bias_takes_the_portable_path_even_when_the_bias_looks_constant():
    rng = np.random.default_rng(0)
    backends.registry.warn_of_fallback.cache_clear()
    with pytest.warns(RuntimeWarning, match="dropout with a bias"), fake_ascend.watch() as seen:
        check_attention(random_inputs(rng, 5), np.ones((5, 5), bool), bias=normal(rng, [5, 5], grad=False), dropout=0.5)
    assert not seen.calls


def test_a_call_that_names_the_backend_may_have_dropout_and_a_constant_bias():
    with fake_ascend.watch() as seen:
        step(fm.masks.causal(5), bias=paddle.zeros([5, 5]), dropout=0.5)
    assert sum(bool(call.pse_bytes and call.dropout_bytes) for call in seen.calls) == 2


def test_launches_follow_the_current_stream_device_and_thread():
    mask, results = fm.masks.causal_document([5, 7]), []

    def run():
        results.append(to_numpy(step(mask)[0]))

    run()
    with paddle.device.stream_guard(paddle.device.Stream("npu:0")):
        run()
    thread = threading.Thread(target=lambda: (paddle.set_device("npu:0"), run()))
    thread.start()
    thread.join()
    paddle.set_device("npu:3")
    try:
        run()
    finally:
        paddle.set_device("npu:0")
    np.testing.assert_array_equal(results[1:], results[:1] * 3)


def test_a_launch_on_another_device_leaves_the_threads_context_as_it_was():
    def context():
        handle = ctypes.c_void_p()
        ctypes.CDLL("libascendcl.so").aclrtGetCurrentContext(ctypes.byref(handle))
        return handle.value

    source = paddle.to_tensor([1.0, 2.0], place="npu:2")
    target = paddle.to_tensor([0.0, 0.0], place="npu:2")
    paddle.device.current_stream(paddle.CustomPlace("npu", 2))
    paddle.ones([1]).numpy()  # Paddle is back on npu:0.
    before = context()
    aclnn.launch("InplaceCopy", target.place, target, source)
    assert context() == before and target.tolist() == [1.0, 2.0]


ON_ANOTHER_RELEASE = """
import numpy as np, paddle_flashmask_npu as fm
from tests import harness
from tests.doubles import fake_ascend
mask = fm.masks.prefix_lm_document([3, 4] * 20, [2] * 40)
inputs = harness.random_inputs(np.random.default_rng(0), 140, value_dim=8, dtype="bfloat16")
with fake_ascend.watch() as seen:
    harness.check_attention(inputs, mask.to_dense(), mask)
    harness.check_attention(inputs, mask.to_dense(), mask, alibi_slopes=[0.5, 0.1])
print(sorted({call.pse_type for call in seen.calls}))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "pse_types", "warning"),
    [
        ("8.0", [1, 2], None),
        ("split", [1, 2], None),
        ("no-attention", [], "this CANN lacks aclnnFlashAttentionScore"),
        ("missing", [], "libopapi.so can't be loaded"),
    ],
)
def test_other_releases_of_cann(release, pse_types, warning):
    result = fake_ascend.run_python("-c", ON_ANOTHER_RELEASE, cann=release)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1] == str(pse_types)
    assert result.stderr.count(warning) == 1 if warning else "portable path" not in result.stderr
