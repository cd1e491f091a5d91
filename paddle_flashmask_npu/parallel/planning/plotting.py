"""A picture of a plan: one line for each rank, along the sequence."""

from typing import Any

import numpy as np

from ..._core.arrays import Ints
from ...masks.plotting import new_axes
from .strategy import Strategy
from .workload import Needs

_PIXELS = 1024
_WHITE, _HELD, _NEEDED = np.array([[1, 1, 1], [0.03, 0.32, 0.61], [0.99, 0.75, 0.44]])


def plot(ranks: Ints, strategy: Strategy, needs: Needs, path: Any, ax: Any) -> Any:
    if ax is None:
        ax = new_axes(on_screen=path is None)
    held, needed = _shares(ranks, strategy, needs)[..., None]
    image = (_WHITE + held * (_HELD - _WHITE) + needed * (_NEEDED - _WHITE)).clip(0, 1)
    ax.imshow(image, extent=(0, len(ranks), strategy.world_size - 0.5, -0.5), aspect="auto", interpolation="nearest")
    ax.set(xlabel="token", ylabel="rank", title="blue: held      orange: keys needed from other ranks")
    ax.locator_params(axis="y", integer=True)
    if path is not None:
        ax.figure.savefig(path, dpi=150, bbox_inches="tight")
    return ax


def _shares(ranks: Ints, strategy: Strategy, needs: Needs) -> Any:
    """``[2, ranks, pixels]``: the share of each pixel's tokens that a rank holds, and the share that it needs."""
    width, degree = min(_PIXELS, len(ranks)), strategy.ulysses_degree
    pixels = np.arange(len(ranks)) * width // len(ranks)
    held = np.bincount(ranks * width + pixels, minlength=strategy.world_size * width).reshape(-1, width)
    used = held.reshape(-1, degree, width).sum(axis=1)
    for (_, reader), keys in needs.by_pair.items():
        used[reader] += np.bincount(pixels[keys.positions()], minlength=width)
    return np.stack([held, used.repeat(degree, axis=0) - held]) / np.bincount(pixels)
