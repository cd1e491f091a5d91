"""The backend's functions, for Paddle's GPU tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import paddle
from numpy.typing import NDArray
from paddle import Tensor

from ..._core.paddle_compat import empty
from ..._core.tensors import FLOAT_DTYPES
from .. import selfcheck
from ..contract import AttentionParams, Gradients
from . import cuda, first_use, passes
from .device import Array, Launch
from .tables import Pattern
from .tile_sizes import MAX_DIM, TileSizes, cuda_tile_sizes


class _PaddleDevice:
    """Memory from Paddle's allocator, and launches on Paddle's current stream, so that its ordering holds for both."""

    def __init__(self, place: Any) -> None:
        self._place, self.gpu = place, _gpu(place)

    def tile_sizes(self, dim: int) -> TileSizes:
        return cuda_tile_sizes(self.gpu.capability, dim)

    def empty(self, shape: Sequence[int], dtype: str) -> Array:
        return _array(empty(list(shape), getattr(paddle, dtype), self._place), dtype)

    def upload(self, array: NDArray[Any]) -> Array:
        return _array(paddle.to_tensor(array, place=self._place).contiguous(), array.dtype.name)

    def start(self, launch: Launch) -> None:
        self.gpu.start(launch, _current_stream(self._place))


_devices: dict[str, _PaddleDevice] = {}


def refusal(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> str | None:
    if _device(query.place).gpu.capability < 80:
        return "it needs a GPU of compute capability 8.0 or higher"
    if query.dtype == paddle.float32:
        return "it takes bfloat16 and float16, not float32"
    if max(query.shape[3], value.shape[3]) > MAX_DIM:
        return f"it takes head dims up to {MAX_DIM}"
    if params.bias is not None:
        return "it takes no bias"
    return None


def forward(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, *, float32_out: bool = False
) -> tuple[Tensor, Tensor]:
    _check_at_first_use(query, value, params, float32_out)
    return _forward(query, key, value, params, float32_out=float32_out)


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    params: AttentionParams,
    *,
    float32_out: bool = False,
) -> Gradients:
    _check_at_first_use(query, value, params, float32_out)
    return _backward(query, key, value, out, lse, grad_out, params, float32_out=float32_out)


def _forward(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, *, float32_out: bool
) -> tuple[Tensor, Tensor]:
    q, k, v = map(_tokens, (query, key, value))
    out, lse = passes.forward(_device(query.place), q, k, v, _terms(params), float32_out=float32_out)
    return out.owner, lse.owner


def _backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    params: AttentionParams,
    *,
    float32_out: bool,
) -> Gradients:
    q, k, v, o, d_out = map(_tokens, (query, key, value, out, grad_out))
    row_lse = _array(lse.contiguous(), "float32")
    grads = passes.backward(_device(query.place), q, k, v, o, row_lse, d_out, _terms(params), float32_out=float32_out)
    return Gradients(*(grad.owner for grad in grads))


def _check_at_first_use(query: Tensor, value: Tensor, params: AttentionParams, float32_out: bool) -> None:
    kind, place = first_use.kind_of(query, value, params, float32_out), query.place

    def check() -> str | None:
        ours = selfcheck.Passes(
            functools.partial(_forward, float32_out=float32_out), functools.partial(_backward, float32_out=float32_out)
        )
        example = first_use.example(kind, place)
        return selfcheck.mismatch(ours, example, query.dtype, place, dim=kind.dim, value_dim=kind.value_dim)

    selfcheck.require(f"The triton backend, for {kind},", place, check)


def _device(place: Any) -> _PaddleDevice:
    name = str(place)  # A place isn't hashable by value.
    return _devices[name] if name in _devices else _devices.setdefault(name, _PaddleDevice(place))


def _gpu(place: Any) -> cuda.Gpu:
    return cuda.Gpu(place.gpu_device_id())


def _current_stream(place: Any) -> int:
    # A tensor's place is not of the type that current_stream takes.
    return int(paddle.device.current_stream(paddle.CUDAPlace(place.gpu_device_id())).stream_base.cuda_stream)


def _terms(params: AttentionParams) -> passes.Terms:
    slopes, dropout = params.alibi_slopes, params.dropout
    return passes.Terms(
        Pattern(params.mask, params.positions, params.block_mask),
        params.scale,
        params.softcap,
        None if slopes is None else _array(slopes, "float32"),
        params.alibi_sqrt,
        None if dropout is None else passes.DropoutCodes(dropout.probability, dropout.threshold, *dropout.keys),
        params.first_head,
    )


def _tokens(tensor: Tensor) -> Array:
    """In place, unless a token's features don't lie side by side."""
    return _array(tensor if tensor.strides[3] == 1 else tensor.contiguous(), FLOAT_DTYPES[tensor.dtype])


def _array(tensor: Tensor, dtype: str) -> Array:
    return Array(tensor.data_ptr(), dtype, tensor.shape, tensor.strides, tensor)
