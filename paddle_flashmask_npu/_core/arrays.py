"""Helpers for integer arrays and intervals. NumPy only."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[Any]


def ceil_div(dividend: Any, divisor: Any) -> Any:
    """``dividend / divisor``, rounded up, for integers and for arrays of them."""
    return -(-dividend // divisor)


def concat_ranges(starts: Any, lengths: Ints) -> Ints:
    """The ranges ``start .. start + length - 1``, end to end.

    Starts ``[10, 20]`` with lengths ``[2, 3]`` give ``[10, 11, 20, 21, 22]``.
    """
    first_slots = lengths.cumsum() - lengths
    shifts = (starts - first_slots).repeat(lengths)
    return np.arange(lengths.sum()) + shifts


def sum_intervals(*groups: tuple[Ints, Ints, int]) -> tuple[Ints, Ints, Ints]:
    """Add up weighted half-open intervals on one line. Each group is ``(starts, ends, weight)``.

    Returns the start, the end and the level of each interval on which the sum is constant and not 0.
    ``[0, 4)`` and ``[2, 5)``, each of weight 1, give ``[0, 2)`` at level 1, ``[2, 4)`` at 2 and ``[4, 5)`` at 1.
    """
    # The sum steps up at each start and down at each end.
    points = []
    steps = []
    for starts, ends, weight in groups:
        for edges, step in ((starts, weight), (ends, -weight)):
            distinct_edges, counts = np.unique(edges, return_counts=True)
            points.append(distinct_edges)
            steps.append(counts * step)

    distinct_points, point_of_step = np.unique(np.concatenate(points), return_inverse=True)
    net_steps = np.bincount(point_of_step, np.concatenate(steps)).astype(np.int64)
    changes = distinct_points[net_steps != 0]
    levels = net_steps[net_steps != 0].cumsum()
    raised = np.flatnonzero(levels)
    return changes[raised], changes[raised + 1], levels[raised]
