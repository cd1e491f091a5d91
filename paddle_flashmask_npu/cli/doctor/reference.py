"""The doctor's check of a backend against the textbook formulas in float64, which share no code with any backend."""

from functools import partial

import numpy as np
import paddle

from ..._core.tensors import FLOAT_DTYPES
from ...attention import flashmask_attention
from ...backends import DEVICE_OF_BACKEND
from ...backends.selfcheck import difference, random_tensors, to_host
from ...masks import causal_document
from ...parallel import ContextParallel
from ..timing import forward_and_backward

_DOCUMENT_LENGTHS = (37, 1, 92)
_HEADS = 2
_HEAD_DIM = 64
_RESULT_NAMES = ("the output", "the gradient of query", "the gradient of key", "the gradient of value")


def check_against_float64(backend: str, device: str) -> str:
    """Run a small call in each dtype on a device such as ``"npu:0"``. Return "ok on ...", or raise if it is wrong."""
    mask = causal_document(_DOCUMENT_LENGTHS)
    attend = partial(flashmask_attention, startend_row_indices=mask, backend=backend)
    for dtype, dtype_name in FLOAT_DTYPES.items():
        if dtype_name == "float32" and DEVICE_OF_BACKEND[backend] == "gpu":  # A GPU's kernels take only half precision.
            continue
        tensors = random_tensors([(1, mask.num_keys, _HEADS, _HEAD_DIM)] * 4, dtype, device)
        actual = forward_and_backward(attend, tensors)
        expected = _dense_attention(mask.to_dense(), [to_host(tensor).astype(np.float64) for tensor in tensors])
        for name, ours, reference in zip(_RESULT_NAMES, actual, expected, strict=True):
            if problem := difference(name, to_host(ours), reference, dtype):
                raise ArithmeticError(f"in {dtype_name}, {problem}")
    return f"ok on {device}"


def check_across_ranks(algorithm: str) -> str:
    """Run a small call that all ranks share, in each dtype. Return "ok", or raise if this rank's rows are wrong."""
    context = ContextParallel(algorithm=algorithm)
    mask = causal_document(_DOCUMENT_LENGTHS)
    plan = context.plan(mask)
    own_rows = plan.positions(context.rank)
    shape = (1, mask.num_keys, _HEADS * context.world_size, _HEAD_DIM)
    # A wrong result is raised only at the end, because the other ranks may see none, and go on to the next call.
    problems = []
    for dtype, dtype_name in FLOAT_DTYPES.items():
        arrays = [to_host(tensor) for tensor in random_tensors([shape] * 4, dtype, paddle.get_device())]
        shards = [paddle.to_tensor(array[:, own_rows]).astype(dtype) for array in arrays]
        actual = forward_and_backward(partial(context.attention, plan=plan), shards)
        expected = _dense_attention(mask.to_dense(), [array.astype(np.float64) for array in arrays])
        for name, ours, reference in zip(_RESULT_NAMES, actual, expected, strict=True):
            if problem := difference(name, to_host(ours), reference[:, own_rows], dtype):
                problems.append(f"in {dtype_name}, {problem}")
    if problems:
        raise ArithmeticError(problems[0])
    return "ok"


def _dense_attention(visible: np.ndarray, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Return the output and the gradients of query, key and value, under a boolean ``[1, 1, queries, keys]`` mask.

    ``arrays`` are the query, the key, the value and the output's gradient, each ``[batch, length, heads, dim]``.
    """
    q, k, v, grad_out = (array.swapaxes(1, 2) for array in arrays)
    scale = q.shape[-1] ** -0.5
    weights = np.exp(scale * q @ k.swapaxes(2, 3)) * visible
    weights /= weights.sum(-1, keepdims=True)
    out = weights @ v

    delta = (grad_out * out).sum(-1, keepdims=True)
    grad_scores = scale * weights * (grad_out @ v.swapaxes(2, 3) - delta)
    grad_q = grad_scores @ k
    grad_k = grad_scores.swapaxes(2, 3) @ q
    grad_v = weights.swapaxes(2, 3) @ grad_out
    return [result.swapaxes(1, 2) for result in (out, grad_q, grad_k, grad_v)]
