"""These tests run on Paddle's CPU tensors under Triton's interpreter, or with ``--device gpu`` on a real GPU."""

import os
from importlib.util import find_spec

import paddle
import pytest

from paddle_flashmask_npu import backends
from paddle_flashmask_npu._core.cache import LruCache
from paddle_flashmask_npu._core.paddle_compat import full

# tools/check-triton sets TRITON_INTERPRET, so that under it a missing Triton fails.
if find_spec("triton") is None and "TRITON_INTERPRET" not in os.environ:
    collect_ignore = ["test_contract.py", "test_cuda.py", "test_selfcheck.py", "test_kernels.py"]


@pytest.fixture
def gpu(device, monkeypatch):
    """The stand-in that the backend launches on, or None on a real GPU. The check at first use is off."""
    from paddle_flashmask_npu.backends.triton import adapter, selfcheck, uploads

    monkeypatch.setattr(selfcheck, "check_at_first_use", lambda *call: None)
    monkeypatch.setitem(backends.DEVICE_OF_BACKEND, "paddle", "no device")
    if device == "gpu":
        return None
    if device != "cpu" or os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs a GPU, or TRITON_INTERPRET=1")
    from .interpreter import InterpretedGpu

    interpreted = InterpretedGpu()
    plain_array = adapter._as_array
    monkeypatch.setitem(backends.DEVICE_OF_BACKEND, "cpu", "no device")
    monkeypatch.setitem(backends.DEVICE_OF_BACKEND, "triton", "cpu")
    monkeypatch.setattr(backends.load("triton"), "unavailable", lambda: None)
    monkeypatch.setattr(adapter, "_gpus", LruCache(1))
    monkeypatch.setattr(adapter, "_open_gpu", lambda place: interpreted)
    monkeypatch.setattr(adapter, "current_cuda_stream", lambda place: 0)
    monkeypatch.setattr(adapter, "_as_array", lambda *given: interpreted.allow(plain_array(*given)))
    monkeypatch.setattr(adapter, "empty", lambda shape, *rest: full(shape, float("nan"), *rest))
    monkeypatch.setattr(adapter, "queue_upload", lambda array, place: paddle.to_tensor(array, place=place))
    upload_together = uploads.upload_together
    monkeypatch.setattr(
        uploads, "upload_together", lambda *given: interpreted.allow_only_parts(upload_together(*given))
    )
    return interpreted


@pytest.fixture
def interpreted(gpu):
    if gpu is None:
        pytest.skip("looks inside the interpreter")
    return gpu
