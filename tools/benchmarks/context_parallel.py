"""Measure context parallelism: the plans' load and traffic, and speed and memory on real gloo ranks.

    python tools/benchmarks/context_parallel.py plans
    python tools/benchmarks/context_parallel.py scale
    python tools/benchmarks/context_parallel.py growth
    python tools/benchmarks/context_parallel.py speed [--algorithms adaptive ring] [--one-document]
    python tools/benchmarks/context_parallel.py memory

`scale` is the CPU time that one rank spends on a batch's plan and its own schedule, among 64 ranks and among 1,024.
`growth` is what ten times the tokens cost in planning for 64 ranks, for each family of masks and each placement.
`speed` times two ranks of one thread each against one such rank, in turn. `memory` is the most that Paddle's allocator
holds on any rank during forward and backward on one causal document, with the inputs, output and gradients.
"""

import argparse
import os
import runpy
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from growth import report_growth

import paddle_flashmask_npu as fm
from paddle_flashmask_npu import parallel
from paddle_flashmask_npu.masks.gallery import FAMILIES, example, mixed_lengths
from paddle_flashmask_npu.parallel.planning.needs import Needs
from paddle_flashmask_npu.parallel.planning.placements import PLACEMENTS
from paddle_flashmask_npu.parallel.planning.workload import row_work

launch = runpy.run_path(str(Path(__file__).resolve().parents[2] / "tests" / "parallel" / "launch.py"))["launch"]
ALGORITHMS = ("adaptive", "ring", "allgather", "ulysses")
CHUNK = 2048


def heaviest_chunks_first(mask, size):
    """Return the load and traffic of the usual balancer, which gives each chunk to the least loaded rank with room."""
    work = row_work(mask).reshape(-1, CHUNK).sum(axis=1)
    loads = np.zeros(size)
    ranks = np.full(len(work), size, np.int32)  # A chunk that is not yet placed has the rank `size`.
    for chunk in np.argsort(-work, kind="stable"):
        has_room = np.bincount(ranks, minlength=size + 1)[:size] < len(work) // size
        ranks[chunk] = np.where(has_room, loads, np.inf).argmin()
        loads[ranks[chunk]] += work[chunk]
    return loads.max() / loads.mean(), Needs(mask, ranks.repeat(CHUNK), size).sizes.sum()


def plans():
    """Print each placement's load and traffic on causal documents of mixed lengths."""
    for tokens, size in ((2**17, 8), (2**20, 64)):
        masks = [fm.masks.causal_document(mixed_lengths(tokens, seed)) for seed in range(3)]
        rows = {"chunks, heaviest first": [heaviest_chunks_first(mask, size) for mask in masks]}
        for placement in ("zigzag", "zigzag_document", "adaptive"):
            start = time.perf_counter()
            made = [parallel.make_plan(mask, size, placement=placement) for mask in masks]
            seconds = (time.perf_counter() - start) / len(masks)
            rows[placement] = [(plan.load, plan.kv_tokens_sent) for plan in made]
        print(f"{tokens} tokens on {size} ranks, seeds 0 to 2; an adaptive plan takes {seconds:.2f} s")
        baseline = sum(sent for _, sent in rows["chunks, heaviest first"])
        for name, row in rows.items():
            loads, sent = np.array(row).T
            shares = sent / (tokens * (size - 1))
            print(
                f"  {name:24} load {loads.min():.3f} to {loads.max():.3f}   traffic {shares.min():.1%} to "
                f"{shares.max():.1%} of a ring; {sent.sum():.0f} tokens = {sent.sum() / baseline:.2f}x the chunks'"
            )


