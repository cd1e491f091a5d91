"""Odd values in every argument of every public function: each call returns, or raises an error of our own.

What the calls return is compared with the reference by the seeded tests beside each part.
"""

import dis
import inspect
import warnings

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.parallel import make_plan, split_sizes

from .harness import normal


def floats(*shape):
    return normal(np.random.default_rng(0), shape)


def good_calls():
    ids, mask, bounds = [[1, 2, 3, 0], [4, 5, 0, 0]], fm.masks.causal_document([2, 3]), [0, 2, 5]
    batched = {"query": floats(1, 5, 4, 8), "key": floats(1, 5, 2, 8), "value": floats(1, 5, 2, 8)}
    packed = {name: x[0] for name, x in batched.items()} | {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds}
    terms = {"dropout": 0.1, "alibi_slopes": [0.1] * 4, "sink": floats(4), "window_size": (3, 1), "causal": True}
    more = {"bias": floats(5, 5), "block_mask": np.ones((1, 1, 1, 1), int), "fixed_seed_offset": [1, 2]}
    return {
        fm.flashmask_attention: batched | terms | more | {"startend_row_indices": mask.startend_row_indices},
        fm.varlen_attention: packed | terms,
        fm.nsa_selected_attention: packed | {"topk_indices": paddle.zeros([5, 2, 1], "int32"), "block_size": 2},
        fm.NativeSparseAttention: {"hidden_size": 8, "num_heads": 2},
        fm.NativeSparseAttention(8, 2).forward: {"hidden_states": floats(5, 8), "cu_seqlens": bounds},
        fm.alibi_slopes: {"num_heads": 4},
        fm.alibi_bias: {"seqlen": 5, "num_heads": 4, "dtype": "float32"},
        fm.index_first_axis: {"input": floats(4, 2), "indices": [0, 3]},
        fm.index_put_first_axis: {"values": floats(2, 2), "indices": [0, 3], "first_axis_dim": 4},
        fm.unpad_input: {"hidden_states": floats(2, 4, 3), "attention_mask": np.array(ids) > 0},
        fm.pad_input: {"hidden_states": floats(2, 3), "indices": [0, 3], "batch": 2, "seqlen": 2},
        fm.sequence_parallel_pad_inputs: {"input_ids_rmpad": [[1, 2]], "position_ids_rmpad": [[0, 1]], "sp_size": 4},
        fm.prepare_flashmask_inputs: {"input_ids": ids, "labels": ids, "sequence_parallel": True},
        fm.cu_seqlens_from_position_ids: {"position_ids": [0, 1, 0]},
        fm.pack_documents: {"lengths": [3, 2, 4], "capacity": 5},
        fm.PackedBatchSampler: {"lengths": [3, 2, 4], "capacity": 5},
        fm.FlashMaskCollator: {},
        fm.FlashMaskCollator().__call__: {"samples": ids},
        fm.FlashMask: {"startend_row_indices": [[2, 2, 3]], "causal": True},
        fm.FlashMask.from_dense: {"visible": mask.to_dense()},
        mask.slice: {"rows": [0, 3], "columns": [4, 1]},
        mask.with_window: {"size": (1, 0)},
        fm.explain: {"mask": mask},
        make_plan: {"mask": mask, "world_size": 2},
        make_plan(mask, 2).positions: {"rank": 1},
        split_sizes: dict(zip(parameters(split_sizes), ([7, 3], 2), strict=True)),
        fm.masks.full: {"length": 4},
        fm.masks.causal: {"length": 4},
        fm.masks.sliding_window: {"length": 4, "left": 1},
        fm.masks.document: {"lengths": [2, 3]},
        fm.masks.causal_document: {"lengths": [2, 3]},
        fm.masks.shared_question: {"documents": [[2, 1, 1]]},
        fm.masks.global_window: {"length": 6, "num_global": 1, "window": 1},
        fm.masks.causal_blockwise: {"lengths": [2, 3]},
        fm.masks.prefix_lm: {"length": 4, "prefix_length": 2},
        fm.masks.prefix_lm_document: {"lengths": [2, 3], "prefix_lengths": [1, 1]},
        fm.masks.qk_sparse: {"length": 5, "dropped_keys": [1], "dropped_rows": (2, 3)},
        fm.masks.eviction: {"expiry": [2, 3, 3]},
        fm.masks.hash_sparse: {"buckets": [0, 0, 4]},
        fm.masks.join: {"masks": [mask, mask]},
        fm.masks.stack: {"masks": [mask, mask]},
    }


def parameters(function):
    return list(inspect.signature(function).parameters)


def odd_values(good, rng):
    yield from (None, True, -1, 0, 1, 2**40, 2**70, 0.5, float("nan"), "text", {}, {"a": 1}, object())
    yield from ([], [[]], [None], [0, -1], [[1], [1, 2]], [2**70], (1, 2, 3), np.zeros((2, 2)), np.array(3))
    yield from (paddle.to_tensor([1, 2]), floats(2, 2), paddle.zeros([0]), paddle.to_tensor(1.0), fm.masks.full(3))
    if isinstance(good, paddle.Tensor):
        yield from (good[:1], good.unsqueeze(0), good.astype("float64"), good.astype("int64"), good.numpy())
    if isinstance(good, (list, np.ndarray, paddle.Tensor)) and np.asarray(good).dtype.kind == "i":
        for _ in range(8):
            changed = np.array(good)
            changed.flat[rng.integers(changed.size)] = rng.choice([-(2**31), -2, -1, 0, 1, 4, 5, 6, 2**31 - 1])
            yield paddle.to_tensor(changed) if isinstance(good, paddle.Tensor) else changed


def is_ours(error):
    """Whether a ``raise`` statement in the package made it, rather than NumPy, Paddle or Python on our behalf."""
    last = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    code = last.tb_frame.f_code
    raised = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return isinstance(error, (ValueError, TypeError)) and raised and "paddle_flashmask_npu" in code.co_filename


CALLS = good_calls()


def run(function, arguments):
    result = function(**arguments)
    if isinstance(result, paddle.Tensor) and not result.stop_gradient and result.size:
        paddle.autograd.backward([result], [paddle.ones_like(result)], retain_graph=True)


@pytest.mark.parametrize("function", CALLS, ids=lambda function: function.__qualname__)
def test_odd_values(function):
    rng, good, leaks = np.random.default_rng(0), CALLS[function], {}
    run(function, good)
    for name in parameters(function):
        for value in odd_values(good.get(name), rng):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    run(function, good | {name: value})
            except Exception as error:
                if not is_ours(error):
                    leaks.setdefault(name, f"{value!r:.50} gave {error!r:.150}")
    assert not leaks, "\n".join(f"{name} = {leak}" for name, leak in leaks.items())
