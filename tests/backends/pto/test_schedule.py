"""The kernel's tables, read back as the kernel reads them. These tests need no device and no simulator."""

from collections import Counter

import numpy as np
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.backends.pto.schedule import Workload, make_schedule
from paddle_flashmask_npu.backends.pto.steps import list_steps
from paddle_flashmask_npu.masks import gallery
from paddle_flashmask_npu.masks.positions import whole_positions

from ... import reference
from ...harness import random_indices
from .estimates import family_mask, schedules


def read_back(table, workload, own_length, other_length, heads_per_result):
    """How often the table visits each [batch, head, own, other] pair, and how often it writes each strip's results."""
    visits = np.zeros((workload.batch, workload.heads, own_length + 128, other_length + 128), int)
    written = Counter()
    for task, remaining in table[: 2 * workload.groups].reshape(-1, 2):
        open_strip = None
        while remaining:
            batch, head, own, first_step, steps, opens, closes = table[task : task + 7]
            strip = (batch, head // heads_per_result, own)
            assert steps > 0 and open_strip == (None if opens else strip)
            for tiles, bits_at, *starts in table[first_step : first_step + 8 * steps].reshape(-1, 8):
                words = table[bits_at : bits_at + 512 * tiles] if bits_at else np.full(512 * tiles, -1, np.int32)
                bits = np.unpackbits(words.view(np.uint8), bitorder="little").reshape(128, tiles, 128)
                for tile, start in enumerate(starts[:tiles]):
                    visits[batch, head, own : own + 128, start : start + 128] += bits[:, tile]
            written[strip] += closes
            open_strip = None if closes else strip
            task, remaining = task + 8, remaining - steps
        assert open_strip is None
    return visits[:, :, :own_length], written


@pytest.mark.parametrize("by_keys", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_each_visible_pair_is_visited_once_and_no_other(seed, by_keys):
    rng = np.random.default_rng(seed)
    queries, keys = rng.choice([1, 128, 300, 512, 1000], 2).tolist()
    workload = Workload(batch=2, heads=4, kv_heads=2, groups=int(rng.integers(1, 30)))
    planes = {"batch": rng.choice([1, 2]), "heads": rng.choice([1, 2, 4])}
    indices = random_indices(rng, 4, queries, keys, **planes)
    visible = reference.dense_from_indices(indices, False, queries)
    blocks = None
    if seed % 3 == 0:
        blocks = rng.random((2, planes["heads"], (queries + 127) // 128, (keys + 127) // 128)) < 0.6
        visible = visible & reference.dense_from_blocks(blocks, queries, keys)
    visible = np.broadcast_to(visible.repeat(4 // planes["heads"], 1), (2, 4, queries, keys))
    visible = visible.swapaxes(2, 3) if by_keys else visible

    mask = fm.FlashMask(indices, causal=False, num_queries=queries)
    steps = list_steps(mask, blocks, whole_positions(mask), by_keys=by_keys)
    table = make_schedule(steps, workload, by_keys=by_keys).table
    visits, written = read_back(table, workload, *visible.shape[2:], heads_per_result=1 + by_keys)
    np.testing.assert_array_equal(visits, np.pad(visible, [(0, 0), (0, 0), (0, 0), (0, 128)]))
    assert list(written.values()) == [1] * (2 * (2 if by_keys else 4) * ((visible.shape[2] + 127) // 128))


@pytest.mark.slow
@pytest.mark.parametrize("family", gallery.FAMILIES)
def test_the_groups_share_the_work_evenly(family):
    for schedule in schedules(family_mask(family)):
        assert schedule.loads.max() < 1.05 * schedule.loads.mean()


def test_explain_counts_tiles_and_a_regular_mask_has_few_bits():
    cost = fm.explain(fm.masks.causal(8192), "pto", heads=8)
    assert (cost.calls, cost.computed_pairs) == (1, 64 * 65 // 2 * 128 * 128)
    assert cost.mask_bytes < 64 * 1024
