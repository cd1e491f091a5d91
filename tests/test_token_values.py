"""`token_fields` follow the ids and `label_fields` the labels, in every form of sample, nested answers included."""

import pickle

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paddle_flashmask_npu as fm

from .test_collator import PAIRS, collate, contexts, id_lists

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FIELDS = {"token_fields": {"types": -1}, "label_fields": {"weights": -1.0}, "pad_to_multiple_of": 4}


def types_of(ids):
    return [token + 100 for token in ids]


def weights_of(labels):
    return [label + 0.5 for label in labels]


def with_values(ids, **fields):
    """A sample in which each value tells which id, or which label, it was given for."""
    return {"input_ids": ids, "types": types_of(ids), "weights": weights_of(fields.get("labels", ids)), **fields}


def assert_values_follow(batch):
    """Every real id is above 0, and the tail holds 0."""
    assert batch["types"][0] == [token + 100 if token else -1 for token in batch["input_ids"][0]]
    assert batch["weights"][0] == [-1 if label == -100 else label + 0.5 for label in batch["labels"][0]]


real_ids = st.lists(st.integers(1, 50), min_size=1, max_size=7, unique=True)


@given(st.lists(real_ids, min_size=1, max_size=3), st.booleans(), st.integers(1, 7), st.data())
def test_values_follow_through_samples_pieces_and_streams(id_lists, shifted, capacity, data):
    samples = []
    for ids in id_lists:
        mask = data.draw(st.lists(st.booleans(), min_size=len(ids), max_size=len(ids)))
        labels = {"labels": [*ids[1:], 51]} if shifted else {}
        samples.append(with_values(ids, completion_mask=mask, prompt_length=1, **labels))
    pieces = fm.PackedBatchSampler(list(map(len, id_lists)), capacity, too_long="split").cut(samples)
    rows = list(fm.pack_stream(samples, capacity, too_long="split"))
    for batch in (samples, [pieces[i] for i in range(len(pieces))], rows):
        assert_values_follow(collate(batch, shift_labels=not shifted, **FIELDS))


@pytest.mark.parametrize("convert", [list, np.array, paddle.to_tensor])
def test_values_follow_through_a_padded_batch(convert):
    rows = [with_values(ids) for ids in ([0, 1, 2, 3], [0, 0, 0, 0], [4, 5, 6, 0])]
    padded = {name: convert([row[name] for row in rows]) for name in rows[0]}
    batch = collate(padded | {"seq_lengths": [3, 1, 2]}, **FIELDS)
    assert batch["weights"] == [[2.5, 3.5, -1, -1, 6.5, -1, -1, -1]]
    assert_values_follow(batch)


def trees(ids):
    def prompts(entries):
        return st.fixed_dictionaries({"prompt_ids": ids, "answer_ids": st.lists(entries, min_size=1, max_size=3)})

    return prompts(st.recursive(ids, prompts, max_leaves=4))


def sequences(tree, before=()):
    """Each answer of a tree, depth first, as (all its prompts, the answer)."""
    prompt = [*before, *tree["prompt_ids"]]
    for entry in tree["answer_ids"]:
        yield from sequences(entry, prompt) if isinstance(entry, dict) else [(prompt, entry)]


@given(st.lists(trees(id_lists), min_size=1, max_size=2))
def test_each_nested_answer_is_trained_as_if_it_were_alone(samples):
    expected = [
        (list(enumerate(prompt + answer[:i])), answer[i])
        for tree in samples
        for prompt, answer in sequences(tree)
        for i in range(len(answer))
    ]
    assert contexts(collate(samples, pad_to_multiple_of=4)) == expected


def test_nested_prompts_are_stored_once():
    tree = {"prompt_ids": [1, 2], "answer_ids": [{"prompt_ids": [3], "answer_ids": [[4, 5], [6]]}, [7]]}
    batch = collate([tree | {"loss_mask": [[1, 0], [1], [1]]}], "paddlenlp")
    assert batch["input_ids"] == [[1, 2, 3, 4, 3, 2]]
    assert batch["labels"] == [[-100, -100, 4, -100, 6, 7]]
    assert batch["attn_mask_startend_row_indices"] == [[[6, 5, 4, 4, 5, 6]]]


@given(trees(real_ids), st.booleans())
def test_values_follow_through_answers(tree, weights_cover_prompts):
    pairs = list(sequences(tree))
    types = [types_of(prompt + answer) for prompt, answer in pairs]
    weights = [weights_of(prompt * weights_cover_prompts + answer) for prompt, answer in pairs]
    assert_values_follow(collate([tree | {"types": types, "weights": weights}], **FIELDS))


