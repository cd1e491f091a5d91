import pytest

from paddle_flashmask_npu.integrations import library_hooks


@pytest.fixture(autouse=True)
def forget_install(monkeypatch):
    """After install(), every model is enabled. Most tests need a stock one to compare with."""
    monkeypatch.setattr(library_hooks, "_installed", {})
