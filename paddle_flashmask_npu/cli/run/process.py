"""What ``flashmask run`` does inside each process that has loaded Paddle."""

import os
import sys
from contextlib import suppress
from importlib import metadata
from types import ModuleType

import paddle

from ... import __version__, installation
from ...integrations import workarounds
from ...integrations.imports import when_imported
from . import put_startup_folder_first

# A process that has printed the line sets this, so that its launcher and its ranks don't repeat it.
_ANNOUNCED = "FLASHMASK_RUN_ANNOUNCED"


def install() -> None:
    """Install the kernels, the trainers' hooks and the workarounds, and say so once. It imports no trainer."""
    installation.install()
    workarounds.install()
    for package in workarounds.FORMERS_PACKAGES:
        when_imported(f"{package}.cli.cli", _prepare_formers_command)
    if _ANNOUNCED not in os.environ:
        os.environ[_ANNOUNCED] = "1"
        print(_summary(), file=sys.stderr, flush=True)


def _summary() -> str:
    """Return the line that says what was installed."""
    devices = ["cpu", *(paddle.device.get_all_custom_device_type() or [])]
    line = f"flashmask run: paddle_flashmask_npu {__version__} installed attention kernels for {' and '.join(devices)}"
    for package in workarounds.TRAINER_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            line += f", and hooks for {package} {metadata.version(package)}"
    return line


def _prepare_formers_command(module: ModuleType) -> None:
    """Let ``paddleformers-cli`` start ranks that have this package installed, on a CPU or on any NPUs."""
    # The command has just put site-packages first on PYTHONPATH, where another sitecustomize would hide ours.
    put_startup_folder_first()
    # It names cards by CANN's variable. The launcher numbers them from 0, unless its own variable names them too.
    if cards := os.environ.get("ASCEND_RT_VISIBLE_DEVICES"):
        os.environ.setdefault("NPU_VISIBLE_DEVICES", cards)
    if paddle.get_device() != "cpu":
        return
    # It takes a CPU for a machine with no GPUs, and gives Paddle's launcher an empty list, which is an error.
    if not os.environ.get("CUDA_VISIBLE_DEVICES"):
        ranks = int(os.environ.get("PADDLE_NPROC_PER_NODE", "1"))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(ranks)))
    os.environ.setdefault("PADDLE_DISTRI_BACKEND", "gloo")
