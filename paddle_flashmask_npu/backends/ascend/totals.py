"""Results that many calls contribute to, kept as bands of tokens so that a call rewrites only those that it touches."""

from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ..._core.arrays import Ints
from ..._core.paddle_compat import full
from .tokens import Index, joined, put, spread, take

SHORTEST_BAND = 512
CALLS_PER_BAND = 4
"""Joining and splitting bands are copies too, so a plan of a few calls has only one."""
SPARE = -1
"""The number of a band of one token, where the results of padding go."""


class Banding(NamedTuple):
    """So many tokens, in bands of this length. The last may be shorter."""

    tokens: int
    length: int

    @classmethod
    def for_calls(cls, tokens: int, calls: int) -> "Banding":
        return cls(tokens, max(SHORTEST_BAND, -(-tokens // max(1, calls // CALLS_PER_BAND))))

    def touched(self, firsts: Ints, lasts: Ints) -> tuple[list[int], Ints]:
        """The bands that these runs of tokens touch, and how far each run moves when only those bands are joined."""
        first, last, count = firsts // self.length, lasts // self.length, self.tokens // self.length + 2
        enter, leave = (np.bincount(bands.reshape(-1), minlength=count) for bands in (first, last + 1))
        touched = (enter - leave).cumsum() > 0
        return np.flatnonzero(touched).tolist(), -(~touched).cumsum()[first] * self.length

    def joined_length(self, bands: list[int]) -> int:
        return sum(min(self.length, self.tokens - band * self.length) for band in bands)


class Bandings(NamedTuple):
    rows: Banding
    columns: Banding


class Reach(NamedTuple):
    """The bands that a call touches, and where its tokens lie once those are joined."""

    bands: list[int]
    at: Index


def alone(tokens: Tensor, reach: Reach, count: int, filler: float = 0) -> Tensor:
    """The total of a plan's only call, whose one band is all ``count`` tokens. If it fills them, nothing is copied."""
    tokens = tokens if isinstance(reach.at, slice) else tokens.astype("float32")
    return take(spread(tokens, reach.at, count + (SPARE in reach.bands), filler), slice(0, count))


class Total:
    """Float32 ``[tokens, *shape]``, at first all ``filler``."""

    def __init__(self, banding: Banding, shape: list[int], filler: float, place: Any) -> None:
        count, rest = divmod(banding.tokens, banding.length)
        lengths = [banding.length] * count + [rest] * (rest > 0) + [1]
        # Nothing is written in place, so bands can start as the same tensor.
        filled = {length: full([length, *shape], filler, paddle.float32, place) for length in set(lengths)}
        self._bands = [filled[length] for length in lengths]

    def reached(self, reach: Reach) -> Tensor:
        return joined([self._bands[number] for number in reach.bands])

    def put(self, reach: Reach, reached: Tensor, tokens: Tensor) -> None:
        """``reached`` is what the method of that name gave."""
        self._store(reach, put(reached, reach.at, tokens))

    def add(self, reach: Reach, tokens: Tensor) -> None:
        reached = self.reached(reach)
        self._store(reach, reached + spread(tokens, reach.at, reached.shape[0]))

    def whole(self) -> Tensor:
        return joined(self._bands[:SPARE])

    def _store(self, reach: Reach, reached: Tensor) -> None:
        lengths = [self._bands[number].shape[0] for number in reach.bands]
        bands = paddle.split(reached, lengths) if len(lengths) > 1 else [reached]
        for number, band in zip(reach.bands, bands, strict=True):
            self._bands[number] = band
