"""Parts of a tensor as CANN takes them: sizes, strides and an offset. Making one launches nothing and copies nothing.

Paddle's own slices and transposes are kernels on an NPU, and some of those compile anew for each shape.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from paddle import Tensor

from ..._core.paddle_compat import DType, Place


@dataclass(frozen=True, eq=False)
class View:
    """Element ``(i, j, ...)`` lies ``offset + i * strides[0] + j * strides[1] + ...`` elements into ``tensor``."""

    tensor: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, whole: "Tensor | View") -> "View":
        """Return a view of a whole tensor, or the view that was given."""
        if isinstance(whole, View):
            return whole
        shape = tuple(whole.shape)
        strides = contiguous_strides(shape) if whole.is_contiguous() else tuple(whole.strides)
        return cls(tensor=whole, shape=shape, strides=strides, offset=0)

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def place(self) -> Place:
        return self.tensor.place

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, contiguous_strides(self.shape), strict=True)
        return all(size == 1 or stride == contiguous for size, stride, contiguous in axes)

    @property
    def extent(self) -> int:
        """The number of elements from the first to the last, both included."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def narrow(self, axis: int, start: int, length: int) -> "View":
        """Return ``length`` entries of an axis, from ``start``."""
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return replace(self, shape=shape, offset=self.offset + start * self.strides[axis])

    def select(self, axis: int, index: int) -> "View":
        """Return one entry of an axis, without that axis."""
        others = [other for other in range(len(self.shape)) if other != axis]
        return self.narrow(axis, index, 1).transpose(others)

    def transpose(self, order: Sequence[int]) -> "View":
        """Return the axes in this order."""
        shape = tuple(self.shape[axis] for axis in order)
        return replace(self, shape=shape, strides=tuple(self.strides[axis] for axis in order))

    def expand(self, shape: Sequence[int]) -> "View":
        """Return the view with its axes of size 1 repeated to fill ``shape``."""
        strides = tuple(0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=tuple(shape), strides=strides)

    def reshape(self, shape: Sequence[int]) -> "View":
        """Return a contiguous view in another shape, which must give every size."""
        assert self.is_contiguous and math.prod(shape) == math.prod(self.shape)
        return replace(self, shape=tuple(shape), strides=contiguous_strides(shape))

    def split_first_axis(self, sizes: Sequence[int]) -> "View":
        """Return the view with its first axis as several. Unlike `reshape`, this takes any strides."""
        strides = tuple(stride * self.strides[0] for stride in contiguous_strides(sizes))
        return replace(self, shape=(*sizes, *self.shape[1:]), strides=strides + self.strides[1:])


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
