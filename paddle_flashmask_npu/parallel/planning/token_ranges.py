"""Sets of tokens, stored as ranges, so that planning need not look at each token."""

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


def change_points(values: Ints) -> Ints:
    """Return 0, each index at which the values change, and their number: ``[7, 7, 3, 3, 3]`` gives ``[0, 2, 5]``."""
    return np.concatenate([[0], np.flatnonzero(values[1:] != values[:-1]) + 1, [len(values)]])
