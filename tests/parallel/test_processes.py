"""Real processes. A start is costly, so each size starts once and runs many checks; see gloo_worker.py."""

import os
import subprocess
import sys
from functools import cache

import pytest

from .launch import ROOT, free_ports, launch, run_ranks

pytestmark = pytest.mark.slow

WORKER = ["-m", "tests.parallel.gloo_worker"]
EVERY_SIZE = ["families", "random_masks", "scenarios", "dropout_and_recompute", "a_rank_that_raises"]
OUT_OF_STEP = ["backward_passes_in_another_order", "a_rank_that_skips_backward"]
CHECKS = {
    2: [*EVERY_SIZE, *OUT_OF_STEP, "a_later_call_that_differs", "a_step_longer_than_gloos_timeout", "fleets_sep_group"],
    3: [*EVERY_SIZE, *OUT_OF_STEP, "masks_of_many_runs", "a_rank_that_dies"],
    4: [*EVERY_SIZE, "meshes"],
}
TIME_LIMIT = 600


@cache
def outcomes(world_size):
    return run_ranks(world_size, [*WORKER, *CHECKS[world_size]], timeout=TIME_LIMIT)


@pytest.mark.parametrize(("world_size", "name"), [(size, name) for size, names in CHECKS.items() for name in names])
def test_on_gloo(world_size, name):
    logs = [outcome.output for outcome in outcomes(world_size)]
    assert all(f"passed {name}\n" in log for log in logs), "\n=====\n".join(log[-3000:] for log in logs)


@pytest.mark.parametrize(("library", "world_size"), [("gloo", 2), ("xccl", 3)])
def test_on_the_ascend_double(library, world_size):
    options = {"prefix": [sys.executable, "tools/fake-ascend"], "env": {"PADDLE_DISTRI_BACKEND": library}}
    launch(world_size, ["-m", "tests.parallel.ascend_worker"], timeout=TIME_LIMIT, **options)


def test_the_example_trains_under_paddles_launcher(tmp_path):
    options = ["--nproc_per_node", "2", "--ips", "127.0.0.1", "--host", "127.0.0.1", "--log_dir", str(tmp_path)]
    command = [sys.executable, "-m", "paddle.distributed.launch", *options, "--start_port", str(free_ports(1)[0])]
    launcher = subprocess.Popen(
        [*command, str(ROOT / "examples" / "context_parallel.py"), "--steps", "12"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PADDLE_DISTRI_BACKEND": "gloo", "FLASHMASK_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        output = launcher.communicate(timeout=TIME_LIMIT)[0]
    finally:
        launcher.terminate()  # It then ends its ranks, which a kill would leave running.
        launcher.wait(60)
    assert launcher.returncode == 0, output
    rows = [line.split() for line in (tmp_path / "workerlog.0").read_text().splitlines() if line.startswith("step")]
    split, alone = ([float(row[column]) for row in rows] for column in (3, -1))
    assert len(split) == 12
    assert split == pytest.approx(alone, abs=2e-3)
    assert split[-1] < 0.8 * split[0]
