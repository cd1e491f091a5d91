import inspect

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm


def zeros(*shape, dtype="float32", grad=False):
    tensor = paddle.to_tensor(np.zeros(shape, np.float32)).astype(dtype)
    tensor.stop_gradient = not grad
    return tensor


def sharded(*local_shape):
    """Its shape is that of two ranks' parts, and its memory that of one."""
    mesh, placements = paddle.distributed.ProcessMesh([0, 1]), [paddle.distributed.Shard(2)]
    return paddle.distributed.auto_parallel.api.dtensor_from_local(zeros(*local_shape), mesh, placements)


def ints(*shape, value=1):
    return np.full(shape, value, np.int32)


BAD_CALLS = [
    (lambda: {"query": np.zeros((2, 5, 4, 8))}, TypeError, "query must be a paddle.Tensor"),
    (lambda: {"key": sharded(2, 5, 1, 8)}, TypeError, "key must be an ordinary tensor"),
    (lambda: {"bias": sharded(1, 1, 5, 5)}, TypeError, "bias must be an ordinary tensor"),
    (lambda: {"value": None}, TypeError, "value must be a paddle.Tensor"),
    (lambda: {"query": zeros(5, 4, 8)}, ValueError, r"\[batch, length, heads, dim\]; got \[5, 4, 8\]"),
    (lambda: {"query": zeros(1, 5, 4, 8)}, ValueError, r"got \[1, 5, 4, 8\], \[2, 5, 2, 8\]"),
    (lambda: {"query": zeros(2, 5, 4, 7)}, ValueError, "only in length and heads"),
    (lambda: {"value": zeros(2, 4, 2, 8)}, ValueError, "differ only in dim"),
    (lambda: {"query": zeros(2, 5, 3, 8)}, ValueError, "multiple of key heads"),
    (lambda: {"value": zeros(2, 5, 2, 1025)}, ValueError, r"dims in 1\.\.1024"),
    (lambda: {"value": zeros(2, 5, 2, 0)}, ValueError, r"dims in 1\.\.1024"),
    (lambda: {"key": zeros(2, 5, 2, 8, dtype="float16")}, TypeError, "all float16, got"),
    (lambda: {n: zeros(2, 5, 2, 8, dtype="float64") for n in ("query", "key", "value")}, TypeError, "float64"),
    (lambda: {"startend_row_indices": ints(2, 4), "causal": True}, ValueError, "4 keys, but"),
    (lambda: {"startend_row_indices": ints(3, 5), "causal": True}, ValueError, "batch size of 1 or the query's 2"),
    (
        lambda: {"startend_row_indices": ints(2, 3, 5), "causal": True},
        ValueError,
        "the key's 2 or the query's 4, got 3",
    ),
    (lambda: {"startend_row_indices": ints(2, 5)}, ValueError, "causal=False takes"),
    (lambda: {"startend_row_indices": ints(2, 5, value=-1), "causal": True}, ValueError, "negative"),
    (lambda: {"startend_row_indices": zeros(2, 5, dtype="bfloat16"), "causal": True}, TypeError, "integers"),
    (lambda: {"startend_row_indices": ints(2, 1, 5, 2) > 0}, TypeError, "integers"),
    (lambda: {"startend_row_indices": fm.masks.causal(5, num_queries=4)}, ValueError, "num_queries"),
    (lambda: {"startend_row_indices": fm.masks.full(5), "causal": True}, ValueError, "contradicts"),
    (lambda: {"causal": None}, TypeError, "causal must be True or False"),
    (lambda: {"window_size": (-1, -1)}, ValueError, "window_size .* None to leave one open"),
    (lambda: {"dropout": 1.0}, ValueError, "dropout must be at least 0 and below 1"),
    (lambda: {"dropout": "0.1"}, TypeError, "dropout must be a number"),
    (lambda: {"dropout": 0.1, "fixed_seed_offset": [1]}, ValueError, "two integers"),
    (lambda: {"dropout": 0.1, "rng_name": "nobody's"}, ValueError, "names no generator"),
    (lambda: {"softmax_scale": float("nan")}, ValueError, "softmax_scale must be finite"),
    (lambda: {"softmax_scale": np.float16("inf")}, ValueError, "softmax_scale must be finite"),
    (lambda: {"alibi_slopes": np.full(4, np.inf, np.float16)}, ValueError, "alibi_slopes must be finite"),
    (lambda: {"softcap": 0}, ValueError, "softcap must be positive"),
    (lambda: {"alibi_slopes": [1.0, 2.0]}, ValueError, r"alibi_slopes must be \[heads\]"),
    (lambda: {"alibi_slopes": [1, 1, 1, float("inf")]}, ValueError, "finite"),
    (lambda: {"alibi_slopes": zeros(4, grad=True)}, ValueError, "no gradient"),
    (lambda: {"alibi_mode": "log"}, ValueError, "alibi_mode"),
    (lambda: {"bias": zeros(2, 5, 5)}, ValueError, r"broadcast to .* = \[2, 4, 5, 5\], got \[2, 5, 5\]"),
    (lambda: {"bias": zeros(1, 2, 4, 5, 5)}, ValueError, "broadcast"),
    (lambda: {"bias": zeros(5, 5, dtype="bool")}, TypeError, "bias must be a paddle.Tensor of float32"),
    (lambda: {"sink": zeros(2)}, ValueError, "one logit for each query head"),
    (lambda: {"sink": [0.0] * 4}, TypeError, "sink must be a paddle.Tensor"),
    (lambda: {"block_mask": ints(2, 1, 1, 2)}, ValueError, r"\[batch, heads, 1, 1\]"),
    (lambda: {"block_mask": ints(2, 3, 1, 1)}, ValueError, "block_mask must have 1 head"),
    (lambda: {"block_mask": ints(2, 1, 1, 1, value=2)}, ValueError, "only 0 and 1"),
    (lambda: {"block_mask": zeros(2, 1, 1, 1)}, TypeError, "block_mask must be int32"),
    (lambda: {"backend": "fast"}, ValueError, "one of 'cpu', 'ascend', 'pto', 'paddle', 'triton', 'portable'"),
]


