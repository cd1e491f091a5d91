"""Dropout as a function of seed, offset, batch row, global head, global row and global column.

No generator keeps a state, so any piece of the pattern can be made alone, in any order and on any rank. With all
arithmetic modulo 2**32::

    row_code    = mix(mix(mix(row_key + batch) + head) + row)
    column_code = mix(column_key + column)
    kept        = mix(row_code + column_code) >> 8 >= threshold

The C++ and Triton kernels compute the same bits.
"""

import hashlib
import struct
from typing import NamedTuple

import paddle
from paddle import Tensor

from .._core.paddle_compat import full

_HASH_BITS = 32
_DRAW_BITS = 24


class Dropout(NamedTuple):
    """One call's dropout. The seed and the offset are signed 64-bit integers."""

    probability: float
    seed: int
    offset: int

    @property
    def threshold(self) -> int:
        """A weight is kept if its 24-bit draw is at least this."""
        return round(self.probability * (1 << _DRAW_BITS))

    @property
    def keys(self) -> tuple[int, int]:
        """The 32-bit ``row_key`` and ``column_key``, which are a hash of the seed and the offset."""
        digest = hashlib.blake2s(struct.pack("<qq", self.seed, self.offset), digest_size=8).digest()
        return struct.unpack("<II", digest)

    def kept(self, batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        """Return True for each weight that is kept, given int64 global positions that broadcast against each other."""
        row_key, column_key = self.keys
        batch_code = _mix(batch + _constant(row_key, batch))
        head_code = _mix(batch_code + head)
        row_code = _mix(head_code + row)
        column_code = _mix(column + _constant(column_key, column))
        draw = _mix(row_code + column_code) // 2 ** (_HASH_BITS - _DRAW_BITS)
        return draw >= self.threshold


def _mix(word: Tensor) -> Tensor:
    """Return a 32-bit hash of the low 32 bits of each int64. Division by ``2**n`` stands for a shift to the right.

    The constants are from Chris Wellons's hash prospector. They are below 2**31, so the products fit in int64.
    """
    word = word % 2**_HASH_BITS
    word = (word ^ (word // 2**16)) * _constant(0x21F0AAAD, word) % 2**_HASH_BITS
    word = (word ^ (word // 2**15)) * _constant(0x735A2D97, word) % 2**_HASH_BITS
    return word ^ (word // 2**15)


def _constant(value: int, beside: Tensor) -> Tensor:
    """Return ``value`` as an int64 tensor on another's device. An NPU would take a Python number as float32."""
    return full([1], value, paddle.int64, beside.place)
