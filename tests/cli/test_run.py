"""`flashmask run`, on programs that need no trainer. tests/integrations/test_yaml.py has those that do."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
RUN = [sys.executable, "-m", "paddle_flashmask_npu.cli", "run"]


def environment(*folders):
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*folders, ROOT])), "PYTHONWARNINGS": "ignore"}


def run(*command, folders=(), prefix=RUN, **options):
    options |= {"env": environment(*folders), "capture_output": True, "text": True, "timeout": 120}
    return subprocess.run([*prefix, *map(str, command)], **options)


def test_the_command_gets_its_arguments_and_streams_and_gives_its_status():
    done = run("--", "sh", "-c", 'cat; echo "$@"; echo oops >&2; exit 7', "sh", "-h", "--", "a b", input="in ")
    assert (done.returncode, done.stdout, done.stderr) == (7, "in -h -- a b\n", "oops\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_a_signal_reaches_the_command(number):
    command = [*RUN, "sh", "-c", "echo ready; exec sleep 60"]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(30) == -number


def test_a_command_that_cannot_start(tmp_path, flashmask):
    status, _, errors = flashmask("run")
    assert status == 2 and "give a command" in errors
    missing = run("no-such-command")
    assert missing.returncode == 127 and "can't run 'no-such-command'" in missing.stderr
    (tmp_path / "train.py").touch()
    script = run(tmp_path / "train.py")
    assert script.returncode == 126 and "write python before it" in script.stderr


@pytest.mark.parametrize("own_file", [None, "print('mine ran')", "import no_such_module"])
def test_a_python_that_never_imports_paddle_is_as_it_was(tmp_path, own_file):
    if own_file:
        (tmp_path / "sitecustomize.py").write_text(own_file)
    program = "import sys; print(sys.path, sorted(set(sys.modules) - {'sitecustomize'}))"
    if own_file and "print" in own_file:
        program += "; import sitecustomize; print(sitecustomize.__file__)"
    alone = run(sys.executable, "-c", program, folders=[tmp_path], prefix=[])
    twice = run(*RUN, sys.executable, "-c", program, folders=[tmp_path])
    # The two commands in front are Pythons too, and run the file first.
    assert twice.returncode == 0 and twice.stdout.endswith(alone.stdout) and twice.stderr.endswith(alone.stderr)
    assert "flashmask" not in twice.stderr


PARENT_AND_CHILD = """
import importlib.util, subprocess, sys

assert importlib.util.find_spec("paddle") and "paddle" not in sys.modules
if sys.argv[1:]:
    from paddle_flashmask_npu import flashmask_attention  # Here it is one of our modules that first imports Paddle.
import paddle

zeros = paddle.zeros([1, 4, 1, 1])
value = paddle.to_tensor([1.0, 2.0, 3.0, 4.0]).reshape([1, 4, 1, 1])
indices = paddle.to_tensor([2, 2, 4, 4], "int32").reshape([1, 1, 4, 1])
print(paddle.nn.functional.flashmask_attention(zeros, zeros, value, indices, causal=True).flatten().tolist())
if not sys.argv[1:]:
    subprocess.run([sys.executable, __file__, "child"], check=True)
"""


@pytest.mark.slow
def test_paddles_own_function_works_in_a_program_and_in_its_child(tmp_path):
    (tmp_path / "program.py").write_text(PARENT_AND_CHILD)
    done = run(sys.executable, tmp_path / "program.py")
    assert done.stdout == "[1.0, 1.5, 3.0, 3.5]\n" * 2, done.stderr
    assert done.stderr.count("flashmask run:") == 1 and "installed attention kernels for cpu" in done.stderr


def test_a_program_does_not_go_on_without_us(tmp_path):
    (tmp_path / "paddle.py").touch()  # A Paddle in which nothing can be installed.
    program = "try:\n import paddle\nexcept Exception:\n pass\nprint('training')"
    done = run(sys.executable, "-c", program, folders=[tmp_path])
    assert (done.returncode, done.stdout) == (1, "") and "can't install paddle_flashmask_npu" in done.stderr


def test_paddles_own_import_error_reaches_the_program(tmp_path):
    (tmp_path / "paddle.py").write_text("raise OSError('libatb.so is missing')")
    done = run(sys.executable, "-c", "import paddle", folders=[tmp_path])
    assert done.stderr.endswith("OSError: libatb.so is missing\n")
