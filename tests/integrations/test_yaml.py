"""Training from the example YAML files under `flashmask run`, against stock PaddleFormers with `eager` attention."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

if not find_spec("paddleformers"):
    pytest.skip("needs PaddleFormers; see tools/test-trainers", allow_module_level=True)

import paddle

import paddle_flashmask_npu

from ..parallel.launch import ROOT, free_ports
from . import yaml_jobs
from .yaml_jobs import EXAMPLES, HAS_QWEN3, JOB_MARK, JOBS, STEPS

pytestmark = pytest.mark.slow
FLASHMASK_RUN = [sys.executable, "-m", "paddle_flashmask_npu.cli", "run"]


def output_of(command, folder, startup_code="", **variables):
    """Run a command with no network, and its ranks on loopback. Returns what it printed."""
    tested_tree = str(Path(paddle_flashmask_npu.__file__).parents[1])
    # The command puts site-packages first for its ranks, and the copy installed there may be an older one.
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.path.insert(0, {tested_tree!r})\n{startup_code}")
    search_path = [folder, tested_tree]
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # The command starts `python`.
        "PYTHONPATH": os.pathsep.join(map(str, search_path)),
        "HF_HUB_OFFLINE": "1",
        "POD_IP": "127.0.0.1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_ports(1)[0]),
        "GLOO_SOCKET_IFNAME": "lo",
        "FLASHMASK_NUM_THREADS": "1",
    }
    done = subprocess.run(
        ["timeout", "400", *map(str, command)],  # It ends the launcher and the ranks too.
        cwd=folder,
        env=environment | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    assert done.returncode == 0, done.stdout[-8000:]
    return done.stdout


def losses(output):
    """The loss of each step, and then that of the evaluation after the last."""
    found = [float(loss) for loss in re.findall(r" - (?:eval_)?loss: ([^,]+),", output)][: STEPS + 1]
    assert len(found) == STEPS + 1, output[-8000:]
    return found


def losses_by_job(output):
    return {part.split()[0]: losses(part) for part in output.split(JOB_MARK)[1:]}


def train_command(folder, output, **settings):
    settings |= yaml_jobs.overrides(folder, "sft", output)
    return ["paddleformers-cli", "train", EXAMPLES / "sft.yaml", *(f"{key}={value}" for key, value in settings.items())]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("yaml")
    yaml_jobs.write_model(folder / "model")
    return folder


@pytest.fixture(scope="module")
def stock(folder):
    command = [sys.executable, yaml_jobs.__file__, "--stock", folder, *JOBS]
    return losses_by_job(output_of(command, folder, CUSTOM_DEVICE_ROOT=""))


@pytest.fixture(scope="module")
def ours(folder):
    return losses_by_job(output_of([*FLASHMASK_RUN, sys.executable, yaml_jobs.__file__, folder, *JOBS], folder))


@pytest.mark.parametrize("job", JOBS)
def test_losses_are_those_of_eager(job, ours, stock):
    assert ours[job] == pytest.approx(stock[job], rel=1e-4)
    assert list(stock.values()).count(stock[job]) == 1  # Each job's settings took effect.


def test_context_parallelism_on_two_ranks(folder, stock):
    command = train_command(folder, "context", **{yaml_jobs.CONTEXT_PARALLEL_SETTING: 2})
    output = output_of([*FLASHMASK_RUN, *command], folder, PADDLE_NPROC_PER_NODE="2")
    assert losses(output) == pytest.approx(stock["sft"], rel=1e-4)
    assert "world_size: 2" in output and output.count("installed attention kernels") == 1
    assert list((folder / "context").glob("*.safetensors"))


# As the user's own sitecustomize, this reports what the first rank asked of the double.
REPORT_KERNELS = """
import atexit, json, os, sys

def report():
    sys.path.insert(0, {root!r})
    from tests.doubles import fake_ascend

    kernels = fake_ascend.kernels.counts()
    journal = fake_ascend._library().fakeAscendJournal(0).decode()
    with open("kernels.json", "w") as file:
        json.dump([list(kernels), fake_ascend.kernels.unsound(kernels), journal], file)

if os.environ.get("PADDLE_TRAINER_ID") == "0":
    atexit.register(report)
"""


@pytest.mark.skipif(not HAS_QWEN3, reason="the documented stack has PaddleFormers 0.4.1")
def test_qwen3_in_bfloat16_on_two_cards_of_the_ascend_double(folder, stock):
    own_folder = folder / "ascend"
    own_folder.mkdir()
    on_double = [sys.executable, ROOT / "tools" / "fake-ascend", "--cann", "8.0"]
    command = [*on_double, *FLASHMASK_RUN, *train_command(folder, "ascend/output", sep_parallel_degree=2)]
    output = output_of(command, own_folder, REPORT_KERNELS.format(root=str(ROOT)), ASCEND_RT_VISIBLE_DEVICES="2,3")

    # The reference is in float32, and bfloat16 keeps 8 bits.
    assert losses(output) == pytest.approx(stock["sft"], rel=2**-8)
    kernels, unsound, journal = json.loads((own_folder / "kernels.json").read_text())
    assert ["matmul", "bfloat16"] in kernels and "FlashAttentionUnpaddingScoreGrad" in journal
    assert "slow portable path" not in output
    # Paddle 3.3 divides by a number with a new kernel, which our list of the plugin's kernels is too old to hold.
    is_documented_paddle = paddle.__version__.startswith("3.2.")
    assert unsound == ([] if is_documented_paddle else ["div_scale has no float32 NPU kernel"])
