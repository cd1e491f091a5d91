import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_flashmask_npu import masks
from paddle_flashmask_npu.masks.plotting import density

from .test_value import random_mask, seeds


@given(seeds, st.sampled_from([1, 2, 3, 4, 6, 12]), st.sampled_from([1, 2, 3, 4, 6, 12]))
def test_density_is_the_mean_of_each_cell(seed, height, width):
    mask, dense = random_mask(np.random.default_rng(seed), queries=12, keys=12, batch=2, heads=2)
    expected = dense[1, 0].reshape(height, 12 // height, width, 12 // width).mean(axis=(1, 3))
    np.testing.assert_allclose(density(mask, height, width, batch=1), expected)


def test_uneven_cells_of_a_full_mask_are_full():
    np.testing.assert_array_equal(density(masks.full(13, num_queries=11), 4, 50), np.ones((4, 13)))


@pytest.mark.slow
def test_a_million_tokens_are_drawn_to_a_file(tmp_path):
    ax = masks.causal(2**20).plot(tmp_path / "mask.png")
    assert ax.images[0].get_array().mean() == pytest.approx(0.5, abs=1e-5)
    assert ax.get_ylim() == (2**20, 0)
    assert (tmp_path / "mask.png").read_bytes().startswith(b"\x89PNG")


def test_plot_says_what_it_lacks(monkeypatch):
    with pytest.raises(ValueError, match=r"head must be in 0\.\.0"):
        masks.causal(4).plot(head=1)
    with pytest.raises(ValueError, match="no cell"):
        masks.causal(0).plot()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        masks.causal(4).plot()
