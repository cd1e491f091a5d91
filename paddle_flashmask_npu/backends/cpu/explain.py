"""The route that a mask takes through the cpu backend."""

from ..explain import ExplainRequest, Explanation, explain_tiles


def explain(request: ExplainRequest) -> Explanation:
    """Count live tiles of a typical size. The real size depends on the device, the heads and the head dim."""
    return explain_tiles(request, block_m=24, block_n=24)
