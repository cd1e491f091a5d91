"""What is particular to the native kernel's arithmetic and to how it cuts up its work."""

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.backends import cpu
from paddle_flashmask_npu.masks import gallery

from ... import reference
from ...attention.test_random import check_random_case
from ...harness import DTYPES, check_attention, normal, random_indices, random_inputs, to_numpy


def test_the_kernel_was_built():
    assert cpu.unavailable() is None
    assert cpu.instruction_sets()[-1] in ("plain", "neon")


@pytest.mark.parametrize("seed", range(200, 224))
def test_random_cases(seed, instruction_set):
    check_random_case(seed, "cpu", longest=450, with_terms=seed % 5 > 1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_half_precision_number_is_read_and_rounded_exactly(dtype, instruction_set):
    bits = np.arange(2**16, dtype=np.uint32)
    numbers = (bits << 16).view(np.float32) if dtype == "bfloat16" else bits.astype(np.uint16).view(np.float16)
    with np.errstate(invalid="ignore"):
        usable = (abs(numbers.astype(np.float64)) > 1e-36) & (abs(numbers.astype(np.float64)) < 1e38)
    at = np.resize(np.flatnonzero(usable[:-1] & usable[1:]), (256, 1, 1, 257))
    value = paddle.to_tensor(np.concatenate([numbers[at], numbers[at + 1]], axis=1).astype(np.float32)).astype(dtype)
    zeros = paddle.zeros([256, 2, 1, 1]).astype(dtype)
    out = to_numpy(fm.flashmask_attention(zeros, zeros, value, causal=True, backend="cpu"))
    np.testing.assert_array_equal(out[:, :1], numbers[at])
    # The mean of two neighbours is a tie, which goes to the even one.
    np.testing.assert_array_equal(out[:, 1:], numbers[at + at % 2])


def test_weights_are_accurate_over_the_whole_range(instruction_set):
    scores = np.linspace(-80, 0, 4001, dtype=np.float32)
    query = paddle.to_tensor(scores).reshape([1, -1, 1, 1])
    key = paddle.to_tensor([1.0, 0.0]).reshape([1, 2, 1, 1])
    out = fm.flashmask_attention(query, key, key, backend="cpu").numpy().ravel()
    np.testing.assert_allclose(out, 1 / (1 + np.exp(-scores.astype(np.float64))), rtol=1e-5)


def test_dropout_adds_no_rounding_of_its_own_to_a_lone_weight(instruction_set):
    inputs = random_inputs(np.random.default_rng(0), 64, dim=32, dtype="bfloat16")
    out = to_numpy(fm.flashmask_attention(*inputs, window_size=0, dropout=0.3, backend="cpu"))
    boosted = (inputs[2].astype("float32") * float(np.float32(1 / 0.7))).astype("bfloat16")
    assert out.any()
    np.testing.assert_array_equal(out[out != 0], to_numpy(boosted)[out != 0])


def results(inputs, mask, **options):
    out = fm.flashmask_attention(*inputs, mask, backend="cpu", **options)
    leaves = [*inputs, *([options["bias"]] if "bias" in options else [])]
    return [x.numpy().tobytes() for x in (out, *paddle.grad([out], leaves, [out.detach()]))]


@pytest.mark.parametrize(
    "case", ["causal", "eviction", "global_window", *gallery.MANY_RUNS, "head masks", "blocks", "one query", *range(5)]
)
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_the_bits_do_not_depend_on_the_run_or_the_thread_count(case, dtype, monkeypatch):
    rng, length, options = np.random.default_rng(0), 700, {"dropout": 0.1, "fixed_seed_offset": (1, 1)}
    inputs, mask = random_inputs(rng, length, batch=2, heads=4, kv_heads=2, dim=8, dtype=dtype), None
    if case == "head masks":
        mask = fm.FlashMask(random_indices(rng, 4, length, length, heads=4), causal=False)
    elif case == "blocks":
        options["block_mask"] = rng.integers(0, 2, (2, 4, 6, 6))
    elif case == "one query":
        inputs = random_inputs(rng, 1, 5000, dtype=dtype)
    elif isinstance(case, str):
        inputs, mask = random_inputs(rng, 2 * length, heads=1, dtype=dtype), gallery.example(case, [2 * length])
    else:
        shape = [(length, length), (2, 1, 1, length), (2, 4, length, 1), (4, 1, length), (2, 4, 1, length)][case]
        options["bias"] = normal(rng, shape)
    runs = []
    for threads in (1, 2, 7):
        monkeypatch.setenv("FLASHMASK_NUM_THREADS", str(threads))
        runs.append(results(inputs, mask, **options))
    assert runs[0] == runs[1] == runs[2]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_large_blocks_and_streamed_results(dtype, instruction_set):
    # Enough work for the largest tasks, and results that are written past the caches. Two heads are checked.
    rng, mask = np.random.default_rng(1), fm.masks.causal_blockwise([900, 33, 467])
    inputs = random_inputs(rng, 1400, heads=48, dim=32, dtype=dtype)
    out = fm.flashmask_attention(*inputs, mask, backend="cpu")
    grads = paddle.grad([out], inputs, [out.detach()])
    some = [to_numpy(x)[:, :, [0, 47]] for x in (*inputs, out, *grads)]
    expected = reference.attention(*some[:3], mask.to_dense(), some[3])
    for actual, wanted in zip(some[3:], (expected.out, *expected.grads.values()), strict=True):
        reference.assert_close(actual, wanted, dtype)


@pytest.mark.parametrize(("causal", "n"), [(True, 1), (True, 2), (False, 2), (False, 4)])
def test_indices_far_out_of_range_count_as_the_row_count(causal, n):
    rng = np.random.default_rng(n)
    indices = rng.choice([0, 1, 49, 50, 51, 2**31 - 1, 2**31, 2**32 + 3, 2**63 - 1], (1, 1, 70, n))
    visible = reference.dense_from_indices(indices, causal, 50)
    check_attention(random_inputs(rng, 50, 70), visible, indices, causal=causal, backend="cpu")
