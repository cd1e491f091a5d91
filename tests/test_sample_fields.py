"""A field that changes a sample's meaning is honoured in samples, padded batches, answers and cut pieces."""

import pickle
import subprocess
import sys
import warnings

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paddle_flashmask_npu as fm

from .test_collator import ENDS, collate, contexts

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

IDS = [21, 22, 23, 24, 25]
LABEL_MASKS = ["loss_mask", "loss_masks", "label_mask"]
TOKEN_MASKS = ["completion_mask", "assistant_masks", "assistant_mask", "response_mask", "action_mask", "tool_mask"]


def numbers(lengths):
    return np.repeat(np.arange(len(lengths)), lengths)


def ends(lengths):
    return np.repeat(np.cumsum(lengths), lengths)


def dense(lengths):
    return np.tril(numbers(lengths)[:, None] == numbers(lengths))


MARKS = {
    **dict.fromkeys(["seq_lengths", "seq_lens", "doc_lens"], list),
    **dict.fromkeys(
        ["cu_seqlens", "cu_seqlens_q", "cu_seqlens_k", "cu_seq_lens_q", "cu_seq_lens_k"],
        lambda lengths: np.cumsum([0, *lengths]),
    ),
    **dict.fromkeys(["seq_idx", "document_ids", "doc_ids"], numbers),
    **dict.fromkeys([ENDS, "attn_mask_start_row_indices", "startend_row_indices"], ends),
    "position_ids": lambda lengths: np.concatenate([np.arange(length) for length in lengths]),
    "attention_mask": lambda lengths: numbers(lengths) + 1,
    "dense attention_mask": lambda lengths: dense(lengths)[None],
}


def marked(spelling, lengths):
    return {spelling.split()[-1]: MARKS[spelling](lengths)}


def predictions(batch):
    """Each label, with the ids that its token sees."""
    return [([token for _, token in seen], label) for seen, label in contexts(batch)]


@pytest.mark.parametrize("name", LABEL_MASKS + TOKEN_MASKS)
@pytest.mark.parametrize("dtype", [int, bool, np.float32])
def test_a_loss_mask_chooses_the_tokens_to_train_on(name, dtype):
    mask = np.array([0, 0, 1, 0, 1], dtype)
    expected = [[-100, 23, -100, 25, -100]]
    assert collate([{"input_ids": IDS, name: mask}])["labels"] == expected
    assert collate([{"input_ids": IDS, name: mask}], shift_labels=False)["labels"] == expected
    assert collate([{"input_ids": IDS, "labels": IDS, name: mask}])["labels"] == expected
    padded = {"input_ids": [[0, *IDS]], name: np.insert(mask, 0, 0)[None]}
    assert collate({key: paddle.to_tensor(value) for key, value in padded.items()})["labels"] == expected


@pytest.mark.parametrize("name", LABEL_MASKS + TOKEN_MASKS)
def test_only_a_label_mask_comes_shifted_with_the_labels(name):
    mask = [0, 1, 0, 1, 0] if name in LABEL_MASKS else [0, 0, 1, 0, 1]
    shifted = [22, 23, 24, 25, -100]
    expected = [[-100, 23, -100, 25, -100]]
    assert collate([{"input_ids": IDS, "labels": shifted, name: mask}], shift_labels=False)["labels"] == expected
    assert collate([{"input_ids": IDS, "shift_labels": shifted, name: mask}])["labels"] == expected


def test_masks_labels_and_the_prompt_all_apply():
    sample = {"input_ids": [*IDS, 26], "labels": [21, 22, 23, 24, -100, 26], "prompt_length": 2}
    sample |= {"completion_mask": [1, 1, 0, 1, 1, 1], "assistant_masks": [1, 1, 1, 0, 1, 1]}
    assert collate([sample])["labels"] == [[-100, -100, -100, -100, 26, -100]]
    both = {"input_ids": IDS, "labels": IDS, "shift_labels": [-100, 23, 24, 25, 26]}
    assert collate([both])["labels"] == [[-100, 23, 24, 25, 26]]


def test_a_response_mask_may_cover_the_response_alone():
    assert collate([{"input_ids": IDS, "response_mask": [1, 0, 1]}])["labels"] == [[-100, 23, -100, 25, -100]]
    padded = {"input_ids": [[0, 1, 2, 0], [3, 4, 5, 6]], "response_mask": [[1, 0], [0, 1]]}
    assert collate(padded)["labels"] == [[2, -100, -100, -100, 6, -100]]


