"""What the passes need from a framework and a device: memory, and a way to start a kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from .tile_sizes import MAX_SIDE, TileSize, TileSizes

_ELEMENTS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "int32": "i32", "int8": "i8"}


class Array(NamedTuple):
    """Memory on a device."""

    address: int
    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]
    """In elements."""
    owner: Any = None
    """The framework's tensor, which keeps the memory alive."""


class Argument(NamedTuple):
    """A kernel's run-time argument, and what its compiled code may assume."""

    value: int | float
    type: str
    """As Triton writes it: ``i32``, ``fp32``, ``*bf16``."""
    multiple_of: int = 1


def pointer(array: Array) -> Argument:
    return Argument(array.address, f"*{_ELEMENTS[array.dtype]}", 1 if array.address % 16 else 16)


def stride(elements: int, *, within_tile: bool = False) -> Argument:
    """Offsets within a tile are the only ones in 32 bits, and only if they fit. Multiples of 8 allow wide loads."""
    narrow = within_tile and abs(elements) * MAX_SIDE < 2**31
    return Argument(elements, "i32" if narrow else "i64", 1 if elements % 8 else 8)


class Launch(NamedTuple):
    kernel: Any
    programs: int
    size: TileSize
    arguments: dict[str, Argument]
    """In the kernel's order."""
    constants: dict[str, int]


class Device(Protocol):
    """All its work goes on one stream, in order."""

    def __hash__(self) -> int:
        """Tables are kept for each device."""

    def tile_sizes(self, dim: int) -> TileSizes: ...

    def empty(self, shape: Sequence[int], dtype: str) -> Array:
        """Contiguous."""

    def upload(self, array: NDArray[Any]) -> Array:
        """Contiguous."""

    def start(self, launch: Launch) -> None: ...
