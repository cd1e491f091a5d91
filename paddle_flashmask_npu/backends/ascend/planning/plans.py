"""Choosing a mask's calls, and keeping the choice."""

import math
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...._core.arrays import Ints
from ...._core.cache import LruCache
from ....masks.flashmask import FlashMask
from ....masks.positions import Positions
from ....masks.tiles import BLOCK, HIDDEN, block_mask_tiles, tile_table
from . import cuts, dense, packed
from .calls import CallPlan, DenseCall, PackedCall
from .limits import BIAS_COST, MASK_COST, Limits
from .pieces import Pieces, concat_pieces, find_pieces, runs_within, with_prefixes

LIMITS = Limits()

_PLANS_KEPT = 8
"""Each mask keeps this many plans. They differ by their options, and a block mask may be new at every step."""
_FEW_CALLS = 8
"""A plan of this many variable-length calls, or fewer, is taken without comparing it with a dense one."""
_MANY_CALLS = 64
"""A plan may have more calls than this only if a dense one would have too, or if ALiBi or dropout needs them."""
_MAX_GROUPS = 1024
"""Planning gives up on variable-length calls once the pieces fall into more groups than this."""
_MAX_PIECES_IN_A_ROW = 8
"""Where more pieces than this share a row, the narrow ones go to dense calls."""


class PlanOptions(NamedTuple):
    """What a plan depends on, besides the mask, the positions and the block mask."""

    batch: int
    heads: int
    alibi: bool = False
    """Whether the calls use the operator's own ALiBi wherever it fits, and ALiBi as a bias elsewhere."""
    bias: bool = False
    """Whether every call takes a bias tensor, which holds any ALiBi too."""
    dropout: bool = False


def plan_for(
    mask: FlashMask, positions: Positions, options: PlanOptions, block_mask: NDArray[np.bool_] | None = None
) -> CallPlan:
    """Return the calls for a mask that has at least one row and one column. The mask keeps its latest plans.

    ``block_mask`` is ``[batch or 1, mask heads, row blocks, column blocks]``, and True keeps a block.
    """
    if block_mask is not None and block_mask.all():
        block_mask = None
    block_contents = None if block_mask is None else (block_mask.shape, block_mask.tobytes())
    plans: LruCache = mask.derived("ascend plans", lambda: LruCache(_PLANS_KEPT))
    return plans.get(
        (positions, options, LIMITS, block_contents),
        lambda: _Planner(mask, positions, options, block_mask, LIMITS).plan(),
    )


