"""Device tensors whose values the host already knows, so that a kernel need not wait for the device to read them.

A kernel gets only a tensor's memory. The memory of a tensor made here can't be reused while it is listed, and nobody
else has a reason to write to it, so its address does stand for its contents. Any other tensor is read.
"""

from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from ..._core.paddle_compat import Place, same_place

_BYTES_KEPT = 2**26
_SMALLEST_ENTRY_BYTES = 2**16
"""What a tiny tensor counts as, which bounds their number."""


class _HostCopy(NamedTuple):
    tensor: Tensor
    version: int
    array: NDArray[Any]


_copies: OrderedDict[int, _HostCopy] = OrderedDict()
"""By the address of the tensor's memory, oldest first."""


def with_host_copy(array: NDArray[Any], place: Place) -> Tensor:
    """Upload an array that the kernels will know without a read. Never change the result; a copy of it is read."""
    tensor = paddle.to_tensor(array, place=place)
    if not place.is_cpu_place() and array.size:
        _copies[tensor.data_ptr()] = _HostCopy(tensor=tensor, version=tensor.inplace_version, array=np.array(array))
        _drop_oldest()
    return tensor


def host_values(tensor: Tensor) -> NDArray[Any]:
    """Return the values of a kernel's contiguous input. The device is read unless `with_host_copy` made the tensor."""
    copy = _copies.get(tensor.data_ptr()) if tensor.size else None
    if (
        copy is not None
        and copy.tensor.inplace_version == copy.version
        and copy.tensor.dtype == tensor.dtype
        and copy.array.size == tensor.size
        and same_place(copy.tensor.place, tensor.place)
    ):
        return copy.array.reshape(tensor.shape)
    return tensor.numpy()


def _drop_oldest() -> None:
    excess = sum(_cost(copy) for copy in list(_copies.values())) - _BYTES_KEPT
    while excess > 0 and len(_copies) > 1:
        excess -= _cost(_copies.popitem(last=False)[1])


def _cost(copy: _HostCopy) -> int:
    return max(copy.array.nbytes, _SMALLEST_ENTRY_BYTES)
