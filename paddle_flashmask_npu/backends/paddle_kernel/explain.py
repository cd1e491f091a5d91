"""The route that a mask takes through the paddle backend."""

from dataclasses import replace

from ..explain import ExplainRequest, Explanation, explain_fallback, explain_tiles
from .indices import NO_INDICES, indices_of


def explain(request: ExplainRequest) -> Explanation:
    """Count live tiles of a typical size, which the kernel can't better. A call that it refuses is Triton's."""
    indices = indices_of(request.mask)
    if indices is None:
        return explain_fallback(request, "triton", NO_INDICES)
    if request.alibi or request.dropout or request.bias:
        return explain_fallback(request, "triton", "it takes no ALiBi, dropout or bias")
    tiles = explain_tiles(request, block_m=128, block_n=128)
    form = f"startend_row_indices with n = {indices.array.shape[3]} and causal={indices.causal}"
    if request.block_mask is None:
        return replace(tiles, route=(form, *tiles.route), mask_bytes=indices.array.nbytes)
    caveat = "only the kernel's version 3 takes a block mask, at head dim 128; otherwise the call is Triton's"
    mask_bytes = indices.array.nbytes + 4 * request.block_mask.size
    return replace(tiles, route=(form, *tiles.route, caveat), mask_bytes=mask_bytes)
