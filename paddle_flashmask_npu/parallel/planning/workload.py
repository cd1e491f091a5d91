"""How much work a mask gives each query, and where its documents end.

A mask gives, for each key column, the runs ``start <= row < end`` of the query rows that see it.
"""

from math import lcm

import numpy as np

from ..._core.arrays import Ints, ceil_div
from ..._core.old_pickles import moved_names
from ...masks import FlashMask
from ...masks.flashmask import column_runs
from ...masks.intervals import FEW_RUNS
from ...masks.ragged import ColumnRuns

__getattr__ = moved_names(__name__)

BLOCK = 128
"""The rows, and the keys, in one entry of a ``block_mask``."""


def row_work(mask: FlashMask, block_mask: Ints | None = None) -> Ints:
    """Return int64 ``[tokens]``: how many keys each query sees, summed over the batch rows and heads.

    With a boolean ``[batch, heads, blocks, blocks]`` block mask, each block of rows gets its true sum, up to rounding.
    Its rows share that sum in the proportions that they have without the block mask.
    """
    bounds = mask if mask.max_runs <= FEW_RUNS else column_runs(mask)  # An unused slot, (0, 0), cancels out.
    work = np.zeros(mask.num_queries + 1, np.int64)
    np.add.at(work, bounds.starts.ravel(), 1)
    np.subtract.at(work, bounds.ends.ravel(), 1)
    work = np.cumsum(work, out=work)[:-1]
    if block_mask is None:
        return work

    runs = column_runs(mask)
    batch = max(mask.shape[0], block_mask.shape[0])
    heads = lcm(mask.shape[1], block_mask.shape[1])
    kept_pairs = np.zeros(block_mask.shape[2])
    for row, head in np.ndindex(batch, heads):
        plane = row % mask.shape[0] * mask.shape[1] + head * mask.shape[1] // heads
        kept = block_mask[row % block_mask.shape[0], head * block_mask.shape[1] // heads]
        kept_pairs += _kept_pairs(runs, plane * mask.num_keys, mask.num_keys, kept)
    all_pairs = np.add.reduceat(work, np.arange(0, len(work), BLOCK))
    kept_share = kept_pairs / np.maximum(all_pairs, 1)
    return np.rint(work * kept_share.repeat(BLOCK)[: len(work)]).astype(np.int64)


def _kept_pairs(runs: ColumnRuns, first_column: int, num_keys: int, kept: Ints) -> Ints:
    """Return, for each block of rows, the visible pairs of one batch row and head that lie in ``kept`` blocks."""
    num_blocks = ceil_div(num_keys, BLOCK)
    pairs = np.zeros(num_blocks)
    for key_block in range(num_blocks):
        first_key = key_block * BLOCK
        first_run, end_run = runs.offsets[first_column + np.array([first_key, min(first_key + BLOCK, num_keys)])]
        after_starts = _rows_from(runs.starts[first_run:end_run], num_blocks)
        after_ends = _rows_from(runs.ends[first_run:end_run], num_blocks)
        pairs += (after_starts - after_ends) * kept[:, key_block]
    return pairs


def _rows_from(first_rows: Ints, num_blocks: int) -> Ints:
    """Return how many rows of each block lie at or after each of ``first_rows``, summed over those."""
    block, row_in_block = np.divmod(first_rows, BLOCK)
    begun = np.bincount(block, minlength=num_blocks + 1).cumsum()
    return (BLOCK * begun - np.bincount(block, row_in_block, minlength=num_blocks + 1))[:-1]


def document_bounds(mask: FlashMask) -> Ints:
    """Return 0, each position that no visible (query, key) pair reaches across, and the number of tokens.

    Causal documents of 2 and 3 tokens give ``[0, 2, 5]``.
    """
    tokens = np.arange(mask.num_keys, dtype=np.int32)
    bounds = (mask.starts, mask.ends) if mask.max_runs <= FEW_RUNS else column_runs(mask).first_and_last_rows()
    first_rows, end_rows = (rows.reshape(-1, mask.num_keys) for rows in bounds)
    # The first and the last token that each key is tied to: itself, or a query that sees it.
    first_tied = tokens.copy()
    last_tied = tokens.copy()
    for firsts, ends in zip(first_rows, end_rows, strict=True):
        np.minimum(first_tied, firsts, out=first_tied, where=ends > 0)
        np.maximum(last_tied, ends - 1, out=last_tied)

    # A bound may lie before a token if no earlier key reaches it, and no key from it onward reaches back.
    candidates = tokens[1:]
    reach_of_earlier_keys = np.maximum.accumulate(last_tied, out=last_tied)[:-1]
    reach_of_later_keys = np.minimum.accumulate(first_tied[::-1])[::-1][1:]
    is_bound = (reach_of_earlier_keys < candidates) & (reach_of_later_keys >= candidates)
    return np.concatenate([[0], np.flatnonzero(is_bound) + 1, [len(tokens)]])
