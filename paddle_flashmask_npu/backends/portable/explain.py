"""The route that a mask takes through the portable backend."""

from ..explain import ExplainRequest, Explanation, explain_tiles


def explain(request: ExplainRequest) -> Explanation:
    """Count live tiles of a typical size. The real size depends on the device, the heads and the head dim."""
    return explain_tiles(request, block_m=256, block_n=256, launch_per_tile=True)
