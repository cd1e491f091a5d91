import pytest


@pytest.fixture(autouse=True)
def _on_the_cpu_only(device):
    if device != "cpu":
        pytest.skip("the ranks of these tests choose their own device")
