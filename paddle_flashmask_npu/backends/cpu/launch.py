"""Allocating a pass's results and running it. ctypes releases the GIL for as long as the kernel runs.

Every call goes through here, and on a few tokens this code takes longer than the kernel. So it reads each tensor's
shape once, and passes its arguments by position.
"""

import ctypes
import threading
from collections.abc import Callable
from functools import partial

import paddle
from paddle import Tensor

from ..._core.paddle_compat import empty
from ..contract import Gradients
from .library import kernel, thread_count
from .structs import GradArgs, PassArgs, packer_of

# Work is counted in multiply-adds of the forward pass, of which a core does 40 to 80 billion a second.
_WORTH_A_THREAD = 4 * 10**6
_WORTH_INTERRUPTING = 4 * 10**9
_PAIRS_PER_LOAD = 16  # Loading or storing one token's head costs about as much as this many visible pairs.
_PAIRS_PER_READ = 4  # The same for one query, whose keys are read where they lie.
_BACKWARD_COST = 3  # In forward passes.

# The values of Dtype in native/args.h.
_FLOAT32 = 0
_BFLOAT16 = 1
_FLOAT16 = 2
_DTYPE_CODES = {paddle.float32: _FLOAT32, paddle.bfloat16: _BFLOAT16, paddle.float16: _FLOAT16}

_PASS_ARGS = packer_of(PassArgs)
_GRAD_ARGS = packer_of(GradArgs)
_CPU = paddle.CPUPlace()

Records = tuple[bytes | None, ...]
"""A kernel function's last arguments: the bytes of each struct, or None for a null pointer."""


def launch_forward(
    function: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    pairs_per_head: int,
    records: Records,
    float32_out: bool = False,
) -> tuple[Tensor, Tensor]:
    """Run the named forward function of the kernel, and return its output and LSE.

    ``pairs_per_head`` estimates the visible pairs of one batch row and head. It only sets the number of threads.
    """
    sizes = _sizes(query, value)
    batch, queries, _, heads, _, _, value_dim = sizes
    out = empty((batch, queries, heads, value_dim), paddle.float32 if float32_out else query.dtype, _CPU)
    lse = empty((batch, heads, queries), paddle.float32, _CPU)
    _launch(function, sizes, query, key, value, out, lse, scale, pairs_per_head, records)
    return out, lse


def launch_backward(
    function: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    scale: float,
    pairs_per_head: int,
    records: Records,
    float32_out: bool = False,
) -> Gradients:
    """Run the named backward function of the kernel, and return the gradients of the query, the key and the value.

    ``pairs_per_head`` estimates the visible pairs of one batch row and head. It only sets the number of threads.
    """
    dtype = paddle.float32 if float32_out else query.dtype
    grad_query = empty(query.shape, dtype, _CPU)
    grad_key = empty(key.shape, dtype, _CPU)
    grad_value = empty(value.shape, dtype, _CPU)
    code = _DTYPE_CODES[dtype]
    grad_args = _GRAD_ARGS.pack(
        grad_out.data_ptr(), _DTYPE_CODES[grad_out.dtype], *grad_out.strides,
        grad_query.data_ptr(), code, *grad_query.strides,
        grad_key.data_ptr(), code, *grad_key.strides,
        grad_value.data_ptr(), code, *grad_value.strides,
    )  # fmt: skip
    sizes = _sizes(query, value)
    weighted_pairs = _BACKWARD_COST * pairs_per_head
    _launch(function, sizes, query, key, value, out, lse.contiguous(), scale, weighted_pairs, (grad_args, *records))
    return Gradients(query=grad_query, key=grad_key, value=grad_value)


def _sizes(query: Tensor, value: Tensor) -> tuple[int, ...]:
    """Return the sizes with which `PassArgs` begins, in its order."""
    batch, queries, heads, dim = query.shape
    _, keys, kv_heads, value_dim = value.shape
    return batch, queries, keys, heads, kv_heads, dim, value_dim


def _launch(
    function: str,
    sizes: tuple[int, ...],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    pairs_per_head: int,
    records: Records,
) -> None:
    """Choose the number of threads, and call the kernel's ``function`` with a `PassArgs` and then ``records``."""
    batch, queries, keys, heads, kv_heads, dim, value_dim = sizes
    loads = heads * queries + kv_heads * keys
    pairs_per_load = _PAIRS_PER_READ if queries == 1 else _PAIRS_PER_LOAD
    work = batch * (dim + value_dim) * (heads * pairs_per_head + pairs_per_load * loads)
    threads = 1 if work < 2 * _WORTH_A_THREAD else min(thread_count(), work // _WORTH_A_THREAD)
    # Only the main thread receives signals.
    interruptible = work > _WORTH_INTERRUPTING * threads and threading.current_thread() is threading.main_thread()
    interrupt = ctypes.c_int32() if interruptible else None

    code = _FLOAT32 if query.element_size() == 4 else _DTYPE_CODES[query.dtype]  # Hashing a dtype is slow.
    pass_args = _PASS_ARGS.pack(
        *sizes, scale, threads,
        0 if interrupt is None else ctypes.addressof(interrupt),
        query.data_ptr(), code, *query.strides,
        key.data_ptr(), code, *key.strides,
        value.data_ptr(), code, *value.strides,
        out.data_ptr(), _FLOAT32 if out.element_size() == 4 else code, *out.strides,
        lse.data_ptr(),
    )  # fmt: skip

    entry_point = getattr(kernel(code == _BFLOAT16), function)
    if interrupt is None:
        out_of_memory = entry_point(pass_args, *records)
    else:
        out_of_memory = _call_interruptibly(partial(entry_point, pass_args, *records), interrupt)
    if out_of_memory:
        raise MemoryError(f"the cpu kernel ran out of memory on a query of shape {list(query.shape)}")


def _call_interruptibly(call_kernel: Callable[[], int], interrupt: ctypes.c_int32) -> int:
    """Return ``call_kernel()``, but let Ctrl-C end it early by setting ``interrupt``, which the kernel polls.

    Python handles a signal only between its own instructions, so this thread waits while another runs the kernel.
    """
    statuses = []
    done = threading.Event()

    def work() -> None:
        try:
            statuses.append(call_kernel())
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
    return statuses[0]
