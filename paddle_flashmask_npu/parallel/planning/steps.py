"""Each algorithm as a list of steps, in which keys and values travel between Ulysses groups (or single ranks)."""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .strategy import Strategy
from .token_ranges import KeySet
from .workload import Needs


class Transfer(NamedTuple):
    """One message: some keys of the group ``owner``, with their values, go from ``source`` to ``target``.

    A source that is not the owner passes on what it received in the step before. A step has at most one transfer for
    each ``(source, target)``, and at most one for each ``(target, gradient_target)``.
    """

    source: int
    target: int
    owner: int
    keys: KeySet
    gradient_target: int
    """Where ``target`` sends the keys' gradients: to the group that holds the keys next, or else to the owner."""


Step = list[Transfer]
"""The transfers that are under way at the same time."""


def make_steps(strategy: Strategy, needs: Needs) -> list[Step]:
    """Return the steps by which the strategy's algorithm brings each group the keys that it needs."""
    if strategy.algorithm == "ring":
        return _ring_steps(needs, strategy.num_ulysses_groups, strategy.inner_ring_size)
    if strategy.algorithm == "allgather":
        return _allgather_steps(needs, strategy.num_ulysses_groups)
    return _direct_steps(needs, strategy.num_ulysses_groups)  # "ulysses" has one group, and so gets no steps.


def _ring_steps(needs: Needs, num_groups: int, inner_ring_size: int) -> list[Step]:
    """Return steps that pass each group's keys round the ring, until no later group needs any of them."""
    steps: dict[int, Step] = defaultdict(list)
    for owner, keys in needs.by_owner.items():
        route = _ring_route(owner, num_groups, inner_ring_size)
        while (owner, route[-1]) not in needs.by_pair:
            route.pop()
        # Gradients follow the keys along the route, and go from its last group back to the owner.
        gradient_targets = [*route[2:], owner]
        for step, (source, target) in enumerate(pairwise(route)):
            steps[step].append(
                Transfer(source=source, target=target, owner=owner, keys=keys, gradient_target=gradient_targets[step])
            )
    return list(steps.values())


def _ring_route(first: int, num_groups: int, inner_ring_size: int) -> list[int]:
    """Return all groups, in the order in which keys visit them: round one inner ring, then across to the next.

    With six groups in inner rings of three, the keys of group 0 visit 0, 1, 2, then 5, 3, 4.
    """
    route = [first]
    for step in range(1, num_groups):
        if step % inner_ring_size == 0:
            route.append((route[-1] + inner_ring_size) % num_groups)
        else:
            ring, index_in_ring = divmod(route[-1], inner_ring_size)
            route.append(ring * inner_ring_size + (index_in_ring + 1) % inner_ring_size)
    return route


def _allgather_steps(needs: Needs, num_groups: int) -> list[Step]:
    """Return one step, in which every group receives every key. A single group needs no step."""
    transfers = [
        Transfer(source=owner, target=target, owner=owner, keys=keys, gradient_target=owner)
        for owner, keys in needs.held.items()
        for target in range(num_groups)
        if target != owner
    ]
    return [transfers] if transfers else []


def _direct_steps(needs: Needs, num_groups: int) -> list[Step]:
    """Return steps in which owners send each reader only the keys that it needs.

    In one step no group sends or receives more keys than the largest group holds, which bounds the memory.
    Each transfer joins the first step that has room for it at both ends.
    """

    def ring_distance_then_owner(pair: tuple[int, int]) -> tuple[int, int]:
        owner, reader = pair
        return (reader - owner) % num_groups, owner

    limit = max(keys.size for keys in needs.held.values())
    # A transfer shares an end with fewer than 2 * num_groups others, so one of that many steps is still empty.
    keys_sent = np.zeros((num_groups, 2 * num_groups), np.int64)  # [group, step]
    keys_received = np.zeros_like(keys_sent)
    steps: dict[int, Step] = defaultdict(list)
    for owner, reader in sorted(needs.by_pair, key=ring_distance_then_owner):
        keys = needs.by_pair[owner, reader]
        has_room = np.maximum(keys_sent[owner], keys_received[reader]) + keys.size <= limit
        step = int(has_room.argmax())
        keys_sent[owner, step] += keys.size
        keys_received[reader, step] += keys.size
        steps[step].append(Transfer(source=owner, target=reader, owner=owner, keys=keys, gradient_target=owner))
    return list(steps.values())
