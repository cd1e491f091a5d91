"""How the members of a Ulysses group share the heads."""

from functools import lru_cache
from itertools import accumulate, pairwise
from math import gcd
from typing import NamedTuple

import numpy as np

from ..._core.arrays import Ints, ceil_div
from ..planning.placements import split_sizes


class HeadShare(NamedTuple):
    """One member's query heads, and the key heads that they use. Several members may use one key head."""

    query: slice
    kv: slice
    kv_copies: tuple[int, ...]
    """How often each of those key heads is repeated, so that every copy serves equally many query heads."""
    total_heads: int
    """The number of query heads of all members together."""

    def entries(self, axis_size: int) -> Ints:
        """Return this member's entries of a mask's head axis, which has 1, all key heads or all query heads."""
        if axis_size == 1:
            return np.zeros(1, np.int64)
        if axis_size == self.total_heads:
            return np.arange(self.query.start, self.query.stop)
        return np.arange(self.kv.start, self.kv.stop).repeat(self.kv_copies)


@lru_cache(32)
def head_shares(heads: int, kv_heads: int, num_members: int) -> tuple[HeadShare, ...]:
    """Return each member's share. The first ``heads % num_members`` members get one more query head.

    With six query heads, three key heads and two members:

        query head    0  1  2 | 3  4  5
        key head      0  0  1 | 1  2  2

    Member 0 uses key head 0 twice as much as key head 1, so its ``kv_copies`` are ``(2, 1)``.
    """
    heads_per_kv = heads // kv_heads
    shares = []
    for start, stop in pairwise(accumulate(split_sizes(heads, num_members), initial=0)):
        kv = slice(start // heads_per_kv, ceil_div(stop, heads_per_kv))
        heads_served = [
            min(stop, (kv_head + 1) * heads_per_kv) - max(start, kv_head * heads_per_kv)
            for kv_head in range(kv.start, kv.stop)
        ]
        kv_copies = tuple(count // gcd(*heads_served) for count in heads_served)
        shares.append(HeadShare(query=slice(start, stop), kv=kv, kv_copies=kv_copies, total_heads=heads))
    return tuple(shares)
