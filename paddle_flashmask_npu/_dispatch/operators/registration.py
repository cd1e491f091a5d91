"""Giving each of Paddle's attention operators our kernel, where it has none."""

import ctypes
import os
from ctypes import POINTER, c_char, c_char_p, c_int32, c_size_t, c_void_p
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import paddle

from ..._core.paddle_compat import add_missing_flags, default_place, dynamic_mode, has_kernel, set_frame_translator
from ..._core.tensors import FLOAT_DTYPES, place_of, without_autocast
from .plugin_api import KernelArguments, PluginApi, UnknownPaddleError
from .signatures import OPERATORS, Operator

_MESSAGE_BYTES = 2048

# Paddle's error codes that it turns back into these Python exceptions.
_ERROR_CODES: dict[type, int] = {ValueError: 1, MemoryError: 5, TypeError: 13}
_RUNTIME_ERROR_CODE = 6


# These three records and the handler's type are those of bridge.cpp.
class _Outcome(ctypes.Structure):
    _fields_ = (("code", c_int32), ("message", c_char * _MESSAGE_BYTES))


class _Entry(ctypes.Structure):
    _fields_ = (("from_context", c_void_p), ("from_arguments", c_void_p))


class _ErrorClass(ctypes.Structure):
    _fields_ = (("construct", c_void_p), ("destroy", c_void_p), ("type", c_void_p))


_Handler = ctypes.CFUNCTYPE(None, c_void_p, POINTER(c_void_p), POINTER(_Outcome))

_handlers: list[Any] = []
"""Paddle may call these for as long as the process lives."""


@cache
def register_kernels() -> None:
    """Register the kernels for the CPU and each custom device, and add the flags that Paddle's functions read.

    Raises:
        RuntimeError: If ``bridge.cpp`` was not compiled, or this Paddle is not one that we know. Nothing has changed.
    """
    with dynamic_mode():  # Its checks need real tensors, and a static graph may be being built.
        api = PluginApi()
    bridge = _load_bridge(api)
    for operator in OPERATORS:
        if operator.required and not api.has_operator(operator):
            raise UnknownPaddleError(f"its {operator.name} takes other arguments")
    entries = {
        operator: _entry(bridge, api, number, operator)
        for number, operator in enumerate(OPERATORS)
        if api.has_operator(operator)
    }

    add_missing_flags(
        {
            "FLAGS_flash_attn_version": int(os.environ.get("FLAGS_flash_attn_version", "2")),  # noqa: SIM112
            "FLAGS_cudnn_deterministic": False,
        }
    )
    devices = ["CPU", *(paddle.device.get_all_custom_device_type() or [])]
    for operator, entry in entries.items():
        for device in devices:
            for dtype in FLOAT_DTYPES.values():
                if not has_kernel(operator.name, device, dtype):
                    api.register(operator, device, dtype, entry.from_context, entry.from_arguments)


def _load_bridge(api: PluginApi) -> ctypes.CDLL:
    """Return the compiled ``bridge.cpp``, ready to throw Paddle's own kind of exception."""
    spec = find_spec(f"{__package__}._bridge")
    if spec is None:
        # Python alone could serve as a kernel, but an error in it would be lost, and its outputs left unset.
        raise RuntimeError(
            "install() needs a small C++ library that was not compiled with this package; install a C++17 compiler "
            "such as g++, then reinstall the package. paddle_flashmask_npu.flashmask_attention works without it"
        )
    bridge = ctypes.CDLL(spec.origin)
    error_class = _ErrorClass(
        construct=api.address_of("_ZN6common7enforce13EnforceNotMetC1ERKNS_12ErrorSummaryEPKci"),
        destroy=api.address_of("_ZN6common7enforce13EnforceNotMetD1Ev"),
        type=api.address_of("_ZTIN6common7enforce13EnforceNotMetE"),
    )
    bridge.flashmask_set_error_class(ctypes.byref(error_class))
    bridge.flashmask_entry.restype = _Entry
    bridge.flashmask_entry.argtypes = (c_size_t, c_char_p, _Handler)
    return bridge


def _entry(bridge: ctypes.CDLL, api: PluginApi, number: int, operator: Operator) -> _Entry:
    """Return the C functions that run the kernel of ``OPERATORS[number]``."""
    handler = _Handler(partial(_handle_call, api, operator))
    _handlers.append(handler)
    signature = operator.inputs + operator.attributes + operator.outputs
    entry = bridge.flashmask_entry(number, signature.encode(), handler)
    if not entry.from_context:
        raise RuntimeError("this package's C++ library was built from another version of it; reinstall the package")
    return entry


def _handle_call(api: PluginApi, operator: Operator, context: int | None, addresses: Any, outcome: Any) -> None:
    """Serve one call from Paddle, and report to ``bridge.cpp`` how it ended."""
    # Without this, to_static would try to translate the kernel's own Python.
    translator = set_frame_translator(None)
    try:
        if context is None:
            _run_kernel(api, operator, api.arguments_at(operator, addresses))
        else:
            _run_kernel(api, operator, api.arguments_in_context(operator, context))
        outcome.contents.code = 0
    except BaseException as error:
        message = f"{operator.name}, run by paddle_flashmask_npu: {type(error).__name__}: {error}"
        outcome.contents.message = message.encode("ascii", "backslashreplace")[: _MESSAGE_BYTES - 1]
        outcome.contents.code = _ERROR_CODES.get(type(error), _RUNTIME_ERROR_CODE)
    finally:
        set_frame_translator(translator)


@without_autocast  # Paddle has cast the inputs already.
def _run_kernel(api: PluginApi, operator: Operator, arguments: KernelArguments) -> None:
    with dynamic_mode():
        inputs = [api.tensor_at(address) for address in arguments.inputs]
        with default_place(place_of(inputs[0])):
            outputs = operator.kernel(*inputs, *arguments.attributes)
            for address, output in zip(arguments.outputs, outputs, strict=True):
                api.set_output(address, output)
