"""The route that a mask takes through the cpu backend."""

from ...masks.tiles import BLOCK
from ..explain import ExplainRequest, Explanation, explain_tiles


def explain(request: ExplainRequest) -> Explanation:
    """Count live tiles of a typical size. The real size depends on the device, the heads and the head dim."""
    side = 24 if request.block_mask is None else BLOCK  # With a block mask, the kernel's table lists whole blocks.
    return explain_tiles(request, block_m=side, block_n=side)
