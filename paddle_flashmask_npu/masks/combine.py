"""Masks made of other masks."""

from collections.abc import Iterable

import numpy as np

from .._core.arrays import Ints
from .._core.checks import MAX_TOKENS, check_iterable
from .._core.untraced import untraced
from .flashmask import FlashMask, column_runs, from_column_runs, from_runs
from .intervals import FEW_RUNS, each_run
from .ragged import ColumnRuns, check_run_count, collect, column_sources, offsets_of


@untraced
def join(masks: Iterable[FlashMask]) -> FlashMask:
    """Put masks end to end, as one longer sequence. Each part keeps its own mask and sees no other part.

    Args:
        masks: One or more masks. Their batch sizes must be equal or 1, and so must their head counts.

    Returns:
        A mask with all the parts' queries and all their keys.

    Raises:
        ValueError: If the batch sizes or the head counts differ, or the result has more than 2^24 tokens.

    Example:
        >>> mask = fm.masks.join([fm.masks.full(2), fm.masks.causal(2)])
        >>> print(mask.to_dense()[0, 0].astype(int))
        [[1 1 0 0]
         [1 1 0 0]
         [0 0 1 0]
         [0 0 1 1]]
    """
    parts = _checked_masks(masks)
    batch = _common_size(parts, axis=0, what="batch size")
    heads = _common_size(parts, axis=1, what="head count")
    tokens = max(sum(part.num_queries for part in parts), sum(part.num_keys for part in parts))
    if tokens > MAX_TOKENS:
        raise ValueError(f"masks add up to {tokens} tokens; a sequence has at most {MAX_TOKENS}")

    causal = all(part._prefers_causal for part in parts)
    slots = max(part.max_runs for part in parts)
    if slots > FEW_RUNS:
        first_rows = offsets_of(np.array([part.num_queries for part in parts]))
        sources = [column_sources(part.shape, batch, heads) for part in parts]
        return _concatenate_many(parts, sources, first_rows[:-1], int(first_rows[-1]), axis=2, causal=causal)

    shifted_bounds = []
    rows_so_far = 0
    for part in parts:
        shifted_bounds.append(_widened_bounds(part, batch, heads, slots) + rows_so_far)
        rows_so_far += part.num_queries
    starts, ends = np.concatenate(shifted_bounds, axis=-1)
    return from_runs(each_run(starts, ends), rows_so_far, causal=causal)


@untraced
def stack(masks: Iterable[FlashMask]) -> FlashMask:
    """Make one batch of the given masks' batch rows, in order.

    Args:
        masks: One or more masks with the same numbers of queries and of keys. Their head counts must be equal or 1.

    Returns:
        A mask whose batch size is the sum of theirs.

    Raises:
        ValueError: If the sizes or the head counts differ.

    Example:
        >>> mask = fm.masks.stack([fm.masks.causal(3), fm.masks.causal_document([2, 1])])
        >>> mask.startend_row_indices[:, 0, :, 0].tolist()
        [[3, 3, 3], [2, 2, 3]]
    """
    parts = _checked_masks(masks)
    sizes = sorted({(part.num_queries, part.num_keys) for part in parts})
    if len(sizes) > 1:
        raise ValueError(f"masks must have the same (queries, keys) to be stacked, got {sizes[0]} and {sizes[1]}")
    heads = _common_size(parts, axis=1, what="head count")
    causal = all(part._prefers_causal for part in parts)
    slots = max(part.max_runs for part in parts)
    if slots > FEW_RUNS:
        sources = [column_sources(part.shape, part.shape[0], heads) for part in parts]
        first_rows = np.zeros(len(parts), np.int64)
        return _concatenate_many(parts, sources, first_rows, parts[0].num_queries, axis=0, causal=causal)

    bounds = [_widened_bounds(part, part.shape[0], heads, slots) for part in parts]
    starts, ends = np.concatenate(bounds, axis=1)
    return from_runs(each_run(starts, ends), parts[0].num_queries, causal=causal)


def _concatenate_many(
    parts: list[FlashMask], sources: list[Ints], first_rows: Ints, num_queries: int, *, axis: int, causal: bool
) -> FlashMask:
    """Return the mask whose columns are those of the parts, which may have any number of runs.

    Args:
        parts: The masks.
        sources: For each part, the columns to take from it, as ``[batch, heads, keys]``.
        first_rows: For each part, how far down its runs move.
        num_queries: The result's rows.
        axis: The axis of ``sources`` along which the parts follow each other.
        causal: Whether the result's export tries the causal encodings first.
    """
    own_runs = [column_runs(part) for part in parts]
    check_run_count(sum(int(runs.counts()[own].sum()) for runs, own in zip(own_runs, sources, strict=True)))
    moved = list(zip(own_runs, first_rows.tolist(), strict=True))
    all_runs = ColumnRuns(
        offsets=offsets_of(np.concatenate([runs.counts() for runs in own_runs])),
        starts=np.concatenate([runs.starts + first_row for runs, first_row in moved]),
        ends=np.concatenate([runs.ends + first_row for runs, first_row in moved]),
    )
    first_columns = offsets_of(np.array([len(runs.offsets) - 1 for runs in own_runs]))[:-1]
    columns = np.concatenate([own + first for own, first in zip(sources, first_columns, strict=True)], axis=axis)
    batch, heads, keys = columns.shape
    runs = collect(all_runs.parts(columns.ravel()), columns.size)
    return from_column_runs(runs, (batch, heads, num_queries, keys), causal)


def _checked_masks(masks: Iterable[FlashMask]) -> list[FlashMask]:
    parts = check_iterable("masks", masks, "FlashMask values")
    if not all(isinstance(part, FlashMask) for part in parts):
        raise TypeError(f"masks must be a list of FlashMask values, got {parts!r:.80}")
    if not parts:
        raise ValueError("masks must hold at least one FlashMask, got none")
    return parts


def _common_size(parts: list[FlashMask], axis: int, what: str) -> int:
    """Return the size to which the masks broadcast on one axis of their shapes. ``what`` names it in the error."""
    sizes = sorted({part.shape[axis] for part in parts} - {1})
    if len(sizes) > 1:
        raise ValueError(f"masks must have the same {what}, or 1, got {sizes}")
    return sizes[0] if sizes else 1


def _widened_bounds(mask: FlashMask, batch: int, heads: int, slots: int) -> Ints:
    """Return a mask's starts and ends as ``[2, batch, heads, slots, keys]``, with empty runs in the added slots."""
    own_slots = mask.max_runs
    bounds = np.zeros((2, batch, heads, slots, mask.num_keys), np.int32)
    bounds[0, :, :, :own_slots] = mask.starts
    bounds[1, :, :, :own_slots] = mask.ends
    return bounds
