"""Describing a call's mask, score terms and NSA selection to the kernel.

A record is the bytes of one of the structs in `structs`. It holds addresses, so the caller must keep alive what those
point to until the kernel returns.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from ...masks import FlashMask
from ..contract import AttentionParams
from ..distant_rows import AlibiOrigins
from ..nsa_contract import Selection
from .structs import MaskArgs, ScoreTerms, SelectionArgs

MAX_RUNS = 3
"""The most runs in a column that the kernel has room for: ``kMaxRuns`` in ``native/mask.h``."""


class KernelMask(NamedTuple):
    """A mask's record, and its visible pairs for one batch row and head, on average."""

    record: bytes
    pairs_per_head: int


def kernel_mask(mask: FlashMask) -> KernelMask:
    """Return the description of a mask, which the mask keeps for later calls."""
    return mask.derived("cpu", lambda: describe_mask(mask))


def describe_mask(mask: FlashMask) -> KernelMask:
    """Describe a mask afresh. The record points into the mask's own ``[batch, heads, runs, keys]`` arrays."""
    batch, heads, runs, _ = mask.starts.shape
    if runs > MAX_RUNS:
        raise ValueError(f"the cpu backend takes at most {MAX_RUNS} runs in a column, got {runs}; use 'portable'")
    struct = MaskArgs(
        starts=_address(mask.starts),
        ends=_address(mask.ends),
        batch=batch,
        heads=heads,
        runs=runs,
        visible_pairs=mask.visible_pairs,
    )
    return KernelMask(record=bytes(struct), pairs_per_head=mask.visible_pairs // (batch * heads))


def terms_record(
    params: AttentionParams, query: Tensor, bias: Tensor | None, grad_bias: Tensor | None, origins: AlibiOrigins | None
) -> bytes | None:
    """Return the record of a call's score terms and dropout, or None if it has none.

    ``bias`` stands in for ``params.bias``. It and ``grad_bias`` are contiguous float32. A field that isn't set here is
    zero, which turns its term off.
    """
    if (
        bias is None
        and params.softcap is None
        and params.alibi_slopes is None
        and params.block_mask is None
        and params.dropout is None
    ):
        return None

    terms = ScoreTerms(
        rows=_address(params.positions.rows),
        columns=_address(params.positions.columns),
        diagonal=_address(params.positions.diagonal),
        first_head=params.first_head,
        softcap=params.softcap or 0,
        heads_per_block_mask_head=1,  # The kernel divides by it even without a block mask.
    )
    if bias is not None:
        terms.bias = bias.data_ptr()
        strides = _broadcast_strides(bias.shape)
        terms.bias_batch_stride, terms.bias_head_stride, terms.bias_row_stride, terms.bias_key_stride = strides
    if grad_bias is not None:
        terms.grad_bias = grad_bias.data_ptr()
    if params.alibi_slopes is not None:
        terms.slopes = params.alibi_slopes.data_ptr()
        terms.slopes_batch_stride = _broadcast_strides(params.alibi_slopes.shape)[0]
        terms.alibi_sqrt = params.alibi_sqrt
    if origins is not None:
        terms.origins = origins.distances.data_ptr()
        terms.origins_batch_stride, terms.origins_head_stride, _ = origins.distances.strides
    if params.block_mask is not None:
        _set_block_mask(terms, params.block_mask, heads=query.shape[2])
    if params.dropout is not None:
        terms.dropout = params.dropout.probability
        terms.dropout_threshold = params.dropout.threshold
        terms.dropout_row_key, terms.dropout_column_key = params.dropout.keys
    return bytes(terms)


def _set_block_mask(terms: ScoreTerms, block_mask: NDArray[np.bool_], heads: int) -> None:
    """Point ``terms`` to a ``[batch or 1, n, row blocks, column blocks]`` block mask that serves ``heads`` heads."""
    batch, mask_heads, _, column_blocks = block_mask.shape
    batch_stride, head_stride, row_stride, column_stride = block_mask.strides  # In bytes, which is a boolean's size.
    if column_blocks > 1 and column_stride != 1:
        raise ValueError("the cpu backend needs a block mask whose last axis is contiguous")
    terms.block_mask = _address(block_mask)
    terms.block_mask_batch_stride = batch_stride if batch > 1 else 0
    terms.block_mask_head_stride = head_stride
    terms.block_mask_row_stride = row_stride
    terms.heads_per_block_mask_head = heads // mask_heads


def selection_record(selection: Selection) -> bytes:
    """Return the record of the key blocks that NSA chose for each row."""
    struct = SelectionArgs(
        block_indices=selection.block_indices.data_ptr(),
        first_key=_address(selection.first_key),
        key_limit=_address(selection.key_limit),
        blocks_per_row=selection.block_indices.shape[2],
        block_size=selection.block_size,
    )
    return bytes(struct)


def _address(array: np.ndarray) -> int:
    return int(array.ctypes.data)


def _broadcast_strides(shape: list[int]) -> list[int]:
    """Return a contiguous array's strides, with 0 on each axis of size 1: ``[2, 1, 3]`` gives ``[3, 0, 1]``."""
    strides = []
    step = 1
    for size in reversed(shape):
        strides.append(step if size > 1 else 0)
        step *= size
    return strides[::-1]
