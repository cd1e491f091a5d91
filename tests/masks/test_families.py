"""Each builder against its family's rule, written out pair by pair."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_flashmask_npu import masks
from paddle_flashmask_npu.masks import gallery

from .. import reference

sizes = st.integers(0, 12)
length_lists = st.lists(st.integers(0, 6), max_size=5)


def check(mask, n, sees):
    expected = np.array([[sees(i, j) for j in range(n)] for i in range(n)], bool).reshape(1, 1, n, n)
    np.testing.assert_array_equal(mask.to_dense(), expected)
    np.testing.assert_array_equal(reference.dense_from_indices(mask.startend_row_indices, mask.causal, n), expected)


def owners(lengths):
    return [number for number, length in enumerate(lengths) for _ in range(length)]


@given(sizes, sizes, sizes)
def test_families_of_one_sequence(n, a, b):
    check(masks.full(n), n, lambda i, j: True)
    check(masks.causal(n), n, lambda i, j: j <= i)
    check(masks.sliding_window(n, a, b), n, lambda i, j: i - a <= j <= i + b)
    check(masks.global_window(n, a, b), n, lambda i, j: min(i, j) < a or abs(i - j) <= b)
    check(masks.prefix_lm(n, min(a, n)), n, lambda i, j: j <= i or j < a)
    np.testing.assert_array_equal(masks.causal(n, num_queries=a).to_dense()[0, 0], reference.window(a, n, None, 0))


@given(length_lists, st.randoms())
def test_families_of_documents(lengths, random):
    of, n = owners(lengths), sum(lengths)
    prefixes = [random.randint(0, length) for length in lengths]
    check(masks.document(lengths), n, lambda i, j: of[i] == of[j])
    check(masks.causal_document(lengths), n, lambda i, j: of[i] == of[j] and j <= i)
    check(masks.hash_sparse([7 * bucket - 9 for bucket in of]), n, lambda i, j: of[i] == of[j] and j <= i)
    check(masks.causal_blockwise(lengths), n, lambda i, j: j <= i and of[i] in (of[j], len(lengths) - 1))
    check(
        masks.prefix_lm_document(lengths, prefixes),
        n,
        lambda i, j: of[i] == of[j] and (j <= i or j - of.index(of[j]) < prefixes[of[j]]),
    )


@given(st.lists(length_lists, max_size=3))
def test_shared_question(documents):
    of = [(number, part) for number, lengths in enumerate(documents) for part in owners(lengths)]
    check(masks.shared_question(documents), len(of), lambda i, j: j <= i and of[j] in (of[i], (of[i][0], 0)))


@given(sizes, st.randoms())
def test_sparse_families(n, random):
    keys, rows = random.sample(range(n), random.randint(0, n)), sorted(random.randint(0, n) for _ in range(2))
    expiry = [random.randint(0, n + 2) for _ in range(n)]
    check(
        masks.qk_sparse(n, dropped_keys=keys, dropped_rows=rows),
        n,
        lambda i, j: j <= i and j not in keys and i not in range(*rows),
    )
    check(masks.eviction(expiry), n, lambda i, j: j <= i < expiry[j])


def test_the_gallery_has_every_builder():
    assert set(gallery.FAMILIES) == set(masks.__all__) - {"FlashMask", "join", "stack", "tree"}
    for lengths in ([1], [5, 2, 30], gallery.mixed_lengths(5000)):
        assert {gallery.example(family, lengths).shape for family in gallery.FAMILIES} == {(1, 1, *[sum(lengths)] * 2)}


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: masks.causal(-1), ValueError, "length must be in"),
        (lambda: masks.full(2**24 + 1), ValueError, "16777216"),
        (lambda: masks.causal(2.0), TypeError, "length must be an integer"),
        (lambda: masks.sliding_window(4, -1), ValueError, "left"),
        (lambda: masks.document([3, -1]), ValueError, "got -1 at position 1"),
        (lambda: masks.document([[3, 1]]), ValueError, "flat list"),
        (lambda: masks.causal_document([2**24, 1]), ValueError, "add up to 16777217"),
        (lambda: masks.shared_question([3, 2]), ValueError, r"documents\[0\]"),
        (lambda: masks.shared_question(3), TypeError, "documents"),
        (lambda: masks.prefix_lm(3, 4), ValueError, "prefix_length"),
        (lambda: masks.prefix_lm_document([3, 2], [1]), ValueError, "each of 2 documents"),
        (lambda: masks.prefix_lm_document([3, 2], [1, 3]), ValueError, r"prefix_lengths\[1\]"),
        (lambda: masks.qk_sparse(4, dropped_keys=[4]), ValueError, "dropped_keys"),
        (lambda: masks.qk_sparse(4, dropped_rows=(3, 1)), ValueError, "start <= end"),
        (lambda: masks.eviction([1, -2]), ValueError, "expiry"),
        (lambda: masks.hash_sparse([0, 1, 0]), ValueError, "sorted, got 0 after 1 at position 2"),
        (lambda: gallery.example("banded", [4]), ValueError, "family must be one of"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()
