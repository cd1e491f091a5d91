import os
from importlib.metadata import distributions

import pytest

from paddle_flashmask_npu.integrations import library_hooks

if any(found.version.startswith("0.") for found in distributions(name="paddleformers")):
    # These name models and Trainer settings of 1.2.0. PaddleFormers 0.4.1 is here for its Qwen, GLM and DeepSeek.
    _NEWER = (
        "data docstrings jobs layouts models paddlefleet parallel real_model recipes refusals reports training vision"
    )
    collect_ignore = [f"test_{name}.py" for name in _NEWER.split()]


@pytest.fixture(autouse=True)
def forget_install(monkeypatch):
    """After install(), every model is enabled. Most tests need a stock one to compare with."""
    monkeypatch.setattr(library_hooks, "_installed", {})


# A rank now and then aborts at exit with no message, as libuv does. The ranks that these tests start inherit this.
if "FLASHMASK_TEST_TRAINER" in os.environ:
    os.environ.setdefault("FLAGS_tcp_store_using_libuv", "0")
