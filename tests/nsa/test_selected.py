import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle.distributed.fleet.utils import recompute

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.backends.portable import nsa as portable

from ..harness import DTYPES, to_numpy
from .harness import MAY_LACK_AN_NSA_KERNEL, NAMES, Case, random_case

pytestmark = MAY_LACK_AN_NSA_KERNEL


def check_random_case(backend, data, longest):
    draw, length = data.draw, st.integers(0, longest)
    kv_heads, dim = draw(st.integers(1, 3)), st.sampled_from([1, 7, 16, 40])
    case = random_case(
        draw(st.lists(st.tuples(length, length) | length.map(lambda n: (n, n)), min_size=1, max_size=3)),
        block_size=draw(st.sampled_from([1, 3, 16, 25, 64, 500])),
        count=draw(st.integers(1, 6)),
        seed=draw(st.integers(0, 2**16)),
        heads=kv_heads * draw(st.sampled_from([1, 2, 5, 16])),
        kv_heads=kv_heads,
        dims=(draw(dim), draw(dim)),
        dtype=draw(st.sampled_from(DTYPES)),
        unused=draw(st.sampled_from([0, 0.3])),
        tails=(draw(st.integers(1, 3)), draw(st.integers(1, 3))) if draw(st.booleans()) else (0, 0),
    )
    if case.inputs[0].shape[0] and case.inputs[1].shape[0]:
        align = draw(st.sampled_from(["bottom_right", "top_left"]))
        case.check(causal=draw(st.booleans()), align=align, validate=draw(st.booleans()), backend=backend)


@settings(max_examples=25)
@given(st.data())
def test_random_cases(backend, data):
    check_random_case(backend, data, longest=50)


@pytest.mark.slow
@settings(max_examples=50)
@given(st.data())
def test_longer_random_cases(backend, data):
    check_random_case(backend, data, longest=150)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
def test_dims_192_and_128_with_unused_slots_and_a_short_last_block(backend, dtype, align):
    case = random_case([(20, 70), (30, 21)], 16, 3, dims=(192, 128), dtype=dtype)
    assert (case.lists == -1).any() and (case.lists == 70 // 16).any()
    case.check(align=align, backend=backend)


@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
def test_one_bfloat16_query_on_1024_keys(backend, align):
    case = random_case([(1, 1024)], 64, 16, heads=1, kv_heads=1, dims=(192, 192), dtype="bfloat16", unused=0)
    options = {"softmax_scale": 0.01, "align": align, "backend": backend}
    case.check(**options)
    actual, expected = case.run(**options), case.expected(**options)
    for name in NAMES:
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=0.004, err_msg=name)


@pytest.mark.parametrize(
    ("lists", "options", "means"),
    [
        ([[0, -1], [1, 2]], {"causal": False}, [1.5, 4]),
        ([[2, 1], [2, 0]], {}, [3.5, 8 / 3]),
        ([[1, 0], [-1, 0]], {"align": "top_left"}, [1, 1.5]),
        ([[2, -1], [-1, -1]], {}, [0, 0]),
    ],
)
def test_an_output_is_the_mean_of_the_visible_values(backend, lists, options, means):
    value = paddle.to_tensor([1.0, 2, 3, 4, 5]).reshape([5, 1, 1])
    lists, bounds = np.array(lists)[:, None], ([0, 2], [0, 5])
    out = fm.nsa_selected_attention(
        value[:2] * 0, value * 0, value, lists, *bounds, block_size=2, backend=backend, **options
    )
    np.testing.assert_allclose(out.numpy().ravel(), means, rtol=1e-6)


@pytest.mark.parametrize("cells", [1, 2**10])
def test_portable_steps_can_cut_lists_and_blocks(monkeypatch, cells):
    monkeypatch.setattr(portable, "MAX_STEP_NUMBERS", cells)
    random_case([(4, 30)], 12, 3, heads=12, kv_heads=1, dims=(2, 3)).check(backend="portable")


def test_portable_work_follows_the_blocks_and_not_the_length(monkeypatch):
    gathered, gather = [], paddle.gather
    monkeypatch.setattr(paddle, "gather", lambda x, index, axis: gathered.append(len(index)) or gather(x, index, axis))
    monkeypatch.setattr(portable, "MAX_STEP_NUMBERS", 2**14)
    totals = []
    for keys in (64, 2048):
        gathered.clear()
        random_case([(128, keys)], 16, 4, heads=2, kv_heads=1, dims=(4, 4)).run(backend="portable")
        assert max(gathered) * 4 <= 2**14
        totals.append(sum(gathered))
    assert totals[0] == totals[1]


@pytest.mark.parametrize("wild", [-2, -(2**31), 4, 2**26, 2**31 - 1, 2**32, -(2**40)])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_without_validation_a_block_out_of_range_is_unused(backend, wild, as_tensor):
    case = random_case([(9, 200), (9, 250)], 64, 3, unused=0.4)
    lists = np.where(case.lists < 0, wild, case.lists.astype(np.int64))
    lists = lists.astype(np.int32) if -(2**31) <= wild < 2**31 else lists
    case.lists = paddle.to_tensor(lists) if as_tensor else lists
    case.check(validate=False, backend=backend)


def test_without_validation_a_repeated_block_harms_no_other_sequence(backend):
    case = random_case([(5, 40), (9, 9)], 8, 4)
    before = case.run(backend=backend)
    case.lists[:5] = 2
    after = case.run(validate=False, backend=backend)
    for name, first in {"out": 5, "query": 5, "key": 40, "value": 40}.items():
        assert np.isfinite(after[name]).all()
        np.testing.assert_allclose(after[name][first:], before[name][first:], atol=1e-6, err_msg=name)


