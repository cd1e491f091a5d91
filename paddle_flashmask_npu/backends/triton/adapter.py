"""Runs the framework-free `passes` on Paddle's GPU tensors."""

from collections.abc import Sequence
from typing import Any

import paddle
from numpy.typing import NDArray
from paddle import Tensor

from ..._core.cache import LruCache
from ..._core.paddle_compat import Place, current_cuda_stream, empty
from ..._core.tensors import FLOAT_DTYPES
from ..contract import AttentionParams, Gradients
from . import cuda, passes
from .device import Array, Launch
from .tables import Pattern
from .tile_sizes import TileSizes, cuda_tile_sizes

_devices = LruCache(64)  # More GPUs than one process sees, so that no kernel is loaded twice.


class PaddleDevice:
    """A `device.Device` that uses Paddle's allocator and Paddle's current stream, so that Paddle's ordering holds."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self.gpu = _open_gpu(place)

    def tile_sizes(self, dim: int) -> TileSizes:
        return cuda_tile_sizes(self.gpu.capability, dim)

    def empty(self, shape: Sequence[int], dtype: str) -> Array:
        return _as_array(empty(list(shape), getattr(paddle, dtype), self._place), dtype)

    def upload(self, array: NDArray[Any]) -> Array:
        return _as_array(paddle.to_tensor(array, place=self._place).contiguous(), array.dtype.name)

    def start(self, launch: Launch) -> None:
        self.gpu.start(launch, current_cuda_stream(self._place))


def device_of(place: Place) -> PaddleDevice:
    """Return the one `PaddleDevice` of a place."""
    return _devices.get(str(place), lambda: PaddleDevice(place))  # A place isn't hashable by value.


def forward(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, *, float32_out: bool
) -> tuple[Tensor, Tensor]:
    """Launch the forward kernel, with no check at first use, and return the output and the LSE."""
    q, k, v = map(_token_array, (query, key, value))
    out, lse = passes.forward(device_of(query.place), q, k, v, _kernel_params(params), float32_out=float32_out)
    return out.owner, lse.owner


def backward(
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
    """Launch the two backward kernels, with no check at first use, and return the gradients."""
    grad_query, grad_key, grad_value = passes.backward(
        device_of(query.place),
        query=_token_array(query),
        key=_token_array(key),
        value=_token_array(value),
        out=_token_array(out),
        lse=_as_array(lse.contiguous(), "float32"),
        grad_out=_token_array(grad_out),
        params=_kernel_params(params),
        float32_out=float32_out,
    )
    return Gradients(query=grad_query.owner, key=grad_key.owner, value=grad_value.owner)


def _open_gpu(place: Place) -> cuda.Gpu:
    return cuda.Gpu(place.gpu_device_id())


def _kernel_params(params: AttentionParams) -> passes.KernelParams:
    """Return a call's parameters without Paddle's types."""
    dropout = None
    if params.dropout is not None:
        row_key, column_key = params.dropout.keys
        dropout = passes.DropoutCodes(
            probability=params.dropout.probability,
            threshold=params.dropout.threshold,
            row_key=row_key,
            column_key=column_key,
        )
    return passes.KernelParams(
        pattern=Pattern(mask=params.mask, positions=params.positions, block_mask=params.block_mask),
        scale=params.scale,
        softcap=params.softcap,
        alibi_slopes=None if params.alibi_slopes is None else _as_array(params.alibi_slopes, "float32"),
        alibi_sqrt=params.alibi_sqrt,
        dropout=dropout,
        first_head=params.first_head,
    )


def _token_array(tensor: Tensor) -> Array:
    """Describe a ``[batch, tokens, heads, dim]`` tensor for the kernels. It is copied unless its last stride is 1."""
    if tensor.strides[3] != 1:
        tensor = tensor.contiguous()
    return _as_array(tensor, FLOAT_DTYPES[tensor.dtype])


def _as_array(tensor: Tensor, dtype: str) -> Array:
    return Array(address=tensor.data_ptr(), dtype=dtype, shape=tensor.shape, strides=tensor.strides, owner=tensor)
