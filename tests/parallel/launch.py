"""Starts gloo ranks on loopback, with a hard time limit. Standard library only, so any environment can use it."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
GRACE_SECONDS = 10
"""How long the other ranks have to end by themselves once one has failed."""


class Outcome(NamedTuple):
    returncode: int | None
    """None if the rank had to be killed."""
    output: str


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [held.getsockname()[1] for held in sockets]


def rank_environments(world_size):
    master, *endpoints = (f"127.0.0.1:{port}" for port in free_ports(world_size + 1))
    shared = {
        "GLOO_SOCKET_IFNAME": "lo",
        "PADDLE_DISTRI_BACKEND": "gloo",
        "PADDLE_MASTER": master,
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_TRAINERS_NUM": str(world_size),
        "PADDLE_LOCAL_SIZE": str(world_size),
        "FLASHMASK_NUM_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTHONUNBUFFERED": "1",
    }
    return [
        shared | {"PADDLE_TRAINER_ID": str(rank), "PADDLE_RANK_IN_NODE": str(rank), "PADDLE_CURRENT_ENDPOINT": endpoint}
        for rank, endpoint in enumerate(endpoints)
    ]


def run_ranks(world_size, arguments, *, python=sys.executable, timeout=120, env=None, prefix=()):
    """Run ``[*prefix, python, *arguments]`` once for each rank, in the repository's root, and say how each ended."""
    command = [str(word) for word in (*prefix, python, *arguments)]
    with ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("w+", errors="replace")) for _ in range(world_size)]
        ranks = []
        for log, own in zip(logs, rank_environments(world_size), strict=True):
            variables = os.environ | own | (env or {})
            ranks.append(subprocess.Popen(command, cwd=ROOT, env=variables, stdout=log, stderr=subprocess.STDOUT))
            stack.callback(_end, ranks[-1])
        deadline = time.monotonic() + timeout
        while None in (codes := [rank.poll() for rank in ranks]) and time.monotonic() < deadline:
            if any(codes):
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            time.sleep(0.05)
        for log in logs:
            log.seek(0)
        return [Outcome(code, log.read()) for code, log in zip(codes, logs, strict=True)]


def launch(world_size, arguments, **options):
    """As `run_ranks`, but every rank must succeed. Returns what each printed."""
    outcomes = run_ranks(world_size, arguments, **options)
    if any(outcome.returncode != 0 for outcome in outcomes):
        raise AssertionError(
            "\n".join(
                f"--- rank {rank}: {'killed' if code is None else f'exit code {code}'}\n{output[-6000:]}"
                for rank, (code, output) in enumerate(outcomes)
            )
        )
    return [outcome.output for outcome in outcomes]


def _end(process):
    process.kill()
    process.wait()
