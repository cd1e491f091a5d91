"""The mask and positions of sequences that are packed end to end and given by cumulative lengths."""

from typing import Any

import numpy as np

from .._core.arrays import Ints
from .._core.checks import integer_list
from .flashmask import FlashMask, from_runs
from .positions import Positions


def checked_bounds(cu_seqlens_q: Any, cu_seqlens_k: Any, num_queries: int, num_keys: int) -> tuple[Ints, Ints]:
    """Both cumulative lengths, as int64 ``[sequences + 1]``."""
    query_bounds = checked_cu_seqlens("cu_seqlens_q", cu_seqlens_q, num_queries)
    key_bounds = checked_cu_seqlens("cu_seqlens_k", cu_seqlens_k, num_keys)
    if len(query_bounds) != len(key_bounds):
        raise ValueError(
            "cu_seqlens_q and cu_seqlens_k must describe the same number of sequences, "
            f"got {len(query_bounds) - 1} and {len(key_bounds) - 1}"
        )
    return query_bounds, key_bounds


def checked_cu_seqlens(name: str, cu_seqlens: Any, tokens: int) -> Ints:
    bounds = integer_list(name, cu_seqlens, maximum=tokens)
    if not bounds.size or bounds[0] != 0:
        raise ValueError(f"{name} must start with 0, as [0, 3, 5] does for lengths 3 and 2, got {bounds[:8].tolist()}")
    falls = np.flatnonzero(np.diff(bounds) < 0)
    if falls.size:
        raise ValueError(f"{name} must not decrease, got {bounds[falls[0] + 1]} after {bounds[falls[0]]}")
    return bounds


def varlen_mask(
    query_bounds: Ints, key_bounds: Ints, num_queries: int, num_keys: int, causal: bool, window: tuple[int, int]
) -> tuple[FlashMask, Positions]:
    """Each sequence has its own diagonal and ``(left, right)`` window. Tokens past the last bound take no part."""
    left, right = window[0], 0 if causal else window[1]
    shifts = key_bounds[1:] - query_bounds[1:]

    def for_each_token(values: Ints, bounds: Ints, tokens: int) -> Ints:
        return np.append(values, 0).repeat(np.diff(bounds, append=tokens))

    columns, rows = np.arange(num_keys), np.arange(num_queries)
    diagonal_rows = columns - for_each_token(shifts, key_bounds, num_keys)
    starts = np.maximum(for_each_token(query_bounds[:-1], key_bounds, num_keys), diagonal_rows - right)
    ends = np.minimum(for_each_token(query_bounds[1:], key_bounds, num_keys), diagonal_rows + left + 1)
    positions = Positions(rows, columns, rows + for_each_token(shifts, query_bounds, num_queries))
    return from_runs([(starts, ends)], num_queries, causal), positions
