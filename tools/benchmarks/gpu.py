"""Checks the Triton kernels' accuracy on a GPU, then times them beside FlexAttention, cuDNN and FlashAttention.

    python -m tools.benchmarks.gpu [--only accuracy|speed]

It needs PyTorch, Triton, NumPy and lazy-loader, and no Paddle. With TRITON_INTERPRET=1 it rehearses at a tiny size on
the CPU, and prints no times.
"""

import argparse
import hashlib
import struct
from functools import partial
from statistics import geometric_mean, median
from typing import NamedTuple

import numpy as np
import torch
import triton
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from paddle_flashmask_npu import masks
from paddle_flashmask_npu._core.arrays import ceil_div
from paddle_flashmask_npu.backends.triton import cuda, passes
from paddle_flashmask_npu.backends.triton.device import Array
from paddle_flashmask_npu.backends.triton.tables import Pattern
from paddle_flashmask_npu.backends.triton.tile_sizes import cuda_tile_sizes
from paddle_flashmask_npu.masks import gallery
from paddle_flashmask_npu.masks.positions import whole_positions
from paddle_flashmask_npu.masks.tiles import BLOCK
from tests import reference

from .timing import in_turn, median_ratio

REHEARSAL = triton.knobs.runtime.interpret
TORCH_DEVICE = "cpu" if REHEARSAL else "cuda"
ROUNDS = 1 if REHEARSAL else 7
REPEATS = 1 if REHEARSAL else 5
DOCUMENTS = np.array([1311, 97, 2460, 533, 1790, 41, 868, 1092])
PEERS = ("FlexAttention", "cuDNN", "FlashAttention")


class TorchDevice:
    """Gives the passes PyTorch's memory and stream, or in a rehearsal the CPU and Triton's interpreter."""

    def __init__(self):
        if REHEARSAL:
            from tests.backends.triton.interpreter import InterpretedGpu

            self.gpu = InterpretedGpu()
        else:
            self.gpu = cuda.Gpu(torch.cuda.current_device())
        self.processors = self.gpu.processors

    def tile_sizes(self, dim):
        return cuda_tile_sizes(self.gpu.capability, dim)

    def empty(self, shape, dtype):
        return as_array(torch.empty(tuple(shape), dtype=getattr(torch, dtype), device=TORCH_DEVICE))

    def upload(self, array):
        host = torch.tensor(array)
        return as_array(host if REHEARSAL else host.pin_memory().to(TORCH_DEVICE, non_blocking=True))

    def start(self, launch):
        self.gpu.start(launch, 0 if REHEARSAL else torch.cuda.current_stream().cuda_stream)


def as_array(tensor):
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Array(address=tensor.data_ptr(), dtype=dtype, shape=tensor.shape, strides=tensor.stride(), owner=tensor)


def as_numpy(tensor):
    return tensor.detach().double().cpu().numpy()


def random_tensors(mask, heads, kv_heads, dim, value_dim, dtype):
    """Return a query, a key, a value and the output's gradient."""
    queries, keys = mask.shape[2:]
    shapes = (queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, value_dim), (queries, heads, value_dim)
    return [torch.randn(1, *shape, dtype=getattr(torch, dtype), device=TORCH_DEVICE) for shape in shapes]


def plain_params(mask, dim):
    return passes.KernelParams(pattern=Pattern(mask=mask, positions=whole_positions(mask)), scale=dim**-0.5)


def run_ours(device, tensors, params, backward):
    """Return our output and LSE, followed by the three gradients if ``backward`` is set."""
    *inputs, grad_out = map(as_array, tensors)
    out, lse = passes.forward(device, *inputs, params)
    grads = passes.backward(device, *inputs, out, lse, grad_out, params) if backward else ()
    return [array.owner for array in (out, lse, *grads)]


def with_every_term(device, params):
    """Add a block mask, a soft cap, ALiBi and dropout to a call of two heads. Also return the reference's options."""
    queries, keys = params.pattern.mask.shape[2:]
    block_mask = np.random.default_rng(0).random((1, 2, ceil_div(queries, BLOCK), ceil_div(keys, BLOCK))) < 0.7
    slopes = np.array([[0.1, 0.01]], np.float32)
    # These are backends.dropout's keys for seed 0 and offset 0. That module needs Paddle.
    row_key, column_key = struct.unpack("<II", hashlib.blake2s(bytes(16), digest_size=8).digest())
    params = params._replace(
        pattern=params.pattern._replace(block_mask=block_mask),
        softcap=2.0,
        alibi_slopes=device.upload(slopes),
        dropout=passes.DropoutCodes(probability=0.25, threshold=2**22, row_key=row_key, column_key=column_key),
    )
    factors = reference.dropout_factors(0.25, 0, 0, 1, 2, queries, keys)
    return params, {"softcap": 2.0, "slopes": slopes, "factors": factors}


