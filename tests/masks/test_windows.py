"""Windows that are counted in position ids, against dense masks."""

import gc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_array_equal

from paddle_flashmask_npu import masks
from paddle_flashmask_npu.masks import windows
from paddle_flashmask_npu.masks.flashmask import WINDOWS_KEPT

from .test_value import random_mask, seeds


def shared_positions(documents):
    """Each answer's positions go on from the end of its prompt."""
    parts = []
    for prompt, *answers in documents:
        parts += [np.arange(prompt), *(prompt + np.arange(answer) for answer in answers)]
    return np.concatenate(parts)


def random_positions(rng, shape):
    ramps = np.where(rng.random(shape) < 0.8, 1, rng.integers(-5, 3, shape)).cumsum(axis=-1)
    choices = [ramps, -ramps, rng.integers(-3, 6, shape), rng.choice([-(2**31), 0, 2**25, 2**31 - 1], shape)]
    return choices[rng.integers(len(choices))]


@pytest.mark.parametrize("runs_at_once", [3, windows._RUNS_AT_ONCE])
@settings(max_examples=150)
@given(seeds)
def test_any_positions_give_the_dense_window(runs_at_once, seed):
    rng = np.random.default_rng(seed)
    keys = int(rng.integers(0, 16))
    mask, dense = random_mask(rng, keys=keys, queries=max(0, keys - int(rng.choice([0, 0, 3]))))
    positions = random_positions(rng, [(keys,), (1, keys), (2, keys)][rng.integers(3)])
    left, right = ([None, 0, 1, 2, 4, 2**25, 2**70][choice] for choice in rng.integers(7, size=2))

    ids = np.atleast_2d(positions).astype(float)
    behind = ids[:, None, keys - mask.num_queries :, None] - ids[:, None, None, :]
    expected = dense & (behind <= (np.inf if left is None else float(left)))
    expected = expected & (-behind <= (np.inf if right is None else float(right)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "_RUNS_AT_ONCE", runs_at_once)
        assert_array_equal(mask.with_window((left, right), positions=positions).to_dense(), expected, strict=True)


@given(seeds)
def test_consecutive_positions_count_as_columns_do(seed):
    mask, _ = random_mask(np.random.default_rng(seed), queries=7, keys=9)
    assert mask.with_window((3, 1), positions=np.arange(5, 14)) == mask.with_window((3, 1))


def test_each_answer_gets_the_window_that_it_would_have_alone():
    documents = [[40] + [130] * 6]
    mask = masks.shared_question(documents).with_window(127, positions=shared_positions(documents))
    for first in range(40, mask.num_keys, 130):
        tokens = np.r_[:40, first : first + 130]
        assert mask.slice(tokens, tokens) == masks.sliding_window(170, 127)


def test_work_does_not_grow_with_the_answers_that_a_window_leaves_alone(monkeypatch):
    trimmed = []
    trim = windows._PositionWindow._trim
    monkeypatch.setattr(
        windows._PositionWindow, "_trim", lambda self, runs: trimmed.append(len(runs.column)) or trim(self, runs)
    )
    documents = [[2**12] + [4] * 2**12]
    mask = masks.shared_question(documents)
    assert mask.with_window(2**13, positions=shared_positions(documents)) == mask
    assert mask.with_window(0, positions=shared_positions(documents)) == mask.with_window(0)
    assert sum(trimmed) < 20 * mask.num_keys


def test_positions_are_found_by_their_contents():
    mask = masks.causal(4)
    positions = np.arange(4, dtype=np.int32)
    first = mask.with_window(1, positions=positions)
    assert mask.with_window(1, positions=positions.tolist()) is first
    positions[:] = 0
    assert mask.with_window(1, positions=positions) == mask


def test_only_the_last_few_windows_are_kept():
    mask = masks.causal(300)
    in_use = mask.with_window(299)
    made = []
    for size in range(200):
        made.append(weakref.ref(mask.with_window(size)))
        assert mask.with_window(299) is in_use
    gc.collect()
    assert sum(window() is not None for window in made) == WINDOWS_KEPT - 1


@pytest.mark.parametrize(
    ("mask", "positions", "error", "words"),
    [
        (masks.causal(3), [0, 1], ValueError, r"3 keys, got \[2\]"),
        (masks.causal(3), 2, ValueError, r"got \[\]"),
        (masks.causal(3), np.zeros((3, 1, 3), int), ValueError, r"got \[3, 1, 3\]"),
        (masks.causal(3), np.zeros((0, 3), int), ValueError, r"got \[0, 3\]"),
        (masks.causal(3), [0.0, 1.0, 2.0], TypeError, "positions must hold integers"),
        (masks.causal(3), [0, 1, 2**31], ValueError, "int32, got 2147483648"),
        (masks.stack([masks.causal(1)] * 2), [[0]] * 3, ValueError, "the mask's 2, got 3"),
        (masks.causal(2, num_queries=3), [0, 1], ValueError, "3 queries and 2 keys"),
    ],
)
def test_bad_positions(mask, positions, error, words):
    with pytest.raises(error, match=words):
        mask.with_window(1, positions=positions)
