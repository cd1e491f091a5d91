"""Builds the pto backend's source with GCC, and the CANN folder that stands in for a user's. It needs no Paddle.

Run as a program, it is the stand-in for ``bisheng``: it checks the command line, and builds for the simulator.
"""

import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
KERNEL = HERE.parents[2] / "paddle_flashmask_npu" / "backends" / "pto" / "kernel"
CACHE = HERE.parents[2] / "build" / "pto"

# tools/check-pto sets both.
GCC = os.environ.get("FLASHMASK_PTO_GCC")
PTO = os.environ.get("PTO_LIB_PATH")

WARNINGS = ["-Wall", "-Wextra", "-Werror"]
SHARED = ["-fPIC", "-shared", "-static-libstdc++", "-static-libgcc", "-Wl,--exclude-libs,ALL,-Bsymbolic"]
SIMULATOR = ["-std=c++23", "-O2", "-march=native", "-fno-gnu-unique", "-D__CPU_SIM", "-DPTO_CPU_SIM_ENABLE_BF16"]
# The cost model's own headers need -fconcepts. _DEBUG turns on the 910B headers' checks at run time.
COST_MODEL = [
    "-std=c++17",
    "-fconcepts",
    "-D__COSTMODEL",
    "-D__NPU_ARCH__=2201",
    "-DPTO_COMM_NOT_SUPPORTED",
    "-D_DEBUG",
]

CORE_MACROS = {"cube": "__DAV_C220_CUBE__", "vector": "__DAV_C220_VEC__"}
LAUNCH = re.compile(r"flashmask_kernel<<<(.*)>>>\(")
HOST_FUNCTION = re.compile(r'^extern "C" (?!__global__)', re.MULTILINE)


def kernel_entry(text: str) -> str:
    """The part of kernel.cpp before the host's functions."""
    return text[: HOST_FUNCTION.search(text).start()]


def one_unit(source: Path, prelude: str) -> str:
    """The three compilations that bisheng makes of a source, as one text: each core's entry, and then the host's."""
    text = source.read_text()
    parts = [f'#include "{prelude}"']
    for core, macro in CORE_MACROS.items():
        entry = kernel_entry(text).replace("flashmask_kernel", f"flashmask_{core}")
        parts += [f"#define {macro}", entry, f"#undef {macro}"]
    parts.append(LAUNCH.sub(r"stand_in::launch(flashmask_cube, flashmask_vector, \1, ", text))
    return "\n".join(parts)


def run_gcc(unit: str, *options: str) -> None:
    includes = [f"-I{HERE}", f"-I{KERNEL}", f"-isystem{PTO}/include"]
    subprocess.run([GCC, *WARNINGS, *includes, "-xc++", "-", *options], input=unit, text=True, check=True)


def fingerprint() -> str:
    """A digest of the kernel, and of the files here that go into a build of it."""
    files = [Path(__file__), *HERE.glob("*.h"), *HERE.glob("include/*/*"), *KERNEL.iterdir()]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).hexdigest()[:12]


def cost_model_library() -> Path:
    """The kernel on the 910B's headers, in the device's dialect."""
    library = CACHE / f"cost-model-{fingerprint()}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        unit = one_unit(KERNEL / "kernel.cpp", "cost_model.h")
        run_gcc(unit, *COST_MODEL, *SHARED, "-O1", f"-I{HERE}/include", "-o", str(library))
    return library


def check_syntax_for(core: str) -> None:
    """Raise unless one core's compilation stands alone, with no macro of ours between it and PTO."""
    entry = kernel_entry((KERNEL / "kernel.cpp").read_text())
    options = [f"-D{CORE_MACROS[core]}", "-DFLASHMASK_BFLOAT16", f"-I{HERE}/include", "-fsyntax-only", "-Wpedantic"]
    run_gcc(f'#include "device_headers.h"\n{entry}', *COST_MODEL, *options)


def cann_folder() -> Path:
    """A folder with the parts of CANN that the backend needs. This process must be on the Ascend double."""
    double = next(path for path in os.environ["LD_LIBRARY_PATH"].split(":") if Path(path, "libascendcl.so").exists())
    folder = CACHE / f"cann-{Path(double).name}"
    if not (folder / "bin" / "bisheng").exists():
        for part in ("bin", "lib64", "include", "pkg_inc"):
            (folder / part).mkdir(parents=True, exist_ok=True)
        (folder / "include" / "acl").symlink_to(HERE / "include" / "acl")
        (folder / "pkg_inc" / "runtime").mkdir()
        (folder / "pkg_inc" / "runtime" / "runtime").symlink_to(HERE / "include" / "runtime")
        (folder / "lib64" / "libascendcl.so").symlink_to(Path(double, "libascendcl.so"))
        bisheng = folder / "bin" / "bisheng"
        bisheng.write_text(f'#!/bin/sh\nunset LD_PRELOAD\nexec "{sys.executable}" -I "{__file__}" "$@"\n')
        bisheng.chmod(0o755)
    runtime = [os.environ.get("CXX", "c++"), "-std=c++17", *WARNINGS, "-fPIC", "-shared", f"-I{HERE}/include"]
    libraries = folder / "lib64"
    subprocess.run(
        [*runtime, HERE / "runtime.cc", f"-L{libraries}", "-lascendcl", "-o", libraries / "libruntime.so"], check=True
    )
    return folder


def bisheng(arguments: list[str]) -> None:
    """Do as bisheng would, for the options that kernels which have run on devices use, and refuse any other."""
    if arguments == ["--version"]:
        print(f"A stand-in for bisheng, {fingerprint()}")
        return
    *options, output_option, output = arguments
    required = ["-fPIC", "-shared", "-xcce", "-O2", "-std=c++17", "-DMEMORY_BASE", "--cce-aicore-arch=dav-c220"]
    passed_on = [option for option in options if re.match(r"-I|-L|-l|-DFLASHMASK_", option)]
    sources = [option for option in options if option.endswith(".cpp")]
    unknown = set(options) - {*required, *passed_on, *sources}
    missing = set(required) - set(options)
    if unknown or missing or output_option != "-o" or len(sources) != 1:
        sys.exit(f"bisheng: a wrong command line, with unknown options {unknown} and missing ones {missing}")
    if options.index("-xcce") > options.index(sources[0]):
        sys.exit("bisheng: -xcce must come before the source")
    search_paths = [f"-Wl,-rpath,{option[2:]}" for option in options if option.startswith("-L")]
    linking = [*search_paths, "-Wl,--no-undefined,--allow-shlib-undefined", "-pthread", "-ldl"]
    run_gcc(one_unit(Path(sources[0]), "simulator.h"), *SIMULATOR, *SHARED, *passed_on, *linking, "-o", output)


if __name__ == "__main__":
    bisheng(sys.argv[1:])
