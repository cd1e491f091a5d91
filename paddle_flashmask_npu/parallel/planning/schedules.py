"""Each algorithm as a list of steps. Steps are between teams: single ranks, or the ranks that share Ulysses."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from .spans import Keys
from .workload import Needs


class Hop(NamedTuple):
    """Some keys and values go from ``source`` to ``target``.

    A source that isn't the owner passes on what it got in the step before. A step has at most one hop for each
    ``(source, target)``, and at most one for each ``(target, onward)``.
    """

    source: int
    target: int
    owner: int
    keys: Keys
    onward: int
    """Where the target sends their gradients: to the team that holds them next, or home to the owner."""


Step = list[Hop]


def ring_steps(needs: Needs, teams: int, inner_size: int) -> list[Step]:
    """Each team's keys go round its inner ring, then round each other one, until no later team needs any."""
    steps: dict[int, Step] = defaultdict(list)
    for owner, keys in needs.by_owner.items():
        route = [owner]
        for step in range(1, teams):
            ring, seat = divmod(route[-1], inner_size)
            within = ring * inner_size + (seat + 1) % inner_size
            route.append(within if step % inner_size else (route[-1] + inner_size) % teams)
        while (owner, route[-1]) not in needs.by_pair:
            route.pop()
        for step, (source, target, onward) in enumerate(zip(route, route[1:], [*route[2:], owner], strict=False)):
            steps[step].append(Hop(source, target, owner, keys, onward))
    return list(steps.values())


def allgather_steps(needs: Needs, teams: int) -> list[Step]:
    """One step, in which every team gets every key."""
    held = needs.held.items()
    hops = [Hop(owner, to, owner, keys, owner) for owner, keys in held for to in range(teams) if to != owner]
    return [hops] if hops else []


def direct_steps(needs: Needs, teams: int) -> list[Step]:
    """Owners send only what is needed, in few steps. In each, no team sends or receives more than the largest holds."""
    limit = max(keys.size for keys in needs.held.values())
    steps: dict[int, Step] = defaultdict(list)
    sent, received = np.zeros((2, teams, 2 * teams), np.int64)
    for owner, reader in sorted(needs.by_pair, key=lambda pair: ((pair[1] - pair[0]) % teams, pair[0])):
        keys = needs.by_pair[owner, reader]
        step = int(np.argmax(np.maximum(sent[owner], received[reader]) + keys.size <= limit))
        sent[owner, step] += keys.size
        received[reader, step] += keys.size
        steps[step].append(Hop(owner, reader, owner, keys, owner))
    return list(steps.values())
