"""The CPU kernel beside PyTorch's SDPA, FlexAttention and Paddle's own attention. Run it with tools/benchmark.

Contenders are timed in turn on the same threads and data, and a ratio is the median over the rounds. Work is counted in
visible pairs: 4 * dim operations for each pair and head forward, and 14 * dim forward and backward.
"""

import argparse
import ctypes
import os
import re
import statistics
import timeit
from dataclasses import replace
from pathlib import Path
from unittest import mock

import cpu_peers as peers
import paddle
import torch
from cpu_peers import Run, Workload
from timing import in_turn, median_ratio

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.backends import cpu
from paddle_flashmask_npu.backends.cpu.records import kernel_runs
from paddle_flashmask_npu.masks import gallery

DOCUMENTS = [1311, 97, 2460, 533, 1790, 41, 868, 1092]
DOCS_8K = Workload(fm.masks.causal_document(DOCUMENTS))


def table(*columns: str) -> None:
    print("\n| " + " | ".join(columns) + " |\n|" + "---|" * len(columns), flush=True)


def row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def rate(operations: float, seconds: list[float]) -> float:
    return operations / statistics.median(seconds) / 1e9


def peak_megabytes(run: Run) -> float:
    """The most memory that a run adds to the process, results included."""

    def kilobytes(field: str) -> int:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = kilobytes("VmRSS")
    run()
    return (kilobytes("VmHWM") - before) / 1024


def against(work: Workload, seconds: dict[str, list[float]], peer: str) -> str:
    if peer not in seconds:
        return "-"
    return f"{rate(work.operations, seconds[peer]):.3g} ({median_ratio(seconds[peer], seconds['ours']):.2f}x)"


def documents(options: argparse.Namespace) -> None:
    """Eight packed documents in 8K tokens, 8 heads of 128. GFLOP/s, and in brackets how much faster we are."""
    table("Pass", "Ours", "SDPA by document", "FlexAttention", "Paddle, dense mask", "Our peak MiB", "SDPA's")
    for dtype in ("float32", "bfloat16"):
        for backward in (False, True):
            work = replace(DOCS_8K, dtype=dtype, backward=backward)
            runs = {"ours": peers.ours(work), "sdpa": peers.sdpa_by_document(work, DOCUMENTS)}
            runs |= {} if backward else {"flex": peers.flex(work)}
            seconds = in_turn(runs, options.rounds, warm=not options.cold)
            slow = in_turn({"ours": runs["ours"], "paddle": peers.paddle_dense(work)}, 1) if dtype == "float32" else {}
            row(
                f"{dtype}, {'forward and backward' if backward else 'forward'}",
                f"{rate(work.operations, seconds['ours']):.0f}",
                against(work, seconds, "sdpa"),
                against(work, seconds, "flex"),
                against(work, slow, "paddle"),
                *(f"{peak_megabytes(runs[name]):.0f}" for name in ("ours", "sdpa")),
            )
    seconds = in_turn(
        {dtype: peers.ours(replace(DOCS_8K, dtype=dtype)) for dtype in ("float32", "bfloat16")}, options.rounds
    )
    print(f"\nOur bfloat16 takes {median_ratio(seconds['bfloat16'], seconds['float32']):.2f} of our float32's time.")


