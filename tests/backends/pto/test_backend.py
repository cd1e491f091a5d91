"""Choosing, building and checking the backend."""

import ctypes
import re

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm
from paddle_flashmask_npu import backends
from paddle_flashmask_npu.backends import selfcheck
from paddle_flashmask_npu.backends.pto import compiler, library, passes, structs
from paddle_flashmask_npu.cli.doctor import trial

from ... import reference
from ...doubles import fake_ascend
from ...harness import normal, random_inputs, to_numpy
from ...parallel.launch import launch

slow = pytest.mark.slow


def inputs(dtype="float16", **sizes):
    return random_inputs(np.random.default_rng(0), 20, dtype=dtype, **sizes)


@pytest.fixture
def launches(monkeypatch):
    """The stage of each launch of the kernel."""
    stages = []
    launch = library.launch

    def counted(args, *rest):
        stages.append(structs.Stage(args.stage).name)
        launch(args, *rest)

    monkeypatch.setattr(library, "launch", counted)
    return stages


@pytest.mark.parametrize("record", [structs.TokenTensor, structs.SweepArgs, structs.LaunchArgs])
def test_the_records_match_the_kernels(record):
    body = re.search(rf"struct {record.__name__} {{(.*?)}};", (compiler.SOURCES / "args.h").read_text(), re.DOTALL)[1]
    types = vars(structs) | {"uint64_t": ctypes.c_uint64, "int32_t": ctypes.c_int32, "float": ctypes.c_float}
    fields = re.findall(r"^  (\w+) (\w+)(\[2\])?;", body, re.MULTILINE)
    assert tuple((name, types[kind] * 2 if pair else types[kind]) for kind, name, pair in fields) == record._fields_


def test_it_is_not_among_the_defaults():
    assert backends.names_for("npu") == ["ascend", "portable"]


@pytest.mark.parametrize(
    ("sizes", "options", "reason"),
    [
        ({"dtype": "float32"}, {}, "not float32"),
        ({}, {"dropout": 0.1}, "no dropout"),
        ({}, {"bias": (20, 20)}, "no bias"),
        ({}, {"softcap": 2000.0}, "softcap of up to 1024"),
        ({"value_dim": 257}, {}, "dims up to 256"),
        ({"heads": 256, "dim": 256}, {}, "65535 elements a token"),
    ],
)
def test_what_it_refuses(cann, sizes, options, reason):
    if "bias" in options:
        options = {"bias": normal(np.random.default_rng(0), options["bias"])}
    with pytest.raises(ValueError, match=f"backend='pto' can't run this call: .*{reason}"):
        fm.flashmask_attention(*inputs(**sizes), backend="pto", **options)


@slow
def test_only_the_environment_brings_it_to_paddles_operator(kernel, launches, monkeypatch):
    fm.install()
    tensors = inputs()
    indices = np.int32([8] * 8 + [20] * 12).reshape(1, 1, 20, 1)
    fm.flashmask_attention(*tensors, indices, causal=True)
    assert launches == []

    monkeypatch.setenv("FLASHMASK_BACKEND", "pto")
    out = paddle.nn.functional.flashmask_attention(*tensors, paddle.to_tensor(indices), causal=True)
    (grad_key,) = paddle.grad([out], [tensors[1]], [paddle.ones_like(out)])
    visible = reference.dense_from_indices(indices, True, 20)
    expected = reference.attention(*map(to_numpy, tensors), visible, np.ones(out.shape))
    reference.assert_close(to_numpy(out), expected.out, "float16")
    reference.assert_close(to_numpy(grad_key), expected.grads["key"], "float16")
    fm.flashmask_attention(*inputs("float32"))  # What it refuses goes to the ascend backend.
    assert launches == ["FORWARD", "DELTAS", "BACKWARD"]


@slow
def test_a_wrong_kernel_is_caught_at_first_use(cann, monkeypatch):
    forward = passes.forward

    def wrong(query, key, value, params, **options):
        return forward(query, key, value, params._replace(scale=params.scale * 1.2), **options)

    monkeypatch.setattr(passes, "forward", wrong)
    monkeypatch.setattr(selfcheck, "_passed", set())
    with pytest.raises(RuntimeError, match=r"pto kernel in float16 gives wrong results.*the output is off"):
        fm.flashmask_attention(*inputs(), backend="pto")


@slow
@fake_ascend.needed
def test_context_parallelism(cann):
    compiler.build(compiler.find_toolkit(), "float16")  # Or both ranks would compile it.
    launch(2, ["-m", "tests.backends.pto.context_parallel"], timeout=300, env={"PADDLE_DISTRI_BACKEND": "xccl"})


