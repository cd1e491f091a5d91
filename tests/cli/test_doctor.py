import re
import sys
from types import SimpleNamespace

import paddle
import pytest

from paddle_flashmask_npu import backends
from paddle_flashmask_npu.backends import cpu, selfcheck
from paddle_flashmask_npu.backends.selfcheck import Check
from paddle_flashmask_npu.masks.gallery import FAMILIES
from tests.parallel.launch import run_ranks


@pytest.fixture(autouse=True)
def on_the_cpu_alone(device, monkeypatch, tmp_path):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "no-cann"))
    if device != "cpu":
        pytest.skip("the doctor finds devices for itself, and takes long to check them")


def test_a_healthy_machine(flashmask, tmp_path):
    status, out, _ = flashmask("doctor", "--tokens", 64, "--report", tmp_path / "report.txt")
    assert status == 0
    assert out == (tmp_path / "report.txt").read_text() + f"Wrote {tmp_path / 'report.txt'}\n"
    expected = [
        rf"paddlepaddle +{paddle.__version__}",
        rf"instruction sets .*using {cpu.instruction_set()}",
        rf"threads +{cpu.thread_count()}",
        "cpu +ok",
        "portable +ok",
        "ascend +can't run: Paddle sees no npu device",
        *(rf"{family} .* GFLOP/s" for family in FAMILIES),
    ]
    assert [pattern for pattern in expected if not re.search(f"^  {pattern}", out, re.MULTILINE)] == []


@pytest.mark.slow
def test_a_wrong_gradient_is_found(flashmask, monkeypatch):
    backward = cpu.backward

    def wrong(*arguments, **options):
        gradients = backward(*arguments, **options)
        return gradients._replace(key=gradients.value)

    monkeypatch.setattr(cpu, "backward", wrong)
    status, out, _ = flashmask("doctor", "--tokens", 64)
    assert status == 1 and re.search("cpu +FAILED.*gradient of key", out) and "families on portable" in out


def test_a_bad_setting_is_reported_and_the_rest_still_runs(flashmask, monkeypatch):
    monkeypatch.setenv("FLASHMASK_NUM_THREADS", "many")
    monkeypatch.setattr("paddle_flashmask_npu.cli.doctor.diagnostics.FAMILIES", ())
    status, out, _ = flashmask("doctor", "--tokens", 64)
    assert status == 1 and re.search("threads +FAILED.*'many'", out) and re.search("portable +ok", out)


def test_another_backend_needs_no_change_to_the_doctor(flashmask, monkeypatch):
    checks = [Check("a sound call", lambda: None), Check("a broken call", lambda: "it is off by 1")]
    parts = {
        None: cpu,
        "details": SimpleNamespace(details=lambda: {"firmware": lambda: "1.2"}),
        "selfcheck": SimpleNamespace(checks=lambda place: checks),
    }
    load = backends.load

    def load_with_other(name, part=None):
        return parts.get(part) if name == "other" else load(name, part)

    for module in (backends, backends.registry, selfcheck):
        monkeypatch.setattr(module, "load", load_with_other)
    monkeypatch.setitem(backends.DEVICE_OF_BACKEND, "other", "cpu")
    monkeypatch.setattr("paddle_flashmask_npu.cli.doctor.diagnostics.FAMILIES", ())
    status, out, _ = flashmask("doctor", "--tokens", 64)
    expected = ["firmware +1.2", "other +ok", "sound call +ok", "broken call +FAILED: it is off", "families on other"]
    assert status == 1 and [pattern for pattern in expected if not re.search(pattern, out)] == []


def test_a_paddle_that_does_not_load(flashmask, monkeypatch):
    monkeypatch.delitem(sys.modules, "paddle_flashmask_npu.cli.doctor.diagnostics", raising=False)
    monkeypatch.setitem(sys.modules, "paddle", None)
    status, out, _ = flashmask("doctor")
    assert status == 1 and "numpy" in out and "Paddle does not load" in out


ON_THE_DOUBLE = """
import os, sys
os.environ["FLAGS_selected_npus"] = os.environ["PADDLE_TRAINER_ID"]

from paddle_flashmask_npu.backends import selfcheck
from paddle_flashmask_npu.cli import main
from paddle_flashmask_npu.cli.doctor import diagnostics
from tests.doubles import fake_ascend

run_all = selfcheck.run_all
check_across_ranks = diagnostics.check_across_ranks

def first_checks(backend, place):
    remaining = run_all(backend, place)
    yield next(remaining)
    with fake_ascend.wrong_results("*", output="dk"):
        yield next(remaining)

def wrong_on_one_rank(algorithm):
    if (algorithm, os.environ["PADDLE_TRAINER_ID"]) != ("allgather", "1"):
        return check_across_ranks(algorithm)
    with fake_ascend.wrong_results("*", output="dq"):
        return check_across_ranks(algorithm)

selfcheck.run_all = first_checks
diagnostics.check_across_ranks = wrong_on_one_rank
diagnostics.FAMILIES = ["causal_document"]
raise SystemExit(main(["doctor", "--tokens", "64", "--report", sys.argv[1]]))
"""


@pytest.mark.slow
def test_on_two_ranks_of_the_ascend_double(tmp_path):
    options = {"prefix": [sys.executable, "tools/fake-ascend"], "env": {"PADDLE_DISTRI_BACKEND": "xccl"}}
    outcomes = run_ranks(2, ["-c", ON_THE_DOUBLE, tmp_path / "report.txt"], timeout=300, **options)
    for rank, name in enumerate(["report.txt", "report.1.txt"]):
        assert outcomes[rank].returncode == 1, outcomes[rank].output
        expected = [
            "import paddle +ok",
            "chip +Ascend910B",
            f"rank {rank} of 2 on npu:{rank}, over HCCL",
            *(f"{algorithm} +ok" for algorithm in ("adaptive", "ring", "ulysses")),
            "allgather +FAILED.*gradient of query" if rank else "allgather +ok",
            f"ascend +ok on npu:{rank}",
            "operator calls.*\n.* ok\n.*FAILED.*key",
            "families on ascend.*\n.*GFLOP/s",
        ]
        report = (tmp_path / name).read_text()
        assert [pattern for pattern in expected if not re.search(pattern, report)] == [], outcomes[rank].output
