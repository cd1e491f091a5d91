"""``flashmask doctor``: report what is installed, what works, and how fast it is."""

import os
import platform
from collections.abc import Callable
from contextlib import nullcontext, suppress
from importlib import metadata
from pathlib import Path

from ... import __version__
from . import ascend

_PACKAGES = ("paddlepaddle", "paddlepaddle-gpu", "paddle-custom-npu", "numpy", "einops", "triton", "matplotlib")
_TRAINERS = ("paddlenlp", "paddleformers")
_SETTINGS = (
    "FLASHMASK_CPU_ISA",
    "FLASHMASK_NUM_THREADS",
    "OMP_NUM_THREADS",
    "FLASHMASK_BACKEND",
    "ASCEND_HOME_PATH",
    "PTO_LIB_PATH",
    "CUSTOM_DEVICE_ROOT",
)


def run(report: Path | None, tokens: int | None) -> int:
    """Print the report, and copy it to the file ``report`` if one is given. Return 0, or 1 if a check failed."""
    rank = os.environ.get("PADDLE_TRAINER_ID", "0")
    if report and rank != "0":
        report = report.with_name(f"{report.stem}.{rank}{report.suffix}")
    with report.open("w", encoding="utf-8") if report else nullcontext() as file:

        def say(line: str) -> None:
            # Each line is flushed, so that a crash in a driver still leaves a report of what came before it.
            print(line, flush=True)
            if file:
                print(line, file=file, flush=True)

        # Paddle sets some environment variables when it loads, so these come first.
        _report_versions(say)
        _report_settings(say)
        installation = ascend.check_installation(say)
        healthy = installation.paddle_loads and _run_diagnostics(say, tokens) and installation.healthy
        say("\nEvery check that could run passed." if healthy else "\nSome checks FAILED.")
    if report:
        print(f"Wrote {report}")
    return 0 if healthy else 1


def _report_versions(say: Callable[[str], None]) -> None:
    """List the versions of this package, Python, the system and each related package that is installed."""
    versions = {"paddle_flashmask_npu": __version__, "python": platform.python_version(), "system": platform.platform()}
    for name in (*_PACKAGES, *_TRAINERS):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    say("Versions")
    for name, version in versions.items():
        say(f"  {name:24}{version}")


def _report_settings(say: Callable[[str], None]) -> None:
    """List the environment variables that affect this package, if any are set."""
    names = [name for name in _SETTINGS if name in os.environ]
    if names:
        say("\nSettings")
    for name in names:
        say(f"  {name:24}{os.environ[name]}")


def _run_diagnostics(say: Callable[[str], None], tokens: int | None) -> bool:
    """Load Paddle and check the devices and backends. Return whether everything that could run passed."""
    try:
        from .diagnostics import Diagnostics
    except Exception as error:
        say(f"\nFAILED: Paddle does not load: {type(error).__name__}: {error}")
        return False
    return Diagnostics(say).run(tokens)
