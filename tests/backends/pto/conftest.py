import pytest

from paddle_flashmask_npu.backends import selfcheck
from paddle_flashmask_npu.backends.pto import library

from ...doubles import fake_ascend, pto


@pytest.fixture
def cann(device, monkeypatch):
    """Lets the backend build its kernel: with the real CANN on a device, or with the stand-in on the double."""
    if device != "npu":
        pytest.skip("runs with --device npu")
    if fake_ascend.RELEASE is not None:
        if pto.build.GCC is None:
            pytest.skip("runs under tools/check-pto")
        for name, value in pto.cann_environment().items():
            monkeypatch.setenv(name, value)
    library.missing.cache_clear()
    yield
    library.missing.cache_clear()


@pytest.fixture
def kernel(cann, monkeypatch):
    """The same, without the checks at first use, which are slow on the simulator and have tests of their own."""
    monkeypatch.setattr(selfcheck, "require", lambda name, place, mismatch: None)
