"""Runs the framework-free `passes` on Paddle's GPU tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import paddle
from numpy.typing import NDArray
from paddle import Tensor

from ..._core.cache import LruCache
from ..._core.paddle_compat import Place, current_cuda_stream, empty
from ..._core.tensors import FLOAT_DTYPES, queue_upload
from ..contract import AttentionParams, Gradients
from ..distant_rows import AlibiOrigins
from . import cuda, passes
from .device import Array, Launch
from .tables import Pattern
from .tile_sizes import TileSizes, cuda_tile_sizes

_gpus = LruCache(64)  # More GPUs than one process sees, so that no kernel is loaded twice.


@dataclass(frozen=True)
class PaddleDevice:
    """A `device.Device` that uses Paddle's allocator and one of Paddle's streams, so that Paddle's ordering holds.

    Each stream counts as a device, because a table is only sure to have arrived on the stream that copied it.
    """

    gpu: cuda.Gpu
    stream: int
    place: Place = field(compare=False)

    @property
    def processors(self) -> int:
        return self.gpu.processors

    def tile_sizes(self, dim: int) -> TileSizes:
        return cuda_tile_sizes(self.gpu.capability, dim)

    def empty(self, shape: Sequence[int], dtype: str) -> Array:
        return _as_array(empty(list(shape), getattr(paddle, dtype), self.place), dtype)

    def upload(self, array: NDArray[Any]) -> Array:
        return _as_array(queue_upload(array, self.place), array.dtype.name)

    def start(self, launch: Launch) -> None:
        self.gpu.start(launch, self.stream)


def device_of(place: Place) -> PaddleDevice:
    """Return the device for a place and Paddle's current stream there."""
    gpu = _gpus.get(str(place), lambda: _open_gpu(place))  # A place isn't hashable by value.
    return PaddleDevice(gpu=gpu, stream=current_cuda_stream(place), place=place)


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    params: AttentionParams,
    float32_out: bool,
    origins: AlibiOrigins | None = None,
) -> tuple[Tensor, Tensor]:
    """Launch the forward kernel, with no check at first use, and return the output and the LSE."""
    q, k, v = map(_token_array, (query, key, value))
    out, lse = passes.forward(device_of(query.place), q, k, v, _kernel_params(params, origins), float32_out=float32_out)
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
    origins: AlibiOrigins | None = None,
    split_groups: bool = True,
) -> Gradients:
    """Launch the backward kernels, with no check at first use, and return the gradients."""
    grad_query, grad_key, grad_value = passes.backward(
        device_of(query.place),
        query=_token_array(query),
        key=_token_array(key),
        value=_token_array(value),
        out=_token_array(out),
        lse=_as_array(lse.contiguous(), "float32"),
        grad_out=_token_array(grad_out),
        params=_kernel_params(params, origins),
        float32_out=float32_out,
        split_groups=split_groups,
    )
    return Gradients(query=grad_query.owner, key=grad_key.owner, value=grad_value.owner)


def _open_gpu(place: Place) -> cuda.Gpu:
    return cuda.Gpu(place.gpu_device_id())


def _kernel_params(params: AttentionParams, origins: AlibiOrigins | None) -> passes.KernelParams:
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
        alibi_origins=None if origins is None else _as_array(origins.distances, "int32"),
    )


def _token_array(tensor: Tensor) -> Array:
    """Describe a ``[batch, tokens, heads, dim]`` tensor for the kernels. It is copied unless its last stride is 1."""
    if tensor.strides[3] != 1:
        tensor = tensor.contiguous()
    return _as_array(tensor, FLOAT_DTYPES[tensor.dtype])


def _as_array(tensor: Tensor, dtype: str) -> Array:
    return Array(address=tensor.data_ptr(), dtype=dtype, shape=tensor.shape, strides=tensor.strides, owner=tensor)
