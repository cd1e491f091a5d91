import pytest

from paddle_flashmask_npu.backends.portable import nsa as selected


@pytest.fixture(params=["fast", "portable"])
def backend(request, device, monkeypatch):
    """The device's own choice, then the portable backend with steps small enough for tests to span several."""
    if request.param == "fast":
        return "cpu" if device == "cpu" else None
    monkeypatch.setattr(selected, "MAX_STEP_NUMBERS", 2**17)
    return "portable"
