"""Allocating a pass's results and running it. ctypes releases the GIL for as long as the kernel runs.

Every call goes through here, and on a few tokens this code takes longer than the kernel. So a `Launch` works out once
what follows from the shapes, and arguments go by position.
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
_NULL = 0

Records = tuple[bytes | None, ...]
"""A kernel function's last arguments: the bytes of each struct, or None for a null pointer."""


class Launch:
    """One function of the kernel, made ready for inputs of the same shapes and dtype as ``query`` and ``value``.

    ``pairs_per_head`` estimates the visible pairs of one batch row and head. It only sets the number of threads.
    """

    __slots__ = ("_code", "_dtype", "_function", "_load_work", "_lse_shape", "_out_shape", "_pair_work", "_sizes")

    def __init__(self, function: str, query: Tensor, value: Tensor, scale: float, pairs_per_head: int) -> None:
        batch, queries, heads, dim = query.shape
        _, keys, kv_heads, value_dim = value.shape
        self._function = function
        self._sizes = (batch, queries, keys, heads, kv_heads, dim, value_dim, scale)  # `PassArgs` begins with these.
        self._out_shape = (batch, queries, heads, value_dim)
        self._lse_shape = (batch, heads, queries)
        self._dtype = query.dtype
        self._code = _FLOAT32 if query.element_size() == 4 else _DTYPE_CODES[self._dtype]  # Hashing a dtype is slow.

        work_per_pair = batch * (dim + value_dim)
        loads = heads * queries + kv_heads * keys
        self._pair_work = work_per_pair * heads * pairs_per_head
        self._load_work = work_per_pair * loads * (_PAIRS_PER_READ if queries == 1 else _PAIRS_PER_LOAD)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, records: Records, float32_out: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Run a forward function, and return its output and LSE."""
        out = empty(self._out_shape, paddle.float32 if float32_out else self._dtype, _CPU)
        lse = empty(self._lse_shape, paddle.float32, _CPU)
        self._run(query, key, value, out, lse.data_ptr(), records, self._pair_work)
        return out, lse

    def output(self, query: Tensor, key: Tensor, value: Tensor, records: Records) -> Tensor:
        """Run a forward function, and return its output alone."""
        out = empty(self._out_shape, self._dtype, _CPU)
        self._run(query, key, value, out, _NULL, records, self._pair_work)
        return out

    def backward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        lse: Tensor,
        grad_out: Tensor,
        records: Records,
        float32_out: bool = False,
    ) -> Gradients:
        """Run a backward function, and return the gradients of the query, the key and the value."""
        dtype = paddle.float32 if float32_out else self._dtype
        code = _FLOAT32 if float32_out else self._code
        grad_query = empty(query.shape, dtype, _CPU)
        grad_key = empty(key.shape, dtype, _CPU)
        grad_value = empty(value.shape, dtype, _CPU)
        grad_args = _GRAD_ARGS.pack(
            grad_out.data_ptr(), _DTYPE_CODES[grad_out.dtype], *grad_out.strides,
            grad_query.data_ptr(), code, *grad_query.strides,
            grad_key.data_ptr(), code, *grad_key.strides,
            grad_value.data_ptr(), code, *grad_value.strides,
        )  # fmt: skip
        lse = lse.contiguous()
        self._run(query, key, value, out, lse.data_ptr(), (grad_args, *records), _BACKWARD_COST * self._pair_work)
        return Gradients(query=grad_query, key=grad_key, value=grad_value)

    def _run(
        self, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse_address: int, records: Records, pair_work: int
    ) -> None:
        """Choose the number of threads, and call the function with a `PassArgs` and then ``records``."""
        work = pair_work + self._load_work
        threads = 1 if work < 2 * _WORTH_A_THREAD else min(thread_count(), work // _WORTH_A_THREAD)
        # Only the main thread receives signals.
        interruptible = work > _WORTH_INTERRUPTING * threads and threading.current_thread() is threading.main_thread()
        interrupt = ctypes.c_int32() if interruptible else None

        code = self._code
        pass_args = _PASS_ARGS.pack(
            *self._sizes, threads,
            _NULL if interrupt is None else ctypes.addressof(interrupt),
            query.data_ptr(), code, *query.strides,
            key.data_ptr(), code, *key.strides,
            value.data_ptr(), code, *value.strides,
            out.data_ptr(), _FLOAT32 if out.element_size() == 4 else code, *out.strides,
            lse_address,
        )  # fmt: skip

        entry_point = getattr(kernel(code == _BFLOAT16), self._function)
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
