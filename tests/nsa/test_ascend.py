"""The route through CANN's NSA operator, on the test double."""

import warnings

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import paddle_flashmask_npu as fm
from paddle_flashmask_npu import backends
from paddle_flashmask_npu.backends import selfcheck
from paddle_flashmask_npu.backends.ascend import aclnn
from paddle_flashmask_npu.backends.ascend.selfcheck import nsa_checks

from ..doubles import fake_ascend
from ..harness import normal, to_numpy
from ..reference import assert_close
from .harness import random_case
from .reference import dense_from_lists

pytestmark = fake_ascend.needed
BOTH_CALLS = {"NsaSelectedAttention": 1, "NsaSelectedAttentionGrad": 1}


@pytest.fixture(autouse=True)
def on_the_npu(device):
    if device != "npu" or not aclnn.has(*BOTH_CALLS):
        pytest.skip("needs --device npu and a CANN with the NSA operator")


def filled_case(lengths, *, block_size=16, count=2, causal=True, align="top_left", **options):
    """Each list holds as many visible blocks as it can, in any order, among later blocks and unused slots."""
    case = random_case(lengths, block_size, count, **{"dims": (192, 128), "dtype": "bfloat16"} | options)
    rng, keys = np.random.default_rng(0), case.inputs[1].shape[0]
    everything = np.broadcast_to(np.arange(keys), (*case.lists.shape[:2], keys))
    seen = dense_from_lists(everything, case.cu_q, case.cu_k, keys, block_size, causal, align)[0, 0].sum(axis=1)
    for start, (rows, columns) in zip(case.cu_q, lengths, strict=False):
        for row, head in np.ndindex(rows, case.lists.shape[1]):
            visible, blocks = -(-seen[start + row] // block_size), -(-columns // block_size)
            others = rng.permutation([*range(visible, blocks), *[-1] * count])
            case.lists[start + row, head] = rng.permutation([*rng.permutation(visible), *others][:count])
    return case


@pytest.mark.slow
@settings(max_examples=15)
@given(st.data())
def test_causal_calls_of_any_lengths(data):
    lengths = data.draw(st.lists(st.tuples(st.integers(0, 60), st.sampled_from([0, 0, 7])), max_size=2))
    filled_case(
        [(queries, queries + more) for queries, more in data.draw(st.permutations([*lengths, (40, 0)]))],
        dims=data.draw(st.sampled_from([(192, 128), (128, 128), (24, 10)])),
        dtype=data.draw(st.sampled_from(["bfloat16", "float16"])),
        tails=data.draw(st.sampled_from([(0, 0), (3, 2)])),
    ).check(align="top_left", backend="ascend")


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ([(5, 32), (0, 3), (9, 64)], {"causal": False}),
        ([(1, 48), (1, 32)], {"align": "bottom_right"}),
        ([(50, 50), (3, 3)], {"align": "bottom_right"}),
        ([(40, 32)], {"align": "top_left"}),
    ],
)
def test_one_call_a_pass_with_sound_kernels(lengths, options):
    case = filled_case(lengths, **options)
    case.check(backend="ascend", **options)
    with fake_ascend.watch() as seen:
        case.run(**options)
    assert (seen.operators, seen.leaked_handles, seen.unsound_kernels) == (BOTH_CALLS, 0, [])