def check(device, name, mask, dtype, dim=128, value_dim=128, *, every_term=False):
    """Raise unless our output, LSE and gradients under ``mask`` match the float64 reference."""
    tensors = random_tensors(mask, heads=2, kv_heads=1, dim=dim, value_dim=value_dim, dtype=dtype)
    visible = mask.to_dense()
    params = plain_params(mask, dim)
    options = {}
    if every_term:
        params, options = with_every_term(device, params)
        visible = visible & reference.dense_from_blocks(params.pattern.block_mask, mask.num_queries, mask.num_keys)
    *inputs, grad_out = map(as_numpy, tensors)
    expected = reference.attention(*inputs, visible, grad_out, **options)
    wanted = {"output": expected.out, "LSE": expected.lse, **expected.grads}
    for (what, array), actual in zip(wanted.items(), run_ours(device, tensors, params, backward=True), strict=True):
        reference.assert_close(as_numpy(actual), array, dtype, f"{name}: {what}")
    print(f"{name:20} {dtype:8} dims {dim}/{value_dim}: accurate", flush=True)


def check_accuracy(device):
    lengths = (DOCUMENTS // (256 if REHEARSAL else 6) + 1).tolist()
    for dtype in ("bfloat16", "float16"):
        for family in gallery.FAMILIES:
            check(device, family, gallery.example(family, lengths), dtype)
        mask = masks.causal_document(lengths).slice(slice(3, None))
        for dims in ((27, 5), (64, 64), (128, 128), (192, 128), (256, 256)):
            check(device, "unequal lengths", mask, dtype, *dims)
            check(device, "every term", mask, dtype, *dims, every_term=True)


class Workload(NamedTuple):
    name: str
    mask: masks.FlashMask
    documents: list | None = None
    """The lengths of the documents that a dense kernel can be looped over, if that gives this mask."""
    causal: bool = True
    heads: int = 1 if REHEARSAL else 32
    group_size: int = 1
    """The query heads that share a key head."""
    dim: int = 128


def workloads():
    """Yield a workload for each family of masks, and then some of other shapes."""
    lengths = (DOCUMENTS // 256 + 1 if REHEARSAL else DOCUMENTS * 4).tolist()
    tokens = sum(lengths)
    as_dense_calls = {
        "full": {"documents": [tokens], "causal": False},
        "causal": {"documents": [tokens]},
        "document": {"documents": lengths, "causal": False},
        "causal_document": {"documents": lengths},
        "hash_sparse": {"documents": lengths},
    }
    for family in gallery.FAMILIES:
        yield Workload(family, gallery.example(family, lengths), **as_dense_calls.get(family, {}))

    packed = masks.causal_document(lengths)
    mixed = gallery.mixed_lengths(tokens)
    short = [32] * (tokens // 32)
    yield Workload(f"causal window {tokens // 32}", masks.causal(tokens).with_window(tokens // 32))
    yield Workload("mixed documents", masks.causal_document(mixed), documents=mixed)
    yield Workload("dim 64", packed, documents=lengths, dim=64)
    yield Workload("8 heads on 2", packed, documents=lengths, heads=8, group_size=4)
    yield Workload("32-token documents", masks.causal_document(short), documents=short)
    yield Workload("one query", masks.full(tokens // 4).slice([0]), documents=[tokens // 4], causal=False)


def flex_peer(workload, tensors):
    """Return FlexAttention as a peer: a function of ``backward`` that returns a list of the output's pieces."""
    mask = workload.mask
    # FlexAttention evaluates whole blocks, past the last key too.
    padded = [np.pad(bounds[0, 0], [(0, 0), (0, -mask.num_keys % BLOCK)]) for bounds in (mask.starts, mask.ends)]
    runs = [[torch.tensor(bound, device=TORCH_DEVICE) for bound in run] for run in zip(*padded, strict=True)]

    def visible(batch, head, row, column):
        seen = (runs[0][0][column] <= row) & (row < runs[0][1][column])
        for start, end in runs[1:]:
            seen = seen | ((start[column] <= row) & (row < end[column]))
        return seen

    torch.compiler.reset()  # Past a few recompiles it would fall back to its slow eager form.
    compiled = (lambda function: function) if REHEARSAL else partial(torch.compile, dynamic=False)
    blocks = compiled(create_block_mask)(visible, None, None, *mask.shape[2:], device=TORCH_DEVICE)
    attend = partial(compiled(flex_attention), block_mask=blocks, enable_gqa=workload.group_size > 1)
    # On the CPU, FlexAttention has no backward.
    return looped(attend, [[tensor.transpose(1, 2) for tensor in tensors]], differentiable=not REHEARSAL)


def fused_peer(kind, workload, tensors):
    """Return one of PyTorch's fused kernels as a peer, which is called once for each document."""

    def attend(*inputs):
        return scaled_dot_product_attention(*inputs, is_causal=workload.causal, enable_gqa=workload.group_size > 1)

    sizes = workload.documents if len(workload.documents) > 1 else workload.mask.num_keys
    split_tensors = [tensor.transpose(1, 2).split(sizes, 2) for tensor in tensors]
    run = looped(attend, list(zip(*split_tensors, strict=True)))

    def run_with_kind(backward):
        with sdpa_kernel(kind):
            return run(backward)

    return run_with_kind


def looped(attend, pieces, *, differentiable=True):
    """Return a peer that calls ``attend`` on each piece: a query, a key, a value and the output's gradient.

    Each input is a ``[batch, heads, tokens, dim]`` leaf of its own, so that a peer pays for no slicing or joining.
    """
    leaves = [[tensor.detach().requires_grad_(differentiable) for tensor in piece[:3]] for piece in pieces]

    def run(backward):
        with torch.set_grad_enabled(backward):
            outs = [attend(*inputs) for inputs in leaves]
        if backward and differentiable:
            torch.autograd.grad(outs, [leaf for inputs in leaves for leaf in inputs], [piece[3] for piece in pieces])
        return outs

    return run


def contenders(device, workload):
    """Return, by name, our kernels and each peer that can run the workload. Exit if their outputs differ."""
    mask = workload.mask
    kv_heads = workload.heads // workload.group_size
    tensors = random_tensors(mask, workload.heads, kv_heads, workload.dim, workload.dim, "bfloat16")
    peers = {"FlexAttention": flex_peer(workload, tensors)}
    if workload.documents:
        peers["FlashAttention"] = fused_peer(SDPBackend.FLASH_ATTENTION, workload, tensors)
        if not REHEARSAL and mask.num_queries > 1:  # Some cuDNN releases take no single query.
            peers["cuDNN"] = fused_peer(SDPBackend.CUDNN_ATTENTION, workload, tensors)

    ours = partial(run_ours, device, tensors, plain_params(mask, workload.dim))
    out = ours(backward=False)[0].float()
    for name, peer in peers.items():
        peer_out = torch.cat(peer(backward=False), 2).transpose(1, 2)
        error = (peer_out - out).abs().max()
        if not error <= reference.TOLERANCES["bfloat16"] * out.abs().max().clamp(min=1):
            raise SystemExit(f"{workload.name}: our output differs from {name}'s by {error:.3g}")
    return {"ours": ours, **peers}


def time_in_turn(functions, backward):
    """Return, by name, the seconds that ``REPEATS`` calls of each contender took in each round."""

    def repeat(function):
        for _ in range(REPEATS):
            function(backward)
        getattr(torch, TORCH_DEVICE).synchronize()

    return in_turn({name: partial(repeat, function) for name, function in functions.items()}, ROUNDS, pause=0)


def compare_speed(device):
    print("\nTFLOP/s over visible pairs, forward / both, and in brackets our speed over the peer's for both passes")
    print(f"{'':20}", *(f"{name:>22}" for name in ("ours", *PEERS)))
    over_flex = []
    for workload in workloads():
        functions = contenders(device, workload)
        forward = time_in_turn(functions, backward=False)
        both = time_in_turn(functions, backward=True)
        # For each pair and dim, the forward pass does 4 operations and the backward pass 10.
        work = REPEATS * workload.mask.visible_pairs * workload.heads * workload.dim / 1e12
        figures = {}
        for name in functions:
            figures[name] = f"{4 * work / median(forward[name]):.3g} / {14 * work / median(both[name]):.3g}"
            if name != "ours":
                figures[name] += f" ({median_ratio(both[name], both['ours']):.2f}x)"
        if workload.name in gallery.FAMILIES:
            over_flex.append(median_ratio(both["FlexAttention"], both["ours"]))
        shown = dict.fromkeys(figures, "ran") if REHEARSAL else figures
        print(f"{workload.name:20}", *(f"{shown.get(name, '-'):>22}" for name in ("ours", *PEERS)), flush=True)
    summary = f"Over FlexAttention: {geometric_mean(over_flex):.2f}x over the families, {min(over_flex):.2f}x at worst"
    print("That was a rehearsal, so it has no times." if REHEARSAL else summary)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["accuracy", "speed"])
    only = parser.parse_args().only
    if not REHEARSAL and not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU. TRITON_INTERPRET=1 rehearses without one.")
    hardware = "Triton's interpreter" if REHEARSAL else torch.cuda.get_device_name()
    print(f"{hardware}, PyTorch {torch.__version__}, Triton {triton.__version__}")
    torch.manual_seed(0)
    device = TorchDevice()
    if only != "speed":
        check_accuracy(device)
    if only != "accuracy":
        compare_speed(device)


if __name__ == "__main__":
    main()
