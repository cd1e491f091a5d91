"""FlashMask against dense masks."""

import copy
import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from paddle_flashmask_npu import FlashMask, masks

from .. import reference
from ..harness import INDEX_FORMS

seeds = st.integers(0, 2**32)


def random_dense(rng, shape):
    """Columns that are full, empty, in a few long runs or in many short ones."""
    chance_of_edge = rng.choice([0, 0.02, 0.6, 0.9], (*shape[:2], 1, shape[3]), p=rng.dirichlet([1, 1, 2, 2]))
    is_edge = rng.random(shape) < chance_of_edge
    return (is_edge.cumsum(axis=2) % 2 == 1) ^ (rng.random(chance_of_edge.shape) < 0.5)


def random_mask(rng, *, queries=None, keys=None, batch=None, heads=None, longest=14):
    """A mask of any index form, perhaps with a window, or one with any number of runs, and its dense twin."""
    causal, n = INDEX_FORMS[rng.integers(4)]
    queries, keys = (int(rng.integers(0, longest)) if size is None else size for size in (queries, keys))
    batch, heads = (size or int(rng.integers(1, 3)) for size in (batch, heads))
    if rng.random() < 0.4:
        dense = random_dense(rng, (batch, heads, queries, keys))
        return FlashMask.from_dense(dense), dense
    indices = rng.integers(0, queries + 3, (batch, heads, keys, n))
    window = tuple(rng.integers(0, longest, 2).tolist()) if rng.random() < 0.3 else None
    dense = reference.dense_from_indices(indices, causal, queries)
    dense = dense if window is None else dense & reference.window(queries, keys, *window)
    return FlashMask(indices, causal=causal, num_queries=queries, window_size=window), dense


def hidden_run_counts(dense):
    return (np.diff(np.pad(dense, ((0, 0), (0, 0), (1, 0), (0, 0)), constant_values=True) * 1, axis=2) < 0).sum(2)


@pytest.mark.parametrize(("causal", "n"), INDEX_FORMS)
def test_every_small_column_of_every_form(causal, n):
    indices = np.array(list(itertools.product(range(7), repeat=n)))[:, None, None].repeat(4, axis=2)
    dense = reference.dense_from_indices(indices, causal, 5)
    mask = FlashMask(indices, causal=causal, num_queries=5)
    assert_array_equal(mask.to_dense(), dense)
    assert mask.causal == causal
    assert_array_equal(reference.dense_from_indices(mask.startend_row_indices, causal, 5), dense)
    assert FlashMask.from_dense(dense) == mask


@given(seeds)
def test_the_export_means_the_whole_mask_or_names_the_first_column_at_fault(seed):
    mask, dense = random_mask(np.random.default_rng(seed))
    right = 3 * (seed % 2)
    mask = mask.with_window((8, right))
    dense = dense & reference.window(*dense.shape[2:], 8, right)
    assert_array_equal(mask.to_dense(), dense)
    assert (mask.shape, mask.visible_pairs) == (dense.shape, dense.sum())
    faults = np.flatnonzero((hidden_run_counts(dense) > 2).any(axis=(0, 1)))
    if faults.size:
        with pytest.raises(ValueError, match=f"column {faults[0]} .* Pass the FlashMask itself"):
            _ = mask.startend_row_indices
        assert mask.causal == (not (dense & ~reference.window(*dense.shape[2:], 99, 0)).any())
    else:
        assert mask.startend_row_indices.dtype == np.int32
        assert_array_equal(reference.dense_from_indices(mask.startend_row_indices, mask.causal, dense.shape[2]), dense)


def test_a_window_across_a_hole_has_no_encoding():
    mask = masks.qk_sparse(12, dropped_rows=(4, 6)).with_window(5)
    assert mask.causal
    with pytest.raises(ValueError, match=r"column 1 .* 3 separate runs"):
        _ = mask.startend_row_indices


@pytest.mark.parametrize(
    ("mask", "causal", "n"),
    [
        (masks.causal_document([3, 4]), True, 1),
        (masks.sliding_window(9, 2), True, 1),
        (masks.causal_blockwise([2, 2, 2]), True, 2),
        (masks.document([3, 4]), False, 2),
        (masks.prefix_lm(7, 3), False, 2),
        (masks.global_window(12, 2, 1), False, 4),
    ],
)
def test_from_dense_finds_the_narrowest_encoding(mask, causal, n):
    for dense in (mask.to_dense(), mask.to_dense()[0], mask.to_dense()[0, 0].tolist()):
        found = FlashMask.from_dense(dense)
        assert (found, found.causal, found.startend_row_indices.shape[3]) == (mask, causal, n)


def test_four_indices_put_the_lower_triangle_first_as_paddle_does():
    indices = masks.global_window(12, 2, 1).startend_row_indices[0, 0]
    assert indices[[3, 6, 11]].tolist() == [[5, 12, 0, 0], [8, 12, 2, 5], [12, 12, 2, 10]]


@given(seeds)
def test_slicing_gives_a_mask(seed):
    rng = np.random.default_rng(seed)
    mask, dense = random_mask(rng)
    rows = np.flatnonzero(rng.random(mask.num_queries) < 0.6)
    columns = rng.permutation(mask.num_keys)[: rng.integers(0, 14)]
    assert_array_equal(mask.slice(rows, columns).to_dense(), dense[:, :, rows][..., columns])
    assert_array_equal(mask.slice(slice(1, -1, 2), slice(None, None, -1)).to_dense(), dense[:, :, 1:-1:2, ::-1])
    assert_array_equal(mask.slice(batch=[0, 0], heads=slice(-1, None)).to_dense(), dense[[0, 0], -1:])


