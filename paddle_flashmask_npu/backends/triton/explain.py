"""The route that a mask takes through the triton backend."""

from ..explain import ExplainRequest, Explanation, explain_fallback, explain_tiles
from .tile_sizes import MAX_DIM


def explain(request: ExplainRequest) -> Explanation:
    """Count live tiles of a typical size. The real size depends on the device, the heads and the head dim."""
    if request.bias:
        return explain_fallback(request, "portable", "it takes no bias")
    if request.head_dim > MAX_DIM:
        return explain_fallback(request, "portable", f"it takes head dims up to {MAX_DIM}")
    return explain_tiles(request, block_m=128, block_n=64)
