"""What a backend's ``selected`` module is given, and what it must return: NSA's attention over chosen blocks.

As in `contract`, the arguments have been checked, no axis is empty, and gradient recording is off. Query, key and value
are ``[1, tokens, heads, dim]``, of one dtype, with any strides.
"""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from .._core.arrays import Ints
from .contract import Gradients


class Selection(NamedTuple):
    """Everything about one call but its query, key and value.

    For each block ``b`` in its list, row ``i`` sees the ``block_size`` keys from ``first_key[i] + b * block_size`` on,
    as far as they lie below ``key_limit[i]``. A block that is listed twice may give any numbers, but nothing worse.
    """

    blocks: Tensor
    """int32 ``[queries, kv heads, count]``, contiguous, on the query's device. Any entry that is negative or out of
    range is unused: the values may not have been checked."""
    block_size: int
    """In ``1..2**24``. It may exceed the number of keys."""
    first_key: NDArray[np.int32]
    """``[queries]``, ascending: the first key of the row's sequence."""
    key_limit: NDArray[np.int32]
    """``[queries]``, ascending: one past the last key that the row may see, and at least ``first_key``. Causality,
    the alignment and the sequence's end are folded in."""
    scale: float
    query_bounds: NDArray[np.int64]
    """``[sequences + 1]`` cumulative lengths from 0. Rows past the last of them see nothing."""
    key_bounds: NDArray[np.int64]
    filled: bool = False
    """Whether every list is known to hold as many different visible blocks as it can: ``count``, or all there are."""


class SelectedBackend(Protocol):
    def refusal(self, query: Tensor, key: Tensor, value: Tensor, selection: Selection) -> str | None:
        """Why it can't run this call, forward and backward, or None. Each distinct reason is warned of once."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, selection: Selection) -> tuple[Tensor, Tensor]:
        """The output, ``[1, queries, heads, value dim]``, and the LSE, float32 ``[1, heads, queries]``.

        The output has the query's dtype. A row that sees nothing has output 0 and LSE ``-inf``.
        """

    def backward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        lse: Tensor,
        grad_out: Tensor,
        selection: Selection,
    ) -> Gradients:
        """The gradients, in the query's dtype, which ``out`` and ``grad_out`` have too."""


def key_ranges(query_bounds: Ints, key_bounds: Ints, queries: int, causal: bool, align: str) -> tuple[Ints, Ints]:
    """`Selection.first_key` and `Selection.key_limit`."""
    counts = np.diff(query_bounds, append=queries)  # The rows past the last bound form a sequence with no keys.
    key_ends = np.append(key_bounds[1:], key_bounds[-1])
    first, limit = key_bounds.repeat(counts), key_ends.repeat(counts)
    if causal:
        shifts = key_bounds - query_bounds if align == "top_left" else key_ends - query_bounds - counts
        limit = (np.arange(1, queries + 1) + shifts.repeat(counts)).clip(first, limit)
    return first.astype(np.int32), limit.astype(np.int32)
