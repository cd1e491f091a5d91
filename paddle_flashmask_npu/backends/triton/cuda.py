"""Compiling a launch, and starting it through the CUDA driver.

Triton's own launcher can't serve Paddle. It asks PyTorch for the device and the stream or, in recent releases without
PyTorch, uses the default stream, and the only way to change that is a global setting. So Triton only compiles here.
That also spares users the C compiler that its launcher needs.
"""

import ctypes
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int32, c_int64, c_uint, c_void_p
from functools import cache
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas, ptx_get_version
from triton.compiler import ASTSource

from .device import Launch

SCRATCH_POINTERS = 2
"""Triton gives every kernel these after its own arguments. Ours use no scratch, so they are null."""

TENSOR_MEMORY_COLUMNS = 512
"""What a program may take of Blackwell's tensor memory. The driver doesn't check this at a launch."""

_LIBRARY = "libcuda.so.1"
_SCALARS: dict[str, Any] = {"i32": c_int32, "i64": c_int64, "fp32": c_float}
_WARP_THREADS = 32

# The numbers that cuda.h gives these attributes.
_DEVICE_PROCESSORS = 16
_DEVICE_MAJOR = 75
_DEVICE_MINOR = 76
_DEVICE_MAX_SHARED_BYTES = 97
_FUNCTION_MAX_DYNAMIC_SHARED_BYTES = 8

_PROTOTYPES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuDriverGetVersion": [POINTER(c_int)],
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


class _LoadedKernel(NamedTuple):
    function: c_void_p
    threads: int
    shared_bytes: int


def compile_launch(launch: Launch, capability: int) -> Any:
    """Return Triton's compiled kernel for a launch. This needs no GPU, and Triton keeps the result on disk."""
    names = launch.kernel.arg_names
    arguments = launch.arguments
    signature = {name: arguments[name].type if name in arguments else "constexpr" for name in names}
    hints = {
        (names.index(name),): [["tt.divisibility", argument.multiple_of]]
        for name, argument in arguments.items()
        if argument.multiple_of > 1
    }
    return triton.compile(
        ASTSource(launch.kernel, signature, launch.constants, hints),
        target=GPUTarget("cuda", capability, _WARP_THREADS),
        options={
            "num_warps": launch.size.num_warps,
            "num_stages": launch.size.num_stages,
            "enable_fp_fusion": True,
            "maxnreg": 255,  # Without a figure, ptxas may give a crowded kernel 32 registers and spill all the rest.
            # This is the default. Naming it keeps the kernels of two assemblers apart in Triton's cache.
            "ptx_version": ptx_get_version(get_ptxas(capability).version),
        },
    )


@contextmanager
def assembler_for(driver_cuda: int, capability: int) -> Iterator[None]:
    """Make Triton assemble kernels that a driver for this major release of CUDA, such as 12, can load.

    Triton ships two assemblers, and takes the newer one for newer GPUs whatever the driver is.
    """
    knobs = triton.knobs.nvidia
    with knobs.scope():
        assembler_cuda, _ = get_ptxas(capability).version.split(".")
        if int(assembler_cuda) > driver_cuda:
            knobs.ptxas_blackwell = knobs.ptxas.path
        yield


