"""Building the kernel with CANN's compiler, ``bisheng``: once for each dtype, into a cache on disk."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).with_name("kernel")

_OPTIONS = ("-fPIC", "-shared", "-xcce", "-O2", "-std=c++17", "-DMEMORY_BASE", "--cce-aicore-arch=dav-c220")
_DTYPE_OPTIONS = {"float16": (), "bfloat16": ("-DFLASHMASK_BFLOAT16",)}
_CANN_INCLUDES = ("include", "pkg_inc", "pkg_inc/runtime", "pkg_inc/profiling")
_LIBRARIES = ("-lruntime", "-lascendcl")

_SELECT_HEADER = "include/pto/npu/a2a3/TSel.hpp"
_NEWEST_FEATURE = "TmpTile"
"""The select instruction's scratch argument is the newest thing that the kernel uses. CANN 8.5.0's headers lack it."""

_MESSAGE_LINES = 30


class Toolkit(NamedTuple):
    """Where the compiler and the headers are."""

    cann: Path
    bisheng: Path
    pto: Path
    """The folder that holds ``include/pto``."""


def find_toolkit() -> Toolkit:
    """Return the toolkit that the environment names, or raise `FileNotFoundError` with what to install."""
    if not os.environ.get("ASCEND_HOME_PATH"):
        raise FileNotFoundError("ASCEND_HOME_PATH is not set; source the set_env.sh of CANN 8.5 or later")
    cann = Path(os.environ["ASCEND_HOME_PATH"])
    bisheng = shutil.which("bisheng", path=cann / "bin") or shutil.which("bisheng")
    if bisheng is None:
        raise FileNotFoundError(
            f"CANN's compiler, bisheng, is not in {cann / 'bin'} or on PATH; install CANN's toolkit"
        )
    if not (cann / "pkg_inc").is_dir():
        raise FileNotFoundError(
            f"the CANN in {cann} has no pkg_inc folder, so it is too old; install CANN 8.5 or later"
        )
    pto = Path(os.environ.get("PTO_LIB_PATH") or cann)
    select_header = pto / _SELECT_HEADER
    if not select_header.is_file() or _NEWEST_FEATURE.encode() not in select_header.read_bytes():
        raise FileNotFoundError(
            f"the PTO headers in {pto} are missing or too old; set PTO_LIB_PATH to a copy of pto-isa from April 2026 "
            "or later"
        )
    return Toolkit(cann=cann, bisheng=Path(bisheng), pto=pto)


def build(toolkit: Toolkit, dtype: str) -> Path:
    """Return the kernel's shared library for ``"float16"`` or ``"bfloat16"``, compiling it unless it is cached."""
    includes = [toolkit.pto / "include", *(toolkit.cann / folder for folder in _CANN_INCLUDES)]
    command = [
        str(toolkit.bisheng),
        *_OPTIONS,
        *_DTYPE_OPTIONS[dtype],
        *(f"-I{folder}" for folder in includes),
        str(SOURCES / "kernel.cpp"),
        f"-L{toolkit.cann / 'lib64'}",
        *_LIBRARIES,
    ]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paddle_flashmask_npu"
    library = cache / f"pto-{dtype}-{_fingerprint(toolkit, command)}.so"
    if not library.exists():
        cache.mkdir(parents=True, exist_ok=True)
        # Several ranks may compile at once. Each one moves a whole file into place.
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            unfinished = Path(folder) / library.name
            _run([*command, "-o", str(unfinished)])
            unfinished.replace(library)
    return library


def _fingerprint(toolkit: Toolkit, command: list[str]) -> str:
    """Return a digest of all that decides the library: the command, the compiler, our sources and PTO's."""
    digest = hashlib.sha256("\0".join([*command, _run([str(toolkit.bisheng), "--version"])]).encode())
    for path in sorted([*SOURCES.iterdir(), *(toolkit.pto / "include" / "pto").rglob("*.hpp")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _run(command: list[str]) -> str:
    """Return what the compiler prints, or raise with the end of it if the compiler fails."""
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if result.returncode:
        message = "\n".join(result.stdout.splitlines()[-_MESSAGE_LINES:])
        raise RuntimeError(
            "bisheng could not build the pto backend's kernel, which needs CANN 8.5 or later. Use backend='ascend' "
            f"for now, and please report this.\n{' '.join(command)}\n{message}"
        )
    return result.stdout
