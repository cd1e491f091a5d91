"""Builds the double and gives the environment that loads it. It needs only the standard library and a C++ compiler."""

import fcntl
import hashlib
import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
CACHE = SOURCES.parents[2] / "build" / "fake-ascend"
COMPILER = [os.environ.get("CXX", "c++"), "-std=c++17", "-march=native"]
FLAGS = ["-shared", "-fPIC", "-Wall", "-Wextra"]
OPTIMIZE = ["-O2", "-ftree-vectorize", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math"]

# For each release of CANN, its operator libraries and the groups of entry points in each.
RELEASES = {
    "latest": {"libopapi.so": ["GENERAL", "8_0", "NEWER"]},
    "8.0": {"libopapi.so": ["GENERAL", "8_0"]},
    "split": {"libopapi.so": ["GENERAL"], "libopapi_transformer.so": ["8_0", "NEWER"]},
    "no-attention": {"libopapi.so": ["GENERAL"]},
    "missing": {},
}
RUNTIME = ["runtime", "memory", "stream"]
OPERATORS = ["tensor", "executor", "layout", "softmax", "attention_checks", "attention", "nsa", "dropout", "movement"]


def environment(paddle: Path, release: str) -> dict[str, str]:
    """The variables that put the Paddle installed at `paddle` on the double, which is built if need be."""
    cann = sorted(SOURCES.glob("cann/*"))
    plugin_inputs = [*cann, *sorted(SOURCES.glob("plugin/*")), paddle / "version" / "__init__.py"]
    base = _cached("base", cann, _build_base)
    operators = _cached(release, cann, lambda folder: _build_operators(folder, base, release))
    plugin = _cached("plugin", plugin_inputs, lambda folder: _build_plugin(folder, base, paddle))
    return {
        "FAKE_ASCEND": release,
        "CUSTOM_DEVICE_ROOT": str(plugin),
        "LD_LIBRARY_PATH": _in_front("LD_LIBRARY_PATH", operators, base),
        "LD_PRELOAD": _in_front("LD_PRELOAD", plugin / "preload" / "libkernel_log.so"),
        # As in Paddle's own NPU image.
        "FLAGS_use_stride_kernel": "0",
        "FLAGS_allocator_strategy": "naive_best_fit",
        "PADDLE_XCCL_BACKEND": "npu",
    }


def _in_front(variable: str, *paths: Path) -> str:
    """A search path with `paths` first, less the folders of a double that this process already runs on."""
    others = [path for path in os.environ.get(variable, "").split(":") if path and not path.startswith(str(CACHE))]
    return ":".join([*map(str, paths), *others])


def _cached(name: str, inputs: list[Path], build: Callable[[Path], None]) -> Path:
    """A folder that `build` has filled, for these input files, this compiler and this processor."""
    digest = hashlib.sha256(subprocess.check_output([*COMPILER, "-dM", "-E", "-xc++", os.devnull]))
    for path in [Path(__file__), *inputs]:
        digest.update(path.read_bytes())
    folder = CACHE / f"{name}-{digest.hexdigest()[:12]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            unfinished = CACHE / "unfinished"
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
            build(unfinished)
            unfinished.rename(folder)
    return folder


def _compile(library: Path, folder: str, sources: list[str], *options: str) -> None:
    # One translation unit, because the standard headers cost more than our own code.
    unit = "".join(f'#include "{SOURCES / folder / source}.cc"\n' for source in sources)
    # Paddle unloads its plugins on exit, while our thread for transfers still runs: hence nodelete.
    link = ["-o", str(library), f"-Wl,-soname,{library.name}", "-Wl,--no-as-needed,-z,nodelete"]
    subprocess.run([*COMPILER, *FLAGS, "-xc++", "-", *link, *options], input=unit, text=True, check=True)


def _build_base(folder: Path) -> None:
    _compile(folder / "libascendcl.so", "cann", RUNTIME, "-pthread")
    _compile(folder / "libnnopbase.so", "cann", OPERATORS, *OPTIMIZE, f"-L{folder}", "-lascendcl")


def _build_operators(folder: Path, base: Path, release: str) -> None:
    for library, groups in RELEASES[release].items():
        defines = [f"-DWITH_{group}" for group in groups]
        _compile(folder / library, "cann", ["opapi"], *defines, f"-L{base}", "-lnnopbase", "-lascendcl")


def _build_plugin(folder: Path, base: Path, paddle: Path) -> None:
    options = [f"-isystem{paddle}/include", f"-L{paddle}/libs", "-lphi_core", "-ldl"]
    (folder / "linked").mkdir()
    _compile(folder / "linked" / "libbfloat16_kernels.so", "plugin", ["bfloat16"], *options, "-lcommon")
    options += [f"-L{folder}/linked", "-lbfloat16_kernels", "-Wl,-rpath,$ORIGIN/linked"]
    options += [f"-L{base}", "-lnnopbase", "-lascendcl"]
    _compile(
        folder / "libpaddle-custom-npu.so", "plugin", ["device", "collectives", "kernels", "comparisons"], *options
    )
    (folder / "preload").mkdir()  # Paddle takes every library in the folder itself for a plugin
    _compile(folder / "preload" / "libkernel_log.so", "plugin", ["kernel_log"], "-ldl")
