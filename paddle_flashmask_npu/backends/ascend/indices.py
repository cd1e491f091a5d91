"""Lists of the tokens that an operator call reads or writes.

A variable-length call's list is known on the host, and is a `RowIndex`. A dense call repeats its keys for every strip,
so its list is too long to keep. It is computed on the device for each launch, and is a `DeviceRowIndex`.
"""

from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ..._core.arrays import Ints
from ..._core.paddle_compat import Place
from ..._core.rows import RowIndex, gather_rows, overwrite_rows, scatter_add_rows


class DeviceRowIndex(NamedTuple):
    """Some of the ``total`` positions of axis 0, like a `RowIndex`, but known only to the device."""

    positions: Tensor
    """A flat int32 tensor."""
    total: int

    def take(self, tensor: Tensor) -> Tensor:
        """Return the rows at the positions."""
        return gather_rows(tensor, self.positions)

    def overwrite(self, total: Tensor, rows: Tensor) -> Tensor:
        """Return float32 ``total`` with ``rows`` at the positions."""
        return overwrite_rows(total, self.positions, rows)


TokenIndex = RowIndex | DeviceRowIndex


def spread_and_sum(rows: Tensor, index: TokenIndex) -> Tensor:
    """Return ``index.total`` rows, with the given ones at the index's positions and zeros elsewhere.

    Rows at a repeated position add up. The result is float32, unless the positions are consecutive: then nothing
    needs adding, and the rows keep their dtype.
    """
    if isinstance(index, DeviceRowIndex):
        return scatter_add_rows(rows.astype("float32"), index.positions, index.total)
    if index.as_slice is not None:
        return index.spread(rows)
    return index.spread_sum(rows.astype("float32"))


def upload_int32(array: Ints, place: Place) -> Tensor:
    """Copy integers to the device. This waits for the device, so keep the result."""
    return paddle.to_tensor(np.array(array, np.int32, order="C"), place=place)
