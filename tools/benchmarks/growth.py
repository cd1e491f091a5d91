"""What ten times the tokens cost, in documents of the same length."""

import statistics
import sys
import time
import tracemalloc

TOKENS = 102_400
DOCUMENT_LENGTHS = (32, 5120)
ROUNDS = 7
SHORTEST_TIMING = 0.02


def cpu_seconds(call):
    """The mean over enough calls to be measurable."""
    start, calls = time.process_time(), 0
    while (spent := time.process_time() - start) < SHORTEST_TIMING:
        call()
        calls += 1
    return spent / calls


def peak_bytes(call):
    """The peak that tracemalloc sees, plus that of Paddle's allocator, which it doesn't."""
    core = sys.modules["paddle"].base.core if "paddle" in sys.modules else None
    if core:
        core.host_memory_stat_reset_peak_value("Allocated", 0)
        held = core.host_memory_stat_current_value("Allocated", 0)
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak + (core.host_memory_stat_peak_value("Allocated", 0) - held if core else 0)


def report_growth(calls_for):
    """``calls_for(lengths)`` gives, by name, the calls to measure on documents of those lengths."""
    for length in DOCUMENT_LENGTHS:
        print(f"{10 * TOKENS} tokens against {TOKENS}, in documents of {length}")
        few, many = (calls_for([length] * (tokens // length)) for tokens in (TOKENS, 10 * TOKENS))
        for name in few:
            rounds = [(cpu_seconds(few[name]), cpu_seconds(many[name])) for _ in range(ROUNDS)]
            seconds = statistics.median(large for _, large in rounds)
            slower = statistics.median(large / small for small, large in rounds)
            small, large = peak_bytes(few[name]), peak_bytes(many[name])
            print(
                f"  {name:38}{1000 * seconds:8.1f} ms {slower:5.1f}x {large / 2**20:8.1f} MiB {large / small:5.1f}x",
                flush=True,
            )
