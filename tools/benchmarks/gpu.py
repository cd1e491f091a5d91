"""Checks the Triton kernels' accuracy on a GPU, then times them beside FlexAttention, cuDNN and FlashAttention.

    python -m tools.benchmarks.gpu [--only accuracy|speed]

It needs PyTorch, Triton and NumPy, and no Paddle. With TRITON_INTERPRET=1 it rehearses at a tiny size on the CPU, and
prints no times.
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
from paddle_flashmask_npu.backends.triton import cuda, passes
from paddle_flashmask_npu.backends.triton.device import Array
from paddle_flashmask_npu.backends.triton.tables import Pattern
from paddle_flashmask_npu.backends.triton.tile_sizes import cuda_tile_sizes
from paddle_flashmask_npu.masks import gallery
from paddle_flashmask_npu.masks.positions import whole_positions
from tests import reference

from .timing import in_turn, median_ratio

REHEARSAL = triton.knobs.runtime.interpret
PLACE = "cpu" if REHEARSAL else "cuda"
ROUNDS, REPEATS = (1, 1) if REHEARSAL else (7, 5)
DOCUMENTS = np.array([1311, 97, 2460, 533, 1790, 41, 868, 1092])
PEERS = ("FlexAttention", "cuDNN", "FlashAttention")


class TorchDevice:
    def __init__(self):
        if REHEARSAL:
            from tests.backends.triton.interpreter import InterpretedGpu

            self.gpu = InterpretedGpu()
        else:
            self.gpu = cuda.Gpu(torch.cuda.current_device())

    def tile_sizes(self, dim):
        return cuda_tile_sizes(self.gpu.capability, dim)

    def empty(self, shape, dtype):
        return as_array(torch.empty(tuple(shape), dtype=getattr(torch, dtype), device=PLACE))

    def upload(self, array):
        return as_array(torch.tensor(array, device=PLACE).contiguous())

    def start(self, launch):
        self.gpu.start(launch, 0 if REHEARSAL else torch.cuda.current_stream().cuda_stream)


def as_array(tensor):
    return Array(tensor.data_ptr(), str(tensor.dtype).removeprefix("torch."), tensor.shape, tensor.stride(), tensor)


def as_numpy(tensor):
    return tensor.detach().double().cpu().numpy()


def random_tensors(mask, heads, kv_heads, dim, value_dim, dtype):
    """Query, key, value and the output's gradient."""
    queries, keys = mask.shape[2:]
    shapes = (queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, value_dim), (queries, heads, value_dim)
    return [torch.randn(1, *shape, dtype=getattr(torch, dtype), device=PLACE) for shape in shapes]


def ours(device, tensors, terms, backward):
    *inputs, grad_out = map(as_array, tensors)
    out, lse = passes.forward(device, *inputs, terms)
    grads = passes.backward(device, *inputs, out, lse, grad_out, terms) if backward else ()
    return [array.owner for array in (out, lse, *grads)]


