"""Masks made of other masks."""

from collections.abc import Iterable

import numpy as np

from .._core.arrays import Ints
from .._core.checks import MAX_TOKENS, check_iterable
from .flashmask import FlashMask, from_runs
from .intervals import each_run


def join(masks: Iterable[FlashMask]) -> FlashMask:
    """One longer sequence, in which each part keeps its own mask and sees no other part."""
    parts = _checked(masks)
    batch, heads = _common_size(parts, 0, "batch size"), _common_size(parts, 1, "head count")
    first_rows = np.cumsum([0] + [part.num_queries for part in parts])
    longest = max(int(first_rows[-1]), sum(part.num_keys for part in parts))
    if longest > MAX_TOKENS:
        raise ValueError(f"masks add up to {longest} tokens; a sequence has at most {MAX_TOKENS}")
    count = max(part.starts.shape[2] for part in parts)
    pieces = [_bounds(part, batch, heads, count) + row for part, row in zip(parts, first_rows, strict=False)]
    runs = each_run(*np.concatenate(pieces, axis=-1))
    return from_runs(runs, int(first_rows[-1]), causal=all(part._prefers_causal for part in parts))


def stack(masks: Iterable[FlashMask]) -> FlashMask:
    """A batch of the given masks' batch rows, in order."""
    parts = _checked(masks)
    sizes = sorted({part.shape[2:] for part in parts})
    if len(sizes) > 1:
        raise ValueError(f"masks must have the same (queries, keys) to be stacked, got {sizes[0]} and {sizes[1]}")
    heads, count = _common_size(parts, 1, "head count"), max(part.starts.shape[2] for part in parts)
    runs = each_run(*np.concatenate([_bounds(part, part.shape[0], heads, count) for part in parts], axis=1))
    return from_runs(runs, sizes[0][0], causal=all(part._prefers_causal for part in parts))


def _checked(masks: Iterable[FlashMask]) -> list[FlashMask]:
    parts = check_iterable("masks", masks, "FlashMask values")
    if not all(isinstance(part, FlashMask) for part in parts):
        raise TypeError(f"masks must be a list of FlashMask values, got {parts!r:.80}")
    if not parts:
        raise ValueError("masks must hold at least one FlashMask, got none")
    return parts


def _common_size(parts: list[FlashMask], axis: int, what: str) -> int:
    sizes = sorted({part.shape[axis] for part in parts} - {1})
    if len(sizes) > 1:
        raise ValueError(f"masks must have the same {what}, or 1, got {sizes}")
    return sizes[0] if sizes else 1


def _bounds(mask: FlashMask, batch: int, heads: int, count: int) -> Ints:
    """Starts and ends, widened to ``[2, batch, heads, count, keys]``."""
    bounds = np.zeros((2, batch, heads, count, mask.num_keys), np.int32)
    bounds[:, :, :, : mask.starts.shape[2]] = mask.starts, mask.ends
    return bounds
