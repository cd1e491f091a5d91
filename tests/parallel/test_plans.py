"""Placements and schedules, against dense masks."""

import pickle
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.masks import ragged
from paddle_flashmask_npu.masks.gallery import FAMILIES, MANY_RUNS, example, mixed_lengths
from paddle_flashmask_npu.parallel import make_plan, split_sizes
from paddle_flashmask_npu.parallel.execution.heads import head_shares
from paddle_flashmask_npu.parallel.execution.rank_schedule import rank_schedule
from paddle_flashmask_npu.parallel.planning import steps

from .. import reference
from ..harness import INDEX_FORMS, random_indices
from ..masks.test_value import random_dense
from .cases import strategies


def held(plan):
    return [plan.positions(rank).tolist() for rank in range(plan.world_size)]


def test_contiguous_splits_give_the_first_ranks_one_more():
    assert split_sizes(10, 3) == [4, 3, 3]
    assert split_sizes([10, 2], 3) == split_sizes(np.array([10, 2]), 3) == [[4, 3, 3], [1, 1, 0]]
    assert held(make_plan(fm.masks.causal(10), 3, placement="contiguous")) == [[0, 1, 2, 3], [4, 5, 6], [7, 8, 9]]


def test_zigzag():
    assert held(make_plan(fm.masks.causal(7), 2, "ring")) == [[0, 1, 6], [2, 3, 4, 5]]


@given(st.integers(1, 60), st.integers(1, 7))
def test_zigzag_gives_a_rank_one_chunk_from_each_end(tokens, size):
    chunks = np.array_split(np.arange(tokens), 2 * size)
    expected = [[*chunks[rank], *chunks[-1 - rank]] for rank in range(size)]
    for placement in ("zigzag", "zigzag_document"):
        assert held(make_plan(fm.masks.causal(tokens), size, placement=placement)) == expected


def test_zigzag_within_each_document():
    plan = make_plan(fm.masks.causal_document([4, 8]), 2, placement="zigzag_document")
    assert held(plan) == [[0, 3, 4, 5, 10, 11], [1, 2, 6, 7, 8, 9]]


@given(st.lists(st.integers(1, 20), min_size=1, max_size=30), st.integers(1, 6))
def test_short_documents_do_not_pile_up_on_one_rank(lengths, size):
    counts = [len(own) for own in held(make_plan(fm.masks.document(lengths), size, placement="zigzag_document"))]
    assert max(counts) - min(counts) <= 2


