"""Paddle's ``startend_row_indices``, to and from runs.

Runs say which rows see a column. Paddle's ``n`` indices for each column say which rows don't:

    causal   indices        hidden rows
    True     (a)            those above the diagonal, and [a, queries)
    True     (a, b)         those above the diagonal, and [a, b)
    False    (a, b)         [a, queries) and [0, b)
    False    (a, b, c, d)   [a, b) and [c, d)
"""

import inspect

import numpy as np
from numpy.typing import ArrayLike

from .._core.arrays import Ints
from .._core.checks import MAX_TOKENS, host_array, integer_array
from .intervals import Run, diagonal_rows, hidden_runs

MAX_HIDDEN_RUNS = 2
"""The most runs of rows that the indices can hide in one column."""


def checked_indices(startend_row_indices: ArrayLike, causal: bool) -> Ints:
    """Check Paddle's indices, in any of their three shapes, and return them as ``[batch, heads, keys, n]``."""
    if inspect.isroutine(startend_row_indices):  # The trainers make every tensor callable.
        raise TypeError("startend_row_indices can't be a function; make a mask of it with FlashMask.from_function")
    array = host_array("startend_row_indices", startend_row_indices)
    if array.dtype.kind in "bf" and array.size:
        raise TypeError(
            "startend_row_indices must hold integers (int32 or int64), "
            f"got {getattr(startend_row_indices, 'dtype', array.dtype)}; for a dense mask, use FlashMask.from_dense"
        )
    indices = integer_array("startend_row_indices", array)
    given_shape = list(indices.shape)
    if indices.ndim == 2:
        indices = indices[:, None, :, None]
    elif indices.ndim == 3:
        indices = indices[..., None]
    if indices.ndim != 4 or 0 in indices.shape[:2]:
        raise ValueError(
            "startend_row_indices must be [batch, keys], [batch, heads, keys] or [batch, heads, keys, n], "
            f"got {given_shape}"
        )

    _, _, keys, per_key = indices.shape
    if per_key not in ((1, 2) if causal else (2, 4)):
        raise ValueError(
            f"startend_row_indices of shape {given_shape} have n = {per_key} indices for each key, which has no "
            f"meaning with causal={causal}: causal=True takes n = 1 or 2, and causal=False takes n = 2 or 4"
        )
    if keys > MAX_TOKENS:
        raise ValueError(f"startend_row_indices describe {keys} keys; a sequence has at most {MAX_TOKENS}")
    if indices.size and indices.min() < 0:
        where = np.unravel_index(np.argmax(indices < 0), indices.shape)
        raise ValueError(f"startend_row_indices must not be negative, got {indices[where]} for key {where[2]}")
    return indices


def decode(indices: Ints, causal: bool, num_queries: int) -> list[Run]:
    """Return the ascending runs of rows that checked ``[batch, heads, keys, n]`` indices leave visible."""
    _, _, keys, per_key = indices.shape
    bounds = [np.minimum(indices[..., i], num_queries).astype(np.int32) for i in range(per_key)]
    if causal:
        return _decode_causal(bounds, diagonal_rows(num_queries, keys), num_queries)
    return _decode_two_way(bounds, num_queries)


def _decode_causal(bounds: list[Ints], diagonal: Ints, num_queries: int) -> list[Run]:
    """Return the runs from the diagonal down, less the rows from one index on, or between two."""
    if len(bounds) == 1:
        return [(diagonal, bounds[0])]
    hidden_start, hidden_end = _move_empty_to_end(bounds[0], bounds[1], num_queries)
    return [(diagonal, hidden_start), (np.maximum(hidden_end, diagonal), num_queries)]


def _decode_two_way(bounds: list[Ints], num_queries: int) -> list[Run]:
    """Return the run between two indices, or the runs before, between and after the two that four indices hide."""
    if len(bounds) == 2:
        visible_end, visible_start = bounds
        return [(visible_start, visible_end)]

    # Paddle names the hidden runs after the two triangles, but they may come in either order, and overlap.
    lower_start, lower_end = _move_empty_to_end(bounds[0], bounds[1], num_queries)
    upper_start, upper_end = _move_empty_to_end(bounds[2], bounds[3], num_queries)
    earlier_end = np.where(lower_start < upper_start, lower_end, upper_end)
    before = (0, np.minimum(lower_start, upper_start))
    between = (earlier_end, np.maximum(lower_start, upper_start))
    after = (np.maximum(lower_end, upper_end), num_queries)
    return [before, between, after]


