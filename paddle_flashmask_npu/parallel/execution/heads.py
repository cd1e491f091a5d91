"""How a Ulysses team shares the heads."""

from functools import cache
from math import gcd
from typing import NamedTuple

import numpy as np

from ..._core.arrays import Ints
from ..planning.placements import split_sizes


class HeadShare(NamedTuple):
    """One member's query heads, and the key heads that they use. Several members may use one key head."""

    query: slice
    kv: slice
    copies: tuple[int, ...]
    """How often each of those key heads is repeated, so that every copy serves equally many query heads."""
    total: int
    """The query heads of the whole team."""

    def entries(self, count: int) -> Ints:
        """This member's entries along a head axis that has ``count`` entries for the whole team."""
        if count == 1:
            return np.zeros(1, np.int64)
        if count == self.total:
            return np.arange(self.query.start, self.query.stop)
        return np.arange(self.kv.start, self.kv.stop).repeat(self.copies)


@cache
def head_shares(heads: int, kv_heads: int, members: int) -> tuple[HeadShare, ...]:
    group, shares, stop = heads // kv_heads, [], 0
    for size in split_sizes(heads, members):
        start, stop = stop, stop + size
        kv = slice(start // group, -(-stop // group))
        served = [min(stop, (n + 1) * group) - max(start, n * group) for n in range(kv.start, kv.stop)]
        shares.append(HeadShare(slice(start, stop), kv, tuple(n // gcd(*served) for n in served), heads))
    return tuple(shares)
