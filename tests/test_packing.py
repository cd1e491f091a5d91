from collections import Counter

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paddle_flashmask_npu as fm

LENGTHS = np.random.default_rng(0).integers(1, 40, 200)


def flat(rows):
    return [number for row in rows for number in row]


@given(st.lists(st.integers(0, 50), max_size=60), st.integers(50, 130))
def test_every_document_is_placed_once_and_no_row_overflows(lengths, capacity):
    rows = fm.pack_documents(lengths, capacity)
    assert sorted(flat(rows)) == list(range(len(lengths)))
    assert all(row and sum(lengths[number] for number in row) <= capacity for row in rows)


@pytest.mark.parametrize(
    ("draw", "capacity"),
    [
        (lambda rng: rng.lognormal(7.5, 1.3, 3000).clip(16, 32768), 32768),
        (lambda rng: rng.lognormal(6, 0.6, 3000).clip(16, 2048), 2048),
        (lambda rng: rng.uniform(400, 1200, 3000), 4096),  # Longest-first alone fills 98% of these,
        (lambda rng: rng.uniform(20000, 60000, 3000), 131072),  # and 96% of these.
    ],
)
def test_rows_are_99_percent_full(draw, capacity):
    lengths = draw(np.random.default_rng(1)).astype(int)
    assert lengths.sum() >= 0.99 * capacity * len(fm.pack_documents(lengths, capacity))


def test_long_documents():
    assert fm.pack_documents([3, 25, 7], 10, too_long="truncate") == [[1], [2, 0]]
    assert fm.pack_documents([5, 25, 20], 10, too_long="split") == [[1], [2], [1], [2], [0, 1]]


@given(st.lists(st.integers(1, 45), min_size=1, max_size=20))
def test_a_split_documents_pieces_come_in_order(lengths):
    left = list(lengths)
    for row in fm.pack_documents(lengths, 10, too_long="split"):
        pieces = [min(left[number], 10) for number in row]
        assert min(pieces) > 0 and sum(pieces) <= 10
        for number, piece in zip(row, pieces, strict=True):
            left[number] -= piece
    assert not any(left)


@given(st.lists(st.integers(0, 20), min_size=1, max_size=40).filter(any), st.integers(1, 7), st.integers(0, 3))
def test_ranks_share_an_epoch_in_equal_steps(lengths, ranks, epoch):
    samplers = [fm.PackedBatchSampler(lengths, 30, num_replicas=ranks, rank=rank) for rank in range(ranks)]
    steps = len(samplers[0])
    rows = []
    for sampler in samplers:
        sampler.set_epoch(epoch)
        assert len(list(sampler)) == len(sampler) == steps
        rows += sampler
    assert all(0 < sum(lengths[number] for number in row) <= 30 for row in rows)
    seen = Counter(flat(rows))
    assert sorted(seen) == list(range(len(lengths)))
    assert max(seen.values()) == 1 or np.count_nonzero(lengths) < len(rows)


def test_drop_last_leaves_out_other_rows_in_each_epoch():
    samplers = [fm.PackedBatchSampler([10] * 11, 10, num_replicas=4, rank=rank, drop_last=True) for rank in range(4)]
    epochs = []
    for epoch in range(2):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        epochs.append({number for sampler in samplers for number in flat(sampler)})
    assert [len(seen) for seen in epochs] == [8, 8]
    assert epochs[0] != epochs[1]


def epoch_of(epoch, step=0, **options):
    sampler = fm.PackedBatchSampler(LENGTHS, 100, **options)
    sampler.set_epoch(epoch, step=step)
    return list(sampler)


def test_the_seed_and_the_epoch_alone_decide_the_order():
    assert epoch_of(1, seed=5) == epoch_of(1, seed=5) != epoch_of(1, seed=6)
    assert sorted(epoch_of(0)) != sorted(epoch_of(1))  # Documents meet other neighbours, too.
    assert epoch_of(0, shuffle=False) == epoch_of(1, shuffle=False) == fm.pack_documents(LENGTHS, 100)


def test_resuming_gives_the_rest_of_the_epoch():
    assert epoch_of(2, step=7, num_replicas=3, rank=1) == epoch_of(2, num_replicas=3, rank=1)[7:]


@pytest.mark.parametrize(
    ("too_long", "expected"),
    [("split", [[1, 2, 3, 4], [5, 6, 7, 8], [20, 21, 9]]), ("truncate", [[1, 2, 3, 4], [20, 21]])],
)
def test_long_documents_load_in_pieces(too_long, expected):
    sampler = fm.PackedBatchSampler([9, 2], 4, shuffle=False, too_long=too_long)
    dataset = sampler.cut([list(range(1, 10)), [20, 21]])
    loader = paddle.io.DataLoader(dataset, batch_sampler=sampler, collate_fn=fm.FlashMaskCollator())
    assert [batch["input_ids"][0].tolist() for batch in loader] == expected


def test_a_cut_keeps_labels_positions_and_the_prompt_in_step():
    sample = {"input_ids": range(9), "labels": range(1, 10), "position_ids": [*range(7), 0, 1]}
    plain = fm.PackedBatchSampler([9], 3, too_long="split").cut([sample])
    assert [plain[piece]["position_ids"].tolist() for piece in range(3)] == [[0, 1, 2], [0, 1, 2], [0, 0, 1]]
    prompted = fm.PackedBatchSampler([9], 3, too_long="split").cut(
        [sample | {"prompt_length": 5, "position_ids": None}]
    )
    batch = fm.FlashMaskCollator(shift_labels=False)([prompted[piece] for piece in range(3)])
    assert batch["labels"].tolist() == [[-100, -100, -100, -100, 5, 6, 7, 8, 9]]


def cut_first(sample):
    return fm.PackedBatchSampler([3], 2, too_long="split").cut([sample])[0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fm.pack_documents([3, 11], 10), ValueError, "document 1 with 11 tokens.*too_long='split'"),
        (lambda: fm.pack_documents([-1], 10), ValueError, "lengths.*got -1"),
        (lambda: fm.pack_documents([1.5], 10), TypeError, "lengths"),
        (lambda: fm.pack_documents([[1]], 10), ValueError, "lengths"),
        (lambda: fm.pack_documents([1], 0), ValueError, "capacity"),
        (lambda: fm.pack_documents([1], 2**24 + 1), ValueError, "capacity"),
        (lambda: fm.pack_documents([1], 2, too_long="drop"), ValueError, "too_long.*'drop'"),
        (lambda: fm.pack_documents([2**40], 1, too_long="split"), ValueError, "extra pieces"),
        (lambda: fm.PackedBatchSampler([0], 2), ValueError, "at least one document"),
        (lambda: fm.PackedBatchSampler([1], 2, num_replicas=2, rank=2), ValueError, "rank"),
        (lambda: fm.PackedBatchSampler([1], 2, num_replicas=2, drop_last=True), ValueError, "no step"),
        (lambda: fm.PackedBatchSampler([1], 2, seed=-1), ValueError, "seed"),
        (lambda: fm.PackedBatchSampler([1], 2).set_epoch(0, step=2), ValueError, "step"),
        (lambda: fm.PackedBatchSampler([1], 2).cut([]), ValueError, "dataset has 0 samples"),
        (lambda: cut_first([1, 2, 3, 4]), ValueError, r"input_ids.*\[3\], got \[4\]"),
        (lambda: cut_first({"input_ids": [1, 2, 3], "pixel_values": [0.5]}), ValueError, "pixel_values can't be cut"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
