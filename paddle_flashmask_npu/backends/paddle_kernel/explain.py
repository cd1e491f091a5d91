"""The route that a mask takes through the paddle backend."""

from dataclasses import replace

from ..explain import ExplainRequest, Explanation, explain_tiles
from ..registry import load
from .indices import NO_INDICES, indices_of


def explain(request: ExplainRequest) -> Explanation:
    """Count live tiles of a typical size, which the kernel can't better. A call that it refuses is Triton's."""
    indices = indices_of(request.mask)
    if indices is None or request.alibi or request.dropout:
        reason = NO_INDICES if indices is None else "it takes neither ALiBi nor dropout"
        instead = load("triton", "explain").explain(request._replace(backend="triton"))
        return replace(instead, route=(f"in place of the paddle backend, as {reason}", *instead.route))
    tiles = explain_tiles(request, block_m=128, block_n=128)
    form = f"startend_row_indices with n = {indices.array.shape[3]} and causal={indices.causal}"
    return replace(tiles, route=(form, *tiles.route), mask_bytes=indices.array.nbytes)
