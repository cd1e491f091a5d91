"""Builds the CPU kernel, once for each instruction set, and the bridge to Paddle's operators. See also setup.cfg."""

import platform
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


if __name__ == "__main__":
    builds = INSTRUCTION_SETS.get(platform.machine(), {"plain": []})
    setup(ext_modules=[kernel(name, flags) for name, flags in builds.items()] + [bridge()])
