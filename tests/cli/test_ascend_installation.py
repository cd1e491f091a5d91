"""What the doctor and setup.py do on an Ascend machine, which each test lays out in a folder."""

import os
import re
import runpy
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from paddle_flashmask_npu.cli import doctor

ROOT = Path(__file__).resolve().parents[2]
SOUND = {"paddlepaddle": "3.2.0", "paddle-custom-npu": "3.2.0", "numpy": "1.26.4"}


@pytest.fixture
def examine(tmp_path, monkeypatch, flashmask):
    """Run the doctor on a machine with these packages, whose Paddle is this code, and whose plugin lacks these."""

    def run(packages=(), *, cann="8.0.0", paddle_code="", missing=(), variables=()):
        record = tmp_path / "cann" / "arm64-linux" / "ascend_toolkit_install.info"
        record.parent.mkdir(parents=True)
        record.write_text(f"package_name=Ascend-cann-toolkit\nversion={cann}\ninnerversion=V100\n")
        for name, version in (SOUND | dict(packages)).items():
            if version:
                folder = tmp_path / f"{name.replace('-', '_')}-{version}.dist-info"
                folder.mkdir()
                (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (tmp_path / "paddle.py").write_text(paddle_code)
        (tmp_path / "paddle_custom_device").mkdir()
        compiler = ["c++", "-shared", "-nostdlib", "-xc++", os.devnull, "-xnone", "-Wl,--no-as-needed"]
        for library in missing:  # They are there to link with, but not on the search path.
            subprocess.run([*compiler, f"-Wl,-soname,{library}", "-o", library], cwd=tmp_path, check=True)
        plugin = "paddle_custom_device/libpaddle-custom-npu.so"
        subprocess.run([*compiler, *missing, "-o", plugin], cwd=tmp_path, check=True)

        monkeypatch.setattr(metadata.DistributionFinder.Context, "path", [str(tmp_path)])
        monkeypatch.setattr(doctor, "_run_diagnostics", lambda say, tokens: say("Diagnostics ran") or True)
        monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "cann"))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        for name in ("CUSTOM_DEVICE_ROOT", "LD_LIBRARY_PATH", "LD_PRELOAD"):
            monkeypatch.delenv(name, raising=False)
        for name, value in dict(variables).items():
            monkeypatch.setenv(name, value)
        return flashmask("doctor")[:2]

    return run


def cures(report):
    return re.findall("Cure: (.*)", report)


def test_a_sound_installation(examine, monkeypatch):
    monkeypatch.setenv("FLAGS_use_stride_kernel", "0")
    monkeypatch.delenv("FLAGS_npu_jit_compile", raising=False)
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    status, report = examine({"paddlepaddle": "3.2.1"})
    expected = [
        "CANN +8.0.0",
        "jit_compile +on;.*=0",
        "stride_kernel +off",
        "libgomp +not preloaded",
        "Diagnostics ran",
    ]
    assert status == 0 and [pattern for pattern in expected if not re.search(pattern, report)] == []


def test_numpy_2_is_no_fault_on_a_cann_that_we_know_nothing_of(examine):
    assert examine({"numpy": "2.2.6"}, cann="8.5.0")[0] == 0


@pytest.mark.parametrize(
    ("packages", "cure"),
    [
        ({"numpy": "2.2.6"}, "pip install numpy==1.26.4"),
        ({"paddlepaddle": "3.3.1"}, "pip install paddlepaddle==3.2.0 -i .*/stable/cpu/"),
        ({"paddlepaddle": None}, "pip install paddlepaddle==3.2.0"),
        ({"paddlepaddle": "3.0.0", "paddle-custom-npu": "3.0.0.dev20250527"}, "==3.0.0.dev20250527 .*/nightly/cpu/"),
    ],
)
def test_a_wrong_package(examine, packages, cure):
    status, report = examine(packages)
    assert status == 1 and len(cures(report)) == 1 and re.search(cure, cures(report)[0])


@pytest.mark.parametrize("python", [(3, 10, 0), (3, 11, 0)])
def test_no_plugin(examine, monkeypatch, python):
    monkeypatch.setattr(sys, "version_info", python)
    status, report = examine({"paddle-custom-npu": None})
    assert status == 1 and "paddle-custom-npu is not installed" in report
    assert ("python3.10 -m pip" in report) == (python > (3, 10, 0))


def test_a_hidden_plugin(examine):
    status, report = examine(variables={"CUSTOM_DEVICE_ROOT": ""})
    assert status == 1 and cures(report) == ["unset CUSTOM_DEVICE_ROOT"]


def test_every_fault_is_found_at_once_though_paddle_does_not_import(examine):
    error = "raise ValueError('Fail to open library: libatb.so: cannot open shared object file\\n  [Hint: dso_handle]')"
    status, report = examine({"numpy": "2.0.2"}, paddle_code=error, missing=["libatb.so", "libascendcl.so"])
    expected = ["ascend-toolkit/set_env.sh", "nnal/atb/set_env.sh", "numpy==1.26.4", "nnal/atb/set_env.sh"]
    assert all(words in cure for words, cure in zip(expected, cures(report), strict=True))
    assert status == 1 and "Diagnostics ran" not in report


@pytest.mark.parametrize(
    ("paddle_code", "cure"),
    [
        ("raise ImportError('libgomp.so.1: cannot allocate memory in static TLS block')", "LD_PRELOAD"),
        ("raise ValueError('libtbe_adapter.so: undefined symbol: _ZN3Mki2Dl')", "that the plugin was built for"),
        ("import os; print('Call aclInit(nullptr) failed : 500000', flush=True); os._exit(255)", "npu-smi"),
        ("import os; os.kill(os.getpid(), 9)", "start again"),
    ],
)
def test_a_failed_import(examine, paddle_code, cure):
    status, report = examine(paddle_code=paddle_code)
    assert status == 1 and [cure in found for found in cures(report)] == [True]


def test_on_an_ascend_machine_pip_keeps_numpy_1_and_a_nightly_paddle(monkeypatch):
    from packaging.requirements import Requirement

    monkeypatch.chdir(ROOT)
    requirements = runpy.run_path("setup.py")["requirements"]
    monkeypatch.setattr(os.path, "isdir", lambda path: False)
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    elsewhere = {found.name: found.specifier for found in map(Requirement, requirements())}
    monkeypatch.setenv("ASCEND_HOME_PATH", "/opt/cann")
    on_ascend = {found.name: found.specifier for found in map(Requirement, requirements())}
    assert on_ascend.keys() == elsewhere.keys()
    assert "2.2.6" in elsewhere["numpy"] and "2.2.6" not in on_ascend["numpy"] and "1.26.4" in on_ascend["numpy"]
    assert "3.0.0.dev20250527" in on_ascend["paddlepaddle"] and "3.3.1" in on_ascend["paddlepaddle"]
