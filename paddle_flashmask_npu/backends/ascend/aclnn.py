"""CANN's operator libraries, through ctypes. `launch` runs any aclnn operator on Paddle's current stream."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import POINTER, byref, c_char_p, c_double, c_float, c_int32, c_int64, c_uint64, c_void_p
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import paddle
from paddle import Tensor

from ..._core.paddle_compat import Place, empty
from .views import View, contiguous_strides

# In the order in which Paddle searches them. Newer releases keep attention in a library of its own.
OPERATOR_LIBRARIES = ("libcust_opapi.so", "libopapi.so", "libopapi_transformer.so")
_LIBRARIES = (*OPERATOR_LIBRARIES, "libnnopbase.so", "libascendcl.so")

_DTYPE_CODES = {
    paddle.float32: 0,
    paddle.float16: 1,
    paddle.int32: 3,
    paddle.uint8: 4,
    paddle.int64: 9,
    paddle.bool: 12,
    paddle.bfloat16: 27,
}
_FORMAT_NCHW = 0
_FORMAT_ND = 2

_INTS = POINTER(c_int64)
# The result type and the argument types of each runtime function that we call.
_RUNTIME = {
    # dims, rank, dtype, strides, offset, format, storage dims, storage rank, data
    "aclCreateTensor": (c_void_p, [_INTS, c_uint64, c_int32, _INTS, c_int64, c_int32, _INTS, c_uint64, c_void_p]),
    "aclCreateIntArray": (c_void_p, [_INTS, c_uint64]),
    "aclCreateScalar": (c_void_p, [c_void_p, c_int32]),
    "aclDestroyScalar": (c_int32, [c_void_p]),
    "aclDestroyTensor": (c_int32, [c_void_p]),
    "aclDestroyIntArray": (c_int32, [c_void_p]),
    "aclGetRecentErrMsg": (c_char_p, []),
    "aclrtSetDevice": (c_int32, [c_int32]),
    "aclrtGetCurrentContext": (c_int32, [POINTER(c_void_p)]),
    "aclrtSetCurrentContext": (c_int32, [c_void_p]),
}


@dataclass(frozen=True)
class Scalar:
    """A float32 number for an argument that is an ``aclScalar*``."""

    value: float


Argument: TypeAlias = Tensor | View | Scalar | Sequence[int] | float | int | str | None
"""An ``aclTensor*``, an ``aclScalar*``, an ``aclIntArray*``, a ``double``, an ``int64_t``, a ``char*``, or null."""


@lru_cache
def has(*operators: str) -> bool:
    """Return whether this CANN has both functions of each of these operators, which are named without ``aclnn``."""
    return all(_symbol(f"aclnn{name}{half}") is not None for name in operators for half in ("GetWorkspaceSize", ""))


@lru_cache
def missing(*operators: str) -> str | None:
    """Return why these operators can't be launched on this machine, or None if they can."""
    libraries, errors = _load()
    if not any(name in libraries for name in OPERATOR_LIBRARIES):
        return f"CANN's libopapi.so can't be loaded ({errors['libopapi.so']}); source CANN's set_env.sh first"
    absent = [name for name in _RUNTIME if _symbol(name) is None]
    absent += [f"aclnn{name}" for name in operators if not has(name)]
    return f"this CANN lacks {', '.join(absent)}" if absent else None


def launch(operator: str, place: Place, *arguments: Argument) -> None:
    """Queue ``aclnn<operator>`` on the current stream of the device at ``place``. It doesn't wait for the result.

    ``arguments`` are those of ``aclnn<operator>GetWorkspaceSize`` less the last two, and each one's Python type gives
    its C type (see `Argument`): pass ``1.0`` for a double and ``1`` for an integer.

    The tensors and the workspace are held until the work is queued. From then on the stream's order protects them, as
    it does for Paddle's own kernels: whatever reuses their memory is queued later.
    """
    with device_context(place.custom_device_id()), ExitStack() as handles:
        size = c_uint64()
        executor = c_void_p()
        converted = [_to_c_value(argument, handles) for argument in arguments]
        _call(f"aclnn{operator}GetWorkspaceSize", *converted, byref(size), byref(executor))
        workspace = _workspace(size.value, place, executor)
        address = None if workspace is None else workspace.data_ptr()
        _call(f"aclnn{operator}", c_void_p(address), size, executor, c_void_p(current_stream(place)))


def current_stream(place: Place) -> int:
    """Return the ``aclrtStream`` on which Paddle queues this device's work."""
    stream = paddle.device.current_stream(paddle.CustomPlace("npu", place.custom_device_id()))
    return int(stream.stream_base.raw_stream)