def check(device, name, mask, dtype, dim=128, value_dim=128, *, every_term=False):
    tensors, visible = random_tensors(mask, 2, 1, dim, value_dim, dtype), mask.to_dense()
    terms, options = passes.KernelParams(Pattern(mask, whole_positions(mask)), dim**-0.5), {}
    if every_term:
        blocks = np.random.default_rng(0).random((1, 2, *(-(-size // 128) for size in mask.shape[2:]))) < 0.7
        visible = visible & reference.dense_from_blocks(blocks, *mask.shape[2:])
        slopes, keys = np.array([[0.1, 0.01]], np.float32), hashlib.blake2s(bytes(16), digest_size=8).digest()
        dropout = passes.DropoutCodes(0.25, 2**22, *struct.unpack("<II", keys))
        pattern = terms.pattern._replace(block_mask=blocks)
        terms = terms._replace(pattern=pattern, softcap=2.0, alibi_slopes=device.upload(slopes), dropout=dropout)
        factors = reference.dropout_factors(0.25, 0, 0, 1, 2, *mask.shape[2:])
        options = {"softcap": 2.0, "slopes": slopes, "factors": factors}
    *inputs, grad_out = map(as_numpy, tensors)
    expected = reference.attention(*inputs, visible, grad_out, **options)
    wanted = {"output": expected.out, "LSE": expected.lse, **expected.grads}
    for (what, array), actual in zip(wanted.items(), ours(device, tensors, terms, True), strict=True):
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
    """The runs of keys that a dense kernel can be looped over, if that gives this mask."""
    causal: bool = True
    heads: int = 1 if REHEARSAL else 32
    group: int = 1
    dim: int = 128


def workloads():
    lengths = (DOCUMENTS // 256 + 1 if REHEARSAL else DOCUMENTS * 4).tolist()
    n, short = sum(lengths), [32] * (sum(lengths) // 32)
    dense = {"full": ([n], False), "causal": ([n], True), "document": (lengths, False)}
    dense |= dict.fromkeys(("causal_document", "hash_sparse"), (lengths, True))
    for family in gallery.FAMILIES:
        yield Workload(family, gallery.example(family, lengths), *dense.get(family, ()))
    documents, mixed = masks.causal_document(lengths), gallery.mixed_lengths(n)
    yield Workload(f"causal window {n // 32}", masks.causal(n).with_window(n // 32))
    yield Workload("mixed documents", masks.causal_document(mixed), mixed)
    yield Workload("dim 64", documents, lengths, dim=64)
    yield Workload("8 heads on 2", documents, lengths, heads=8, group=4)
    yield Workload("32-token documents", masks.causal_document(short), short)
    yield Workload("one query", masks.full(n // 4).slice([0]), [n // 4], causal=False)


def flex(workload, tensors):
    """A function of ``backward`` that returns the output's pieces, as each peer is."""
    mask = workload.mask
    # FlexAttention evaluates whole blocks, past the last key too.
    padded = [np.pad(bounds[0, 0], [(0, 0), (0, -mask.num_keys % 128)]) for bounds in (mask.starts, mask.ends)]
    runs = [[torch.tensor(bound, device=PLACE) for bound in run] for run in zip(*padded, strict=True)]

    def visible(batch, head, row, column):
        seen = (runs[0][0][column] <= row) & (row < runs[0][1][column])
        for start, end in runs[1:]:
            seen = seen | ((start[column] <= row) & (row < end[column]))
        return seen

    torch.compiler.reset()  # Past a few recompiles it would fall back to its slow eager form.
    compiled = (lambda function: function) if REHEARSAL else partial(torch.compile, dynamic=False)
    blocks = compiled(create_block_mask)(visible, None, None, *mask.shape[2:], device=PLACE)
    attend = partial(compiled(flex_attention), block_mask=blocks, enable_gqa=workload.group > 1)
    # On the CPU, FlexAttention has no backward.
    return looped(attend, [[tensor.transpose(1, 2) for tensor in tensors]], differentiable=not REHEARSAL)


def fused(kind, workload, tensors):
    def attend(*inputs):
        return scaled_dot_product_attention(*inputs, is_causal=workload.causal, enable_gqa=workload.group > 1)

    sizes = workload.documents if len(workload.documents) > 1 else workload.mask.num_keys
    run = looped(attend, list(zip(*(tensor.transpose(1, 2).split(sizes, 2) for tensor in tensors), strict=True)))

    def run_with_kind(backward):
        with sdpa_kernel(kind):
            return run(backward)

    return run_with_kind


def looped(attend, pieces, *, differentiable=True):
    """Each piece is ``[batch, heads, tokens, dim]`` leaves, so that a peer pays for no slicing or joining."""
    leaves = [[tensor.detach().requires_grad_(differentiable) for tensor in piece[:3]] for piece in pieces]

    def run(backward):
        with torch.set_grad_enabled(backward):
            outs = [attend(*inputs) for inputs in leaves]
        if backward and differentiable:
            torch.autograd.grad(outs, [leaf for inputs in leaves for leaf in inputs], [piece[3] for piece in pieces])
        return outs

    return run


def contenders(device, workload):
    mask, dim = workload.mask, workload.dim
    tensors = random_tensors(mask, workload.heads, workload.heads // workload.group, dim, dim, "bfloat16")
    runs = {"FlexAttention": flex(workload, tensors)}
    if workload.documents:
        runs["FlashAttention"] = fused(SDPBackend.FLASH_ATTENTION, workload, tensors)
        if not REHEARSAL and mask.num_queries > 1:  # Some cuDNN releases take no single query.
            runs["cuDNN"] = fused(SDPBackend.CUDNN_ATTENTION, workload, tensors)
    own = partial(ours, device, tensors, passes.KernelParams(Pattern(mask, whole_positions(mask)), dim**-0.5))
    out = own(False)[0].float()
    for name, run in runs.items():
        error = (torch.cat(run(False), 2).transpose(1, 2) - out).abs().max()
        if not error <= reference.TOLERANCES["bfloat16"] * out.abs().max().clamp(min=1):
            raise SystemExit(f"{workload.name}: our output differs from {name}'s by {error:.3g}")
    return {"ours": own, **runs}


def repeat(run, backward):
    for _ in range(REPEATS):
        run(backward)
    getattr(torch, PLACE).synchronize()


def compare_speed(device):
    print("\nTFLOP/s over visible pairs, forward / both, and in brackets our speed over the peer's for both passes")
    print(f"{'':20}", *(f"{name:>22}" for name in ("ours", *PEERS)))
    over_flex = []
    for workload in workloads():
        runs, cells = contenders(device, workload), {}
        forward, both = (
            in_turn({name: partial(repeat, run, backward) for name, run in runs.items()}, ROUNDS, pause=0)
            for backward in (False, True)
        )
        work = REPEATS * workload.mask.visible_pairs * workload.heads * workload.dim / 1e12
        for name in runs:
            cells[name] = f"{4 * work / median(forward[name]):.3g} / {14 * work / median(both[name]):.3g}"
            if name != "ours":
                cells[name] += f" ({median_ratio(both[name], both['ours']):.2f}x)"
        if workload.name in gallery.FAMILIES:
            over_flex.append(median_ratio(both["FlexAttention"], both["ours"]))
        shown = dict.fromkeys(cells, "ran") if REHEARSAL else cells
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
