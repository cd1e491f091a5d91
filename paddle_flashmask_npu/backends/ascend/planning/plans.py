"""Choosing a mask's calls, and keeping the choice."""

import math
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...._core.arrays import Ints
from ....masks.flashmask import FlashMask
from ....masks.immutable import Immutable
from ....masks.positions import Positions
from ....masks.tiles import BLOCK
from . import cuts, dense, packed
from .calls import PREFIX_SHAPE, TRIANGLE_SHAPE, Call, DenseCall, Mode, PackedCall
from .limits import BIAS_COST, MASK_COST, Limits
from .pieces import Pieces, find_pieces, joined, runs_of, with_prefixes

LIMITS = Limits()
_PLANS_KEPT = 8
"""For each mask. Plans differ by their terms, and a block mask may be new at every step."""
_FEW_CALLS, _MANY_CALLS = 8, 64
_MOST_LAYERS = 1024
_MOST_SLIVERS_IN_A_ROW = 8

Blocks = NDArray[np.bool_]


class Terms(NamedTuple):
    """What a plan depends on, besides masks and positions."""

    batch: int
    heads: int
    alibi: bool = False
    """The operator's own, wherever it fits."""
    bias: bool = False
    """Every call takes a bias tensor, which holds any ALiBi too."""
    dropout: bool = False


@dataclass(frozen=True, eq=False)
class Plan(Immutable):
    """Calls that compute each visible pair once."""

    calls: tuple[Call, ...]
    groups: int
    """The planes in each batch row. Each has its own mask, and an equal share of the heads."""
    column_order: Ints | None
    """The given column that each of the plan's is, unless they were in order."""
    diagonal: Ints
    columns: Ints
    """Global positions, as in `Positions` but in the plan's order."""
    starts: Ints
    ends: Ints
    """``[runs, planes, keys]``: the part of the mask that is left to the dense calls."""
    blocks: Blocks | None
    """``[planes, row blocks, column blocks]``"""
    row_blocks: Ints
    column_blocks: Ints

    @property
    def computed_pairs(self) -> int:
        return sum(call.computed_pairs for call in self.calls)

    @property
    def mask_bytes(self) -> int:
        """The most memory that masks take at once, counting the scratch in which a dense one is built."""
        modes = {call.mode for call in self.calls}
        triangle = math.prod(TRIANGLE_SHAPE) * bool(modes & {Mode.CAUSAL, Mode.TOP_LEFT_CAUSAL, Mode.BAND})
        largest = max((call.cells for call in self.calls if call.mode is Mode.DENSE), default=0)
        return triangle + math.prod(PREFIX_SHAPE) * (Mode.PREFIX in modes) + 4 * largest


def plan_for(mask: FlashMask, positions: Positions, terms: Terms, block_mask: Blocks | None = None) -> Plan:
    """The plan for a mask with at least one row and column. It is made once, and kept while the mask lives."""
    if block_mask is not None and block_mask.all():
        block_mask = None
    key = positions, terms, LIMITS, None if block_mask is None else (block_mask.shape, block_mask.tobytes())
    plans: OrderedDict[Hashable, Plan] = mask.derived("ascend plans", OrderedDict)
    plan = plans.pop(key, None) or _Planner(mask, positions, terms, block_mask, LIMITS).plan()
    plans[key] = plan
    if len(plans) > _PLANS_KEPT:
        plans.popitem(last=False)
    return plan


