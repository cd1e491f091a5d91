"""The algebra of masks and every way to make one, against dense NumPy."""

import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_array_equal

from paddle_flashmask_npu import FlashMask, masks
from paddle_flashmask_npu.masks import gallery, ragged, ranges, scanning
from paddle_flashmask_npu.masks.flashmask import stored_bytes

from .test_value import random_dense, random_mask, seeds


@pytest.fixture(autouse=True, scope="module")
def small_parts():
    """Cut even small masks into several parts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ragged, "RUNS_AT_ONCE", 50)
        yield


def assert_means(mask, dense):
    """The mask has these pairs, and exactly the runs that they make."""
    assert_array_equal(mask.to_dense(), dense, strict=True)
    run_counts = (np.diff(dense.astype(int), axis=2, prepend=0) > 0).sum(axis=2)
    assert (mask.max_runs, mask.visible_pairs) == (run_counts.max(initial=1), dense.sum())
    assert_array_equal(np.count_nonzero(mask.ends, axis=2), run_counts)
    rows = np.arange(mask.num_queries)[:, None, None]
    assert_array_equal(((mask.starts[:, :, None] <= rows) & (rows < mask.ends[:, :, None])).any(axis=3), dense)
    assert len({mask, FlashMask.from_dense(dense), pickle.loads(pickle.dumps(mask))}) == 1


@settings(max_examples=100)
@given(seeds)
def test_the_algebra_is_numpys(seed):
    rng = np.random.default_rng(seed)
    first, first_dense = random_mask(rng, longest=24)
    second, second_dense = random_mask(rng, queries=first.num_queries, keys=first.num_keys)
    assert_means(first & second, first_dense & second_dense)
    assert_means(first | second, first_dense | second_dense)
    assert_means(~first, ~first_dense)


@given(seeds)
def test_a_function_is_asked_about_every_pair(seed):
    rng = np.random.default_rng(seed)
    batch, heads, queries, keys = rng.integers([1, 1, 0, 0], [3, 3, 30, 30]).tolist()
    dense = random_dense(rng, (batch, heads, queries, keys))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scanning, "_PAIRS_AT_ONCE", 40)
        patch.setattr(scanning, "_COLUMNS_AT_ONCE", 3)
        mask = FlashMask.from_function(lambda b, h, i, j: dense[b, h, i, j], queries, keys, batch=batch, heads=heads)
    assert_means(mask, dense)


def test_a_function_may_ignore_arguments():
    assert FlashMask.from_function(lambda b, h, i, j: True, 3, 4) == masks.full(4, num_queries=3)
    by_row = FlashMask.from_function(lambda b, h, i, j: i % 2 == 0, 9, 2)
    assert_means(by_row, np.tile(np.arange(9)[:, None] % 2 == 0, (1, 1, 1, 2)))


def test_a_function_takes_far_less_memory_than_its_pairs():
    tracemalloc.start()
    mask = FlashMask.from_function(lambda b, h, i, j: j <= i, 4096)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert mask == masks.causal(4096)
    assert peak < 4096**2 / 8


@settings(max_examples=200)
@given(seeds)
def test_ranges_give_the_union_of_their_rectangles(seed):
    rng = np.random.default_rng(seed)
    queries, keys, count = rng.integers(0, [40, 40, 14]).tolist()
    rows = np.sort(rng.integers(0, queries + 1, (count, 2)))
    rows[:, 1] = np.minimum(rows[:, 1], rows[:, 0] + rng.choice([2, 8, 40]))
    columns = np.sort(rng.integers(0, keys + 1, (count, 2)))
    causal = [False, True, (rng.random(count) < 0.5).tolist()][rng.integers(3)]
    dense = np.zeros((1, 1, queries, keys), bool)
    for (top, bottom), (left, right), is_causal in zip(rows, columns, np.broadcast_to(causal, count), strict=True):
        height, width = bottom - top, right - left
        dense[..., top:bottom, left:right] |= np.tri(height, width, width - height if is_causal else width, dtype=bool)
    assert_means(FlashMask.from_ranges(rows.tolist(), columns, queries, keys, causal=causal), dense)


@pytest.mark.parametrize("causal", [False, True])
def test_overlapping_ranges_cost_what_their_union_does(causal, monkeypatch):
    sorted_runs = []
    join = ranges._join_in_nodes
    monkeypatch.setattr(
        ranges, "_join_in_nodes", lambda runs, **rest: sorted_runs.append(len(runs.start)) or join(runs, **rest)
    )
    nested = [(0, end) for end in range(1, 2001)]
    expected = masks.causal(2000) if causal else masks.full(2000)
    assert FlashMask.from_ranges(nested, nested, 2000, causal=causal) == expected
    assert sum(sorted_runs) < 20 * 2000


@settings(max_examples=100)
@given(seeds)
def test_a_node_of_a_tree_sees_its_ancestors(seed):
    rng = np.random.default_rng(seed)
    nodes = int(rng.integers(0, 30))
    reach = rng.choice([1, 3, 30])
    parents = np.array([rng.integers(max(-1, node - reach), node) for node in range(nodes)], int)
    if rng.random() < 0.5:
        order = rng.permutation(nodes)
        parents = np.append(np.argsort(order), -1)[parents[order]]
    lengths = rng.integers(0, 4, nodes) if rng.random() < 0.7 else None
    is_ancestor = np.zeros((nodes, nodes), bool)
    for node in range(nodes):
        ancestor = parents[node]
        while ancestor >= 0:
            is_ancestor[node, ancestor] = True
            ancestor = parents[ancestor]
    node_of = np.arange(nodes).repeat(1 if lengths is None else lengths)
    dense = is_ancestor[node_of][:, node_of] | np.tril(node_of[:, None] == node_of)
    assert_means(masks.tree(parents, lengths), dense[None, None])


def test_a_deep_chain_is_a_causal_mask():
    assert masks.tree(np.arange(5000) - 1) == masks.causal(5000)


def test_one_busy_column_does_not_cost_the_others():
    busy = FlashMask.from_function(lambda b, h, i, j: i % 2 == 0, 2000, 1)
    mask = masks.join([busy, masks.causal(5000)])
    assert mask.max_runs == 1000
    assert stored_bytes(mask) < 100_000
    assert len(pickle.dumps(mask)) < 100_000


@pytest.mark.parametrize("name", gallery.MANY_RUNS)
def test_the_gallerys_many_run_masks_have_no_indices(name):
    with pytest.raises(ValueError, match="separate runs"):
        _ = gallery.example(name, [300]).startend_row_indices
    assert gallery.example(name, [1]).shape == (1, 1, 1, 1)


def test_the_limit_counts_runs_and_spares_a_mask_with_a_few_busy_columns(monkeypatch):
    monkeypatch.setattr(ragged, "MAX_TOTAL_RUNS", 1000)
    assert FlashMask.from_function(lambda b, h, i, j: (i % 2 == 0) & (j < 10), 200).max_runs == 100
    with pytest.raises(ValueError, match=r"at most 1,000 runs .* needs 1,100 or more.* block_mask"):
        FlashMask.from_function(lambda b, h, i, j: (i % 2 == 0) & (j < 11), 200)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: FlashMask.from_function(np.ones((2, 2), bool), 2), TypeError, "from_dense takes an array"),
        (lambda: FlashMask.from_function(lambda b, h, i, j: i - j, 2), TypeError, "booleans.* got int64"),
        (lambda: FlashMask.from_function(lambda b, h, i, j: None, 2), TypeError, "booleans"),
        (lambda: FlashMask.from_function(lambda b, h, i, j: np.ones(3, bool), 3), ValueError, "entry by entry"),
        (lambda: FlashMask.from_function(lambda b, h, i, j: True, 2, batch=0), ValueError, "batch must be in 1"),
        (lambda: FlashMask.from_function(lambda b, h, i, j: True, -1), ValueError, "num_queries"),
        (lambda: FlashMask.from_ranges([(0, 3)], [(0, 2)], 2), ValueError, r"row_ranges\[0\] .* <= 2, got \[0, 3\]"),
        (lambda: FlashMask.from_ranges([(0, 2)], [(2, 1)], 2), ValueError, r"column_ranges\[0\]"),
        (lambda: FlashMask.from_ranges([0, 2], [0, 2], 2), ValueError, r"\[ranges, 2\], got \[2\]"),
        (lambda: FlashMask.from_ranges([(0, 2)], [], 2), ValueError, "same length, got 1 and 0"),
        (lambda: FlashMask.from_ranges([(0, 2)], [(0, 2)], 2, causal=[2]), TypeError, "causal must be True"),
        (lambda: FlashMask.from_ranges([(0, 2)], [(0, 2)], 2, causal=[True] * 2), ValueError, "each of 1 ranges"),
        (lambda: masks.tree([-1, 2, 1, 1]), ValueError, "node [12] is its own ancestor"),
        (lambda: masks.tree([0]), ValueError, "node 0 is its own ancestor"),
        (lambda: masks.tree([-1, 2]), ValueError, r"parents must lie in -1\.\.1"),
        (lambda: masks.tree([-1, 0], [1]), ValueError, "each of 2 nodes, got 1"),
        (lambda: masks.causal(2) & masks.causal(3), ValueError, r"shapes \[1, 1, 2, 2\] and \[1, 1, 3, 3\]"),
        (lambda: masks.stack([masks.full(1)] * 2) | masks.stack([masks.full(1)] * 3), ValueError, "equal or 1"),
        (lambda: masks.causal(2) & True, TypeError, "unsupported operand"),
        (lambda: masks.causal(2) & np.ones((2, 2), bool), TypeError, "got ndarray; .*from_dense"),
        (lambda: np.ones((2, 2), bool) | masks.causal(2), TypeError, "from_dense"),
        (lambda: FlashMask(np.ones((2, 2), bool), causal=True), TypeError, "integers.*got bool; .*from_dense"),
        (lambda: FlashMask(lambda b, h, i, j: j <= i, causal=True), TypeError, "from_function"),
        (lambda: FlashMask.from_function(lambda b, h, i, j: 0 < j <= i, 2), ValueError, r"gets arrays.*use &, \|"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()
