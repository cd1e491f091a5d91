"""The CPU kernel beside PyTorch's SDPA, FlexAttention and Paddle's own attention. Run it with tools/benchmark.

It prints Markdown. Contenders are timed in turn on the same threads and data, and a ratio is the median over the
rounds. Work is counted in visible pairs: 4 * dim operations for each pair and head forward, and 14 * dim forward and
backward.
"""

import argparse
import ctypes
import inspect
import os
import re
import resource
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar
from unittest import mock

import cpu_peers as peers
import numpy as np
import paddle
import torch
from cpu_peers import Run, Workload
from timing import in_turn, median_ratio

import paddle_flashmask_npu as fm
from paddle_flashmask_npu._core.paddle_compat import set_num_threads
from paddle_flashmask_npu.backends import cpu
from paddle_flashmask_npu.backends.cpu.records import kernel_runs
from paddle_flashmask_npu.masks import gallery

T = TypeVar("T")
Seconds = dict[str, list[float]]

DOCUMENTS = [1311, 97, 2460, 533, 1790, 41, 868, 1092]
DOCS_8K = Workload(fm.masks.causal_document(DOCUMENTS))
PASS_NAMES = {False: "forward", True: "forward and backward"}
SLOW_ROUNDS = 3
"""The most rounds for a peer that takes seconds a call."""


def table(*columns: str) -> None:
    print("\n| " + " | ".join(columns) + " |\n|" + "---|" * len(columns), flush=True)


def row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def rate(operations: float, seconds: list[float]) -> float:
    """Return GFLOP/s."""
    return operations / statistics.median(seconds) / 1e9


def figure(number: float) -> str:
    """Return a number to three significant digits, with no exponent."""
    return np.format_float_positional(number, precision=3, fractional=False, trim="-")


def milliseconds(seconds: list[float]) -> str:
    return figure(statistics.median(seconds) * 1e3)


def times(numerators: list[float], denominators: list[float]) -> str:
    return f"{median_ratio(numerators, denominators):.2f}x"


def beside(work: Workload, seconds: Seconds, peer: str) -> list[str]:
    """Return the cells for a peer's GFLOP/s and for our speed-up over it."""
    if peer not in seconds:
        return ["-", "-"]
    return [figure(rate(work.operations, seconds[peer])), times(seconds[peer], seconds["ours"])]


def timed(build: Callable[[], T]) -> tuple[T, float]:
    """Return what ``build`` returns, and the seconds that it takes."""
    start = time.perf_counter()
    return build(), time.perf_counter() - start


def repeated(run: Run, count: int) -> Run:
    return partial(timeit.timeit, run, number=count)


def two_heads(mask: fm.FlashMask, backward: bool = True) -> Workload:
    return Workload(mask, heads=2, kv_heads=2, backward=backward)


def peak_megabytes(run: Run) -> float:
    """Return the most memory that a run adds to the process, results included."""

    def kilobytes(field: str) -> int:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = kilobytes("VmRSS")
    run()
    return (kilobytes("VmHWM") - before) / 1024


def page_faults(run: Run) -> int:
    """Return the page faults of a run that follows another."""
    run()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    run()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


