import pickle

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paddle_flashmask_npu as fm

ENDS = "attn_mask_startend_row_indices"
SAMPLES = [[1, 2, 3], [4, 5]]
PAIRS = [{"prompt_ids": [1, 2, 3], "answer_ids": [[4, 5], [6]]}, {"prompt_ids": [7], "answer_ids": [[8], [9, 10]]}]


def collate(samples, trainer=None, **options):
    return {key: value.tolist() for key, value in fm.FlashMaskCollator(trainer, **options)(samples).items()}


def contexts(batch):
    """For each token that has a label: the (position, id) pairs that it sees, and the label."""
    ids, positions, labels = (batch[key][0] for key in ("input_ids", "position_ids", "labels"))
    columns = np.reshape(batch[ENDS], (len(ids), -1))

    def sees(row, column):
        if columns.shape[1] == 1:
            return column <= row < columns[column, 0]
        a, b, c, d = columns[column]
        return not (a <= row < b or c <= row < d)

    return [
        ([(positions[column], ids[column]) for column in range(len(ids)) if sees(row, column)], labels[row])
        for row in range(len(ids))
        if labels[row] != -100
    ]


@pytest.mark.parametrize(
    ("trainer", "ends"),
    [
        ("paddlenlp", [3, 3, 3, 5, 5, 0, 0, 0]),
        ("paddleformers", [[3], [3], [3], [5], [5], [5], [6], [7]]),
        (None, [[3], [3], [3], [5], [5], [0], [0], [0]]),
    ],
)
def test_each_trainers_form(trainer, ends):
    assert collate(SAMPLES, trainer, pad_to_multiple_of=4, pad_token_id=9) == {
        "input_ids": [[1, 2, 3, 4, 5, 9, 9, 9]],
        "position_ids": [[0, 1, 2, 0, 1, 0, 1, 2]],
        "labels": [[2, 3, -100, 5, -100, -100, -100, -100]],
        ENDS: [[ends]],
    }
    dtypes = {key: value.dtype for key, value in fm.FlashMaskCollator(trainer)(np.int32([[1, 2]])).items()}
    assert dtypes == {"input_ids": np.int64, "position_ids": np.int64, "labels": np.int64, ENDS: np.int32}


def test_the_tail_never_raises_the_largest_position():
    assert collate(SAMPLES, pad_to_multiple_of=10)["position_ids"] == [[0, 1, 2, 0, 1, 0, 1, 2, 2, 2]]
    image = {"input_ids": [5, 5], "position_ids": [[0, 0], [0, 0], [0, 1]]}
    positions = collate([image], pad_to_multiple_of=5)["position_ids"]
    assert positions == [[[0, 0, 0, 1, 1]], [[0, 0, 0, 1, 1]], [[0, 1, 0, 1, 1]]]


id_lists = st.lists(st.integers(0, 9), min_size=1, max_size=5)


@given(st.lists(st.tuples(id_lists, st.lists(id_lists, min_size=1, max_size=3)), min_size=1, max_size=3), st.data())
def test_each_answer_is_trained_as_if_it_were_alone(groups, data):
    expected = [
        (list(enumerate(prompt + answer[:place])), answer[place])
        for prompt, answers in groups
        for answer in answers
        for place in range(len(answer))
    ]
    alone = [(prompt + answer, len(prompt)) for prompt, answers in groups for answer in answers]
    options = {"trainer": data.draw(st.sampled_from(["paddlenlp", "paddleformers"])), "pad_to_multiple_of": 4}
    shared = [{"prompt_ids": prompt, "answer_ids": answers} for prompt, answers in groups]
    by_length = [{"input_ids": ids, "prompt_length": size} for ids, size in alone]
    by_labels = [{"input_ids": ids, "labels": [-100] * size + ids[size:]} for ids, size in alone]
    shifted = [{"input_ids": ids[:-1], "labels": [-100] * (size - 1) + ids[size:]} for ids, size in alone]
    for samples in (shared, by_length, by_labels):
        assert contexts(collate(samples, **options)) == expected
    assert contexts(collate(shifted, shift_labels=False, **options)) == expected


@given(st.lists(st.tuples(id_lists, id_lists), min_size=1, max_size=3))
def test_a_prefix_sees_itself_both_ways(pairs):
    samples = [{"input_ids": prompt + answer, "prompt_length": len(prompt)} for prompt, answer in pairs]
    batch = collate(samples, "paddleformers", prefix_lm=True, pad_to_multiple_of=8)
    expected = [
        list(enumerate((prompt + answer)[: max(place + 1, len(prompt))]))
        for prompt, answer in pairs
        for place in range(len(prompt + answer))
    ]
    everywhere = batch | {"labels": batch["input_ids"]}
    assert [seen for seen, _ in contexts(everywhere)] == expected + [[]] * (-len(expected) % 8)
    assert [label for _, label in contexts(batch)] == [token for _, answer in pairs for token in answer]
    answered = [{"prompt_ids": prompt, "answer_ids": [answer]} for prompt, answer in pairs]
    assert contexts(collate(answered, prefix_lm=True)) == contexts(batch)


