"""Choosing a mask's calls, and keeping the choice."""

import math
from dataclasses import replace
from functools import cached_property
from itertools import islice, pairwise

import numpy as np
from numpy.typing import NDArray

from ...._core.arrays import Ints
from ...._core.cache import LruCache
from ....masks import families
from ....masks.flashmask import FlashMask, from_runs
from ....masks.intervals import FEW_RUNS
from ....masks.positions import Positions
from ....masks.tile_list import list_tiles
from ....masks.tiles import HIDDEN, PARTIAL, block_mask_tiles, common_planes, live_stretches, live_tiles, tile_table
from . import cuts, dense, packed
from .calls import BYTES_TO_BUILD_A_MASK_PAIR, CallPlan, DenseCall, PackedCall, PlanOptions
from .limits import BIAS_COST, MASK_COST, Limits
from .live_tiles import LiveStretches, LiveTable, LiveTiles, TileGrid, stretches_by_plane
from .patterns import TilePatterns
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
_SCRATCH_BYTES = 224 * 2**20
"""What building the largest mask or bias takes."""
_SPARE_BYTES = 16 * 2**20
"""The runs that fit beside that within 256 MiB. Any more make the dense calls smaller."""
_ROWS_WORTH_A_LAUNCH = 2048
"""Copying this many tokens in and out is taken to cost as much as one more launch."""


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
    """The making of one plan. It holds the mask and the positions with their columns sorted."""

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
        self.block_mask = block_mask
        _, mask_heads, self.num_queries, self.num_keys = mask.shape
        self.head_groups = math.lcm(mask_heads, 1 if block_mask is None else block_mask.shape[1])
        self.planes = options.batch * self.head_groups
        self.heads_in_plane = max(1, options.heads // self.head_groups)
        self.grid = TileGrid(planes=self.planes, num_queries=self.num_queries, num_keys=self.num_keys, tile=limits.tile)

        # Keys that arrive out of order, as in a ring step, would break up every shape.
        is_sorted = bool((positions.columns[1:] >= positions.columns[:-1]).all())
        self.column_order = None if is_sorted else np.argsort(positions.columns, kind="stable")
        if self.column_order is not None:
            mask = mask.slice(None, self.column_order)
            positions = positions.take(slice(None), self.column_order)
        self.mask = mask
        self.positions = positions

        self.max_keys = min(limits.tokens, max(limits.copied_keys, self.planes * self.num_keys))
        self.max_area = limits.dropout_area // self.heads_in_plane if options.dropout else limits.tokens**2

    def _by_plane(self, array: np.ndarray) -> np.ndarray:
        """Broadcast ``[batch or 1, a divisor of head_groups, ...]`` to ``[planes, ...]``."""
        _, heads, *rest = array.shape
        shape = (self.options.batch, heads, self.head_groups // heads, *rest)
        return np.broadcast_to(array[:, :, None], shape).reshape(self.planes, *rest)

    def _own_plane(self, shape: tuple[int, ...]) -> Ints:
        """Return ``[planes]``: which plane serves each, of something whose shape begins with its batch and heads."""
        batch, heads = shape[:2]
        return self._by_plane(np.arange(batch * heads).reshape(batch, heads))

    def _runs_by_plane(self, mask: FlashMask) -> tuple[Ints, Ints]:
        """Return the starts and the ends of a mask of few runs, as ``[runs, planes, keys]``."""
        return self._by_plane(mask.starts).swapaxes(0, 1), self._by_plane(mask.ends).swapaxes(0, 1)

    def plan(self) -> CallPlan:
        """Return variable-length calls if they are few, and otherwise the cheaper of those and dense calls alone."""
        if self.options.bias or self.block_mask is not None or self.mask.max_runs > FEW_RUNS:
            return self._plan_of([], self.mask)
        starts, ends = self._runs_by_plane(self.mask)
        found = find_pieces(starts, ends, self.num_queries, _MAX_PIECES_IN_A_ROW)
        if found is None:
            return self._plan_of([], self.mask)
        pieces, leftovers = self._split_into_pieces(found)
        groups = list(islice(packed.group_pieces(pieces, self._alibi_offsets(pieces)), _MAX_GROUPS + 1))
        if len(groups) > _MAX_GROUPS:
            return self._plan_of([], self.mask)

        calls: list[PackedCall] = []
        for group in groups:
            calls += packed.packed_calls(group, self.limits, max_keys=self.max_keys, max_area=self.max_area)
        if len(leftovers):
            runs = np.reshape(
                runs_within(leftovers, starts, ends), (2, -1, self.options.batch, self.head_groups, self.num_keys)
            )
            leftover_mask = from_runs(zip(*runs, strict=True), self.num_queries, causal=False)
            return self._or_dense(self._plan_of(calls, leftover_mask))
        packed_plan = self._plan_of(calls, None)
        if len(calls) <= _FEW_CALLS or len(groups) == 1:
            return _cut_at_gaps(packed_plan)
        return self._or_dense(packed_plan)

    def _or_dense(self, packed_plan: CallPlan) -> CallPlan:
        """Return a plan that has variable-length calls, or else one of dense calls alone if that is better."""
        # The live tiles bound any dense plan from below. That often settles it, and they are far cheaper to count.
        live_area = self._live_tiles(self.mask).area(1)
        fewest_calls = live_area // self.limits.mask_area
        least_cost = fewest_calls * self.limits.call_cost + live_area * self._dense_pair_cost
        if self._is_within(packed_plan, fewest_calls, live_area) and self._estimated_cost(packed_plan) <= least_cost:
            return packed_plan

        dense_plan = self._plan_of([], self.mask)
        if not self._is_within(packed_plan, len(dense_plan.calls), dense_plan.computed_pairs):
            return dense_plan
        return min(packed_plan, dense_plan, key=self._estimated_cost)

    def _is_within(self, plan: CallPlan, dense_calls: int, dense_pairs: int) -> bool:
        """Return whether a plan keeps to a dense plan's calls and pairs, which no estimate is a reason to exceed."""
        if self.options.alibi or self.options.dropout:  # The bounds are promised for a mask alone.
            return True
        return len(plan.calls) <= max(_MANY_CALLS, dense_calls) and plan.computed_pairs <= dense_pairs

    @property
    def _dense_pair_cost(self) -> float:
        return BIAS_COST if self.options.alibi else MASK_COST

    def _estimated_cost(self, plan: CallPlan) -> float:
        """Return the cost of a plan, where a pair in a variable-length call costs 1."""
        cost: float = len(plan.calls) * self.limits.call_cost
        for call in plan.calls:
            cost += call.computed_pairs * (self._dense_pair_cost if isinstance(call, DenseCall) else 1)
        return cost

    def _split_into_pieces(self, found: Pieces) -> tuple[Pieces, Pieces]:
        """Return the pieces for variable-length calls, cut to fit, and the uncut ones that are left to dense calls."""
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

        diagonal = np.tile(self.positions.diagonal, self.planes)
        columns = np.tile(self.positions.columns, self.planes)
        squares, given_up = cuts.cut_into_squares(pieces, diagonal, columns, self.limits.call_cost)
        return squares, concat_pieces([slivers, uncut[np.isin(uncut.parent, given_up)]])

    def _alibi_offsets(self, pieces: Pieces) -> Ints:
        """Return how far each piece's first row lies after its first column in global positions, or 0 without ALiBi."""
        if not self.options.alibi:
            return np.zeros_like(pieces.top)
        first_rows = self.positions.diagonal[pieces.top % self.num_queries]
        return first_rows - self.positions.columns[pieces.left % self.num_keys]

    def _plan_of(self, packed_calls: list[PackedCall], dense_mask: FlashMask | None) -> CallPlan:
        """Return the plan that has these variable-length calls, and then dense calls that cover ``dense_mask``."""
        plan = CallPlan(
            calls=tuple(packed_calls),
            options=self.options,
            head_groups=self.head_groups,
            column_order=self.column_order,
            diagonal=self.positions.diagonal,
            columns=self.positions.columns,
            runs=None,
            patterns=None,
        )
        if dense_mask is None:
            return plan

        runs = None if dense_mask.max_runs > FEW_RUNS else self._runs_by_plane(dense_mask)
        max_area = self._max_dense_area(run_bytes=0 if runs is None else 2 * 4 * runs[0].size)
        max_width = self.limits.mask_width
        if self.options.bias or self.options.alibi:
            max_width = min(max_width, self.limits.bias_width)
        live = self._live_tiles(dense_mask)
        dense_calls = dense.dense_calls(live, max_keys=self.max_keys, max_area=max_area, max_width=max_width)
        return replace(
            plan,
            calls=(*packed_calls, *dense_calls),
            runs=runs,
            patterns=self._patterns(dense_mask),
        )

    def _max_dense_area(self, run_bytes: int) -> int:
        """Return the largest area of a dense call, whose scratch shares its memory with runs and dropout's bits."""
        limits = self.limits
        heads = self.heads_in_plane
        area = limits.mask_area
        if self.options.dropout:
            bits_to_build_a_pair = 8 * BYTES_TO_BUILD_A_MASK_PAIR
            area = area * bits_to_build_a_pair // (bits_to_build_a_pair + heads)
        if self.options.bias or self.options.alibi:
            area = min(area, limits.bias_area // heads)
        share_left = (_SCRATCH_BYTES - max(0, run_bytes - _SPARE_BYTES)) / _SCRATCH_BYTES
        return min(int(area * max(share_left, 1 / 4)), self.max_area)

    @cached_property
    def _kept_tiles(self) -> Ints | None:
        """The block mask as a `TileTable`, if there is one."""
        if self.block_mask is None:
            return None
        tile = self.grid.tile
        return block_mask_tiles(self.block_mask, self.positions.rows, self.positions.columns, tile, tile)

    def _live_tiles(self, mask: FlashMask) -> LiveTiles:
        """Return the tiles in which this mask shows a pair, and the block mask keeps one."""
        tile = self.grid.tile
        kept = self._kept_tiles
        if kept is None:
            stretches = stretches_by_plane(live_stretches(mask, tile, tile), self._own_plane(mask.shape))
            return LiveStretches(grid=self.grid, stretches=stretches)
        if mask.max_runs <= FEW_RUNS:
            is_live = tile_table(mask.starts, mask.ends, self.num_queries, tile, tile, kept) != HIDDEN
        else:
            tiles = live_tiles(mask, tile, tile, kept)
            is_live = np.zeros((*common_planes(mask.shape, kept), *kept.shape[2:]), np.bool_)
            is_live[tiles.batch, tiles.head, tiles.row, tiles.column] = True
        return LiveTable(grid=self.grid, is_live=self._by_plane(is_live))

    def _patterns(self, mask: FlashMask) -> TilePatterns | None:
        """Return the patterns of the block mask, together with those of this mask if it has many runs.

        Few runs are tested on the device, as their partial tiles may be far more than the runs.
        """
        tile = self.grid.tile
        kept = self._kept_tiles
        if mask.max_runs <= FEW_RUNS:
            if kept is None:
                return None
            if not (kept == PARTIAL).any():
                return TilePatterns(source=kept, own_plane=self._own_plane(kept.shape), tile=tile)
            mask = families.full(self.num_keys, num_queries=self.num_queries)
        tiles = list_tiles(mask, tile, tile, self.block_mask, self.positions)
        return TilePatterns(source=tiles, own_plane=self._own_plane(tiles.planes), tile=tile)


def _cut_at_gaps(plan: CallPlan) -> CallPlan:
    """Cut calls where their tokens skip some, such as a batch row's padding, if the plan then runs in place."""
    if not plan.shares_no_token or plan.runs_in_place:
        return plan
    launches = sum(len(call.gaps) + 1 for call in plan.packed_calls)
    rows = sum(call.num_rows for call in plan.calls)
    if launches > min(_MANY_CALLS, max(_FEW_CALLS, rows // _ROWS_WORTH_A_LAUNCH)):
        return plan
    calls = []
    for call in plan.packed_calls:
        for first, end in pairwise([0, *call.gaps.tolist(), call.sequences]):
            calls.append(replace(call, pieces=call.pieces[first:end]))
    return replace(plan, calls=tuple(calls))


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
