"""Compiles the kernels for each kind of GPU, and checks their memory, spills and how the launcher passes arguments.

Give compute capabilities, such as ``90 100``, to check only those.
"""

import io
import re
import sys
from contextlib import redirect_stdout
from functools import partial

import triton

from paddle_flashmask_npu.backends.triton.cuda import (
    SCRATCH_POINTERS,
    TENSOR_MEMORY_COLUMNS,
    assembler_for,
    compile_launch,
)
from paddle_flashmask_npu.backends.triton.tile_sizes import cuda_tile_sizes

from .launches import variants

# What one block may ask for. An A100 has more, but sm_86 and sm_89 get the same tiles.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
PLAIN_SPILL_BYTES = 128
"""A plain call may set a few registers aside around its loops."""
SPILL_BYTES = 2048
"""The limit for calls with every term, or with dims that rule out wide loads."""
_PTX_TYPES = {"i32": "u32", "fp32": "f32"}


def report(launch, capability):
    """Compile a launch. Return a line about the resources that it uses, and a list of what is wrong with it."""
    with redirect_stdout(io.StringIO()) as printed:
        compiled = compile_launch(launch, capability)
    ptxas_log = printed.getvalue()
    ptx = compiled.asm["ptx"]
    metadata = compiled.metadata
    registers = int(re.search(r"(\d+) registers", ptxas_log)[1])
    spilled = int(re.search(r"(\d+) bytes spill stores", ptxas_log)[1])

    passed_types = [_PTX_TYPES.get(argument.type, "u64") for argument in launch.arguments.values()]
    passed_types += ["u64"] * SCRATCH_POINTERS
    parameter_list = re.search(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL)[1]
    taken_types = re.findall(r"\.param \.(\w+)", parameter_list)

    is_attention = "DIM" in launch.constants
    plain = is_attention and not launch.constants["DROPOUT"] and launch.constants["DIM"] % 8 == 0
    tensor_columns = metadata.tmem_size or 0
    needs_more = metadata.global_scratch_size or metadata.profile_scratch_size or metadata.num_ctas > 1
    faults = {
        "too much shared memory": metadata.shared > SHARED_BYTES[capability],
        "too much tensor memory": tensor_columns > TENSOR_MEMORY_COLUMNS,
        "too many spills": spilled > (PLAIN_SPILL_BYTES if plain else SPILL_BYTES),
        "loads are not pipelined": plain and "cp.async" not in ptx,
        "matrix instructions were serialized": plain and "serialized" in ptxas_log,
        "the launcher passes other arguments": passed_types != taken_types,
        "the launcher starts other threads": not re.search(rf"\.reqntid {32 * metadata.num_warps}\b", ptx),
        "needs scratch or clusters": needs_more,
    }
    used = f"{metadata.shared / 1024:5.1f} KiB shared, {registers:3} registers, {spilled:4} bytes spilled"
    used += f", {tensor_columns} columns of tensor memory" if tensor_columns else ""
    return used, [fault for fault, found in faults.items() if found]


def main():
    triton.knobs.compilation.always_compile = True
    triton.knobs.nvidia.dump_ptxas_log = True
    print("Triton", triton.__version__)
    failures = 0
    for capability in map(int, sys.argv[1:] or SHARED_BYTES):
        for label, launch in variants(partial(cuda_tile_sizes, capability)):
            used, faults = report(launch, capability)
            failures += bool(faults)
            print(f"sm_{capability}", label, used, *(f"FAILED: {fault}" for fault in faults), flush=True)

        _, launch = next(variants(partial(cuda_tile_sizes, capability)))
        with assembler_for(12, capability), redirect_stdout(io.StringIO()):
            ptx = compile_launch(launch, capability).asm["ptx"]
        suits_cuda_12 = re.search(r"^\.version 8\.", ptx, re.MULTILINE) is not None
        failures += not suits_cuda_12
        print(f"sm_{capability} for a CUDA 12 driver:", "compiles" if suits_cuda_12 else "FAILED", flush=True)
    sys.exit(f"{failures} kernels failed" if failures else 0)


if __name__ == "__main__":
    main()
