"""Pictures of masks, in time linear in the length."""

from os import PathLike
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from .._core.arrays import Ints
from .._core.checks import check_int
from .flashmask import FlashMask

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
    from_starts = _pairs_from(mask.starts[batch, head], row_edges, pixel_columns)
    from_ends = _pairs_from(mask.ends[batch, head], row_edges, pixel_columns)
    pairs_per_pixel = np.outer(np.diff(row_edges), np.bincount(pixel_columns))
    return (from_starts - from_ends) / pairs_per_pixel


def _pairs_from(bounds: Ints, row_edges: Ints, pixel_columns: Ints) -> NDArray[np.float64]:
    """Count, for each pixel, the pairs in it that lie at or below a bound in their column, once for each such bound.

    Args:
        bounds: ``[runs, keys]``: rows of the mask.
        row_edges: ``[height + 1]``: the first row of the mask in each row of pixels, and then the row count.
        pixel_columns: ``[keys]``: each key's column of pixels.
    """
    height = len(row_edges) - 1
    width = pixel_columns[-1] + 1
    pixel_rows = row_edges[:-1].searchsorted(bounds, side="right") - 1
    pixels = (pixel_rows * width + pixel_columns).ravel()

    # A bound counts every row of its own pixel and of those below, except the rows above it in its own pixel.
    bounds_in_pixel = np.bincount(pixels, minlength=height * width).reshape(height, width)
    rows_above = (bounds - row_edges[pixel_rows]).ravel()
    skipped = np.bincount(pixels, weights=rows_above, minlength=height * width).reshape(height, width)
    return bounds_in_pixel.cumsum(axis=0) * np.diff(row_edges)[:, None] - skipped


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