class _Planner:
    def __init__(
        self, mask: FlashMask, positions: Positions, terms: Terms, block_mask: Blocks | None, limits: Limits
    ) -> None:
        self.terms, self.limits, self.shape = terms, limits, mask.shape[2:]
        self.groups = math.lcm(mask.shape[1], 1 if block_mask is None else block_mask.shape[1])
        self.planes, self.heads = terms.batch * self.groups, max(1, terms.heads // self.groups)
        # Keys that arrive out of order would break up every shape.
        ordered = bool((positions.columns[1:] >= positions.columns[:-1]).all())
        self.order = None if ordered else np.argsort(positions.columns, kind="stable")
        order = slice(None) if self.order is None else self.order
        self.rows, self.diagonal, self.columns = positions.rows, positions.diagonal, positions.columns[order]
        self.starts, self.ends = (self._each_plane(x[..., order]).swapaxes(0, 1) for x in (mask.starts, mask.ends))
        self.blocks = None if block_mask is None else self._each_plane(block_mask)
        self.most_keys = min(limits.tokens, max(limits.copied_keys, self.planes * mask.num_keys))
        self.most_cells = limits.dropout_cells // self.heads if terms.dropout else limits.tokens**2

    def _each_plane(self, array: np.ndarray) -> np.ndarray:
        _, heads, *rest = array.shape
        shape = self.terms.batch, heads, self.groups // heads, *rest
        return np.broadcast_to(array[:, :, None], shape).reshape(self.planes, *rest)

    def plan(self) -> Plan:
        """Shaped calls if they are few, and otherwise the cheaper of those and dense calls alone."""
        if self.terms.bias or self.blocks is not None:
            return self._with_dense_calls([], self.starts, self.ends)
        pieces, left_out = self._pieces()
        layers = list(islice(packed.layers_of(pieces, self._alibi_offsets(pieces)), _MOST_LAYERS + 1))
        if len(layers) > _MOST_LAYERS:
            return self._with_dense_calls([], self.starts, self.ends)
        bounds = self.limits, self.most_keys, self.most_cells
        calls = [call for layer, offset in layers for call in packed.calls_of(layer, offset, *bounds)]
        rest = runs_of(left_out, self.starts, self.ends) if len(left_out) else (self.starts[:0], self.ends[:0])
        shaped = self._with_dense_calls(calls, *rest)
        if not len(left_out) and (len(calls) <= _FEW_CALLS or len(layers) == 1):
            return shaped
        return self._cheaper(shaped, self._with_dense_calls([], self.starts, self.ends))

    def _cheaper(self, shaped: Plan, all_dense: Plan) -> Plan:
        def cost(plan: Plan) -> float:
            weight = BIAS_COST if self.terms.alibi else MASK_COST
            pairs = (call.computed_pairs * (weight if isinstance(call, DenseCall) else 1) for call in plan.calls)
            return sum(pairs) + len(plan.calls) * self.limits.call_cost

        # For a mask alone, dense calls bound both counts, and an estimate is no reason to exceed those bounds.
        bounded = not (self.terms.alibi or self.terms.dropout)
        more_calls = len(shaped.calls) > max(_MANY_CALLS, len(all_dense.calls))
        if bounded and (more_calls or shaped.computed_pairs > all_dense.computed_pairs):
            return all_dense
        return min(shaped, all_dense, key=cost)

    def _pieces(self) -> tuple[Pieces, Pieces]:
        """Those that fit variable-length calls, cut as need be, and the uncut ones that are left out."""
        found = find_pieces(self.starts, self.ends, self.shape[0])
        slivers = self._crowded_slivers(found)
        uncut = found[~slivers]
        fused = with_prefixes(uncut)
        # Few sequences with a prefix fit a call, but only as one piece are they square.
        if self.terms.alibi or len(fused) <= self.limits.prefix_sequences:
            uncut = fused
        longest = min(self.most_keys, self.limits.mask_width) if self.terms.dropout else self.most_keys
        pieces = cuts.within_bounds(uncut, longest, self.most_cells)
        if not self.terms.alibi:
            return pieces, found[slivers]
        diagonal, columns = (np.tile(at, self.planes) for at in (self.diagonal, self.columns))
        squares, refused = cuts.for_alibi(pieces, diagonal, columns, self.limits)
        return squares, joined([found[slivers], uncut[np.isin(uncut.whole, refused)]])

    def _crowded_slivers(self, pieces: Pieces) -> NDArray[np.bool_]:
        """Narrow pieces that share a row with many others, each of which would need a call of its own."""
        edges, at = np.unique(np.append(pieces.top, pieces.bottom), return_inverse=True)
        top, bottom = at.reshape(2, -1)
        depth = (np.bincount(top, minlength=len(edges)) - np.bincount(bottom, minlength=len(edges))).cumsum()
        crowded_before = np.append(0, (depth > _MOST_SLIVERS_IN_A_ROW).cumsum())
        return (pieces.width < self.limits.tile) & (crowded_before[bottom] > crowded_before[top])

    def _alibi_offsets(self, pieces: Pieces) -> Ints:
        offsets = self.diagonal[pieces.top % self.shape[0]] - self.columns[pieces.left % self.shape[1]]
        return offsets * self.terms.alibi

    def _with_dense_calls(self, calls: list[PackedCall], starts: Ints, ends: Ints) -> Plan:
        """These calls, and dense ones for these runs."""
        limits, row_blocks, column_blocks = self.limits, self.rows // BLOCK, self.columns // BLOCK
        more = []
        if len(starts):
            tile = limits.tile * -(-max(self.shape) // (limits.tile * dense.MOST_TILES))
            live = dense.live_table(starts, ends, self.shape[0], tile)
            if self.blocks is not None:
                live &= dense.kept_table(self.blocks, row_blocks, column_blocks, tile)
            cells = min(limits.mask_cells, self.most_cells)
            width = limits.mask_width
            if self.terms.bias or self.terms.alibi:
                cells = min(cells, limits.bias_cells // self.heads)
                width = min(width, limits.bias_width)
            more = dense.dense_calls(live, self.shape, tile, self.most_keys, cells, width)
        layout = self.groups, self.order, self.diagonal, self.columns
        return Plan((*calls, *more), *layout, starts, ends, self.blocks, row_blocks, column_blocks)
