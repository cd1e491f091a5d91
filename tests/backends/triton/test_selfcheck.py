import itertools

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.backends import selfcheck as driver
from paddle_flashmask_npu.backends.triton import selfcheck
from paddle_flashmask_npu.backends.triton.selfcheck import check_at_first_use

from ...harness import random_inputs


@pytest.fixture
def attend(interpreted, monkeypatch):
    monkeypatch.setattr(selfcheck, "check_at_first_use", check_at_first_use)
    monkeypatch.setattr(driver, "_passed", set())
    inputs = random_inputs(np.random.default_rng(0), 9, heads=1, dtype="bfloat16")
    return lambda **options: fm.flashmask_attention(*inputs, backend="triton", **options)


@pytest.mark.slow
def test_a_kind_of_call_is_checked_once_with_the_kernels_that_it_uses(attend, interpreted):
    options = {"softcap": 5.0, "alibi_slopes": [0.1], "dropout": 0.1}
    attend(**options)
    attend(causal=True, **options)
    checked, *_, used = launches = interpreted.launches
    names = [launch.kernel.__name__ for launch in launches]
    assert names == ["attend", "query_gradient", "key_gradients", "attend", "attend"]
    assert checked.constants == used.constants
    assert [given[1:] for given in checked.arguments.values()] == [given[1:] for given in used.arguments.values()]


@pytest.mark.slow
def test_a_kernel_that_misreads_an_argument_is_caught(attend, interpreted, monkeypatch):
    start = interpreted.start

    def start_wrongly(launch, stream):
        if launch.kernel.__name__ == "key_gradients":
            launch.arguments["scale"] = launch.arguments["qk_scale"]
        start(launch, stream)

    monkeypatch.setattr(interpreted, "start", start_wrongly)
    with pytest.raises(RuntimeError, match=r"triton backend.*gradient of key is off.*portable"):
        attend()


@pytest.mark.parametrize("runs", [0, 1, 2, 3])
@pytest.mark.parametrize("on", [False, True])
def test_an_example_is_of_its_own_kind(runs, on):
    kind = selfcheck.CallKind("float16", 8, 4, runs, on, on, "sqrt" if on else None, on, on)
    query, _, value = random_inputs(np.random.default_rng(0), 1, dim=8, value_dim=4, dtype="float16")
    assert selfcheck.kind_of(query, value, selfcheck.example(kind, query.place), on) == kind


@pytest.mark.slow
def test_a_backward_pass_that_reads_a_float32_output_is_checked_with_one(attend, interpreted):
    out = attend(sink=paddle.zeros([1]))
    interpreted.launches.clear()
    out.backward()
    checked, used = (launch for launch in interpreted.launches if launch.kernel.__name__ == "query_gradient")
    assert checked.arguments["out"].type == used.arguments["out"].type == "*fp32"
    assert [given[1:] for given in checked.arguments.values()] == [given[1:] for given in used.arguments.values()]


@pytest.mark.slow
def test_grouped_heads_are_checked_both_split_and_not(attend, interpreted):
    interpreted.processors = 132
    fm.flashmask_attention(*random_inputs(np.random.default_rng(0), 9, kv_heads=1, dtype="float16"), backend="triton")
    launches = [launch for launch in interpreted.launches if launch.kernel.__name__ == "key_gradients"]
    assert [launch.arguments["grad_key"].type for launch in launches] == ["*fp16", "*fp32"]


def test_no_two_kinds_share_a_name():
    flags = [False, True]
    choices = [["float16", "bfloat16"], [1, 11], [1, 11], [0, 1, 2, 3], flags, flags, [None, "linear", "sqrt"]]
    kinds = [selfcheck.CallKind(*fields) for fields in itertools.product(*choices, flags, flags, flags, flags)]
    assert len(set(map(str, kinds))) == len(kinds)


@pytest.mark.slow
def test_the_doctors_checks_pass_and_leave_out_a_gpu_that_is_refused(interpreted):
    assert [problem for _, problem in driver.run_all("triton", paddle.CPUPlace())] == [None] * 3
    interpreted.capability = 75
    assert list(driver.run_all("triton", paddle.CPUPlace())) == []
