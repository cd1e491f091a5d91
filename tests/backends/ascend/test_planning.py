"""The planner alone. Calls are read as the operator's documentation reads them, not as the planner does."""

import subprocess
import sys

import numpy as np
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.backends.ascend.planning import DenseCall, PlanOptions, SparseMode, plan_for, plans
from paddle_flashmask_npu.masks.gallery import MANY_RUNS, example, mixed_lengths
from paddle_flashmask_npu.masks.positions import Positions, whole_positions
from paddle_flashmask_npu.masks.tiles import live_tiles

from . import cases

MIB = 2**20
DOCUMENTS = [4 * length for length in (1311, 97, 2460, 533, 1790, 41, 868, 1092)]


def seen_by_operator(call, sequence):
    """Boolean [rows, columns] for one sequence, which must be one that the operator takes."""
    rows, columns = call.pieces.height[sequence], call.pieces.width[sequence]
    i, j = np.ogrid[:rows, :columns]
    ahead, (before, after) = j - (i + columns - rows), call.window
    if call.mode is SparseMode.BAND:
        assert before >= 0 and before + after > 0 and rows - after <= columns
        seen = (-before <= ahead) & (ahead <= after)
    elif call.mode is SparseMode.PREFIX:
        assert max(0, columns - rows) <= call.prefixes[sequence] <= columns
        seen = (ahead <= 0) | (j < call.prefixes[sequence])
    else:
        seen = {SparseMode.FULL: i + j >= 0, SparseMode.TOP_LEFT_CAUSAL: j <= i, SparseMode.CAUSAL: ahead <= 0}[
            call.mode
        ]
    assert seen.any(axis=1).all()
    return seen


def packed_regions(call, plan, options, queries, keys):
    for n in range(call.sequences):
        piece, seen = call.pieces[n], seen_by_operator(call, n)
        plane, top = divmod(piece.top, queries)
        rows, columns = (
            top + np.arange(piece.height - piece.padding_rows),
            piece.left - plane * keys + np.arange(piece.width),
        )
        assert seen.sum() == piece.pairs
        if options.alibi:
            assert piece.height == piece.width
            offsets = (rows - top)[:, None] + call.alibi_offset - (columns - columns[0])
            np.testing.assert_array_equal(offsets, plan.diagonal[rows, None] - plan.columns[columns])
        yield plane, rows, columns, seen[: len(rows)]


