"""Launches, streams, contexts and lifetimes, and what tests can observe of them."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest

from tests.doubles import fake_ascend

from .aclnn import Attention, Refused, check, compressed_mask, host, library, normal

pytestmark = [fake_ascend.needed, pytest.mark.slow, pytest.mark.usefixtures("npu")]


@pytest.fixture
def call(npu):
    return Attention([(6, 6)], packed=False)


def peek(tensor):
    """A float32 tensor's memory as it is now, with no wait."""
    return np.frombuffer(ctypes.string_at(tensor.data_ptr(), 4 * int(np.prod(tensor.shape))), np.float32)


def test_a_launch_runs_only_once_it_is_waited_for(call):
    call.forward().launch()
    assert fake_ascend.pending_work() == 1
    assert np.isnan(peek(call.out)).all()
    paddle.device.synchronize()
    assert fake_ascend.pending_work() == 0
    assert np.isfinite(peek(call.out)).all()


def test_paddles_kernels_follow_a_launch_in_stream_order(call):
    call.forward().launch()
    copy = call.out * 1
    call.value[:] = float("nan")
    assert np.isfinite(host(copy)).all()


def test_another_stream_needs_an_event(call):
    side, prepared = paddle.device.Stream(), call.forward()
    prepared.stream = side.stream_base.raw_stream
    prepared.launch()
    assert np.isnan(host(call.out)).all()
    paddle.device.current_stream().wait_stream(side)
    assert np.isfinite(host(call.out)).all()


def test_a_buffer_may_be_freed_behind_its_launch_on_one_stream(call):
    call.forward().launch()
    del call.query
    paddle.ones([4])
    assert np.isfinite(host(call.out)).all()


def test_a_buffer_freed_under_a_launch_on_another_stream_faults(call):
    side, prepared = paddle.device.Stream(), call.forward()
    prepared.stream = side.stream_base.raw_stream
    prepared.launch()
    del call.query
    with fake_ascend.watch() as seen, pytest.raises(OSError, match="CustomDevice error"):
        host(paddle.ones([4]))
    assert "freed before the launch was over" in seen.faults[0]


@pytest.mark.parametrize(
    ("message", "mistake"),
    [
        ("query was freed before the launch", lambda call, prepared: delattr(call, "query")),
        ("handle was destroyed before the launch", lambda call, prepared: prepared.destroy_handles()),
        ("workspace has 1 bytes", lambda call, prepared: setattr(prepared, "size", ctypes.c_uint64(1))),
        ("its buffer ends after 4", lambda call, prepared: setattr(prepared, "workspace", paddle.empty([1]))),
        ("not one of Paddle's streams", lambda call, prepared: setattr(prepared, "stream", None)),
        ("belongs to aclnn", lambda call, prepared: setattr(prepared, "operator", "FlashAttentionScoreV2")),
        ("launched once", lambda call, prepared: prepared.launch()),
    ],
)
def test_bad_launches_are_refused(call, message, mistake):
    with fake_ascend.watch() as seen:
        prepared = call.forward()
        mistake(call, prepared)
        with pytest.raises(Refused, match=message):
            prepared.launch()
    assert seen.leaked_handles == 0
    assert message in seen.refusals[0]


def test_a_new_thread_has_no_context(call):
    context = ctypes.c_void_p()
    check(library().aclrtGetCurrentContext(ctypes.byref(context)))
    with ThreadPoolExecutor(1) as thread:
        with pytest.raises(Refused, match=r"107002 .* no context"):
            thread.submit(call.forward().launch).result()
        check(thread.submit(library().aclrtSetCurrentContext, context).result())
        thread.submit(call.forward().launch).result()
    assert np.isfinite(host(call.out)).all()


def test_buffers_must_be_on_the_streams_device(call):
    call.key = call.key.to("npu:1")
    with pytest.raises(Refused, match="key is on device 1, but the launch is on 0"):
        call.forward().launch()


