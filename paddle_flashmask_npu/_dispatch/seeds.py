"""Where dropout gets its seed."""

from typing import Any

import paddle

from .._core.checks import check_bool, check_float, integer_list
from .._core.paddle_compat import Place, draw_seed, named_generator_seed
from ..backends.dropout import Dropout


def draw_dropout(
    probability: Any, training: Any, fixed_seed_offset: Any, rng_name: Any, place: Place
) -> Dropout | None:
    """Return the dropout of one call on tensors at ``place``, or None if it drops nothing."""
    probability = check_float("dropout", probability)
    if not 0 <= probability < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, got {probability}")
    if not probability or not check_bool("training", training):
        return None
    if fixed_seed_offset is None:
        # Both must fit a signed 64-bit integer.
        return Dropout(probability=probability, seed=draw_seed(place) >> 1, offset=_named_seed(rng_name) % 2**63)
    pair = integer_list("fixed_seed_offset", fixed_seed_offset, minimum=-(2**63), maximum=2**63 - 1)
    if len(pair) != 2:
        raise ValueError(f"fixed_seed_offset must be two integers, a seed and an offset, got {len(pair)}")
    seed, offset = pair.tolist()
    return Dropout(probability=probability, seed=seed, offset=offset)


def seed_offset_tensor(dropout: Dropout | None) -> paddle.Tensor:
    """Return the seed and the offset as int64 ``[2]`` on the host. As ``fixed_seed_offset``, it repeats the pattern."""
    pair = [0, 0] if dropout is None else [dropout.seed, dropout.offset]
    return paddle.to_tensor(pair, dtype="int64", place=paddle.CPUPlace())


def _named_seed(rng_name: Any) -> int:
    """Return the seed of the generator called ``rng_name``, or 0 for no name.

    Only its seed counts: recompute doesn't restore a named generator, so a draw from it would not repeat.
    """
    if not isinstance(rng_name, str):
        raise TypeError(f"rng_name must be a string, got {rng_name!r}")
    seed = named_generator_seed(rng_name) if rng_name else 0
    if seed is None:
        raise ValueError(
            f"rng_name {rng_name!r} names no generator; register it with "
            "paddle.framework.random.set_random_seed_generator, or leave it out"
        )
    return seed
