"""What a training step costs around the attention calls, as the test double counts it.

A count includes CANN's general operators that we launch ourselves, and not only Paddle's kernels.
"""

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu._dispatch.operators import with_host_copy
from paddle_flashmask_npu.backends.ascend import operator
from paddle_flashmask_npu.masks.gallery import example

from ... import reference
from ...doubles import fake_ascend
from ...harness import normal, random_inputs, to_numpy

pytestmark = [fake_ascend.needed, pytest.mark.usefixtures("npu")]

TOKENS = 160
# Each kind of batch, with the most launches that it may take besides the attention calls.
BUDGETS = {"documents": 4, "a padding tail": 12, "two rows with tails": 12, "shared question": 40}


def mask_of(batch, first=70):
    """A new mask. Each length of its first document gives another one."""
    if batch == "shared question":
        return example("shared_question", [first, 19, TOKENS - first - 19])

    def row(*lengths):
        return np.pad(np.cumsum(lengths).repeat(lengths), (0, TOKENS - sum(lengths)))

    rows = {
        "documents": [row(first, 9, TOKENS - first - 9)],
        "a padding tail": [row(first, 9, 50)],
        "two rows with tails": [row(first, 9, 50), row(30, first)],
    }
    return fm.FlashMask(np.array(rows[batch]), causal=True)


def watched(attend, inputs):
    """Forward and backward. Returns what the double saw, and the output with the gradients."""
    grad_out = paddle.ones_like(inputs[0])
    with fake_ascend.watch() as seen:
        out = attend(*inputs)
        grads = paddle.grad([out], inputs, [grad_out])
    return seen, [out, *grads]


@pytest.fixture(params=["8.0", "latest"])
def release(request, monkeypatch):
    """To the backend, CANN 8.0 is one that lacks the V4 calls."""
    if request.param == "8.0":
        monkeypatch.setattr(operator, "PACKED_BY_TOKEN", operator.OperatorNames("Absent", "AbsentGrad"))
    return request.param


def attention_by(route, mask):
    if route == "Paddle's operator":
        fm.install()
        indices = with_host_copy(np.array(mask.startend_row_indices), paddle.empty([1]).place)
        return lambda *inputs: paddle.nn.functional.flashmask_attention(*inputs, indices, causal=True)
    if route == "with the LSE":
        return lambda *inputs: fm.flashmask_attention(*inputs, mask, return_softmax_lse=True)[0]
    return lambda *inputs: fm.flashmask_attention(*inputs, mask)


def check_budget(batch, route, first):
    inputs = random_inputs(
        np.random.default_rng(0), TOKENS, batch=mask_of(batch).shape[0], kv_heads=1, dtype="bfloat16"
    )
    watched(attention_by(route, mask_of(batch, first)), inputs)  # The checks at first use aren't counted.
    mask = mask_of(batch, first + 1)
    attend = attention_by(route, mask)
    for most_uploads in (1, 0):  # The first layer with a new mask, and a later one.
        seen, results = watched(attend, inputs)
        assert seen.other_launches <= BUDGETS[batch], (seen.kernels, seen.movements)
        assert (seen.host_waits, seen.compiling_kernels, seen.unsound_kernels) == (0, [], [])
        assert seen.uploads <= most_uploads
    if batch != "shared question":
        key_bytes = 2 * int(np.prod(inputs[1].shape))
        assert {name for name, dtype in seen.kernels if dtype == "bfloat16"} <= {"full"}
        assert all(size < key_bytes for _, size in seen.movements), "only statistics may be copied"
    expected = reference.attention(*map(to_numpy, inputs), mask.to_dense(), np.ones(inputs[0].shape))
    wanted = [expected.out, *(expected.grads[name] for name in ("query", "key", "value"))]
    for actual, right in zip(results, wanted, strict=True):
        reference.assert_close(to_numpy(actual), right, "bfloat16")
    return seen


@pytest.mark.parametrize("route", ["output only", "with the LSE"])
@pytest.mark.parametrize("batch", BUDGETS)
def test_a_step_keeps_to_its_budget(batch, route, release):
    seen = check_budget(batch, route, 70)
    assert all(call.operator.endswith("V4") == (release == "latest") for call in seen.calls)
    if (batch, route) == ("documents", "output only"):
        assert seen.other_launches == 0


