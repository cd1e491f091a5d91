import pytest

from paddle_flashmask_npu.backends import cpu
from paddle_flashmask_npu.backends.cpu import launch


@pytest.fixture(autouse=True)
def threads_for_small_calls_too(device, monkeypatch):
    if device != "cpu":
        pytest.skip("the cpu backend needs tensors on the CPU")
    monkeypatch.setattr(launch, "_WORTH_A_THREAD", 1)


@pytest.fixture(params=cpu.instruction_sets())
def instruction_set(request, monkeypatch):
    if request.config.getoption("--kernel-program") and request.param_index:
        pytest.skip("the kernel program has one instruction set")
    monkeypatch.setenv("FLASHMASK_CPU_ISA", request.param)