class _Planner:
    """The making of one plan. It holds the mask as ``[runs, planes, keys]`` runs, with its columns sorted."""

    def __init__(
        self,
        mask: FlashMask,
        positions: Positions,
        options: PlanOptions,
        block_mask: NDArray[np.bool_] | None,
        limits: Limits,
    ) -> None:
        self.options = options
        self.limits = limits
        _, mask_heads, self.num_queries, self.num_keys = mask.shape
        self.head_groups = math.lcm(mask_heads, 1 if block_mask is None else block_mask.shape[1])
        self.planes = options.batch * self.head_groups
        self.heads_in_plane = max(1, options.heads // self.head_groups)

        # Keys that arrive out of order, as in a ring step, would break up every shape.
        is_sorted = bool((positions.columns[1:] >= positions.columns[:-1]).all())
        self.column_order = None if is_sorted else np.argsort(positions.columns, kind="stable")
        order = slice(None) if self.column_order is None else self.column_order
        self.rows = positions.rows
        self.diagonal = positions.diagonal
        self.columns = positions.columns[order]
        self.starts = self._by_plane(mask.starts[..., order]).swapaxes(0, 1)
        self.ends = self._by_plane(mask.ends[..., order]).swapaxes(0, 1)
        self.blocks = None if block_mask is None else self._by_plane(block_mask)

        self.max_keys = min(limits.tokens, max(limits.copied_keys, self.planes * self.num_keys))
        self.max_area = limits.dropout_area // self.heads_in_plane if options.dropout else limits.tokens**2

    def _by_plane(self, array: np.ndarray) -> np.ndarray:
        """Broadcast ``[batch or 1, a divisor of head_groups, ...]`` to ``[planes, ...]``."""
        _, heads, *rest = array.shape
        shape = (self.options.batch, heads, self.head_groups // heads, *rest)
        return np.broadcast_to(array[:, :, None], shape).reshape(self.planes, *rest)

    def plan(self) -> CallPlan:
        """Return variable-length calls if they are few, and otherwise the cheaper of those and dense calls alone."""
        if self.options.bias or self.blocks is not None:
            return self._dense_plan()
        pieces, leftovers = self._split_into_pieces()
        groups = list(islice(packed.group_pieces(pieces, self._alibi_offsets(pieces)), _MAX_GROUPS + 1))
        if len(groups) > _MAX_GROUPS:
            return self._dense_plan()

        calls: list[PackedCall] = []
        for group in groups:
            calls += packed.packed_calls(group, self.limits, max_keys=self.max_keys, max_area=self.max_area)
        if len(leftovers):
            dense_starts, dense_ends = runs_within(leftovers, self.starts, self.ends)
            return self._cheaper(self._plan_of(calls, dense_starts, dense_ends), self._dense_plan())
        packed_plan = self._plan_of(calls, self.starts[:0], self.ends[:0])
        if len(calls) <= _FEW_CALLS or len(groups) == 1:
            return packed_plan
        return self._cheaper(packed_plan, self._dense_plan())

    def _cheaper(self, packed_plan: CallPlan, dense_plan: CallPlan) -> CallPlan:
        """Choose between a plan that has variable-length calls and one that has dense calls alone."""
        # For a mask alone, the dense plan bounds the calls and the pairs. An estimate is no reason to exceed either.
        if not (self.options.alibi or self.options.dropout):
            too_many_calls = len(packed_plan.calls) > max(_MANY_CALLS, len(dense_plan.calls))
            if too_many_calls or packed_plan.computed_pairs > dense_plan.computed_pairs:
                return dense_plan
        return min(packed_plan, dense_plan, key=self._estimated_cost)

    def _estimated_cost(self, plan: CallPlan) -> float:
        """Return the cost of a plan, where a pair in a variable-length call costs 1."""
        dense_pair_cost = BIAS_COST if self.options.alibi else MASK_COST
        cost: float = len(plan.calls) * self.limits.call_cost
        for call in plan.calls:
            cost += call.computed_pairs * (dense_pair_cost if isinstance(call, DenseCall) else 1)
        return cost

    def _split_into_pieces(self) -> tuple[Pieces, Pieces]:
        """Return the pieces for variable-length calls, cut to fit, and the uncut ones that are left to dense calls."""
        found = find_pieces(self.starts, self.ends, self.num_queries)
        is_sliver = _crowded_slivers(found, self.limits.tile)
        slivers = found[is_sliver]
        uncut = found[~is_sliver]

        # A call takes few sequences with a prefix, so many are better left in two parts. But ALiBi needs the squares.
        prefixed = with_prefixes(uncut)
        if self.options.alibi or len(prefixed) <= self.limits.prefix_sequences:
            uncut = prefixed
        max_side = min(self.max_keys, self.limits.mask_width) if self.options.dropout else self.max_keys
        pieces = cuts.cut_to_size(uncut, max_side=max_side, max_area=self.max_area)
        if not self.options.alibi:
            return pieces, slivers

        diagonal = np.tile(self.diagonal, self.planes)
        columns = np.tile(self.columns, self.planes)
        squares, given_up = cuts.cut_into_squares(pieces, diagonal, columns, self.limits.call_cost)
        return squares, concat_pieces([slivers, uncut[np.isin(uncut.parent, given_up)]])

    def _alibi_offsets(self, pieces: Pieces) -> Ints:
        """Return how far each piece's first row lies after its first column in global positions, or 0 without ALiBi."""
        if not self.options.alibi:
            return np.zeros_like(pieces.top)
        return self.diagonal[pieces.top % self.num_queries] - self.columns[pieces.left % self.num_keys]

    def _dense_plan(self) -> CallPlan:
        """Return the plan that covers the whole mask with dense calls."""
        return self._plan_of([], self.starts, self.ends)

    def _plan_of(self, packed_calls: list[PackedCall], dense_starts: Ints, dense_ends: Ints) -> CallPlan:
        """Return the plan that has these variable-length calls, and then dense calls that cover these runs."""
        return CallPlan(
            calls=(*packed_calls, *self._dense_calls(dense_starts, dense_ends)),
            head_groups=self.head_groups,
            column_order=self.column_order,
            diagonal=self.diagonal,
            columns=self.columns,
            starts=dense_starts,
            ends=dense_ends,
            blocks=self.blocks,
            row_blocks=self.rows // BLOCK,
            column_blocks=self.columns // BLOCK,
        )

    def _dense_calls(self, starts: Ints, ends: Ints) -> list[DenseCall]:
        """Return dense calls over the tiles that these ``[runs, planes, keys]`` runs touch and the block mask keeps."""
        if not len(starts):
            return []
        limits = self.limits
        grid = dense.TileGrid.for_plane(self.num_queries, self.num_keys, limits.tile)
        # To the tile functions, the planes are the heads of one batch row.
        kept = None
        if self.blocks is not None:
            kept = block_mask_tiles(self.blocks[None], self.rows, self.columns, grid.tile, grid.tile)
        starts = starts.swapaxes(0, 1)[None]
        ends = ends.swapaxes(0, 1)[None]
        live = tile_table(starts, ends, self.num_queries, grid.tile, grid.tile, kept)[0] != HIDDEN

        max_area = min(limits.mask_area, self.max_area)
        max_width = limits.mask_width
        if self.options.bias or self.options.alibi:
            max_area = min(max_area, limits.bias_area // self.heads_in_plane)
            max_width = min(max_width, limits.bias_width)
        return dense.dense_calls(live, grid, max_keys=self.max_keys, max_area=max_area, max_width=max_width)


def _crowded_slivers(pieces: Pieces, tile: int) -> NDArray[np.bool_]:
    """Return which pieces are narrower than a tile and share a row with many others.

    No call holds a row twice, so each of those would need a variable-length call of its own.
    """
    # Between two neighbouring edges, every row lies in the same pieces.
    edges, edge_numbers = np.unique(np.append(pieces.top, pieces.bottom), return_inverse=True)
    top_edge, bottom_edge = edge_numbers.reshape(2, -1)
    begins = np.bincount(top_edge, minlength=len(edges))
    finishes = np.bincount(bottom_edge, minlength=len(edges))
    is_crowded = (begins - finishes).cumsum() > _MAX_PIECES_IN_A_ROW
    crowded_before = np.append(0, is_crowded.cumsum())
    has_a_crowded_row = crowded_before[bottom_edge] > crowded_before[top_edge]
    return (pieces.width < tile) & has_a_crowded_row
