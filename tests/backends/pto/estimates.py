"""Prints the cycle estimate of each mask family at 32K tokens and 8 heads of 128, on 24 groups of cores.

The many-run masks have 16K tokens. It replays the first group.
With --every-group it replays all 24, which takes minutes, and also compares their times.
"""

import sys
from typing import NamedTuple

import numpy as np

from paddle_flashmask_npu.backends.pto.schedule import Workload, make_schedule
from paddle_flashmask_npu.backends.pto.steps import TILE, list_steps
from paddle_flashmask_npu.masks import gallery
from paddle_flashmask_npu.masks.positions import whole_positions
from paddle_flashmask_npu.masks.tiles import live_stretches

from ...doubles import pto

TOKENS = 32768
WORKLOAD = Workload(batch=1, heads=8, kv_heads=8, groups=24)


class Estimate(NamedTuple):
    """For each pass: the slowest replayed group's cycles, over a group's fair share of the live tiles."""

    forward: float
    backward: float
    forward_imbalance: float
    backward_imbalance: float


def family_mask(family):
    # A many-run mask is built from all of its pairs, which is slow.
    return gallery.example(family, gallery.mixed_lengths(TOKENS // 2 if family in gallery.MANY_RUNS else TOKENS))


def schedules(mask, workload=WORKLOAD):
    """The forward pass's schedule, and that of the backward pass's second sweep."""
    by_queries, by_keys = (list_steps(mask, None, whole_positions(mask), by_keys=by_keys) for by_keys in (False, True))
    first_sweep = make_schedule(by_keys, workload, by_keys=True)
    forward = make_schedule(by_queries, workload, by_keys=False)
    return forward, make_schedule(by_queries, workload, by_keys=False, after=first_sweep)


def estimate(mask, *, heads=1, groups=1, replayed=(0,), **options):
    launches = pto.timelines(mask, heads=heads, groups=groups, replayed=replayed, **options)
    assert [timeline.problem for launch in launches for timeline in launch if timeline.problem] == []
    forward, deltas, backward = (np.array([timeline.cycles for timeline in launch]) for launch in launches)
    _, _, top, bottom, _ = live_stretches(mask, TILE, TILE)
    share = (bottom - top).sum() * heads / groups
    return Estimate(
        forward=forward.max() / share,
        backward=(deltas.max() + backward.max()) / share,
        forward_imbalance=forward.max() / forward.mean(),
        backward_imbalance=backward.max() / backward.mean(),
    )


def main():
    replayed = range(WORKLOAD.groups if "--every-group" in sys.argv else 1)
    print(f"{'Cycles for each live tile':28}{'forward':>9}{'backward':>9}{'ratio':>7}")
    for family in (*gallery.FAMILIES, *gallery.MANY_RUNS):
        cycles = estimate(family_mask(family), heads=WORKLOAD.heads, groups=WORKLOAD.groups, replayed=replayed)
        line = f"{family:28}{cycles.forward:9,.0f}{cycles.backward:9,.0f}{cycles.backward / cycles.forward:7.2f}"
        if len(replayed) > 1:
            line += f"   busiest group over the mean: {cycles.forward_imbalance:.3f}, {cycles.backward_imbalance:.3f}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
