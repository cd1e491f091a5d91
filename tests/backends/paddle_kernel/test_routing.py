"""Which calls go to Paddle's kernel, and what a mask costs on the way there."""

from types import SimpleNamespace

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu import backends
from paddle_flashmask_npu.backends.contract import AttentionParams
from paddle_flashmask_npu.backends.paddle_kernel import rules
from paddle_flashmask_npu.masks.positions import whole_positions

from ... import reference
from ...harness import INDEX_FORMS, check_attention, random_indices, random_inputs, to_numpy

VERSION = "FLAGS_flash_attn_version"
DETERMINISTIC = "FLAGS_cudnn_deterministic"
BLOCKS = np.ones((1, 1, 1, 1), np.int32)
STRIPES = fm.FlashMask.from_function(lambda b, h, i, j: (i - j) % 2 == 0, 12)
THREE_HIDDEN_RUNS = fm.FlashMask.from_function(lambda b, h, i, j: (i == 3) | (i == 6) | (j < 0), 12)


def inputs(tokens=12, dtype="float16", **sizes):
    return random_inputs(np.random.default_rng(0), tokens, dtype=dtype, **sizes)


def step(tensors, *mask, **options):
    out = fm.flashmask_attention(*tensors, *mask, **options)
    return out, paddle.grad([out], tensors, [paddle.ones_like(out)])


def set_up(kernels, machine):
    for name, value in machine.items():
        (kernels.flags if name.startswith("FLAGS") else vars(kernels))[name] = value


def test_it_comes_before_triton():
    assert backends.names_for("gpu") == ["paddle", "triton", "portable"]


@pytest.mark.parametrize(
    ("machine", "dim", "operator"),
    [
        ({}, 64, "flashmask_attention"),
        ({"capability": 80}, 256, "flashmask_attention"),
        ({"capability": 89, "has_version_3": False}, 192, "flashmask_attention"),
        ({VERSION: 3}, 256, "flashmask_attention_v2"),
        ({VERSION: 3, DETERMINISTIC: True}, 128, "flashmask_attention_v2"),
        ({VERSION: 3, DETERMINISTIC: True}, 256, "flashmask_attention"),
    ],
)
def test_a_plain_call_gets_the_version_that_paddle_would_run(trusted, machine, dim, operator):
    set_up(trusted, machine)
    step(inputs(dim=dim), causal=True, softmax_scale=float(np.float32(dim**-0.5)))
    assert [name for name, _ in trusted.calls] == [operator, f"{operator}_grad"]


@pytest.mark.parametrize(
    ("machine", "sizes", "options", "reason"),
    [
        ({}, {"dtype": "float32"}, {}, "not float32"),
        ({}, {"dim": 264}, {}, "up to 256"),
        ({}, {"dim": 12}, {}, "multiple of 8"),
        ({}, {"value_dim": 32}, {}, "no larger"),
        ({}, {}, {"dropout": 0.1}, "another pattern"),
        ({}, {}, {"softcap": 5.0}, "no softcap"),
        ({}, {}, {"alibi_slopes": [0.1, 0.2]}, "no ALiBi"),
        ({}, {}, {"startend_row_indices": STRIPES}, "at most 2 runs"),
        ({}, {}, {"startend_row_indices": THREE_HIDDEN_RUNS}, "at most 2 runs"),
        ({}, {}, {"softmax_scale": 0.2501}, "but the default"),
        ({}, {"dim": 128}, {"block_mask": BLOCKS}, "no block mask"),
        ({"capability": 75}, {}, {}, "8.0 or higher"),
        ({"capability": 86}, {"dim": 200}, {}, "up to 192"),
        ({VERSION: 3, "capability": 80}, {}, {}, "capability 9.0"),
        ({VERSION: 3, "capability": 100}, {}, {}, "capability 9.0"),
        ({VERSION: 3, "has_version_3": False}, {}, {}, "knows only"),
        ({VERSION: 4}, {}, {}, "knows only"),
        ({VERSION: 3}, {}, {"softmax_scale": -0.5}, "at least"),
        ({VERSION: 3}, {}, {"block_mask": BLOCKS}, "only at head dim 128"),
        ({VERSION: 3, DETERMINISTIC: True}, {"dim": 128}, {"block_mask": BLOCKS}, "under FLAGS_cudnn"),
        ({"built": False}, {}, {}, r"can't start version 2 .*without FlashAttention\.\)"),
    ],
)
def test_what_it_refuses_goes_to_the_next_backend_with_no_warning(kernels, machine, sizes, options, reason):
    set_up(kernels, machine)
    step(inputs(**sizes), **options)
    with pytest.raises(ValueError, match=reason):
        step(inputs(**sizes), backend="paddle", **options)
    assert kernels.calls == []


def test_it_refuses_a_bias_a_shards_block_mask_and_offsets_past_32_bits(trusted):
    def refusal(shape, **fields):
        tensor = SimpleNamespace(shape=shape, dtype=paddle.bfloat16, place=None)
        params = AttentionParams(mask=mask, positions=whole_positions(mask), scale=128**-0.5)
        return rules.refusal(tensor, tensor, tensor, params._replace(**fields))

    mask = fm.masks.causal(128)
    assert "no bias" in refusal([1, 128, 1, 128], bias=paddle.zeros([1, 1, 1, 1]))
    assert refusal([2**13 - 1, 128, 32, 128]) is None
    assert "2^32" in refusal([2**13, 128, 32, 128])
    trusted.flags[VERSION] = 3
    shard = whole_positions(fm.masks.causal(256)).take(slice(128, 256), slice(0, 128))
    assert "whole sequence" in refusal([1, 128, 1, 128], positions=shard, block_mask=np.ones((1, 1, 2, 2), bool))


