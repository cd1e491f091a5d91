"""The backend against the float64 reference. These run on a real device too."""

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.backends import ascend, selfcheck
from paddle_flashmask_npu.backends.ascend import operator, passes, size_checks
from paddle_flashmask_npu.backends.ascend.delta import output_with_same_delta
from paddle_flashmask_npu.backends.ascend.planning import patterns, plans
from paddle_flashmask_npu.backends.contract import AttentionParams
from paddle_flashmask_npu.backends.dropout import Dropout
from paddle_flashmask_npu.masks.gallery import FAMILIES, MANY_RUNS, example
from paddle_flashmask_npu.masks.positions import Positions, whole_positions

from ... import fallbacks, reference
from ...harness import DTYPES, check_attention, normal, random_inputs, to_numpy
from . import cases

pytestmark = pytest.mark.usefixtures("npu")

LENGTHS = [37, 3, 61, 1, 42]
SLOPES = np.array([0.5, 0.1, 0.02, 0.004], np.float32)


@pytest.fixture
def free_calls(monkeypatch):
    """Plan short masks as long ones are planned, when a call costs next to nothing beside its pairs."""
    monkeypatch.setattr(plans, "LIMITS", plans.LIMITS._replace(call_cost=500, tile=16))


@pytest.mark.parametrize("alibi", [None, "linear"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(family, dtype, alibi, free_calls):
    mask = example(family, LENGTHS)
    inputs = random_inputs(np.random.default_rng(0), sum(LENGTHS), heads=4, kv_heads=2, dtype=dtype)
    check_attention(inputs, mask.to_dense(), mask, backend="ascend", alibi_slopes=SLOPES if alibi else None)


@pytest.mark.parametrize("alibi", [None, "linear"])
@pytest.mark.parametrize("family", FAMILIES + MANY_RUNS)
def test_every_family_on_two_batch_rows(family, alibi, free_calls):
    mask = example(family, LENGTHS)
    inputs = random_inputs(np.random.default_rng(0), sum(LENGTHS), batch=2, heads=4, kv_heads=2)
    check_attention(inputs, mask.to_dense(), mask, backend="ascend", alibi_slopes=SLOPES if alibi else None)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["causal", "prefix_lm_document", "shared_question", "global_window", "eviction"])
def test_sequences_longer_than_the_compressed_mask(family):
    """CANN picks other kernels for long sequences than for those of the checks at first use."""
    mask = example(family, [2100, 70])
    inputs = random_inputs(np.random.default_rng(0), 2170, heads=1, dtype="bfloat16")
    check_attention(inputs, mask.to_dense(), mask, backend="ascend")


@pytest.mark.slow
def test_every_kind_of_call_passes_its_check():
    results = dict(selfcheck.run_all("ascend", paddle.empty([1]).place))
    assert len(results) >= 42 and {name: problem for name, problem in results.items() if problem} == {}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["another pattern in backward", "one pattern for all rows"])
def test_the_widest_call_with_dropout_shows_a_fault(fault, monkeypatch):
    seeds = iter(range(2))
    draw = operator.dropout_mask

    def faulty(num_scores, probability, seed, offset, place):
        if fault == "another pattern in backward":
            return draw(num_scores, probability, next(seeds), offset, place)
        shape = draw(num_scores, probability, seed, offset, place).shape
        return paddle.to_tensor(np.full(shape, 0b01110111, np.uint8), place=place)

    monkeypatch.setattr(operator, "dropout_mask", faulty)
    problem = size_checks.wide_dropout_mismatch(paddle.empty([1]).place)
    assert ("the output is off" if fault == "another pattern in backward" else "independently") in problem


