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
from ..masks.encoding import checked_indices, is_lower_triangular
from ..masks.flashmask import window_sides
from ..masks.positions import Positions
from ..masks.varlen import varlen_mask

_KEPT = 8


def given_mask(indices: Any, causal: Any, window_size: Any, num_queries: int, num_keys: int) -> FlashMask:
    causal = check_bool("causal", causal)
    if isinstance(indices, FlashMask):
        mask = indices.with_window(window_size)
        if causal and not mask.derived("lower", lambda: is_lower_triangular(mask.starts, mask.ends, mask.num_queries)):
            raise ValueError(
                "causal=True contradicts this FlashMask, in which rows see later keys; "
                "leave causal out, or pass mask.with_window((None, 0))"
            )
        return mask
    if indices is None:
        return _plain_mask(causal, num_queries, num_keys).with_window(window_size)
    array = checked_indices(indices, causal)
    return _decoded_mask(array.tobytes(), array.dtype, array.shape, causal, num_queries).with_window(window_size)


def given_varlen_mask(
    query_bounds: Ints, key_bounds: Ints, causal: Any, window_size: Any, num_queries: int, num_keys: int
) -> tuple[FlashMask, Positions]:
    bounds = np.stack([query_bounds, key_bounds]).tobytes()
    return _varlen_mask(bounds, num_queries, num_keys, check_bool("causal", causal), window_sides(window_size))


@lru_cache(_KEPT)
def _plain_mask(causal: bool, num_queries: int, num_keys: int) -> FlashMask:
    return (families.causal if causal else families.full)(num_keys, num_queries=num_queries)


@lru_cache(_KEPT)
def _decoded_mask(contents: bytes, dtype: Any, shape: tuple[int, ...], causal: bool, num_queries: int) -> FlashMask:
    return FlashMask(np.frombuffer(contents, dtype).reshape(shape), causal=causal, num_queries=num_queries)


@lru_cache(_KEPT)
def _varlen_mask(
    bounds: bytes, num_queries: int, num_keys: int, causal: bool, window: tuple[int, int]
) -> tuple[FlashMask, Positions]:
    query_bounds, key_bounds = np.frombuffer(bounds, np.int64).reshape(2, -1)
    return varlen_mask(query_bounds, key_bounds, num_queries, num_keys, causal, window)
