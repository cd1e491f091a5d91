"""Paddle's ``startend_row_indices``, to and from runs."""

from typing import Any

import numpy as np

from .._core.arrays import Ints
from .._core.checks import MAX_TOKENS, integer_array
from .intervals import diagonal_rows, hidden_runs


def checked_indices(startend_row_indices: Any, causal: bool) -> Ints:
    """The indices as ``[batch, heads, keys, n]``."""
    indices = integer_array("startend_row_indices", startend_row_indices)
    shape = list(indices.shape)
    if indices.ndim not in (2, 3, 4) or 0 in shape[: 1 if indices.ndim == 2 else 2]:
        raise ValueError(
            f"startend_row_indices must be [batch, keys], [batch, heads, keys] or [batch, heads, keys, n], got {shape}"
        )
    if indices.ndim < 4:
        indices = (indices[:, None] if indices.ndim == 2 else indices)[..., None]
    keys, width = indices.shape[2:]
    if width not in ((1, 2) if causal else (2, 4)):
        raise ValueError(
            f"startend_row_indices of shape {shape} have n = {width} indices for each key, which has no meaning "
            f"with causal={causal}: causal=True takes n = 1 or 2, and causal=False takes n = 2 or 4"
        )
    if keys > MAX_TOKENS:
        raise ValueError(f"startend_row_indices describe {keys} keys; a sequence has at most {MAX_TOKENS}")
    if indices.size and indices.min() < 0:
        where = np.unravel_index(np.argmax(indices < 0), indices.shape)
        raise ValueError(f"startend_row_indices must not be negative, got {indices[where]} for key {where[2]}")
    return indices


def decode(indices: Ints, causal: bool, num_queries: int) -> list[tuple[Any, Any]]:
    """The ascending runs that checked ``[batch, heads, keys, n]`` indices leave visible."""
    bounds = [np.minimum(indices[..., n], num_queries).astype(np.int32) for n in range(indices.shape[3])]
    if not causal and len(bounds) == 2:
        return [(bounds[1], bounds[0])]
    if causal:
        diagonal = diagonal_rows(num_queries, indices.shape[2])
        if len(bounds) == 1:
            return [(diagonal, bounds[0])]
        start, end = _hole(bounds[0], bounds[1], num_queries)
        return [(diagonal, start), (np.maximum(end, diagonal), num_queries)]
    (a, b), (c, d) = _hole(bounds[0], bounds[1], num_queries), _hole(bounds[2], bounds[3], num_queries)
    return [(0, np.minimum(a, c)), (np.where(a < c, b, d), np.maximum(a, c)), (np.maximum(b, d), num_queries)]


def _hole(start: Ints, end: Ints, num_queries: int) -> tuple[Ints, Ints]:
    """Move empty intervals past the last row, where they split no run."""
    empty = start >= end
    return np.where(empty, num_queries, start), np.where(empty, num_queries, end)


def is_lower_triangular(starts: Ints, ends: Ints, num_queries: int) -> bool:
    diagonal = diagonal_rows(num_queries, starts.shape[3])
    return bool(((starts[:, :, 0] >= diagonal) | (ends[:, :, 0] == 0)).all())


def encode_causal(starts: Ints, ends: Ints, num_queries: int) -> Ints | None:
    """The narrowest indices that mean these runs with ``causal=True``, if there are any."""
    if not is_lower_triangular(starts, ends, num_queries):
        return None
    a, b = hidden_runs(starts, ends, diagonal_rows(num_queries, starts.shape[3]), num_queries)
    if a.shape[2] > 1:
        return None
    a, b = _hole(a[:, :, 0], b[:, :, 0], num_queries)
    return a[..., None] if (b == num_queries).all() else np.stack([a, b], axis=-1)


def encode_two_way(starts: Ints, ends: Ints, num_queries: int) -> Ints | None:
    """The narrowest indices that mean these runs with ``causal=False``, if there are any."""
    if starts.shape[2] == 1:
        return np.stack([ends[:, :, 0], starts[:, :, 0]], axis=-1)
    hidden_starts, hidden_ends = hidden_runs(starts, ends, 0, num_queries)
    if hidden_starts.shape[2] > 2:
        return None
    # Paddle puts the lower triangle's interval first and the upper triangle's second.
    first = np.stack([hidden_starts[:, :, 0], hidden_ends[:, :, 0]], axis=-1)
    last = np.stack([hidden_starts[:, :, -1], hidden_ends[:, :, -1]], axis=-1)
    alone = (last[..., 1:] == 0) | (hidden_starts.shape[2] == 1)
    above = first[..., 1:] <= diagonal_rows(num_queries, starts.shape[3])[:, None]
    lower = np.where(alone, np.where(above, num_queries, first), last)
    upper = np.where(alone & ~above, 0, first)
    return np.concatenate([lower, upper], axis=-1).astype(np.int32)


def no_encoding_error(hidden_counts: Ints) -> ValueError:
    """Name the first column at fault, given each column's number of hidden runs, ``[batch, heads, keys]``."""
    column, batch, head = np.argwhere(hidden_counts.transpose(2, 0, 1) > 2)[0]
    return ValueError(
        f"column {column} (batch row {batch}, head {head}) is hidden from {hidden_counts[batch, head, column]} "
        "separate runs of rows, and startend_row_indices can hide at most 2"
    )
