"""Gathering and scattering rows, in any dtype and on any device. None of this records gradients.

Paddle's own indexing is not safe everywhere. The CPU lacks half-precision kernels, so there NumPy copies the bits.
On an NPU several kernels are wrong or wait for the device, so there only `gather` and `scatter` are used, in the
ways that every device agrees on.
"""

from functools import cached_property

import numpy as np
import paddle
from paddle import Tensor

from .arrays import Ints
from .host_memory import host_view, in_host_memory, take_on_host
from .paddle_compat import Place
from .slices import along, narrow, pad, zeros
from .tensors import device_name, dtype_name, without_autocast


class RowIndex:
    """Some of the ``total`` positions of an axis, in any order and already checked.

    An upload waits for the device, so the index uploads its positions once. Keep it for as long as it is needed.

    With ``positions = [2, 0]`` and ``total = 3``, `take` turns ``[a, b, c]`` into ``[c, a]``, and `spread` turns
    ``[c, a]`` into ``[a, 0, c]``.
    """

    def __init__(self, positions: Ints, total: int) -> None:
        self.positions = positions
        self.total = total
        self._uploads: dict[tuple[str, str], Tensor] = {}

    def __len__(self) -> int:
        return len(self.positions)

    @cached_property
    def as_slice(self) -> slice | None:
        """The positions as a slice if they are consecutive, and otherwise None."""
        if not (np.diff(self.positions) == 1).all():
            return None
        first = int(self.positions[0]) if len(self) else 0
        return slice(first, first + len(self))

    def take(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """Return the rows at the positions. Consecutive ones cost no copy, so the result may be a view."""
        if self.as_slice is not None:
            return narrow(tensor, axis, self.as_slice)
        return self.take_copy(tensor, axis)

    @without_autocast
    def take_copy(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """Return the rows at the positions, in memory of their own."""
        if _is_float8(tensor):
            return self.take_copy(tensor.cast("float32"), axis).cast(tensor.dtype)
        if not len(self) or 0 in tensor.shape:
            return zeros(tensor, axis, len(self))
        if in_host_memory(tensor):
            return take_on_host(tensor, self.positions, axis)
        return gather_rows(tensor, self._uploaded("positions", tensor.place), axis)

    def spread(self, rows: Tensor, axis: int = 0) -> Tensor:
        """Return ``total`` rows, with the given ones at the positions and zeros elsewhere. It may be a view.

        The positions must not repeat.
        """
        if self.as_slice is not None:
            return pad(rows, axis, self.total, before=self.as_slice.start)
        return self.spread_copy(rows, axis)

    @without_autocast
    def spread_copy(self, rows: Tensor, axis: int = 0) -> Tensor:
        """Return what `spread` does, in memory of its own."""
        if _is_float8(rows):
            return self.spread_copy(rows.cast("float32"), axis).cast(rows.dtype)
        if 0 in rows.shape:
            return zeros(rows, axis, self.total)
        # Each row of the result is gathered: from the given rows, or from one more row of zeros behind them.
        if not in_host_memory(rows):
            with_zero_row = pad(rows, axis, len(self) + 1)
            return gather_rows(with_zero_row, self._uploaded("sources", rows.place), axis)
        sources = self._sources()
        result = take_on_host(rows, sources, axis)
        host_view(result)[along(axis, sources == len(self))] = 0
        return result

    @without_autocast
    def spread_sum(self, rows: Tensor) -> Tensor:
        """Return `spread_copy` along axis 0, where rows at a repeated position add up, in float32 or wider."""
        if 0 in rows.shape or self.first_repeat is None:
            return self.spread_copy(rows)
        if rows.is_complex():
            return paddle.as_complex(self.spread_sum(paddle.as_real(rows)))
        wide = rows if rows.dtype == paddle.float64 else rows.cast("float32")
        return scatter_add_rows(wide, self._uploaded("positions", rows.place), self.total).cast(rows.dtype)

    @cached_property
    def first_repeat(self) -> int | None:
        """The smallest position that occurs twice, or None if all are distinct."""
        if (self.positions[1:] > self.positions[:-1]).all():
            return None
        ordered = np.sort(self.positions)
        repeats = ordered[1:][ordered[1:] == ordered[:-1]]
        return int(repeats[0]) if repeats.size else None

    def _sources(self) -> Ints:
        """Return, for each of the ``total`` positions, its number in this index, or ``len(self)`` if it is absent."""
        sources = np.full(self.total, len(self))
        sources[self.positions] = np.arange(len(self))
        return sources

    def _uploaded(self, which: str, place: Place) -> Tensor:
        """Return the ``"positions"`` or the ``"sources"`` as an int32 tensor on a device."""
        key = which, device_name(place)
        if key not in self._uploads:
            values = self.positions if which == "positions" else self._sources()
            self._uploads[key] = paddle.to_tensor(values.astype(np.int32), place=place)
        return self._uploads[key]


def gather_rows(tensor: Tensor, positions: Tensor, axis: int = 0) -> Tensor:
    """Return the rows at ``positions``, a flat integer tensor that is already on the device."""
    return paddle.gather(tensor, positions, axis=axis)


def scatter_add_rows(rows: Tensor, positions: Tensor, total: int) -> Tensor:
    """Return ``total`` rows of zeros, with each of ``rows`` added at its entry of ``positions``, a flat tensor."""
    # Some devices clear the target rows first and an NPU does not, which comes to the same on zeros.
    # scatter_nd_add would need no zeros, but on an NPU it waits for the device.
    return paddle.scatter(zeros(rows, 0, total), positions, rows, overwrite=False)


def _is_float8(tensor: Tensor) -> bool:
    # Neither NumPy nor `gather` knows these types. float32 holds each of their values exactly.
    return dtype_name(tensor.dtype).startswith("float8")
