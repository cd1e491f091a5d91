"""Compiling a launch, and starting it through the CUDA driver.

Triton's own launcher can't serve Paddle. It asks PyTorch for the device and the stream or, in recent releases without
PyTorch, uses the default stream, and the only way to change that is a global setting. So Triton only compiles here.
That also spares users the C compiler that its launcher needs.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int32, c_int64, c_uint, c_void_p
from functools import cache
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from .device import Launch

SCRATCH_POINTERS = 2
"""Triton gives every kernel these after its own arguments. Ours use no scratch, so they are null."""

_LIBRARY = "libcuda.so.1"
_SCALARS: dict[str, Any] = {"i32": c_int32, "i64": c_int64, "fp32": c_float}
_DEVICE_MAJOR, _DEVICE_MINOR, _DEVICE_MAX_SHARED_BYTES, _FUNCTION_MAX_DYNAMIC_SHARED_BYTES = 75, 76, 97, 8
_PROTOTYPES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuModuleLoadData": [POINTER(c_void_p), c_char_p],
    "cuModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)],
}


class CudaError(RuntimeError):
    """A call to the driver failed."""


def compile_launch(launch: Launch, capability: int) -> Any:
    """Triton's compiled kernel. This needs no GPU, and Triton keeps the result on disk."""
    names, arguments = launch.kernel.arg_names, launch.arguments
    signature = {name: arguments[name].type if name in arguments else "constexpr" for name in names}
    hints = {
        (names.index(name),): [["tt.divisibility", argument.multiple_of]]
        for name, argument in arguments.items()
        if argument.multiple_of > 1
    }
    return triton.compile(
        ASTSource(launch.kernel, signature, launch.constants, hints),
        target=GPUTarget("cuda", capability, 32),
        options={
            "num_warps": launch.size.warps,
            "num_stages": launch.size.stages,
            "enable_fp_fusion": True,
            "maxnreg": 255,  # Without a figure, ptxas may give a crowded kernel 32 registers and spill all the rest.
        },
    )


class Gpu:
    """One GPU's primary context, which is the one that Paddle and PyTorch use, and the kernels loaded into it."""

    def __init__(self, ordinal: int) -> None:
        device, major, minor, shared, self._context = c_int(), c_int(), c_int(), c_int(), c_void_p()
        _call("cuInit", 0)
        _call("cuDeviceGet", byref(device), ordinal)
        _call("cuDeviceGetAttribute", byref(major), _DEVICE_MAJOR, device)
        _call("cuDeviceGetAttribute", byref(minor), _DEVICE_MINOR, device)
        _call("cuDeviceGetAttribute", byref(shared), _DEVICE_MAX_SHARED_BYTES, device)
        _call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        self.capability, self._shared_bytes = 10 * major.value + minor.value, shared.value
        self._loaded: dict[Any, tuple[c_void_p, int, int]] = {}

    def start(self, launch: Launch, stream: int) -> None:
        """Queue the kernel on a stream of this GPU, from any thread, and return at once."""
        arguments = launch.arguments.values()
        variant = (launch.kernel, launch.size, *launch.constants.values(), *(argument[1:] for argument in arguments))
        values = [_SCALARS.get(argument.type, c_void_p)(argument.value) for argument in arguments]
        values += [c_void_p()] * SCRATCH_POINTERS
        addresses = (c_void_p * len(values))(*map(ctypes.addressof, values))
        with self._current():
            if variant not in self._loaded:
                self._loaded[variant] = self._load(launch)
            function, threads, shared = self._loaded[variant]
            _call("cuLaunchKernel", function, launch.programs, 1, 1, threads, 1, 1, shared, stream, addresses, None)

    def _load(self, launch: Launch) -> tuple[c_void_p, int, int]:
        """The function, its threads and its bytes of shared memory."""
        compiled, module, function = self._compile_to_fit(launch), c_void_p(), c_void_p()
        try:
            _call("cuModuleLoadData", byref(module), compiled.asm["cubin"])
            _call("cuModuleGetFunction", byref(function), module, compiled.metadata.name.encode())
            _call("cuFuncSetAttribute", function, _FUNCTION_MAX_DYNAMIC_SHARED_BYTES, compiled.metadata.shared)
        except CudaError as error:
            raise CudaError(
                f"{error}, loading a kernel that Triton {triton.__version__} built for sm_{self.capability} with "
                f"{compiled.metadata.shared} bytes of shared memory. If the driver is older than that Triton's CUDA, "
                "update it or install Triton 3.6; backend='portable' needs neither"
            ) from None
        return function, 32 * compiled.metadata.num_warps, compiled.metadata.shared

    def _compile_to_fit(self, launch: Launch) -> Any:
        """What a kernel needs varies with the GPU and with Triton's release. A shallower pipeline needs less."""
        for stages in range(launch.size.stages, 0, -1):
            compiled = compile_launch(launch._replace(size=launch.size._replace(stages=stages)), self.capability)
            if compiled.metadata.shared <= self._shared_bytes:
                break
        return compiled

    @contextmanager
    def _current(self) -> Iterator[None]:
        # The calling thread may have no context, or that of another GPU, which it must get back.
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent_v2", byref(c_void_p()))


@cache
def driver_problem() -> str | None:
    try:
        _call("cuInit", 0)
    except (OSError, CudaError) as error:
        return f"NVIDIA's driver is not usable ({error})"
    return None


@cache
def _driver() -> ctypes.CDLL:
    library = ctypes.CDLL(_LIBRARY)
    for name, argument_types in _PROTOTYPES.items():
        getattr(library, name).argtypes = argument_types
    return library


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        text = c_char_p()
        _driver().cuGetErrorName(status, byref(text))
        raise CudaError(f"{name} failed with {(text.value or b'an unknown error').decode()} ({status})")
