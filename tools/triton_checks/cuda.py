"""Compiles the kernels for sm_80 and sm_90, and checks shared memory, spills and how the launcher passes arguments."""

import io
import re
import sys
from contextlib import redirect_stdout
from functools import partial

import triton

from paddle_flashmask_npu.backends.triton.cuda import SCRATCH_POINTERS, compile_launch
from paddle_flashmask_npu.backends.triton.tile_sizes import cuda_tile_sizes

from .launches import variants

# What one block may ask for. An A100 has more, but sm_86 and sm_89 get the same tiles.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}
PLAIN_SPILL_BYTES, SPILL_BYTES = 128, 2048
"""A few registers set aside around the loops; more for calls with every term, or dims that rule out wide loads."""
_PTX_TYPES = {"i32": "u32", "fp32": "f32"}


def report(launch, capability):
    """The resources that a kernel uses, and a list of what is wrong with it."""
    with redirect_stdout(io.StringIO()) as log:
        compiled = compile_launch(launch, capability)
    metadata, ptx, log = compiled.metadata, compiled.asm["ptx"], log.getvalue()
    registers, spilled = (int(re.search(rf"(\d+) {what}", log)[1]) for what in ("registers", "bytes spill stores"))
    passed = [_PTX_TYPES.get(given.type, "u64") for given in launch.arguments.values()] + ["u64"] * SCRATCH_POINTERS
    taken = re.findall(r"\.param \.(\w+)", re.search(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL)[1])
    plain = not launch.constants["DROPOUT"] and launch.constants["DIM"] % 8 == 0
    needs_more = metadata.global_scratch_size or metadata.profile_scratch_size or metadata.num_ctas > 1
    faults = {
        "too much shared memory": metadata.shared > SHARED_BYTES[capability],
        "too many spills": spilled > (PLAIN_SPILL_BYTES if plain else SPILL_BYTES),
        "loads are not pipelined": plain and "cp.async" not in ptx,
        "matrix instructions were serialized": plain and "serialized" in log,
        "the launcher passes other arguments": passed != taken,
        "the launcher starts other threads": not re.search(rf"\.reqntid {32 * metadata.num_warps}\b", ptx),
        "needs scratch or clusters": needs_more,
    }
    used = f"{metadata.shared / 1024:5.1f} KiB shared, {registers:3} registers, {spilled:4} bytes spilled"
    return used, [fault for fault, found in faults.items() if found]


def main():
    triton.knobs.compilation.always_compile = triton.knobs.nvidia.dump_ptxas_log = True
    print("Triton", triton.__version__)
    failures = 0
    for capability in SHARED_BYTES:
        for label, launch in variants(partial(cuda_tile_sizes, capability)):
            used, faults = report(launch, capability)
            failures += bool(faults)
            print(f"sm_{capability}", label, used, *(f"FAILED: {fault}" for fault in faults), flush=True)
    sys.exit(f"{failures} kernels failed" if failures else 0)


if __name__ == "__main__":
    main()
