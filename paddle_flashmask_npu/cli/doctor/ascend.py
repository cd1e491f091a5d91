"""The doctor's checks of an Ascend machine's installation. They import no Paddle, whose import fails if it is wrong."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

_DEFAULT_TOOLKIT = "/usr/local/Ascend/ascend-toolkit/latest"
_PLUGIN = "paddle-custom-npu"
_PLUGIN_LIBRARY = "libpaddle-custom-npu.so"
_PLUGIN_PYTHON = (3, 10)
# Reports show CANN's operator compiler failing with NumPy 2 up to this release. We know nothing of later ones.
_LAST_CANN_FOR_NUMPY_1 = (8, 2)
_IMPORT_SECONDS = 300

_GUIDE = "see docs/ascend.md"
_PRELOAD_OPENMP = "export LD_PRELOAD=/usr/lib/aarch64-linux-gnu/libgomp.so.1:$LD_PRELOAD"
_MOUNT_DRIVER = "check that npu-smi info works, and start the container with /usr/local/Ascend/driver mounted"

# Each library that the plugin links, with the product that it belongs to, and the cure if it is not found.
_LIBRARIES = {
    "libascendcl.so": ("CANN", "source /usr/local/Ascend/ascend-toolkit/set_env.sh"),
    "libatb.so": ("NNAL", "install CANN's NNAL package, then source /usr/local/Ascend/nnal/atb/set_env.sh"),
    "libascend_hal.so": ("the driver", _MOUNT_DRIVER),
}
# The cure for each of these words in the error of `import paddle`.
_IMPORT_CURES = {
    "static TLS": _PRELOAD_OPENMP,
    "undefined symbol": f"use the Paddle, CANN and NNAL releases that the plugin was built for; {_GUIDE}",
    "aclInit": f"{_MOUNT_DRIVER}; and use the CANN release that the plugin was built for",
    **{library: cure for library, (_, cure) in _LIBRARIES.items()},
}
# What each flag does when it is on, as it is by default.
_FLAGS = {
    "FLAGS_npu_jit_compile": "some of Paddle's kernels compile again for each new shape",
    "FLAGS_use_stride_kernel": "Paddle's own NPU image turns it off",
}


class Finding(NamedTuple):
    """One line of the report."""

    label: str
    text: str
    cure: str | None = None
    """What to do, if this is a fault."""


class Verdict(NamedTuple):
    """What the checks of the installation found."""

    healthy: bool
    paddle_loads: bool
    """False if importing Paddle is known to fail. It could then end the doctor's process too."""


def check_installation(say: Callable[[str], None]) -> Verdict:
    """Report each part of the installation, and the cure for each fault. Without CANN or the plugin, say nothing."""
    toolkit = Path(os.environ.get("ASCEND_HOME_PATH") or _DEFAULT_TOOLKIT)
    plugin = _plugin_library()
    if plugin is None and not toolkit.is_dir():
        return Verdict(healthy=True, paddle_loads=True)

    say("\nAscend installation")
    cann = _cann_version(toolkit)
    findings = [
        Finding("CANN", f"{cann or 'no version found'} in {toolkit}"),
        *_check_plugin(plugin),
        _check_numpy(cann),
        *_describe_settings(),
    ]
    for finding in findings:
        _report(say, finding)
    paddle_import = _try_importing_paddle()
    _report(say, paddle_import)
    return Verdict(healthy=not any(finding.cure for finding in findings), paddle_loads=paddle_import.cure is None)


def _report(say: Callable[[str], None], finding: Finding) -> None:
    say(f"  {finding.label:23} {'FAILED: ' if finding.cure else ''}{finding.text}")
    if finding.cure:
        say(f"  {'':23} Cure: {finding.cure}")


def _installed_version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def _major_minor(version: str) -> tuple[int, ...]:
    """Return ``(8, 0)`` for a version such as ``"8.0.RC2"``."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _plugin_library() -> Path | None:
    """Return the plugin's file, from where Paddle would load it, or None if there is none."""
    folders = [str(found.locate_file("paddle_custom_device")) for found in metadata.distributions(name=_PLUGIN)]
    folder = os.environ.get("CUSTOM_DEVICE_ROOT", folders[0] if folders else "")
    library = Path(folder, _PLUGIN_LIBRARY)
    return library if folder and library.exists() else None


def _cann_version(toolkit: Path) -> str | None:
    """Return the version that CANN's installer recorded, such as ``"8.0.0"``, or None."""
    for record in toolkit.glob("*-linux/ascend_toolkit_install.info"):
        if found := re.search(r"^version=(\S+)", record.read_text(errors="replace"), re.MULTILINE):
            return found[1]
    return None