def _move_empty_to_end(start: Ints, end: Ints, num_queries: int) -> tuple[Ints, Ints]:
    """Return hidden runs with the empty ones moved past the last row, where they split no visible run."""
    empty = start >= end
    return np.where(empty, num_queries, start), np.where(empty, num_queries, end)


def is_lower_triangular(starts: Ints, ends: Ints, num_queries: int) -> bool:
    """Say whether no row sees a key to the right of the bottom-right diagonal.

    The arrays are ``[batch, heads, keys]``: where each column's first run starts, and where any of its runs ends.
    Both are 0 for a column with no run.
    """
    diagonal = diagonal_rows(num_queries, starts.shape[2])
    return bool(((starts >= diagonal) | (ends == 0)).all())


def encode_causal(starts: Ints, ends: Ints, num_queries: int) -> Ints | None:
    """Return the narrowest indices that mean these runs with ``causal=True``, or None if no indices do."""
    if not is_lower_triangular(starts[:, :, 0], ends[:, :, 0], num_queries):
        return None
    diagonal = diagonal_rows(num_queries, starts.shape[3])
    hidden_starts, hidden_ends = hidden_runs(starts, ends, diagonal, num_queries)
    if hidden_starts.shape[2] > 1:
        return None
    hidden_start, hidden_end = _move_empty_to_end(hidden_starts[:, :, 0], hidden_ends[:, :, 0], num_queries)
    if (hidden_end == num_queries).all():
        return hidden_start[..., None]
    return np.stack([hidden_start, hidden_end], axis=-1)


def encode_two_way(starts: Ints, ends: Ints, num_queries: int) -> Ints | None:
    """Return the narrowest indices that mean these runs with ``causal=False``, or None if no indices do."""
    if starts.shape[2] == 1:
        return np.stack([ends[:, :, 0], starts[:, :, 0]], axis=-1)
    hidden_starts, hidden_ends = hidden_runs(starts, ends, 0, num_queries)
    if hidden_starts.shape[2] > MAX_HIDDEN_RUNS:
        return None

    # Each of these is [batch, heads, keys, 2]: a hidden run's start and end.
    first = np.stack([hidden_starts[:, :, 0], hidden_ends[:, :, 0]], axis=-1)
    last = np.stack([hidden_starts[:, :, -1], hidden_ends[:, :, -1]], axis=-1)

    # Paddle wants the lower triangle's run first. A column's only hidden run goes to the triangle that holds it,
    # and the other triangle gets an empty run at its own edge of the mask.
    has_one_run = (last[..., 1:] == 0) | (hidden_starts.shape[2] == 1)
    above_diagonal = first[..., 1:] <= diagonal_rows(num_queries, starts.shape[3])[:, None]
    only_run_as_lower = np.where(above_diagonal, num_queries, first)
    only_run_as_upper = np.where(above_diagonal, first, 0)
    lower = np.where(has_one_run, only_run_as_lower, last)
    upper = np.where(has_one_run, only_run_as_upper, first)
    return np.concatenate([lower, upper], axis=-1).astype(np.int32)


def no_encoding_error(hidden_counts: Ints) -> ValueError:
    """Return the error that names the first column with too many hidden runs, given ``[batch, heads, keys]`` counts."""
    column, batch, head = np.argwhere(hidden_counts.transpose(2, 0, 1) > MAX_HIDDEN_RUNS)[0]
    return ValueError(
        f"column {column} (batch row {batch}, head {head}) is hidden from {hidden_counts[batch, head, column]} "
        f"separate runs of rows, and startend_row_indices can hide at most {MAX_HIDDEN_RUNS}. Pass the FlashMask "
        "itself to flashmask_attention in place of the indices, or give to_dense() to code that takes a dense mask"
    )
