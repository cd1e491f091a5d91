"""The doctor's trial of a backend that has never run on its device. It could hang or crash, so it gets a process."""

import subprocess
import sys
from collections.abc import Callable

_CHILD = ("-u", "-m", f"{__package__}.trial_process")
_TIME_LIMIT_SECONDS = 15 * 60
_ERROR_LINES = 40


def run_trial(backend: str, device: str, tokens: int | None, say: Callable[[str], None]) -> bool:
    """Build, check and time a backend on a device such as ``"npu:0"``. Return whether it works."""
    say(f"\nTrial of {backend} (built, checked against the portable backend, and timed, in a child process)")
    command = [sys.executable, *_CHILD, backend, device, str(tokens or 0)]
    problem = None
    try:
        child = subprocess.run(command, capture_output=True, timeout=_TIME_LIMIT_SECONDS)
    except subprocess.TimeoutExpired as expired:
        lines = _lines(expired.stdout)
        problem = f"it was stopped after {_TIME_LIMIT_SECONDS} s. If the kernel hung, the device may need a reset"
    else:
        lines = _lines(child.stdout)
        if child.returncode:
            lines += _lines(child.stderr)[-_ERROR_LINES:]
            problem = f"it ended with status {child.returncode}"
    for line in lines:
        say(f"  {line}")
    if problem is not None:
        say(f"  FAILED: {problem}. Don't use {backend} on this machine.")
    return problem is None


def _lines(output: bytes | None) -> list[str]:
    return (output or b"").decode(errors="replace").splitlines()
