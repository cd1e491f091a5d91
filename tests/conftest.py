import pytest
from hypothesis import HealthCheck, settings

from paddle_flashmask_npu.backends import registry

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    if config.getoption("--device") == "gpu":  # Most tests are in float32, which the Triton kernels don't take.
        config.addinivalue_line("filterwarnings", "ignore:Attention is taking the slow portable path.*not float32")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the Paddle device that tests run on: cpu, npu or gpu")
    parser.addoption("--kernel-program", help="run the cpu kernel in this program; see tools/check-kernel")
    parser.addoption("--bfloat16-kernel-program", help="the same, for bfloat16 calls alone")


@pytest.fixture(scope="session", autouse=True)
def device(request):
    import paddle

    name = request.config.getoption("--device")
    paddle.set_device(name)
    return name


@pytest.fixture(autouse=True)
def kernel_program(request, monkeypatch):
    command = request.config.getoption("--kernel-program")
    if command:
        from .backends.cpu.replay import Replay

        Replay(command, request.config.getoption("--bfloat16-kernel-program")).install(monkeypatch)


@pytest.fixture(autouse=True)
def every_fallback_warns():
    """A reason is warned of once, so one test's expected fallback would hide another's unexpected one."""
    registry.warn_of_fallback.cache_clear()