THROUGH_INSTALL = """
from tests.backends.ascend.test_counts import BUDGETS, check_budget
for batch in BUDGETS:
    check_budget(batch, "Paddle's operator", 70)
"""


@pytest.mark.slow
@pytest.mark.parametrize("cann", ["8.0", "latest"])
def test_the_budgets_hold_through_paddles_own_operator(cann):
    result = fake_ascend.run_python("-c", THROUGH_INSTALL, cann=cann)  # Nothing undoes install().
    assert result.returncode == 0, result.stderr[-3000:]


def test_variable_length_attention_adds_nothing():
    rng, bounds = np.random.default_rng(0), np.array([0, 20, 50], np.int32)
    inputs = [normal(rng, [50, 2, 16], "bfloat16") for _ in range(3)]
    for _ in range(2):
        seen, _ = watched(lambda *inputs: fm.varlen_attention(*inputs, bounds, bounds, causal=True), inputs)
    assert (seen.other_launches, seen.host_waits) == (0, 0)


@pytest.mark.parametrize(
    ("mask", "modes"), [(fm.masks.causal_document([5, 9]), [2, 3]), (fm.masks.causal(14, num_queries=9), [3, 3])]
)
def test_only_squares_go_forward_from_the_top_left(mask, modes):
    inputs = random_inputs(np.random.default_rng(0), *mask.shape[2:])
    for _ in range(2):
        seen, _ = watched(attention_by("output only", mask), inputs)
    assert [call.sparse_mode for call in seen.calls] == modes


def test_a_newer_cann_takes_a_value_dim_of_128_unpadded(release):
    inputs = random_inputs(np.random.default_rng(0), 9, dim=192, value_dim=128, dtype="bfloat16")
    for _ in range(2):
        with fake_ascend.watch() as seen:
            fm.flashmask_attention(*inputs, causal=True)
    assert [call.value_dim for call in seen.calls] == [192 if release == "8.0" else 128]


@pytest.mark.slow
@pytest.mark.parametrize("route", ["runs", "patterns", "runs and blocks", "bias", "ALiBi and a bias"])
def test_explain_bounds_the_memory_that_a_dense_call_takes(route):
    """The double's comparisons take the real plugin's temporaries. Tokens are tiny here, so the masks dominate."""
    rng, tokens = np.random.default_rng(0), 512
    mask = fm.FlashMask(rng.integers(0, tokens, (1, 1, tokens, 4)), causal=False)
    if route == "patterns":
        mask = fm.FlashMask.from_dense(rng.random((tokens, tokens)) < 0.5)
    options = {"bias": normal(rng, [tokens, tokens], grad=False)} if "bias" in route else {}
    if "ALiBi" in route:
        options["alibi_slopes"] = [0.01]
    if "blocks" in route:
        options["block_mask"] = np.arange(16).reshape(1, 1, 4, 4) != 6
    inputs = random_inputs(rng, tokens, heads=1, dim=2, dtype="bfloat16")
    for _ in range(2):
        seen, _ = watched(lambda *inputs: fm.flashmask_attention(*inputs, mask, **options), inputs)
    costs = fm.explain(
        mask, bias="bias" in route, alibi="ALiBi" in route, head_dim=2, block_mask=options.get("block_mask")
    )
    for_tokens = 200 * tokens
    assert costs.mask_bytes / 2 < seen.peak_bytes <= costs.mask_bytes + for_tokens
    assert max(call.workspace_bytes for call in seen.calls) <= costs.workspace_bytes


@pytest.mark.slow
def test_the_benchmark_for_a_device_runs():
    sizes = ["--tokens", "512", "--heads", "1", "--dim", "16", "--rounds", "1"]
    masks = ["--masks", "causal_document", "qk_sparse"]
    result = fake_ascend.run_python("tools/benchmarks/ascend.py", *sizes, *masks, "--peer", "portable")
    assert result.returncode == 0, result.stderr[-3000:]
    differences = [float(line.split("|")[-2]) for line in result.stdout.splitlines()[-2:]]
    assert max(differences) < 0.05
