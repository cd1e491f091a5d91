"""The numbers that come through Paddle's kernel, against the float64 reference."""

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu import backends
from paddle_flashmask_npu.backends.contract import AttentionParams
from paddle_flashmask_npu.backends.merge import merge
from paddle_flashmask_npu.masks.positions import whole_positions
from paddle_flashmask_npu.parallel import ContextParallel

from ... import reference
from ...doubles.process_group import FakeProcessGroup
from ...harness import INDEX_FORMS, check_attention, normal, random_indices, random_inputs, to_numpy
from ...parallel.cases import Case, check

pytestmark = pytest.mark.usefixtures("trusted", "version")


@pytest.mark.parametrize("seed", range(24))
def test_random_indices_and_shapes(trusted, version, seed):
    rng = np.random.default_rng(seed)
    trusted.rounds_lse = seed % 3 > 0
    causal, n = INDEX_FORMS[seed % 4]
    queries = int(rng.choice([1, 7, 50, 128, 131]))
    keys = queries if rng.random() < 0.5 else int(rng.choice([1, 9, 70]))
    batch = int(rng.choice([1, 3]))
    indices = random_indices(rng, n, queries, keys, batch=rng.choice([1, batch]), heads=rng.choice([1, 2, 4]))
    dtype = rng.choice(["bfloat16", "float16"])
    value_dim = rng.choice([16, 5])
    inputs = random_inputs(rng, queries, keys, batch=batch, heads=4, kv_heads=2, value_dim=value_dim, dtype=dtype)
    options = {"softmax_scale": 0.4} if version == 3 else {}
    if seed % 5 == 0:
        options["sink"] = normal(rng, [4])
    visible = reference.dense_from_indices(indices, causal, queries)
    check_attention(inputs, visible, indices, causal=causal, backend="paddle", **options)


@pytest.mark.parametrize(("queries", "keys"), [(3, 20), (20, 3)])
def test_the_causal_diagonal_ends_in_the_bottom_right_corner(queries, keys):
    inputs = random_inputs(np.random.default_rng(0), queries, keys, dtype="float16")
    check_attention(inputs, reference.window(queries, keys, None, 0), causal=True, backend="paddle")


@pytest.mark.parametrize(("mask_heads", "block_heads"), [(1, 2), (2, 1)])
def test_a_block_mask(version, mask_heads, block_heads):
    rng = np.random.default_rng(mask_heads)
    inputs = random_inputs(rng, 140, batch=2, dim=128, dtype="bfloat16")
    indices = rng.integers(130, 141, (1, mask_heads, 140, 1))
    blocks = np.array([[[[1, 1], [0, 1]], [[0, 0], [1, 0]]]], np.int32)[:, :block_heads]
    visible = reference.dense_from_indices(indices, True, 140)
    check_attention(
        inputs, visible, indices, causal=True, block_mask=blocks, backend="paddle" if version == 3 else None
    )


def test_a_view_at_an_odd_address():
    rng = np.random.default_rng(0)
    query, key, value = random_inputs(rng, 6, dtype="float16")
    query = normal(rng, [query.size + 1], "float16", grad=False)[1:].reshape(query.shape)
    assert query.data_ptr() % 16
    check_attention([query, key, value], reference.window(6, 6, None, 0), causal=True, backend="paddle")


def test_the_gradient_through_the_lse():
    rng = np.random.default_rng(0)
    inputs = random_inputs(rng, 20, dtype="float16")
    _, lse = fm.flashmask_attention(*inputs, causal=True, return_softmax_lse=True, lse_gradient=True, backend="paddle")
    grad_lse = normal(rng, lse.shape, grad=False)
    grads = paddle.grad([lse], inputs[:2], [grad_lse])
    visible = reference.window(20, 20, None, 0)
    no_grad_out = np.zeros(inputs[0].shape)
    expected = reference.attention(*map(to_numpy, inputs), visible, no_grad_out, grad_lse=to_numpy(grad_lse))
    for name, grad in zip(["query", "key"], grads, strict=True):
        reference.assert_close(to_numpy(grad), expected.grads[name], "float16", name)


@paddle.no_grad()
def test_parts_of_the_keys_merge_and_share_one_output_and_lse():
    """These are context parallelism's calls. Some rows see nothing of one part, and the last rows of neither."""
    rng = np.random.default_rng(0)
    query, key, value = random_inputs(rng, 30, batch=2, heads=4, kv_heads=2, dtype="bfloat16")
    grad_out = normal(rng, query.shape, "bfloat16")
    indices = np.full((1, 1, 30, 1), 27)
    mask = fm.FlashMask(indices, causal=True)
    backend = backends.load("paddle")
    parts = []
    for columns in (slice(0, 11), slice(11, 30)):
        positions = whole_positions(mask).take(slice(None), columns)
        params = AttentionParams(mask=mask.slice(columns=columns), positions=positions, scale=0.25)
        assert backend.refusal(query, key[:, columns], value[:, columns], params) is None
        parts.append((key[:, columns], value[:, columns], params))

    first, second = (backend.forward(query, *part, float32_out=True) for part in parts)
    out, lse = merge(*first, *second)
    shares = [backend.backward(query, k, v, out, lse, grad_out, params, float32_out=True) for k, v, params in parts]
    assert {first[0].dtype, *(grad.dtype for grad in shares[0][:3])} == {paddle.float32}

    visible = reference.dense_from_indices(indices, True, 30)
    expected = reference.attention(*map(to_numpy, (query, key, value)), visible, to_numpy(grad_out))
    reference.assert_close(to_numpy(out), expected.out, "bfloat16")
    reference.assert_close(to_numpy(lse), expected.lse, "bfloat16")
    reference.assert_close(to_numpy(shares[0].query + shares[1].query), expected.grads["query"], "bfloat16")
    for name in ("key", "value"):
        joined = np.concatenate([to_numpy(getattr(share, name)) for share in shares], axis=1)
        reference.assert_close(joined, expected.grads[name], "bfloat16", name)


@pytest.mark.parametrize("algorithm", ["ring", "ulysses", "adaptive"])
def test_context_parallelism(trusted, algorithm):
    case = Case(fm.masks.causal_document([9, 22, 5]), batch=2, dtype="float16")
    FakeProcessGroup(2).run(lambda group: check(ContextParallel(group, algorithm=algorithm), case, backend="paddle"))
    assert trusted.calls