@pytest.mark.parametrize(
    "batch",
    [
        {"input_ids": [[1, 2, 3], [0, 0, 0], [0, 4, 5]]},
        {"input_ids": [[1, 2, 3, 4, 5, 7]], "attention_mask": [[1, 1, 1, 2, 2, 0]], "labels": [[1, 2, 3, 4, 5, 7]]},
        {"input_ids": [[1, 2, 3, 4, 5]], "position_ids": [[0, 1, 2, 0, 1]]},
        {"input_ids": [[1, 2, 3], [4, 5, 0]], "position_ids": [[0, 1, 2]]},
    ],
)
def test_a_padded_batch_is_packed_as_prepare_flashmask_inputs_packs_it(batch):
    prepared = fm.prepare_flashmask_inputs(**{"labels": batch["input_ids"], **batch})
    result = collate({name: paddle.to_tensor(value) for name, value in batch.items()}, "paddlenlp")
    assert result == collate(SAMPLES, "paddlenlp")
    assert (result["labels"], result[ENDS][0]) == (prepared["shift_labels"].tolist(), prepared[ENDS].tolist())


@pytest.mark.filterwarnings("error")
def test_an_unpadded_sample_keeps_a_pad_id_and_other_fields_are_dropped():
    samples = [{"input_ids": [7, 2, 8, 2], "text": "x", "labels": None}, {"input_ids": []}]
    assert collate(samples, pad_token_id=2) == collate([[7, 2, 8, 2]])


def test_a_padded_batch_with_a_doubtful_pad_id_warns():
    with pytest.warns(UserWarning, match="attention_mask"):
        assert collate({"input_ids": [[7, 2, 8, 2]]}, pad_token_id=2)["input_ids"] == [[7, 8]]


@pytest.mark.parametrize("marks", [{"position_ids": [0, 1, 2, 0, 1]}, {ENDS: [3, 3, 3, 5, 5]}])
def test_no_label_crosses_the_end_of_a_document_packed_earlier(marks):
    sample = {"input_ids": [1, 2, 3, 4, 5], **marks}
    assert collate([sample], "paddlenlp")[ENDS] == [[[3, 3, 3, 5, 5]]]
    assert collate([sample])["labels"] == [[2, 3, -100, 5, -100]]
    assert collate([sample | {"labels": [2, 3, 4, 5, 6]}], shift_labels=False)["labels"] == [[2, 3, -100, 5, 6]]


def test_preference_fields():
    shared = {"input_ids": [[1, 2, 3, 4, 3, 7, 7, 9]], "position_ids": [[0, 1, 2, 3, 2, 0, 0, 1]]}
    shared["response_indexs"] = [[0, 2, 4, 5], [0, 5, 6, 8]]
    ends = [5, 5, 4, 4, 5, 6, 8, 8]
    assert collate(PAIRS, "paddlenlp", preference=True) == shared | {
        ENDS: [[ends]],
        "chosen_labels": [[0, 0, 4, 5, 0, 8, 0, 0]],
        "rejected_labels": [[0, 0, 0, 0, 6, 0, 9, 10]],
    }
    assert collate(PAIRS, "paddleformers", preference=True) == shared | {
        ENDS: [[[[end] for end in ends]]],
        "response_labels": [[-100, -100, 4, 5, 6, 8, 9, 10]],
    }
    three = collate([{"prompt_ids": [1, 2], "answer_ids": [[3], [4], [5]]}], preference=True)
    assert (three["response_indexs"], three["labels"]) == ([[0, 1, 2, 3, 4]], [[-100, 3, 4, 5]])