def documents(options: argparse.Namespace) -> None:
    """Packed documents

    Eight causal documents of 41 to 2460 tokens, 8192 in all, with 8 heads of 128. SDPA is given each document already
    cut out. FlexAttention has no backward pass on a CPU. A short call follows an untimed one of the same contender.
    """
    table(
        "Type and pass",
        "Ours, GFLOP/s",
        "SDPA, GFLOP/s",
        "Speed-up over SDPA",
        "FlexAttention, GFLOP/s",
        "Speed-up over FlexAttention",
        "Our peak memory, MiB",
    )
    for dtype in ("float32", "bfloat16"):
        for backward in (False, True):
            work = replace(DOCS_8K, dtype=dtype, backward=backward)
            runs = {"ours": peers.ours(work), "sdpa": peers.sdpa_by_document(work, DOCUMENTS)}
            if not backward:
                runs["flex"] = peers.flex(work)
            rounds = min(options.rounds, SLOW_ROUNDS) if dtype == "bfloat16" and backward else options.rounds
            seconds = in_turn(runs, rounds, warm=not options.cold)
            row(
                f"{dtype}, {PASS_NAMES[backward]}",
                figure(rate(work.operations, seconds["ours"])),
                *beside(work, seconds, "sdpa"),
                *beside(work, seconds, "flex"),
                f"{peak_megabytes(runs['ours']):.0f}",
            )
    all_faults = page_faults(peers.ours(DOCS_8K))
    our_faults = page_faults(peers.our_passes(DOCS_8K))
    print(f"\nOur float32 forward and backward takes {all_faults} page faults, or {our_faults} without autograd.")

    work = replace(DOCS_8K, heads=1, kv_heads=1)
    runs = {"ours": peers.ours(work), "paddle": peers.paddle_dense(work)}
    seconds = in_turn(runs, 1, rehearse=False)
    speed_up = median_ratio(seconds["paddle"], seconds["ours"])
    print(f"With one head, in one round, it is {speed_up:.0f}x as fast as Paddle's own attention with a dense mask.")


def share_of_peak(options: argparse.Namespace) -> None:
    """Share of the processor's peak

    8192 tokens, 8 heads of 128, float32, forward and backward, with allocation and autograd. The peak is a loop of
    multiply-adds in registers, timed in the same rounds. `paddle.grad` copies the output's gradient, on one thread.
    """
    threads = cpu.thread_count()
    spin, operations = peers.peak(threads)
    lone_spin, lone_operations = peers.peak(1)
    workloads = {"Plain causal": Workload(fm.masks.causal(8192)), "Packed documents": DOCS_8K}
    runs = {label: peers.ours(work) for label, work in workloads.items()}
    workloads["Packed documents, without autograd"] = DOCS_8K
    runs["Packed documents, without autograd"] = peers.our_passes(DOCS_8K)
    runs["peak"] = spin
    runs["lone"] = mock.patch.dict(os.environ, FLASHMASK_NUM_THREADS="1")(runs["Packed documents"])
    runs["lone peak"] = lone_spin
    seconds = in_turn(runs, options.rounds, warm=not options.cold)

    table("Workload", "GFLOP/s", "Share of the peak")
    row(f"The peak on {threads} threads", figure(rate(operations, seconds["peak"])), "100%")
    for label, work in workloads.items():
        share = median_ratio(seconds["peak"], seconds[label]) * work.operations / operations
        row(label, figure(rate(work.operations, seconds[label])), f"{share:.0%}")
    gain = median_ratio(seconds["lone"], seconds["Packed documents"])
    peak_gain = median_ratio(seconds["lone peak"], seconds["peak"]) * operations / lone_operations
    print(f"\nOn the documents, {threads} threads are {gain:.2f}x one, or {gain / peak_gain:.0%} of the peak's gain.")


class Bars(NamedTuple):
    """One family's GFLOP/s in one half of the chart."""

    ours: float
    peer: float


