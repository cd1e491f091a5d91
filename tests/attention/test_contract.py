"""What context parallelism relies on: a backend's calls on any pieces add up to the whole attention."""

import functools

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu import backends
from paddle_flashmask_npu.backends.contract import AttentionParams
from paddle_flashmask_npu.backends.dropout import Dropout
from paddle_flashmask_npu.backends.merge import merge
from paddle_flashmask_npu.masks.positions import whole_positions

from .. import reference
from ..harness import DTYPES, normal, random_indices, to_numpy


@pytest.mark.parametrize("seed", range(6))
def test_scattered_rows_and_shuffled_columns(seed, backend, device):
    rng, dtype, length = np.random.default_rng(seed), DTYPES[seed % 3], 330
    mask = fm.FlashMask(random_indices(rng, 4, length, length, batch=2), causal=False)
    rows = np.flatnonzero(rng.random(length) < 0.5) if seed % 2 else np.r_[20:90, 240:310]
    pieces = np.split(rng.permutation(length) if seed % 2 else np.roll(np.arange(length), 70), [100, 101])
    query, grad_out = (normal(rng, (2, len(rows), 4, 16), dtype, grad=False) for _ in range(2))
    key, value = (to_numpy(normal(rng, (2, length, 2, 16), dtype)) for _ in range(2))
    slopes, blocks = rng.uniform(0, 0.05, (1, 4)).astype(np.float32), rng.random((1, 2, 3, 3)) < 0.8
    dropout = None if device == "npu" and backend is None else Dropout(0.2, seed, 9)

    calls = []
    for columns in pieces:
        params = AttentionParams(
            mask.slice(rows, columns), whole_positions(mask).take(rows, columns), 0.25, first_head=3
        )
        params = params._replace(alibi_slopes=paddle.to_tensor(slopes), block_mask=blocks, dropout=dropout)
        inputs = query, *(paddle.to_tensor(x[:, columns].astype(np.float32)).astype(dtype) for x in (key, value))
        calls.append((backends.choose(backend, device, *inputs, params), inputs, params))
    partials = [chosen.forward(*inputs, params, float32_out=True) for chosen, inputs, params in calls]
    out, lse = functools.reduce(lambda a, b: merge(*a, *b), partials)
    shares = [
        chosen.backward(*inputs, out.astype(dtype), lse, grad_out, params, float32_out=True)
        for chosen, inputs, params in calls
    ]

    expected = reference.attention(
        to_numpy(query),
        key,
        value,
        (mask.to_dense() & reference.dense_from_blocks(blocks, length, length))[:, :, rows],
        to_numpy(grad_out),
        slopes=slopes,
        distance=abs(reference.offsets(length, length))[rows],
        factors=reference.dropout_factors(*dropout, 2, range(3, 7), rows, length) if dropout else 1,
    )
    assert {x.dtype for x in (partials[0][0], *shares[0][:3])} == {paddle.float32}
    reference.assert_close(to_numpy(out), expected.out, dtype)
    reference.assert_close(to_numpy(lse), expected.lse, dtype)
    reference.assert_close(sum(to_numpy(share.query) for share in shares), expected.grads["query"], dtype)
    for columns, share in zip(pieces, shares, strict=True):
        reference.assert_close(to_numpy(share.key), expected.grads["key"][:, columns], dtype)
        reference.assert_close(to_numpy(share.value), expected.grads["value"][:, columns], dtype)
