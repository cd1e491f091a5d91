"""One rank's part of a plan: what it sends and receives at each step, and the block of attention that follows."""

from typing import NamedTuple

import numpy as np

from ..._core.arrays import Ints
from ..._core.rows import RowIndex
from ...masks import FlashMask
from ...masks.positions import Positions
from ..planning.plan import Plan
from ..planning.steps import Step, Transfer


class Block(NamedTuple):
    """The attention of a run of this team's rows over some keys."""

    rows: slice
    mask: FlashMask
    positions: Positions
    columns: RowIndex
    """The keys, among the whole sequence's."""
    at_hand: RowIndex
    """The keys, among those that have just arrived."""


class Leg(NamedTuple):
    sends: list[Transfer]
    receives: list[Transfer]
    returns: list[Transfer]
    """The hops whose gradients come here, to stay or to be passed on."""
    own_keys: dict[int, RowIndex]
    """By target, for the hops among the sends and returns that this team owns: their keys among its tokens."""
    block: Block | None


class Itinerary:
    """Built once for each plan and rank, and kept with all that backends derive from its masks."""

    def __init__(self, plan: Plan, rank: int) -> None:
        self.strategy, self.sizes = plan._strategy, plan._shard_sizes
        degree = self.strategy.ulysses_degree
        self.team, self.member = divmod(rank, degree)
        self.members = range(rank - self.member, rank - self.member + degree)
        tokens = np.flatnonzero(plan._rank_of_token // degree == self.team)
        self.rows = RowIndex(tokens, plan.num_tokens)
        """The team's tokens, among the whole sequence's."""
        holders = plan._rank_of_token[tokens]
        self.member_rows = [RowIndex(np.flatnonzero(holders == peer), len(tokens)) for peer in self.members]
        self.team_order = RowIndex(holders.argsort(kind="stable").argsort(), len(tokens))
        """Puts the members' tokens, laid end to end, in the order of the sequence."""
        self.own_block = _own_block(plan, self.rows) if len(tokens) else None
        self.legs = [self._leg(plan, step) for step in plan._steps]

    def peer(self, team: int) -> int:
        """The rank of another team that has the same heads as this one."""
        return team * len(self.members) + self.member

    def _leg(self, plan: Plan, step: Step) -> Leg:
        sends = [hop for hop in step if hop.source == self.team]
        receives = [hop for hop in step if hop.target == self.team]
        returns = [hop for hop in step if hop.gradient_target == self.team]
        tokens = self.rows.positions
        own_keys = {
            hop.target: RowIndex(tokens.searchsorted(hop.keys.positions()), len(tokens))
            for hop in sends + returns
            if hop.owner == self.team and self.strategy.algorithm != "allgather"
        }
        arrived = [hop.keys.positions() for hop in receives]
        block = _remote_block(plan, tokens, np.concatenate(arrived)) if arrived else None
        return Leg(sends, receives, returns, own_keys, block)


def itinerary(plan: Plan, rank: int) -> Itinerary:
    return plan.derived(("itinerary", rank), lambda: Itinerary(plan, rank))


def _own_block(plan: Plan, rows: RowIndex) -> Block:
    tokens, count = rows.positions, len(rows)
    mask, positions = plan.mask.slice(tokens, tokens), plan._global_positions.take(tokens, tokens)
    return Block(slice(0, count), mask, positions, rows, RowIndex(np.arange(count), count))


def _remote_block(plan: Plan, tokens: Ints, arrived: Ints) -> Block | None:
    """Only the keys that some row sees, in ascending order, and only the run of rows that see them."""
    mask = plan.mask.slice(tokens, arrived)
    present = mask.ends > 0
    if not present.any():
        return None
    rows = slice(int(mask.starts[present].min()), int(mask.ends.max()))
    seen = np.flatnonzero(present.any(axis=(0, 1, 2)))
    seen = seen[arrived[seen].argsort(kind="stable")]
    return Block(
        rows,
        mask.slice(rows, seen),
        plan._global_positions.take(tokens[rows], arrived[seen]),
        RowIndex(arrived[seen], plan.num_tokens),
        RowIndex(seen, len(arrived)),
    )
