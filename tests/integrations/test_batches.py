"""What the hooks read from a batch. These need no trainer."""

import subprocess
import sys
from importlib import import_module
from importlib.util import spec_from_file_location

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.integrations import batches
from paddle_flashmask_npu.integrations.imports import when_imported

from .. import reference

lengths_of_documents = st.lists(st.integers(1, 9), min_size=1, max_size=6)


def packed_row(samples, trainer=None):
    batch = fm.FlashMaskCollator(trainer, pad_to_multiple_of=8)(samples)
    length = batch["input_ids"].shape[1]
    return batch["position_ids"], batches.batch_mask(batch[batches.INDICES], None, 1, length, length)


@given(st.integers(0, 2**16), st.integers(1, 7), st.integers(0, 5))
def test_an_attention_mask_hides_padding_and_the_future(seed, queries, cached):
    real = np.random.default_rng(seed).random((2, queries + cached)) < 0.8
    visible = batches.batch_mask(None, real, 2, queries, queries + cached).to_dense()
    expected = real[:, None, None] & reference.window(queries, queries + cached, None, 0)
    np.testing.assert_array_equal(np.broadcast_to(visible, expected.shape), expected)


@given(st.integers(0, 2**16), st.integers(1, 7), st.integers(0, 5))
def test_an_attention_mask_that_numbers_documents_keeps_them_apart(seed, queries, cached):
    rng, keys = np.random.default_rng(seed), queries + cached
    numbers = np.sort(rng.integers(2, 5, (2, keys))) * (rng.random((2, keys)) < 0.8)
    visible = batches.batch_mask(None, numbers, 2, queries, keys).to_dense()
    expected = (numbers[:, cached:, None] == numbers[:, None]) & reference.window(queries, keys, None, 0)
    real = numbers[:, cached:] > 0
    np.testing.assert_array_equal(visible[:, 0][real], expected[real])


@pytest.mark.parametrize(
    ("attention_mask", "message"),
    [
        (np.zeros((1, 1, 3, 3), bool), "hides every key"),
        (np.full((1, 1, 3, 3), -np.inf), "hides every key"),
        (np.array([[[0, -1e9, -0.5]] * 3]), "takes no other bias"),
        (np.array([[[0, -1e9, 1]] * 3]), "takes no other bias"),
        ([[1, 2, 1]], "must lie together"),
    ],
)
def test_attention_masks_that_would_be_misread(attention_mask, message):
    with pytest.raises(ValueError, match=message):
        batches.batch_mask(None, attention_mask, 1, 3, 3)


@given(lengths_of_documents, st.sampled_from(["paddlenlp", "paddleformers"]))
def test_documents_are_found_again_in_either_trainers_indices(lengths, trainer):
    positions, mask = packed_row([[5] * length for length in lengths], trainer)
    assert batches.document_lengths(mask).tolist() == lengths
    assert batches.positions_follow_columns(positions, mask)
    assert not batches.positions_cross_mask(positions, mask)
    assert not batches.has_branches(mask)
    assert batches.is_plain_causal(mask) == (len(lengths) == 1)


@given(lengths_of_documents, st.sampled_from([(0, 0), (0, 99), (99, 99)]), st.integers(0, 3))
def test_pairs_that_show_each_token_to_itself_are_two_way(lengths, padding, tail):
    ends = np.repeat(np.cumsum(lengths), lengths)
    pairs = [*zip(ends, ends - np.repeat(lengths, lengths), strict=True), *[padding] * tail]
    numbers = np.repeat([*range(1, len(lengths) + 1), 0], [*lengths, tail])
    mask = batches.batch_mask(np.array(pairs)[None, None], None, 1, len(pairs), len(pairs))
    np.testing.assert_array_equal(mask.to_dense()[0, 0], (numbers[:, None] == numbers) & (numbers > 0))


@given(st.integers(0, 2**16), st.integers(2, 9))
def test_other_pairs_are_causal(seed, length):
    pairs = np.random.default_rng(seed).integers(0, length + 1, (length, 2))
    pairs[0] = 1, length  # This hides later rows, which no two-way pair does in that order.
    i, j = np.indices((length, length))
    expected = (j <= i) & ~((pairs[:, 0] <= i) & (i < pairs[:, 1]))
    mask = batches.batch_mask(pairs[None, None], None, 1, length, length)
    np.testing.assert_array_equal(mask.to_dense()[0, 0], expected)


def test_answers_that_share_a_prompt_are_one_document_whose_positions_jump():
    positions, mask = packed_row([{"prompt_ids": [1, 2, 3], "answer_ids": [[4, 5], [6, 7, 8]]}, [9, 9]])
    assert batches.document_lengths(mask).tolist() == [7, 2]
    assert batches.has_branches(mask)
    assert not batches.positions_follow_columns(positions, mask)


@pytest.mark.parametrize(
    ("positions", "real", "leaks"),
    [
        ([0, 1, 2, 0, 1], [1, 1, 1, 1, 1], True),
        ([0, 1, 0, 0, 1], [1, 1, 1, 1, 1], True),
        ([0, 0, 1, 2, 3], [1, 1, 1, 1, 1], True),
        ([0, 1, 0, 0, 1], [1, 1, 0, 1, 1], True),
        ([0, 1, 2, 0, 1], [1, 1, 1, 2, 2], False),
        ([1, 1, 0, 1, 2], [0, 0, 1, 1, 1], False),
        ([0, 0, 0, 1, 2], [0, 0, 1, 1, 1], False),
        ([0, 1, 2, 0, 0], [1, 1, 1, 0, 0], False),
        ([0, 1, 2, 0, 1], [1, 1, 1, 0, 0], False),
    ],
)
def test_positions_that_start_again_are_told_from_padding(positions, real, leaks):
    mask = batches.batch_mask(None, [real], 1, 5, 5)
    assert batches.positions_cross_mask(np.array([positions]), mask) == leaks
    assert batches.positions_follow_columns(np.array([positions]), mask) != leaks


@pytest.mark.slow
def test_importing_the_hooks_loads_neither_trainer():
    code = (
        "import sys; from paddle_flashmask_npu.integrations import paddleformers, paddlenlp; "
        "sys.exit(bool({'paddlenlp', 'paddleformers'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)


@pytest.mark.parametrize("hidden", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
def test_additive_masks_of_any_contents(hidden):
    visible = np.random.default_rng(0).random((2, 3, 20, 20)) < 0.5
    additive = np.where(visible, 0, hidden).astype(np.float32)
    np.testing.assert_array_equal(batches.batch_mask(None, additive, 2, 20, 20).to_dense(), visible)
    assert batches.batch_mask(None, np.zeros((2, 1, 1, 20), np.float32), 2, 1, 20).to_dense().all()
    expected = reference.window(20, 20, None, 0) & visible[:, :1, :1]
    for padding in (additive[:, 0, 0], additive[:, :1, :1]):
        np.testing.assert_array_equal(batches.batch_mask(None, padding, 2, 20, 20).to_dense(), expected)


def test_a_package_that_an_editable_install_finds_is_noticed(tmp_path, monkeypatch):
    source = tmp_path / "edited_trainer.py"
    source.write_text("loaded = True")

    class EditableFinder:
        def find_spec(self, name, path, target=None):
            return spec_from_file_location(name, source) if name == "edited_trainer" else None

    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, EditableFinder()])
    noticed = []
    when_imported("edited_trainer", lambda module: noticed.append(module.loaded))
    import_module("edited_trainer")
    del sys.modules["edited_trainer"]
    assert noticed == [True]
