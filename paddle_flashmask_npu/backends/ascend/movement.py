"""Copying, gathering and adding rows with CANN's own operators, which are compiled ahead of time for every shape.

paddle-custom-npu compiles `transpose`, `scatter` and `split` anew for each shape, and packed rows differ in length at
every step. It also copies a whole tensor to change some of its rows, where these functions work in place.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from paddle import Tensor

from ..._core.paddle_compat import empty
from . import aclnn
from .views import View

OPERATORS = ("InplaceCopy", "GatherV2", "InplaceIndexCopy", "IndexAdd", "Lerp")


def copy(source: Tensor | View) -> Tensor:
    """Return the elements as a contiguous tensor of their own."""
    result = empty(source.shape, source.dtype, source.place)
    aclnn.launch("InplaceCopy", result.place, result, source)
    return result


def as_tensor(source: Tensor | View) -> Tensor:
    """Return the elements as a contiguous tensor, with no copy if they already are all of one."""
    view = View.of(source)
    tensor = view.tensor
    if not (view.is_contiguous and tensor.is_contiguous() and math.prod(view.shape) == math.prod(tensor.shape)):
        return copy(view)
    return tensor if tuple(tensor.shape) == view.shape else tensor.reshape(view.shape)


def transposed(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Return a contiguous tensor with the axes in this order."""
    return as_tensor(View.of(tensor).transpose(order))


def gather(source: Tensor | View, index: Tensor | View, axis: int = 0) -> Tensor:
    """Return the entries of an axis that a flat int32 index names."""
    shape = list(source.shape)
    shape[axis] = index.shape[0]
    result = empty(shape, source.dtype, source.place)
    aclnn.launch("GatherV2", result.place, source, axis, index, result)
    return result


def blend(first: View, second: Tensor, weight: View) -> Tensor:
    """Return ``first + weight * (second - first)``, in float32. ``weight`` broadcasts to the others."""
    result = empty(second.shape, second.dtype, second.place)
    aclnn.launch("Lerp", result.place, first, second, weight, result)
    return result


class Tokens(NamedTuple):
    """Some entries of a tensor's first axis."""

    positions: View
    """A flat int32 list of them, on the device."""
    first: int | None = None
    """The first position, if the others are known to follow it one by one."""

    @property
    def length(self) -> int:
        return self.positions.shape[0]

    def are_all_of(self, tokens: int) -> bool:
        """Return whether these are all of so many tokens, in order."""
        return self.first == 0 and self.length == tokens

    def take(self, tensor: Tensor) -> View:
        """Return these tokens of the tensor, which costs no copy if they are consecutive."""
        if self.first is None:
            return View.of(gather(tensor, self.positions))
        return View.of(tensor).narrow(0, self.first, self.length)

    def overwrite(self, total: Tensor, part: Tensor) -> None:
        """Write ``part`` over these tokens of ``total``, in place. No position may repeat."""
        if self.first is None:
            aclnn.launch("InplaceIndexCopy", total.place, total, 0, self.positions, part)
        else:
            aclnn.launch("InplaceCopy", total.place, self.take(total), part)

    def add(self, total: Tensor, part: Tensor) -> None:
        """Add ``part`` to these tokens of ``total``, in place. Positions may repeat."""
        aclnn.launch("IndexAdd", total.place, total, 0, self.positions, part, aclnn.Scalar(1.0), total)
