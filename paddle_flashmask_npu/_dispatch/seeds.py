"""Where dropout gets its seed."""

from typing import Any

import paddle
from paddle.base import core

from .._core.checks import check_bool, check_float, integer_list
from ..backends.dropout import Dropout


def draw_dropout(probability: Any, training: Any, fixed_seed_offset: Any, rng_name: Any, place: Any) -> Dropout | None:
    """The dropout of one call on tensors at ``place``, or None if it drops nothing."""
    probability = check_float("dropout", probability)
    if not 0 <= probability < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, got {probability}")
    if not probability or not check_bool("training", training):
        return None
    if fixed_seed_offset is None:
        # The device's generator is the one that recompute restores. Drawing from it here waits for nothing.
        return Dropout(probability, _generator(place).random() >> 1, _named_seed(rng_name) % 2**63)
    pair = integer_list("fixed_seed_offset", fixed_seed_offset, minimum=-(2**63), maximum=2**63 - 1)
    if len(pair) != 2:
        raise ValueError(f"fixed_seed_offset must be two integers, a seed and an offset, got {len(pair)}")
    return Dropout(probability, *pair.tolist())


def seed_offset_tensor(dropout: Dropout | None) -> paddle.Tensor:
    """int64 ``[2]`` on the host. As ``fixed_seed_offset``, it draws the same pattern again."""
    pair = [0, 0] if dropout is None else [dropout.seed, dropout.offset]
    return paddle.to_tensor(pair, dtype="int64", place=paddle.CPUPlace())


def _named_seed(rng_name: Any) -> int:
    """Only its seed counts: recompute doesn't restore a named generator, so a draw from it would not repeat."""
    if not isinstance(rng_name, str):
        raise TypeError(f"rng_name must be a string, got {rng_name!r}")
    if rng_name:
        try:
            return int(core.get_random_seed_generator(rng_name).initial_seed())
        except (RuntimeError, ValueError):
            raise ValueError(
                f"rng_name {rng_name!r} names no generator; register it with "
                "paddle.framework.random.set_random_seed_generator, or leave it out"
            ) from None
    return 0


def _generator(place: Any) -> Any:
    if place.is_gpu_place():
        return core.default_cuda_generator(place.gpu_device_id())
    if place.is_xpu_place():
        return core.default_xpu_generator(place.xpu_device_id())
    if place.is_custom_place():
        return core.default_custom_device_generator(
            paddle.CustomPlace(place.custom_device_type(), place.custom_device_id())
        )
    return core.default_cpu_generator()
