"""The reference's hand-written gradients, against finite differences of its own output."""

import numpy as np
import pytest

from . import reference


def test_gradients_are_the_outputs_derivatives():
    rng = np.random.default_rng(0)
    shapes = {"query": (2, 4, 4, 3), "key": (2, 5, 2, 3), "value": (2, 5, 2, 2), "bias": (4, 1, 5), "sink": (4,)}
    inputs = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    grad_out, visible = rng.standard_normal((2, 4, 4, 2)), rng.random((2, 2, 4, 5)) < 0.6
    terms = {"softcap": 1.5, "slopes": rng.random(4), "factors": reference.dropout_factors(0.3, 1, 2, 2, 4, 4, 5)}

    def loss(name, step):
        return (
            reference.attention(**inputs | {name: inputs[name] + step}, visible=visible, **terms).out * grad_out
        ).sum()

    for name, grad in reference.attention(**inputs, visible=visible, grad_out=grad_out, **terms).grads.items():
        step = 1e-6 * rng.standard_normal(grad.shape)
        assert (grad * step).sum() == pytest.approx((loss(name, step) - loss(name, -step)) / 2, rel=1e-6)


@pytest.mark.parametrize("wrong", [1.0001, np.nan, -np.inf])
def test_the_comparison_can_fail(wrong):
    with pytest.raises(AssertionError):
        reference.assert_close(np.array([wrong, -np.inf]), np.array([1, -np.inf]), "float32")
