"""Describing a call's mask, score terms and NSA selection to the kernel.

A record is the bytes of one of the structs in `structs`. It holds addresses, so the caller must keep alive what those
point to until the kernel returns.
"""

from typing import NamedTuple

import numpy as np
from paddle import Tensor

from ...masks import FlashMask
from ...masks.flashmask import column_runs
from ...masks.intervals import FEW_RUNS
from ...masks.tile_list import TileList
from ...masks.tiles import BLOCK
from ..contract import AttentionParams
from ..distant_rows import AlibiOrigins
from ..nsa_contract import Selection
from .structs import MaskArgs, ScoreTerms, SelectionArgs, TableArgs
from .tables import table_of


class KernelMask(NamedTuple):
    """A mask and a block mask, as the kernel takes them."""

    runs: bytes
    """The record of at most `FEW_RUNS` runs in each column, which is ``kMaxRuns`` in ``native/mask.h``."""
    table: bytes | None
    """The record of the table that hides more than those runs do, if there is one."""
    pairs_per_head: int
    """An upper bound on the visible pairs of one batch row and head, on average."""
    arrays: tuple[object, ...]
    """What the records point into."""


def kernel_mask(params: AttentionParams, by_keys: bool) -> KernelMask:
    """Describe which pairs of a call are visible, for the forward pass, or with ``by_keys`` for the backward pass."""
    runs = kernel_runs(params.mask)
    table = table_of(params, by_keys)
    if table is None:
        return runs
    batch, heads = table.planes
    pairs_in_tiles = len(table.tile) * BLOCK * BLOCK // (batch * heads)
    return KernelMask(
        runs=runs.runs,
        table=_table_record(table),
        pairs_per_head=min(runs.pairs_per_head, pairs_in_tiles),
        arrays=(runs.arrays, table),
    )


def kernel_runs(mask: FlashMask) -> KernelMask:
    """Return the description of a mask's runs, with no table. The mask keeps it for later calls."""
    return mask.derived("cpu", lambda: describe_runs(mask))


def describe_runs(mask: FlashMask) -> KernelMask:
    """Describe a mask's runs afresh. If it has many, each column gets one run, from its first row to its last."""
    batch, heads, _, _ = mask.shape
    if mask.max_runs <= FEW_RUNS:
        starts = mask.starts
        ends = mask.ends
        runs = starts.shape[2]
        pairs = mask.visible_pairs
    else:
        starts, ends = column_runs(mask).first_and_last_rows()
        runs = 1
        pairs = int((ends - starts).sum(dtype=np.int64))
    struct = MaskArgs(
        starts=_address(starts), ends=_address(ends), batch=batch, heads=heads, runs=runs, visible_pairs=pairs
    )
    return KernelMask(runs=bytes(struct), table=None, pairs_per_head=pairs // (batch * heads), arrays=(starts, ends))


def _table_record(table: TileList) -> bytes:
    batch, heads = table.planes
    struct = TableArgs(first=_address(table.first), batch=batch, heads=heads, live_tiles=len(table.tile))
    if len(table.tile):
        struct.tile = _address(table.tile)
    if len(table.tile) and len(table.bits):
        struct.pattern = _address(table.pattern)
        struct.bits = _address(table.bits)
    return bytes(struct)


def terms_record(
    params: AttentionParams, bias: Tensor | None, grad_bias: Tensor | None, origins: AlibiOrigins | None
) -> bytes | None:
    """Return the record of a call's score terms and dropout, or None if it has none.

    ``bias`` stands in for ``params.bias``. It and ``grad_bias`` are contiguous float32. A field that isn't set here is
    zero, which turns its term off.
    """
    if bias is None and params.softcap is None and params.alibi_slopes is None and params.dropout is None:
        return None

    terms = ScoreTerms(
        rows=_address(params.positions.rows),
        columns=_address(params.positions.columns),
        diagonal=_address(params.positions.diagonal),
        first_head=params.first_head,
        softcap=params.softcap or 0,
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
    if params.dropout is not None:
        terms.dropout = params.dropout.probability
        terms.dropout_threshold = params.dropout.threshold
        terms.dropout_row_key, terms.dropout_column_key = params.dropout.keys
    return bytes(terms)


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
