"""Small things about Paddle tensors that every layer needs."""

from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

P = ParamSpec("P")
T = TypeVar("T")

FLOAT_DTYPES = {paddle.float32: "float32", paddle.bfloat16: "bfloat16", paddle.float16: "float16"}

_amp = paddle.base.core._get_amp_attrs
_AMP_OFF = paddle.base.core.AmpLevel.O0


def dtype_name(dtype: Any) -> str:
    """``"float32"`` and so on, for Paddle's dtypes, NumPy's and names."""
    return getattr(dtype, "__name__", str(dtype)).rpartition(".")[2]


def device_type(tensor: Tensor) -> str:
    """``"cpu"``, ``"gpu"``, ``"npu"`` and so on."""
    place = tensor.place
    if place.is_cpu_place():
        return "cpu"
    if place.is_custom_place():
        return str(place.custom_device_type())
    return device_name(place).partition(":")[0]


# paddle.empty and paddle.full can only use the current device before Paddle 3.2, and take three times as long.
def empty(shape: Sequence[int], dtype: Any, place: Any) -> Tensor:
    return paddle._C_ops.empty(shape, dtype, place)


def full(shape: Sequence[int], value: float, dtype: Any, place: Any) -> Tensor:
    return paddle._C_ops.full(shape, float(value), dtype, place)


def on_device(array: NDArray[Any], place: Any) -> Tensor:
    """A copy, never to be changed, of a host array. An upload waits for the device, so equal arrays share one."""
    return _uploaded(array.tobytes(), array.dtype, array.shape, device_name(place))


def device_name(place: Any) -> str:
    """``"cpu"`` or ``"npu:0"``, which unlike a place can be the key of a cache."""
    return str(place).removeprefix("Place(").rstrip(")")


@lru_cache(32)
def _uploaded(contents: bytes, dtype: Any, shape: tuple[int, ...], device: str) -> Tensor:
    return paddle.to_tensor(np.frombuffer(contents, dtype).reshape(shape), place=device)


def autocast_dtype() -> Any:
    """The dtype that ``paddle.amp.auto_cast`` computes in right now, or None."""
    state = _amp()
    return None if state._amp_level == _AMP_OFF else getattr(paddle, state._amp_dtype)


def without_autocast(function: Callable[P, T]) -> Callable[P, T]:
    """Keep a function's float32 arithmetic in float32 under ``paddle.amp.auto_cast``."""

    @wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        if autocast_dtype() is None:
            return function(*args, **kwargs)
        with paddle.amp.auto_cast(enable=False):
            return function(*args, **kwargs)

    return wrapped
