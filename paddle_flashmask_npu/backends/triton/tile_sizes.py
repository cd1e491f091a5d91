"""Each kernel's tile, warps and pipeline depth.

None has been timed. They start from the sizes that attention kernels in Triton commonly use, and are cut down where
``tools/check-triton cuda`` showed too much shared memory or spilled registers.
"""

from typing import NamedTuple

MIN_CAPABILITY = 80
"""Ampere's compute capability, 8.0. Older GPUs have no bfloat16 matrix units."""
MAX_DIM = 256
MAX_SIDE = 128
"""Every tile's sides divide this."""


class TileSize(NamedTuple):
    """How one kernel is compiled."""

    block_m: int
    """The queries in a tile."""
    block_n: int
    """The keys in a tile."""
    num_warps: int
    num_stages: int
    """The depth of the pipeline of loads."""


class TileSizes(NamedTuple):
    """A tile size for each of the three kernels."""

    forward: TileSize
    query_gradient: TileSize
    key_gradients: TileSize


# Each key is the largest head dim that its sizes serve. The kernels come in the order of TileSizes.
_HOPPER = {
    64: TileSizes(TileSize(128, 64, 4, 3), TileSize(64, 64, 4, 3), TileSize(64, 64, 4, 3)),
    128: TileSizes(TileSize(128, 64, 8, 3), TileSize(128, 64, 8, 3), TileSize(64, 128, 8, 3)),
    256: TileSizes(TileSize(128, 32, 8, 3), TileSize(128, 32, 8, 2), TileSize(32, 32, 8, 2)),
}
# These fit the 99 KiB of shared memory that the smallest GPUs since Ampere have.
_OTHERS = {
    64: TileSizes(TileSize(128, 64, 4, 3), TileSize(128, 32, 4, 3), TileSize(32, 128, 8, 3)),
    128: TileSizes(TileSize(128, 64, 8, 2), TileSize(128, 32, 8, 2), TileSize(32, 128, 8, 2)),
    256: TileSizes(TileSize(64, 16, 4, 2), TileSize(64, 16, 4, 2), TileSize(32, 32, 8, 2)),
}
# sm_100 keeps its sums in tensor memory, and spills registers with 128 keys in a tile of their gradients.
_BLACKWELL = {
    64: TileSizes(TileSize(128, 64, 4, 3), TileSize(128, 32, 4, 3), TileSize(64, 64, 8, 2)),
    128: TileSizes(TileSize(128, 64, 8, 2), TileSize(128, 32, 8, 2), TileSize(64, 64, 8, 2)),
    256: TileSizes(TileSize(64, 32, 8, 2), TileSize(32, 32, 8, 2), TileSize(32, 32, 8, 2)),
}
# sm_120 has no tensor memory, and its forward kernel spills registers at Ampere's sizes.
_SMALL_BLACKWELL = {
    64: _OTHERS[64]._replace(forward=TileSize(128, 64, 8, 3)),
    128: _OTHERS[128]._replace(forward=TileSize(128, 32, 8, 2)),
    256: _OTHERS[256],
}


def cuda_tile_sizes(capability: int, dim: int) -> TileSizes:
    """Return the sizes for a compute capability such as 90, and the larger of the key's and the value's dim."""
    sizes_by_dim = {9: _HOPPER, 10: _BLACKWELL, 12: _SMALL_BLACKWELL}.get(capability // 10, _OTHERS)
    return next(sizes for largest_dim, sizes in sizes_by_dim.items() if dim <= largest_dim)
