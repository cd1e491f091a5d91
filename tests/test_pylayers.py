import gc

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.pylayers import IndexFirstAxis, IndexPutFirstAxis
from tests.doubles import fake_ascend

FLOATS = ["float32", "float64", "float16", "bfloat16"]
OTHERS = ["bool", "uint8", "int8", "int16", "int32", "int64", "complex64", "complex128", "float8_e4m3fn"]


def tensor(values, dtype="float32", grad=False):
    result = paddle.to_tensor(np.asarray(values, np.float32)).cast(dtype)
    result.stop_gradient = not grad
    return result


def numbers(value):
    return value.cast("float64").numpy()


@pytest.mark.parametrize("dtype", FLOATS + OTHERS)
def test_every_dtype_moves_both_ways(dtype):
    table = tensor([[1, 0], [0, 1], [1, 1]], dtype)
    taken, placed = fm.index_first_axis(table, [2, 0, 2]), fm.index_put_first_axis(table, [3, 0, 1], 4)
    assert taken.dtype == placed.dtype == table.dtype
    assert str(taken.place) == str(placed.place) == str(table.place)
    assert taken.cast("float32").tolist() == [[1, 1], [1, 0], [1, 1]]
    assert placed.cast("float32").tolist() == [[0, 1], [1, 1], [0, 0], [1, 0]]


@given(st.data(), st.sampled_from(FLOATS), st.lists(st.integers(1, 3), max_size=2), st.booleans())
def test_selection_is_a_product_with_a_one_hot_matrix(data, dtype, inner, repeats):
    rows = data.draw(st.lists(st.integers(0, 6), min_size=1, max_size=7, unique=not repeats))
    rng = np.random.default_rng(rows)
    values, grad = rng.integers(-8, 9, (7, *inner)), rng.integers(-8, 9, (len(rows), *inner))
    one_hot = np.eye(7)[rows]
    table = tensor(values, dtype, grad=True)
    taken = fm.index_first_axis(table, paddle.to_tensor(rows))
    taken.backward(tensor(grad, dtype))
    np.testing.assert_array_equal(numbers(taken), np.tensordot(one_hot, values, 1))
    np.testing.assert_array_equal(numbers(table.grad), np.tensordot(one_hot.T, grad, 1))
    assert table.grad.dtype == table.dtype


@given(st.lists(st.integers(0, 6), min_size=1, unique=True), st.sampled_from(FLOATS), st.sampled_from([(), (2, 3)]))
def test_placing_is_the_transposed_product(rows, dtype, inner):
    rng = np.random.default_rng(rows)
    values, grad = rng.integers(-8, 9, (len(rows), *inner)), rng.integers(-8, 9, (7, *inner))
    one_hot = np.eye(7)[rows]
    source = tensor(values, dtype, grad=True)
    placed = fm.index_put_first_axis(source, paddle.to_tensor(rows, "int32"), 7)
    placed.backward(tensor(grad, dtype))
    np.testing.assert_array_equal(numbers(placed), np.tensordot(one_hot.T, values, 1))
    np.testing.assert_array_equal(numbers(source.grad), np.tensordot(one_hot, grad, 1))


def test_repeats_are_summed_wider_than_half_precision():
    table = tensor([[0]], "bfloat16", grad=True)
    fm.index_first_axis(table, [0] * 1024).backward(tensor(np.ones((1024, 1)), "bfloat16"))
    assert numbers(table.grad).item() == 1024  # A bfloat16 running sum stops at 256.


def test_complex_repeats_are_summed():
    table = paddle.to_tensor(np.zeros((2, 1), np.complex64), stop_gradient=False)
    fm.index_first_axis(table, [1, 1]).backward(paddle.to_tensor(np.array([[1j], [2 + 3j]], np.complex64)))
    assert table.grad.numpy().tolist() == [[0], [2 + 4j]]


def test_large_integers_keep_every_bit():
    table = paddle.to_tensor([[2**62 + 1], [-(2**61) - 1]])
    assert fm.index_put_first_axis(fm.index_first_axis(table, [1, 0]), [2, 0], 3).tolist() == [
        [2**62 + 1],
        [0],
        [-(2**61) - 1],
    ]


