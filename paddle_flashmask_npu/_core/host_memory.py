"""Passing data between Paddle and NumPy with as few copies as possible."""

import ctypes
import mmap
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle

from .checks import integer_array
from .paddle_compat import DType, empty, memory_owner
from .tensors import dtype_name

_HUGE_PAGE = 2**21


def require_tensor(name: str, value: Any, min_axes: int) -> None:
    """Raise unless the argument called ``name`` is a Paddle tensor with at least ``min_axes`` axes."""
    if not isinstance(value, paddle.Tensor):
        raise TypeError(f"{name} must be a paddle.Tensor, got {type(value).__name__}; use paddle.to_tensor")
    if value.ndim < min_axes:
        raise ValueError(f"{name} must have {min_axes} or more axes, got shape {list(value.shape)}")


def in_host_memory(value: Any) -> bool:
    """Return whether ``value`` is a tensor whose memory NumPy can read in place."""
    # A distributed tensor has the shape of the whole, and the memory of one shard.
    return isinstance(value, paddle.Tensor) and value.place.is_cpu_place() and not value.is_dist()


def host_view(tensor: paddle.Tensor) -> np.ndarray:
    """Return a CPU tensor's memory as an array. bfloat16 shows as uint16, as it does in ``Tensor.numpy``."""
    dtype = np.dtype(dtype_name(tensor.dtype).replace("bfloat16", "uint16"))
    if 0 in tensor.shape:
        return np.empty(tensor.shape, dtype)
    if not tensor.is_contiguous():
        tensor = tensor.contiguous()
    interface = {"version": 3, "shape": tuple(tensor.shape), "typestr": dtype.str, "data": (tensor.data_ptr(), False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, keep_alive=tensor))


def allocate(shape: Sequence[int], dtype: DType) -> tuple[paddle.Tensor, np.ndarray]:
    """Return an unfilled CPU tensor, and an array through which to fill it."""
    tensor = empty(shape, dtype, paddle.CPUPlace())
    if paddle.io.get_worker_info() is not None:
        _survive_the_workers_queue(tensor)
    array = host_view(tensor)
    if array.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        # Page faults cost more than the copy itself. NumPy gives this hint for its own arrays; Paddle does not.
        to_next_page = -tensor.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(tensor.data_ptr() + to_next_page)
        size = ctypes.c_size_t(array.nbytes - to_next_page)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
    return tensor, array


def take_on_host(source: paddle.Tensor, positions: np.ndarray, axis: int) -> paddle.Tensor:
    """Return ``source.take(positions, axis)`` for a CPU tensor. A position past the end takes the last entry."""
    shape = list(source.shape)
    shape[axis] = len(positions)
    result, array = allocate(shape, source.dtype)
    # Unlike NumPy's default mode, "clip" writes straight to `out`.
    host_view(source).take(positions, axis, out=array, mode="clip")
    return result


def integers(name: str, value: Any) -> np.ndarray:
    """Return the argument called ``name`` as an int32 or int64 array. A CPU tensor is read in place."""
    if in_host_memory(value) and value.dtype in (paddle.int32, paddle.int64):
        return host_view(value)
    return integer_array(name, value)


def tensor_beside(neighbour: Any, *parts: np.ndarray, axis: int = 0) -> paddle.Tensor:
    """Join arrays into a tensor on the device of ``neighbour``, or on the default device if that is not a tensor."""
    place = neighbour.place if isinstance(neighbour, paddle.Tensor) else None
    on_cpu = paddle.get_device() == "cpu" if place is None else place.is_cpu_place()
    if on_cpu:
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
    """Keep the tensor's memory alive on its way out of a DataLoader worker.

    A worker queues ``tensor.get_tensor()``, which owns nothing, and drops the tensor. If the queue's thread is late,
    it reads freed memory and the worker dies. So that method is made to return an owner.
    """
    owner = memory_owner(tensor)
    tensor.get_tensor = lambda: owner
