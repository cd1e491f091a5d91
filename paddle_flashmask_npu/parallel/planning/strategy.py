"""The choices that, with a mask, make a plan."""

from typing import Any, NamedTuple

from ..._core.checks import check_bool, check_choice, check_int
from .placements import MAX_RANKS, PLACEMENTS

DEFAULT_PLACEMENTS = {"adaptive": "adaptive", "ring": "zigzag", "allgather": "zigzag", "ulysses": "contiguous"}


class Strategy(NamedTuple):
    world_size: int
    algorithm: str
    placement: str
    ulysses_degree: int
    """The ranks in a team. They are consecutive, and share their tokens by splitting the heads."""
    inner_ring_size: int
    gather_kv: bool

    @property
    def teams(self) -> int:
        return self.world_size // self.ulysses_degree


def checked_strategy(
    world_size: Any, algorithm: Any, placement: Any, ulysses_degree: Any, inner_ring_size: Any, gather_kv: Any
) -> Strategy:
    world_size = check_int("world_size", world_size, minimum=1, maximum=MAX_RANKS)
    algorithm = check_choice("algorithm", algorithm, tuple(DEFAULT_PLACEMENTS))
    placement = check_choice("placement", placement, (None, *PLACEMENTS)) or DEFAULT_PLACEMENTS[algorithm]
    degree = _divisor("ulysses_degree", ulysses_degree, world_size, "the number of ranks")
    if degree > 1 and (algorithm == "allgather" or (algorithm == "ulysses" and degree < world_size)):
        raise ValueError(f"ulysses_degree={degree} goes with algorithm 'ring' or 'adaptive', got {algorithm!r}")
    if algorithm == "ulysses":
        degree = world_size
    if inner_ring_size is not None and algorithm != "ring":
        raise ValueError(f"inner_ring_size goes with algorithm 'ring', got {algorithm!r}")
    teams = world_size // degree
    inner = teams if inner_ring_size is None else inner_ring_size
    inner = _divisor("inner_ring_size", inner, teams, "the ring's size (ranks / ulysses_degree)")
    if check_bool("gather_kv", gather_kv) and algorithm != "ulysses":
        raise ValueError(f"gather_kv=True goes with algorithm 'ulysses', got {algorithm!r}")
    return Strategy(world_size, algorithm, placement, degree, inner, bool(gather_kv))


def _divisor(name: str, value: Any, total: int, what: str) -> int:
    value = check_int(name, value, minimum=1)
    if total % value:
        raise ValueError(f"{name} must divide {what}, {total}, got {value}")
    return value
