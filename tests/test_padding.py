from itertools import accumulate

import numpy as np
import paddle
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import paddle_flashmask_npu as fm

IDS = [[1, 2, 3, 0], [4, 5, 0, 0]]
ENDS = "attn_mask_startend_row_indices"
prepare = fm.prepare_flashmask_inputs


def plain(result):
    return {key: value.tolist() if isinstance(value, paddle.Tensor) else value for key, value in result.items()}


@pytest.mark.parametrize("wrap", [list, np.array, paddle.to_tensor, lambda ids: np.array(ids, np.uint16)])
def test_the_seven_keys(wrap):
    assert plain(prepare(wrap(IDS))) == {
        "input_ids": [[1, 2, 3, 4, 5]],
        "position_ids": [[0, 1, 2, 0, 1]],
        ENDS: [[3, 3, 3, 5, 5]],
        "input_ids_rmpad_rolled": [[2, 3, 4, 5, 1]],
        "indices": [0, 1, 2, 4, 5],
        "pad_size": 0,
        "raw_input_shape": [2, 4],
    }


def test_the_tail_labels_and_lengths():
    assert plain(prepare(IDS, sequence_parallel=True, sp_size=4, labels=IDS, return_lengths=True)) == {
        "input_ids": [[1, 2, 3, 4, 5, 0, 0, 0]],
        "position_ids": [[0, 1, 2, 0, 1, 0, 1, 2]],
        ENDS: [[3, 3, 3, 5, 5, 0, 0, 0]],
        "input_ids_rmpad_rolled": [[2, 3, 4, 5, 1, -100, -100, -100]],
        "indices": [0, 1, 2, 4, 5],
        "pad_size": 3,
        "raw_input_shape": [2, 4],
        "shift_labels": [[2, 3, -100, 5, -100, -100, -100, -100]],
        "cu_seqlens": [0, 3, 5],
        "max_seqlen": 3,
    }


@pytest.mark.parametrize("dtype", [paddle.int32, paddle.int64])
def test_dtypes_and_places(dtype):
    ids = paddle.to_tensor(IDS, dtype)
    result = prepare(ids, ids, 0, True, 4, labels=ids, return_lengths=True)
    expected = dict.fromkeys(["input_ids", "position_ids", "input_ids_rmpad_rolled", "shift_labels"], dtype)
    for key, wanted in (expected | {ENDS: paddle.int32, "indices": paddle.int64}).items():
        assert (result[key].dtype, str(result[key].place)) == (wanted, str(ids.place))
    assert result["cu_seqlens"].dtype == paddle.int32
    assert result["cu_seqlens"].place.is_cpu_place()
    assert str(prepare(IDS)["input_ids"].place) == str(ids.place)


def test_results_share_no_memory_with_the_input_or_each_other():
    ids = paddle.to_tensor([[1, 2]])
    result = prepare(ids, ids, labels=ids, return_lengths=True)
    pointers = [value.data_ptr() for value in [ids, *result.values()] if isinstance(value, paddle.Tensor)]
    assert len(set(pointers)) == len(pointers)


def documents_by_loop(mask, positions):
    """The (row, column) places of each document."""
    documents = []
    for row, numbers in enumerate(mask):
        documents.append([])
        for column in np.flatnonzero(numbers):
            restarts = positions is not None and positions[row, column] == 0
            if documents[-1] and (restarts or mask[documents[-1][-1]] != numbers[column]):
                documents.append([])
            documents[-1].append((row, column))
    return documents


def random_mask(rng):
    shape = rng.integers(1, 5), rng.integers(1, 10)
    return (1 + (rng.random(shape) < 0.2).cumsum(1)) * (rng.random(shape) < rng.uniform(0.2, 1.5))