def expectation(inputs, grad_out, params, factors=1.0):
    """The reference's results for a backend's arguments."""
    positions, heads = params.positions, inputs[0].shape[2]
    visible = params.mask.to_dense().repeat(heads // params.mask.shape[1], axis=1)
    if params.block_mask is not None:
        blocks = params.block_mask[:, :, positions.rows[:, None] // 128, positions.columns // 128]
        visible = visible & blocks.repeat(heads // blocks.shape[1], axis=1)
    return reference.attention(
        *map(to_numpy, inputs),
        visible,
        to_numpy(grad_out),
        scale=params.scale,
        bias=None if params.bias is None else to_numpy(params.bias),
        slopes=None if params.alibi_slopes is None else to_numpy(params.alibi_slopes),
        alibi_mode="sqrt" if params.alibi_sqrt else "linear",
        distance=np.abs(positions.diagonal[:, None] - positions.columns),
        factors=factors,
    )


def check_backend(inputs, params, dtype, *, float32_out=False, factors=1.0):
    """Without the checks at first use, which a test's small limits would cut into a great many calls."""
    with paddle.no_grad():
        out, lse = passes.forward(*inputs, params, float32_out=float32_out)
        grad_out = normal(np.random.default_rng(1), out.shape, dtype, grad=False)
        grads = passes.backward(*inputs, out.astype(dtype), lse, grad_out, params, float32_out=float32_out)
    assert {x.dtype for x in (out, *grads[:3])} == {paddle.float32 if float32_out else inputs[0].dtype}
    expected = expectation(inputs, grad_out, params, factors)
    reference.assert_close(to_numpy(out), expected.out, dtype, "the output")
    reference.assert_close(to_numpy(lse), expected.lse, dtype, "the LSE")
    for name in ("query", "key", "value"):
        reference.assert_close(to_numpy(getattr(grads, name)), expected.grads[name], dtype, f"the gradient of {name}")


def drawn_factors(inputs, params):
    """The operator's dropout pattern, [batch, heads, queries, keys], read off an output that shows each weight."""
    query, key, _ = inputs
    batch, keys, kv_heads, _ = key.shape
    identity = paddle.to_tensor(np.tile(np.eye(keys, dtype=np.float32)[:, None], (batch, 1, kv_heads, 1)))
    # PlanOptions that are 0 take the same calls, and leave no weight too small to see.
    zeroed = {name: getattr(params, name) for name in ("bias", "alibi_slopes")}
    flat = params._replace(**{name: paddle.zeros_like(x) for name, x in zeroed.items() if x is not None})
    with paddle.no_grad():
        weights, _ = passes.forward(paddle.zeros_like(query), key, identity.astype(key.dtype), flat)
    return (to_numpy(weights).swapaxes(1, 2) > 0) / (1 - params.dropout.probability)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_dropout_repeats_in_backward(family, dtype, monkeypatch):
    monkeypatch.setattr(plans, "LIMITS", plans.LIMITS._replace(call_cost=500, tile=16, dropout_area=2 * 80**2))
    mask = example(family, LENGTHS)
    inputs = random_inputs(np.random.default_rng(0), sum(LENGTHS), kv_heads=1, dtype=dtype)
    params = AttentionParams(mask, whole_positions(mask), 0.25, dropout=Dropout(0.3, 7, 0))
    factors = drawn_factors(inputs, params)
    assert abs((factors > 0).sum() / (2 * mask.visible_pairs) - 0.7) < 0.04
    check_backend(inputs, params, dtype, factors=factors)


def test_dropout_differs_between_calls_heads_ranks_and_seeds(monkeypatch):
    monkeypatch.setattr(plans, "LIMITS", plans.LIMITS._replace(dropout_area=2 * 32**2))
    mask, inputs = fm.masks.document([32, 32]), random_inputs(np.random.default_rng(0), 64)
    params, later = AttentionParams(mask, whole_positions(mask), 1.0, dropout=Dropout(0.5, 7, 0)), np.arange(64, 128)
    factors = drawn_factors(inputs, params)
    assert (factors[..., :32, :32] != factors[..., 32:, 32:]).any()
    np.testing.assert_array_equal(factors, drawn_factors(inputs, params))
    for change in (
        {"first_head": 2},
        {"positions": Positions(later, later - 64, later)},
        {"positions": Positions(later - 64, later, later)},
        {"dropout": Dropout(0.5, 8, 0)},
        {"dropout": Dropout(0.5, 7, 1)},
    ):
        assert (drawn_factors(inputs, params._replace(**change)) != factors).any()


def random_params(rng, batch, heads, kv_heads, dtype):
    mask, positions = cases.random_case(rng, batch, rng.choice([kv_heads, heads]))

    def some(*sizes):
        return [size if rng.random() < 0.6 else 1 for size in sizes]

    params = AttentionParams(mask, positions, rng.choice([0.3, -0.2]), alibi_sqrt=rng.random() < 0.3)
    if rng.random() < 0.5:
        slopes = rng.uniform(-0.02, 0.3, (*some(batch), heads)).astype(np.float32)
        params = params._replace(alibi_slopes=paddle.to_tensor(slopes))
    if rng.random() < 0.15:
        shape = some(batch, heads, *mask.shape[2:])
        params = params._replace(bias=normal(rng, shape, rng.choice(["float32", dtype]).item(), grad=False))
    if rng.random() < 0.15:
        spread = Positions(positions.rows * 9, positions.columns * 9, positions.diagonal)  # Over several blocks.
        blocks = rng.random((*some(batch, rng.choice([kv_heads, heads])), 8, 8)) < 0.7
        params = params._replace(positions=spread, block_mask=blocks)
    return params._replace(dropout=Dropout(0.2, 3, 0)) if rng.random() < 0.2 else params


@pytest.mark.parametrize("seed", [*range(45), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(45, 110))])
def test_random_masks_positions_terms_and_limits(seed, monkeypatch):
    rng, dtype = np.random.default_rng(seed), DTYPES[seed % 3]
    batch, kv_heads, group = rng.integers(1, 3, 3).tolist()
    params = random_params(rng, batch, kv_heads * group, kv_heads, dtype)
    sizes = {"batch": batch, "heads": kv_heads * group, "kv_heads": kv_heads, "value_dim": int(rng.choice([5, 16, 24]))}
    inputs = random_inputs(rng, *params.mask.shape[2:], **sizes, dtype=dtype)
    for _ in range(20):  # Limits that make dozens of calls would show nothing more, slowly.
        monkeypatch.setattr(plans, "LIMITS", cases.small_limits(rng))
        if len(passes.plan_of(inputs[0], params).calls) <= 8:
            break
    if seed % 4 == 0:
        monkeypatch.setattr(patterns, "MAX_KEPT_BYTES", 0)
    factors = drawn_factors(inputs, params) if params.dropout else 1.0
    check_backend(inputs, params, dtype, float32_out=seed % 2 == 0, factors=factors)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", ["causal_document", "eviction"])
def test_backward_takes_the_lse_of_a_larger_attention(family, dtype, free_calls):
    rng, mask, tokens = np.random.default_rng(0), example(family, LENGTHS), sum(LENGTHS)
    query, key, value = inputs = random_inputs(rng, tokens, heads=4, kv_heads=2, dtype=dtype)
    whole = AttentionParams(mask, whole_positions(mask), 0.25, alibi_slopes=paddle.to_tensor(SLOPES[None]))
    grad_out, chunks = normal(rng, query.shape, dtype, grad=False), np.arange(tokens).reshape(4, -1)
    expected, grad_query = expectation(inputs, grad_out, whole), 0
    with paddle.no_grad():
        out, lse = ascend.forward(*inputs, whole)
        for columns in (chunks[[3, 0]].ravel(), chunks[[1, 2]].ravel()):
            part = whole._replace(mask=mask.slice(None, columns), positions=whole.positions.take(slice(None), columns))
            own = (paddle.gather(x, paddle.to_tensor(columns), axis=1) for x in (key, value))
            grads = ascend.backward(query, *own, out, lse, grad_out, part, float32_out=True)
            grad_query += to_numpy(grads.query)
            reference.assert_close(to_numpy(grads.key), expected.grads["key"][:, columns], dtype)
            reference.assert_close(to_numpy(grads.value), expected.grads["value"][:, columns], dtype)
    reference.assert_close(grad_query, expected.grads["query"], dtype)


@pytest.mark.parametrize("keys", [40, 55], ids=["own ALiBi", "as a bias"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_alibi_on_rows_whose_nearest_key_is_thousands_away(dtype, keys):
    mask, rows = fm.masks.full(keys, num_queries=40), np.arange(40) + 8000
    params = AttentionParams(
        mask, Positions(rows, np.arange(keys), rows), 0.25, alibi_slopes=paddle.to_tensor(SLOPES[None])
    )
    check_backend(random_inputs(np.random.default_rng(0), 40, keys, heads=4, dtype=dtype), params, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_bias_of_minus_infinity_hides_keys_and_whole_rows(dtype):
    rng = np.random.default_rng(0)
    bias = np.where(rng.random((1, 2, 20, 20)) < 0.5, -np.inf, 0).astype(np.float32)
    bias[0, 1, 7] = -np.inf
    inputs, visible = random_inputs(rng, 20, dtype=dtype), np.tri(20, dtype=bool)
    check_attention(inputs, visible, causal=True, bias=paddle.to_tensor(bias).astype(dtype), backend="ascend")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "term", "dtype"),
    [
        (40_001, "bias", "bfloat16"),
        (20_001, "bias", "float32"),
        (20_001, "alibi_slopes", "float32"),
        (70_016, "block_mask", "float16"),
        (70_001, "dropout", "float32"),
    ],
)
def test_rows_wider_than_the_operators_16_bit_stride(keys, term, dtype):
    rng, mask = np.random.default_rng(0), fm.masks.full(keys, num_queries=8)
    terms = {
        "bias": normal(rng, [1, 1, 8, keys], grad=False),
        "alibi_slopes": paddle.to_tensor([[1e-4]]),
        "block_mask": np.arange(keys // 128).reshape(1, 1, 1, -1) != 3,
        "dropout": Dropout(1e-9, 0, 0),  # It takes a bit mask, and drops nothing.
    }
    params = AttentionParams(mask, whole_positions(mask), 0.5, **{term: terms[term]})
    check_backend(random_inputs(rng, 8, keys, heads=1, dim=4, dtype=dtype), params, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("strange", [3e4, np.inf, np.nan])
@pytest.mark.parametrize("which", [1, 2], ids=["key", "value"])
def test_a_key_reaches_no_row_that_a_bias_hides_it_from(which, strange, dtype):
    """Key 5 of the second key head is hidden from every row, and its key 9 from all but row 3 of query head 2."""
    rng = np.random.default_rng(0)
    bias = rng.standard_normal((1, 4, 12, 12), np.float32)
    bias[:, 2:, :, [5, 9]] = -np.inf
    bias[:, 2, 3, 9] = 0
    inputs = random_inputs(rng, 12, heads=4, kv_heads=2, dtype=dtype)
    expected = reference.attention(*map(to_numpy, inputs), np.ones((12, 12), bool), np.ones(inputs[0].shape), bias=bias)

    def results_with_strange_key(column):
        arrays = [to_numpy(x).astype(np.float32) for x in inputs]
        arrays[which][0, column, 1] = strange
        changed = [paddle.to_tensor(array, stop_gradient=False).astype(dtype) for array in arrays]
        out = fm.flashmask_attention(*changed, bias=paddle.to_tensor(bias), backend="ascend")
        return [to_numpy(x) for x in (out, *paddle.grad([out], changed, [paddle.ones_like(out)]))]

    wanted = [expected.out, *(expected.grads[name] for name in ("query", "key", "value"))]
    for actual, right in zip(results_with_strange_key(5), wanted, strict=True):
        reference.assert_close(actual, right, dtype)
    other_rows = np.ones((1, 12, 4), bool)
    other_rows[0, 3, 2] = False
    for actual, right in zip(results_with_strange_key(9)[:2], wanted, strict=False):
        reference.assert_close(actual[other_rows], right[other_rows], dtype)
        assert np.isfinite(strange) or np.isnan(actual[0, 3, 2]).all(), "it must still reach the row that sees it"


@pytest.mark.parametrize("runs", ["few", "many"])
def test_a_key_that_no_row_sees_reaches_nothing_in_a_dense_call(runs):
    rng = np.random.default_rng(0)
    visible = rng.random((40, 40)) < 0.5 if runs == "many" else np.arange(40)[:, None] < rng.integers(1, 41, 40)
    visible[:, [7, 39]] = False
    mask = fm.FlashMask.from_dense(visible)
    assert "dense call" in str(fm.explain(mask))
    arrays = rng.standard_normal((3, 1, 40, 2, 8), np.float32)
    expected = reference.attention(*arrays, visible, np.ones(arrays[0].shape))
    arrays[1:, :, [7, 39]] = np.nan
    inputs = [paddle.to_tensor(array, stop_gradient=False) for array in arrays]
    out = fm.flashmask_attention(*inputs, mask, backend="ascend")
    reference.assert_close(to_numpy(out), expected.out, "float32")
    for name, grad in zip(("query", "key", "value"), paddle.grad([out], inputs, [paddle.ones_like(out)]), strict=True):
        reference.assert_close(to_numpy(grad), expected.grads[name], "float32")


@pytest.mark.parametrize(("slopes", "mode"), [([0.7071, 0.03], "linear"), ([60.0, 7.0], "sqrt")])
@pytest.mark.parametrize("rows", [5, 40], ids=["as a bias", "own ALiBi"])
def test_float32_alibi_on_rows_whose_nearest_key_is_thousands_away(rows, slopes, mode, free_calls):
    visible = np.broadcast_to(np.arange(6000) < 40, (rows, 6000))
    inputs = random_inputs(np.random.default_rng(8), rows, 6000)
    mask = fm.FlashMask.from_dense(visible)
    check_attention(inputs, visible, mask, backend="ascend", alibi_slopes=slopes, alibi_mode=mode)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("dim", [2, 7, 128])
def test_a_half_precision_stand_in_keeps_a_float32_outputs_delta(dim, dtype):
    rng = np.random.default_rng(0)
    out, grad_out = normal(rng, [1, 50, 2, dim], grad=False), normal(rng, [1, 50, 2, dim], dtype, grad=False)
    for upstream in (grad_out, paddle.ones_like(grad_out), paddle.zeros_like(grad_out)):
        stand_in = to_numpy(output_with_same_delta(out, upstream))
        delta, wanted = ((x * to_numpy(upstream)).sum(axis=-1) for x in (stand_in, to_numpy(out)))
        np.testing.assert_allclose(delta, wanted, rtol=2**-14, atol=2e-5)


@pytest.mark.parametrize("family", ["causal_document", "shared_question", "eviction"])
def test_dims_of_192_and_128(family, free_calls):
    mask = example(family, [37, 23])
    inputs = random_inputs(np.random.default_rng(0), 60, dim=192, value_dim=128, dtype="bfloat16")
    check_attention(inputs, mask.to_dense(), mask, backend="ascend")


@fallbacks.may_fall_back(fallbacks.BIAS)
@pytest.mark.parametrize("reentrant", [True, False])
def test_dropout_with_a_learned_bias_repeats_under_recompute(reentrant):
    def layer(query, key, value, table):
        # In recompute's first forward pass, the product doesn't ask for a gradient.
        return fm.flashmask_attention(query, key, value, causal=True, bias=table * 2, dropout=0.4)

    def gradients(run):
        paddle.seed(11)
        rng = np.random.default_rng(6)
        leaves = [*random_inputs(rng, 20), normal(rng, [20, 20])]
        (run(*leaves) ** 2).sum().backward()
        return np.concatenate([x.grad.numpy().ravel() for x in leaves])

    again = gradients(lambda *leaves: recompute(layer, *leaves, use_reentrant=reentrant))
    np.testing.assert_allclose(again, gradients(layer), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("terms", [(), ("sink",), ("bias", "sink")], ids=str)
@pytest.mark.parametrize(("batch", "queries", "keys"), [(1, 0, 5), (1, 5, 0), (1, 0, 0), (0, 5, 5)])
def test_empty_axes_in_every_dtype_and_with_learned_terms(batch, queries, keys, terms, dtype):
    rng = np.random.default_rng(0)
    inputs = random_inputs(rng, queries, keys, batch=batch, dtype=dtype)
    learned = {name: normal(rng, [2] if name == "sink" else [2, 1, 1]) for name in terms}
    out, lse = fm.flashmask_attention(*inputs, causal=True, return_softmax_lse=True, backend="ascend", **learned)
    assert (out.shape, out.dtype, lse.shape) == ([batch, queries, 2, 16], inputs[0].dtype, [batch, 2, queries])
    out.backward(paddle.ones_like(out))
    for tensor in (*inputs, *learned.values()):
        assert 0 in tensor.shape or not to_numpy(tensor.grad).any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_sinks_and_a_tail_that_sees_nothing(dtype):
    rng, indices = np.random.default_rng(0), np.array([[3, 3, 3, 5, 5, 0, 0, 0]])
    visible = reference.dense_from_indices(indices[:, None, :, None], True, 8)
    for sink in ({}, {"sink": normal(rng, [2])}):
        check_attention(random_inputs(rng, 8, batch=2, dtype=dtype), visible, indices, causal=True, **sink)
