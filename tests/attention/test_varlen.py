import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm

from .. import fallbacks, reference
from ..harness import DTYPES, normal, to_numpy


@pytest.mark.parametrize("seed", range(18))
@fallbacks.may_fall_back(fallbacks.SOFTCAP)
def test_each_sequence_is_attended_alone(seed, backend):
    rng, dtype, count = np.random.default_rng(seed), DTYPES[seed % 3], seed % 5
    lengths = rng.choice([0, 1, 7, 30, 110], (2, count))
    cu_q, cu_k = np.pad(lengths.cumsum(axis=1), ((0, 0), (1, 0)))
    tokens_q, tokens_k = (int(bounds[-1] + rng.integers(1, 4)) for bounds in (cu_q, cu_k))
    inputs = [normal(rng, shape, dtype) for shape in ((tokens_q, 4, 8), (tokens_k, 2, 8), (tokens_k, 2, 5))]
    causal, window = bool(seed % 2), [None, (20, 3), (None, 0), (4, None)][seed % 4]
    slopes = rng.uniform(0, 0.2, (count, 4) if seed % 3 == 1 and count else (1, 4)).astype(np.float32)
    options = {"softcap": 4.0, "alibi_mode": "sqrt"} if seed > 12 else {}
    sink = normal(rng, (4,), grad=False) if seed > 9 else None

    out, lse = fm.varlen_attention(
        *inputs,
        paddle.to_tensor(cu_q, dtype="int32"),
        cu_k.tolist(),
        causal=causal,
        window_size=window,
        alibi_slopes=slopes,
        sink=sink,
        return_softmax_lse=True,
        backend=backend,
        **options,
    )
    grad_out = normal(rng, out.shape, dtype, grad=False)
    grads = paddle.grad([out], inputs, [grad_out])

    visible, penalty = np.zeros((tokens_q, tokens_k), bool), np.zeros((4, tokens_q, tokens_k))
    for n, (queries, keys) in enumerate(lengths.T):
        block = np.s_[..., cu_q[n] : cu_q[n + 1], cu_k[n] : cu_k[n + 1]]
        left, right = window or (None, None)
        visible[block] = reference.window(queries, keys, left, 0 if causal else right)
        distance = abs(reference.offsets(queries, keys)) ** (0.5 if options else 1)
        penalty[block] = slopes[n % len(slopes)][:, None, None] * distance
    expected = reference.attention(
        *(to_numpy(x)[None] for x in inputs),
        visible,
        to_numpy(grad_out)[None],
        bias=-penalty,
        softcap=options.get("softcap"),
        sink=None if sink is None else to_numpy(sink),
    )
    reference.assert_close(to_numpy(out), expected.out[0], dtype)
    reference.assert_close(to_numpy(lse), expected.lse[0].T, dtype)
    assert lse.stop_gradient
    for name, grad in zip(("query", "key", "value"), grads, strict=True):
        reference.assert_close(to_numpy(grad), expected.grads[name][0], dtype, name)


def test_dropout_draws_the_pattern_of_the_same_flashmask(backend):
    inputs = [normal(np.random.default_rng(n), (30, 2, 8)) for n in range(3)]
    options = {"dropout": 0.3, "fixed_seed_offset": (5, 8), "backend": backend}
    packed = fm.varlen_attention(*inputs, [0, 11, 30], [0, 11, 30], causal=True, **options)
    masked = fm.flashmask_attention(*(x[None] for x in inputs), fm.masks.causal_document([11, 19]), **options)
    np.testing.assert_array_equal(packed.numpy(), masked.numpy()[0])
