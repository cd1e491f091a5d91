"""These tests run the paddle backend on CPU tensors, over stand-ins for Paddle's kernels."""

from functools import partial

import paddle
import pytest

from paddle_flashmask_npu import backends
from paddle_flashmask_npu._core.cache import LruCache
from paddle_flashmask_npu.backends import selfcheck as shared_selfcheck
from paddle_flashmask_npu.backends.paddle_kernel import passes, rules, selfcheck, uploads

from ...doubles.paddle_kernel import PaddleKernels


@pytest.fixture
def uploaded(monkeypatch):
    """The arrays that the backend has uploaded."""
    arrays = []

    def upload(array, place):
        arrays.append(array)
        return paddle.to_tensor(array, place=place)

    monkeypatch.setattr(uploads, "queue_upload", upload)
    monkeypatch.setattr(uploads, "current_cuda_stream", lambda place: 0)
    monkeypatch.setattr(uploads, "_block_masks", LruCache(16))
    return arrays


@pytest.fixture
def kernels(device, uploaded, monkeypatch):
    """The stand-ins, with the check at first use on. The cpu backend stands for Triton, and takes what is refused."""
    if device != "cpu":
        pytest.skip("the stand-ins take CPU tensors")
    stand_ins = PaddleKernels()
    for name, kind in {"cpu": "no device", "paddle": "cpu", "triton": "cpu"}.items():
        monkeypatch.setitem(backends.DEVICE_OF_BACKEND, name, kind)
    for function in ("unavailable", "refusal", "forward", "backward"):
        monkeypatch.setitem(vars(backends.load("triton")), function, getattr(backends.load("cpu"), function))
    monkeypatch.setattr(backends.load("paddle"), "unavailable", lambda: None)
    monkeypatch.setattr(passes, "operator_named", partial(getattr, stand_ins))
    monkeypatch.setattr(rules, "capability", lambda place: stand_ins.capability)
    monkeypatch.setattr(rules, "has_known_version_3", lambda: stand_ins.has_version_3)
    monkeypatch.setattr(rules, "_flag", stand_ins.flags.get)
    monkeypatch.setattr(selfcheck, "_build_problems", LruCache(8))
    monkeypatch.setattr(shared_selfcheck, "_passed", set())
    return stand_ins


@pytest.fixture
def trusted(kernels, monkeypatch):
    """The stand-ins, with no check at first use, so that they see only a test's own calls."""
    monkeypatch.setattr(selfcheck, "check_at_first_use", lambda *call: None)
    monkeypatch.setattr(selfcheck, "build_problem", lambda *call: None)
    return kernels


@pytest.fixture(params=[2, 3])
def version(request, kernels):
    kernels.flags["FLAGS_flash_attn_version"] = request.param
    return request.param
