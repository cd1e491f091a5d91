"""The check at first use, and the arguments that Paddle's real operators take."""

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu._core.paddle_compat import current_place, operator_named
from paddle_flashmask_npu._dispatch.operators import register_kernels
from paddle_flashmask_npu.backends import selfcheck
from paddle_flashmask_npu.backends.paddle_kernel import passes, rules
from paddle_flashmask_npu.backends.paddle_kernel.rules import has_known_version_3

from ... import reference
from ...doubles import paddle_kernel
from ...harness import check_attention, random_inputs


def attend():
    return fm.flashmask_attention(*random_inputs(np.random.default_rng(0), 9, dtype="float16"), causal=True)


def test_a_kind_of_call_is_checked_once(kernels):
    attend()
    assert [name.endswith("grad") for name, _ in kernels.calls] == [False, False, True, False]
    kernels.calls.clear()
    attend()
    assert len(kernels.calls) == 1


@pytest.mark.slow
def test_the_doctors_checks_pass_and_leave_out_a_gpu_that_is_refused(kernels, version):
    results = dict(selfcheck.run_all("paddle", current_place()))
    assert list(results.values()) == [None] * (version + 2)
    kernels.capability = 75
    assert list(selfcheck.run_all("paddle", current_place())) == []


def test_an_lse_that_is_laid_out_as_its_shape_says_is_caught(kernels, monkeypatch):
    monkeypatch.setattr(passes, "_plain_lse", lambda lse, queries: lse[:, :, :queries])
    with pytest.raises(RuntimeError, match=r"Version 2 of Paddle's kernel .* the LSE is off"):
        attend()


@pytest.mark.usefixtures("version")
def test_a_kernel_that_reads_the_first_batch_rows_mask_for_all_is_caught(monkeypatch):
    visible = paddle_kernel._visible
    monkeypatch.setattr(paddle_kernel, "_visible", lambda *given, **named: visible(*given, **named)[:1])
    with pytest.raises(RuntimeError, match="gives wrong results"):
        attend()


def test_paddles_own_operators_take_our_arguments(trusted, version, monkeypatch):
    """On a CPU they run this package's kernels, so their calls must go to another backend than the one under test."""
    if version == 3 and not has_known_version_3():
        pytest.skip("this release of Paddle has no version 3")
    register_kernels()
    monkeypatch.setattr(passes, "operator_named", operator_named)
    monkeypatch.setenv("FLASHMASK_BACKEND", "portable")
    inputs = random_inputs(np.random.default_rng(0), 128, dim=128, dtype="float16")
    options = {"softmax_scale": 0.05, "block_mask": np.ones((1, 1, 1, 1), np.int32)} if version == 3 else {}
    check_attention(inputs, reference.window(128, 128, 9, 0), causal=True, window_size=9, backend="paddle", **options)
    assert trusted.calls == []


def test_version_3_is_known_on_paddle_3_3_alone():
    assert rules.has_known_version_3() == paddle.__version__.startswith("3.3.")
