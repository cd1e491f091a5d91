"""Sets of tokens, stored as ranges, so that a plan for every rank stays small."""

from typing import NamedTuple

import numpy as np

from ..._core.arrays import Ints, concat_ranges


class TokenRanges(NamedTuple):
    """The tokens with ``starts[i] <= token < ends[i]`` for some ``i``."""

    starts: Ints
    ends: Ints

    @property
    def lengths(self) -> Ints:
        return self.ends - self.starts

    @property
    def size(self) -> int:
        """The number of tokens."""
        return int(self.lengths.sum())

    def positions(self) -> Ints:
        """Return the tokens as int64 ``[size]``, range after range."""
        return concat_ranges(self.starts, self.lengths)


class KeySet(NamedTuple):
    """Some of one owner's keys. All sets of an owner share its ranges, so a set costs one bit for each range."""

    ranges: TokenRanges
    """All of the owner's keys, in ascending order."""
    chosen_bits: Ints
    """Which of those ranges are in the set, as `np.packbits` stores booleans."""
    size: int
    """The number of keys in the set."""

    def positions(self) -> Ints:
        """Return the keys' positions in the whole sequence, as ascending int64 ``[size]``."""
        chosen = np.unpackbits(self.chosen_bits, count=len(self.ranges.starts)).view(np.bool_)
        return TokenRanges(starts=self.ranges.starts[chosen], ends=self.ranges.ends[chosen]).positions()


def change_points(values: Ints) -> Ints:
    """Return 0, each index along the last axis at which the values change, and that axis's length.

    ``[7, 7, 3, 3, 3]`` gives ``[0, 2, 5]``. In a matrix, a change in any row counts.
    """
    differs_from_previous = np.atleast_2d(values[..., 1:] != values[..., :-1]).any(axis=0)
    return np.concatenate([[0], np.flatnonzero(differs_from_previous) + 1, [values.shape[-1]]])
