"""`pack_stream` loses and repeats nothing, fills its rows, and holds only its buffer."""

import weakref
from itertools import count, islice

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paddle_flashmask_npu as fm

from .test_collator import PAIRS, collate


def numbered(lengths):
    """Samples whose tokens are all different."""
    tokens = count(1)
    return [list(islice(tokens, length)) for length in lengths]


@given(
    st.lists(st.integers(0, 30), max_size=40),
    st.integers(1, 20),
    st.integers(1, 12),
    st.sampled_from(["split", "truncate"]),
)
def test_every_token_comes_out_once(lengths, capacity, buffer_size, too_long):
    samples = numbered(lengths)
    rows = list(fm.pack_stream(iter(samples), capacity, buffer_size=buffer_size, too_long=too_long))
    expected = [
        sample[start : start + capacity]
        for sample in samples
        for start in range(0, len(sample), capacity)
        if too_long == "split" or start == 0
    ]
    assert sorted(list(piece) for row in rows for piece in row) == expected
    assert all(0 < sum(map(len, row)) <= capacity for row in rows)


@pytest.mark.parametrize("too_long", ["split", "truncate"])
def test_rows_are_99_percent_full(too_long):
    lengths = np.random.default_rng(0).lognormal(6, 1.1, 5000).astype(int)
    rows = list(fm.pack_stream((np.ones(length, np.int64) for length in lengths), 4096, too_long=too_long))
    assert sum(len(sample) for row in rows for sample in row) >= 0.99 * 4096 * len(rows)


def test_an_endless_stream_holds_only_its_buffer_and_no_sample_waits_for_long():
    alive = weakref.WeakValueDictionary()
    rng = np.random.default_rng(0)

    def samples():
        for number in count():
            # A 7 fits beside no other length, so a packer that sought only full rows would never give it out.
            alive[number] = sample = np.full(7 if number == 0 else rng.choice([4, 6]), number)
            yield sample

    rows = fm.pack_stream(samples(), 10, buffer_size=20)
    assert not alive
    waiting_since = {}
    for step, row in enumerate(islice(rows, 500)):
        assert len(alive) <= 20 + 2  # The loop still holds the row before.
        waiting_since = {number: waiting_since.get(number, step) for number in alive}
        assert step - min(waiting_since.values()) <= 20
        assert step or row[0][0] == 0


def test_a_sample_counts_for_the_tokens_that_it_takes_up():
    nested = {"prompt_ids": [1, 2], "answer_ids": [PAIRS[0], [9]]}
    padded = {"input_ids": [0, 0, 0, 1, 2], "attention_mask": [0, 0, 0, 1, 1]}
    dense = {"input_ids": [1, 2, 0], "attention_mask": np.pad(np.tri(2), (0, 1))[None]}
    for sample in (*PAIRS, nested, padded, dense, paddle.to_tensor([1, 2, 3])):
        length = len(collate([sample])["input_ids"][0])
        ((only,),) = fm.pack_stream([sample], length)
        assert only is sample
        with pytest.raises(ValueError, match=f"Sample 1 of the stream: it has {length} tokens"):
            list(fm.pack_stream([[1], sample], length - 1))


def test_a_padded_sample_is_cut_by_its_real_tokens():
    sample = {"input_ids": [0, 1, 2, 3, 4, 5, 0, 0], "attention_mask": [0, 1, 1, 1, 1, 1, 0, 0]}
    rows = fm.pack_stream([sample, [6]], 2, too_long="split")
    assert [collate(row)["input_ids"] for row in rows] == [[[1, 2]], [[3, 4]], [[5, 6]]]


def test_the_collator_joins_a_batch_of_rows():
    samples = [[1, 2], {"input_ids": [3]}, np.array([4, 5]), PAIRS[0], (6,)]
    assert collate([samples[:1], samples[1:2], samples[2:4], samples[4]]) == collate(samples)


def test_a_tuple_of_ids_and_labels_is_not_taken_for_a_row():
    dataset = paddle.io.TensorDataset([paddle.to_tensor([[1, 2, 3]]), paddle.to_tensor([[-100, 2, 3]])])
    with pytest.raises(TypeError, match="Item 0 of the batch is a tuple"):
        collate([dataset[0]])
    assert collate([({"input_ids": [1, 2]}, {"input_ids": [3]})]) == collate([[1, 2], [3]])


class Rows(paddle.io.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        worker = paddle.io.get_worker_info()
        return fm.pack_stream(islice(self.samples, worker.id, None, worker.num_workers), 32, buffer_size=8)


@pytest.mark.slow
def test_in_data_loader_workers():
    samples = numbered(np.random.default_rng(0).integers(1, 20, 50))
    loader = paddle.io.DataLoader(Rows(samples), batch_size=1, collate_fn=fm.FlashMaskCollator(), num_workers=2)
    tokens = [token for batch in loader for token in batch["input_ids"].tolist()[0]]
    assert sorted(tokens) == [token for sample in samples for token in sample]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"capacity": 0}, ValueError, "capacity"),
        ({"buffer_size": 0}, ValueError, "buffer_size"),
        ({"too_long": "drop"}, ValueError, "too_long"),
        ({"samples": 3}, TypeError, "iterable of samples"),
        ({"samples": {"input_ids": [1]}}, TypeError, "iterable of samples"),
    ],
)
def test_bad_arguments_are_refused_before_any_sample_is_read(arguments, error, message):
    with pytest.raises(error, match=message):
        fm.pack_stream(**{"samples": [], "capacity": 4} | arguments)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"text": "x"}, r"either input_ids.*\['text'\]"),
        ("text", "input_ids must be a flat list"),
        (7, "input_ids must be a flat list"),
        ({"input_ids": [[1, 2]]}, "input_ids must be a flat list"),
        ({"input_ids": [1, 2], "attention_mask": [1]}, "attention_mask"),
        (PAIRS[0], "prompt_ids can't be cut"),
        ({"input_ids": [1] * 5, "pixel_values": [[1.0]]}, "pixel_values can't be cut"),
    ],
)
def test_a_bad_sample_is_named(sample, message):
    with pytest.raises(ValueError, match=f"Sample 1 of the stream.*{message}"):
        list(fm.pack_stream([[1], sample], 4, too_long="split"))


@pytest.mark.parametrize("too_long", ["split", "truncate"])
def test_a_field_that_fits_only_a_piece_is_refused(too_long):
    sample = {"input_ids": [1, 2, 3, 4, 5, 6], "advantages": [0.1, 0.2, 0.3]}  # Only the answer has values.
    sampler = fm.PackedBatchSampler([6], capacity=3, too_long=too_long)
    collator = fm.FlashMaskCollator(label_fields={"advantages": 0.0})
    for row in (*fm.pack_stream([sample], 3, too_long=too_long), [sampler.cut([sample])[0]]):
        with pytest.raises(ValueError, match="advantages must have one value for each token of the whole sample"):
            collator(row)


@pytest.mark.parametrize("ids", [[0, 0], np.zeros(2, np.int64)])
@pytest.mark.parametrize("name", [None, "input_ids", "prompt_ids"])
def test_a_stream_that_refills_one_object_is_refused(name, ids):
    sample = {None: ids, "input_ids": {name: ids}, "prompt_ids": {name: ids, "answer_ids": [[9]]}}[name]

    def samples():
        for token in (1, 2, 3):
            ids[:] = [token, token]
            yield sample

    with pytest.raises(ValueError, match="yield a new dictionary and new ids"):
        list(fm.pack_stream(samples(), 4))
    assert len(list(fm.pack_stream([sample] * 4, 4))) == 2  # An unchanged sample may come many times.