@pytest.mark.parametrize(("changes", "error", "words"), BAD_CALLS)
def test_flashmask_attention(changes, error, words):
    good = {"query": zeros(2, 5, 4, 8), "key": zeros(2, 5, 2, 8), "value": zeros(2, 5, 2, 8)}
    with pytest.raises(error, match=words):
        fm.flashmask_attention(**(good | changes()))


@pytest.mark.parametrize(
    ("cu_q", "cu_k", "error", "words"),
    [
        ([2, 5], [2, 5], ValueError, "cu_seqlens_q must start with 0"),
        ([], [], ValueError, "must start with 0"),
        ([0, 5], [0, 6], ValueError, r"cu_seqlens_k must lie in 0\.\.5, got 6"),
        ([0, 4, 2], [0, 2, 4], ValueError, "not decrease, got 2 after 4"),
        ([0, 2, 5], [0, 5], ValueError, "same number of sequences, got 2 and 1"),
        ([0.0, 5.0], [0, 5], TypeError, "integers"),
        ([[0, 5]], [0, 5], ValueError, "flat list"),
    ],
)
def test_varlen_attention(cu_q, cu_k, error, words):
    with pytest.raises(error, match=words):
        fm.varlen_attention(*[zeros(5, 2, 8)] * 3, cu_q, cu_k)


def test_too_many_tokens_are_refused():
    tokens = paddle.empty([1, 2**24 + 1, 1, 1], "float32")
    with pytest.raises(ValueError, match="at most 16777216 tokens"):
        fm.flashmask_attention(tokens, tokens, tokens)


def test_a_backend_asked_for_by_name_runs_or_raises(device):
    with pytest.raises(ValueError, match=f"can't run on tensors that are on {device}"):
        fm.flashmask_attention(*[zeros(1, 5, 2, 8)] * 3, backend="ascend" if device == "cpu" else "cpu")


def test_the_signature_begins_with_paddles():
    ours, paddles = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (fm.flashmask_attention, paddle.nn.functional.flashmask_attention)
    )
    assert ours[: len(paddles)] == paddles
