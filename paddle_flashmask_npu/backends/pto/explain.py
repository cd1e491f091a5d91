"""The tiles that the pto backend visits for a mask."""

from ...masks.positions import whole_positions
from ...masks.tiles import common_planes
from ..explain import ExplainRequest, Explanation, explain_fallback, plural
from .schedule import Workload, make_schedule
from .steps import TILE, UNMASKED, list_steps

_GROUPS = 24
"""The groups of cores on the largest 910B."""


def explain(request: ExplainRequest) -> Explanation:
    """Build the forward pass's schedule, and describe it. A short tile costs as much as a whole one."""
    if request.dropout or request.bias:
        return explain_fallback(request, "ascend", "it takes neither dropout nor a bias")
    mask = request.mask
    batch, _ = common_planes(mask.shape, request.block_mask)
    steps = list_steps(mask, request.block_mask, whole_positions(mask), by_keys=False)
    workload = Workload(batch=batch, heads=request.heads, kv_heads=request.heads, groups=_GROUPS)
    schedule = make_schedule(steps, workload, by_keys=False)
    tiles = int(steps.tiles.sum())
    masked_tiles = int(steps.tiles[steps.bits_start != UNMASKED].sum())
    step_count = plural(len(steps.tiles), "step")
    imbalance = schedule.loads.max() / schedule.loads.mean() if tiles else 1.0
    return Explanation(
        backend=request.backend,
        route=(
            f"{plural(tiles, 'tile')} of {TILE} by {TILE} in {step_count}, of which {masked_tiles:,} are masked",
            f"the busiest of {_GROUPS} groups of cores has {imbalance:.2f} times the mean work",
        ),
        calls=1,
        computed_pairs=tiles * TILE * TILE,
        visible_pairs=request.count_visible_pairs(),
        mask_bytes=schedule.table.nbytes,
    )
