"""The parts of the backend contract that only context parallelism and the LSE's gradient reach."""

import mmap

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.backends import triton as backend
from paddle_flashmask_npu.backends.contract import AttentionParams
from paddle_flashmask_npu.backends.dropout import Dropout
from paddle_flashmask_npu.backends.merge import merge
from paddle_flashmask_npu.backends.triton import adapter, passes
from paddle_flashmask_npu.backends.triton.device import Array
from paddle_flashmask_npu.backends.triton.tables import Pattern
from paddle_flashmask_npu.masks.positions import Positions, whole_positions

from ... import reference
from ...harness import normal, random_inputs, to_numpy

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("gpu")]


def take(tensor, tokens):
    return paddle.to_tensor(to_numpy(tensor)[:, tokens].astype(np.float16))


def test_shares_of_a_larger_attention_add_up():
    """Scattered rows of 2 heads out of 7, against two scattered and shuffled sets of keys."""
    rng = np.random.default_rng(0)
    total, first_head, dropout, slopes = 400, 5, Dropout(0.2, -3, 2**40), np.array([[0.01, 0.03], [0.02, 0]], "float32")
    indices = rng.integers(0, total, (2, 2, total, 4))
    blocks = rng.random((2, 1, 4, 4)) < 0.7
    rows, columns = np.sort(rng.choice(total, 70, replace=False)), rng.choice(total, 130, replace=False)
    visible = reference.dense_from_indices(indices, False, total) & reference.dense_from_blocks(blocks, total, total)
    query, key, value = random_inputs(rng, 70, 130, batch=2, kv_heads=1, value_dim=24, dtype="float16")
    grad_out = normal(rng, (2, 70, 2, 24), "float16")
    expected = reference.attention(
        *map(to_numpy, (query, key, value)),
        visible[:, :, rows][..., columns],
        to_numpy(grad_out),
        softcap=3.0,
        slopes=slopes,
        distance=np.abs(rows[:, None] - columns),
        factors=reference.dropout_factors(*dropout, 2, first_head + np.arange(2), rows, columns),
    )

    mask, parts = fm.FlashMask(indices, causal=False), (slice(0, 100), slice(100, 130))
    terms = {"softcap": 3.0, "alibi_slopes": paddle.to_tensor(slopes), "dropout": dropout, "first_head": first_head}
    calls = [
        (
            (query, take(key, part), take(value, part)),
            AttentionParams(
                mask.slice(rows, columns[part]),
                whole_positions(mask).take(rows, columns[part]),
                0.25,
                block_mask=blocks,
                **terms,
            ),
        )
        for part in parts
    ]
    with paddle.no_grad():
        first, second = (backend.forward(*inputs, params, float32_out=True) for inputs, params in calls)
        out, lse = merge(*first, *second)
        lse_view = lse.transpose([0, 2, 1]).contiguous().transpose([0, 2, 1])
        shares = [
            backend.backward(*inputs, out.astype("float16"), lse_view, grad_out, params, float32_out=True)
            for inputs, params in calls
        ]
    assert {tensor.dtype for tensor in (*first, *shares[0][:3])} == {paddle.float32}
    reference.assert_close(to_numpy(out), expected.out, "float16")
    reference.assert_close(to_numpy(lse), expected.lse, "float32")
    reference.assert_close(sum(to_numpy(share.query) for share in shares), expected.grads["query"], "float16")
    for name in ("key", "value"):
        joined = np.concatenate([to_numpy(getattr(share, name)) for share in shares], axis=1)
        reference.assert_close(joined, expected.grads[name], "float16", name)


