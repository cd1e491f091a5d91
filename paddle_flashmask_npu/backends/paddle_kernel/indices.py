"""A mask as the indices that Paddle's kernel reads rightly. This needs only NumPy."""

from typing import NamedTuple

import numpy as np

from ..._core.arrays import Ints
from ...masks import FlashMask
from ...masks.encoding import MAX_HIDDEN_RUNS, encode_causal, encode_two_way
from ...masks.intervals import FEW_RUNS

NO_INDICES = f"it takes masks that hide at most {MAX_HIDDEN_RUNS} runs of rows in a column"


class HostIndices(NamedTuple):
    """Paddle's int32 ``[batch or 1, heads, keys, n]`` indices, and the flag that says what they mean."""

    array: Ints
    causal: bool


def indices_of(mask: FlashMask) -> HostIndices | None:
    """Return the mask's indices, or None if no indices can say it."""
    return mask.derived("paddle indices", lambda: _encode(mask))


def _encode(mask: FlashMask) -> HostIndices | None:
    if mask.max_runs > FEW_RUNS:
        return None
    # Version 2 draws the causal diagonal from the top-left corner, so its flag is right only for a square mask.
    if mask.num_queries == mask.num_keys:
        array = encode_causal(mask.starts, mask.ends, mask.num_queries)
        if array is not None:
            return HostIndices(array=array.astype(np.int32), causal=True)
    array = encode_two_way(mask.starts, mask.ends, mask.num_queries)
    return None if array is None else HostIndices(array=array.astype(np.int32), causal=False)


def are_in_order(indices: Ints) -> bool:
    """Say whether ``[batch, heads, keys, n]`` indices name each column's upper hidden run above its lower one.

    The kernel's backward pass skips tiles on that assumption. `indices_of` always keeps to it.
    """
    if indices.shape[3] < 4:
        return True
    lower_start, lower_end, upper_start, upper_end = np.moveaxis(indices, 3, 0)
    return bool(((upper_start <= upper_end) & (upper_end <= lower_start) & (lower_start <= lower_end)).all())