def test_the_lists_reach_the_operator_in_the_form_that_its_backward_pass_assumes(monkeypatch):
    case, launch, sent = filled_case([(60, 60)]), aclnn.launch, []
    monkeypatch.setattr(aclnn, "launch", lambda *arguments: sent.append(arguments) or launch(*arguments))
    case.run(backend="ascend")
    lists = sent[-1][9].numpy()
    assert (lists[:32] == [0, 1]).all()
    assert ((lists[32:] >= 0) & (lists[32:] <= np.arange(32, 60)[:, None, None] // 16)).all()


@pytest.mark.parametrize(
    ("lengths", "sizes", "options", "reason"),
    [
        ([(20, 20)], {"dtype": "float32"}, {}, "bfloat16 or float16"),
        ([(20, 20)], {"dims": (192, 192)}, {}, "dims of at most 192 and 128"),
        ([(2, 2)], {"heads": 33, "kv_heads": 1}, {}, "32 in a group"),
        ([(20, 20)], {"block_size": 24}, {}, "block_size of 16"),
        ([(20, 20)], {"count": 33}, {}, "at most 32 blocks"),
        ([(1, 1)] * 1025, {"dims": (2, 2), "heads": 1, "kv_heads": 1}, {}, "1024 sequences"),
        ([(10, 32)], {}, {"align": "bottom_right"}, "diagonal from the top left"),
        ([(10, 33)], {}, {"causal": False}, "whole blocks"),
        ([(20, 20), (2, 0)], {}, {}, "within the keys"),
        ([(20, 20)], {}, {"validate": False}, "validate=True"),
    ],
)
def test_other_calls_take_the_portable_path_with_one_warning(lengths, sizes, options, reason):
    case = random_case(lengths, **{"block_size": 16, "count": 2, "dtype": "bfloat16", "unused": 0} | sizes)
    backends.registry.warn_of_fallback.cache_clear()
    with warnings.catch_warnings(record=True) as caught, fake_ascend.watch() as seen:
        warnings.simplefilter("always")
        case.check(**options)
        case.run(**options)
    assert [reason in str(warning.message) for warning in caught] == [True]
    assert (seen.calls, seen.unsound_kernels) == ([], [])
    with pytest.raises(ValueError, match=f"backend='ascend' can't run this call: .*{reason}"):
        case.run(backend="ascend", **options)


@pytest.mark.parametrize(("row", "blocks"), [(20, [1, -1]), (20, [0, 2]), (40, [2, 3]), (40, [-1, 1])])
def test_one_list_that_leaves_out_a_block_is_refused(row, blocks):
    case = filled_case([(60, 60)])
    case.lists[row, 1] = blocks
    with pytest.raises(ValueError, match="no slot to spare"):
        case.run(backend="ascend")


@pytest.mark.parametrize("output", ["out", "softmaxSum", "dk"])
def test_a_wrong_operator_is_caught_at_first_use(monkeypatch, output):
    monkeypatch.setattr(selfcheck, "_passed", set())
    with fake_ascend.wrong_results(output=output), pytest.raises(RuntimeError, match="causal NSA call on 2 blocks"):
        filled_case([(20, 20)]).run()


def test_without_validation_nothing_waits_for_the_device():
    case = random_case([(20, 20)], 4, 2)
    arguments = *case.inputs, paddle.to_tensor(case.lists), case.cu_q, case.cu_k
    for _ in range(2):
        with fake_ascend.watch() as seen:
            fm.nsa_selected_attention(*arguments, block_size=4, validate=False, backend="portable").backward()
    assert seen.host_waits == 0


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_layer_runs_on_the_operators_without_waiting(dtype):
    sizes = {"compress_size": 16, "compress_stride": 8, "block_size": 16, "block_count": 2, "local_blocks": 1}
    layer, peer = (fm.NativeSparseAttention(32, 2, backend=name, **sizes) for name in ("ascend", "portable"))
    peer.set_state_dict(layer.state_dict())
    x, bounds = normal(np.random.default_rng(0), (64, 32), dtype, grad=False), [0, 44, 49, 62]
    for _ in range(2):
        with fake_ascend.watch() as seen:
            out = layer(x, bounds)
            out.backward()
    assert seen.host_waits == 0 and BOTH_CALLS.items() <= seen.operators.items()
    # The compressors gather along axis 0, and never one row twice.
    assert [kernel for kernel in seen.unsound_kernels if not kernel.startswith("gather_grad")] == []
    assert_close(to_numpy(out), to_numpy(peer(x, bounds)), dtype)


def test_the_checks_that_doctor_runs_pass_and_can_fail():
    place = paddle.empty([1]).place
    assert [check.mismatch() for check in nsa_checks(place)] == [None] * 4
    with fake_ascend.wrong_results("NsaSelectedAttentionGrad", output="dk"):
        assert "the gradient of key" in next(nsa_checks(place)).mismatch()
