import pytest

from paddle_flashmask_npu.backends.portable import tiling


@pytest.fixture(params=["fast", "portable"])
def backend(request, device, monkeypatch):
    """The device's fast backend, then the portable one, with tiles small enough for tests to span several."""
    monkeypatch.setattr(tiling, "TILE_SIDES", (96,))
    if request.param == "portable":
        return "portable"
    # Accelerator backends leave some calls to the portable one. A test says which with `may_fall_back`.
    return "cpu" if device == "cpu" else None