@pytest.mark.parametrize("axes_first", [True, False])
def test_images_and_their_positions(axes_first):
    positions = np.array([[0, 0, 0, 1], [0, 0, 1, 2], [0, 1, 0, 3]])
    image = {"input_ids": [5] * 4, "position_ids": positions if axes_first else positions.T}
    first = image | {"pixel_values": np.ones((2, 1), np.float32), "image_grid_thw": [[1, 1, 2]]}
    second = image | {"pixel_values": paddle.zeros([1, 1]), "image_grid_thw": [[1, 1, 1]]}
    batch = collate([first, {"input_ids": [8, 9], "pixel_values": []}, second], "paddlenlp", pad_to_multiple_of=11)
    packed = np.hstack([positions, [[0, 1]] * 3, positions, [[0]] * 3])
    assert batch["position_ids"] == (packed[:, None] if axes_first else packed.T[None]).tolist()
    assert batch[ENDS] == [[[4, 4, 4, 4, 6, 6, 10, 10, 10, 10, 0]]]
    assert (batch["pixel_values"], batch["image_grid_thw"]) == ([[1], [1], [0]], [[1, 1, 2], [1, 1, 1]])

    stacked = np.stack([image["position_ids"]] * 2, 1 if axes_first else 0)
    padded = {"input_ids": [[5] * 4] * 2, "position_ids": stacked, "pixel_values": [[1], [1], [0]]}
    assert collate(padded) == collate([first | {"image_grid_thw": None}, second | {"image_grid_thw": None}])


@pytest.mark.slow
def test_in_data_loader_workers():
    dataset = [list(range(1, length)) for length in range(2, 20)]
    sampler = fm.PackedBatchSampler([len(ids) for ids in dataset], 32)
    collator = pickle.loads(pickle.dumps(fm.FlashMaskCollator("paddleformers")))
    loader = paddle.io.DataLoader(dataset, batch_sampler=sampler, collate_fn=collator, num_workers=2)
    expected = [collate([dataset[number] for number in row], "paddleformers") for row in sampler]
    assert [{key: value.tolist() for key, value in batch.items()} for batch in loader] == expected


@pytest.mark.parametrize(
    ("samples", "options", "error", "message"),
    [
        (SAMPLES, {"trainer": "hf"}, ValueError, "trainer must be one of"),
        (SAMPLES, {"trainer": "paddlenlp", "prefix_lm": True}, ValueError, "PaddleNLP's models"),
        (SAMPLES, {"pad_to_multiple_of": 0}, ValueError, "pad_to_multiple_of"),
        (SAMPLES, {"prefix_lm": True}, ValueError, "Sample 0.*prompt_length"),
        (PAIRS, {"prefix_lm": True}, ValueError, "single answer"),
        (SAMPLES, {"preference": True}, ValueError, "needs prompt_ids"),
        ([], {}, ValueError, "no real token"),
        (None, {}, TypeError, "samples must be"),
        ([[1], "text"], {}, TypeError, "Sample 1.*input_ids"),
        ([{"text": "x"}], {}, ValueError, r"needs either input_ids.*\['text'\]"),
        ({"input_ids": [1, 2]}, {}, ValueError, r"\[batch, length\]"),
        ({"input_ids": [[1], [2]], "labels": [[1]]}, {}, ValueError, "labels must have the 2 rows"),
        ([{"input_ids": [1, 2], "labels": [1]}], {}, ValueError, r"labels.*\[2\], got \[1\]"),
        ([{"input_ids": [1, 2, 3], "labels": [-100, 3, 4]}], {}, ValueError, "pass shift_labels=False"),
        ([{"input_ids": [1, 2], "labels": [1, 2]}], {"shift_labels": False}, ValueError, "pass shift_labels=True"),
        ([{"input_ids": [1, 2], "attention_mask": np.ones((2, 2), bool)}], {}, ValueError, "attention_mask"),
        ([{"input_ids": [1, 2], "prompt_length": 3}], {}, ValueError, "prompt_length must be in 0..2"),
        ([{"input_ids": [1, 2], "position_ids": [0, 0], "prompt_length": 1}], {}, ValueError, "one document"),
        ([{"input_ids": [1, 2, 3], "position_ids": np.ones((3, 3), int)}], {}, ValueError, "either way"),
        ([{"prompt_ids": [1]}], {}, ValueError, "answer_ids must be a list"),
        ([{"prompt_ids": [1], "answer_ids": [2, 3]}], {}, ValueError, r"answer_ids\[0\] must be a flat list"),
        ([{"prompt_ids": [], "answer_ids": [[2]]}], {}, ValueError, "prompt_ids is empty"),
        ([PAIRS[0] | {"labels": [1]}], {}, ValueError, "can't also have labels"),
        ([PAIRS[0] | {"answer_ids": [[1]]}], {"trainer": "paddlenlp", "preference": True}, ValueError, "two answers"),
        ([PAIRS[0] | {"answer_ids": [[1]]}, PAIRS[1]], {"preference": True}, ValueError, "as many answers"),
        ([{"input_ids": [1], "images": np.ones((1, size))} for size in (1, 2)], {}, ValueError, "images.*must agree"),
    ],
)
def test_bad_input(samples, options, error, message):
    with pytest.raises(error, match=message):
        collate(samples, **options)
