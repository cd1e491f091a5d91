"""Checks at the sizes of training, and of the widest calls that a plan makes. Only ``flashmask doctor`` runs them.

CANN picks its kernels by size, so the tiny checks at first use don't reach the kernels that these do.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import paddle

from ..._core.paddle_compat import DType, Place
from ...masks import FlashMask, families
from ...masks.flashmask import from_runs
from ...masks.positions import whole_positions
from .. import selfcheck as driver
from ..contract import AttentionParams
from ..selfcheck import Check, Passes
from . import passes
from .planning.limits import Limits

_WIDE_ROWS = 16


class LargeCall(NamedTuple):
    """An attention to check."""

    description: str
    mask: Callable[[], FlashMask]
    dtype: DType
    heads: int
    kv_heads: int
    dim: int
    has_bias: bool = False


def _one_key_in_each_tile() -> FlashMask:
    """Return the widest dense mask. Each row sees few keys, so that a row which is read from elsewhere shows."""
    tile, column_in_tile = np.divmod(np.arange(Limits().mask_width - 1), Limits().tile)
    row = tile % _WIDE_ROWS
    return from_runs([(row, row + (column_in_tile == 5))], _WIDE_ROWS, causal=False)


# An odd width is the harder case for the 16-bit stride between a mask's rows.
LARGE_CALLS = (
    LargeCall(
        description="call on 4,096 tokens of documents",
        mask=partial(families.causal_document, [2100, 97, 1311, 588]),
        dtype=paddle.bfloat16,
        heads=2,
        kv_heads=1,
        dim=128,
    ),
    LargeCall(
        description="call with 32 query heads on 8 key heads",
        mask=partial(families.causal_document, [200, 9, 47]),
        dtype=paddle.bfloat16,
        heads=32,
        kv_heads=8,
        dim=128,
    ),
    LargeCall(
        description="widest call with a dense mask",
        mask=_one_key_in_each_tile,
        dtype=paddle.float16,
        heads=1,
        kv_heads=1,
        dim=16,
    ),
    LargeCall(
        description="widest call with a bias",
        mask=partial(families.full, Limits().bias_width - 1, num_queries=_WIDE_ROWS),
        dtype=paddle.float32,
        heads=1,
        kv_heads=1,
        dim=16,
        has_bias=True,
    ),
)


def size_checks(place: Place) -> Iterator[Check]:
    """Yield a check for each of `LARGE_CALLS`."""
    for call in LARGE_CALLS:
        yield Check(name=f"Ascend's {call.description}", mismatch=partial(_mismatch, call, place))


def _mismatch(call: LargeCall, place: Place) -> str | None:
    """Run the call, forward and backward, beside the portable backend. Return what was wrong, or None."""
    mask = call.mask()
    params = AttentionParams(mask=mask, positions=whole_positions(mask), scale=call.dim**-0.5)
    if call.has_bias:
        # A wide spread gives most of a row's weight to a few keys.
        bias = np.random.default_rng(0).normal(0, 8, mask.shape).astype(np.float32)
        params = params._replace(bias=paddle.to_tensor(bias, place=place))
    unchecked = Passes(forward=passes.forward, backward=passes.backward)
    return driver.mismatch(unchecked, params, call.dtype, place, heads=call.heads, kv_heads=call.kv_heads, dim=call.dim)
