"""Random cases of selected attention, and running them beside the reference."""

from dataclasses import dataclass

import numpy as np
import paddle

import paddle_flashmask_npu as fm

from .. import reference
from ..fallbacks import may_fall_back
from ..harness import normal, to_numpy
from .reference import dense_from_lists

# Ascend's operator takes few kinds of call, and test_ascend.py checks that it does take those. CUDA has no NSA kernel.
MAY_LACK_AN_NSA_KERNEL = may_fall_back("NSA operator needs", "NsaSelectedAttention", "no kernel for NSA")


@dataclass
class Case:
    inputs: list
    lists: np.ndarray
    cu_q: np.ndarray
    cu_k: np.ndarray
    block_size: int

    def run(self, **options):
        """The output, the LSE, and the gradient of each input that wants one."""
        out, lse = fm.nsa_selected_attention(
            *self.inputs,
            self.lists,
            self.cu_q,
            self.cu_k,
            block_size=self.block_size,
            return_softmax_lse=True,
            **options,
        )
        assert (out.dtype, lse.dtype, lse.stop_gradient) == (self.inputs[0].dtype, paddle.float32, True)
        wanted = {name: x for name, x in zip(NAMES, self.inputs, strict=True) if not x.stop_gradient}
        grads = paddle.grad([out], list(wanted.values()), [self.grad_out]) if wanted else []
        assert all(grad.dtype == out.dtype for grad in grads)
        return {name: to_numpy(x) for name, x in zip(["out", "lse", *wanted], [out, lse, *grads], strict=True)}

    def __post_init__(self):
        query, _, value = self.inputs
        self.dtype = str(query.dtype).removeprefix("paddle.")
        self.grad_out = normal(np.random.default_rng(1), (*query.shape[:2], value.shape[2]), self.dtype, grad=False)

    def expected(self, causal=True, align="bottom_right", softmax_scale=None, **_):
        keys = self.inputs[1].shape[0]
        visible = dense_from_lists(np.asarray(self.lists), self.cu_q, self.cu_k, keys, self.block_size, causal, align)
        *inputs, grad_out = (to_numpy(x)[None] for x in (*self.inputs, self.grad_out))
        whole = reference.attention(*inputs, visible, grad_out, scale=softmax_scale)
        return {"out": whole.out[0], "lse": whole.lse[0].T} | {name: grad[0] for name, grad in whole.grads.items()}

    def check(self, **options):
        expected = self.expected(**options)
        for name, actual in self.run(**options).items():
            reference.assert_close(actual, expected[name], self.dtype, name)


NAMES = ("query", "key", "value")


def random_case(
    lengths, block_size, count, *, seed=0, heads=4, kv_heads=2, dims=(16, 16), dtype="float32", unused=0.2, tails=(0, 0)
):
    """``lengths`` holds (queries, keys) for each sequence. Lists are in any order, and hold later blocks too."""
    rng = np.random.default_rng(seed)
    cu_q, cu_k = np.cumsum([(0, 0), *lengths], axis=0).T
    queries, keys = int(cu_q[-1]) + tails[0], int(cu_k[-1]) + tails[1]
    lists = np.full((queries, kv_heads, count), -1, np.int32)
    for start, (rows, columns) in zip(cu_q, lengths, strict=False):
        blocks = -(-columns // block_size)
        drawn = rng.random((rows, kv_heads, max(blocks, count))).argsort(axis=2)[:, :, :count]
        lists[start : start + rows] = np.where((drawn < blocks) & (rng.random(drawn.shape) >= unused), drawn, -1)
    shapes = (queries, heads, dims[0]), (keys, kv_heads, dims[0]), (keys, kv_heads, dims[1])
    return Case([normal(rng, shape, dtype) for shape in shapes], lists, cu_q, cu_k, block_size)
