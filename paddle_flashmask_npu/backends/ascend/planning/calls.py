"""A plan, and the two kinds of call in it. No call holds a query row twice, but its sequences may share keys."""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...._core.arrays import Ints, ceil_div, sum_intervals
from ....masks.immutable import Immutable
from .patterns import TilePatterns
from .pieces import Pieces

TRIANGLE_SHAPE = (2048, 2048)
"""The shape of the compressed mask that every causal or band call takes, whatever its length."""
PREFIX_SHAPE = (3072, 2048)
"""The shape of the compressed mask that every prefix call takes."""

# paddle-custom-npu gives a comparison its result and a temporary in the dtype of its inputs, and not as booleans.
BYTES_TO_BUILD_A_MASK_PAIR = 7
_BYTES_TO_BUILD_A_BIAS_SCORE = 18


class SparseMode(IntEnum):
    """The operator's ``sparseMode``, which says what row ``i`` of a sequence sees."""

    FULL = 0
    """Every key."""
    DENSE = 1
    """What a dense mask says."""
    TOP_LEFT_CAUSAL = 2
    """The keys ``j <= i``."""
    CAUSAL = 3
    """The keys up to the diagonal that ends in the bottom right corner."""
    BAND = 4
    """A window of keys around that diagonal."""
    PREFIX = 6
    """As `CAUSAL`, and also the sequence's first keys."""

    @property
    def label(self) -> str:
        """The mode's name in a message, such as "top-left causal"."""
        return self.name.lower().replace("top_left_", "top-left ")


@dataclass(frozen=True, eq=False)
class PackedCall(Immutable):
    """A variable-length call. Each piece is one of its sequences, and it takes a compressed mask or none."""

    pieces: Pieces
    mode: SparseMode
    window: tuple[int, int]
    """For `SparseMode.BAND`: how many keys a row sees before and after its sequence's bottom-right diagonal."""
    alibi_offset: int
    """ALiBi's distance between row ``i`` and column ``j`` of any sequence is ``abs(i + alibi_offset - j)``."""

    @property
    def sequences(self) -> int:
        return len(self.pieces)

    @property
    def area(self) -> int:
        """Rows times columns, summed over the sequences."""
        return int(self.pieces.height @ self.pieces.width)

    @property
    def computed_pairs(self) -> int:
        """The (row, column) pairs that the operator is asked for, which are the visible ones."""
        return int(self.pieces.pairs.sum())

    @property
    def prefixes(self) -> list[int]:
        """For `SparseMode.PREFIX`: the number of leading keys that every row of each sequence sees.

        A piece with no prefix gets the keys that its first row sees anyway, which changes nothing.
        """
        pieces = self.pieces
        first_row_end = pieces.top + pieces.max_offset + 1
        return (np.maximum(pieces.prefix_end, first_row_end) - pieces.left).tolist()

    @cached_property
    def forward_mode(self) -> SparseMode:
        """The mode of the forward launch. Backward always takes `mode`.

        On squares the two causal modes show the same pairs. CANN's forward shares out its cores by the triangle only
        from the top left, while its backward picks its fast kernel only from the bottom right.
        """
        is_square = (self.pieces.height == self.pieces.width).all()
        return SparseMode.TOP_LEFT_CAUSAL if self.mode is SparseMode.CAUSAL and is_square else self.mode

    @cached_property
    def gaps(self) -> Ints:
        """The numbers of the sequences whose rows or columns don't follow straight on from the sequence before."""
        pieces = self.pieces
        return np.flatnonzero((pieces.top[1:] != pieces.bottom[:-1]) | (pieces.left[1:] != pieces.right[:-1])) + 1

    @property
    def row_ranges(self) -> tuple[Ints, Ints]:
        """The start and the end of each sequence's query tokens, without its padding."""
        return self.pieces.top, self.pieces.bottom - self.pieces.padding_rows

    @property
    def num_rows(self) -> int:
        return int(self.pieces.height.sum())

    @property
    def num_columns(self) -> int:
        return int(self.pieces.width.sum())


@dataclass(frozen=True, eq=False)
class DenseCall(Immutable):
    """A batched call with a dense mask.

    Each sequence is a *strip*: ``height`` consecutive rows of one plane, against the columns of its live tiles.
    """

    plane: Ints
    """``[strips]``: the plane that each strip lies in."""
    top: Ints
    """``[strips]``: each strip's first row, counted within its plane."""
    height: int
    tiles: Ints
    """``[strips, tiles]``: column tiles, ascending. Short lists are filled up with a tile past the last key."""
    tile: int
    """The number of columns in a tile."""
    width: int
    """The call takes only the first ``width`` of the tiles' columns."""

    mode = SparseMode.DENSE
    forward_mode = SparseMode.DENSE

    @property
    def sequences(self) -> int:
        return len(self.top)

    @property
    def num_rows(self) -> int:
        return self.sequences * self.height

    @property
    def num_columns(self) -> int:
        return self.sequences * self.width

    @property
    def tiled_area(self) -> int:
        """The `area` with each strip's last tile whole, which is how its mask is built."""
        return self.num_rows * ceil_div(self.width, self.tile) * self.tile

    @property
    def area(self) -> int:
        """Rows times columns, summed over the strips."""
        return self.sequences * self.height * self.width

    @property
    def computed_pairs(self) -> int:
        """The (row, column) pairs that the operator is asked for, which include the hidden ones."""
        return self.area


