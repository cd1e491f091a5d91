import pytest

from paddle_flashmask_npu.backends.cpu import launch


@pytest.fixture(autouse=True)
def threads_for_small_calls_too(device, monkeypatch):
    if device != "cpu":
        pytest.skip("the cpu backend needs tensors on the CPU")
    monkeypatch.setattr(launch, "_WORTH_A_THREAD", 1)
