"""The kernel as a citizen of its process: threads, forks, signals, memory and settings."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu import backends
from paddle_flashmask_npu.backends import cpu
from paddle_flashmask_npu.backends.cpu import launch, library

from ... import reference
from ...harness import check_attention, random_inputs, to_numpy
from .test_kernel import results


def seeded_results(seed):
    return results(random_inputs(np.random.default_rng(seed), 300), fm.masks.causal_document([seed, 300 - seed]))


def test_calls_from_several_threads():
    def forward(seed):
        inputs = random_inputs(np.random.default_rng(seed), 300)
        return fm.flashmask_attention(*inputs, causal=True, window_size=seed % 3 * 50).numpy().tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(forward, range(24))) == [forward(seed) for seed in range(24)]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_calls_after_fork(monkeypatch):
    monkeypatch.setenv("FLASHMASK_NUM_THREADS", "3")
    expected = seeded_results(7)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(seeded_results, [7]).get(60) == expected


class AttendedSamples(paddle.io.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, seed):
        return fm.flashmask_attention(*random_inputs(np.random.default_rng(seed), 200), causal=True).numpy()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_calls_in_dataloader_workers():
    expected = [AttendedSamples()[seed] for seed in range(4)]
    loader = paddle.io.DataLoader(AttendedSamples(), batch_size=1, num_workers=2, timeout=60)
    np.testing.assert_array_equal([batch.numpy()[0] for batch in loader], expected)


@pytest.fixture
def ctrl_c_raises():
    """A shell starts its background jobs with SIGINT ignored, and Python then leaves it so."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("ctrl_c_raises")
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_ctrl_c_stops_a_call_that_would_take_hours(direction):
    # The timer's thread runs only because the kernel has released the GIL.
    x = paddle.zeros([1, 2**21, 1, 4])
    mask = fm.masks.full(2**21)
    params = backends.contract.AttentionParams(mask, fm.masks.positions.whole_positions(mask), 1.0)
    extra = () if direction == "forward" else (x, paddle.zeros([1, 1, 2**21]), x)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        getattr(cpu, direction)(x, x, x, *extra, params)


def test_a_call_that_could_be_interrupted_and_is_not(monkeypatch):
    expected = seeded_results(9)
    monkeypatch.setattr(launch, "_WORTH_INTERRUPTING", 0)
    assert seeded_results(9) == expected


def test_the_callers_denormals_are_left_alone():
    seeded_results(1)
    assert np.float32(2e-38) / np.float32(4) > 0


OUT_OF_MEMORY = """
import resource, paddle, paddle_flashmask_npu as fm
x = paddle.zeros([1, 2**15, 1, 1024]).astype("bfloat16")
x.stop_gradient = False
out = fm.flashmask_attention(x, x, x, window_size=(96, 0))  # Nearly every row is shared by two tasks.
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
for room in (16, 256):  # MiB: too little for the gradients, then for the kernel's own float32 sums
    resource.setrlimit(resource.RLIMIT_AS, (used + room * 2**20, -1))
    try:
        paddle.grad([out], [x], [out], retain_graph=True)
    except Exception as error:
        print("memory" in f"{type(error).__name__} {error}".lower())
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_running_out_of_memory_raises():
    done = subprocess.run([sys.executable, "-c", OUT_OF_MEMORY], capture_output=True, text=True, timeout=300)
    assert (done.stdout.split(), done.returncode) == (["True", "True"], 0), done.stderr


@pytest.mark.slow
def test_a_million_packed_tokens_in_one_call():
    inputs = random_inputs(np.random.default_rng(0), 2**20, heads=1, dim=8)
    out = fm.flashmask_attention(*inputs, fm.masks.causal_document([128] * 2**13), backend="cpu")
    last = [to_numpy(x[:, -128:]) for x in (*inputs, out, *paddle.grad([out], inputs, [out.detach()]))]
    expected = reference.attention(*last[:3], reference.window(128, 128, None, 0), last[3])
    for actual, wanted in zip(last[3:], (expected.out, *expected.grads.values()), strict=True):
        reference.assert_close(actual, wanted, "float32")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ten_thousand_steps_with_changing_masks_leak_nothing(monkeypatch):
    monkeypatch.setattr(launch, "_WORTH_A_THREAD", 4 * 10**6)
    rng = np.random.default_rng(0)
    inputs = random_inputs(rng, 256, heads=1, dim=2)

    def use_after(steps):
        for _ in range(steps):
            ends = np.arange(256) + rng.integers(1, 4, (1, 256))
            fm.flashmask_attention(*inputs, ends, causal=True, alibi_slopes=[rng.random()]).sum().backward()
        with open("/proc/self/statm") as pages:
            return int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE"), len(os.listdir("/proc/self/fd"))

    (memory, files), (memory_after, files_after) = use_after(500), use_after(10_000)
    assert files_after <= files
    assert memory_after - memory < 5 * 2**20  # Keeping each step's mask would take 20 MiB.


def test_without_the_kernel_the_first_call_says_once_why_it_is_slow(monkeypatch):
    monkeypatch.setattr(library, "instruction_sets", lambda: ())
    backends.registry.warn_of_fallback.cache_clear()
    inputs, visible = random_inputs(np.random.default_rng(0), 9), np.ones((9, 9), bool)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_attention(inputs, visible)
        check_attention(inputs, visible)
    assert ["C++17 compiler" in str(warning.message) for warning in caught] == [True]
    with pytest.raises(ValueError, match="not compiled at install"):
        fm.flashmask_attention(*inputs, backend="cpu")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"OMP_NUM_THREADS": "1"}, 12),
        ({"OMP_NUM_THREADS": "5"}, 5),
        ({"OMP_NUM_THREADS": "5", "FLASHMASK_NUM_THREADS": "1"}, 1),
        ({"PADDLE_LOCAL_SIZE": "4"}, 3),
        ({"PADDLE_LOCAL_SIZE": "16"}, 1),
    ],
)
def test_thread_count(settings, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", settings)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)), raising=False)
    assert cpu.thread_count() == expected


@pytest.mark.parametrize(("name", "value"), [("FLASHMASK_NUM_THREADS", "0"), ("FLASHMASK_CPU_ISA", "sse9")])
def test_a_bad_setting_is_named(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} must be .* got '{value}'"):
        seeded_results(1)
