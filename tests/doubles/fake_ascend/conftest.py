import pytest


@pytest.fixture
def npu(device):
    """Makes `npu` the current device for one test, whatever --device says."""
    import paddle

    paddle.set_device("npu")
    yield
    paddle.device.synchronize()
    paddle.set_device(device)