def share_of_peak(options: argparse.Namespace) -> None:
    """Plain causal attention on 8K tokens, forward and backward, beside the processor's multiply-add peak."""
    work, threads = Workload(fm.masks.causal(8192)), cpu.thread_count()
    (spin, operations), (lone_spin, lone_operations) = peers.peak(threads), peers.peak(1)
    ours, one_head = peers.ours(work), peers.ours(replace(work, heads=1, kv_heads=1))
    runs = {"peak": spin, "ours": ours, "one head": one_head, "sdpa": peers.sdpa(work), "lone peak": lone_spin}
    runs["lone"] = mock.patch.dict(os.environ, FLASHMASK_NUM_THREADS="1")(ours)
    seconds = in_turn(runs, options.rounds)
    table("", "GFLOP/s", "Share of the peak")
    row(f"Peak, {threads} threads", f"{rate(operations, seconds['peak']):.0f}", "")
    for label, name, part in (("Ours", "ours", 1), ("Ours, one head", "one head", 1 / 8), ("SDPA", "sdpa", 1)):
        share = median_ratio(seconds["peak"], seconds[name]) * part * work.operations / operations
        row(label, f"{rate(part * work.operations, seconds[name]):.0f}", f"{share:.0%}")
    gain = median_ratio(seconds["lone"], seconds["ours"])
    peak_gain = median_ratio(seconds["lone peak"], seconds["peak"]) * operations / lone_operations
    print(f"\n{threads} threads are {gain:.2f}x one: {gain / peak_gain:.0%} of what the peak loop gains.")


def families(options: argparse.Namespace) -> None:
    """Each family on 8K tokens of mixed lengths, 2 heads of 128, float32. GFLOP/s, and how much faster we are."""
    lengths, rates = gallery.mixed_lengths(8192), {}
    base = Workload(gallery.example("causal_document", lengths), heads=2, kv_heads=2)
    base_run = peers.ours(base)
    table("Family", "Ours, both", "Of causal documents", "SDPA, both", "Ours, forward", "FlexAttention, forward")
    for family in gallery.FAMILIES:
        work = replace(base, mask=gallery.example(family, lengths))
        forward = replace(work, backward=False)
        both = in_turn({"base": base_run, "ours": peers.ours(work), "sdpa": peers.sdpa(work)}, options.rounds)
        alone = in_turn({"ours": peers.ours(forward), "flex": peers.flex(forward)}, options.rounds)
        rates[family] = [rate(work.operations, both[name]) for name in ("ours", "sdpa")]
        rates[family] += [rate(forward.operations, alone[name]) for name in ("ours", "flex")]
        share = median_ratio(both["base"], both["ours"]) * work.operations / base.operations
        cells = f"{rates[family][0]:.0f}", f"{share:.0%}", against(work, both, "sdpa"), f"{rates[family][2]:.0f}"
        row(family, *cells, against(forward, alone, "flex"))
    if options.chart:
        draw_chart(rates, options.chart)


def draw_chart(rates: dict[str, list[float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.8), layout="constrained")
    panels = ("Forward and backward", "PyTorch SDPA, one call", 0), ("Forward", "FlexAttention, compiled", 2)
    for ax, (title, peer, first) in zip(figure.subplots(1, 2, sharex=True, sharey=True), panels, strict=True):
        for n, (label, color) in enumerate((("paddle_flashmask_npu", "#1f5fa8"), (peer, "#b5b5b5"))):
            heights = [-place - 0.4 * n + 0.2 for place in range(len(rates))]
            ax.barh(heights, [values[first + n] for values in rates.values()], 0.4, label=label, color=color)
        ax.set(
            title=title, xlabel="GFLOP/s on visible pairs", yticks=range(0, -len(rates), -1), yticklabels=list(rates)
        )
        ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=2, frameon=False)
        ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def shapes(options: argparse.Namespace) -> None:
    """Other shapes, in float32, forward and backward unless stated."""
    one_query = Workload(fm.masks.full(8192, num_queries=1), backward=False)
    cases = {
        "Head dim 64": (replace(DOCS_8K, dim=64), DOCUMENTS),
        "8 query heads on 2 key heads": (replace(DOCS_8K, kv_heads=2), DOCUMENTS),
        "256 documents of 32 tokens": (Workload(fm.masks.causal_document([32] * 256)), [32] * 256),
        "One query on 8K keys, forward": (one_query, None),
        "The same with 2 key heads": (replace(one_query, kv_heads=2), None),
    }
    table("Shape", "Ours, ms", "Ours, GFLOP/s", "SDPA, GFLOP/s")
    for label, (work, lengths) in cases.items():
        peer = peers.sdpa(work) if lengths is None else peers.sdpa_by_document(work, lengths)
        seconds = in_turn({"ours": peers.ours(work), "sdpa": peer}, options.rounds, warm=not options.cold)
        cells = f"{statistics.median(seconds['ours']) * 1e3:.3g}", f"{rate(work.operations, seconds['ours']):.3g}"
        row(label, *cells, against(work, seconds, "sdpa"))


