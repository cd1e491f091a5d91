"""Each algorithm as steps, in which keys and values travel between Ulysses groups (or single ranks).

What all groups must agree on, such as each message's step, is worked out from the numbers of keys alone. A group then
lists only the transfers in which it has a part.
"""

from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from ..._core.arrays import Ints
from .needs import Needs
from .strategy import Strategy
from .token_ranges import change_points

OPEN_STEPS = 16
"""Under ``"adaptive"``, a transfer looks for room in this many of the latest steps, which bounds the planning time."""


class Transfer(NamedTuple):
    """One message: some keys of the group ``owner``, with their values, go from ``source`` to ``target``.

    A source that is not the owner passes on what it received in the step before. A step has at most one transfer for
    each ``(source, target)``, and at most one for each ``(target, gradient_target)``.
    """

    source: int
    target: int
    owner: int
    keys: Ints
    """Their positions in the whole sequence, in ascending order."""
    gradient_target: int
    """Where ``target`` sends the keys' gradients: to the group that holds the keys next, or else to the owner."""


Step = list[Transfer]
"""The transfers that are under way at the same time."""


class Routing(Protocol):
    """How one algorithm brings each group the keys that it needs."""

    num_steps: int
    keys_sent: int
    """The keys in all groups' transfers together."""

    def steps_of(self, group: int) -> list[Step]:
        """Return every step, with the transfers that have this group as their source, target or gradient target."""


def make_routing(strategy: Strategy, needs: Needs, group_sizes: Ints) -> Routing:
    """Return the routing of the strategy's algorithm, for groups that hold ``group_sizes`` tokens."""
    if strategy.algorithm == "ring":
        return _Ring(needs, strategy.inner_ring_size)
    if strategy.algorithm == "allgather":
        return _AllGather(needs, group_sizes)
    return _Direct(needs, limit=int(group_sizes.max()))  # "ulysses" has one group, and so gets no steps.


class _Ring:
    """Passes each group's keys round the ring, until no later group needs any of them.

    Keys go round one inner ring, then across to the next. With six groups in inner rings of three, the keys of group 0
    visit 0, 1, 2, then 5, 3, 4.
    """

    def __init__(self, needs: Needs, inner_ring_size: int) -> None:
        self._needs = needs
        num_groups = len(needs.sizes)
        hops = np.arange(num_groups, dtype=np.int16)
        crossings = hops // inner_ring_size
        first_ring, first_index = np.divmod(hops[:, None], inner_ring_size)
        ring = (first_ring + crossings) % (num_groups // inner_ring_size)
        # [owner, hop]: the group that has the owner's keys after that many hops.
        self._routes = ring * inner_ring_size + (first_index + hops - crossings) % inner_ring_size
        is_needed = np.take_along_axis(needs.sizes > 0, self._routes, axis=1)
        self._last_hops = (is_needed * hops).max(axis=1)
        self.num_steps = int(self._last_hops.max())
        self.keys_sent = int(needs.shared_sizes @ self._last_hops)

    def steps_of(self, group: int) -> list[Step]:
        steps: list[Step] = [[] for _ in range(self.num_steps)]
        arrivals = (self._routes == group).argmax(axis=1)
        for owner, keys in self._needs.shared(arrivals <= self._last_hops).items():
            route = self._routes[owner]
            last_hop = int(self._last_hops[owner])
            arrival = int(arrivals[owner])
            # Gradients follow the keys along the route, and go from its last group back to the owner.
            gradient_hop = last_hop if owner == group else arrival - 1
            for hop in {gradient_hop, arrival, arrival + 1}:
                if 1 <= hop <= last_hop:
                    transfer = Transfer(
                        source=int(route[hop - 1]),
                        target=int(route[hop]),
                        owner=owner,
                        keys=keys,
                        gradient_target=owner if hop == last_hop else int(route[hop + 1]),
                    )
                    steps[hop - 1].append(transfer)
        return steps


class _AllGather:
    """One step, in which every group receives every key. A single group needs no step."""

    def __init__(self, needs: Needs, group_sizes: Ints) -> None:
        self._needs = needs
        self._num_groups = len(group_sizes)
        self.num_steps = min(self._num_groups - 1, 1)
        self.keys_sent = int(group_sizes.sum()) * (self._num_groups - 1)

    def steps_of(self, group: int) -> list[Step]:
        transfers = [
            _from_owner(owner, target, keys)
            for owner, keys in self._needs.held().items()
            for target in (range(self._num_groups) if owner == group else [group])
            if target != owner
        ]
        return [transfers] * self.num_steps


class _Direct:
    """Owners send each reader only the keys that it needs.

    In one step no group sends or receives more than ``limit`` keys, which bounds the memory. Transfers take their turns
    by how far round the groups they go, and each joins the first open step that has room for it at both ends. Those
    that go equally far have different owners and different readers, so they all choose at once.
    """

    def __init__(self, needs: Needs, limit: int) -> None:
        self._needs = needs
        num_groups = len(needs.sizes)
        self.num_steps = 0
        self.keys_sent = int(needs.sizes.sum(dtype=np.int64))
        self._step_of_pair = np.zeros(needs.sizes.shape, np.int16)  # [owner, reader]
        if not self.keys_sent:
            return

        all_owners, all_readers = needs.sizes.nonzero()
        distances = ((all_readers - all_owners) % num_groups).astype(np.int16)
        by_distance = distances.argsort(kind="stable")
        # Each distance adds at most one step. Both arrays are [step, group].
        keys_sent = np.zeros((num_groups, num_groups), np.int32)
        keys_received = np.zeros((num_groups, num_groups), np.int32)
        for first, end in pairwise(change_points(distances[by_distance]).tolist()):
            owners = all_owners[by_distance[first:end]]
            readers = all_readers[by_distance[first:end]]
            sizes = needs.sizes[owners, readers]
            open_steps = slice(max(self.num_steps - OPEN_STEPS, 0), self.num_steps + 1)  # The last one is empty.
            taken = np.maximum(keys_sent[open_steps].take(owners, 1), keys_received[open_steps].take(readers, 1))
            steps = open_steps.start + (taken + sizes <= limit).argmax(axis=0)
            keys_sent[steps, owners] += sizes
            keys_received[steps, readers] += sizes
            self._step_of_pair[owners, readers] = steps
            self.num_steps = max(self.num_steps, int(steps.max()) + 1)

    def steps_of(self, group: int) -> list[Step]:
        transfers = [_from_owner(group, reader, keys) for reader, keys in self._needs.read_from(group).items()]
        transfers += [_from_owner(owner, group, keys) for owner, keys in self._needs.read_by(group).items()]
        steps: list[Step] = [[] for _ in range(self.num_steps)]
        for transfer in transfers:
            steps[self._step_of_pair[transfer.owner, transfer.target]].append(transfer)
        return steps


def _from_owner(owner: int, target: int, keys: Ints) -> Transfer:
    """Return a transfer straight from the keys' owner, to which their gradients go straight back."""
    return Transfer(source=owner, target=target, owner=owner, keys=keys, gradient_target=owner)