class Gpu:
    """One GPU's primary context, which is the one that Paddle and PyTorch use, and the kernels loaded into it."""

    def __init__(self, ordinal: int) -> None:
        device = c_int()
        _call("cuInit", 0)
        _call("cuDeviceGet", byref(device), ordinal)
        self.capability = 10 * _device_attribute(device, _DEVICE_MAJOR) + _device_attribute(device, _DEVICE_MINOR)
        self.processors = _device_attribute(device, _DEVICE_PROCESSORS)
        driver_version = c_int()
        _call("cuDriverGetVersion", byref(driver_version))
        self._driver_cuda = driver_version.value // 1000
        self._shared_bytes = _device_attribute(device, _DEVICE_MAX_SHARED_BYTES)
        self._context = c_void_p()
        _call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        # A kernel is never unloaded, as a stream may still run it. Only a new kind of call adds one.
        self._loaded: dict[Hashable, _LoadedKernel] = {}

    def start(self, launch: Launch, stream: int) -> None:
        """Queue the kernel on a stream of this GPU, from any thread, and return at once."""
        arguments = launch.arguments.values()
        signature = tuple((argument.type, argument.multiple_of) for argument in arguments)
        variant = (launch.kernel, launch.size, tuple(launch.constants.values()), signature)

        # The driver takes an array that holds the address of each argument's value.
        values = [_SCALARS.get(argument.type, c_void_p)(argument.value) for argument in arguments]
        values += [c_void_p()] * SCRATCH_POINTERS
        addresses = (c_void_p * len(values))(*map(ctypes.addressof, values))

        with self._own_context():
            if variant not in self._loaded:
                self._loaded[variant] = self._load(launch)
            kernel = self._loaded[variant]
            grid = (launch.programs, 1, 1)
            block = (kernel.threads, 1, 1)
            _call("cuLaunchKernel", kernel.function, *grid, *block, kernel.shared_bytes, stream, addresses, None)

    def _load(self, launch: Launch) -> _LoadedKernel:
        """Compile a launch's kernel, and load it into the current context."""
        compiled = self._compile_to_fit(launch)
        module = c_void_p()
        function = c_void_p()
        try:
            _call("cuModuleLoadData", byref(module), compiled.asm["cubin"])
            _call("cuModuleGetFunction", byref(function), module, compiled.metadata.name.encode())
            _call("cuFuncSetAttribute", function, _FUNCTION_MAX_DYNAMIC_SHARED_BYTES, compiled.metadata.shared)
        except CudaError as error:
            raise CudaError(
                f"{error}, loading a kernel that Triton {triton.__version__} built for sm_{self.capability} with "
                f"{compiled.metadata.shared} bytes of shared memory, on a driver for CUDA {self._driver_cuda}. "
                "Triton needs one for CUDA 12 or later; backend='portable' doesn't"
            ) from None
        threads = _WARP_THREADS * compiled.metadata.num_warps
        return _LoadedKernel(function=function, threads=threads, shared_bytes=compiled.metadata.shared)

    def _compile_to_fit(self, launch: Launch) -> Any:
        """Compile with the deepest pipeline, up to the launch's own, that fits this GPU's shared and tensor memory.

        What a kernel needs varies with the GPU and with Triton's release. A shallower pipeline needs less.
        """
        for stages in range(launch.size.num_stages, 0, -1):
            size = launch.size._replace(num_stages=stages)
            with assembler_for(self._driver_cuda, self.capability):
                compiled = compile_launch(launch._replace(size=size), self.capability)
            tensor_columns = compiled.metadata.tmem_size or 0
            if compiled.metadata.shared <= self._shared_bytes and tensor_columns <= TENSOR_MEMORY_COLUMNS:
                return compiled
        raise CudaError(
            f"Triton {triton.__version__} built a kernel for sm_{self.capability} with {compiled.metadata.shared} "
            f"bytes of shared memory and {tensor_columns} columns of tensor memory, where this GPU has "
            f"{self._shared_bytes} and {TENSOR_MEMORY_COLUMNS}. Use backend='portable', or another release of Triton"
        )

    @contextmanager
    def _own_context(self) -> Iterator[None]:
        """Make this GPU's context the thread's. The thread may have none, or another GPU's, which it gets back."""
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent_v2", byref(c_void_p()))


@cache
def driver_problem() -> str | None:
    """Return why NVIDIA's driver can't be used, or None if it can."""
    try:
        _call("cuInit", 0)
    except (OSError, CudaError) as error:
        return f"NVIDIA's driver is not usable ({error})"
    return None


@cache
def _driver() -> ctypes.CDLL:
    """Load NVIDIA's driver, with the argument types of the functions that we call."""
    library = ctypes.CDLL(_LIBRARY)
    for name, argument_types in _PROTOTYPES.items():
        getattr(library, name).argtypes = argument_types
    return library


def _device_attribute(device: c_int, attribute: int) -> int:
    value = c_int()
    _call("cuDeviceGetAttribute", byref(value), attribute, device)
    return value.value


def _call(name: str, *arguments: Any) -> None:
    """Call a function of the driver, and raise `CudaError` if it fails."""
    if status := getattr(_driver(), name)(*arguments):
        text = c_char_p()
        _driver().cuGetErrorName(status, byref(text))
        raise CudaError(f"{name} failed with {(text.value or b'an unknown error').decode()} ({status})")
