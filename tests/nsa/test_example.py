import runpy

import pytest

from ..pages import ROOT


@pytest.mark.slow
def test_the_layer_learns_to_retrieve_what_a_window_alone_cannot(device):
    if device != "cpu":
        pytest.skip("the example is sized for the CPU's kernel")
    example = runpy.run_path(str(ROOT / "examples" / "nsa_retrieval.py"))
    (window_right, _), (right, found) = (example["train"](closed, steps=150, seed=0) for closed in ((0, 1), ()))
    assert window_right < 0.12 and right > 0.7 and found > 0.7