def test_an_end_of_turn_that_is_the_pad_id_keeps_its_label():
    ids = [[7, 2, 8, 2, 2], [2, 2, 5, 6, 2]]
    labels = [[-100, 2, 8, 2, -100], [-100, -100, 5, 6, 2]]
    batch = collate({"input_ids": ids, "labels": labels}, pad_token_id=2)
    assert batch["input_ids"] == [[7, 2, 8, 2, 5, 6, 2]]
    assert batch["labels"] == [[2, 8, 2, -100, 6, 2, -100]]
    copied = {"input_ids": [[7, 8, 2, 2]], "labels": [[7, 8, 2, 2]]}
    assert collate(copied, pad_token_id=2)["input_ids"] == [[7, 8]]


def test_a_token_mask_that_is_kept_stands_beside_shifted_labels():
    sample = {"input_ids": [1, 2, 3, 4, 5], "labels": [2, 3, 4, 5, -100], "completion_mask": [0, 0, 1, 0, 1]}
    batch = collate([sample], shift_labels=False, label_fields={"completion_mask": 0})
    assert batch["labels"] == [[-100, 3, -100, 5, -100]]
    assert batch["completion_mask"] == [[0, 1, 0, 1, 0]]


def test_a_pad_id_is_real_where_other_fields_say_so():
    trained = {"input_ids": [[7, 2, 8, 2, 2]], "assistant_masks": [[0, 1, 1, 1, 0]]}
    assert collate(trained, pad_token_id=2)["labels"] == [[2, 8, 2, -100]]
    packed = {"input_ids": [[7, 2, 8, 2, 2]], "labels": [[7, 2, 8, 2, -100]], ENDS: [[2, 2, 4, 4, 0]]}
    assert collate(packed, pad_token_id=2)["labels"] == [[2, -100, 2, -100]]


@pytest.mark.parametrize(
    ("ids", "positions", "labels", "kept"),
    [
        # DataCollatorWithFlattening's output, in which every token is real.
        ([7, 2, 8, 2, 9, 2], [0, 1, 2, 3, 0, 1], [-100, 2, 8, 2, -100, 2], [7, 2, 8, 2, 9, 2]),
        ([2, 7, 2, 2, 9, 2, 2], [0, 1, 2, 0, 1, 2, 3], [-100, 7, 2, -100, 9, 2, 2], [2, 7, 2, 2, 9, 2, 2]),
        ([7, 2, 8, 2], [0, 1, 2, 3], [-100, 2, 8, 2], [7, 2, 8, 2]),
        ([7, 2, 9, 2], [0, 1, 0, 1], None, [7, 2, 9, 2]),
        # The positions stop counting at the padding.
        ([7, 2, 2, 2], [0, 1, 0, 0], None, [7, 2]),
        ([2, 2, 7, 2, 2], [-1, -1, 0, 1, 1], None, [7, 2]),
        ([2, 2, 7, 8, 2, 2], [1, 1, 0, 1, 0, 1], None, [7, 8]),
        # They count on through it.
        ([2, 7, 2, 8, 2, 2], [0, 1, 2, 3, 4, 5], None, [7, 2, 8]),
        ([7, 8, 2, 2], [0, 1, 2, 3], [7, 8, 2, 2], [7, 8]),
        ([7, 9, 2, 2, 2], [0, 0, 1, 2, 3], [7, 9, 2, -100, -100], [7, 9, 2]),
    ],
)
def test_a_pad_id_is_real_where_the_positions_count_it(ids, positions, labels, kept):
    batch = {"input_ids": [ids], "position_ids": [positions], "labels": labels and [labels]}
    assert collate(batch, pad_token_id=2)["input_ids"] == [kept]


@pytest.mark.parametrize("spelling", MARKS)
def test_documents_inside_a_sample_stay_apart(spelling):
    expected = predictions(collate([IDS[:3], IDS[3:], [31, 32]]))
    sample = {"input_ids": IDS, **marked(spelling, [3, 2])}
    assert predictions(collate([sample, [31, 32]])) == expected
    assert predictions(collate({name: [value] for name, value in sample.items()})) == expected[:-1]


