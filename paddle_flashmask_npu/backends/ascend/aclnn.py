"""CANN's operator libraries, through ctypes. `launch` runs any aclnn operator on Paddle's current stream."""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import POINTER, byref, c_char_p, c_double, c_int32, c_int64, c_uint64, c_void_p
from functools import cache
from typing import Any, TypeAlias

import paddle
from paddle import Tensor

from ..._core.paddle_compat import empty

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
_FORMAT_NCHW, _FORMAT_ND = 0, 2

_INTS = POINTER(c_int64)
_RUNTIME = {
    # dims, rank, dtype, strides, offset, format, storage dims, storage rank, data
    "aclCreateTensor": (c_void_p, [_INTS, c_uint64, c_int32, _INTS, c_int64, c_int32, _INTS, c_uint64, c_void_p]),
    "aclCreateIntArray": (c_void_p, [_INTS, c_uint64]),
    "aclDestroyTensor": (c_int32, [c_void_p]),
    "aclDestroyIntArray": (c_int32, [c_void_p]),
    "aclGetRecentErrMsg": (c_char_p, []),
    "aclrtSetDevice": (c_int32, [c_int32]),
    "aclrtGetCurrentContext": (c_int32, [POINTER(c_void_p)]),
    "aclrtSetCurrentContext": (c_int32, [c_void_p]),
}

Argument: TypeAlias = Tensor | Sequence[int] | float | int | str | None
"""An ``aclTensor*``, an ``aclIntArray*``, a ``double``, an ``int64_t``, a ``char*``, or a null handle."""


def has(*operators: str) -> bool:
    """Whether this CANN has both halves of every one of these operators, which are named without ``aclnn``."""
    return all(_symbol(f"aclnn{name}{half}") is not None for name in operators for half in ("GetWorkspaceSize", ""))


@cache
def missing(*operators: str) -> str | None:
    """Why these operators can't be launched on this machine, or None if they can."""
    libraries, errors = _load()
    if not any(name in libraries for name in OPERATOR_LIBRARIES):
        return f"CANN's libopapi.so can't be loaded ({errors['libopapi.so']}); source CANN's set_env.sh first"
    absent = [name for name in _RUNTIME if _symbol(name) is None] + [f"aclnn{op}" for op in operators if not has(op)]
    return f"this CANN lacks {', '.join(absent)}" if absent else None


def launch(operator: str, place: Any, *arguments: Argument) -> None:
    """Queue ``aclnn<operator>`` on the current stream of the device at ``place``. It doesn't wait for the result.

    ``arguments`` are those of ``aclnn<operator>GetWorkspaceSize`` less the last two, and each one's Python type gives
    its C type (see `Argument`): pass ``1.0`` for a double and ``1`` for an integer. Outputs must be contiguous.

    The tensors and the workspace are held until the work is queued. From then on the stream's order protects them, as
    it does for Paddle's own kernels: whatever reuses their memory is queued later.
    """
    stream = paddle.device.current_stream(paddle.CustomPlace("npu", place.custom_device_id())).stream_base.raw_stream
    arguments = tuple(x.contiguous() if isinstance(x, Tensor) else x for x in arguments)
    # A thread has no context until it is given one, and backward may run on a thread of its own.
    _call("aclrtSetCurrentContext", _context(place.custom_device_id()))
    with ExitStack() as handles:
        size, executor = c_uint64(), c_void_p()
        converted = [_converted(argument, handles) for argument in arguments]
        _call(f"aclnn{operator}GetWorkspaceSize", *converted, byref(size), byref(executor))
        workspace = _workspace(size.value, place, executor)
        address = None if workspace is None else workspace.data_ptr()
        _call(f"aclnn{operator}", c_void_p(address), size, executor, c_void_p(stream))


def _workspace(size: int, place: Any, executor: c_void_p) -> Tensor | None:
    try:
        return empty([size], paddle.uint8, place) if size else None
    except BaseException:
        # A launch frees its executor, and this one will have none. Older releases can't free it otherwise.
        destroy = _symbol("aclDestroyAclOpExecutor")
        if destroy is not None:
            destroy(executor)
        raise


def _converted(argument: Argument, handles: ExitStack) -> Any:
    if argument is None:
        return c_void_p()
    if isinstance(argument, str):
        return c_char_p(argument.encode())
    if isinstance(argument, float):
        return c_double(argument)
    if isinstance(argument, int):
        return c_int64(argument)
    if isinstance(argument, Tensor):
        kind, handle = "Tensor", _tensor_handle(argument)
    elif isinstance(argument, Sequence):
        kind, handle = "IntArray", _symbol("aclCreateIntArray")(_ints(argument), len(argument))
    else:
        raise TypeError(f"an aclnn argument must be a tensor, a list or a Python scalar, got {type(argument).__name__}")
    if not handle:
        raise RuntimeError(f"aclCreate{kind} failed: {_recent_message()}")
    handles.callback(_call, f"aclDestroy{kind}", handle)
    return c_void_p(handle)


def _tensor_handle(tensor: Tensor) -> int | None:
    shape = list(tensor.shape)
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    dims, layout = _ints(shape), _FORMAT_NCHW if len(shape) == 4 else _FORMAT_ND  # As Paddle's own kernels do.
    return _symbol("aclCreateTensor")(
        dims, len(shape), _DTYPE_CODES[tensor.dtype], _ints(strides), 0, layout, dims, len(shape), tensor.data_ptr()
    )


def _ints(values: Sequence[Any]) -> Any:
    return (c_int64 * len(values))(*values)


@cache
def _context(device: int) -> c_void_p:
    """The device's default context, which is the one that paddle-custom-npu uses."""
    context = c_void_p()
    _call("aclrtSetDevice", device)
    _call("aclrtGetCurrentContext", byref(context))
    return context


def _call(name: str, *arguments: Any) -> None:
    function = _symbol(name)
    if function is None:
        raise RuntimeError(f"this CANN lacks {name}")
    status = function(*arguments)
    if status:
        raise RuntimeError(f"{name} failed with status {status}: {_recent_message()}")


def _recent_message() -> str:
    return (_symbol("aclGetRecentErrMsg")() or b"CANN gave no message").decode(errors="replace").strip()


@cache
def _symbol(name: str) -> Any:
    for library in _load()[0].values():
        if hasattr(library, name):
            function = getattr(library, name)
            if name in _RUNTIME:
                function.restype, function.argtypes = _RUNTIME[name]
            return function
    return None


@cache
def _load() -> tuple[dict[str, ctypes.CDLL], dict[str, str]]:
    """The libraries that load, and the loader's message for each of the others."""
    libraries, errors = {}, {}
    for name in _LIBRARIES:
        try:
            libraries[name] = ctypes.CDLL(name)
        except OSError as error:
            errors[name] = str(error)
    return libraries, errors
