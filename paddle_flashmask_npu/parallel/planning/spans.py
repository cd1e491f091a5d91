"""Sets of tokens, stored as runs, so that a plan for every rank stays small."""

from typing import NamedTuple

import numpy as np

from ..._core.arrays import Ints, concat_ranges


class Spans(NamedTuple):
    """The tokens in ``starts[n] <= token < ends[n]``, for each ``n``."""

    starts: Ints
    ends: Ints

    @property
    def size(self) -> int:
        return int((self.ends - self.starts).sum())

    def positions(self) -> Ints:
        """int64 ``[size]``, span after span."""
        return concat_ranges(self.starts, self.ends - self.starts)


class Keys(NamedTuple):
    """Some of one team's spans. A bit stands for each, so that even scattered keys take little room."""

    spans: Spans
    chosen: Ints
    """The bits, packed."""
    size: int

    def positions(self) -> Ints:
        """int64 ``[size]``, ascending."""
        chosen = np.unpackbits(self.chosen, count=len(self.spans.starts)).view(np.bool_)
        return Spans(self.spans.starts[chosen], self.spans.ends[chosen]).positions()


def run_bounds(values: Ints) -> Ints:
    """Where each run of equal entries along the last axis starts, and then that axis's length."""
    changes = np.atleast_2d(values[..., 1:] != values[..., :-1]).any(axis=0)
    return np.concatenate([[0], np.flatnonzero(changes) + 1, [values.shape[-1]]])
