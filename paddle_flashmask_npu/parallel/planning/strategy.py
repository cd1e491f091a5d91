"""The options that, together with a mask, make a plan."""

from typing import NamedTuple

from ..._core.checks import check_bool, check_choice, check_int
from .placements import MAX_RANKS, PLACEMENTS

DEFAULT_PLACEMENTS = {"adaptive": "adaptive", "ring": "zigzag", "allgather": "zigzag", "ulysses": "contiguous"}
"""Every algorithm, with the placement that it uses unless the caller names one."""


class Strategy(NamedTuple):
    """The checked options of `make_plan`, with the defaults filled in. Stored plans hold these fields."""

    world_size: int
    algorithm: str
    placement: str
    ulysses_degree: int
    """The ranks in a Ulysses group. They are consecutive, and they pool their tokens and split the heads."""
    inner_ring_size: int
    """The Ulysses groups in an inner ring. A ring of one level has them all."""
    gather_kv: bool

    @property
    def num_ulysses_groups(self) -> int:
        return self.world_size // self.ulysses_degree


def checked_strategy(
    world_size: int,
    algorithm: str,
    *,
    placement: str | None,
    ulysses_degree: int,
    inner_ring_size: int | None,
    gather_kv: bool,
) -> Strategy:
    """Return the strategy for a caller's options, or raise if one is invalid or does not go with the algorithm."""
    world_size = check_int("world_size", world_size, minimum=1, maximum=MAX_RANKS)
    algorithm = check_choice("algorithm", algorithm, tuple(DEFAULT_PLACEMENTS))
    placement = check_choice("placement", placement, (None, *PLACEMENTS))

    ulysses_degree = _checked_divisor("ulysses_degree", ulysses_degree, world_size, "the number of ranks")
    asks_for_hybrid = ulysses_degree > 1 and not (algorithm == "ulysses" and ulysses_degree == world_size)
    if asks_for_hybrid and algorithm not in ("ring", "adaptive"):
        raise ValueError(f"ulysses_degree={ulysses_degree} goes with algorithm 'ring' or 'adaptive', got {algorithm!r}")
    if algorithm == "ulysses":
        ulysses_degree = world_size

    ring_size = world_size // ulysses_degree
    if inner_ring_size is None:
        inner_ring_size = ring_size
    elif algorithm != "ring":
        raise ValueError(f"inner_ring_size goes with algorithm 'ring', got {algorithm!r}")
    inner_ring_size = _checked_divisor(
        "inner_ring_size", inner_ring_size, ring_size, "the ring's size (ranks / ulysses_degree)"
    )

    gather_kv = check_bool("gather_kv", gather_kv)
    if gather_kv and algorithm != "ulysses":
        raise ValueError(f"gather_kv=True goes with algorithm 'ulysses', got {algorithm!r}")
    return Strategy(
        world_size=world_size,
        algorithm=algorithm,
        placement=placement or DEFAULT_PLACEMENTS[algorithm],
        ulysses_degree=ulysses_degree,
        inner_ring_size=inner_ring_size,
        gather_kv=bool(gather_kv),
    )


def _checked_divisor(name: str, value: int, total: int, total_name: str) -> int:
    """Return ``value`` if it is a positive integer that divides ``total``. The names are for the error message."""
    value = check_int(name, value, minimum=1)
    if total % value:
        raise ValueError(f"{name} must divide {total_name}, {total}, got {value}")
    return value
