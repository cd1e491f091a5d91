"""Pictures of masks, in time linear in their runs."""

from os import PathLike
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from .._core.checks import check_int
from .flashmask import FlashMask, column_runs

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PIXELS = 1024


def density(mask: FlashMask, height: int, width: int, *, batch: int = 0, head: int = 0) -> NDArray[np.float64]:
    """Return a picture of one batch row and head: the share of each pixel's pairs that is visible, from 0 to 1.

    The picture is ``[height, width]``, or smaller if the mask has fewer rows or columns.
    """
    batch = check_int("batch", batch, maximum=mask.shape[0] - 1)
    head = check_int("head", head, maximum=mask.shape[1] - 1)
    if not mask.num_queries or not mask.num_keys:
        raise ValueError(f"a mask of shape {list(mask.shape)} has no cell to draw")
    height = min(height, mask.num_queries)
    width = min(width, mask.num_keys)
    row_edges = np.arange(height + 1) * mask.num_queries // height
    pixel_columns = np.arange(mask.num_keys) * width // mask.num_keys

    # A run is the rows from its start on, less the rows from its end on.
    bounds_in_pixel = np.zeros((height, width))
    rows_above = np.zeros((height, width))
    plane = mask if mask.shape[:2] == (1, 1) else mask.slice(batch=[batch], heads=[head])
    for runs in column_runs(plane).parts():
        for bounds, sign in ((runs.start, 1.0), (runs.end, -1.0)):
            pixel_rows = row_edges[:-1].searchsorted(bounds, side="right") - 1
            pixels = pixel_rows * width + pixel_columns[runs.column]
            np.add.at(bounds_in_pixel.ravel(), pixels, sign)
            np.add.at(rows_above.ravel(), pixels, sign * (bounds - row_edges[pixel_rows]))

    # A bound counts every row of its own pixel and of those below, except the rows above it in its own pixel.
    pixel_heights = np.diff(row_edges)
    visible_pairs = bounds_in_pixel.cumsum(axis=0) * pixel_heights[:, None] - rows_above
    return visible_pairs / np.outer(pixel_heights, np.bincount(pixel_columns))


def plot(mask: FlashMask, path: str | PathLike[str] | None, *, batch: int, head: int, ax: "Axes | None") -> "Axes":
    """Draw one batch row and head on ``ax`` or on new axes, save the figure if there is a path, and return the axes."""
    shares = density(mask, _PIXELS, _PIXELS, batch=batch, head=head)
    if ax is None:
        ax = new_axes(on_screen=path is None)
    extent = (0, mask.num_keys, mask.num_queries, 0)
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1.15, extent=extent, aspect="auto", interpolation="antialiased")
    ax.set(xlabel="key", ylabel="query", box_aspect=1)
    if path is not None:
        ax.figure.figure.savefig(path, dpi=150, bbox_inches="tight")  # The second step leaves a subfigure.
    return ax


def new_axes(*, on_screen: bool) -> "Axes":
    """Return axes on a new figure. One that is only saved stays out of pyplot, which would keep it for ever."""
    try:
        from matplotlib import figure, pyplot
    except ImportError as error:
        raise ImportError("drawing needs matplotlib: pip install matplotlib") from error
    new_figure = pyplot.figure() if on_screen else figure.Figure()
    return new_figure.subplots()