@pytest.mark.parametrize("extreme", [1e30, np.inf, np.nan])
def test_hidden_keys_have_no_effect(backend, extreme):
    case = random_case([(10, 24), (6, 6)], 4, 2, tails=(0, 2))
    case.lists[:10][case.lists[:10] == 1] = -1
    options = {"align": "top_left", "backend": backend}
    before = case.run(**options)
    hidden = np.isin(np.arange(32), [*range(4, 8), *range(10, 24), 30, 31])[:, None, None]
    case.inputs[1:] = (
        paddle.to_tensor(np.where(hidden, np.float32(extreme), x.numpy()), stop_gradient=False) for x in case.inputs[1:]
    )
    np.testing.assert_equal(case.run(**options), before)


@pytest.mark.parametrize("extreme", [np.inf, np.nan])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("empty_rows", [[], [3]], ids=str)
def test_a_row_that_sees_nothing_gives_zero_whatever_it_holds(backend, extreme, dtype, empty_rows):
    """Rows 32 and 33 lie past the last sequence. Without empty lists, Ascend's operator takes the bfloat16 call."""
    case = random_case([(32, 32)], 16, 2, dtype=dtype, unused=0, tails=(2, 2))
    case.lists[empty_rows] = -1
    before = case.run(backend=backend)

    def spoiled(tensor, rows):
        values = to_numpy(tensor).astype(np.float32)
        values[rows] = extreme
        return paddle.to_tensor(values, stop_gradient=False).astype(dtype)

    blind_rows = [*empty_rows, 32, 33]
    case.inputs = [spoiled(x, rows) for x, rows in zip(case.inputs, [blind_rows, [32, 33], [32, 33]], strict=True)]
    case.grad_out = spoiled(case.grad_out, blind_rows).detach()
    after = case.run(backend=backend)
    assert not after["out"][blind_rows].any() and not after["query"][blind_rows].any()
    np.testing.assert_equal(after, before)


@pytest.mark.parametrize(("lengths", "count"), [([(3, 0)], 2), ([(0, 3)], 2), ([(0, 0)], 2), ([(3, 3)], 0)])
def test_empty_axes(backend, lengths, count):
    case = random_case(lengths, 2, count)
    out, lse = attend(case, *case.inputs, return_softmax_lse=True, backend=backend)
    out.backward(case.grad_out)  # In Paddle 3.0, paddle.grad crashes in a PyLayer with an empty output.
    assert (out.shape, lse.shape) == (case.grad_out.shape, case.grad_out.shape[:2])
    assert not out.numpy().any() and np.isneginf(lse.numpy()).all()
    assert all(x.grad is None or not x.grad.numpy().any() for x in case.inputs)


@pytest.mark.parametrize("frozen", [(0,), (1, 2), (0, 1, 2)])
def test_only_some_inputs_need_gradients(backend, frozen):
    case = random_case([(9, 9)], 4, 2)
    for n in frozen:
        case.inputs[n].stop_gradient = True
    case.check(backend=backend)


def test_strided_inputs_and_lists(backend):
    case = random_case([(12, 20)], 4, 3)
    inputs = [x.transpose([2, 1, 0]).contiguous().transpose([2, 1, 0]) for x in case.inputs]
    lists = paddle.to_tensor(case.lists.T.copy()).transpose([2, 1, 0])
    Case(inputs, lists, case.cu_q, case.cu_k, 4).check(backend=backend)


def test_the_same_call_gives_the_same_bits(backend, device):
    if device != "cpu":
        pytest.skip("promised on the CPU only")
    case = random_case([(150, 150), (70, 70)], 16, 4)
    np.testing.assert_equal(case.run(backend=backend), case.run(backend=backend))


def attend(case, *inputs, **options):
    return fm.nsa_selected_attention(*inputs, case.lists, case.cu_q, case.cu_k, block_size=case.block_size, **options)


def test_recompute(backend):
    case = random_case([(12, 12)], 4, 2)
    recompute(lambda *inputs: attend(case, *inputs, backend=backend), *case.inputs).backward(case.grad_out)
    expected = case.run(backend=backend)
    for name, x in zip(NAMES, case.inputs, strict=True):
        np.testing.assert_allclose(to_numpy(x.grad), expected[name], atol=1e-6)


def test_auto_cast(backend, device):
    if device == "cpu":
        pytest.skip("Paddle has no auto_cast on the CPU")
    case = random_case([(12, 12)], 4, 2)
    with paddle.amp.auto_cast(dtype="bfloat16"):
        out = attend(case, *case.inputs, backend=backend)
        out.backward(case.grad_out.astype("bfloat16"))
    assert (out.dtype, case.inputs[1].grad.dtype) == (paddle.bfloat16, paddle.float32)
    np.testing.assert_allclose(to_numpy(case.inputs[1].grad), case.expected()["key"], atol=0.05)


def test_the_lists_may_be_reused_before_backward(backend):
    case = random_case([(12, 12)], 4, 2)
    expected = case.expected()
    case.lists = paddle.to_tensor(case.lists)
    out = attend(case, *case.inputs, backend=backend)
    case.lists.zero_()
    out.backward(case.grad_out)
    np.testing.assert_allclose(to_numpy(case.inputs[1].grad), expected["key"], atol=2e-5)


def test_changing_the_key_before_backward_is_an_error(backend, device):
    if device == "npu":
        pytest.skip("without strided kernels, the key that is kept may be a copy")
    case = random_case([(12, 12)], 4, 2)
    query, key, value = (x * 1 for x in case.inputs)
    out = attend(case, query, key, value, backend=backend)
    key.scale_(2)
    with pytest.raises((RuntimeError, OSError), match="changed in place"):
        out.backward(case.grad_out)
