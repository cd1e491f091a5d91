"""The tables, against dense masks. These need no Triton."""

import tracemalloc

import numpy as np
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.backends.triton import availability as backend
from paddle_flashmask_npu.backends.triton import tables
from paddle_flashmask_npu.masks.positions import Positions, whole_positions

from ... import reference
from ...harness import INDEX_FORMS, random_indices


def plain(mask):
    return tables.Pattern(mask, whole_positions(mask))


def visits(schedule, task):
    """The wholly visible tiles of a task, and its masked ones."""
    return [[tile for span in schedule.spans[a:b] for tile in range(*span)] for a, b in (task[4:6], task[5:7])]


def work(schedule):
    return [sum(len(tiles) for task in program for tiles in visits(schedule, task)) for program in schedule.tasks]


@pytest.mark.parametrize("seed", range(48))
def test_each_live_tile_is_visited_once_and_masked_only_if_it_must_be(seed):
    rng = np.random.default_rng(seed)
    (causal, n), by_keys, blocking = INDEX_FORMS[seed % 4], seed % 8 < 4, ("none", "aligned", "scattered")[seed % 3]
    (queries, keys), (height, width) = rng.integers(1, 400, 2).tolist(), rng.choice([32, 64, 128], 2).tolist()
    indices = random_indices(rng, n, queries, keys, batch=rng.choice([1, 2]), heads=rng.choice([1, 2, 6]))
    mask, blocks = fm.FlashMask(indices, causal=causal, num_queries=queries), None
    visible = reference.dense_from_indices(indices, causal, queries)
    visible, rows, columns = visible.repeat(6 // visible.shape[1], 1), np.arange(queries), np.arange(keys)
    if blocking == "scattered":
        rows, columns = np.sort(rng.choice(512, queries, replace=False)), rng.choice(512, keys, replace=False)
    if blocking != "none":
        blocks = rng.random((rng.choice([1, 2]), rng.choice([1, 3, 6]), 4, 4)) < 0.7
        visible = visible & blocks.repeat(6 // blocks.shape[1], 1)[:, :, rows[:, None] // 128, columns // 128]
    visible = np.broadcast_to(visible, (2, 6, queries, keys))

    schedule = tables.schedule(
        tables.Pattern(mask, Positions(rows, columns, rows), blocks), 2, 6, 3, height, width, by_keys
    )
    visible, own, other = (visible.swapaxes(2, 3), width, height) if by_keys else (visible, height, width)
    tasks = schedule.tasks.reshape(-1, 7)
    assert sorted(map(tuple, tasks[:, :3].tolist())) == list(np.ndindex(2, 6, -(-visible.shape[2] // own)))
    assert blocking == "scattered" or not schedule.splits_blocks
    for task in tasks:
        strip = visible[task[0], task[1], task[2] * own :][:own]
        tiles = [strip[:, first : first + other] for first in range(0, strip.shape[1], other)]
        live = {at for at, tile in enumerate(tiles) if tile.any()}
        full = {at for at, tile in enumerate(tiles) if tile.all() and tile.shape[1] == other}
        whole, masked = visits(schedule, task)
        assert len({*whole, *masked}) == len(whole) + len(masked)
        if blocking == "scattered":
            assert set(whole) <= full and live <= {*whole, *masked}
        else:
            assert (set(whole), set(masked)) == (full, live - full)


@pytest.mark.parametrize("by_keys", [False, True])
def test_the_heaviest_work_starts_first(by_keys):
    costs = work(tables.schedule(plain(fm.masks.causal_document([300, 1500, 700])), 2, 4, 2, 128, 64, by_keys))
    assert costs == sorted(costs, reverse=True) and costs[0] > costs[-1]


def test_long_heads_run_a_few_at_a_time_and_their_table_stays_linear():
    schedule = tables.schedule(plain(fm.masks.causal(2**15)), 1, 4, 1, 128, 64, False)
    assert [set(half) for half in schedule.tasks[:, 0, 1].reshape(2, -1).tolist()] == [{0, 1}, {2, 3}]
    assert len(schedule.spans) <= 2 * 2**15 // 128


@pytest.mark.parametrize("by_keys", [False, True])
def test_one_long_documents_table_is_built_in_linear_memory(by_keys):
    pattern, strips = plain(fm.masks.causal(2**18)), 2**18 // 32
    tracemalloc.start()
    try:
        schedule = tables.schedule(pattern, 1, 1, 1, 32, 32, by_keys)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.diff(schedule.spans).sum() == strips * (strips + 1) // 2
    assert peak <= 128 * 2**18  # Less than a byte a tile.


def simulated_busy_share(schedule, processors=132):
    finish_times = np.zeros(processors)
    for tiles in work(schedule):
        finish_times[finish_times.argmin()] += tiles
    return finish_times.mean() / finish_times.max()


def test_eight_heads_on_one_key_head_keep_an_h100_busy():
    call = (plain(fm.masks.causal(8192)), 1, 8, 8, 64, 128, True)
    assert simulated_busy_share(tables.schedule(*call)) < 0.3
    split = tables.schedule(*call, processors=132, most_splits=8)
    assert simulated_busy_share(split) >= 0.9
    assert split.tasks.shape[1] == 2, "no more splits than it takes"


def test_many_key_heads_are_not_split():
    schedule = tables.schedule(plain(fm.masks.causal(8192)), 1, 32, 4, 64, 128, True, processors=132, most_splits=4)
    assert schedule.tasks.shape[1] == 4


def test_without_triton_the_backend_says_what_to_install(monkeypatch):
    monkeypatch.setattr(backend, "find_spec", lambda name: None)
    assert "[triton] extra" in backend.unavailable()