@given(st.integers(0, 2**32), st.booleans(), st.integers(1, 5))
def test_any_batch_matches_a_loop_over_its_tokens(seed, with_positions, ranks):
    rng = np.random.default_rng(seed)
    mask = random_mask(rng)
    assume(mask.any())
    ids, labels = rng.integers(0, 9, mask.shape), rng.choice([-100, 5, 6, 7], mask.shape)
    positions = rng.integers(0, 5, mask.shape) if with_positions else None
    result = plain(prepare(ids, positions, 7, True, ranks, attention_mask=mask, labels=labels, return_lengths=True))

    documents = documents_by_loop(mask, positions)
    places = [place for document in documents for place in document]
    bounds = [0, *accumulate(map(len, documents))]
    tail = -len(places) % ranks
    counted = [rank for document in documents for rank in range(len(document))]
    following = [[*(labels[place] for place in document[1:]), -100] for document in documents if document]
    assert result == {
        "input_ids": [[ids[place] for place in places] + [7] * tail],
        "position_ids": [([positions[place] for place in places] if with_positions else counted) + list(range(tail))],
        ENDS: [[end for document, end in zip(documents, bounds[1:], strict=True) for _ in document] + [0] * tail],
        "input_ids_rmpad_rolled": [[ids[place] for place in places[1:] + places[:1]] + [-100] * tail],
        "indices": [row * mask.shape[1] + column for row, column in places],
        "pad_size": tail,
        "raw_input_shape": list(mask.shape),
        "shift_labels": [[label for document in following for label in document] + [-100] * tail],
        "cu_seqlens": bounds,
        "max_seqlen": max(map(len, documents)),
    }


@pytest.mark.filterwarnings("error")
def test_left_padding_empty_rows_and_shared_positions():
    result = plain(prepare([[9, 9, 9], [9, 1, 2], [3, 9, 9]], [[0, 1, 2]], 9, return_lengths=True))
    assert (result["input_ids"], result["position_ids"]) == ([[1, 2, 3]], [[1, 2, 0]])
    assert (result[ENDS], result["cu_seqlens"]) == ([[2, 2, 3]], [0, 0, 2, 3])


def test_a_pad_id_between_real_tokens_warns():
    with pytest.warns(UserWarning, match="Row 1.*attention_mask") as caught:
        result = prepare([[1, 2, 2, 2, 2], [7, 2, 8, 2, 2]], pad_token_id=2)
    assert result["input_ids"].tolist() == [[1, 7, 8]]
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
def test_the_mask_alone_says_what_is_real():
    assert prepare([[7, 2, 8, 2, 5]], None, 2, attention_mask=[[1, 1, 1, 1, 0]])["input_ids"].tolist() == [[7, 2, 8, 2]]


def test_vision_language_positions_keep_their_form_and_mark_no_documents():
    positions = np.array([[[0, 0, 1, 9], [0, 0, 9, 9]], [[0, 1, 2, 9], [0, 3, 9, 9]], [[0, 4, 0, 9], [0, 5, 9, 9]]])
    packed = np.array([[[0, 0, 1, 0, 0, 0, 1]], [[0, 1, 2, 0, 3, 0, 1]], [[0, 4, 0, 0, 5, 0, 1]]])
    for axes in [(0, 1, 2), (1, 2, 0)]:
        result = prepare(IDS, positions.transpose(axes), 0, True, 7)
        assert result["position_ids"].tolist() == packed.transpose(axes).tolist()
        assert result[ENDS].tolist() == [[3, 3, 3, 5, 5, 0, 0]]
        short = packed[..., :5].transpose(axes)
        assert fm.sequence_parallel_pad_inputs([[1] * 5], short, 7)[1].tolist() == packed.transpose(axes).tolist()


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_as_a_data_loaders_collate_function(workers):
    loader = paddle.io.DataLoader(IDS * 30, batch_size=2, collate_fn=prepare, num_workers=workers)
    assert [plain(batch) for batch in loader] == [plain(prepare(IDS))] * 30


