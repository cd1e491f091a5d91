"""What one call may hold."""

from typing import NamedTuple


class Limits(NamedTuple):
    """A cell is one (row, column) pair, visible or not."""

    # The operator's own, taking the narrowest of CANN's releases.
    tokens: int = 2**20
    sequences: int = 1024
    prefix_sequences: int = 32
    # The kernels step from one row of a mask or bias to the next by a 16-bit count of bytes, which CANN doesn't check.
    mask_width: int = 2**16
    """The keys of one sequence that has a dense mask or a dropout mask. Either may take a byte for each key."""
    bias_width: int = 2**14
    """The keys of one sequence that has a bias, which may take four bytes for each key."""

    # Bounds on scratch memory.
    mask_cells: int = 3 * 2**24
    """A byte each, and three more while the mask is being built."""
    bias_cells: int = 2**24
    """Over all heads. A float32 each, in a few copies while the bias is being built."""
    dropout_cells: int = 2**30
    """Over all heads. A bit each, and in most calls a byte more in the operator's workspace."""
    copied_keys: int = 2**18
    """Sequences that share keys each get a copy. A call may always hold as many keys as there are."""

    tile: int = 128
    """Dense calls leave out tiles of this side that hold nothing visible."""
    call_cost: int = 2**20
    """What launching and merging one more call is taken to cost, in pairs. An estimate, for choosing between plans."""


MASK_COST, BIAS_COST = 1.25, 8
"""What a pair is taken to cost when its mask must be built, or its bias too, where any other costs 1. Estimates."""
