"""The short way in, on which a mask remembers a checked call."""

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm

from ... import reference
from ...harness import DTYPES, normal, random_inputs, to_numpy


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("runs", ["few", "many"])
def test_one_mask_serves_calls_that_differ_in_anything_else(runs, queries, dtype):
    rng = np.random.default_rng(0)
    visible = reference.window(queries, 150, 40, 0) if runs == "few" else rng.random((queries, 150)) < 0.5
    mask = fm.FlashMask.from_dense(visible)
    changes = [{}, {"heads": 4, "kv_heads": 2}, {"value_dim": 32}, {"batch": 2}, {"dtype": "float32"}]
    for change in changes * 2:
        for scale in (None, 0.5):
            options = {"dtype": dtype} | change
            inputs = random_inputs(rng, queries, 150, **options)
            out = fm.flashmask_attention(*inputs, mask, softmax_scale=scale)
            grad_out = normal(rng, out.shape, options["dtype"], grad=False)
            grads = paddle.grad([out], inputs, [grad_out])
            # The same numbers with other strides, and with no gradient to record.
            strided = [x.detach().transpose([0, 2, 1, 3]).contiguous().transpose([0, 2, 1, 3]) for x in inputs]
            frozen_out = fm.flashmask_attention(*strided, mask, softmax_scale=scale)

            expected = reference.attention(*map(to_numpy, inputs), visible, to_numpy(grad_out), scale=scale)
            wanted = (expected.out, expected.out, *expected.grads.values())
            for actual, right in zip((out, frozen_out, *grads), wanted, strict=True):
                reference.assert_close(to_numpy(actual), right, options["dtype"])


def test_a_call_keeps_its_table_after_the_mask_has_dropped_it():
    rng = np.random.default_rng(0)
    mask = fm.FlashMask.from_dense(rng.random((200, 200)) < 0.5)
    inputs = [x.detach() for x in random_inputs(rng, 200)]
    expected = fm.flashmask_attention(*inputs, mask).numpy()
    for number in range(100):
        mask.derived(number, lambda: np.full(2**10, -1))
        np.testing.assert_array_equal(fm.flashmask_attention(*inputs, mask).numpy(), expected)