def scaling(options: argparse.Namespace) -> None:
    """The same documents repeated, one head of 128, forward and backward."""
    table("Documents", "Tokens", "Time", "Peak memory", "Memory beyond results, over the inputs' size")
    for label, lengths, dtype in (("mixed", DOCUMENTS * 2, "float32"), ("32 tokens", [32] * 3277, "bfloat16")):
        small, large = (Workload(fm.masks.causal_document(lengths * n), 1, 1, dtype=dtype) for n in (1, 10))
        runs = {"small": peers.ours(small), "large": peers.ours(large)}
        seconds = in_turn(runs, min(options.rounds, 5))
        memory = {name: peak_megabytes(run) for name, run in runs.items()}
        tensor = large.mask.num_keys * large.dim * (4 if dtype == "float32" else 2) / 2**20
        row(
            f"{label}, {dtype}",
            f"{small.mask.num_keys} to {large.mask.num_keys}",
            f"{median_ratio(seconds['large'], seconds['small']):.1f}x",
            f"{memory['large'] / memory['small']:.1f}x",
            f"{(memory['large'] - 4 * tensor) / (3 * tensor):.2f}",
        )


class Allocate(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, query, key, value):
        return paddle.empty(query.shape, query.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad, grad, grad


def overheads(options: argparse.Namespace) -> None:
    """What a call costs besides its arithmetic."""
    indices = fm.masks.causal_document(gallery.mixed_lengths(2**20)).startend_row_indices
    prepare = in_turn({"mask": lambda: kernel_runs(fm.FlashMask(indices, causal=True))}, options.rounds)["mask"]
    print(f"\nPreparing a 1M-token mask from its indices takes {statistics.median(prepare) * 1e3:.0f} ms.")
    table("A forward call on 16 tokens, 2 heads of 64", "Ours, us", "Against a PyLayer that only allocates")
    mask = fm.masks.causal_document([9, 7])
    for frozen in (True, False):
        inputs = [paddle.to_tensor(x, stop_gradient=frozen) for x in Workload(mask, 2, 2, 64).arrays()[:3]]
        calls = {
            "ours": lambda x=inputs: fm.flashmask_attention(*x, mask),
            "empty": lambda x=inputs: Allocate.apply(*x),
        }
        seconds = in_turn({n: lambda f=f: timeit.timeit(f, number=1000) for n, f in calls.items()}, 3 * options.rounds)
        cells = f"{statistics.median(seconds['ours']) * 1e3:.0f}", f"{median_ratio(*seconds.values()):.1f}x"
        row("no gradients" if frozen else "recording gradients", *cells)


SECTIONS = {section.__name__: section for section in (documents, share_of_peak, families, shapes, scaling, overheads)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="the sections to run")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--cold", action="store_true", help="in documents and shapes, no untimed call before a timed one"
    )
    parser.add_argument("--chart", metavar="PNG", help="where to draw the families")
    options = parser.parse_args()
    torch.set_num_threads(cpu.thread_count())
    paddle.base.core.set_num_threads(cpu.thread_count())
    print(
        f"{cpu.instruction_set()}, {cpu.thread_count()} threads; "
        f"Paddle {paddle.__version__}, PyTorch {torch.__version__}"
    )
    for name in options.only:
        print(f"\n{SECTIONS[name].__doc__}")
        SECTIONS[name](options)


if __name__ == "__main__":
    main()
