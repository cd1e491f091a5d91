"""Allocating a pass's results and running it. ctypes releases the GIL for as long as the kernel runs."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import paddle
from paddle import Tensor

from ...tensors import empty
from ..contract import Gradients
from .library import instruction_set, load, thread_count
from .records import CALL, DTYPE_CODES, GRADIENTS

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
    place = query.place
    out = empty([batch, queries, heads, value.shape[3]], paddle.float32 if partial else query.dtype, place)
    lse = empty([batch, heads, queries], paddle.float32, place)
    _run(function, (query, key, value, out), lse, scale, pairs, records)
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
    grads = [empty(x.shape, paddle.float32 if partial else x.dtype, x.place) for x in (query, key, value)]
    fields: list[int] = []
    grad_out = _describe(grad_out, fields)
    for grad in grads:
        _, tokens, heads, dim = grad.shape
        fields += grad.data_ptr(), DTYPE_CODES[grad.dtype], tokens * heads * dim, heads * dim, dim
    _run(function, (query, key, value, out), lse.contiguous(), scale, 3 * pairs, (GRADIENTS.pack(*fields), *records))
    return Gradients(*grads)


def _describe(tensor: Tensor, fields: list[int]) -> Tensor:
    """Append a tensor's fields, and return the tensor that they describe: a copy, if the kernel can't read it."""
    *strides, last = tensor.strides
    if last != 1 and tensor.shape[3] > 1:
        tensor = tensor.detach().contiguous()
        strides = tensor.strides[:3]
    fields += tensor.data_ptr(), DTYPE_CODES[tensor.dtype], *strides
    return tensor


def _run(
    function: str, tensors: tuple[Tensor, ...], lse: Tensor, scale: float, pairs: int, records: tuple[Any, ...]
) -> None:
    fields: list[int] = []
    tensors = tuple([_describe(tensor, fields) for tensor in tensors])  # Holds any copies until the call is over.
    query, _, value, _ = tensors
    batch, queries, heads, dim = query.shape
    _, keys, kv_heads, value_dim = value.shape
    work = batch * (dim + value_dim) * (heads * (pairs + 16 * queries) + 16 * kv_heads * keys)
    threads = 1 if work < 2 * _WORTH_A_THREAD else min(thread_count(), work // _WORTH_A_THREAD)
    interrupt = ctypes.c_int32() if work > _WORTH_INTERRUPTING * threads else None
    sizes = batch, queries, keys, heads, kv_heads, dim, value_dim, scale, threads
    call = CALL.pack(*sizes, 0 if interrupt is None else ctypes.addressof(interrupt), *fields, lse.data_ptr())
    run = getattr(load(instruction_set()), function)
    if run(call, *records) if interrupt is None else _run_interruptibly(interrupt, run, call, *records):
        raise MemoryError(f"the cpu kernel ran out of memory on a query of shape {list(query.shape)}")


def _run_interruptibly(interrupt: ctypes.c_int32, run: Any, *records: Any) -> int:
    """Python handles Ctrl-C only between its own instructions, so this thread waits while another runs the kernel."""
    with ThreadPoolExecutor(1) as pool:
        try:
            return int(pool.submit(run, *records).result())
        finally:
            interrupt.value = 1