# ---- The compiler ----


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """A CANN whose compiler logs its runs, and writes an empty library."""
    for folder in ("bin", "pkg_inc", "include/pto/npu/a2a3"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "include/pto/npu/a2a3/TSel.hpp").write_text("TmpTile")
    script = f'[ "$1" = --version ] && exit\nfor last; do :; done\necho run >> {tmp_path}/runs\n: > "$last"\n'
    (tmp_path / "bin/bisheng").write_text(f"#!/bin/sh\n{script}")
    (tmp_path / "bin/bisheng").chmod(0o755)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("PTO_LIB_PATH", raising=False)
    return tmp_path


def test_a_build_is_cached_until_a_header_changes(toolkit):
    first, again, other = (compiler.build(compiler.find_toolkit(), name) for name in ("float16", "float16", "bfloat16"))
    (toolkit / "include/pto/new.hpp").write_text("new")
    changed = compiler.build(compiler.find_toolkit(), "float16")
    assert first == again and set(first.parent.iterdir()) == {first, other, changed}
    assert (toolkit / "runs").read_text().split() == ["run"] * 3


def test_a_failed_build_gives_the_compilers_message_and_caches_nothing(toolkit):
    (toolkit / "bin/bisheng").write_text('#!/bin/sh\n[ "$1" = --version ] && exit\necho "error: no such core"; exit 1')
    with pytest.raises(RuntimeError, match=r"(?s)CANN 8\.5 or later.*dav-c220.*error: no such core"):
        compiler.build(compiler.find_toolkit(), "float16")
    assert list((toolkit / "cache/paddle_flashmask_npu").iterdir()) == []


@pytest.mark.parametrize(
    ("spoil", "advice"),
    [
        (lambda home: (home / "bin/bisheng").unlink(), "bisheng, is not in"),
        (lambda home: (home / "pkg_inc").rmdir(), "too old; install CANN 8.5"),
        (lambda home: (home / "include/pto/npu/a2a3/TSel.hpp").write_text("older"), "set PTO_LIB_PATH"),
        (lambda home: (home / "include/pto/npu/a2a3/TSel.hpp").unlink(), "set PTO_LIB_PATH"),
    ],
)
def test_a_missing_or_old_toolkit_says_what_to_install(toolkit, spoil, advice):
    spoil(toolkit)
    assert advice in library.missing.__wrapped__()


def test_asking_for_it_without_a_compiler_is_not_silent(cann, monkeypatch):
    monkeypatch.delenv("ASCEND_HOME_PATH")
    with pytest.raises(ValueError, match="ASCEND_HOME_PATH is not set"):
        fm.flashmask_attention(*inputs(), backend="pto")
    monkeypatch.setenv("FLASHMASK_BACKEND", "pto")
    with pytest.warns(RuntimeWarning, match="FLASHMASK_BACKEND=pto has no effect.*ASCEND_HOME_PATH is not set"):
        fm.flashmask_attention(*inputs())


# ---- The doctor ----


def run_trial(monkeypatch, script):
    monkeypatch.setattr(trial, "_CHILD", ("-u", "-c", script))
    lines = []
    return trial.run_trial("pto", "npu:0", 64, lines.append), "\n".join(lines)


ONE_FAMILY = """
import sys
from paddle_flashmask_npu.cli.doctor import trial_process
trial_process.FAMILIES = ["causal_document"]
trial_process.ACCELERATOR_SIZES = trial_process.ACCELERATOR_SIZES._replace(heads=1)
sys.exit(trial_process.main(*sys.argv[1:]))
"""


@slow
def test_the_doctors_trial_checks_and_times_it(cann, monkeypatch):
    works, report = run_trial(monkeypatch, ONE_FAMILY)
    assert works and len(re.findall("The pto kernel.*: ok", report)) == 4, report
    assert re.search(r"causal_document +pto .* ms +ascend .* ms\n.*(Use pto|Stay with ascend)", report)


def test_the_doctor_survives_a_trial_that_crashes(monkeypatch):
    works, report = run_trial(monkeypatch, "import os; print('first check'); os.write(2, b'fault'); os._exit(139)")
    assert not works and re.search(r"first check\n +fault\n +FAILED: .*status 139. Don't use pto", report)


def test_the_doctor_stops_a_trial_that_hangs(monkeypatch):
    monkeypatch.setattr(trial, "_TIME_LIMIT_SECONDS", 0.2)
    works, report = run_trial(monkeypatch, "import time; time.sleep(600)")
    assert not works and "FAILED: it was stopped" in report


def test_the_doctor_never_launches_it_in_its_own_process(cann, launches, monkeypatch):
    from paddle_flashmask_npu.cli.doctor import diagnostics

    monkeypatch.setattr(backends, "DEVICE_OF_BACKEND", {"pto": "npu"})
    monkeypatch.setattr(trial, "_CHILD", ("-c", "import sys; print('the child got', *sys.argv[1:]); sys.exit(1)"))
    lines = []
    assert not diagnostics.Diagnostics(lines.append).run(64)
    assert "  the child got pto npu:0 64" in lines and launches == []