@contextmanager
def device_context(device: int) -> Iterator[None]:
    """Give this thread the device's context, and afterwards the one that it had.

    A thread has none until it is given one, and backward may run on a thread of its own. paddle-custom-npu remembers
    which device a thread is on, and would go on launching in a context that we left changed.
    """
    earlier = c_void_p()
    _symbol("aclrtGetCurrentContext")(byref(earlier))  # This fails, and leaves it null, if the thread has none.
    context = _context(device)
    if context.value == earlier.value:
        yield
        return
    _call("aclrtSetCurrentContext", context)
    try:
        yield
    finally:
        if earlier:
            _call("aclrtSetCurrentContext", earlier)


def _workspace(size: int, place: Place, executor: c_void_p) -> Tensor | None:
    """Allocate a launch's scratch memory, or return None if it needs none. If that fails, free the executor."""
    try:
        return empty([size], paddle.uint8, place) if size else None
    except BaseException:
        # A launch frees its executor, and this one will have none. Older releases can't free it otherwise.
        destroy = _symbol("aclDestroyAclOpExecutor")
        if destroy is not None:
            destroy(executor)
        raise


def _to_c_value(argument: Argument, handles: ExitStack) -> c_void_p | c_char_p | c_double | c_int64:
    """Convert an argument for ctypes. A tensor or a list becomes a handle, which ``handles`` frees when it closes."""
    if argument is None:
        return c_void_p()
    if isinstance(argument, str):
        return c_char_p(argument.encode())
    if isinstance(argument, float):
        return c_double(argument)
    if isinstance(argument, int):
        return c_int64(argument)
    if isinstance(argument, (Tensor, View)):
        kind = "Tensor"
        handle = _tensor_handle(View.of(argument))
    elif isinstance(argument, Scalar):
        kind = "Scalar"
        handle = _symbol("aclCreateScalar")(byref(c_float(argument.value)), _DTYPE_CODES[paddle.float32])
    elif isinstance(argument, Sequence):
        kind = "IntArray"
        handle = _symbol("aclCreateIntArray")(_int64_array(argument), len(argument))
    else:
        raise TypeError(f"an aclnn argument must be a tensor, a list or a Python scalar, got {type(argument).__name__}")
    if not handle:
        raise RuntimeError(f"aclCreate{kind} failed: {_recent_message()}")
    handles.callback(_call, f"aclDestroy{kind}", handle)
    return c_void_p(handle)


def _tensor_handle(view: View) -> int | None:
    """Describe a view to CANN. Return the ``aclTensor*``, or None if CANN fails to make one."""
    address = view.tensor.data_ptr()
    if view.is_contiguous:
        # To CANN this is a whole tensor, which it reads and writes where it lies.
        address += view.offset * view.tensor.element_size()
        view = View(tensor=view.tensor, shape=view.shape, strides=contiguous_strides(view.shape), offset=0)
        storage = view.shape
    else:
        storage = (View.of(view.tensor).extent,)
    rank = len(view.shape)
    layout = _FORMAT_NCHW if len(storage) == 4 else _FORMAT_ND  # As Paddle's own kernels do.
    elements = (_int64_array(view.shape), rank, _DTYPE_CODES[view.dtype], _int64_array(view.strides), view.offset)
    return _symbol("aclCreateTensor")(*elements, layout, _int64_array(storage), len(storage), address)


def _int64_array(values: Sequence[Any]) -> "ctypes.Array[c_int64]":
    return (c_int64 * len(values))(*values)


@lru_cache
def _context(device: int) -> c_void_p:
    """Return the device's default context, which is the one that paddle-custom-npu uses."""
    context = c_void_p()
    _call("aclrtSetDevice", device)
    _call("aclrtGetCurrentContext", byref(context))
    return context


def _call(name: str, *arguments: object) -> None:
    """Call one of CANN's functions, and raise with CANN's own message unless it returns 0."""
    function = _symbol(name)
    if function is None:
        raise RuntimeError(f"this CANN lacks {name}")
    status = function(*arguments)
    if status:
        raise RuntimeError(f"{name} failed with status {status}: {_recent_message()}")


def _recent_message() -> str:
    """Return CANN's description of this thread's last error."""
    return (_symbol("aclGetRecentErrMsg")() or b"CANN gave no message").decode(errors="replace").strip()


@lru_cache
def _symbol(name: str) -> Any:
    """Return the ctypes function of this name from the first of CANN's libraries that has it, or None."""
    for library in _load().loaded.values():
        if hasattr(library, name):
            function = getattr(library, name)
            if name in _RUNTIME:
                function.restype, function.argtypes = _RUNTIME[name]
            return function
    return None


class _Libraries(NamedTuple):
    loaded: dict[str, ctypes.CDLL]
    errors: dict[str, str]
    """The loader's message for each library that didn't load."""


@lru_cache
def _load() -> _Libraries:
    """Try to load each of CANN's libraries. No release has all of them."""
    libraries = _Libraries(loaded={}, errors={})
    for name in _LIBRARIES:
        try:
            libraries.loaded[name] = ctypes.CDLL(name)
        except OSError as error:
            libraries.errors[name] = str(error)
    return libraries
