"""Which of Paddle's kernels ran on `npu`, and which of them a real device could not be trusted with."""

import ctypes
import functools
from collections import Counter
from pathlib import Path

# Registered, but wrong for some arguments, and the log doesn't see arguments. Two more are right as commonly used, and
# so are not listed: scatter(overwrite=False) needs a base of zeros, and scale rounds integers beyond 2**24.
UNSAFE = {"gather_grad": "is wrong for repeated indices and for any axis but 0"}
# These make a blocking copy on a real device. The list is not known to be complete.
BLOCKING = {"arange_tensor", "scatter_nd_add", "scatter_nd_add_grad", "unsqueeze_grad"}
# These go through the plugin's NpuOpRunner, which compiles for each new shape while FLAGS_npu_jit_compile is on, as it
# is by default. `scale` and `split` do so unless a flag of their own is set. Layers' own kernels are not listed.
COMPILING = {
    *("argmax", "argmin", "bitwise_xor", "contiguous", "gather_grad", "isfinite", "isinf", "isnan", "remainder"),
    *("scale", "scatter", "scatter_grad", "scatter_nd_add", "set_value", "set_value_with_tensor", "sign", "softplus"),
    *("split", "split_with_num", "stack_grad", "tanh", "transpose", "transpose_grad", "unbind", "unstack"),
    "where_grad",
}


@functools.cache
def registered() -> frozenset[tuple[str, str]]:
    """paddle-custom-npu's kernels, as (name, dtype)."""
    entries = Path(__file__).with_name("npu_kernels.txt").read_text().split("\n\n")[1:]
    lists = (entry.split(":") for entry in entries)
    return frozenset((name, dtype) for dtypes, names in lists for name in names.split() for dtype in dtypes.split())


def counts() -> Counter[tuple[str, str]]:
    """How often this process has asked `npu` for each (name, dtype), less those that Paddle gives every device."""
    from paddle.base.core import DataType

    log = ctypes.CDLL(None).fakeAscendKernels
    log.restype = ctypes.c_char_p
    lines = (line.split() for line in log().decode().splitlines())
    plugins_own = {name for name, _ in registered()}
    counted = Counter()
    for name, dtype, fell_back, calls in lines:
        if fell_back == "1" or name in plugins_own:  # The double has a few of the plugin's kernels itself.
            counted[name, DataType(int(dtype)).name.lower()] += int(calls)
    return counted


def unsound(kernels: Counter[tuple[str, str]]) -> list[str]:
    """A complaint for each kernel that a real device would run on the host, or could get wrong."""
    absent = [f"{name} has no {dtype} NPU kernel" for name, dtype in kernels if (name, dtype) not in registered()]
    return sorted({*absent, *(f"{name} {UNSAFE[name]}" for name, _ in kernels if name in UNSAFE)})
