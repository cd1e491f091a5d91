"""The launches that the passes would make for a typical call, recorded with no device."""

from math import prod

import numpy as np

from paddle_flashmask_npu import masks
from paddle_flashmask_npu.backends.triton import passes
from paddle_flashmask_npu.backends.triton.device import Array
from paddle_flashmask_npu.backends.triton.tables import Pattern
from paddle_flashmask_npu.masks.positions import Positions, whole_positions

TOKENS = 512


class Recorder:
    """A device with no memory."""

    def __init__(self, tile_sizes):
        self.tile_sizes, self.launches = tile_sizes, []

    def empty(self, shape, dtype):
        return Array(256, dtype, shape, [prod(shape[axis + 1 :]) for axis in range(len(shape))])

    def upload(self, array):
        return self.empty(array.shape, array.dtype.name)

    def start(self, launch):
        self.launches.append(launch)


def variants(tile_sizes):
    """A label and a launch, for each kernel at the largest dim of each tile size, plain and with every term."""
    calls = [(dim, dim, every_term) for dim in (64, 128, 256) for every_term in (False, True)]
    for dim, value_dim, every_term in [*calls, (192, 128, False), (27, 5, False)]:
        dtype = "float16" if every_term else "bfloat16"
        for launch in launches(tile_sizes, dim, value_dim, dtype, every_term=every_term):
            terms, tile = "every term" if every_term else "plain", "{}x{}".format(*launch.size)
            yield f"{launch.kernel.__name__:14} {f'{dim}/{value_dim}':7} {dtype:8} {terms:10} {tile:7}", launch


def launches(tile_sizes, dim, value_dim, dtype, *, every_term):
    """One launch of each kernel: for causal documents, or with ``every_term`` for all that the kernels can do."""
    device = Recorder(tile_sizes)
    query, key, value, grad_out = (device.empty((2, TOKENS, 4, n), dtype) for n in (dim, dim, value_dim, value_dim))
    mask = masks.causal_document([200, TOKENS - 200])
    terms = passes.KernelParams(Pattern(mask, whole_positions(mask)), 0.1)
    if every_term:
        three_runs = masks.FlashMask(np.tile([10, 20, 30, 40], (1, 1, TOKENS, 1)), causal=False)
        spread = np.arange(TOKENS) * 9
        pattern = Pattern(three_runs, Positions(spread, spread, spread), np.eye(36, dtype=bool)[None, None])
        terms = passes.KernelParams(pattern, 0.1, 30.0, device.empty((1, 4), "float32"), True, passes.DropoutCodes(0.1))
    out, lse = passes.forward(device, query, key, value, terms, float32_out=every_term)
    passes.backward(device, query, key, value, out, lse, grad_out, terms, float32_out=every_term)
    return device.launches
