"""The NSA layer's rotary position embedding, in float32."""

from functools import lru_cache
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._core.arrays import Ints
from .._core.pylayer_guards import guarded
from .._core.rows import gather_rows
from .._core.tensors import device_name, on_device, without_autocast


def apply_rotary(states: Tensor, positions: Ints, theta: float | None) -> Tensor:
    """Rotate ``[tokens, heads, dim]`` to the ``[tokens]`` positions. With a ``theta`` of None, return it unchanged.

    A negative position counts as 0.
    """
    if theta is None:
        return states
    table_length = 1 << int(positions.max()).bit_length()  # A power of two, so that one table serves many batches.
    table = _cos_sin_table(table_length, states.shape[2], theta, device_name(states.place))
    cos_sin = gather_rows(table, on_device(positions.clip(min=0), states.place))
    cos, sin = cos_sin.unsqueeze(1).chunk(2, axis=-1)
    return _Rotation.apply(states, cos, sin)


@guarded
class _Rotation(paddle.autograd.PyLayer):
    """A rotation's gradient is the opposite rotation, so nothing of the input has to be kept."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.cos = cos
        ctx.sin = sin
        return _rotate_halves(states, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _rotate_halves(grad, ctx.cos, -ctx.sin), None, None


@without_autocast
def _rotate_halves(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each pair of an entry in a head's first half and the matching entry in its second half."""
    first, second = states.chunk(2, axis=-1)
    return paddle.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)


@lru_cache(8)
def _cos_sin_table(length: int, dim: int, theta: float, device: str) -> Tensor:
    """Return float32 ``[length, dim]``: for each position, ``dim / 2`` cosines and then as many sines."""
    frequencies = theta ** -(np.arange(0, dim, 2) / dim)
    angles = np.arange(length)[:, None] * frequencies  # In float64, as float32 would blur far positions.
    return paddle.to_tensor(np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32), place=device)
