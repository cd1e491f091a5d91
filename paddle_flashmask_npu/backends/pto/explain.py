"""The tiles that the pto backend visits for a mask."""

from ...masks.positions import whole_positions
from ..explain import ExplainRequest, Explanation, plural
from .schedule import Workload, make_schedule
from .steps import TILE, UNMASKED, list_steps

_GROUPS = 24
"""The groups of cores on the largest 910B."""


def explain(request: ExplainRequest) -> Explanation:
    """Build the forward pass's schedule, and describe it. A short tile costs as much as a whole one."""
    mask = request.mask
    steps = list_steps(mask, None, whole_positions(mask), by_keys=False)
    workload = Workload(batch=mask.shape[0], heads=request.heads, kv_heads=request.heads, groups=_GROUPS)
    schedule = make_schedule(steps, workload, by_keys=False)
    tiles = int(steps.tiles.sum())
    masked_tiles = int(steps.tiles[steps.bits_start != UNMASKED].sum())
    step_count = plural(len(steps.tiles), "step")
    imbalance = schedule.loads.max() / schedule.loads.mean()
    return Explanation(
        backend=request.backend,
        route=(
            f"{plural(tiles, 'tile')} of {TILE} by {TILE} in {step_count}, of which {masked_tiles:,} are masked",
            f"the busiest of {_GROUPS} groups of cores has {imbalance:.2f} times the mean work",
        ),
        calls=1,
        computed_pairs=tiles * TILE * TILE,
        visible_pairs=mask.visible_pairs,
        mask_bytes=schedule.table.nbytes,
    )