def _check_plugin(plugin: Path | None) -> list[Finding]:
    """Check that the plugin is there, that it goes with this Paddle, and that its libraries are found."""
    if plugin is None and _installed_version(_PLUGIN) and "CUSTOM_DEVICE_ROOT" in os.environ:
        return [Finding("plugin", "CUSTOM_DEVICE_ROOT names a folder without it", "unset CUSTOM_DEVICE_ROOT")]
    if plugin is None:
        findings = [Finding("plugin", f"{_PLUGIN} is not installed", f"install it from Paddle's index; {_GUIDE}")]
        if sys.version_info[:2] > _PLUGIN_PYTHON:
            problem = f"{platform.python_version()} is newer than the plugin's wheels"
            findings.append(Finding("python", problem, "install everything with python3.10 -m pip"))
        return findings

    findings = [_check_plugin_version(plugin)]
    # Loading the plugin would name only the first library that is missing.
    links = subprocess.run(["ldd", plugin], capture_output=True, text=True, errors="replace").stdout
    for library, (product, cure) in _LIBRARIES.items():
        if f"{library} => not found" in links:
            findings.append(Finding(library, f"the plugin needs this library of {product}, and can't find it", cure))
    return findings


def _check_plugin_version(plugin: Path) -> Finding:
    """Check that the plugin and Paddle are of one release. A nightly build counts as a release of its own."""
    version = _installed_version(_PLUGIN)
    paddle_version = _installed_version("paddlepaddle")
    if version in (None, "0.0.0") or paddle_version == "0.0.0":
        return Finding("plugin", f"built from source, in {plugin.parent}")
    index = _package_index(version)
    is_same_release = _major_minor(version) == _major_minor(paddle_version or "")
    if is_same_release and index == _package_index(paddle_version or ""):
        return Finding("plugin", f"{version}, which goes with Paddle {paddle_version}")
    return Finding(
        "plugin",
        f"{version} does not go with Paddle {paddle_version}" if paddle_version else "Paddle is not installed",
        f"pip install paddlepaddle=={version} -i $PADDLE_INDEX/{index}/cpu/, which is Paddle's own index; {_GUIDE}",
    )


def _package_index(version: str) -> str:
    """Return the name of the one of Paddle's two package indexes that holds this version."""
    return "nightly" if "dev" in version else "stable"


def _check_numpy(cann: str | None) -> Finding:
    version = metadata.version("numpy")
    if cann and _major_minor(cann) <= _LAST_CANN_FOR_NUMPY_1 and _major_minor(version) >= (2, 0):
        problem = f"CANN {cann} can't compile operators with NumPy {version}, and gives error 500001"
        return Finding("numpy", problem, "pip install numpy==1.26.4")
    return Finding("numpy", version)


def _describe_settings() -> list[Finding]:
    """Return the two flags, and on Arm the preloaded OpenMP library. These give advice, and are never faults."""
    findings = []
    for flag, effect in _FLAGS.items():
        is_on = os.environ.get(flag, "1")[:1] in "tTyY1"  # The plugin reads it so, and takes an empty value for on.
        findings.append(Finding(flag, f"on; {effect}, so export {flag}=0" if is_on else "off"))
    if platform.machine() == "aarch64":
        is_preloaded = "libgomp" in os.environ.get("LD_PRELOAD", "")
        advice = f"not preloaded; if an import fails on a static TLS block, {_PRELOAD_OPENMP}"
        findings.append(Finding("libgomp", "preloaded" if is_preloaded else advice))
    return findings


def _try_importing_paddle() -> Finding:
    """Import Paddle in another process, because the plugin ends its process if the device fails to start."""
    label = "import paddle"
    command = [sys.executable, "-c", "import paddle"]
    try:
        trial = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_IMPORT_SECONDS)
    except subprocess.TimeoutExpired:
        return Finding(label, f"it did not finish in {_IMPORT_SECONDS} s", _MOUNT_DRIVER)
    if trial.returncode == 0:
        return Finding(label, "ok")
    lines = [line.strip() for line in (trial.stdout + trial.stderr).splitlines() if line.strip()]
    for line in reversed(lines):
        for symptom, cure in _IMPORT_CURES.items():
            if symptom in line:
                return Finding(label, line, cure)
    error = " ".join(lines[-2:]) or f"it ended with status {trial.returncode}"
    return Finding(label, error, f"mend the faults above, or start again from Paddle's image; {_GUIDE}")
