"""Reordering a tensor's axes, for the code around the backends that runs at every step."""

from collections.abc import Sequence

from paddle import Tensor

from .._core.tensors import device_type
from .registry import load


def transposed(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Return ``tensor.transpose(order)``. On an NPU, where that would compile for each new shape, CANN copies it."""
    needs_paddle = not tensor.stop_gradient or 0 in tensor.shape or device_type(tensor) != "npu"
    if needs_paddle or load("ascend").unavailable():
        return tensor.transpose(order)
    return load("ascend", "movement").transposed(tensor, order)
