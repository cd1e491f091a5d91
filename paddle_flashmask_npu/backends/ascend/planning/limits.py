"""What one call of the operator may hold, and what calls are taken to cost."""

from typing import NamedTuple

from ...._core.arrays import ceil_div

MAX_HEADS = 256
MAX_DIM = 512
MAX_TOKEN_STRIDE = 65535
"""The most elements from one token to the next. Beyond it CANN transposes batched inputs, but not packed ones."""


class Limits(NamedTuple):
    """Upper bounds for one call. An area is rows times columns, summed over the call's sequences."""

    # The operator's own limits, from the narrowest of CANN's releases.
    tokens: int = 2**20
    sequences: int = 1024
    prefix_sequences: int = 32
    """The number of sequences in a call where any has a prefix."""

    # The kernels step from one row of a mask or bias to the next by a 16-bit count of bytes, which CANN doesn't check.
    mask_width: int = 2**16
    """The keys of one sequence that has a dense mask or a dropout mask. Either may take a byte for each key."""
    bias_width: int = 2**14
    """The keys of one sequence that has a bias, which may take four bytes for each key."""

    # Our bounds on scratch memory.
    mask_area: int = 2**25
    """A dense mask takes a byte for each pair, and six more while it is being built."""
    bias_area: int = 3 * 2**22
    """This counts all heads. A bias takes a float32 for each pair, in a few copies while it is being built."""
    dropout_area: int = 2**30
    """This counts all heads. Dropout takes a bit for each pair, and in most calls a byte of workspace too."""
    copied_keys: int = 2**18
    """Sequences that share keys each get a copy of them. A call may always hold as many keys as the input has."""

    tile: int = 128
    """Dense calls leave out the square tiles of this side that hold nothing visible."""
    call_cost: int = 2**20
    """The estimated cost of launching and merging one more call, in pairs. It serves to choose between plans."""


MASK_COST = 1.25
"""The estimated cost of a pair whose dense mask must be built, where a pair in a variable-length call costs 1."""
BIAS_COST = 8
"""The estimated cost of a pair whose bias must be built as well."""


def size_refusal(heads: int, dim: int) -> str | None:
    """Return why no call can have so many query heads of this dim, or None if one can."""
    if dim > MAX_DIM:
        return f"Ascend's operator takes head dims up to {MAX_DIM}"
    if heads > MAX_HEADS:
        return f"Ascend's operator takes up to {MAX_HEADS} heads"
    if heads * _padded_dim(dim) > MAX_TOKEN_STRIDE:
        return f"Ascend's operator takes up to {MAX_TOKEN_STRIDE} elements a token, over all heads"
    return None


def _padded_dim(dim: int) -> int:
    """Return the most that CANN pads a head dim to. Backward pads further than forward."""
    multiple = 16 if dim < 128 else 128
    return ceil_div(dim, multiple) * multiple
