"""A picture of a plan, with one line for each rank along the sequence."""

from os import PathLike
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ..._core.arrays import Ints
from ...masks.plotting import new_axes
from .needs import Needs
from .strategy import Strategy

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_WIDTH = 1024
_WHITE = np.array([1.0, 1.0, 1.0])
_BLUE = np.array([0.03, 0.32, 0.61])
_ORANGE = np.array([0.99, 0.75, 0.44])


def plot_plan(
    rank_of_token: Ints, strategy: Strategy, needs: Needs, path: str | PathLike[str] | None, ax: "Axes | None"
) -> "Axes":
    """Draw each rank's own tokens in blue and the keys that it needs in orange, and save to ``path`` if given."""
    if ax is None:
        ax = new_axes(on_screen=path is None)
    held, needed = _pixel_shares(rank_of_token, strategy, needs)
    image = _WHITE + held[..., None] * (_BLUE - _WHITE) + needed[..., None] * (_ORANGE - _WHITE)
    extent = (0, len(rank_of_token), strategy.world_size - 0.5, -0.5)
    ax.imshow(image.clip(0, 1), extent=extent, aspect="auto", interpolation="nearest")
    ax.set(xlabel="token", ylabel="rank", title="blue: held      orange: keys needed from other ranks")
    ax.locator_params(axis="y", integer=True)
    if path is not None:
        ax.figure.figure.savefig(path, dpi=150, bbox_inches="tight")  # A subfigure's figure is the whole one.
    return ax


def _pixel_shares(
    rank_of_token: Ints, strategy: Strategy, needs: Needs
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the share of each pixel's tokens that a rank holds, and the share that it needs: ``[ranks, pixels]``."""
    num_tokens = len(rank_of_token)
    width = min(_MAX_WIDTH, num_tokens)
    pixel_of_token = np.arange(num_tokens) * width // num_tokens
    held = np.bincount(rank_of_token * width + pixel_of_token, minlength=strategy.world_size * width)
    held = held.reshape(strategy.world_size, width)

    # A rank uses all tokens of its Ulysses group, and the keys that the group reads from other groups.
    used_by_group = held.reshape(-1, strategy.ulysses_degree, width).sum(axis=1)
    for reader, used in enumerate(used_by_group):
        for keys in needs.read_by(reader).values():
            used += np.bincount(pixel_of_token[keys], minlength=width)
    needed = used_by_group.repeat(strategy.ulysses_degree, axis=0) - held

    tokens_in_pixel = np.bincount(pixel_of_token)
    return held / tokens_in_pixel, needed / tokens_in_pixel
