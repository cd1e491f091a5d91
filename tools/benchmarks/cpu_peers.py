"""Our kernel and its peers, each as a function that runs one workload on the CPU."""

import ctypes
import runpy
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import paddle
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.backends import cpu
from paddle_flashmask_npu.backends.contract import AttentionParams
from paddle_flashmask_npu.backends.cpu.records import kernel_mask
from paddle_flashmask_npu.masks.positions import whole_positions

Run = Callable[[], object]


@dataclass(frozen=True)
class Workload:
    """One attention call of one batch row, and whether its backward pass is run too."""

    mask: fm.FlashMask
    heads: int = 8
    kv_heads: int = 8
    dim: int = 128
    dtype: str = "float32"
    backward: bool = True

    @property
    def operations(self) -> int:
        return self.mask.visible_pairs * self.heads * self.dim * (14 if self.backward else 4)

    def arrays(self) -> list[np.ndarray]:
        """Return the query, the key, the value and the output's gradient, as ``[1, length, heads, dim]``."""
        rng = np.random.default_rng(0)
        query_shape = (1, self.mask.num_queries, self.heads, self.dim)
        key_shape = (1, self.mask.num_keys, self.kv_heads, self.dim)
        return [rng.standard_normal(shape, np.float32) for shape in (query_shape, key_shape, key_shape, query_shape)]


def ours(work: Workload, **options: object) -> Run:
    """Our call as users make it, with these further arguments of `flashmask_attention`."""
    return _paddle_run(work, lambda *inputs: fm.flashmask_attention(*inputs, work.mask, **options))


def our_passes(work: Workload) -> Run:
    """Our backend's forward and backward passes, which allocate their results, without Paddle's autograd."""
    *inputs, grad_out = (paddle.to_tensor(array).astype(work.dtype) for array in work.arrays())
    params = AttentionParams(mask=work.mask, positions=whole_positions(work.mask), scale=work.dim**-0.5)
    return lambda: cpu.backward(*inputs, *cpu.forward(*inputs, params), grad_out, params)


def ready_mask(visible: Callable[..., object], tokens: int) -> fm.FlashMask:
    """Return our square mask of ``visible(b, h, i, j)``, with all that a forward pass derives from it."""
    mask = fm.FlashMask.from_function(visible, tokens)
    kernel_mask(AttentionParams(mask=mask, positions=whole_positions(mask), scale=1), by_keys=False)
    return mask


def paddle_dense(work: Workload) -> Run:
    """Paddle's own attention with a dense mask, which is what a Paddle user has on a CPU."""
    bias = paddle.to_tensor(np.where(work.mask.to_dense(), np.float32(0), np.float32(-1e9)))
    return _paddle_run(work, lambda *inputs: paddle.nn.functional.scaled_dot_product_attention(*inputs, attn_mask=bias))


def sdpa_by_document(work: Workload, lengths: list[int]) -> Run:
    """Causal SDPA on each document. They are cut and laid out beforehand, and equal ones go in one batch."""
    tensors = _torch_tensors(work)
    if len(set(lengths)) == 1:
        calls = [[torch.cat(x.split(lengths, dim=2)) for x in tensors]]
    else:
        calls = [list(document) for document in zip(*(x.split(lengths, dim=2) for x in tensors), strict=True)]
    return _torch_run(work, calls, torch.nn.functional.scaled_dot_product_attention, is_causal=True)


def sdpa(work: Workload) -> Run:
    """SDPA in one call, with a dense mask unless its own flag will do."""
    visible = torch.from_numpy(work.mask.to_dense())
    causal = work.mask == fm.masks.causal(work.mask.num_keys)
    options = {} if visible.all() else {"is_causal": True} if causal else {"attn_mask": visible}
    return _torch_run(work, [_torch_tensors(work)], torch.nn.functional.scaled_dot_product_attention, **options)


def flex(work: Workload, blocks: BlockMask | None = None) -> Run:
    """Compiled FlexAttention, which has no backward pass on a CPU. By default it looks pairs up in the dense mask."""
    if blocks is None:
        visible = torch.from_numpy(work.mask.to_dense()[0, 0])
        blocks = flex_blocks(lambda b, h, i, j: visible[i, j], work.mask.num_keys)
    return _torch_run(work, [_torch_tensors(work)], _compiled_flex(), block_mask=blocks)


def flex_blocks(visible: Callable[..., object], tokens: int) -> BlockMask:
    """Return FlexAttention's form of the square mask that ``visible(b, h, i, j)`` gives."""
    return create_block_mask(visible, None, None, tokens, tokens, device="cpu")


def flex_diagonal_blocks(count: int) -> BlockMask:
    """Return FlexAttention's form of ``count`` whole blocks on the diagonal."""
    ones = torch.ones(1, 1, count, dtype=torch.int32)
    columns = torch.arange(count, dtype=torch.int32).reshape(1, 1, count, 1).repeat(1, 1, 1, count)
    return BlockMask.from_kv_blocks(ones * 0, columns * 0, full_kv_num_blocks=ones, full_kv_indices=columns)


def peak(threads: int) -> tuple[Run, float]:
    """Multiply-adds in registers alone, with the kernel's instruction set, and the operations in one run."""

    def spin(_: int) -> float:
        return _spin()(ctypes.c_int64(60_000_000), ctypes.c_float(0.5), ctypes.byref(ctypes.c_float()))

    def run() -> float:
        with ThreadPoolExecutor(threads) as pool:
            return sum(pool.map(spin, range(threads)))

    return run, run()


@cache
def _spin() -> Callable[..., float]:
    here = Path(__file__).parent
    setup = runpy.run_path(str(here.parent.parent / "setup.py"))
    flags = next(
        sets[cpu.instruction_set()] for sets in setup["INSTRUCTION_SETS"].values() if cpu.instruction_set() in sets
    )
    with tempfile.TemporaryDirectory() as folder:
        command = ["c++", "-std=c++17", "-O2", "-ffp-contract=fast", "-shared", "-fPIC", *flags, str(here / "peak.cpp")]
        subprocess.run([*command, "-o", f"{folder}/peak.so"], check=True)
        spin = ctypes.CDLL(f"{folder}/peak.so").spin
    spin.restype = ctypes.c_double
    return spin


@cache
def _compiled_flex() -> Callable[..., torch.Tensor]:
    # Each mask and shape compiles anew. Past this limit, PyTorch would run them uncompiled.
    torch._dynamo.config.recompile_limit = 64
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


def _paddle_run(work: Workload, attention: Callable[..., paddle.Tensor]) -> Run:
    *inputs, grad_out = (paddle.to_tensor(array).astype(work.dtype) for array in work.arrays())
    for tensor in inputs:
        tensor.stop_gradient = not work.backward
    if work.backward:
        return lambda: paddle.grad([attention(*inputs)], inputs, [grad_out])
    return lambda: attention(*inputs)


def _torch_tensors(work: Workload) -> list[torch.Tensor]:
    return [torch.from_numpy(array).to(getattr(torch, work.dtype)).transpose(1, 2) for array in work.arrays()]


def _torch_run(
    work: Workload, calls: list[list[torch.Tensor]], attention: Callable[..., torch.Tensor], **options
) -> Run:
    calls = [[x.contiguous().requires_grad_(work.backward and n < 3) for n, x in enumerate(call)] for call in calls]

    def run() -> None:
        for *inputs, grad_out in calls:
            out = attention(*inputs, enable_gqa=work.heads != work.kv_heads, **options)
            if work.backward:
                torch.autograd.grad(out, inputs, grad_out)

    return run
