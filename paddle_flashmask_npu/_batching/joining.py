"""Joining the values of several samples into the fields of one packed row."""

import numpy as np

from .._core.checks import host_array
from .documents import POSITION_AXES, tail_positions, token_axis
from .fields import MEDIA_FIELDS, Fields


def join_tokens(parts: list[np.ndarray], tail_length: int, fill: int) -> np.ndarray:
    """Return int64 ``[1, T]``: each sample's ``[tokens]`` values end to end, and then a tail that holds ``fill``."""
    return np.concatenate([*parts, np.full(tail_length, fill)], dtype=np.int64)[None]


def join_positions(parts: list[np.ndarray], tail_length: int) -> np.ndarray:
    """Return each sample's positions end to end, and then those of a tail, as int64.

    Each part is ``[1, tokens]`` for text, or else ``[3, 1, tokens]`` or ``[1, tokens, 3]``. If any part has one of the
    last two layouts, so does the result.
    """
    vision_token_axes = {token_axis(part) for part in parts if part.ndim == 3}
    if len(vision_token_axes) > 1:
        raise ValueError("position_ids are [3, length] in some samples and [length, 3] in others; use one form")
    axis = 1
    if vision_token_axes:
        # Text among images has the same position in time, height and width.
        (axis,) = vision_token_axes
        new_axis = 0 if axis == 2 else 2
        parts = [part if part.ndim == 3 else np.stack([part] * POSITION_AXES, new_axis) for part in parts]
    real = np.concatenate(parts, axis, dtype=np.int64)
    # Dynamic RoPE scales every token by the row's largest position, so the tail must not raise it.
    tail = np.minimum(tail_positions(real, tail_length), real.max())
    return np.concatenate([real, tail], axis)


def join_media(samples: list[Fields]) -> dict[str, np.ndarray]:
    """Return each image or video field that any sample has, joined along its first axis in the samples' order."""
    joined = {}
    for name in MEDIA_FIELDS:
        parts = [np.atleast_1d(host_array(name, sample[name])) for sample in samples if name in sample]
        parts = [part for part in parts if part.size]
        if len({part.shape[1:] for part in parts}) > 1:
            shapes = [list(part.shape) for part in parts]
            raise ValueError(f"{name} is joined along its first axis, so its other axes must agree; got {shapes}")
        if parts:
            joined[name] = np.concatenate(parts)
    return joined
