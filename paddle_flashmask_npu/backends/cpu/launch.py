"""Allocating a pass's results and running it. ctypes releases the GIL for as long as the kernel runs."""

import ctypes
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import paddle
from paddle import Tensor

from ...tensors import empty
from ..contract import Gradients
from .library import instruction_set, load, thread_count
from .records import CALL, DTYPE_CODES, FLOAT32, GRADIENTS

# In multiply-adds of the forward pass, of which a core does some 40 billion a second.
_WORTH_A_THREAD = 4 * 10**6
_WORTH_INTERRUPTING = 4 * 10**9


def forward_pass(
    function: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    pairs: int,
    records: tuple[bytes | None, ...],
    partial: bool = False,
) -> tuple[Tensor, Tensor]:
    """``pairs`` estimates the visible pairs of one head, and ``records`` are the function's last arguments."""
    batch, queries, heads, _ = query.shape
    place, dtype = query.place, query.dtype
    out = empty([batch, queries, heads, value.shape[3]], paddle.float32 if partial else dtype, place)
    lse = empty([batch, heads, queries], paddle.float32, place)
    code = DTYPE_CODES[dtype]
    _run(
        function, (query, key, value, out), (code, code, code, FLOAT32 if partial else code), lse, scale, pairs, records
    )
    return out, lse


def backward_pass(
    function: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    scale: float,
    pairs: int,
    records: tuple[bytes | None, ...],
    partial: bool = False,
) -> Gradients:
    tensors = query, key, value, out
    grads = [empty(x.shape, paddle.float32 if partial else x.dtype, x.place) for x in tensors[:3]]
    grad_out = _readable(grad_out)
    fields = [grad_out.data_ptr(), DTYPE_CODES[grad_out.dtype], *grad_out.strides[:3]]
    for grad in grads:
        _, tokens, heads, dim = grad.shape
        fields += grad.data_ptr(), DTYPE_CODES[grad.dtype], tokens * heads * dim, heads * dim, dim
    codes = [DTYPE_CODES[x.dtype] for x in tensors]
    _run(function, tensors, codes, lse.contiguous(), scale, 3 * pairs, (GRADIENTS.pack(*fields), *records))
    return Gradients(*grads)


def _readable(tensor: Tensor) -> Tensor:
    """The kernel takes any strides but the last."""
    return tensor if tensor.strides[3] == 1 or tensor.shape[3] == 1 else tensor.detach().contiguous()


def _run(
    function: str,
    tensors: Sequence[Tensor],
    dtype_codes: Sequence[int],
    lse: Tensor,
    scale: float,
    pairs: int,
    records: tuple[bytes | None, ...],
) -> None:
    """``tensors`` are the query, the key, the value and the output."""
    fields: list[int] = []
    tensors = list(map(_readable, tensors))
    for tensor, code in zip(tensors, dtype_codes, strict=True):
        fields += tensor.data_ptr(), code, *tensor.strides[:3]
    batch, queries, heads, dim = tensors[0].shape
    _, keys, kv_heads, value_dim = tensors[2].shape
    work = batch * (dim + value_dim) * (heads * (pairs + 16 * queries) + 16 * kv_heads * keys)
    threads = 1 if work < 2 * _WORTH_A_THREAD else min(thread_count(), work // _WORTH_A_THREAD)
    interrupt = ctypes.c_int32() if work > _WORTH_INTERRUPTING * threads else None
    flag = 0 if interrupt is None else ctypes.addressof(interrupt)
    call = CALL.pack(
        batch, queries, keys, heads, kv_heads, dim, value_dim, scale, threads, flag, *fields, lse.data_ptr()
    )
    run = getattr(load(instruction_set()), function)
    if run(call, *records) if interrupt is None else _run_interruptibly(interrupt, run, call, *records):
        raise MemoryError(f"the cpu kernel ran out of memory on a query of shape {list(tensors[0].shape)}")


def _run_interruptibly(interrupt: ctypes.c_int32, run: Any, *records: Any) -> int:
    """Python handles Ctrl-C only between its own instructions, so this thread waits while another runs the kernel."""
    with ThreadPoolExecutor(1) as pool:
        try:
            return int(pool.submit(run, *records).result())
        finally:
            interrupt.value = 1
