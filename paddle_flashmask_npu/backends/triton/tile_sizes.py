"""Each kernel's tile, warps and pipeline depth.

None has been timed. They start from the sizes that attention kernels in Triton commonly use, and are cut down where
``tools/check-triton cuda`` showed too much shared memory or spilled registers.
"""

from typing import NamedTuple

MAX_DIM = 256
MAX_SIDE = 128
"""Every tile's sides divide this."""


class TileSize(NamedTuple):
    height: int
    width: int
    warps: int
    stages: int


class TileSizes(NamedTuple):
    forward: TileSize
    query_gradient: TileSize
    key_gradients: TileSize


# By the largest head dim served.
_HOPPER = {
    64: TileSizes(TileSize(128, 64, 4, 3), TileSize(64, 64, 4, 3), TileSize(64, 64, 4, 3)),
    128: TileSizes(TileSize(128, 64, 8, 3), TileSize(128, 64, 8, 3), TileSize(64, 128, 8, 3)),
    256: TileSizes(TileSize(128, 32, 8, 3), TileSize(128, 32, 8, 2), TileSize(32, 32, 8, 2)),
}
# These fit the 99 KiB of shared memory that the smallest GPUs since Ampere have.
_OTHERS = {
    64: TileSizes(TileSize(128, 64, 4, 3), TileSize(128, 32, 4, 3), TileSize(32, 128, 4, 3)),
    128: TileSizes(TileSize(128, 64, 8, 2), TileSize(128, 32, 8, 2), TileSize(32, 128, 8, 2)),
    256: TileSizes(TileSize(64, 32, 4, 2), TileSize(64, 16, 4, 2), TileSize(32, 32, 8, 2)),
}


def cuda_tile_sizes(capability: int, dim: int) -> TileSizes:
    """For a compute capability such as 90, and the larger of the key's and the value's dim."""
    return next(sizes for most, sizes in (_HOPPER if capability == 90 else _OTHERS).items() if dim <= most)