def test_alibi_and_dropout_are_exact_at_the_last_positions_of_the_longest_sequence():
    rng, dropout = np.random.default_rng(0), Dropout(0.5, 1, 0)
    inputs, at = random_inputs(rng, 30, heads=1, dtype="float16"), np.arange(2**24 - 30, 2**24)
    slopes = paddle.ones([1, 1])
    params = AttentionParams(fm.masks.full(30), Positions(at, at, at), 0.25, alibi_slopes=slopes, dropout=dropout)
    factors = reference.dropout_factors(*dropout, 1, 1, at, at)
    expected = reference.attention(*map(to_numpy, inputs), np.ones((30, 30), bool), slopes=[1], factors=factors)
    reference.assert_close(to_numpy(backend.forward(*inputs, params)[0]), expected.out, "float16")


def test_mask_heads_need_not_nest_with_key_heads():
    rng = np.random.default_rng(0)
    indices = rng.integers(0, 20, (1, 3, 20, 2))
    mask, inputs = fm.FlashMask(indices, causal=True), random_inputs(rng, 20, heads=6, kv_heads=2, dtype="float16")
    params, grad_out = AttentionParams(mask, whole_positions(mask), 0.25), normal(rng, (1, 20, 6, 16), "float16")
    grads = backend.backward(*inputs, *backend.forward(*inputs, params), grad_out, params)
    visible = reference.dense_from_indices(indices, True, 20)
    expected = reference.attention(*map(to_numpy, inputs), visible, to_numpy(grad_out))
    for name, grad in expected.grads.items():
        reference.assert_close(to_numpy(getattr(grads, name)), grad, "float16", name)


@pytest.mark.parametrize(
    ("shape", "strides"),
    [
        ((3, 9, 1, 16), (2**30, 16, 16, 1)),
        ((1, 9, 3, 16), (16, 16, 2**30, 1)),
        ((1, 200, 1, 16), (16, 2**24 - 8, 16, 1)),
        ((1, 40, 1, 16), (16, 2**26, 16, 1)),
    ],
    ids=["batch", "head", "between tiles", "within a tile"],
)
def test_offsets_past_32_bits(interpreted, shape, strides):
    """The tensors lie in an address range of many GiB, of which only the pages touched take memory."""
    last = int(np.dot(np.subtract(shape, 1), strides))
    assert last >= 2**31
    memory = np.frombuffer(mmap.mmap(-1, 2 * last + 2, flags=mmap.MAP_PRIVATE), np.float16)
    spread = np.lib.stride_tricks.as_strided(memory, shape, [2 * stride for stride in strides])
    spread[:] = np.random.default_rng(0).standard_normal(shape)
    tokens = interpreted.allow(Array(memory.ctypes.data, "float16", shape, strides, memory))

    device, mask = adapter.device_of(paddle.CPUPlace()), fm.masks.sliding_window(shape[1], 5)
    terms = passes.KernelParams(Pattern(mask, whole_positions(mask)), 0.25)

    def results(x):
        out, lse = passes.forward(device, x, x, x, terms)
        return [to_numpy(array.owner) for array in (out, *passes.backward(device, x, x, x, out, lse, x, terms))]

    for actual, expected in zip(results(tokens), results(device.upload(spread.copy())), strict=True):
        assert np.isfinite(actual).all()
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_lse_has_a_gradient(dtype):
    rng = np.random.default_rng(0)
    inputs = random_inputs(rng, 70, 90, heads=4, kv_heads=2, dtype=dtype)
    out, lse = fm.flashmask_attention(
        *inputs, causal=True, return_softmax_lse=True, lse_gradient=True, backend="triton"
    )
    grad_out = normal(rng, out.shape, dtype, grad=False)
    grad_lse = normal(rng, lse.shape, grad=False)
    grads = paddle.grad([out, lse], inputs, [grad_out, grad_lse])
    visible = reference.window(70, 90, None, 0)
    expected = reference.attention(*map(to_numpy, inputs), visible, to_numpy(grad_out), grad_lse=to_numpy(grad_lse))
    for grad, wanted in zip(grads, expected.grads.values(), strict=True):
        reference.assert_close(to_numpy(grad), wanted, dtype)
