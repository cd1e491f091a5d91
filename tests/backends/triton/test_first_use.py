import numpy as np
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.backends import selfcheck
from paddle_flashmask_npu.backends.triton import backend as adapter
from paddle_flashmask_npu.backends.triton import first_use
from paddle_flashmask_npu.backends.triton.backend import _check_at_first_use

from ...harness import random_inputs


@pytest.fixture
def attend(interpreted, monkeypatch):
    monkeypatch.setattr(adapter, "_check_at_first_use", _check_at_first_use)
    monkeypatch.setattr(selfcheck, "_passed", set())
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
            launch.arguments["scale"] = launch.arguments["gain"]
        start(launch, stream)

    monkeypatch.setattr(interpreted, "start", start_wrongly)
    with pytest.raises(RuntimeError, match=r"triton backend.*gradient of key is off.*portable"):
        attend()


@pytest.mark.parametrize("runs", [1, 2, 3])
@pytest.mark.parametrize("on", [False, True])
def test_an_example_is_of_its_own_kind(runs, on):
    kind = first_use.Kind("float16", 8, 4, runs, on, on, "sqrt" if on else None, on, on)
    query, _, value = random_inputs(np.random.default_rng(0), 1, dim=8, value_dim=4, dtype="float16")
    assert first_use.kind_of(query, value, first_use.example(kind, query.place), on) == kind
