"""`Plan`: where each token lives, and how keys reach the queries that see them."""

import hashlib
from functools import cached_property
from typing import Any

import numpy as np

from ..._core.arrays import Ints
from ..._core.checks import check_int
from ...masks import FlashMask
from ...masks.flashmask import Immutable
from ...masks.positions import Positions, whole_positions
from . import schedules
from .placements import PLACEMENTS
from .plotting import plot
from .strategy import Strategy, checked_strategy
from .workload import Needs, needed_keys, row_work


class Plan(Immutable):
    """The same plain data on every rank. `make_plan` and `ContextParallel.plan` make one.

    Attributes:
        mask: The whole sequence's `FlashMask`.
    """

    mask: FlashMask
    _coordinates: Positions
    _strategy: Strategy
    _ranks: Ints
    _needs: Needs
    _steps: list[schedules.Step]

    def __init__(
        self, mask: FlashMask, strategy: Strategy, like: "Plan | None" = None, coordinates: Positions | None = None
    ) -> None:
        _check_mask(mask)
        if like is None:
            ranks = PLACEMENTS[strategy.placement](mask, strategy.world_size, strategy.ulysses_degree)
        else:
            _check_like(like, mask, strategy)
            ranks, strategy = like._ranks, strategy._replace(placement=like._strategy.placement)
        needs = needed_keys(mask, ranks // strategy.ulysses_degree)
        self.__dict__.update(
            mask=mask,
            _coordinates=coordinates or whole_positions(mask),
            _strategy=strategy,
            _ranks=ranks,
            _needs=needs,
            _steps=_steps(strategy, needs),
        )

    @property
    def world_size(self) -> int:
        return self._strategy.world_size

    @property
    def num_tokens(self) -> int:
        return len(self._ranks)

    def positions(self, rank: int) -> Ints:
        """The rank's global token positions: int64, ascending."""
        return np.flatnonzero(self._ranks == check_int("rank", rank, maximum=self.world_size - 1))

    @cached_property
    def load(self) -> float:
        """The busiest rank's visible pairs over the mean. A Ulysses team counts as sharing its pairs evenly."""
        work = self._team_work
        return float(work.max() / work.mean()) if work.any() else 1.0

    @cached_property
    def kv_tokens_sent(self) -> int:
        """Key/value tokens moved in one forward pass, over all ranks. Part of a token's heads is part of a token."""
        degree = self._strategy.ulysses_degree
        within_teams = self.num_tokens * (degree - 1) // (1 if self._strategy.gather_kv else degree)
        return within_teams + sum(hop.keys.size for step in self._steps for hop in step)

    def plot(self, path: Any = None, *, ax: Any = None) -> Any:
        """Draw who holds and who needs each token, save it to ``path`` if given, and return matplotlib's axes."""
        return plot(self._ranks, self._strategy, self._needs, path, ax)

    def __repr__(self) -> str:
        strategy = self._strategy
        hybrid = f" over Ulysses teams of {strategy.ulysses_degree}" * (1 < strategy.ulysses_degree < self.world_size)
        plain_ring = max(self.num_tokens * (self.world_size - 1), 1)
        return (
            f"Plan({self.num_tokens} tokens on {self.world_size} ranks, {strategy.algorithm}{hybrid}, "
            f"{strategy.placement} placement, steps {len(self._steps)}, load {self.load:.3f}, "
            f"{self.kv_tokens_sent} key/value tokens sent = {self.kv_tokens_sent / plain_ring:.1%} of a plain ring)"
        )

    def __getstate__(self) -> dict[str, Any]:
        # Leaves out what was derived, which may live on a device.
        coordinates = self._coordinates.take(slice(None), slice(None))
        return {name: value for name, value in self.__dict__.items() if name != "_derived"} | {
            "_coordinates": coordinates
        }

    @cached_property
    def _sizes(self) -> list[int]:
        return np.bincount(self._ranks, minlength=self.world_size).tolist()

    @cached_property
    def _team_work(self) -> Ints:
        return np.bincount(self._ranks // self._strategy.ulysses_degree, row_work(self.mask), self._strategy.teams)

    @cached_property
    def _facts(self) -> dict[str, Any]:
        """What ranks compare to know that they have the same plan."""
        return self._strategy._asdict() | {
            "the mask": f"{self.mask} #{_digest(self.mask.starts, self.mask.ends, self._coordinates.diagonal)}",
            "the tokens' ranks": f"#{_digest(self._ranks)}",
        }


def make_plan(
    mask: FlashMask,
    world_size: int,
    algorithm: str = "adaptive",
    *,
    placement: str | None = None,
    ulysses_degree: int = 1,
    inner_ring_size: int | None = None,
    gather_kv: bool = False,
    like: Plan | None = None,
) -> Plan:
    """The plan that a `ContextParallel` with these options would make. It needs no process group, nor Paddle."""
    strategy = checked_strategy(world_size, algorithm, placement, ulysses_degree, inner_ring_size, gather_kv)
    return Plan(mask, strategy, like)


def _steps(strategy: Strategy, needs: Needs) -> list[schedules.Step]:
    if strategy.algorithm == "ring":
        return schedules.ring_steps(needs, strategy.teams, strategy.inner_ring_size)
    if strategy.algorithm == "allgather":
        return schedules.allgather_steps(needs, strategy.teams)
    return schedules.direct_steps(needs, strategy.teams)


def _check_mask(mask: Any) -> None:
    if not isinstance(mask, FlashMask):
        raise TypeError(
            f"mask must be a FlashMask, got {type(mask).__name__}; "
            "make one with FlashMask(startend_row_indices, causal=...)"
        )
    if mask.num_queries != mask.num_keys or not mask.num_keys:
        raise ValueError(
            "mask must be square, with at least one token, for context parallelism; "
            f"got {mask.num_queries} queries and {mask.num_keys} keys"
        )


def _check_like(like: Any, mask: FlashMask, strategy: Strategy) -> None:
    if not isinstance(like, Plan):
        raise TypeError(f"like must be a Plan or None, got {type(like).__name__}")
    if (like.num_tokens, like.world_size) != (mask.num_keys, strategy.world_size):
        raise ValueError(
            f"like must be a plan of {mask.num_keys} tokens on {strategy.world_size} ranks, "
            f"got one of {like.num_tokens} on {like.world_size}"
        )


def _digest(*arrays: Ints) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:12]
