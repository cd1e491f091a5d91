"""Pictures of masks, in time linear in the length."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.checks import check_int
from .flashmask import FlashMask

_PIXELS = 1024


def density(mask: FlashMask, height: int, width: int, *, batch: int = 0, head: int = 0) -> NDArray[np.float64]:
    """The visible share of each cell of a grid laid over the mask: at most ``[height, width]``, from 0 to 1."""
    batch, head = (
        check_int("batch", batch, maximum=mask.shape[0] - 1),
        check_int("head", head, maximum=mask.shape[1] - 1),
    )
    if not mask.num_queries or not mask.num_keys:
        raise ValueError(f"a mask of shape {list(mask.shape)} has no cell to draw")
    height, width = min(height, mask.num_queries), min(width, mask.num_keys)
    row_edges = np.arange(height + 1) * mask.num_queries // height
    cell_columns = np.arange(mask.num_keys) * width // mask.num_keys

    def rows_below(bounds: NDArray[Any]) -> NDArray[np.float64]:
        """For each cell, the rows at or after a bound, summed over the bounds in its columns."""
        cell_rows = row_edges[:-1].searchsorted(bounds, side="right") - 1
        cells, size = (cell_rows * width + cell_columns).ravel(), height * width
        counts = np.bincount(cells, minlength=size).reshape(height, width)
        skipped = np.bincount(cells, (bounds - row_edges[cell_rows]).ravel(), size).reshape(height, width)
        return counts.cumsum(axis=0) * np.diff(row_edges)[:, None] - skipped

    pairs = rows_below(mask.starts[batch, head]) - rows_below(mask.ends[batch, head])
    return pairs / np.outer(np.diff(row_edges), np.bincount(cell_columns))


def plot(mask: FlashMask, path: Any, *, batch: int, head: int, ax: Any) -> Any:
    shares = density(mask, _PIXELS, _PIXELS, batch=batch, head=head)
    if ax is None:
        ax = new_axes(on_screen=path is None)
    extent = (0, mask.num_keys, mask.num_queries, 0)
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1.15, extent=extent, aspect="auto", interpolation="antialiased")
    ax.set(xlabel="key", ylabel="query", box_aspect=1)
    if path is not None:
        ax.figure.savefig(path, dpi=150, bbox_inches="tight")
    return ax


def new_axes(*, on_screen: bool) -> Any:
    """Axes on a new figure. One that is only saved stays out of pyplot, which would keep it for ever."""
    try:
        from matplotlib import figure, pyplot
    except ImportError as error:
        raise ImportError("drawing needs matplotlib: pip install matplotlib") from error
    return (pyplot.figure() if on_screen else figure.Figure()).subplots()