def families(options: argparse.Namespace) -> None:
    """Mask families

    8192 tokens in documents of log-normal lengths, 2 heads of 128, float32. SDPA takes the mask in one call, as a
    dense array unless it is full or causal. The first table is forward and backward, and the second forward alone.
    """
    lengths = gallery.mixed_lengths(8192)
    masks = {family: gallery.example(family, lengths) for family in gallery.FAMILIES}
    base = two_heads(masks["causal_document"])
    base_run = peers.ours(base)

    beside_sdpa = {}
    table("Family", "Ours, GFLOP/s", "Share of our rate on causal documents", "SDPA, GFLOP/s", "Speed-up over SDPA")
    for family, mask in masks.items():
        work = two_heads(mask)
        run = peers.ours(work)
        own = in_turn({"base": base_run, "ours": run}, options.rounds)
        share = median_ratio(own["base"], own["ours"]) * work.operations / base.operations
        seconds = in_turn({"ours": run, "sdpa": peers.sdpa(work)}, min(options.rounds, SLOW_ROUNDS), rehearse=False)
        bars = Bars(ours=rate(work.operations, seconds["ours"]), peer=rate(work.operations, seconds["sdpa"]))
        beside_sdpa[family] = bars
        row(family, figure(bars.ours), f"{share:.0%}", *beside(work, seconds, "sdpa"))

    beside_flex = {}
    table("Family", "Ours forward, GFLOP/s", "FlexAttention forward, GFLOP/s", "Speed-up over FlexAttention")
    for family, mask in masks.items():
        work = two_heads(mask, backward=False)
        seconds = in_turn({"ours": peers.ours(work), "flex": peers.flex(work)}, options.rounds)
        bars = Bars(ours=rate(work.operations, seconds["ours"]), peer=rate(work.operations, seconds["flex"]))
        beside_flex[family] = bars
        row(family, figure(bars.ours), *beside(work, seconds, "flex"))
    if options.chart:
        draw_chart(beside_sdpa, beside_flex, options.chart)


def draw_chart(beside_sdpa: dict[str, Bars], beside_flex: dict[str, Bars], path: str) -> None:
    from matplotlib.figure import Figure

    chart = Figure(figsize=(10, 4.8), layout="constrained")
    left, right = chart.subplots(1, 2, sharex=True, sharey=True)
    halves = (
        (left, "Forward and backward", beside_sdpa, "PyTorch SDPA, one call", "#9a9a9a"),
        (right, "Forward", beside_flex, "FlexAttention, compiled", "#e08a1e"),
    )
    for axes, title, bars_of_family, peer, peer_colour in halves:
        heights = -np.arange(len(bars_of_family))
        our_rates, peer_rates = zip(*bars_of_family.values(), strict=True)
        axes.barh(heights + 0.2, our_rates, 0.4, label="paddle_flashmask_npu", color="#1f5fa8")
        axes.barh(heights - 0.2, peer_rates, 0.4, label=peer, color=peer_colour)
        axes.set(title=title, xlabel="GFLOP/s on visible pairs", yticks=heights, yticklabels=list(bars_of_family))
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=2, frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
    chart.savefig(path, dpi=100)


def many_runs(options: argparse.Namespace) -> None:
    """Masks that Paddle's indices can't say

    16384 tokens, 2 heads of 128, float32, forward. Each side builds its mask once from the same function. Our build is
    `FlashMask.from_function` and the kernel's table, and FlexAttention's is `create_block_mask`, uncompiled.
    """
    tokens = 16384
    table(
        "Mask",
        "Most runs in a column",
        "Ours, ms",
        "FlexAttention, ms",
        "Speed-up over FlexAttention",
        "Our build, s",
        "FlexAttention's build, s",
    )
    for name in gallery.MANY_RUNS:
        visible = gallery.rule(name, tokens)
        mask, our_build = timed(partial(peers.ready_mask, visible, tokens))
        blocks, flex_build = timed(partial(peers.flex_blocks, visible, tokens))
        work = two_heads(mask, backward=False)
        seconds = in_turn({"ours": peers.ours(work), "flex": peers.flex(work, blocks)}, options.rounds)
        row(
            name,
            str(mask.max_runs),
            milliseconds(seconds["ours"]),
            milliseconds(seconds["flex"]),
            times(seconds["flex"], seconds["ours"]),
            figure(our_build),
            figure(flex_build),
        )