def test_a_sink_goes_elsewhere_because_the_kernel_would_miss_the_bound(trusted):
    """Many rows see one key, whose gradient adds up the rounding of their outputs."""
    tensors = random_inputs(np.random.default_rng(1), 4096, 1, heads=4, kv_heads=1, dtype="float16")
    visible = np.ones((4096, 1), bool)
    sink = paddle.full([4], -6.0)
    check_attention(tensors, visible, sink=sink)
    assert trusted.calls == []
    with pytest.raises(AssertionError, match=r"the gradient of \w+ is off"):
        check_attention(tensors, visible, sink=sink, backend="paddle")


def test_a_flag_that_changes_before_the_backward_pass_cannot_change_its_scale(trusted):
    trusted.flags[VERSION] = 3
    out = fm.flashmask_attention(*inputs(), softmax_scale=0.5)
    trusted.flags[VERSION] = 2
    with pytest.raises((RuntimeError, OSError), match="as they were in the forward pass"):
        out.backward()


def test_a_mask_and_a_block_mask_are_uploaded_once(trusted, uploaded):
    trusted.flags[VERSION] = 3
    mask = fm.masks.causal_document([5, 7])
    for _ in range(2):
        step(inputs(batch=3, dim=128), mask)
        step(inputs(batch=3, dim=128), mask, block_mask=BLOCKS.copy())
    assert [array.shape for array in uploaded] == [(3, 1, 12, 1), (3, 1, 1, 1)]


def assert_follows(tensors, indices, causal, out, grads):
    visible = reference.dense_from_indices(indices, causal, tensors[0].shape[1])
    expected = reference.attention(*map(to_numpy, tensors), visible, np.ones(out.shape))
    reference.assert_close(to_numpy(out), expected.out, "float16")
    for name, grad in zip(["query", "key", "value"], grads, strict=True):
        reference.assert_close(to_numpy(grad), expected.grads[name], "float16", name)


@pytest.mark.usefixtures("version")
@pytest.mark.parametrize(("causal", "n"), INDEX_FORMS)
def test_a_tensor_of_indices_is_read_once_and_never_uploaded(trusted, uploaded, monkeypatch, causal, n):
    array = np.sort(np.random.default_rng(n).integers(0, 13, (2, 1, 12, n), np.int32))
    array = np.roll(array, n // 2 * (not causal), axis=3)
    indices = paddle.to_tensor(array)
    reads = []
    numpy = paddle.Tensor.numpy
    monkeypatch.setattr(paddle.Tensor, "numpy", lambda tensor: reads.append(tensor is indices) or numpy(tensor))
    tensors = inputs(batch=2)
    for _ in range(3):
        assert_follows(tensors, array, causal, *step(tensors, indices, causal=causal))
    assert (sum(reads), uploaded, len(trusted.calls)) == (1, [], 6)


@pytest.mark.usefixtures("trusted", "version")
@pytest.mark.parametrize("seed", range(16))
def test_any_tensor_of_indices_means_what_it_means_elsewhere(seed):
    """The kernel can't be given some of them: unordered runs, one batch row for all, int64, or a causal rectangle."""
    rng = np.random.default_rng(seed)
    causal, n = INDEX_FORMS[seed % 4]
    keys = 17 if seed // 4 == 1 else 12
    array = random_indices(rng, n, 12, keys, batch=1 if seed // 4 == 2 else 2, heads=2)
    indices = paddle.to_tensor(array, dtype="int64" if seed // 4 == 3 else "int32")
    tensors = inputs(keys=keys, batch=2)
    assert_follows(tensors, array, causal, *step(tensors, indices, causal=causal))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_indices_that_change_in_place_count_from_the_next_call_on(trusted, dtype):
    tensors = inputs(dtype=dtype)
    before = np.full((1, 1, 12, 1), 12, np.int32)
    after = before - 4
    indices = paddle.to_tensor(before)
    out = fm.flashmask_attention(*tensors, indices, causal=True)
    indices.get_tensor().set(after, paddle.CPUPlace())
    assert_follows(tensors, before, True, out, paddle.grad([out], tensors, [paddle.ones_like(out)]))
    assert_follows(tensors, after, True, *step(tensors, indices, causal=True))


def test_a_negative_index_in_a_tensor_is_refused(trusted):
    with pytest.raises(ValueError, match="must not be negative"):
        step(inputs(), paddle.full([1, 1, 12, 1], -1, "int32"), causal=True)
    assert trusted.calls == []


def test_explain_names_the_indices_or_the_backend_that_takes_over():
    taken = fm.explain(fm.masks.causal_document([128, 256]), "paddle")
    assert (taken.backend, taken.calls, taken.computed_pairs, taken.mask_bytes) == ("paddle", 1, 4 * 128**2, 4 * 384)
    assert "n = 1 and causal=True" in taken.route[0]
    assert fm.explain(STRIPES, "paddle").backend == "triton"
    assert fm.explain(fm.masks.causal(9), "paddle", dropout=True).backend == "triton"
