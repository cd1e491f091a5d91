"""The launcher, against a stand-in for NVIDIA's driver. `tools/check-triton cuda` checks what it is given to load."""

import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import triton

from paddle_flashmask_npu.backends import triton as backend
from paddle_flashmask_npu.backends.triton import cuda
from paddle_flashmask_npu.backends.triton.device import Argument, Array, Launch, pointer, stride
from paddle_flashmask_npu.backends.triton.tile_sizes import TileSize

pytestmark = pytest.mark.slow
INTEGERS = "loads device programs threads shared stream depth pointer narrow wide scratch"


class Seen(ctypes.Structure):
    _fields_ = (*((name, ctypes.c_int64) for name in INTEGERS.split()), ("real", ctypes.c_double))


@pytest.fixture
def use_library(monkeypatch):
    def forget():
        cuda._driver.cache_clear()
        cuda.driver_problem.cache_clear()

    forget()
    yield lambda path: monkeypatch.setattr(cuda, "_LIBRARY", str(path))
    forget()


@pytest.fixture
def seen(use_library, tmp_path, monkeypatch):
    library, headers = tmp_path / "driver.so", Path(triton.__file__).parent / "backends/nvidia/include"
    source = Path(__file__).with_name("driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-Werror", f"-I{headers}", source, "-o", library], check=True)
    use_library(library)

    def compiled(launch, capability):
        metadata = SimpleNamespace(
            name="kernel",
            shared=35_000 * launch.size.num_stages,
            num_warps=launch.size.num_warps,
            tmem_size=launch.size.block_m * launch.size.num_stages,
        )
        return SimpleNamespace(asm={"cubin": b"\x7fELF\0" + launch.kernel}, metadata=metadata)

    monkeypatch.setattr(cuda, "compile_launch", compiled)
    return Seen.in_dll(ctypes.CDLL(str(library)), "seen")


def launch(*, image=b"good", address=2**45, narrow=-7, height=64, stages=2):
    given = pointer(Array(address, "float16", (), ())), Argument(narrow, "i32"), stride(2**40), Argument(0.375, "fp32")
    return Launch(
        image, 70_001, TileSize(height, 64, 8, stages), dict(zip("abcd", given, strict=True)), {"BLOCK_M": height}
    )


def test_a_launch_from_a_new_thread_reaches_its_own_gpu_and_stream(seen):
    assert backend.unavailable() is None
    gpu = cuda.Gpu(6)
    with ThreadPoolExecutor() as threads:
        threads.submit(gpu.start, launch(), 2**41).result()
    assert (gpu.capability, gpu.processors) == (86, 108)
    assert (seen.device, seen.stream, seen.programs, seen.threads, seen.shared) == (6, 2**41, 70_001, 256, 70_000)
    assert (seen.pointer, seen.narrow, seen.wide, seen.real, seen.scratch) == (2**45, -7, 2**40, 0.375, 0)
    assert seen.depth == 0


def test_a_kernel_is_loaded_again_only_if_its_code_would_differ(seen):
    gpu, loads = cuda.Gpu(0), []
    for changed in ({}, {"narrow": 5, "address": 32}, {"address": 34}, {"height": 32}, {}):
        gpu.start(launch(**changed), 0)
        loads.append(seen.loads)
    cuda.Gpu(1).start(launch(), 0)
    assert [*loads, seen.loads] == [1, 1, 2, 3, 3, 4]


def test_a_kernel_too_large_for_this_gpu_gets_a_shallower_pipeline(seen):
    cuda.Gpu(0).start(launch(stages=4), 0)
    assert (seen.shared, seen.loads) == (70_000, 1)


def test_a_kernel_with_too_much_tensor_memory_is_never_started(seen):
    cuda.Gpu(0).start(launch(height=512), 0)
    assert (seen.shared, seen.loads) == (35_000, 1)
    with pytest.raises(cuda.CudaError, match=r"1024 columns of tensor memory.*portable"):
        cuda.Gpu(0).start(launch(height=1024), 0)
    assert (seen.loads, seen.depth) == (1, 0)


def test_the_assembler_is_no_newer_than_the_driver(seen, monkeypatch):
    default = cuda.get_ptxas(100)
    used = []
    compile_launch = cuda.compile_launch
    monkeypatch.setattr(
        cuda, "compile_launch", lambda *given: used.append(cuda.get_ptxas(100)) or compile_launch(*given)
    )
    cuda.Gpu(20).start(launch(), 0)  # The stand-in makes this an sm_100, with a driver for CUDA 12.
    assert used[0].version.startswith("12.")
    with cuda.assembler_for(13, 100):
        assert cuda.get_ptxas(100) == default


def test_a_refused_kernel_is_explained_and_the_context_is_given_back(seen):
    with pytest.raises(cuda.CudaError, match=r"cuModuleLoadData.*INVALID_IMAGE.*sm_80.*portable"):
        cuda.Gpu(0).start(launch(image=b"evil"), 0)
    assert seen.depth == 0


def test_without_a_driver_the_backend_is_unavailable(use_library, tmp_path):
    use_library(tmp_path / "absent.so")
    assert "driver is not usable" in backend.unavailable()


@pytest.mark.parametrize("version", ["3.2.0", "3.60.0", "4.0.0"])
def test_an_unknown_triton_is_not_trusted(monkeypatch, version):
    monkeypatch.setattr(triton, "__version__", version)
    assert version in backend.unavailable()


def test_the_kernels_and_their_launcher_import_no_framework():
    code = (
        "import sys; from paddle_flashmask_npu.backends.triton import cuda, passes; "
        "print([name for name in ('paddle', 'torch') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
