"""Moving whole rows of a tensor, in any dtype and on any device. Row numbers are int64 arrays, already checked.

On the CPU, NumPy copies the bits. Elsewhere a move is a `gather` along axis 0, which every device does soundly. None of
this records gradients; the PyLayers do that.
"""

import numpy as np
import paddle

from .host_memory import host_view, in_host_memory, take_on_host, tensor_beside
from .tensors import dtype_name, full, without_autocast


@without_autocast
def take_rows(source: paddle.Tensor, rows: np.ndarray) -> paddle.Tensor:
    """``source[rows]``."""
    if _is_float8(source):
        return take_rows(source.cast("float32"), rows).cast(source.dtype)
    if not len(rows) or 0 in source.shape:
        return _zeros(len(rows), source)
    if in_host_memory(source):
        return take_on_host(source, rows, 0)
    return paddle.gather(source, tensor_beside(source, rows), axis=0)


@without_autocast
def put_rows(values: paddle.Tensor, rows: np.ndarray, count: int) -> paddle.Tensor:
    """``count`` rows of zeros, with ``values`` at ``rows``, which are distinct."""
    if _is_float8(values):
        return put_rows(values.cast("float32"), rows, count).cast(values.dtype)
    if not len(rows) or 0 in values.shape:
        return _zeros(count, values)
    origins = np.full(count, len(rows))
    origins[rows] = np.arange(len(rows))
    if not in_host_memory(values):
        return take_rows(paddle.concat([values, _zeros(1, values)]), origins)
    result = take_on_host(values, origins, 0)
    host_view(result)[origins == len(rows)] = 0
    return result


@without_autocast
def add_rows(values: paddle.Tensor, rows: np.ndarray, count: int) -> paddle.Tensor:
    """As `put_rows`, but rows may repeat and are summed, in float32 or wider."""
    if first_repeat(rows) is None or 0 in values.shape:
        return put_rows(values, rows, count)
    if values.is_complex():
        return paddle.as_complex(add_rows(paddle.as_real(values), rows, count))
    wide = values if values.dtype == paddle.float64 else values.cast("float32")
    # Some devices clear the rows first and an NPU does not, which comes to the same on zeros.
    return paddle.scatter(_zeros(count, wide), tensor_beside(wide, rows), wide, overwrite=False).cast(values.dtype)


def first_repeat(rows: np.ndarray) -> int | None:
    """The smallest number that occurs twice, if there is one."""
    if (rows[1:] > rows[:-1]).all():
        return None
    ordered = np.sort(rows)
    repeats = ordered[1:][ordered[1:] == ordered[:-1]]
    return int(repeats[0]) if repeats.size else None


def _zeros(count: int, like: paddle.Tensor) -> paddle.Tensor:
    return full([count, *like.shape[1:]], 0, like.dtype, like.place)


def _is_float8(tensor: paddle.Tensor) -> bool:
    # Neither NumPy nor `gather` knows these types. float32 holds each of their values exactly.
    return dtype_name(tensor.dtype).startswith("float8")