@pytest.mark.slow
def test_unpadded_tokens_can_leave_a_worker():
    def unpad(rows):
        return fm.unpad_input(paddle.to_tensor(rows), np.array(rows) > 0)[0]

    loader = paddle.io.DataLoader(IDS * 30, batch_size=2, collate_fn=unpad, num_workers=1)
    assert [tokens.tolist() for tokens in loader] == [[1, 2, 3, 4, 5]] * 30


@given(st.integers(0, 2**32), st.sampled_from(["float32", "float16", "bfloat16"]), st.integers(0, 2))
def test_unpad_then_pad_zeroes_the_padding_both_ways(seed, dtype, tail):
    rng = np.random.default_rng(seed)
    mask = random_mask(rng)
    assume(mask.any())
    values, grad = rng.integers(1, 99, (2, *mask.shape, 2, 3)).astype(np.float32)
    states = paddle.to_tensor(values, stop_gradient=False)
    tokens, indices, cu_seqlens, longest = fm.unpad_input(states.cast(dtype), paddle.to_tensor(mask))
    lengths = [len(document) for document in documents_by_loop(mask, None)]
    assert (cu_seqlens.tolist(), cu_seqlens.dtype, longest) == ([0, *accumulate(lengths)], paddle.int32, max(lengths))
    np.testing.assert_array_equal(tokens.cast("float32").numpy(), values[mask > 0])

    with_tail = fm.index_first_axis(tokens, [*range(len(tokens)), *[0] * tail])
    padded = fm.pad_input(with_tail, indices, *mask.shape).cast("float32")
    padded.backward(paddle.to_tensor(grad))
    real = (mask > 0)[..., None, None]
    np.testing.assert_array_equal(padded.numpy(), values * real)
    np.testing.assert_array_equal(states.grad.numpy(), grad * real)


def test_unpad_takes_a_boolean_mask_and_states_with_no_further_axis():
    ids = paddle.to_tensor(IDS)
    tokens, indices, cu_seqlens, longest = fm.unpad_input(ids, ids > 0)
    assert (tokens.tolist(), indices.tolist(), cu_seqlens.tolist(), longest) == (
        [1, 2, 3, 4, 5],
        [0, 1, 2, 4, 5],
        [0, 3, 5],
        3,
    )
    assert fm.pad_input(tokens, indices, 2, 4).tolist() == IDS


@pytest.mark.parametrize("dtype", [paddle.int32, paddle.int64])
def test_sequence_parallel_tail(dtype):
    ids, positions = paddle.to_tensor([[4, 5, 6]], dtype), paddle.to_tensor([[0, 1, 0]], dtype)
    padded_ids, padded_positions, size = fm.sequence_parallel_pad_inputs(ids, positions, 5, 9)
    assert (padded_ids.tolist(), padded_positions.tolist(), size) == ([[4, 5, 6, 9, 9]], [[0, 1, 0, 0, 1]], 2)
    assert padded_ids.dtype == padded_positions.dtype == dtype


@pytest.mark.parametrize(("ranks", "size"), [(-1, 0), (1, 0), (4, 0), (3, 2)])
def test_sequence_parallel_tail_of_several_rows(ranks, size):
    ids, positions, pad_size = fm.sequence_parallel_pad_inputs(IDS, sp_size=ranks, pad_value=-100)
    assert (ids.tolist(), positions, pad_size) == ([row + [-100] * size for row in IDS], None, size)