@pytest.mark.parametrize("trainer", ["paddlenlp", "paddleformers", None])
def test_a_preference_pair_with_values_for_its_answers_alone(trainer):
    pair = PAIRS[0] | {"types": [[1, 2], [3]], "weights": [[0.5, 1.5], [2.5]], "loss_mask": [[1, 0], [1]]}
    batch = collate([pair], trainer, preference=True, **FIELDS)
    assert batch["input_ids"] == [[1, 2, 3, 4, 3, 0, 0, 0]]
    assert batch["types"] == [[-1, -1, -1, 1, -1, -1, -1, -1]]
    assert batch["weights"] == [[-1, -1, 0.5, -1, 2.5, -1, -1, -1]]


def test_dtypes_further_axes_and_pickles():
    options = {"token_fields": {"flag": False, "types": np.int32(0)}, "label_fields": {"top": 0.0, "loss_mask": 0}}
    collator = pickle.loads(pickle.dumps(fm.FlashMaskCollator(pad_to_multiple_of=4, **options)))
    top = np.arange(6, dtype=np.float32).reshape(3, 2)
    sample = {"input_ids": [1, 2, 3], "flag": [1, 0, 1], "types": [1.0, 2.0, 3.0], "top": top, "loss_mask": [0, 1, 0]}
    batch = collator([sample])
    assert [batch[name].dtype for name in ("flag", "types", "top")] == [bool, np.int64, np.float32]
    assert batch["top"].tolist() == [[[2, 3], [0, 0], [0, 0], [0, 0]]]
    assert batch["loss_mask"].tolist() == [[1, 0, 0, 0]]
    assert top.ravel().tolist() == list(range(6))


PAIR = PAIRS[0] | {"types": [[1, 1], [1]], "weights": [[1, 1], [1]]}
NESTED = {"prompt_ids": [1], "types": [[1]], "weights": [[1]]}
ENDLESS = {"prompt_ids": [1], "answer_ids": []}
ENDLESS["answer_ids"].append(ENDLESS)


@pytest.mark.parametrize(
    ("sample", "error", "message"),
    [
        (with_values([1, 2], types=None), ValueError, "types is missing"),
        (with_values([1, 2], weights=[1]), ValueError, r"weights must have.*\[2\], got \[1\]"),
        (with_values([1, 2], weights=0.5), ValueError, r"weights must have.*got \[\]"),
        (with_values([1, 2], weights=["a", "b"]), TypeError, "weights must be"),
        (with_values([1, 2], types=[1, 0.5]), TypeError, "types holds 0.5.*-1.0"),
        (with_values([1, 2], types=[1, np.nan]), TypeError, "types holds nan"),
        (with_values([1, 2], types=[[1], [2]]), ValueError, r"types has values of shape \[1\]"),
        (PAIR | {"weights": None}, ValueError, "weights is missing"),
        (PAIR | {"weights": [1, 1]}, ValueError, "weights must hold one list for each of the 2"),
        (PAIR | {"weights": [[1, 1], [1, 1]]}, ValueError, r"weights\[1\].*\[1\] or \[4\], got \[2\]"),
        (PAIR | {"weights": [[1, 1], [[1]]]}, ValueError, r"weights\[1\] has values of shape"),
        (PAIR | {"types": [[1] * 5, [2] * 4]}, ValueError, r"types\[0\] and types\[1\] differ"),
        (NESTED | {"answer_ids": [PAIR]}, ValueError, r"answer_ids\[0\] must have just"),
        (NESTED | {"answer_ids": [{"prompt_ids": [1]}]}, ValueError, r"answer_ids\[0\] must have just"),
        (NESTED | {"answer_ids": [PAIRS[0] | {"answer_ids": [[]]}]}, ValueError, r"\[0\].answer_ids\[0\] is empty"),
        (ENDLESS, ValueError, "nests more than"),
    ],
)
def test_a_bad_sample_is_named_with_its_field(sample, error, message):
    with pytest.raises(error, match=f"Sample 2 of the batch: .*{message}"):
        collate([[], with_values([1]), sample], **FIELDS)


@pytest.mark.parametrize(
    ("samples", "options", "error", "message"),
    [
        ([], {"token_fields": ["types"]}, TypeError, "token_fields must map"),
        ([], {"label_fields": {"weights": "0"}}, TypeError, r"label_fields\['weights'\] must be a number"),
        ([], {"token_fields": {"position_ids": 0}}, ValueError, "lays out itself"),
        ([], {"token_fields": {"a": 0}, "label_fields": {"a": 0}}, ValueError, "in both"),
        ({"input_ids": [[1], [2]], "a": [[1]]}, {"token_fields": {"a": 0}}, ValueError, "a must have the 2 rows"),
        ([{"prompt_ids": [1], "answer_ids": PAIRS}], {"preference": True}, ValueError, "no further prompt"),
    ],
)
def test_bad_options(samples, options, error, message):
    with pytest.raises(error, match=message):
        collate(samples, **options)
