"""Time NSA's selected attention beside our own dense causal attention, forward and backward, on the CPU.

    python tools/benchmarks/nsa.py
    python tools/benchmarks/nsa.py --layer

Each query takes its document's first block, its own and the one before, and the rest at random. That is the hard
case for the caches: neighbouring queries of a trained model share many more blocks.
"""

import argparse
import math
import statistics
import timeit

import numpy as np
import paddle
from timing import median_ratio

import paddle_flashmask_npu as fm

HEADS = 16
BLOCK_SIZE = 64
BLOCK_COUNT = 16


def random_block_indices(rng, tokens):
    """Return int32 ``[tokens, 1, BLOCK_COUNT]``: the first block, the latest two, and random earlier ones."""
    blocks = np.arange(max(math.ceil(tokens / BLOCK_SIZE), BLOCK_COUNT))
    own_block = np.arange(tokens)[:, None] // BLOCK_SIZE
    always_chosen = (blocks == 0) | (blocks >= own_block - 1)
    # The blocks with the lowest ranks are taken, and a later block ranks behind every visible one.
    ranks = rng.random((tokens, len(blocks)), np.float32) - always_chosen + 3 * (blocks > own_block)
    chosen = ranks.argpartition(BLOCK_COUNT - 1)[:, :BLOCK_COUNT]
    return paddle.to_tensor(np.where(chosen <= own_block, chosen, -1).astype(np.int32)[:, None])


def both_passes(attend, inputs, grad_out):
    """Return a function that runs ``attend`` forward and backward."""
    return lambda: paddle.grad([attend(*inputs)], inputs, [grad_out])


def contenders(tokens, dim, value_dim, dtype, with_layer):
    """Return the name of each thing to time, with the function that runs it once."""
    rng = np.random.default_rng(0)
    bounds = [0, tokens]

    def normal(*shape):
        return paddle.to_tensor(rng.standard_normal((tokens, *shape), np.float32), stop_gradient=False).astype(dtype)

    inputs = [normal(HEADS, dim), normal(1, dim), normal(1, value_dim)]
    grad_out = normal(HEADS, value_dim)
    block_indices = random_block_indices(rng, tokens)

    def dense(query, key, value):
        return fm.varlen_attention(query, key, value, bounds, bounds, causal=True)

    def selected(query, key, value):
        return fm.nsa_selected_attention(query, key, value, block_indices, bounds, bounds, block_size=BLOCK_SIZE)

    timed = {"dense causal": both_passes(dense, inputs, grad_out), "selected": both_passes(selected, inputs, grad_out)}
    if with_layer:
        hidden_size = 64  # It is narrow, because the projections would cost any attention layer the same.
        layer = fm.NativeSparseAttention(hidden_size, HEADS, head_dim=dim, value_dim=value_dim)
        timed["whole layer"] = both_passes(layer, [normal(hidden_size)], normal(hidden_size))
    return timed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--dims", type=int, nargs=2, default=(128, 128), metavar=("DIM", "VALUE_DIM"))
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layer", action="store_true", help="also time NativeSparseAttention")
    given = parser.parse_args()
    timed = contenders(given.tokens, *given.dims, given.dtype, given.layer)
    # They take turns, with no round to warm up, as a call takes seconds. NSA goes first, so it pays for any first use.
    seconds = {name: [] for name in timed}
    for _ in range(given.rounds):
        for name, work in reversed(timed.items()):
            seconds[name].append(timeit.timeit(work, number=1))
    print(f"{given.tokens} tokens, {HEADS} heads on 1, {BLOCK_COUNT} blocks of {BLOCK_SIZE}, {given.dtype}")
    for name, times in seconds.items():
        print(f"{name:14} {statistics.median(times):7.2f} s {median_ratio(seconds['dense causal'], times):6.2f}x")


if __name__ == "__main__":
    main()