def test_padding_is_zero_beside_values_that_are_not_finite():
    assert fm.index_put_first_axis(tensor([[np.inf]]), [1], 3).tolist() == [[0], [np.inf], [0]]


@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x[1:], lambda x: x[::2, 1:3], lambda x: x[:, 2]])
def test_views(view):
    values = np.arange(16).reshape(4, 4)
    np.testing.assert_array_equal(fm.index_first_axis(view(tensor(values)), [1, 0]).numpy(), view(values)[[1, 0]])


def test_a_result_large_enough_for_huge_pages():
    values = np.random.default_rng(0).standard_normal((1100, 1025), np.float32)
    np.testing.assert_array_equal(fm.index_first_axis(tensor(values), np.arange(1100)[::-1]).numpy(), values[::-1])


@fake_ascend.needed
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_only_sound_kernels_run_on_an_npu(dtype):
    table, grad = tensor(np.ones((3, 2)), dtype, grad=True), tensor(np.ones((4, 2)), dtype)
    with fake_ascend.watch() as seen:
        fm.index_put_first_axis(fm.index_first_axis(table, [2, 0, 2]), [3, 0, 1], 4).backward(grad)
    assert seen.kernels and seen.unsound_kernels == []


def test_no_indices():
    assert fm.index_first_axis(tensor([[1, 2]]), []).shape == [0, 2]
    assert fm.index_put_first_axis(tensor(np.zeros((0, 2))), [], 2).tolist() == [[0, 0], [0, 0]]


def test_results_own_their_memory():
    table = tensor([[1], [2]])
    taken = fm.index_first_axis(table, [0, 1])
    taken.add_(tensor([[10], [10]]))
    assert table.tolist() == [[1], [2]]
    del table
    gc.collect()
    assert taken.tolist() == [[11], [12]]


def test_changing_the_indices_before_backward_changes_nothing():
    table, rows = tensor([[1], [2]], grad=True), paddle.to_tensor([0])
    taken = fm.index_first_axis(table, rows)
    rows.add_(paddle.to_tensor([1]))
    taken.sum().backward()
    assert table.grad.tolist() == [[1], [0]]


@pytest.mark.parametrize("wrap", [np.asarray, paddle.to_tensor])
def test_the_layers_can_be_applied_directly(wrap):
    table = tensor([[1], [2]], grad=True)
    IndexPutFirstAxis.apply(IndexFirstAxis.apply(table, wrap([1])), wrap([0]), wrap(2)).sum().backward()
    assert table.grad.tolist() == [[0], [1]]


@pytest.mark.filterwarnings("ignore:.*amp")
def test_mixed_precision_leaves_the_values_alone():
    table = tensor([[1 + 2**-20]])
    with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
        placed = fm.index_put_first_axis(fm.index_first_axis(table, [0]), [1], 2)
    assert placed.tolist() == [[0], [1 + 2**-20]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: fm.index_first_axis(x, [2]), ValueError, r"indices must lie in 0\.\.1, got 2"),
        (lambda x: fm.index_first_axis(x, [-1]), ValueError, "indices.*got -1"),
        (lambda x: fm.index_first_axis(x, [[0]]), ValueError, "indices.*shape"),
        (lambda x: fm.index_first_axis(x, [0.5]), TypeError, "indices must hold integers"),
        (lambda x: fm.index_first_axis(x, None), TypeError, "indices"),
        (lambda x: fm.index_first_axis(x.numpy(), [0]), TypeError, "input must be a paddle.Tensor"),
        (lambda x: fm.index_first_axis(x.sum(), [0]), ValueError, "input must have 1 or more axes"),
        (lambda x: fm.index_put_first_axis(x, [0, 3], 3), ValueError, r"0\.\.2, got 3"),
        (lambda x: fm.index_put_first_axis(x, [1, 1], 3), ValueError, "1 is repeated"),
        (lambda x: fm.index_put_first_axis(x, [0], 3), ValueError, "each of the 2 values, got 1"),
        (lambda x: fm.index_put_first_axis(x, [0, 1], 2.0), TypeError, "first_axis_dim"),
        (lambda x: fm.index_put_first_axis(x, [0, 1], 2**40), ValueError, "first_axis_dim"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(tensor([[1], [2]]))
