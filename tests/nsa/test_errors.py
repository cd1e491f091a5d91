import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.nsa import selected


def lists_with(row, blocks):
    lists = np.full((5, 2, 2), -1, np.int32)
    lists[row, 1] = blocks
    return lists


def call(**changes):
    """Sequences of 2 queries on 9 keys and 2 on 4, in blocks of 4, and one row past them."""
    arguments = {
        "query": paddle.ones([5, 4, 8]),
        "key": paddle.ones([13, 2, 8]),
        "value": paddle.ones([13, 2, 8]),
        "topk_indices": lists_with(0, [2, 0]),
        "cu_seqlens_q": [0, 2, 4],
        "cu_seqlens_k": [0, 9, 13],
        "block_size": 4,
    }
    return fm.nsa_selected_attention(**arguments | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"topk_indices": lists_with(1, [2, 2])}, ValueError, r"topk_indices\[1, 1\] lists block 2 more than once"),
        (
            {"topk_indices": lists_with(1, [0, 3])},
            ValueError,
            r"topk_indices\[1, 1, 1\] must be a block in 0..2.*got 3",
        ),
        ({"topk_indices": lists_with(2, [1, 0])}, ValueError, r"\[2, 1, 0\].*0..0.*own sequence of 4 keys"),
        ({"topk_indices": lists_with(0, [-2, 0])}, ValueError, "or -1 for an unused slot, got -2"),
        ({"topk_indices": np.full((5, 2, 1), 2**32)}, ValueError, "got 4294967296"),
        ({"cu_seqlens_k": [0, 0, 13]}, ValueError, "must be -1 for an unused slot, got 2"),
        ({"topk_indices": np.zeros((5, 4, 1), int)}, ValueError, r"\[5, 2, count\].*got \[5, 4, 1\]"),
        ({"topk_indices": np.zeros((4, 2, 1), int)}, ValueError, r"topk_indices must be \[queries"),
        ({"topk_indices": np.zeros((5, 2), int)}, ValueError, r"topk_indices must be \[queries"),
        ({"topk_indices": np.zeros((5, 2, 1))}, TypeError, "topk_indices must hold integers"),
        ({"topk_indices": None}, TypeError, "topk_indices must be a tensor"),
        ({"cu_seqlens_q": [0, 2, 6]}, ValueError, "cu_seqlens_q must lie in 0..5"),
        ({"cu_seqlens_k": [0, 13]}, ValueError, "same number of sequences"),
        ({"block_size": 0}, ValueError, "block_size must be in 1.."),
        ({"block_size": 4.0}, TypeError, "block_size must be an integer"),
        ({"align": "left"}, ValueError, "align must be one of 'bottom_right', 'top_left'"),
        ({"causal": "yes"}, TypeError, "causal must be True or False"),
        ({"validate": None}, TypeError, "validate must be True or False"),
        ({"softmax_scale": float("nan")}, ValueError, "softmax_scale must be finite"),
        ({"backend": "fast"}, ValueError, "backend must be one of 'cpu'"),
        ({"query": np.ones((5, 4, 8))}, TypeError, "query must be a paddle.Tensor"),
    ],
)
def test_bad_arguments_raise_before_any_kernel(monkeypatch, changes, error, message):
    monkeypatch.delattr(selected, "attend_selected")
    with pytest.raises(error, match=message):
        call(**changes)


@pytest.mark.parametrize(
    ("name", "shape"), [("query", [1, 5, 4, 8]), ("query", [5, 3, 8]), ("key", [13, 2, 7]), ("value", [12, 2, 8])]
)
def test_shapes_that_do_not_fit(name, shape):
    with pytest.raises(ValueError, match=r"query, key and value .*; got"):
        call(**{name: paddle.ones(shape)})


def test_lists_in_a_tensor_are_checked_too():
    with pytest.raises(ValueError, match="more than once"):
        call(topk_indices=paddle.to_tensor(lists_with(1, [0, 0])))
    with pytest.raises(TypeError, match="must hold integers"):
        call(topk_indices=paddle.zeros([5, 2, 1]), validate=False)


def test_rows_past_the_last_sequence_may_list_anything():
    assert not call(topk_indices=lists_with(4, [7, 7]), backend="portable").numpy().any()


def test_a_backend_asked_for_by_name_runs_or_raises():
    with pytest.raises(ValueError, match=r"backend='triton' can't run on tensors that are on"):
        call(backend="triton")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"hidden_size": 30}, ValueError, "head_dim must be given"),
        ({"num_heads": 0}, ValueError, "num_heads must be at least 1"),
        ({"num_kv_heads": 3}, ValueError, "multiple of num_kv_heads"),
        ({"head_dim": 7}, ValueError, "head_dim must be even"),
        ({"value_dim": 2000}, ValueError, "value_dim must be in 1..1024"),
        ({"compress_stride": 24}, ValueError, "compress_stride must divide"),
        ({"compress_size": 128}, ValueError, "at most block_size"),
        ({"block_count": 2}, ValueError, r"at least 1 \+ 2, got 2"),
        ({"block_size": "64"}, TypeError, "block_size must be an integer"),
        ({"sliding_window": 0}, ValueError, "sliding_window must be at least 1"),
        ({"rope_theta": 0}, ValueError, "rope_theta must be at least 1"),
        ({"backend": "fast"}, ValueError, "backend must be one of 'cpu'"),
    ],
)
def test_bad_sizes_of_the_layer(options, error, message):
    with pytest.raises(error, match=message):
        fm.NativeSparseAttention(**{"hidden_size": 32, "num_heads": 4} | options)


@pytest.mark.parametrize(
    ("shape", "dtype", "cu_seqlens", "error", "message"),
    [
        ([6, 31], "float32", None, ValueError, r"hidden_states must be \[tokens, 32\].*got \[6, 31\]"),
        ([32], "float32", None, ValueError, "hidden_states must be"),
        ([0, 32], "float32", None, ValueError, "tokens in all"),
        ([6, 32], "float64", None, TypeError, "hidden_states must be a paddle.Tensor of float32"),
        ([6, 32], "float32", [0, 7], ValueError, "cu_seqlens must lie in 0..6"),
        ([6, 32], "float32", [2, 6], ValueError, "cu_seqlens must start with 0"),
    ],
)
def test_bad_inputs_of_the_layer(shape, dtype, cu_seqlens, error, message):
    with pytest.raises(error, match=message):
        fm.NativeSparseAttention(32, 4)(paddle.zeros(shape, dtype), cu_seqlens)
