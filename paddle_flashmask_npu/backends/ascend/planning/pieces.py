"""A mask's geometry: the rectangles, triangles and bands that it is made of."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...._core.arrays import Ints


@dataclass(frozen=True)
class Pieces:
    """Regions of a mask, with one entry for each in every field.

    Within rows ``top..bottom`` and columns ``left..right`` (half open), row ``i`` sees column ``j`` when
    ``low <= j - i <= high`` or ``j < prefix_end``. Every row sees something and every column is seen, which is what
    the operator demands of a sequence. A side that hides nothing has its bound at the rectangle's corner.
    """

    top: Ints
    bottom: Ints
    left: Ints
    right: Ints
    low: Ints
    high: Ints
    prefix_end: Ints
    """``left`` or less where there is no prefix."""
    run: Ints
    """Which of its columns' runs the piece came from."""
    whole: Ints
    """The number of the piece that it was cut from."""
    padding: Ints
    """How many of its last rows are only there to make it square. Their results are thrown away."""

    def __len__(self) -> int:
        return len(self.top)

    def __getitem__(self, choice: Any) -> "Pieces":
        if isinstance(choice, np.ndarray) and choice.dtype == bool and choice.all():
            return self
        return Pieces(*(getattr(self, field.name)[choice] for field in fields(self)))

    @property
    def height(self) -> Ints:
        return self.bottom - self.top

    @property
    def width(self) -> Ints:
        return self.right - self.left

    @property
    def hidden_above(self) -> Ints:
        """The side of the triangle that ``high`` cuts from the top right corner."""
        return self.right - 1 - self.top - self.high

    @property
    def hidden_below(self) -> Ints:
        return self.low - (self.left - self.bottom + 1)

    @property
    def has_prefix(self) -> NDArray[np.bool_]:
        return self.prefix_end > self.left

    @property
    def pairs(self) -> Ints:
        in_prefix = np.where(self.has_prefix, self.hidden_above - (self.right - self.prefix_end), 0).clip(min=0)
        hidden = _triangle(self.hidden_above) - _triangle(in_prefix) + _triangle(self.hidden_below)
        return self.height * self.width - hidden

    def trimmed(self) -> "Pieces":
        """Without the rows, columns and pieces in which nothing is visible. For pieces with no prefix."""
        top, bottom = np.maximum(self.top, self.left - self.high), np.minimum(self.bottom, self.right - self.low)
        left, right = np.maximum(self.left, top + self.low), np.minimum(self.right, bottom + self.high)
        low, high = np.maximum(self.low, left - bottom + 1), np.minimum(self.high, right - 1 - top)
        trimmed = replace(self, top=top, bottom=bottom, left=left, right=right, low=low, high=high)
        return trimmed[(top < bottom) & (left < right)]


def joined(parts: Sequence[Pieces]) -> Pieces:
    return Pieces(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(Pieces)))


def find_pieces(starts: Ints, ends: Ints, num_queries: int) -> Pieces:
    """Pieces that hold each visible pair once, from ``[runs, planes, keys]`` runs, in the order of those axes.

    From one column to the next, a piece's first row stays put and then moves down by one, and its last row moves down
    by one and then stays put. A new piece begins wherever that pattern breaks.
    """
    _, planes, keys = starts.shape
    start, end = starts.reshape(-1), ends.reshape(-1)
    start_step, end_step = np.diff(start), np.diff(end)
    starts_move, ends_move = start_step == 1, end_step == 1
    present = start < end
    linked = (starts_move | (start_step == 0)) & (ends_move | (end_step == 0)) & (start[1:] < end[:-1]) & present[1:]
    linked[keys - 1 :: keys] = False
    linked[1:] &= ~(linked[:-1] & ((starts_move[:-1] > starts_move[1:]) | (ends_move[:-1] < ends_move[1:])))

    breaks = np.flatnonzero(~linked)
    first, last = np.append(0, breaks + 1), np.append(breaks, len(linked))
    first, last = first[present[first]], last[present[first]]
    run, left = np.divmod(first, planes * keys)
    right, origin = left + (last - first + 1), left // keys * num_queries
    top, bottom = origin + start[first], origin + end[last]
    low, high = left + 1 - (origin + end[first]), right - 1 - (origin + start[last])
    return Pieces(top, bottom, left, right, low, high, 0 * left, run, np.arange(len(left)), 0 * left)


def with_prefixes(pieces: Pieces) -> Pieces:
    """Join each rectangle to the causal triangle, if any, that stands on the same row to its right."""
    a, b = pieces[:-1], pieces[1:]
    rectangle = (a.hidden_above == 0) & (a.hidden_below == 0)
    triangle = (b.hidden_below == 0) & (b.height == b.width) & (b.high == b.left - b.top)
    beside = (a.run == b.run) & (a.right == b.left) & (a.bottom == b.bottom) & (a.top < b.top)
    at = np.flatnonzero(rectangle & triangle & beside)
    both = replace(a[at], right=b.right[at], high=b.high[at], prefix_end=b.left[at])
    return joined([both, pieces[np.delete(np.arange(len(pieces)), np.append(at, at + 1))]])


def without_prefixes(pieces: Pieces) -> Pieces:
    """The inverse of `with_prefixes`."""
    both = pieces[pieces.has_prefix]
    rectangles = replace(both, right=both.prefix_end, high=both.prefix_end - 1 - both.top, prefix_end=0 * both.left)
    triangles = replace(both, left=both.prefix_end, prefix_end=0 * both.left).trimmed()
    return joined([pieces[~pieces.has_prefix], rectangles, triangles])


def runs_of(pieces: Pieces, starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """The runs that `find_pieces` was given, emptied except where these uncut pieces lie."""
    origin, size = pieces.run * starts[0].size, starts.size + 1
    edges = np.bincount(origin + pieces.left, minlength=size) - np.bincount(origin + pieces.right, minlength=size)
    inside = (edges.cumsum()[:-1] > 0).reshape(starts.shape)
    used = inside.any(axis=(1, 2))
    return (starts * inside)[used], (ends * inside)[used]


def _triangle(side: Ints) -> Ints:
    return side * (side + 1) // 2
