"""The `FlashMask` that a call's arguments describe.

A model passes the same indices to every layer, so the last few masks are kept, with all that backends derived from
them. They are found by their contents, because Paddle can change a tensor in place without a trace.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from .._core.arrays import Ints
from .._core.checks import check_bool
from ..masks import FlashMask, families
from ..masks.encoding import checked_indices
from ..masks.flashmask import hides_later_keys
from ..masks.positions import Positions
from ..masks.varlen import varlen_mask
from ..masks.windows import window_sides

_MASKS_KEPT = 8
_indexed_calls = 0


def indexed_calls() -> int:
    """Return how many calls have had indices or a `FlashMask` so far. It shows whether a model's layers use theirs."""
    return _indexed_calls


def given_mask(indices: Any, causal: Any, window_size: Any, num_queries: int, num_keys: int) -> FlashMask:
    """Return the mask for ``startend_row_indices``, which may be None, a `FlashMask` or Paddle's indices."""
    global _indexed_calls
    _indexed_calls += indices is not None
    causal = check_bool("causal", causal)
    if indices is None:
        return _plain_mask(causal, num_queries, num_keys).with_window(window_size)

    if isinstance(indices, FlashMask):
        mask = indices if window_size is None else indices.with_window(window_size)
        if causal and not hides_later_keys(mask):
            raise ValueError(
                "causal=True contradicts this FlashMask, in which rows see later keys; "
                "leave causal out, or pass mask.with_window((None, 0))"
            )
    else:
        array = checked_indices(indices, causal)
        mask = _decoded_mask(array.tobytes(), array.dtype, array.shape, causal, num_queries).with_window(window_size)

    if mask.shape[2:] != (num_queries, num_keys):
        raise ValueError(
            f"startend_row_indices describe {mask.num_queries} queries and {mask.num_keys} keys, but query has length "
            f"{num_queries} and key has length {num_keys}; a FlashMask is square unless it is made with num_queries"
        )
    return mask


def given_varlen_mask(
    query_bounds: Ints, key_bounds: Ints, causal: Any, window_size: Any, num_queries: int, num_keys: int
) -> tuple[FlashMask, Positions]:
    """Return the mask and the positions of packed sequences, from their checked int64 cumulative lengths."""
    bounds = np.stack([query_bounds, key_bounds]).tobytes()
    return _varlen_mask(bounds, num_queries, num_keys, check_bool("causal", causal), window_sides(window_size))


@lru_cache(_MASKS_KEPT)
def _plain_mask(causal: bool, num_queries: int, num_keys: int) -> FlashMask:
    build = families.causal if causal else families.full
    return build(num_keys, num_queries=num_queries)


@lru_cache(_MASKS_KEPT)
def _decoded_mask(contents: bytes, dtype: Any, shape: tuple[int, ...], causal: bool, num_queries: int) -> FlashMask:
    indices = np.frombuffer(contents, dtype).reshape(shape)
    return FlashMask(indices, causal=causal, num_queries=num_queries)


@lru_cache(_MASKS_KEPT)
def _varlen_mask(
    bounds: bytes, num_queries: int, num_keys: int, causal: bool, window: tuple[int, int]
) -> tuple[FlashMask, Positions]:
    query_bounds, key_bounds = np.frombuffer(bounds, np.int64).reshape(2, -1)
    return varlen_mask(query_bounds, key_bounds, num_queries, num_keys, causal, window)
