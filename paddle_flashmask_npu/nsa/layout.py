"""All that the NSA layer derives from its sizes and the documents' lengths. NumPy only, and shared between layers."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .._core.arrays import Ints, concat_ranges
from .._core.checks import MAX_TOKENS, check_int
from ..masks import FlashMask


class BlockSizes(NamedTuple):
    """The arguments of `NativeSparseAttention` that have these names."""

    compress_size: int
    compress_stride: int
    block_size: int
    block_count: int
    initial_blocks: int
    local_blocks: int

    def summaries_within(self, length: Any) -> Any:
        """How many whole runs of ``compress_size`` tokens lie in the first ``length`` tokens of a document."""
        return np.maximum((length - self.compress_size) // self.compress_stride + 1, 0)


def checked_sizes(given: BlockSizes) -> BlockSizes:
    sizes = BlockSizes._make(
        check_int(name, size, minimum=0 if name.endswith("_blocks") else 1, maximum=MAX_TOKENS)
        for name, size in given._asdict().items()
    )
    size, stride, block_size, count, initial, local = sizes
    if size % stride or block_size % stride or size > block_size:
        raise ValueError(
            "compress_stride must divide compress_size and block_size, and compress_size must be at most block_size, "
            f"as 16, 32 and 64 do; got {stride}, {size} and {block_size}"
        )
    if initial + local > count:
        raise ValueError(
            f"block_count includes initial_blocks and local_blocks, so it must be at least {initial} + {local}, "
            f"got {count}"
        )
    return sizes


class Layout(NamedTuple):
    """A summary is the compressed key and value of ``compress_size`` tokens of one document."""

    sizes: BlockSizes
    bounds: Ints
    """``[documents + 1]``: cumulative lengths."""
    positions: Ints
    """``[tokens]``: each token's place in its document, and -1 past the last document."""
    summary_bounds: Ints
    """``[documents + 1]``: cumulative counts of summaries."""
    summary_tokens: Ints
    """``[summaries, compress_size]``: the tokens of each."""
    summary_mask: FlashMask
    """A summary is visible from its last token to the end of its document."""


def layout_of(bounds: Ints, tokens: int, sizes: BlockSizes) -> Layout:
    return _layout(bounds.astype(np.int64).tobytes(), tokens, sizes)


@lru_cache(8)
def _layout(contents: bytes, tokens: int, sizes: BlockSizes) -> Layout:
    bounds = np.frombuffer(contents, np.int64)
    positions = np.append(concat_ranges(0, np.diff(bounds)), np.full(tokens - bounds[-1], -1))
    counts = sizes.summaries_within(np.diff(bounds))
    starts = bounds[:-1].repeat(counts) + concat_ranges(0, counts) * sizes.compress_stride
    members, ends = starts[:, None] + np.arange(sizes.compress_size), bounds[1:].repeat(counts)
    if not counts.any():
        # One summary that no row sees gives the compressors zero gradients, where none would stall data parallelism.
        members, ends = np.zeros((1, sizes.compress_size), np.int64), np.zeros(1, np.int64)
    mask = FlashMask(np.stack([ends, members[:, -1]], axis=-1)[None, None], causal=False, num_queries=tokens)
    return Layout(sizes, bounds, positions, np.append(0, counts.cumsum()), members, mask)
