"""One rank's part of a plan: what it sends and receives at each step, and the block of attention that follows."""

from typing import NamedTuple

import numpy as np

from ..._core.arrays import Ints
from ..._core.rows import RowIndex
from ...masks import FlashMask
from ...masks.flashmask import column_runs
from ...masks.positions import Positions
from ..planning.plan import Plan
from ..planning.steps import Step, Transfer


class Block(NamedTuple):
    """One call of a backend: some consecutive queries of this Ulysses group, against the keys of one step."""

    rows: slice
    """The queries, among the group's tokens."""
    mask: FlashMask
    positions: Positions
    keys_in_sequence: RowIndex
    """The keys, among the tokens of the whole sequence."""
    keys_in_received: RowIndex
    """The keys, among all that the step received, laid end to end."""


class RankStep(NamedTuple):
    """The transfers of one step in which this rank's Ulysses group has a part."""

    sends: list[Transfer]
    receives: list[Transfer]
    gradient_receives: list[Transfer]
    """The transfers whose gradients come here in backward, to stay or to be passed on."""
    own_keys_by_target: dict[int, RowIndex]
    """For the transfers above whose keys this group owns: those keys, among the group's tokens."""
    block: Block | None
    """The attention over the received keys, or None if no query here sees any of them."""


class RankSchedule:
    """All that one rank needs of a plan. The plan keeps it, along with what backends derive from its blocks' masks.

    Attributes:
        ulysses_group: The number of this rank's Ulysses group.
        members: The ranks of that group.
        member_index: This rank's index among them.
        group_tokens: The group's tokens, among those of the whole sequence.
        member_tokens: Each member's tokens, among the group's.
        sequence_order: Sorts the members' tokens, laid end to end, into the order of the sequence.
        own_block: The group's attention over its own keys, or None if it has no tokens.
    """

    def __init__(self, plan: Plan, rank: int) -> None:
        self.strategy = plan._strategy
        self.shard_sizes = plan._shard_sizes
        degree = self.strategy.ulysses_degree
        self.ulysses_group, self.member_index = divmod(rank, degree)
        self.members = range(self.ulysses_group * degree, (self.ulysses_group + 1) * degree)

        tokens = np.flatnonzero(plan._rank_of_token // degree == self.ulysses_group)
        holders = plan._rank_of_token[tokens]
        self.group_tokens = RowIndex(tokens, plan.num_tokens)
        self.member_tokens = [RowIndex(np.flatnonzero(holders == member), len(tokens)) for member in self.members]
        tokens_by_member = holders.argsort(kind="stable")
        self.sequence_order = RowIndex(tokens_by_member.argsort(), len(tokens))

        self.own_block = _own_block(plan, self.group_tokens) if len(tokens) else None
        self.steps = [self._rank_step(plan, step) for step in plan._routing.steps_of(self.ulysses_group)]

    def peer_in(self, ulysses_group: int) -> int:
        """Return the rank of another Ulysses group that has the same heads as this rank."""
        return ulysses_group * len(self.members) + self.member_index

    def _rank_step(self, plan: Plan, step: Step) -> RankStep:
        """Sort this group's transfers of one step by its part in them, and work out the block that follows them."""
        group = self.ulysses_group
        tokens = self.group_tokens.positions
        sends = [transfer for transfer in step if transfer.source == group]
        receives = [transfer for transfer in step if transfer.target == group]
        gradient_receives = [transfer for transfer in step if transfer.gradient_target == group]

        own_keys_by_target = {}
        if self.strategy.algorithm != "allgather":  # An all-gather sends all keys, and so picks none out.
            for transfer in sends + gradient_receives:
                if transfer.owner == group:
                    among_own_tokens = tokens.searchsorted(transfer.keys)
                    own_keys_by_target[transfer.target] = RowIndex(among_own_tokens, len(tokens))

        block = None
        if receives:
            received_keys = np.concatenate([transfer.keys for transfer in receives])
            block = _remote_block(plan, tokens, received_keys)
        return RankStep(
            sends=sends,
            receives=receives,
            gradient_receives=gradient_receives,
            own_keys_by_target=own_keys_by_target,
            block=block,
        )


def rank_schedule(plan: Plan, rank: int) -> RankSchedule:
    """Return the rank's schedule, which is built once for each plan."""
    return plan.derived(("schedule", rank), lambda: RankSchedule(plan, rank))


def _own_block(plan: Plan, group_tokens: RowIndex) -> Block:
    """Return the block of all of a Ulysses group's queries against all of its own keys."""
    tokens = group_tokens.positions
    return Block(
        rows=slice(0, len(tokens)),
        mask=plan.mask.slice(tokens, tokens),
        positions=plan._global_positions.take(tokens, tokens),
        keys_in_sequence=group_tokens,
        keys_in_received=RowIndex(np.arange(len(tokens)), len(tokens)),
    )


def _remote_block(plan: Plan, queries: Ints, received_keys: Ints) -> Block | None:
    """Return the block of a group's queries against keys that it received, or None if no query sees any of them.

    Both arrays hold positions in the whole sequence. The block keeps only the keys that some query sees, in ascending
    order, and only the queries from the first to the last that sees one.
    """
    mask = plan.mask.slice(queries, received_keys)
    runs = column_runs(mask)
    if not len(runs.starts):
        return None
    rows = slice(int(runs.starts.min()), int(runs.ends.max()))
    seen_columns = np.flatnonzero(runs.counts().reshape(-1, len(received_keys)).any(axis=0))
    seen_columns = seen_columns[received_keys[seen_columns].argsort(kind="stable")]
    seen_keys = received_keys[seen_columns]
    return Block(
        rows=rows,
        mask=mask.slice(rows, seen_columns),
        positions=plan._global_positions.take(queries[rows], seen_keys),
        keys_in_sequence=RowIndex(seen_keys, plan.num_tokens),
        keys_in_received=RowIndex(seen_columns, len(received_keys)),
    )