def sparse(options: argparse.Namespace) -> None:
    """Block masks and scattered keys

    2 heads of 128, float32. The block mask keeps the diagonal blocks of 131072 tokens. `qk_sparse` drops 90% of 16384
    keys at random. Each is timed beside another call.
    """
    count = 1024
    everything = fm.masks.full(count * 128)
    diagonal = np.eye(count, dtype=np.int32)[None, None]
    same_documents = fm.masks.document([128] * count)
    dropped_keys = np.random.default_rng(0).permutation(16384)[: 16384 * 9 // 10]
    few_keys = fm.masks.qk_sparse(16384, dropped_keys=dropped_keys)

    def compare(label: str, run: Run, other_label: str, other_run: Run) -> None:
        seconds = in_turn({"ours": run, "other": other_run}, options.rounds)
        cells = [milliseconds(seconds["ours"]), other_label, milliseconds(seconds["other"])]
        row(label, *cells, times(seconds["ours"], seconds["other"]))

    table("Our call", "Its time, ms", "The other call", "That call's time, ms", "Our time over that call's")
    for backward, pass_name in PASS_NAMES.items():
        label = f"Block mask, {pass_name}"
        run = peers.ours(two_heads(everything, backward), block_mask=diagonal)
        compare(label, run, "Ours, as documents", peers.ours(two_heads(same_documents, backward)))
        if not backward:
            flex = peers.flex(two_heads(everything, backward), peers.flex_diagonal_blocks(count))
            compare(label, run, "FlexAttention", flex)
    causal = peers.ours(two_heads(fm.masks.causal(16384)))
    compare("`qk_sparse`, forward and backward", peers.ours(two_heads(few_keys)), "Ours, causal", causal)


def shapes(options: argparse.Namespace) -> None:
    """Other shapes

    The packed documents with one thing changed, in float32, forward and backward.
    """
    short_documents = [32] * 256
    cases = {
        "Head dim 64": (replace(DOCS_8K, dim=64), DOCUMENTS),
        "8 query heads on 2 key heads": (replace(DOCS_8K, kv_heads=2), DOCUMENTS),
        "256 documents of 32 tokens": (Workload(fm.masks.causal_document(short_documents)), short_documents),
    }
    table("Shape", "Ours, GFLOP/s", "SDPA, GFLOP/s", "Speed-up over SDPA")
    for label, (work, lengths) in cases.items():
        runs = {"ours": peers.ours(work), "sdpa": peers.sdpa_by_document(work, lengths)}
        seconds = in_turn(runs, options.rounds, warm=not options.cold)
        row(label, figure(rate(work.operations, seconds["ours"])), *beside(work, seconds, "sdpa"))


def one_query(options: argparse.Namespace) -> None:
    """One query on a cache

    8 query heads of 128, float32, forward. A round is 50 calls in a row. Each side has the keys in its own layout.
    """
    calls = 50
    table("Keys", "Key heads", "Ours, µs", "SDPA, µs", "Speed-up over SDPA")
    for kv_heads in (8, 2):
        for keys in (512, 2048, 8192):
            work = Workload(fm.masks.full(keys, num_queries=1), kv_heads=kv_heads, backward=False)
            runs = {"ours": repeated(peers.ours(work), calls), "sdpa": repeated(peers.sdpa(work), calls)}
            seconds = in_turn(runs, options.rounds)
            microseconds = [figure(statistics.median(seconds[name]) / calls * 1e6) for name in runs]
            row(str(keys), str(kv_heads), *microseconds, times(seconds["sdpa"], seconds["ours"]))


def scattered_rows(tokens: int) -> fm.FlashMask:
    """Return a mask in which 64 neighbouring rows, at a random place, see each key."""
    keys = np.arange(tokens)
    starts = np.random.default_rng(0).integers(0, tokens - 64, tokens)
    return fm.FlashMask.from_ranges(np.stack([starts, starts + 64], 1), np.stack([keys, keys + 1], 1), tokens)


def scaling(options: argparse.Namespace) -> None:
    """Ten times the tokens

    One head of 128, forward and backward. Extra memory is the larger call's peak, less its results.
    """
    cases = (
        ("Mixed documents", "float32", lambda factor: fm.masks.causal_document(DOCUMENTS * 2 * factor)),
        ("Documents of 32 tokens", "bfloat16", lambda factor: fm.masks.causal_document([32] * 4688 * factor)),
        ("64 rows at random for each key", "float32", lambda factor: scattered_rows(16384 * factor)),
    )
    table("Mask and type", "Tokens", "Growth in time", "Growth in peak memory", "Extra memory over the inputs' size")
    for label, dtype, make_mask in cases:
        small, large = (Workload(make_mask(factor), heads=1, kv_heads=1, dtype=dtype) for factor in (1, 10))
        runs = {"small": peers.ours(small), "large": peers.ours(large)}
        seconds = in_turn(runs, min(options.rounds, SLOW_ROUNDS))
        megabytes = {name: peak_megabytes(run) for name, run in runs.items()}
        tensor_megabytes = large.mask.num_keys * large.dim * (4 if dtype == "float32" else 2) / 2**20
        row(
            f"{label}, {dtype}",
            f"{small.mask.num_keys} to {large.mask.num_keys}",
            f"{median_ratio(seconds['large'], seconds['small']):.1f}x",
            f"{megabytes['large'] / megabytes['small']:.1f}x",
            f"{(megabytes['large'] - 4 * tensor_megabytes) / (3 * tensor_megabytes):.2f}",
        )


class Allocate(paddle.autograd.PyLayer):
    """The least that any attention written as a PyLayer must do."""

    @staticmethod
    def forward(ctx, query, key, value):
        return paddle.empty(query.shape, query.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad, grad, grad


def overheads(options: argparse.Namespace) -> None:
    """What a call costs besides its arithmetic

    A forward call on 16 tokens, with 2 heads of 64 and a ready mask, beside a PyLayer that only allocates its output.
    """
    calls = 1000
    mask = fm.masks.causal_document([9, 7])
    table("Gradients", "Ours, µs", "The PyLayer, µs", "Our time over the PyLayer's")
    for frozen in (True, False):
        arrays = Workload(mask, heads=2, kv_heads=2, dim=64).arrays()[:3]
        inputs = [paddle.to_tensor(array, stop_gradient=frozen) for array in arrays]
        runs = {
            "ours": repeated(partial(fm.flashmask_attention, *inputs, mask), calls),
            "empty": repeated(partial(Allocate.apply, *inputs), calls),
        }
        seconds = in_turn(runs, 3 * options.rounds)
        microseconds = [figure(statistics.median(seconds[name]) / calls * 1e6) for name in runs]
        row("Not recorded" if frozen else "Recorded", *microseconds, times(seconds["ours"], seconds["empty"]))

    indices = fm.masks.causal_document(gallery.mixed_lengths(2**20)).startend_row_indices
    seconds = in_turn({"mask": lambda: kernel_runs(fm.FlashMask(indices, causal=True))}, options.rounds)
    print(f"\nPreparing a 1M-token mask from its indices takes {milliseconds(seconds['mask'])} ms.")


SECTIONS = {
    section.__name__: section
    for section in (documents, share_of_peak, families, many_runs, sparse, shapes, one_query, scaling, overheads)
}
"""Each one's docstring is its heading and its first paragraph."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="the sections to run")
    parser.add_argument("--rounds", type=int, default=5, help="the timed rounds of each comparison")
    parser.add_argument("--cold", action="store_true", help="never put an untimed call just before a timed one")
    parser.add_argument("--chart", metavar="PNG", help="where to draw the families")
    options = parser.parse_args()
    torch.set_num_threads(cpu.thread_count())
    set_num_threads(cpu.thread_count())
    print(
        f"{cpu.instruction_set()}, {cpu.thread_count()} threads, {options.rounds} rounds "
        f"(at most {SLOW_ROUNDS} for the slowest calls); Paddle {paddle.__version__}, PyTorch {torch.__version__}"
    )
    for name in options.only:
        print(f"\n## {inspect.getdoc(SECTIONS[name])}")
        _, seconds = timed(partial(SECTIONS[name], options))
        print(f"{name} took {seconds:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
