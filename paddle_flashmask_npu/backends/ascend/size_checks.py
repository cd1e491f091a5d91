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
from ..dropout import Dropout
from ..selfcheck import Check, Passes
from . import aclnn, operator, passes
from .planning.limits import Limits

_WIDE_ROWS = 16
_KEEP_PROBABILITY = 0.75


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
    """Yield a check for each of `LARGE_CALLS`, and one of the widest call with dropout if this CANN has dropout."""
    for call in LARGE_CALLS:
        yield Check(name=f"Ascend's {call.description}", mismatch=partial(_mismatch, call, place))
    if aclnn.has(operator.DROPOUT):
        yield Check(name="Ascend's widest call with dropout", mismatch=partial(wide_dropout_mismatch, place))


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


def wide_dropout_mismatch(place: Place) -> str | None:
    """Check that each row of the widest call has its own pattern, the same in both passes. Return what was wrong.

    The operator draws the pattern. A query of zeros weighs all keys alike, and with an identity matrix for the output's
    gradient, the value's gradient is the weights that backward kept.
    """
    num_keys = Limits().mask_width - 1
    mask = families.full(num_keys, num_queries=_WIDE_ROWS)
    dropout = Dropout(probability=1 - _KEEP_PROBABILITY, seed=1, offset=0)
    params = AttentionParams(mask=mask, positions=whole_positions(mask), scale=1.0, dropout=dropout)
    key, value = driver.random_tensors([(1, num_keys, 1, _WIDE_ROWS)] * 2, paddle.float32, place)
    identity = np.eye(_WIDE_ROWS, dtype=np.float32)[None, :, None]
    query = paddle.to_tensor(np.zeros_like(identity), place=place)
    with paddle.no_grad():
        out, lse = passes.forward(query, key, value, params)
        grads = passes.backward(query, key, value, out, lse, paddle.to_tensor(identity, place=place), params)

    factors = driver.to_host(grads.value)[0, :, 0].T * num_keys  # [rows, keys]
    is_kept = factors > 0.5
    if problem := driver.difference("dropout's factor", factors, is_kept / _KEEP_PROBABILITY, paddle.float32):
        return problem
    # Each entry is the share of keys that two rows both keep, or on the diagonal that one row keeps.
    kept_by_both = is_kept.astype(np.float32) @ is_kept.T / num_keys
    if_independent = np.where(np.eye(_WIDE_ROWS), _KEEP_PROBABILITY, _KEEP_PROBABILITY**2)
    if np.abs(kept_by_both - if_independent).max() > 0.02:
        return f"the rows don't each keep {_KEEP_PROBABILITY:.0%} of their weights, independently of one another"
    # Sums, unlike means, are large enough for the tolerance to tell two patterns apart.
    sums = driver.to_host(out)[0, :, 0] * num_keys
    expected_sums = is_kept / _KEEP_PROBABILITY @ driver.to_host(value)[0, :, 0]
    return driver.difference("the output", sums, expected_sums, paddle.float32)