@pytest.mark.parametrize("seed", range(240))
def test_steps_bring_each_group_every_key_that_it_needs(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    size, tokens, (causal, n) = (2, 3, 4, 6, 8)[seed % 5], int(rng.integers(1, 120)), INDEX_FORMS[seed % 4]
    options = strategies(size)[rng.integers(len(strategies(size)))]
    indices, side = random_indices(rng, n, tokens, tokens, batch=rng.integers(1, 3)), int(rng.integers(tokens + 1))
    visible = reference.dense_from_indices(indices, causal, tokens) & reference.window(tokens, tokens, side, side)
    mask = fm.FlashMask(indices, causal=causal, window_size=side)
    if seed >= 120:
        visible = random_dense(rng, (*rng.integers(1, 3, 2), tokens, tokens)) & reference.window(
            tokens, tokens, side, 3
        )
        mask = fm.FlashMask.from_dense(visible)
        monkeypatch.setattr(ragged, "RUNS_AT_ONCE", 50)
        monkeypatch.setattr(steps, "OPEN_STEPS", 1)
    plan = make_plan(mask, size, **options)

    ranks, degree = held(plan), size if options["algorithm"] == "ulysses" else options.get("ulysses_degree", 1)
    assert sorted(token for own in ranks for token in own) == list(range(tokens))
    if plan._strategy.placement == "adaptive":
        assert [len(own) for own in ranks] == split_sizes(tokens, size)
    groups = [set().union(*ranks[first : first + degree]) for first in range(0, size, degree)]
    work = [visible[:, :, sorted(group_tokens)].sum() for group_tokens in groups]
    assert plan.load == pytest.approx(max(work) / np.mean(work) if visible.any() else 1)

    arrived, last = [[] for _ in groups], [set() for _ in groups]
    for views in zip(*map(plan._routing.steps_of, range(len(groups))), strict=True):
        now, sent = [set() for _ in groups], Counter()
        views = [[transfer._replace(keys=tuple(transfer.keys.tolist())) for transfer in view] for view in views]
        step = set().union(*views)
        for group, view in enumerate(views):
            assert sorted(view) == sorted(each for each in step if group in (*each[:2], each.gradient_target))
        for transfer in step:
            keys = list(transfer.keys)
            assert keys == sorted(keys)
            assert set(keys) <= groups[transfer.owner] & (groups[transfer.source] | last[transfer.source])
            arrived[transfer.target] += keys
            now[transfer.target] |= set(keys)
            sent[transfer.source] += len(keys)
        if options["algorithm"] != "allgather":
            assert max(*map(len, now), *sent.values()) <= max(map(len, groups))
        last = now
    assert plan._routing.keys_sent == sum(map(len, arrived))
    for group_tokens, keys in zip(groups, arrived, strict=True):
        needed = set(np.flatnonzero(visible[:, :, sorted(group_tokens)].any(axis=(0, 1, 2)))) - group_tokens
        assert len(keys) == len(set(keys))
        assert needed == set(keys) if options["algorithm"] == "adaptive" else needed <= set(keys)


@pytest.mark.parametrize(
    ("options", "sent"),
    [
        ({"algorithm": "ring"}, 3 * 64),
        ({"algorithm": "allgather"}, 3 * 64),
        ({"algorithm": "ulysses"}, 48),
        ({"algorithm": "ulysses", "gather_kv": True}, 3 * 64),
        ({"algorithm": "ring", "ulysses_degree": 2}, 32 + 64),
    ],
)
def test_traffic_under_a_full_mask(options, sent):
    assert make_plan(fm.masks.full(64), 4, **options).kv_tokens_sent == sent


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("size", [3, 8])
def test_adaptive_balances_every_family(family, size):
    assert make_plan(example(family, mixed_lengths(30001, size)), size).load <= 1.02


@pytest.mark.parametrize("name", MANY_RUNS)
def test_many_runs_are_balanced_and_never_stacked(name, monkeypatch):
    mask = example(name, [1024])
    work = mask.to_dense().sum(axis=(0, 1, 3))
    stack_runs = ragged.stack_runs

    def stack_few_runs(runs, shape):
        assert runs.counts().max(initial=0) <= 3
        return stack_runs(runs, shape)

    monkeypatch.setattr(ragged, "stack_runs", stack_few_runs)
    plan = make_plan(mask, 3)
    assert max(work[own].sum() for own in held(plan)) <= 1.02 * work.sum() / 3
    for algorithm in ("adaptive", "ring", "allgather", "ulysses"):
        plan = make_plan(mask, 3, algorithm)
        assert plan._signature and rank_schedule(plan, 1).own_block


@pytest.mark.parametrize(("mask_heads", "block_shape"), [(1, (1, 1)), (2, (2, 4)), (4, (1, 2))])
def test_adaptive_balances_the_pairs_that_a_block_mask_keeps(mask_heads, block_shape):
    rng, tokens = np.random.default_rng(0), 1500
    mask = fm.FlashMask(np.sort(rng.integers(1000, 2000, (1, mask_heads, tokens, 1)), axis=2), causal=True)
    blocks = (rng.random((*block_shape, 12, 12)) < np.linspace(1, 0.1, 12)[:, None] ** 2).astype(np.int32)
    dense = (mask.to_dense(), reference.dense_from_blocks(blocks, tokens, tokens))
    work = np.logical_and(*(each.repeat(4 // each.shape[1], 1) for each in dense)).sum(axis=(0, 1, 3))

    def load(plan):
        return max(work[own].sum() for own in held(plan)) / (work.sum() / 3)

    plan = pickle.loads(pickle.dumps(make_plan(mask, 3, block_mask=blocks)))
    assert load(plan) < 1.06 < 1.1 < load(make_plan(mask, 3))
    assert plan.load == pytest.approx(load(plan), abs=0.05)
    with pytest.raises(ValueError, match=r"block_mask must be \[batch or 1, heads, 12, 12\]"):
        make_plan(mask, 3, block_mask=blocks[..., 1:])


@pytest.mark.slow
def test_a_rank_among_a_thousand_lists_only_its_own_transfers():
    plan = make_plan(fm.masks.causal(2**16), 1024)
    own = plan.positions(700)
    received = [transfer.keys for step in rank_schedule(plan, 700).steps for transfer in step.receives]
    assert np.array_equal(np.sort(np.concatenate(received)), np.setdiff1d(np.arange(own[-1]), own))
    assert sum(map(len, plan._routing.steps_of(700))) < 2 * 1024


def test_adaptive_balances_a_batch_on_its_sum():
    rows = [fm.masks.causal_document(mixed_lengths(16384, seed)) for seed in range(3)]
    plan = make_plan(fm.masks.stack(rows), 4)
    work = [sum(row.slice(own).visible_pairs for row in rows) for own in held(plan)]
    assert max(work) / np.mean(work) <= 1.02


def test_adaptive_keeps_documents_whole_where_it_can():
    assert make_plan(fm.masks.causal_document([100] * 16), 4).kv_tokens_sent == 0
    assert make_plan(fm.masks.causal_document([300, 100] * 4), 4).kv_tokens_sent == 0


def test_adaptive_load_and_traffic_on_mixed_documents():
    """Placing 2048-token chunks, heaviest first, sends 721,298 tokens here; the benchmark computes that."""
    plans = [make_plan(fm.masks.causal_document(mixed_lengths(2**17, seed)), 8) for seed in range(3)]
    assert max(plan.load for plan in plans) <= 1.02
    assert sum(plan.kv_tokens_sent for plan in plans) <= 0.45 * 721_298


def test_a_plan_of_scattered_keys_stays_small():
    plan = make_plan(fm.masks.document([32] * 1024), 32, placement="zigzag_document")
    assert plan.kv_tokens_sent == 31 * plan.num_tokens  # Each rank holds one token of every document.
    assert len(pickle.dumps(plan)) < 100 * plan.num_tokens


def test_ulysses_shares_heads_unevenly():
    assert [share.query for share in head_shares(7, 7, 4)] == [slice(0, 2), slice(2, 4), slice(4, 6), slice(6, 7)]
    assert [share.kv for share in head_shares(8, 2, 4)] == [slice(0, 1), slice(0, 1), slice(1, 2), slice(1, 2)]


@given(st.integers(1, 6), st.integers(1, 6), st.integers(1, 9))
def test_each_query_head_meets_its_own_key_head(kv_heads, group, members):
    served = []
    for share in head_shares(kv_heads * group, kv_heads, members):
        if count := share.query.stop - share.query.start:
            entries = share.entries(kv_heads)
            served += entries.repeat(count // len(entries)).tolist()
    assert served == [head // group for head in range(kv_heads * group)]


def test_a_plan_prints_and_pickles():
    plan = make_plan(fm.masks.causal(8), 2, "ring", placement="contiguous")
    assert str(pickle.loads(pickle.dumps(plan))) == (
        "Plan(8 tokens on 2 ranks, ring, contiguous placement, steps 1, load 1.444, "
        "4 key/value tokens sent = 50.0% of a plain ring)"
    )


@pytest.mark.slow
def test_a_plan_plots_who_holds_and_needs_what(tmp_path):
    pytest.importorskip("matplotlib")
    ax = make_plan(fm.masks.causal(4), 2, placement="contiguous").plot(tmp_path / "plan.png")
    red, _, blue = np.moveaxis(np.asarray(ax.images[0].get_array()), 2, 0)
    assert np.sign(blue - red).tolist() == [[1, 1, 0, 0], [-1, -1, 1, 1]]
    assert (tmp_path / "plan.png").stat().st_size


@pytest.mark.slow
def test_plans_need_no_paddle():
    code = (
        "import sys; sys.modules['paddle'] = None\n"
        "from paddle_flashmask_npu import masks, parallel\n"
        "print(parallel.make_plan(masks.causal(8), 2))"
    )
    assert "8 tokens on 2 ranks" in subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120)
