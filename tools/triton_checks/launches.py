"""The launches that the passes would make for a typical call, recorded with no device."""

from math import prod

import numpy as np

from paddle_flashmask_npu import masks
from paddle_flashmask_npu.backends.triton import passes
from paddle_flashmask_npu.backends.triton.device import Array
from paddle_flashmask_npu.backends.triton.tables import Pattern
from paddle_flashmask_npu.masks import gallery
from paddle_flashmask_npu.masks.positions import Positions, whole_positions

TOKENS = 512


class RecordingDevice:
    """A device with no memory, which keeps its launches in a list."""

    processors = 132

    def __init__(self, tile_sizes):
        self.tile_sizes = tile_sizes
        self.launches = []

    def empty(self, shape, dtype):
        strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return Array(address=256, dtype=dtype, shape=shape, strides=strides)

    def upload(self, array):
        return self.empty(array.shape, array.dtype.name)

    def start(self, launch):
        self.launches.append(launch)


def variants(tile_sizes):
    """Yield a label and a launch for each kernel and each kind of call, at the largest dim of each tile size."""
    calls = [(dim, dim, kind) for dim in (64, 128, 256) for kind in ("plain", "every term", "many runs")]
    calls += [(192, 128, "plain"), (27, 5, "plain"), (128, 128, "split heads")]
    for dim, value_dim, kind in calls:
        dtype = "float16" if kind == "every term" else "bfloat16"
        dims = f"{dim}/{value_dim}"
        for launch in launches(tile_sizes, dim, value_dim, dtype, kind):
            tile = f"{launch.size.block_m}x{launch.size.block_n}"
            yield f"{launch.kernel.__name__:14} {dims:7} {dtype:8} {kind:11} {tile:7}", launch


def launches(tile_sizes, dim, value_dim, dtype, kind):
    """Return the launches of a call of one kind: "plain", "every term", "many runs" or "split heads"."""
    device = RecordingDevice(tile_sizes)
    kv_heads = 1 if kind == "split heads" else 4
    shapes = [(2, TOKENS, 4, dim), (2, TOKENS, kv_heads, dim), (2, TOKENS, kv_heads, value_dim)]
    inputs = [device.empty(shape, dtype) for shape in shapes]
    every_term = kind == "every term"
    mask = gallery.example("dilated_window" if kind == "many runs" else "causal_document", [200, TOKENS - 200])
    params = every_term_params(device) if every_term else plain_params(mask)
    out, lse = passes.forward(device, *inputs, params, float32_out=every_term)
    grad_out = device.empty(out.shape, dtype)
    passes.backward(device, *inputs, out, lse, grad_out, params, float32_out=every_term)
    return device.launches


def plain_params(mask):
    return passes.KernelParams(pattern=Pattern(mask=mask, positions=whole_positions(mask)), scale=0.1)


def every_term_params(device):
    """Return a call with three runs in a column, blocks that don't line up with the tiles, and every score term."""
    scattered = np.arange(TOKENS) * 9
    pattern = Pattern(
        mask=masks.FlashMask(np.tile([10, 20, 30, 40], (1, 1, TOKENS, 1)), causal=False),
        positions=Positions(rows=scattered, columns=scattered, diagonal=scattered),
        block_mask=np.eye(36, dtype=bool)[None, None],
    )
    return passes.KernelParams(
        pattern=pattern,
        scale=0.1,
        softcap=30.0,
        alibi_slopes=device.empty((1, 4), "float32"),
        alibi_sqrt=True,
        dropout=passes.DropoutCodes(probability=0.1),
    )