def dense_regions(call, plan, options, queries, keys):
    for plane, top, tiles in zip(call.plane, call.top, call.tiles, strict=True):
        rows = top + np.arange(call.height)
        columns = (tiles[:, None] * call.tile + np.arange(call.tile)).ravel()[: call.width]
        columns = columns[columns < keys]
        seen = np.ones((len(rows), len(columns)), bool)
        if plan.runs is not None:
            starts, ends = (bounds[:, plane, None][..., columns] for bounds in plan.runs)
            seen &= ((starts <= rows[:, None]) & (rows[:, None] < ends)).any(axis=0)
        if plan.patterns is not None:
            (tile_row, i), (tile_column, j) = np.divmod(rows[:, None], call.tile), np.divmod(columns, call.tile)
            words = plan.patterns.hidden_bits[plan.patterns.numbers(plane, tile_row, tile_column), i, j // 32]
            seen &= (words >> j % 32) & 1 == 0
        yield plane, rows, columns, seen


def times_computed(plan, options, queries, keys):
    """[batch, planes of a batch row, queries, keys]"""
    counts = np.zeros((options.batch * plan.head_groups, queries, keys), int)
    order = np.arange(keys) if plan.column_order is None else plan.column_order
    for call in plan.calls:
        in_call = np.zeros(counts.shape[:2], int)
        regions = dense_regions if isinstance(call, DenseCall) else packed_regions
        for plane, rows, columns, seen in regions(call, plan, options, queries, keys):
            counts[plane][np.ix_(rows, order[columns])] += seen
            in_call[plane, rows] += 1
        assert in_call.max() == 1
    return counts.reshape(options.batch, -1, queries, keys)


def check_limits(call, limits, options, heads):
    if isinstance(call, DenseCall):
        most = min(limits.mask_area, limits.bias_area // heads if options.alibi or options.bias else np.inf)
        assert call.area <= most and call.width <= limits.tokens
        assert call.width <= limits.mask_width
        assert call.width <= limits.bias_width or not (options.alibi or options.bias)
    else:
        assert not options.bias
        assert call.pieces.width.max() <= limits.mask_width or not options.dropout
        assert call.sequences <= (limits.prefix_sequences if call.mode is SparseMode.PREFIX else limits.sequences)
        assert max(call.pieces.height.sum(), call.pieces.width.sum()) <= limits.tokens
    if options.dropout:  # Padding a piece to a square may double it.
        assert call.area * heads <= limits.dropout_area * (2 if options.alibi else 1)


@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(100, 800), marks=pytest.mark.slow)], ids=str)
def test_calls_cover_each_visible_pair_once_and_no_hidden_pair(seeds, monkeypatch):
    modes = set()
    for seed in seeds:
        rng = np.random.default_rng(seed)
        limits = cases.small_limits(rng)
        monkeypatch.setattr(plans, "LIMITS", limits)
        options = PlanOptions(int(rng.integers(1, 3)), 2, seed % 3 == 0, seed % 30 == 1, seed % 5 == 0)
        mask, positions = cases.random_case(rng, options.batch, 2)
        plan = plan_for(mask, positions, options)
        counts = times_computed(plan, options, *mask.shape[2:])
        np.testing.assert_array_equal(counts, np.broadcast_to(mask.to_dense(), counts.shape), f"seed {seed}")
        for call in plan.calls:
            check_limits(call, limits, options, 2 // plan.head_groups)
            modes.add(call.mode)
    assert modes == set(SparseMode)


@pytest.mark.parametrize("seed", range(12))
def test_block_masks_hide_pairs_and_save_their_tiles(seed):
    rng = np.random.default_rng(seed)
    whole = fm.masks.causal(700) if seed % 3 < 2 else example("dilated_window", [700])
    mask, positions = cases.random_part(rng, whole, whole_positions(whole)) if seed else (whole, whole_positions(whole))
    blocks, options = rng.random((2, 3, 6, 6)) < 0.4, PlanOptions(2, 6)
    plan = plan_for(mask, positions, options, blocks)
    kept = blocks[:, :, positions.rows[:, None] // 128, positions.columns // 128]
    np.testing.assert_array_equal(times_computed(plan, options, *mask.shape[2:]), mask.to_dense() & kept)
    if not seed:
        assert plan.computed_pairs <= 1.3 * np.tril(blocks).sum() * 128**2


@pytest.mark.parametrize("lengths", [DOCUMENTS, mixed_lengths(32768, 1)], ids=["docs", "mix"])
@pytest.mark.parametrize(
    ("family", "calls"),
    [
        *((family, 1) for family in ("full", "causal", "document", "causal_document", "sliding_window", "hash_sparse")),
        *((family, 1) for family in ("prefix_lm", "prefix_lm_document")),
        *((family, 4) for family in ("shared_question", "causal_blockwise", "global_window")),
        ("qk_sparse", 5),
    ],
)
def test_families_take_few_calls_and_compute_only_what_is_visible(family, calls, lengths):
    costs = fm.explain(example(family, lengths))
    assert costs.calls <= calls and costs.computed_pairs == costs.visible_pairs and costs.mask_bytes <= 8 * MIB


@pytest.mark.parametrize("window", [None, 20, (5, 9)])
@pytest.mark.parametrize("family", ["document", "causal_document"])
def test_1024_documents_of_any_lengths_take_one_call(family, window):
    lengths = np.random.default_rng(0).choice([1, 1, 2, 3, 21, 22, 150], 1024).tolist()
    costs = fm.explain(example(family, lengths).with_window(window))
    assert costs.calls == 1 and costs.computed_pairs == costs.visible_pairs


@pytest.mark.parametrize("seed", range(24))
def test_any_mask_of_32k_tokens_has_bounded_costs(seed):
    rng, columns = np.random.default_rng(seed), np.arange(32768)
    run, height = rng.choice([1, 7, 128, 300, 3000]), rng.choice([1, 100, 3000, 32768])
    first = np.sort(rng.integers(0, 32768, (32768 // run + 1, 2)))[columns // run] + seed % 2 * (columns % run)[:, None]
    indices = np.stack([first[:, 0] + height, first[:, 0]], -1)
    masks = fm.FlashMask(indices[None, None], causal=False), fm.FlashMask(first[None, None], causal=True)
    for mask in (*masks, *([] if seed else [example("eviction", DOCUMENTS)])):
        costs = fm.explain(mask)
        assert costs.calls <= 64 and costs.mask_bytes <= 256 * MIB
        assert costs.computed_pairs <= 1.3 * len(live_tiles(mask, 128, 128).row) * 128**2


@pytest.mark.parametrize("heads", [1, 32])
@pytest.mark.parametrize("term", ["bias", "alibi", "dropout"])
def test_mask_memory_is_bounded_with_every_score_term(term, heads):
    mask = fm.FlashMask(np.random.default_rng(0).integers(0, 8192, (1, 1, 8192, 4)), causal=False)
    assert 64 * MIB < fm.explain(mask, heads=heads, **{term: True}).mask_bytes <= 256 * MIB


def test_few_keys_take_bounded_memory_though_their_tiles_are_built_whole():
    mask = fm.FlashMask.from_dense(np.tile(np.arange(16)[:, None] % 2 == 0, (2**15, 2)))
    assert fm.explain(mask).mask_bytes <= 256 * MIB


@pytest.mark.slow
def test_mask_memory_is_bounded_at_a_million_tokens():
    assert fm.explain(example("eviction", [2**20])).mask_bytes <= 256 * MIB


@pytest.mark.parametrize("tokens", [2**16, pytest.param(2**20, marks=pytest.mark.slow)])
def test_keys_that_live_briefly_cost_the_same_at_any_length(tokens):
    columns = np.arange(tokens)
    expiry = columns + np.random.default_rng(0).integers(1, 256, tokens)
    mask = fm.FlashMask(expiry[None], causal=True)
    costs = fm.explain(mask)
    assert costs.computed_pairs <= 1.3 * len(live_tiles(mask, 128, 128).row) * 128**2
    assert costs.computed_pairs <= 3.1 * costs.visible_pairs and costs.mask_bytes <= 256 * MIB


@pytest.mark.parametrize("name", MANY_RUNS)
def test_work_on_many_runs_follows_the_live_tiles(name, monkeypatch):
    mask = example(name, [2048])
    if mask.max_runs > 3:
        monkeypatch.setattr(fm.FlashMask, "starts", property(lambda _: pytest.fail("built the dense starts")))
    assert fm.explain(mask).computed_pairs <= 1.3 * len(live_tiles(mask, 128, 128).row) * 128**2


@pytest.mark.parametrize(("rows", "length", "calls"), [(2, 100, 2), (8, 100, 8), (9, 100, 1), (16, 4096, 16)])
def test_rows_with_padding_are_launched_one_by_one_unless_they_are_many_and_short(rows, length, calls):
    indices = np.where(np.arange(length) < length - 7, length - 7, 0)
    mask = fm.FlashMask(indices[None], causal=True)
    plan = plan_for(mask, whole_positions(mask), PlanOptions(rows, 1))
    assert (len(plan.calls), plan.runs_in_place) == (calls, calls > 1)


def test_no_row_of_a_mask_or_bias_is_beyond_the_operators_16_bit_stride():
    def calls(mask, blocks=None, **options):
        return plan_for(mask, whole_positions(mask), PlanOptions(1, 1, **options), blocks).calls

    blocks = np.random.default_rng(0).random((1, 1, 1024, 1024)) < 0.7
    assert max(call.width for call in calls(fm.masks.causal(131072), blocks)) <= 2**16
    few_rows = fm.masks.full(200_001, num_queries=8)
    for term in ("bias", "alibi"):
        assert max(call.width for call in calls(few_rows, **{term: True})) * 4 <= 2**16
    assert max(call.pieces.width.max() for call in calls(few_rows, dropout=True)) <= 2**16


def test_sequences_beyond_the_operators_million_tokens_are_cut():
    mask = fm.masks.causal(2**20 + 5)
    plan = plan_for(mask, whole_positions(mask), PlanOptions(1, 1))
    assert plan.computed_pairs == mask.visible_pairs
    assert max(max(call.pieces.height.sum(), call.pieces.width.sum()) for call in plan.calls) == 2**20


def test_a_zigzag_ring_step_uses_the_operators_own_alibi():
    whole, chunks = fm.masks.causal(16384), np.arange(16384).reshape(8, -1)
    rows, columns = chunks[[1, 6]].ravel(), chunks[[7, 0]].ravel()
    plan = plan_for(
        whole.slice(rows, columns), whole_positions(whole).take(rows, columns), PlanOptions(1, 8, alibi=True)
    )
    assert sorted((call.mode, call.alibi_offset) for call in plan.calls) == [
        (SparseMode.FULL, 2048),
        (SparseMode.FULL, 12288),
    ]


def test_plans_are_kept_by_their_options_and_the_block_masks_contents():
    mask, blocks = fm.masks.causal(256), np.array([[[[True, False], [False, True]]]])
    positions, options = whole_positions(mask), PlanOptions(1, 2)
    plan, blocked = plan_for(mask, positions, options), plan_for(mask, positions, options, blocks)
    assert plan_for(mask, positions, options) is plan is plan_for(mask, positions, options, blocks | True)
    assert plan_for(mask, positions, options, blocks.copy()) is blocked
    assert plan_for(mask, positions, options, ~blocks) is not blocked
    assert plan_for(mask, Positions(positions.rows, positions.columns[::-1], positions.rows), options) is not plan
    for batch in range(2, 10):
        plan_for(mask, positions, PlanOptions(batch, 2))
    assert plan_for(mask, positions, options) is not plan


def test_explain_needs_no_paddle():
    code = "import sys, paddle_flashmask_npu as fm; fm.explain(fm.masks.causal(9)); sys.exit('paddle' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
