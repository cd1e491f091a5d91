"""The mask and positions of sequences that are packed end to end and given by cumulative lengths."""

import numpy as np
from numpy.typing import ArrayLike

from .._core.arrays import Ints
from .._core.checks import integer_list
from .flashmask import FlashMask, from_runs
from .positions import Positions


def checked_bounds(
    cu_seqlens_q: ArrayLike, cu_seqlens_k: ArrayLike, num_queries: int, num_keys: int
) -> tuple[Ints, Ints]:
    """Check the queries' and the keys' cumulative lengths, and return both as int64 ``[sequences + 1]``."""
    query_bounds = checked_cu_seqlens("cu_seqlens_q", cu_seqlens_q, num_queries)
    key_bounds = checked_cu_seqlens("cu_seqlens_k", cu_seqlens_k, num_keys)
    if len(query_bounds) != len(key_bounds):
        raise ValueError(
            "cu_seqlens_q and cu_seqlens_k must describe the same number of sequences, "
            f"got {len(query_bounds) - 1} and {len(key_bounds) - 1}"
        )
    return query_bounds, key_bounds


def checked_cu_seqlens(name: str, cu_seqlens: ArrayLike, tokens: int) -> Ints:
    """Return cumulative lengths as int64, if they start with 0, never decrease, and end at ``tokens`` or before."""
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
    """Return the mask and the positions in which each sequence has its own diagonal and ``(left, right)`` window.

    The bounds are checked cumulative lengths. Tokens past the last bound take no part.
    """
    left, right = window
    if causal:
        right = 0
    rows = np.arange(num_queries)
    columns = np.arange(num_keys)

    # A sequence's diagonal goes through its last query and its last key. On it, column = row + offset.
    offsets = key_bounds[1:] - query_bounds[1:]
    diagonal_columns = rows + _for_each_token(offsets, query_bounds, num_queries)
    diagonal_rows = columns - _for_each_token(offsets, key_bounds, num_keys)

    sequence_start = _for_each_token(query_bounds[:-1], key_bounds, num_keys)
    sequence_end = _for_each_token(query_bounds[1:], key_bounds, num_keys)
    starts = np.maximum(sequence_start, diagonal_rows - right)
    ends = np.minimum(sequence_end, diagonal_rows + left + 1)
    mask = from_runs([(starts, ends)], num_queries, causal)
    return mask, Positions(rows=rows, columns=columns, diagonal=diagonal_columns)


def _for_each_token(values: Ints, bounds: Ints, tokens: int) -> Ints:
    """Give each token its sequence's value, and 0 to the tokens past the last bound.

    The values ``[7, 9]`` with the bounds ``[0, 1, 4]`` give ``[7, 9, 9, 9, 0]`` for five tokens.
    """
    return np.append(values, 0).repeat(np.diff(bounds, append=tokens))