@pytest.mark.parametrize(
    "marks",
    [
        {"seq_lengths": [[3, 2], [2]]},
        {"doc_lens": [[3, 2], [2, 0]]},
        {"cu_seqlens": [[0, 3, 5], [0, 2, -1]]},
        {"cu_seqlens": [0, 3, 5, 7]},
        {"cu_seqlens": [0, 3, 5, 8, 10], "max_length_q": 3},
        {"seq_idx": [[0, 0, 0, 1, 1], [-1, -1, -1, 2, 2]]},
        {"attention_mask": np.float32([dense([3, 2]), np.pad(dense([2]), (3, 0))])[:, None]},
    ],
)
def test_documents_in_the_rows_of_a_padded_batch(marks):
    batch = collate({"input_ids": [IDS, [0, 0, 0, 31, 32]], **marks})
    assert predictions(batch) == predictions(collate([IDS[:3], IDS[3:], [31, 32]]))


def test_lengths_restart_the_positions():
    assert collate([{"input_ids": IDS, "seq_lengths": [3, 2]}]) == collate([IDS[:3], IDS[3:]])


@given(st.data(), st.sampled_from(list(MARKS)), st.sampled_from(LABEL_MASKS + TOKEN_MASKS), st.booleans())
def test_split_pieces_keep_their_documents_and_labels(data, spelling, mask_name, shifted):
    lengths = data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=4))
    total = sum(lengths)
    capacity = data.draw(st.integers(1, total))
    trained = data.draw(st.lists(st.booleans(), min_size=total, max_size=total))
    ids = list(range(1, total + 1))
    sample = {"input_ids": ids, mask_name: trained, **marked(spelling, lengths)}
    if shifted:
        sample["labels"] = [ids[i + 1] if i + 1 < ends(lengths)[i] else -100 for i in range(total)]
        if mask_name in LABEL_MASKS:
            sample[mask_name] = [*trained[1:], False]

    expected = []
    document = numbers(lengths)
    for i in range(1, total):
        # Only shifted labels reach across a cut.
        if trained[i] and document[i] == document[i - 1] and (shifted or i % capacity):
            seen = [ids[j] for j in range(i) if document[j] == document[i] and j // capacity == (i - 1) // capacity]
            expected.append((seen, ids[i]))
    pieces = fm.PackedBatchSampler([total], capacity, too_long="split").cut([sample])
    assert predictions(collate([pieces[i] for i in range(len(pieces))], shift_labels=not shifted)) == expected


def test_a_cut_counts_the_prompt_in_real_tokens():
    sample = {"input_ids": [0, 0, *IDS, 26], "attention_mask": [0, 0, 1, 1, 1, 1, 1, 1], "prompt_length": 4}
    pieces = fm.PackedBatchSampler([8], 4, too_long="split").cut([sample])
    assert collate([pieces[0], pieces[1]])["labels"] == [[-100, -100, -100, 25, 26, -100]]


@pytest.mark.parametrize("trainer", ["paddlenlp", "paddleformers"])
def test_a_row_with_no_label_is_a_valid_row(trainer):
    sampler = fm.PackedBatchSampler([33, 32], 32, shuffle=False, too_long="split")
    pieces = sampler.cut([range(1, 34), range(1, 33)])
    rows = [collate([pieces[i] for i in row], trainer) for row in sampler]
    assert [len(predictions(row)) for row in rows] == [31, 31, 0]
    assert (rows[2]["input_ids"], rows[2]["position_ids"], np.ravel(rows[2][ENDS]).tolist()) == ([[33]], [[0]], [1])
    truncated = fm.PackedBatchSampler([5], 3, too_long="truncate").cut([{"input_ids": IDS, "prompt_length": 3}])
    assert collate([truncated[0]], trainer)["labels"] == [[-100] * 3]


@pytest.mark.parametrize("name", ["loss_mask", "completion_mask", "tool_mask"])
def test_each_answer_has_its_own_loss_mask(name):
    pair = {"prompt_ids": [1, 2], "answer_ids": [[3, 4, 5], [6, 7]], name: [[1, 0, 1], [0, 1]]}
    assert predictions(collate([pair])) == [([1, 2], 3), ([1, 2, 3, 4], 5), ([1, 2, 6], 7)]
    assert collate([pair], "paddleformers", preference=True)["response_labels"] == [[-100, 3, -100, 5, -100, 7]]
    batch = collate([pair], "paddlenlp", preference=True)
    assert (batch["chosen_labels"], batch["rejected_labels"]) == ([[0, 3, -100, 5, 0, 0]], [[0, 0, 0, 0, -100, 7]])


WEIGHTED = {"input_ids": IDS, "weights": [0.5] * 5, "text": "hello", "id": 3, "doc_ids": ["a"], "messages": [{}] * 5}


@pytest.mark.parametrize(
    "samples",
    [
        [WEIGHTED, WEIGHTED],
        [{"input_ids": IDS, "prompt_length": 3, "weights": [0.5] * 4, "scores": [1, 2, 3]}],
        [{"input_ids": IDS, "prompt_length": 3, "weights": [0.5] * 2, "tags": [7]}],
        [{"input_ids": IDS, "loss_mask": [0, 0, 1, 0, 1], "weights": [0.5] * 3}],
        {name: [value, value] for name, value in WEIGHTED.items()},
        [fm.PackedBatchSampler([5], 3, too_long="split").cut([WEIGHTED])[1]],
        [fm.PackedBatchSampler([5], 3, too_long="split").cut([WEIGHTED | {"weights": np.ones((1, 5))}])[1]],
        [{"prompt_ids": [1], "answer_ids": [[2, 3, 4], [5]], "weights": [[1, 1, 1], [1]], "score": 0.5}],
    ],
)
def test_another_per_token_field_gets_one_warning(samples):
    collator = fm.FlashMaskCollator()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        collator(samples)
        collator(samples)
    assert ["'weights'" in str(warning.message) for warning in caught] == [True]


def test_answers_without_a_prompt_get_a_warning():
    with pytest.warns(UserWarning, match="'answer_ids'"):
        collate([{"input_ids": IDS, "answer_ids": [[1]]}])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"loss_mask": [1, 1]}, r"loss_mask.*\[5\], got \[2\]"),
        ({"loss_mask": [1, 0.5, 1, 1, 1]}, "loss_mask must hold 1.*got 0.5"),
        ({"seq_lengths": [3, 3]}, "seq_lengths must cover all 5"),
        ({"cu_seqlens": [0, 4, 3, 5]}, "never fall"),
        ({"seq_idx": [0, 0, 1, 0, 0]}, "must lie together"),
        ({"attention_mask": np.ones((5, 5))}, "must be causal"),
        ({"attention_mask": np.where(np.tri(5), 0, -1e9)}, "1 for visible"),
        ({"labels": [22, 23, 9, 25, 9], "seq_lengths": [3, 2]}, "pass shift_labels=False"),
        ({"labels": [0, 23, 24, 0, 0], "loss_mask": [0, 1, 1, 0, 0]}, "pass shift_labels=False"),
        ({"chosen_labels": IDS}, "give prompt_ids and answer_ids"),
        ({"input_ids": None, "prompt_ids": [1], "answer_ids": [[2]], "loss_mask": [1]}, "one list for each"),
        ({"input_ids": None, "prompt_ids": [1], "answer_ids": [[2]], "loss_mask": [[1, 1]]}, r"loss_mask\[0\]"),
        ({"input_ids": None, "prompt_ids": [1], "answer_ids": [[2]], ENDS: [1]}, "can't also have"),
    ],
)
def test_bad_fields(fields, message):
    with pytest.raises(ValueError, match=f"Sample 0.*{message}"):
        collate([{"input_ids": IDS} | fields])


@pytest.mark.parametrize("too_long", ["split", "truncate"])
def test_a_pickle_of_cut_samples_names_nothing_private(too_long):
    pieces = fm.PackedBatchSampler([5, 2], 3, too_long=too_long).cut([IDS, [1, 2]])
    stored = pickle.dumps(pieces)
    assert b"_CutDataset" not in stored and b"_batching" not in stored
    expected = [[21, 22, 23], [1, 2], [24, 25]] if too_long == "split" else [[21, 22, 23], [1, 2]]
    assert [list(piece) for piece in pickle.loads(stored)] == expected


def test_answers_that_share_a_prompt_are_not_cut():
    pieces = fm.PackedBatchSampler([5], 3, too_long="split").cut([{"input_ids": IDS, ENDS: [5, 5, 4, 4, 5]}])
    with pytest.raises(ValueError, match="can't be cut"):
        pieces[0]


def test_collating_and_cutting_import_no_paddle():
    imports = "import sys, paddle_flashmask_npu as fm; from paddle_flashmask_npu._batching import bins, pieces"
    code = f"{imports}; fm.FlashMaskCollator()([[1, 2]]); sys.exit('paddle' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
