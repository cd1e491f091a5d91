"""Allocating a pass's results and running it. ctypes releases the GIL for as long as the kernel runs."""

import ctypes
import threading
from typing import Any

import paddle
from paddle import Tensor

from ..._core.paddle_compat import empty
from ..contract import Gradients
from .library import kernel, thread_count
from .records import BFLOAT16, CALL, DTYPE_CODES, FLOAT32, GRADIENTS

# In multiply-adds of the forward pass, of which a core does 40 to 80 billion a second.
_WORTH_A_THREAD = 4 * 10**6
_WORTH_INTERRUPTING = 4 * 10**9
_CPU = paddle.CPUPlace()


def forward_pass(
    function: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    pairs: int,
    records: tuple[bytes | None, ...],
    float32_out: bool = False,
) -> tuple[Tensor, Tensor]:
    """``pairs`` estimates the visible pairs of one head, and ``records`` are the function's last arguments."""
    sizes = _sizes(query, value)
    batch, queries, _, heads, _, _, value_dim = sizes
    out = empty((batch, queries, heads, value_dim), paddle.float32 if float32_out else query.dtype, _CPU)
    lse = empty((batch, heads, queries), paddle.float32, _CPU)
    _run(function, sizes, query, key, value, out, lse, scale, pairs, records)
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
    float32_out: bool = False,
) -> Gradients:
    grads = [empty(x.shape, paddle.float32 if float32_out else x.dtype, _CPU) for x in (query, key, value)]
    fields = [field for x in (grad_out, *grads) for field in (x.data_ptr(), DTYPE_CODES[x.dtype], *x.strides)]
    records = GRADIENTS.pack(*fields), *records
    _run(function, _sizes(query, value), query, key, value, out, lse.contiguous(), scale, 3 * pairs, records)
    return Gradients(*grads)


def _sizes(query: Tensor, value: Tensor) -> tuple[int, ...]:
    q, v = query.shape, value.shape
    return q[0], q[1], v[1], q[2], v[2], q[3], v[3]


def _run(
    function: str,
    sizes: tuple[int, ...],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    pairs: int,
    records: tuple[bytes | None, ...],
) -> None:
    batch, queries, keys, heads, kv_heads, dim, value_dim = sizes
    work = batch * (dim + value_dim) * (heads * (pairs + 16 * queries) + 16 * kv_heads * keys)
    threads = 1 if work < 2 * _WORTH_A_THREAD else min(thread_count(), work // _WORTH_A_THREAD)
    takes_signals = work > _WORTH_INTERRUPTING * threads and threading.current_thread() is threading.main_thread()
    interrupt = ctypes.c_int32() if takes_signals else None
    code = FLOAT32 if query.element_size() == 4 else DTYPE_CODES[query.dtype]  # Hashing a dtype is slow.
    call = CALL.pack(
        *sizes, scale, threads,
        0 if interrupt is None else ctypes.addressof(interrupt),
        query.data_ptr(), code, *query.strides,
        key.data_ptr(), code, *key.strides,
        value.data_ptr(), code, *value.strides,
        out.data_ptr(), FLOAT32 if out.element_size() == 4 else code, *out.strides,
        lse.data_ptr(),
    )  # fmt: skip
    run = getattr(kernel(code == BFLOAT16), function)
    if run(call, *records) if interrupt is None else _run_interruptibly(interrupt, run, call, *records):
        raise MemoryError(f"the cpu kernel ran out of memory on a query of shape {list(query.shape)}")


def _run_interruptibly(interrupt: ctypes.c_int32, run: Any, *records: Any) -> int:
    """Python handles Ctrl-C only between its own instructions, so this thread waits while another runs the kernel."""
    statuses, done = [], threading.Event()

    def work() -> None:
        try:
            statuses.append(run(*records))
        finally:
            done.set()

    worker = threading.Thread(target=work)
    try:
        worker.start()
        done.wait()
    finally:
        interrupt.value = 1
        if worker.ident is not None:
            done.wait()  # The kernel must let go of the tensors before they are freed.
    return int(statuses[0])