def test_calls_and_leaks_are_counted():
    call = Attention([(6, 6), (2, 2)], packed=True, mode=2, mask=compressed_mask())
    with fake_ascend.watch() as outer:
        with fake_ascend.watch() as inner:
            prepared = call.forward()
        prepared.launch()
    assert inner.leaked_handles == 7 + 2 + 1  # tensors, lengths and the executor
    assert outer.leaked_handles == 0
    assert outer.operators == {"FlashAttentionVarLenScore": 1}
    assert (outer.calls[0].computed_pairs, outer.largest_mask_bytes) == (21 + 3, 2048 * 2048)


@pytest.mark.parametrize(
    ("action", "waits"),
    [
        (lambda x: paddle.concat([x @ x, x[1:], paddle.ones_like(x)]).sum().backward(), False),
        (lambda x: x.numpy(), True),
        (lambda x: x.cpu(), True),
        (lambda x: paddle.arange(3), True),
        (lambda x: bool(x.sum() > 0), True),
        (lambda x: paddle.to_tensor([1]), True),
        (lambda x: paddle.device.synchronize(), True),
    ],
)
def test_host_waits_are_those_of_a_real_device(action, waits):
    x = normal(0, [3, 3])
    x.stop_gradient = False
    with fake_ascend.watch() as seen:
        action(x)
    assert (seen.host_waits > 0) == waits


def test_peak_memory():
    with fake_ascend.watch() as seen:
        for _ in range(3):
            paddle.empty([2**20], "uint8")
    assert seen.peak_bytes == 2**20


def test_kernels_that_a_real_device_lacks_are_named():
    x, on_cpu, rows = normal(0, [3, 3]), normal(0, [3]).cpu(), paddle.to_tensor([0, 0])
    x.stop_gradient = False
    with fake_ascend.watch() as seen:
        paddle.gather(x.exp(), rows).sum().backward()
        x.logsumexp()
        on_cpu.erf()
    assert seen.kernels["exp", "float32"] == 1
    assert [complaint.split()[0] for complaint in seen.unsound_kernels] == ["gather_grad", "logsumexp"]


def test_the_doubles_own_kernels():
    values = np.arange(24, dtype=np.float16).reshape(2, 4, 3)
    x = paddle.to_tensor(values)
    for axis, dtype in [(0, "int32"), (1, "int64"), (-1, "int32")]:
        gathered = paddle.gather(x, paddle.to_tensor([1, 0, 1], dtype), axis)
        np.testing.assert_array_equal(gathered.numpy(), values.take([1, 0, 1], axis))
    np.testing.assert_array_equal([part.numpy() for part in paddle.split(x, 2, 1)], np.split(values, 2, 1))
    np.testing.assert_array_equal(x.unsqueeze(1).numpy(), values[:, None])


@pytest.mark.parametrize("shape", [(), (3,), (2, 1, 3), (2, 4, 3)])
@pytest.mark.parametrize("constant", [None, 0, 1])
def test_the_gradient_of_a_product_is_the_cpus(shape, constant):
    def gradients(place):
        random = np.random.default_rng(0)
        x, y = factors = [paddle.to_tensor(random.random(size), "float32", place) for size in [(4, 1), shape]]
        for index, factor in enumerate(factors):
            factor.stop_gradient = index == constant
        (x * y).square().sum().backward()
        return np.concatenate([factor.grad.numpy().ravel() for factor in factors if not factor.stop_gradient])

    np.testing.assert_allclose(gradients(paddle.CustomPlace("npu", 0)), gradients(paddle.CPUPlace()), 1e-5)


@pytest.mark.parametrize(("phase", "function"), [("prepare", "GradGetWorkspaceSize:"), ("launch", "Grad:")])
def test_an_injected_failure_hits_one_call(call, phase, function):
    with fake_ascend.failing("FlashAttentionScoreGrad", phase=phase):
        call.forward().launch()
        with pytest.raises(Refused, match=f"561000 .*{function} failure injected"):
            call.backward().launch()
        call.backward().launch()


def test_an_injected_error_changes_one_output(call):
    call.forward().launch()
    with fake_ascend.wrong_results("FlashAttentionScoreGrad", output="dk"):
        call.backward().launch()
    dq, dk = host(call.dq), host(call.dk)
    call.backward().launch()
    np.testing.assert_array_equal(host(call.dq), dq)
    assert np.abs(host(call.dk) - dk).max() > 0.1
