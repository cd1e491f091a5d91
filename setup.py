"""Builds the CPU kernel, once for each instruction set, and the bridge to Paddle's operators. See also setup.cfg."""

import os
import platform
from configparser import ConfigParser
from glob import glob

from setuptools import Extension, setup

NATIVE = "paddle_flashmask_npu/backends/cpu/native"
FLAGS = [
    "-std=c++17",  # With GCC's and Clang's vector types and designated initializers.
    "-O2",
    "-g0",
    "-Wall",
    "-Wextra",
    "-pthread",
    "-fvisibility=hidden",
    "-ffp-contract=fast",  # A multiplication and an addition may fuse. Sums keep their order, and NaN its meaning.
    "-fno-math-errno",
    "-fno-strict-aliasing",  # The kernel reads the same memory as bytes, floats and pairs of bfloat16.
]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]

INSTRUCTION_SETS = {
    "x86_64": {
        "plain": [],
        "avx2": [*AVX2, "-DFLASHMASK_AVX2"],
        "avx512": [*AVX512, "-DFLASHMASK_AVX512"],
        "avx512_bf16": [*AVX512, "-mavx512bf16", "-DFLASHMASK_AVX512", "-DFLASHMASK_BF16"],
    },
    "aarch64": {"neon": []},
    "arm64": {"neon": []},
}
ASCEND_REQUIREMENTS = ["numpy>=1.26,<2", "paddlepaddle>=3.0.0.dev0,<4"]


def kernel(name: str, flags: list[str]) -> Extension:
    """Describe the build for one instruction set. It is a library for ctypes, not a Python module.

    Each set has its own, so that no inline function that was compiled for a wide one can be linked into a narrow one.
    """
    return Extension(
        f"paddle_flashmask_npu.backends.cpu._kernel_{name}",
        [f"{NATIVE}/kernel.cpp"],
        depends=sorted(glob(f"{NATIVE}/*.h")),
        extra_compile_args=[*FLAGS, *flags],
        extra_link_args=["-pthread"],
        optional=True,
        py_limited_api=True,
    )


def bridge() -> Extension:
    return Extension(
        "paddle_flashmask_npu._dispatch.operators._bridge",
        ["paddle_flashmask_npu/_dispatch/operators/bridge.cpp"],
        extra_compile_args=FLAGS,
        optional=True,
        py_limited_api=True,
    )


def requirements() -> list[str]:
    """Return the requirements in setup.cfg. On a machine with CANN, they keep pip from breaking what it needs."""
    settings = ConfigParser()
    settings.read("setup.cfg", encoding="utf-8")
    listed = settings["options"]["install_requires"].strip().splitlines()
    if "ASCEND_HOME_PATH" not in os.environ and not os.path.isdir("/usr/local/Ascend"):
        return listed
    # The plugin works only with the Paddle that it was built for, which may be a nightly that counts as older than 3.0.
    # And CANN's operator compiler fails with NumPy 2.
    return [*(line for line in listed if not line.startswith(("numpy", "paddlepaddle"))), *ASCEND_REQUIREMENTS]


if __name__ == "__main__":
    builds = INSTRUCTION_SETS.get(platform.machine(), {"plain": []})
    extensions = [kernel(name, flags) for name, flags in builds.items()] + [bridge()]
    setup(ext_modules=extensions, install_requires=requirements())
