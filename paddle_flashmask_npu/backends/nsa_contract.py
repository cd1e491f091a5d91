"""What a backend's ``nsa`` module is given, and what it must return: NSA's attention over chosen blocks.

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
    """A selection describes one call of selected attention, apart from its query, key and value.

    For each block ``b`` in its list, row ``i`` sees the ``block_size`` keys from ``first_key[i] + b * block_size`` on,
    as far as they lie below ``key_limit[i]``. A block that is listed twice may give any numbers, but nothing worse.
    """

    block_indices: Tensor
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
    """The factor on ``q.k``."""
    query_bounds: NDArray[np.int64]
    """``[sequences + 1]`` cumulative lengths from 0. Rows past the last of them see nothing."""
    key_bounds: NDArray[np.int64]
    """``[sequences + 1]``: the same for the keys."""
    all_slots_used: bool = False
    """Whether every list is known to hold as many different visible blocks as it can: ``count``, or all there are."""


class SelectedBackend(Protocol):
    """The functions of a backend's ``nsa`` module."""

    def refusal(self, query: Tensor, key: Tensor, value: Tensor, selection: Selection) -> str | None:
        """Return why the backend can't run this call, forward and backward, or None if it can."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, selection: Selection) -> tuple[Tensor, Tensor]:
        """Return the output, ``[1, queries, heads, value dim]``, and the LSE, float32 ``[1, heads, queries]``.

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
        """Return the gradients, in the query's dtype, which ``out`` and ``grad_out`` have too."""


def key_ranges(query_bounds: Ints, key_bounds: Ints, queries: int, causal: bool, align: str) -> tuple[Ints, Ints]:
    """Return each row's first key, and one past the last key that it may see, as int32 ``[queries]``.

    ``query_bounds`` and ``key_bounds`` are cumulative lengths. Take two sequences of (2 queries, 3 keys) and
    (2 queries, 2 keys), and a fifth row that belongs to neither::

        first key                    0 0 3 3 5
        limit, not causal            3 3 5 5 5
        limit, "bottom_right"        2 3 4 5 5
        limit, "top_left"            1 2 4 5 5
    """
    # The rows past the last bound form one more sequence, which has no keys.
    query_ends = np.append(query_bounds[1:], queries)
    key_ends = np.append(key_bounds[1:], key_bounds[-1])
    rows_per_sequence = query_ends - query_bounds

    first_key = key_bounds.repeat(rows_per_sequence)
    key_limit = key_ends.repeat(rows_per_sequence)
    if causal:
        diagonal_shifts = key_bounds - query_bounds if align == "top_left" else key_ends - query_ends
        diagonal_key = np.arange(queries) + diagonal_shifts.repeat(rows_per_sequence)
        key_limit = (diagonal_key + 1).clip(first_key, key_limit)
    return first_key.astype(np.int32), key_limit.astype(np.int32)
