"""Small operations on Paddle tensors that every layer needs.

Paddle's operators are unreliable on empty tensors, which a rank without tokens or heads has. Several functions here
exist to go round them.
"""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from .paddle_compat import DType, Place, autocast_dtype, current_place, empty, full

P = ParamSpec("P")
T = TypeVar("T")

FLOAT_DTYPES = {paddle.float32: "float32", paddle.bfloat16: "bfloat16", paddle.float16: "float16"}
"""The dtypes that attention takes, with their names."""


def dtype_name(dtype: Any) -> str:
    """Return a name such as ``"float32"`` for a Paddle dtype, a NumPy dtype or a name."""
    return getattr(dtype, "__name__", str(dtype)).rpartition(".")[2]


def device_name(place: Place) -> str:
    """Return a name such as ``"cpu"`` or ``"npu:0"``. Unlike a place, it can be the key of a cache."""
    return str(place).removeprefix("Place(").rstrip(")")


def device_type(tensor: Tensor) -> str:
    """Return the kind of the tensor's device, such as ``"cpu"``, ``"gpu"`` or ``"npu"``."""
    place = tensor.place
    if place.is_cpu_place():
        return "cpu"
    if place.is_custom_place():
        return str(place.custom_device_type())
    return device_name(place).partition(":")[0]


def place_of(tensor: Tensor) -> Place:
    """Return the tensor's device. An empty one may claim the CPU wherever it came from, so it gets the current one."""
    return current_place() if 0 in tensor.shape else tensor.place


def on_device(array: NDArray[Any], place: Place) -> Tensor:
    """Return a copy of a host array, which must never be changed.

    An upload waits for the device, so the last few are kept, and equal arrays share one.
    """
    return _upload(array.tobytes(), array.dtype, array.shape, device_name(place))


@lru_cache(32)
def _upload(contents: bytes, dtype: np.dtype[Any], shape: tuple[int, ...], device: str) -> Tensor:
    return paddle.to_tensor(np.frombuffer(contents, dtype).reshape(shape), place=device)


def queue_upload(array: NDArray[Any], place: Place) -> Tensor:
    """Queue a copy to a GPU from pinned memory, which Paddle keeps until the copy is done. The host doesn't wait."""
    pinned = paddle.to_tensor(array, place=paddle.CUDAPinnedPlace())
    return pinned.cuda(place.gpu_device_id(), blocking=False)


def cast(tensor: Tensor, dtype: DType) -> Tensor:
    """Return ``tensor.astype(dtype)``, also for an empty tensor."""
    if tensor.dtype == dtype:
        return tensor
    return empty(tensor.shape, dtype, place_of(tensor)) if 0 in tensor.shape else tensor.astype(dtype)


def add(total: Tensor, part: Tensor) -> Tensor:
    """Return ``total + part``, also for empty tensors."""
    return total if 0 in total.shape else total + part


def with_batch_axis(tensor: Tensor) -> Tensor:
    """Return ``tensor.unsqueeze(0)``, whose gradient would wait for the device on an NPU."""
    # Reshape reads a size of 0 as "keep this axis".
    return tensor.unsqueeze(0) if 0 in tensor.shape else tensor.reshape([1, *tensor.shape])


def negated(tensor: Tensor) -> Tensor:
    """Return ``-tensor``, without Paddle's `scale` kernel, which an NPU compiles for each new shape."""
    return tensor * full([1], -1, tensor.dtype, tensor.place)


def masked_fill(values: Tensor, condition: Tensor, constant: float) -> Tensor:
    """Return ``values`` with ``constant`` wherever ``condition``, which broadcasts to their shape, is True."""
    return paddle.where(condition.expand(values.shape), _filled_like(values, constant), values)


def keep_where(values: Tensor, condition: Tensor, otherwise: float) -> Tensor:
    """Return ``values`` with ``otherwise`` wherever ``condition``, which broadcasts to their shape, is False."""
    return paddle.where(condition.expand(values.shape), values, _filled_like(values, otherwise))


def _filled_like(values: Tensor, constant: float) -> Tensor:
    # Given a number or a smaller tensor, paddle.where broadcasts with several more kernels.
    return full(values.shape, constant, values.dtype, values.place)


def without_autocast(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function so that its float32 arithmetic stays float32 under ``paddle.amp.auto_cast``."""

    @wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        if autocast_dtype() is None:
            return function(*args, **kwargs)
        with paddle.amp.auto_cast(enable=False):
            return function(*args, **kwargs)

    return wrapped