def planning_seconds(mask, size):
    """Return the CPU time in which one rank makes a batch's plan and then its own schedule."""
    from paddle_flashmask_npu.parallel.execution.rank_schedule import rank_schedule

    start = time.process_time()
    rank_schedule(parallel.make_plan(mask, size), size // 2)
    return time.process_time() - start


def scale(repeats):
    """Print what planning costs a rank among 1,024, against one among 64, and for one long document."""
    rng = np.random.default_rng(0)

    def short_documents(tokens, shortest, longest):
        ends = rng.integers(shortest, longest + 1, tokens // shortest).cumsum()
        return fm.masks.causal_document(np.diff([0, *ends[ends < tokens], tokens]))

    planning_seconds(fm.masks.causal(8), 2)  # This imports what a schedule needs.
    for shortest, longest in ((32, 32), (16, 512)):
        rounds = [
            [planning_seconds(short_documents(8192 * size, shortest, longest), size) for size in (64, 1024)]
            for _ in range(repeats)
        ]
        few, many = np.median(rounds, axis=0)
        ratio = statistics.median(large / small for small, large in rounds)
        print(
            f"8K tokens a rank, in documents of {shortest} to {longest}: 64 ranks {few:.3f} s, "
            f"1,024 ranks {many:.2f} s = {ratio:.1f}x the time"
        )
    seconds = statistics.median(planning_seconds(fm.masks.causal(2**20), 1024) for _ in range(repeats))
    print(f"One document of 1M tokens on 1,024 ranks: {seconds:.2f} s")


def planning_calls(lengths):
    """Return a function that makes a plan for 64 ranks, for each family of masks and each placement."""
    masks = {family: example(family, lengths) for family in FAMILIES}
    return {
        f"{family}, {placement}": partial(parallel.make_plan, mask, 64, placement=placement)
        for family, mask in masks.items()
        for placement in PLACEMENTS
    }


def random_inputs(tokens, heads):
    """Return a query, a key, a value and the output's gradient."""
    import paddle

    rng = np.random.default_rng(0)
    return [paddle.to_tensor(rng.standard_normal((1, tokens, heads, 128), np.float32)) for _ in range(4)]


def both_passes(attention, tensors, mask_or_plan):
    """Run forward and backward on the tensors of `random_inputs`."""
    *inputs, grad_out = (tensor.detach() for tensor in tensors)
    for tensor in inputs:
        tensor.stop_gradient = False
    attention(*inputs, mask_or_plan).backward(grad_out)


def speed_on_a_rank(arguments):
    """Time rank 0 alone and then both ranks, in turn, and print the median ratio for each algorithm."""
    import paddle.distributed as dist

    def seconds(*call, ranks):
        dist.barrier()
        start = time.perf_counter()
        if dist.get_rank() < ranks:
            both_passes(*call)
        dist.barrier()
        return time.perf_counter() - start

    lengths = [arguments.tokens] if arguments.one_document else mixed_lengths(arguments.tokens, 0)
    mask = fm.masks.causal_document(lengths)
    tensors = random_inputs(arguments.tokens, arguments.heads)
    calls = {}
    for algorithm in arguments.algorithms:
        cp = parallel.ContextParallel(algorithm=algorithm)
        plan = cp.plan(mask)
        calls[algorithm] = cp.attention, [cp.shard(tensor, plan) for tensor in tensors], plan
    alone = []
    together = {algorithm: [] for algorithm in calls}
    for _ in range(arguments.repeats):
        alone.append(seconds(fm.flashmask_attention, tensors, mask, ranks=1))
        for algorithm, call in calls.items():
            together[algorithm].append(seconds(*call, ranks=2))
    print(f"> documents {lengths}, {arguments.heads} heads of 128, float32: one rank {statistics.median(alone):.2f} s")
    for algorithm, times in together.items():
        ratio = statistics.median(one / two for one, two in zip(alone, times, strict=True))
        print(f">   {algorithm:10} two ranks {statistics.median(times):.2f} s   {ratio:.2f}x")


def memory_on_a_rank(arguments):
    """Print the highest peak that Paddle's allocator reaches on any rank, for each algorithm."""
    import paddle
    from paddle.base import core

    for algorithm in arguments.algorithms:
        cp = parallel.ContextParallel(algorithm=algorithm)
        plan = cp.plan(fm.masks.causal(arguments.tokens))
        core.host_memory_stat_reset_peak_value("Allocated", 0)
        both_passes(cp.attention, random_inputs(len(plan.positions(cp.rank)), arguments.heads), plan)
        own_peak = paddle.to_tensor([core.host_memory_stat_peak_value("Allocated", 0)])
        peak = int(cp.gather_forward_split_backward(own_peak, axis=0).max())
        print(f"> {cp.world_size:2} ranks  {algorithm:10} {peak / 2**20:6.1f} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["plans", "scale", "growth", "speed", "memory"])
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=ALGORITHMS)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--heads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--one-document", action="store_true")
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4, 8], help="for memory")
    arguments = parser.parse_args()
    if arguments.what == "plans":
        plans()
    elif arguments.what == "scale":
        scale(arguments.repeats)
    elif arguments.what == "growth":
        report_growth(planning_calls)
    elif "PADDLE_TRAINER_ID" in os.environ:
        import paddle.distributed as dist

        dist.init_parallel_env()
        (speed_on_a_rank if arguments.what == "speed" else memory_on_a_rank)(arguments)
    else:
        for size in [2] if arguments.what == "speed" else arguments.ranks:
            output = launch(size, [Path(__file__).resolve(), *sys.argv[1:]], timeout=3600)[0]
            print("\n".join(line[2:] for line in output.splitlines() if line.startswith("> ")), flush=True)


if __name__ == "__main__":
    main()
