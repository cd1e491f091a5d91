"""What Ascend's plans cost, which can be counted without a device, and how long planning takes.

python tools/benchmarks/ascend_plans.py [--tokens 32768] [--alibi] [--dropout] [--heads 32]
"""

import argparse
import statistics
import time

import numpy as np

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.masks.gallery import FAMILIES, example, mixed_lengths
from paddle_flashmask_npu.masks.tiles import live_tiles

DOCUMENTS = np.array([1311, 97, 2460, 533, 1790, 41, 868, 1092])


def other_masks(tokens):
    """Some that belong to no family."""
    rng, columns = np.random.default_rng(0), np.arange(tokens)
    yield "documents of 32 tokens", fm.masks.causal_document([32] * (tokens // 32))
    staircase = np.stack([0 * columns + tokens, columns // 256 * 256], axis=-1)
    yield "block-causal, blocks of 256", fm.FlashMask(staircase[None, None], causal=False)
    for run in (1, 128):
        indices = rng.integers(0, tokens, (1, 1, -(-tokens // run), 4)).repeat(run, axis=2)[:, :, :tokens]
        yield f"random indices, runs of {run}", fm.FlashMask(indices, causal=False)


def print_costs(tokens, **terms):
    lengths = np.diff(DOCUMENTS.cumsum() * tokens // DOCUMENTS.sum(), prepend=0).tolist()
    print("| Mask | Calls | Pairs / visible | Pairs / live tiles | Mask MiB | Route |\n|---|---|---|---|---|---|")
    for name, mask in [*((family, example(family, lengths)) for family in FAMILIES), *other_masks(tokens)]:
        plan, live = fm.explain(mask, **terms), len(live_tiles(mask, 128, 128).row) * 128**2
        route = ", ".join(line.partition(" call")[0] for line in plan.route)
        ratios = f"{plan.computed_pairs / plan.visible_pairs:.2f} | {plan.computed_pairs / live:.2f}"
        print(f"| {name} | {plan.calls} | {ratios} | {plan.mask_bytes / 2**20:.0f} | {route} |")


def print_planning_time(name, lengths):
    times = []
    for _ in range(9):
        mask = fm.masks.causal_document(lengths)  # A new one, because plans are kept.
        start = time.perf_counter()
        fm.explain(mask)
        times.append(time.perf_counter() - start)
    print(f"Planning {sum(lengths):,} tokens in {len(lengths):,} {name}: {1000 * statistics.median(times):.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--heads", type=int, default=32)
    parser.add_argument("--alibi", action="store_true")
    parser.add_argument("--dropout", action="store_true")
    print_costs(**vars(parser.parse_args()))
    print()
    print_planning_time("documents of mixed lengths", mixed_lengths(2**20))
    print_planning_time("documents of 32", [32] * 2**15)
