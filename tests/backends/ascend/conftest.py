import pytest


@pytest.fixture
def npu(device):
    """For tests that run the backend, on a real device or on the double."""
    if device != "npu":
        pytest.skip("runs with --device npu")