OperatorCall = PackedCall | DenseCall


class Uses(NamedTuple):
    """In how many of a plan's sequences the tokens of one axis occur."""

    every_token: bool
    """Whether each token occurs at least once."""
    most: float
    """The most that any token occurs. It is infinite where that isn't counted."""

    @classmethod
    def of(cls, ranges: list[tuple[Ints, Ints]], tokens: int) -> "Uses":
        """Count the uses of ``tokens`` tokens by these starts and ends."""
        if not ranges:
            return cls(every_token=False, most=0)
        starts, ends = np.concatenate(ranges, axis=1)
        level_starts, level_ends, levels = sum_intervals((starts, ends, 1))
        return cls(every_token=bool((level_ends - level_starts).sum() == tokens), most=int(levels.max()))


class PlanOptions(NamedTuple):
    """What a plan depends on, besides the mask, the positions and the block mask."""

    batch: int
    heads: int
    alibi: bool = False
    """Whether the calls use the operator's own ALiBi wherever it fits, and ALiBi as a bias elsewhere."""
    bias: bool = False
    """Whether every call takes a bias tensor, which holds any ALiBi too."""
    dropout: bool = False


@dataclass(frozen=True, eq=False)
class CallPlan(Immutable):
    """Calls that together compute each visible pair once, and the tables from which dense calls build their masks."""

    calls: tuple[OperatorCall, ...]
    options: PlanOptions
    head_groups: int
    """The number of planes in each batch row. Each has its own mask, and an equal share of the heads."""
    column_order: Ints | None
    """``[keys]``: the caller's number for each of the plan's columns, or None if they are the same."""
    diagonal: Ints
    """``[queries]``: the global position of the key on each row's diagonal, from which ALiBi measures."""
    columns: Ints
    """``[keys]``: each column's global position."""
    runs: tuple[Ints, Ints] | None
    """The starts and the ends, ``[runs, planes, keys]``, of the rows that dense calls show a column to, if few."""
    patterns: TilePatterns | None
    """What a block mask, and a mask of many runs, hide in each tile. Dense calls obey both this and `runs`."""

    @property
    def planes(self) -> int:
        return self.options.batch * self.head_groups

    @property
    def heads_in_plane(self) -> int:
        return max(1, self.options.heads // self.head_groups)

    @property
    def computed_pairs(self) -> int:
        return sum(call.computed_pairs for call in self.calls)

    @cached_property
    def packed_calls(self) -> list[PackedCall]:
        return [call for call in self.calls if isinstance(call, PackedCall)]

    @cached_property
    def dense_calls(self) -> list[DenseCall]:
        return [call for call in self.calls if isinstance(call, DenseCall)]

    @cached_property
    def row_uses(self) -> Uses:
        ranges = [call.row_ranges for call in self.packed_calls]
        for call in self.dense_calls:
            first_tokens = call.plane * len(self.diagonal) + call.top
            ranges.append((first_tokens, first_tokens + call.height))
        return Uses.of(ranges, self.planes * len(self.diagonal))

    @cached_property
    def column_uses(self) -> Uses:
        if self.dense_calls:
            return Uses(every_token=False, most=math.inf)
        ranges = [(call.pieces.left, call.pieces.right) for call in self.packed_calls]
        return Uses.of(ranges, self.planes * len(self.columns))

    @cached_property
    def has_padding_rows(self) -> bool:
        return any(call.pieces.padding_rows.any() for call in self.packed_calls)

    @cached_property
    def shares_no_token(self) -> bool:
        """Whether the calls are all variable-length ones without padding, and no token is in two sequences."""
        return bool(self.calls) and not self.has_padding_rows and self.column_uses.most == self.row_uses.most == 1

    @cached_property
    def runs_in_place(self) -> bool:
        """Whether each call is a slice of the queries against a slice of the keys, which no other call touches."""
        return self.shares_no_token and not any(len(call.gaps) for call in self.packed_calls)

    @property
    def mask_bytes(self) -> int:
        """The most memory that masks, a bias and dropout's bits take at once, with the scratch that builds them."""
        total = max((self._scratch_bytes(call) for call in self.calls), default=0)
        if self.dense_calls:
            total += 0 if self.runs is None else 2 * 4 * self.runs[0].size
            total += 0 if self.patterns is None else self.patterns.kept_bytes
        modes = {call.mode for call in self.calls}
        if modes & {SparseMode.CAUSAL, SparseMode.TOP_LEFT_CAUSAL, SparseMode.BAND}:
            total += math.prod(TRIANGLE_SHAPE)
        if SparseMode.PREFIX in modes:
            total += math.prod(PREFIX_SHAPE)
        return total

    def _scratch_bytes(self, call: OperatorCall) -> int:
        """Return the part of `mask_bytes` that one call needs for itself."""
        dropout_bytes = ceil_div(call.area * self.heads_in_plane, 8) if self.options.dropout else 0
        if isinstance(call, PackedCall):
            return dropout_bytes
        mask_bytes = BYTES_TO_BUILD_A_MASK_PAIR * call.tiled_area
        has_bias = self.options.bias or self.options.alibi
        bias_bytes = _BYTES_TO_BUILD_A_BIAS_SCORE * call.area * self.heads_in_plane if has_bias else 0
        return max(mask_bytes, bias_bytes) + dropout_bytes
