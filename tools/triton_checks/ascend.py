"""Lowers the kernels for Ascend 910B as far as the public compilers go without CANN: to HIVM, with memory planned."""

import subprocess
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend

from paddle_flashmask_npu.backends.triton.tile_sizes import TileSize, TileSizes

from .launches import launches, variants

CHIP = "Ascend910B1"
FLAGS = (
    f"--target={CHIP}",
    "--enable-hfusion-compile=true",
    "--enable-hivm-compile=true",
    "--enable-triton-kernel-compile=true",
    "--enable-auto-multi-buffer=True",
    "--enable-auto-bind-sub-block=True",
)


def square_tiles(side):
    """Return one size for all three kernels. Warps and stages mean nothing on Ascend."""
    size = TileSize(block_m=side, block_n=side, num_warps=1, num_stages=1)
    return TileSizes(forward=size, query_gradient=size, key_gradients=size)


def tile_sizes(dim):
    return square_tiles(64 if dim <= 128 else 32)


def to_linalg(launch):
    """Return a launch's kernel as the MLIR text that Ascend's compiler takes."""
    backend = make_backend(GPUTarget("npu", CHIP, 0))
    options = backend.parse_options({})
    context = ir.context()
    stages = {}
    ir.load_dialects(context)
    backend.add_stages(stages, options)
    source = ASTSource(launch.kernel, {name: given.type for name, given in launch.arguments.items()}, launch.constants)
    module = source.make_ir(options, backend.get_codegen_implementation(), backend.get_module_map(), context)
    metadata = dict(vars(options))
    return stages["ttadapter"](stages["ttir"](module, metadata), metadata)


def problem(launch):
    """Return what stops this launch from lowering, or None."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.mlir")
        try:
            source.write_text(to_linalg(launch))
        except subprocess.CalledProcessError as error:
            return error.stderr.decode()
        compiler = files("ascendnpuir") / "bin" / "bishengir-compile"
        # It always ends in failure, for want of CANN's assembler. What counts is the file from the stage before.
        run = subprocess.run(
            [compiler, source, *FLAGS, f"--save-temps={folder}"], cwd=folder, capture_output=True, text=True
        )
        return None if Path(folder, "module.hivm.opt.mlir").exists() else run.stderr or f"exit status {run.returncode}"


def main():
    too_large = launches(lambda dim: square_tiles(256), 128, 128, "bfloat16", "plain")
    if "overflow" not in (problem(too_large[0]) or ""):
        sys.exit("256 x 256 tiles were not refused, so this compiler doesn't check on-chip memory")
    failures = 0
    for label, launch in variants(tile_sizes):
        found = problem(launch)
        failures += found is not None
        print(CHIP, label, "lowers and fits" if found is None else f"FAILED\n{found[-2000:]}", flush=True)
    sys.exit(f"{failures} kernels failed" if failures else 0)


if __name__ == "__main__":
    main()
