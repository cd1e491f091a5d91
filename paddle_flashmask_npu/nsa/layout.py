"""What the NSA layer derives from the documents' lengths. It needs only NumPy, and layers share it through a cache.

A *compressed token* is the key and the value that stand for ``compress_size`` consecutive tokens of one document.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .._core.arrays import Ints, concat_ranges
from .._core.checks import MAX_TOKENS, check_int
from ..masks import FlashMask


class BlockSizes(NamedTuple):
    """These are the arguments of `NativeSparseAttention` with the same names."""

    compress_size: int
    compress_stride: int
    block_size: int
    block_count: int
    initial_blocks: int
    local_blocks: int

    def num_compressed(self, length: Any) -> Any:
        """Return how many compressed tokens end within a document's first ``length`` tokens, for an int or an array."""
        return np.maximum((length - self.compress_size) // self.compress_stride + 1, 0)


def checked_sizes(given: BlockSizes) -> BlockSizes:
    """Return the sizes as Python integers, or raise if they don't fit together."""
    checked = {
        name: check_int(name, size, minimum=0 if name in ("initial_blocks", "local_blocks") else 1, maximum=MAX_TOKENS)
        for name, size in given._asdict().items()
    }
    sizes = BlockSizes(**checked)
    stride = sizes.compress_stride
    if sizes.compress_size % stride or sizes.block_size % stride or sizes.compress_size > sizes.block_size:
        raise ValueError(
            "compress_stride must divide compress_size and block_size, and compress_size must be at most block_size, "
            f"as 16, 32 and 64 do; got {stride}, {sizes.compress_size} and {sizes.block_size}"
        )
    if sizes.initial_blocks + sizes.local_blocks > sizes.block_count:
        raise ValueError(
            "block_count includes initial_blocks and local_blocks, so it must be at least "
            f"{sizes.initial_blocks} + {sizes.local_blocks}, got {sizes.block_count}"
        )
    return sizes


class DocumentLayout(NamedTuple):
    """A layout says where the documents and their compressed tokens lie in a packed batch.

    Documents of 4 and 2 tokens in a batch of 7, with ``compress_size=2`` and ``compress_stride=1``, give::

        bounds              0 4 6
        positions           0 1 2 3 0 1 -1
        compressed_bounds   0 3 4
        compressed_sources  [0 1] [1 2] [2 3] [4 5]
    """

    sizes: BlockSizes
    bounds: Ints
    """``[documents + 1]``: the cumulative lengths."""
    positions: Ints
    """``[tokens]``: each token's position in its document, and -1 past the last document."""
    compressed_bounds: Ints
    """``[documents + 1]``: the cumulative counts of compressed tokens."""
    compressed_sources: Ints
    """``[compressed, compress_size]``: the tokens that each compressed token stands for."""
    compressed_mask: FlashMask
    """The rows from a compressed token's last source to the end of its document see it."""


def document_layout(bounds: Ints, tokens: int, sizes: BlockSizes) -> DocumentLayout:
    """Return the layout of a batch of ``tokens`` tokens, whose documents have the cumulative lengths ``bounds``."""
    return _cached_layout(bounds.astype(np.int64).tobytes(), tokens, sizes)


@lru_cache(8)
def _cached_layout(bounds_bytes: bytes, tokens: int, sizes: BlockSizes) -> DocumentLayout:
    """Build a layout. The int64 cumulative lengths come as bytes, since an array can't be the key of a cache."""
    bounds = np.frombuffer(bounds_bytes, np.int64)
    lengths = np.diff(bounds)
    positions = np.full(tokens, -1)
    positions[: bounds[-1]] = concat_ranges(0, lengths)

    counts = sizes.num_compressed(lengths)
    if counts.any():
        first_sources = bounds[:-1].repeat(counts) + concat_ranges(0, counts) * sizes.compress_stride
        sources = first_sources[:, None] + np.arange(sizes.compress_size)
        document_ends = bounds[1:].repeat(counts)
    else:
        # One compressed token that no row sees gives the compressors gradients of zero. With no gradients at all,
        # they would stall data parallelism.
        sources = np.zeros((1, sizes.compress_size), np.int64)
        document_ends = np.zeros(1, np.int64)

    # Two-way indices (a, b) hide a column from the rows i >= a and i < b.
    indices = np.stack([document_ends, sources[:, -1]], axis=-1)
    return DocumentLayout(
        sizes=sizes,
        bounds=bounds,
        positions=positions,
        compressed_bounds=np.append(0, counts.cumsum()),
        compressed_sources=sources,
        compressed_mask=FlashMask(indices[None, None], causal=False, num_queries=tokens),
    )
