"""Passing data between Paddle and NumPy with as few copies as possible."""

import ctypes
import mmap
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle

from .checks import integer_array
from .tensors import dtype_name, empty

_HUGE_PAGE = 2**21


def require_tensor(name: str, value: Any, min_axes: int) -> None:
    if not isinstance(value, paddle.Tensor):
        raise TypeError(f"{name} must be a paddle.Tensor, got {type(value).__name__}; use paddle.to_tensor")
    if value.ndim < min_axes:
        raise ValueError(f"{name} must have {min_axes} or more axes, got shape {list(value.shape)}")


def in_host_memory(value: Any) -> bool:
    # A distributed tensor has the shape of the whole, and the memory of one shard.
    return isinstance(value, paddle.Tensor) and value.place.is_cpu_place() and not value.is_dist()


def host_view(tensor: paddle.Tensor) -> np.ndarray:
    """A CPU tensor's memory as an array. bfloat16 shows as uint16, as it does in ``Tensor.numpy``."""
    dtype = np.dtype(dtype_name(tensor.dtype).replace("bfloat16", "uint16"))
    if 0 in tensor.shape:
        return np.empty(tensor.shape, dtype)
    if not tensor.is_contiguous():
        tensor = tensor.contiguous()
    interface = {"version": 3, "shape": tuple(tensor.shape), "typestr": dtype.str, "data": (tensor.data_ptr(), False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, keep_alive=tensor))


def allocate(shape: Sequence[int], dtype: Any) -> tuple[paddle.Tensor, np.ndarray]:
    """An unfilled CPU tensor, and an array through which to fill it."""
    tensor = empty(shape, dtype, paddle.CPUPlace())
    if paddle.io.get_worker_info() is not None:
        _survive_the_workers_queue(tensor)
    array = host_view(tensor)
    if array.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        # Page faults cost more than the copy itself. NumPy gives this hint for its own arrays; Paddle does not.
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(array.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
    return tensor, array


def take_on_host(source: paddle.Tensor, positions: np.ndarray, axis: int) -> paddle.Tensor:
    """A position past the end takes the last entry. Unlike the default, that mode writes straight to ``out``."""
    result, array = allocate([*source.shape[:axis], len(positions), *source.shape[axis + 1 :]], source.dtype)
    host_view(source).take(positions, axis, out=array, mode="clip")
    return result


def integers(name: str, value: Any) -> np.ndarray:
    """As `integer_array`, but a CPU tensor is read in place."""
    if in_host_memory(value) and value.dtype in (paddle.int32, paddle.int64):
        return host_view(value)
    return integer_array(name, value)


def tensor_beside(neighbour: Any, *parts: np.ndarray, axis: int = 0) -> paddle.Tensor:
    """Join arrays into a tensor on the device of ``neighbour``, or on the default device if that is not a tensor."""
    place = neighbour.place if isinstance(neighbour, paddle.Tensor) else None
    if place.is_cpu_place() if place is not None else paddle.get_device() == "cpu":
        return host_tensor(*parts, axis=axis)
    return paddle.to_tensor(np.concatenate(parts, axis), place=place)


def host_tensor(*parts: np.ndarray, axis: int = 0) -> paddle.Tensor:
    """Join arrays straight into a CPU tensor."""
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    tensor, array = allocate(shape, getattr(paddle, parts[0].dtype.name))
    np.concatenate(parts, axis, out=array)
    return tensor


def _survive_the_workers_queue(tensor: paddle.Tensor) -> None:
    """A DataLoader worker queues ``tensor.get_tensor()``, which owns nothing, and drops the tensor. If the queue's
    thread is late, it reads freed memory and the worker dies. So have that method return a co-owner."""
    owner = paddle.base.core.DenseTensor()
    owner._share_data_with(tensor.get_tensor())
    tensor.get_tensor = lambda: owner