@given(seeds)
def test_joined_masks_lie_along_the_diagonal(seed):
    rng = np.random.default_rng(seed)
    parts = [random_mask(rng) for _ in range(rng.integers(1, 4))]
    shapes = np.array([dense.shape for _, dense in parts])
    expected, row, column = np.zeros((*shapes[:, :2].max(0), *shapes[:, 2:].sum(0)), bool), 0, 0
    for _, dense in parts:
        expected[:, :, row : row + dense.shape[2], column : column + dense.shape[3]] = dense
        row, column = row + dense.shape[2], column + dense.shape[3]
    assert_array_equal(masks.join(mask for mask, _ in parts).to_dense(), expected)


@given(seeds)
def test_stacked_masks_are_a_batch(seed):
    rng = np.random.default_rng(seed)
    parts = [random_mask(rng, queries=6, keys=9) for _ in range(3)]
    heads = max(dense.shape[1] for _, dense in parts)
    expected = np.concatenate([dense.repeat(heads // dense.shape[1], 1) for _, dense in parts])
    assert_array_equal(masks.stack([mask for mask, _ in parts]).to_dense(), expected)


def test_indices_come_in_short_shapes_and_any_integer_type():
    import paddle

    ends, expected = np.array([[2, 2, 5, 5, 5]]), masks.causal_document([2, 3])
    huge = np.where(ends == 5, 2**40, ends)
    tensors = [paddle.to_tensor(ends, dtype=dtype) for dtype in ("int32", "int64")]
    for indices in (ends, ends[None], ends[None, ..., None], ends.tolist(), huge, huge.astype("uint64"), *tensors):
        assert FlashMask(indices, causal=True) == expected


def test_a_mask_is_a_value():
    indices = np.array([[2, 2, 3]], np.int32)
    mask = FlashMask(indices, causal=True)
    mask.derived("on a device", lambda: lambda: "which can't be pickled")
    indices[:] = 0
    mask.startend_row_indices[:] = 0
    assert mask.startend_row_indices.ravel().tolist() == [2, 2, 3]
    assert len({mask, masks.causal_document([2, 1]), pickle.loads(pickle.dumps(mask)), copy.deepcopy(mask)}) == 1
    assert mask != masks.causal(3)
    with pytest.raises(AttributeError, match="immutable"):
        mask.shape = (1, 1, 9, 9)
    with pytest.raises(ValueError, match="read-only"):
        mask.ends[:] = 9


def test_pair_counts_take_64_bits():
    assert masks.causal(2**17).visible_pairs == 2**16 * (2**17 + 1)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: FlashMask([[1, 2]], causal=False), ValueError, "n = 1 .*causal=False takes n = 2 or 4"),
        (lambda: FlashMask(np.ones((1, 1, 2, 4), int), causal=True), ValueError, "n = 4"),
        (lambda: FlashMask(np.ones((1, 1, 2, 3), int), causal=False), ValueError, "n = 3"),
        (lambda: FlashMask([[2, -1]], causal=True), ValueError, "negative, got -1 for key 1"),
        (lambda: FlashMask([2, 2], causal=True), ValueError, r"must be \[batch, keys\].*got \[2\]"),
        (lambda: FlashMask(np.ones((0, 2), int), causal=True), ValueError, r"got \[0, 2\]"),
        (lambda: FlashMask([[2.0, 2.0]], causal=True), TypeError, "integers"),
        (lambda: FlashMask([[2, 2], [1]], causal=True), ValueError, "equal lengths"),
        (lambda: FlashMask(None, causal=True), TypeError, "startend_row_indices"),
        (lambda: FlashMask([[2, 2]], causal="yes"), TypeError, "causal must be True or False"),
        (lambda: FlashMask([[2, 2]], causal=True, num_queries=2**24 + 1), ValueError, "num_queries"),
        (lambda: FlashMask(np.broadcast_to(1, (1, 2**24 + 1)), causal=True), ValueError, "at most 16777216"),
        (lambda: masks.causal(3).with_window(-1), ValueError, "window_size must be at least 0"),
        (lambda: masks.causal(3).with_window((1, 2, 3)), ValueError, r"\(left, right\)"),
        (lambda: masks.causal(3).with_window(1.5), TypeError, "window_size"),
        (lambda: masks.causal(2**15 + 1).to_dense(), ValueError, "at most 1073741824 cells"),
        (lambda: FlashMask.from_dense(np.broadcast_to(True, (2**16, 2**16))), ValueError, "at most 1073741824 cells"),
        (lambda: FlashMask.from_dense(np.zeros((2, 2))), TypeError, "boolean"),
        (lambda: FlashMask.from_dense([True]), ValueError, r"got \[1\]"),
        (lambda: masks.causal(3).slice([1, 1]), ValueError, "ascend"),
        (lambda: masks.causal(3).slice(columns=[3]), ValueError, r"columns must lie in 0\.\.2"),
        (lambda: masks.causal(3).slice(slice(0, 2, 0)), ValueError, "step"),
        (lambda: masks.causal(3).slice(batch=[]), ValueError, "at least one"),
        (lambda: masks.join([]), ValueError, "at least one"),
        (lambda: masks.join(masks.causal(3)), TypeError, "list of FlashMask"),
        (lambda: masks.join([masks.stack([masks.full(1)] * n) for n in (2, 3)]), ValueError, "same batch size"),
        (lambda: masks.join([masks.full(1, num_queries=2**24)] * 2), ValueError, "at most 16777216"),
        (lambda: masks.stack([masks.causal(3), masks.causal(4)]), ValueError, r"\(3, 3\) and \(4, 4\)"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()