@pytest.mark.parametrize(
    ("positions", "bounds", "longest"),
    [([5, 6, 0, 1, 2], [0, 2, 5], 3), ([[0, 1, 0], [1, 2, 3]], [0, 2, 3, 6], 3), ([0, 0], [0, 1, 2], 1)],
)
def test_cu_seqlens_from_position_ids(positions, bounds, longest):
    cu_seqlens, max_seqlen = fm.cu_seqlens_from_position_ids(paddle.to_tensor(positions))
    assert (cu_seqlens.tolist(), cu_seqlens.dtype, max_seqlen) == (bounds, paddle.int32, longest)
    assert cu_seqlens.place.is_cpu_place()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: prepare([[0, 0]]), ValueError, "no real token.*pad_token_id"),
        (lambda: prepare([[]]), ValueError, r"no real token.*\[1, 0\]"),
        (lambda: prepare(IDS, attention_mask=np.zeros((2, 4), int)), ValueError, "no real token.*attention_mask"),
        (lambda: prepare([1, 2]), ValueError, r"input_ids must have shape \[batch, length\], got \[2\]"),
        (lambda: prepare([[1, 2], [3]]), ValueError, "input_ids.*equal lengths"),
        (lambda: prepare([[1.5]]), TypeError, "input_ids must hold integers"),
        (lambda: prepare(paddle.to_tensor([[1.0]]).cast("bfloat16")), TypeError, "input_ids must hold integers"),
        (lambda: prepare(np.broadcast_to(1, (1, 2**40))), ValueError, "limit is 16777216"),
        (lambda: prepare(np.broadcast_to(1, (3, 2**23))), ValueError, "25165824 real tokens"),
        (lambda: prepare(IDS, [[0, 1]]), ValueError, r"position_ids.*\[2, 4\].*got \[1, 2\]"),
        (lambda: prepare(np.ones((3, 3), int), np.ones((3, 3, 3), int)), ValueError, "could be"),
        (lambda: prepare(IDS, labels=IDS[:1]), ValueError, r"labels.*\[2, 4\], got \[1, 4\]"),
        (lambda: prepare(IDS, attention_mask=[[1]]), ValueError, r"attention_mask.*\[2, 4\], got \[1, 1\]"),
        (lambda: prepare([[1]], attention_mask=[[1.0]]), TypeError, "attention_mask must be boolean or integer"),
        (lambda: prepare([[1, 1]], attention_mask=[[0, -9]]), ValueError, "attention_mask.*got -9"),
        (lambda: prepare([[1, 1, 1]], attention_mask=[[1, 2, 1]]), ValueError, "row 0 as document 1"),
        (lambda: prepare(IDS, pad_token_id=None), TypeError, "pad_token_id"),
        (lambda: prepare(IDS, sequence_parallel=4), TypeError, "sequence_parallel"),
        (lambda: prepare(IDS, sequence_parallel=True, sp_size=2**40), ValueError, "sp_size"),
        (lambda: fm.unpad_input(paddle.ones([4]), [1] * 4), ValueError, "hidden_states must have 2 or more axes"),
        (lambda: fm.unpad_input(paddle.ones([1, 2, 3]), [[0, 0]]), ValueError, "no real token"),
        (lambda: fm.pad_input(paddle.ones([1, 2, 3]), [0, 1], 1, 2), ValueError, "squeeze"),
        (lambda: fm.pad_input(paddle.ones([1, 3]), [4], 2, 2), ValueError, r"indices must lie in 0\.\.3"),
        (lambda: fm.pad_input(paddle.ones([1, 3]), [0], 2**20, 2**20), ValueError, "batch"),
        (lambda: fm.sequence_parallel_pad_inputs(IDS, IDS, 2), ValueError, r"got \[2, 4\] and \[2, 4\]"),
        (lambda: fm.sequence_parallel_pad_inputs([1, 2]), ValueError, "input_ids_rmpad"),
        (lambda: fm.cu_seqlens_from_position_ids([]), ValueError, "position_ids"),
        (lambda: fm.cu_seqlens_from_position_ids(np.zeros((3, 1, 2), int)), ValueError, "vision-language"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_tokenizer_without_a_pad_id_needs_a_mask():
    batch = fm.prepare_flashmask_inputs([[0, 2, 9]], pad_token_id=None, attention_mask=[[1, 1, 0]])
    assert batch["input_ids"].tolist() == [[0, 2]]
    with pytest.raises(TypeError, match="pad_token_id"):
        fm.prepare_flashmask_inputs([[0, 2, 9]], pad_token_id=None)
