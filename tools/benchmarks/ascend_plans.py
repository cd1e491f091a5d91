"""What Ascend's plans cost, which can be counted without a device, and how long planning takes.

python tools/benchmarks/ascend_plans.py [--tokens 32768] [--alibi] [--dropout] [--heads 32]
"""

import argparse
import statistics
import time
from collections.abc import Iterator

import numpy as np

import paddle_flashmask_npu as fm
from paddle_flashmask_npu._core.arrays import ceil_div
from paddle_flashmask_npu.masks.gallery import FAMILIES, example, mixed_lengths
from paddle_flashmask_npu.masks.tiles import live_tiles

DOCUMENTS = np.array([1311, 97, 2460, 533, 1790, 41, 868, 1092])
"""The proportions of the documents, or blocks, in each family's mask."""
TILE = 128


def document_lengths(tokens: int) -> list[int]:
    """Return `DOCUMENTS`, scaled to add up to this many tokens."""
    document_ends = DOCUMENTS.cumsum() * tokens // DOCUMENTS.sum()
    return np.diff(document_ends, prepend=0).tolist()


def named_masks(tokens: int) -> Iterator[tuple[str, fm.FlashMask]]:
    """Yield a mask of each family, and then some masks that belong to none."""
    for family in (*FAMILIES, "dilated_window", "neighbourhood", "scattered_globals"):
        yield family, example(family, document_lengths(tokens))

    yield "documents of 32 tokens", fm.masks.causal_document([32] * (tokens // 32))
    block_starts = np.arange(tokens) // 256 * 256
    staircase = np.stack([np.full(tokens, tokens), block_starts], axis=-1)
    yield "block-causal, blocks of 256", fm.FlashMask(staircase[None, None], causal=False)
    rng = np.random.default_rng(0)
    for repeats, every in ((1, "for each column"), (128, "every 128 columns")):
        distinct = rng.integers(0, tokens, (1, 1, ceil_div(tokens, repeats), 4))
        indices = distinct.repeat(repeats, axis=2)[:, :, :tokens]
        yield f"random indices, drawn anew {every}", fm.FlashMask(indices, causal=False)


def print_costs(tokens: int, heads: int, alibi: bool, dropout: bool) -> None:
    """Print a Markdown table with a row for each mask's plan."""
    print(
        "| Mask | Calls a pass | Computed pairs over visible pairs | Computed pairs over pairs in live tiles "
        "| Mask memory, MiB | Calls by sparse mode |"
    )
    print("|---|---|---|---|---|---|")
    for name, mask in named_masks(tokens):
        plan = fm.explain(mask, heads=heads, alibi=alibi, dropout=dropout)
        over_visible = plan.computed_pairs / plan.visible_pairs
        over_live = plan.computed_pairs / (len(live_tiles(mask, TILE, TILE).row) * TILE**2)
        mask_mib = plan.mask_bytes / 2**20
        modes = ", ".join(line.partition(" call")[0] for line in plan.route)
        print(f"| {name} | {plan.calls} | {over_visible:.2f} | {over_live:.2f} | {mask_mib:.0f} | {modes} |")


def print_planning_time(description: str, lengths: list[int]) -> None:
    """Print the median time of nine plans for causal documents of these lengths."""
    seconds = []
    for _ in range(9):
        mask = fm.masks.causal_document(lengths)  # A new mask each time, because a mask keeps its plans.
        start = time.perf_counter()
        fm.explain(mask)
        seconds.append(time.perf_counter() - start)
    milliseconds = 1000 * statistics.median(seconds)
    print(f"Planning {sum(lengths):,} tokens in {len(lengths):,} {description}: {milliseconds:.0f} ms")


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
