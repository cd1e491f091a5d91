"""Dropout as a function of seed, offset, batch row, global head, global row and global column.

With all arithmetic modulo 2**32::

    row_code    = mix(mix(mix(row_key + batch) + head) + row)
    column_code = mix(column_key + column)
    kept        = mix(row_code + column_code) >> 8 >= threshold

The native kernels compute the same bits.
"""

import hashlib
import struct
from typing import NamedTuple

import paddle
from paddle import Tensor

from .._core.paddle_compat import full

_WORD = 2**32


class Dropout(NamedTuple):
    probability: float
    seed: int
    offset: int
    """The seed and the offset are signed 64-bit integers."""

    @property
    def threshold(self) -> int:
        return round(self.probability * 2**24)

    @property
    def keys(self) -> tuple[int, int]:
        """``row_key`` and ``column_key``."""
        return struct.unpack("<II", hashlib.blake2s(struct.pack("<qq", self.seed, self.offset), digest_size=8).digest())

    def kept(self, batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        """The pattern, as booleans, for int64 tensors of positions that broadcast against each other."""
        row_key, column_key = self.keys
        row_code = _mix(_mix(_mix(batch + _constant(row_key, batch)) + head) + row)
        return _mix(row_code + _mix(column + _constant(column_key, column))) // 256 >= self.threshold


def _mix(x: Tensor) -> Tensor:
    """A 32-bit integer hash, with constants from Chris Wellons's hash prospector. They fit int64 products."""
    x = x % _WORD
    x = (x ^ (x // 2**16)) * _constant(0x21F0AAAD, x) % _WORD
    x = (x ^ (x // 2**15)) * _constant(0x735A2D97, x) % _WORD
    return x ^ (x // 2**15)


def _constant(value: int, beside: Tensor) -> Tensor:
    """On an NPU, Paddle adds or multiplies by a Python number in float32."""
    return full([1], value, paddle.int64, beside.place)
