"""Time NSA's selected attention beside our own dense causal attention, forward and backward, on the CPU.

    python tools/benchmarks/nsa.py
    python tools/benchmarks/nsa.py --layer

Each query takes its document's first block, its own and the one before, and the rest at random. That is the hard
case for the caches: neighbouring queries of a trained model share many more blocks.
"""

import argparse
import statistics
import timeit

import numpy as np
import paddle
from timing import median_ratio

import paddle_flashmask_npu as fm

HEADS, BLOCK_SIZE, BLOCK_COUNT = 16, 64, 16


def random_lists(rng, tokens):
    blocks, own = np.arange(max(-(-tokens // BLOCK_SIZE), BLOCK_COUNT)), np.arange(tokens)[:, None] // BLOCK_SIZE
    ranks = rng.random((tokens, len(blocks)), np.float32) - ((blocks == 0) | (blocks >= own - 1)) + 3 * (blocks > own)
    lists = ranks.argpartition(BLOCK_COUNT - 1)[:, :BLOCK_COUNT]
    return paddle.to_tensor(np.where(lists <= own, lists, -1).astype(np.int32)[:, None])


def both_passes(attend, inputs, grad_out):
    return lambda: paddle.grad([attend(*inputs)], inputs, [grad_out])


def contenders(tokens, dim, value_dim, dtype, with_layer):
    rng, bounds = np.random.default_rng(0), [0, tokens]

    def normal(*shape):
        return paddle.to_tensor(rng.standard_normal((tokens, *shape), np.float32), stop_gradient=False).astype(dtype)

    def dense(*inputs):
        return fm.varlen_attention(*inputs, bounds, bounds, causal=True)

    def selected(*inputs):
        return fm.nsa_selected_attention(*inputs, lists, bounds, bounds, block_size=BLOCK_SIZE)

    inputs, grad_out = [normal(HEADS, dim), normal(1, dim), normal(1, value_dim)], normal(HEADS, value_dim)
    lists = random_lists(rng, tokens)
    runs = {"dense causal": both_passes(dense, inputs, grad_out), "selected": both_passes(selected, inputs, grad_out)}
    if with_layer:
        # Narrow, because the projections would cost any attention layer the same.
        layer, states = fm.NativeSparseAttention(64, HEADS, head_dim=dim, value_dim=value_dim), normal(64)
        runs["whole layer"] = both_passes(layer, [states], normal(64))
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--dims", type=int, nargs=2, default=(128, 128), metavar=("DIM", "VALUE_DIM"))
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layer", action="store_true", help="also time NativeSparseAttention")
    given = parser.parse_args()
    runs = contenders(given.tokens, *given.dims, given.dtype, given.layer)
    # In turn, and with no round to warm up, as a call takes seconds. The first use of anything counts against NSA.
    rounds = [{name: timeit.timeit(run, number=1) for name, run in reversed(runs.items())} for _ in range(given.rounds)]
    seconds = {name: [times[name] for times in rounds] for name in runs}
    print(f"{given.tokens} tokens, {HEADS} heads on 1, {BLOCK_COUNT} blocks of {BLOCK_SIZE}, {given.dtype}")
    for name, times in seconds.items():
        print(f"{name:14} {statistics.median(times):7.2f} s {median_ratio(seconds['dense causal'], times):6.2f}x")


if __name__ == "__main__":
    main()
