"""``flashmask doctor``: what is installed, what works, and how fast."""

import os
import platform
from collections.abc import Callable
from contextlib import nullcontext
from importlib import metadata
from pathlib import Path

from .. import __version__

_PACKAGES = ("paddlepaddle", "paddlepaddle-gpu", "paddle-custom-npu", "numpy", "einops", "triton", "matplotlib")
_TRAINERS = ("paddlenlp", "paddleformers")
_SETTINGS = ("FLASHMASK_CPU_ISA", "FLASHMASK_NUM_THREADS", "OMP_NUM_THREADS", "ASCEND_HOME_PATH", "CUSTOM_DEVICE_ROOT")


def run(report: Path | None, tokens: int | None) -> int:
    with report.open("w", encoding="utf-8") if report else nullcontext() as file:

        def say(line: str) -> None:
            # Line by line, so that a crash in a driver still leaves a report of what came before it.
            print(line, flush=True)
            if file:
                print(line, file=file, flush=True)

        healthy = _examine(say, tokens)
        say("\nEvery check that could run passed." if healthy else "\nSome checks FAILED.")
    if report:
        print(f"Wrote {report}")
    return 0 if healthy else 1


def _examine(say: Callable[[str], None], tokens: int | None) -> bool:
    say("Versions")
    for name, version in _versions().items():
        say(f"  {name:24}{version}")
    # Read before Paddle loads, as it sets some of these itself.
    if settings := [name for name in _SETTINGS if name in os.environ]:
        say("\nSettings")
    for name in settings:
        say(f"  {name:24}{os.environ[name]}")
    try:
        from .checkup import Checkup
    except Exception as error:
        say(f"\nFAILED: Paddle does not load: {type(error).__name__}: {error}")
        return False
    return Checkup(say).run(tokens)


def _versions() -> dict[str, str]:
    versions = {"paddle_flashmask_npu": __version__, "python": platform.python_version(), "system": platform.platform()}
    for name in (*_PACKAGES, *_TRAINERS):
        if found := next(iter(metadata.distributions(name=name)), None):
            versions[name] = found.version
    return versions
