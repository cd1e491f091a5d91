"""What the passes need from a framework and a device: memory, and a way to start a kernel."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..._core.arrays import ceil_div
from .tile_sizes import MAX_SIDE, TileSize, TileSizes

_TRITON_TYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "int32": "i32", "int8": "i8"}
_ALIGNMENT = 128


class Array(NamedTuple):
    """An array in a device's memory."""

    address: int
    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]
    """These count elements, not bytes."""
    owner: Any = None
    """The framework's tensor, which keeps the memory alive."""


class Argument(NamedTuple):
    """A kernel's run-time argument, and what its compiled code may assume."""

    value: int | float
    type: str
    """The type as Triton writes it: ``i32``, ``fp32``, ``*bf16``."""
    multiple_of: int = 1
    """The compiler is promised that the value is a multiple of this."""


def pointer(array: Array) -> Argument:
    """Return an array's address as an argument. An address that is a multiple of 16 allows wide loads."""
    aligned = array.address % 16 == 0
    return Argument(value=array.address, type=f"*{_TRITON_TYPES[array.dtype]}", multiple_of=16 if aligned else 1)


def stride(elements: int, *, within_tile: bool = False) -> Argument:
    """Return a stride as an argument. A stride that is a multiple of 8 allows wide loads.

    Strides take 64 bits. One that steps between the tokens of a tile takes only 32, if the offsets within a tile fit.
    """
    fits_32_bits = within_tile and abs(elements) * MAX_SIDE < 2**31
    return Argument(value=elements, type="i32" if fits_32_bits else "i64", multiple_of=1 if elements % 8 else 8)


class Launch(NamedTuple):
    """All that it takes to compile a kernel and to start it once."""

    kernel: Any
    """A function under ``triton.jit``."""
    programs: int
    """The size of the grid, which has one axis."""
    size: TileSize
    arguments: dict[str, Argument]
    """The run-time arguments, in the kernel's order."""
    constants: dict[str, int]
    """The ``tl.constexpr`` arguments."""


class Device(Protocol):
    """A device as the passes see it. All its work goes on one stream, in order."""

    @property
    def processors(self) -> int:
        """The number of programs that run side by side, which on a GPU is that of its SMs."""

    def __hash__(self) -> int:
        """A device is a key of the caches that hold its uploaded tables."""

    def tile_sizes(self, dim: int) -> TileSizes:
        """Return each kernel's tile size, given the larger of the key's and the value's head dim."""

    def empty(self, shape: Sequence[int], dtype: str) -> Array:
        """Return a new contiguous array that is not filled."""

    def upload(self, array: NDArray[Any]) -> Array:
        """Queue a contiguous copy of a host array, and return it without waiting for the stream."""

    def start(self, launch: Launch) -> None:
        """Queue a kernel, and return without waiting for it."""


def upload_together(device: Device, tables: Mapping[str, NDArray[Any]]) -> dict[str, Array]:
    """Copy int32 and int8 arrays to the device in one upload, and return each by its name. Each is aligned."""
    slots = [ceil_div(table.nbytes, _ALIGNMENT) * _ALIGNMENT for table in tables.values()]
    offsets = np.cumsum([0, *slots]).tolist()
    packed = np.zeros(offsets[-1], np.int8)
    views = {}
    for (name, table), offset in zip(tables.items(), offsets, strict=False):
        views[name] = packed[offset : offset + table.nbytes].view(table.dtype).reshape(table.shape)
        views[name][...] = table
    uploaded = device.upload(packed)
    return {
        name: Array(
            address=uploaded.address + offset,
            dtype=view.dtype.name,
            shape=view.shape,
            strides=[step // view.itemsize for step in view.strides],
            owner=uploaded.owner,
        )
        for (name, view), offset in zip(views.items(), offsets, strict=False)
    }
