import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm

from .harness import DTYPES, to_numpy


def test_slopes():
    assert fm.alibi_slopes(6).tolist() == [1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8]
    assert fm.alibi_slopes(8, tp_rank=1, tp_size=2).tolist() == [2**-5, 2**-6, 2**-7, 2**-8]


@pytest.mark.parametrize("heads", [1, 2, 3, 12, 16, 40, 112])
def test_slopes_follow_the_rule(heads):
    def of_power(n):
        return [2 ** (-8 * (h + 1) / n) for h in range(n)]

    power = max(2**k for k in range(8) if 2**k <= heads)
    expected = (of_power(power) + of_power(2 * power)[::2])[:heads]
    np.testing.assert_allclose(fm.alibi_slopes(heads).numpy(), expected, rtol=1e-7)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("last_k", [2, 1024])
def test_bias_is_the_last_rows(dtype, last_k):
    ahead = (np.arange(5) - np.arange(5)[:, None])[-last_k:]
    slopes = np.array([1 / 256, 1 / 2, 1 / 8]).reshape(1, 3, 1, 1)
    for signed, expected in ((False, -slopes * abs(ahead)), (True, slopes * ahead)):
        for name in (dtype, getattr(paddle, dtype)):
            bias = fm.alibi_bias(5, 6, name, last_k=last_k, signed=signed, tp_rank=1, tp_size=2)
            assert bias.dtype == getattr(paddle, dtype)
            np.testing.assert_array_equal(to_numpy(bias), expected)


def test_bias_builds_only_its_rows():
    bias = fm.alibi_bias(2**20, 1, np.float32, last_k=1)
    assert (list(bias.shape), bias[0, 0, 0, 0].item()) == ([1, 1, 1, 2**20], -(2**20 - 1) / 256)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: fm.alibi_slopes(0), ValueError, "num_heads"),
        (lambda: fm.alibi_slopes(6, tp_size=4), ValueError, "multiple of tp_size"),
        (lambda: fm.alibi_slopes(8, tp_rank=2, tp_size=2), ValueError, r"tp_rank must be in 0\.\.1"),
        (lambda: fm.alibi_bias(4, 2, "int32"), TypeError, "dtype"),
        (lambda: fm.alibi_bias(4, 2, "float32", last_k=0), ValueError, "last_k"),
        (lambda: fm.alibi_bias(2**20, 2, "float32"), ValueError, "lower last_k"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()
