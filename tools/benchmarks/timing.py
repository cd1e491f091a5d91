"""Timing several contenders in turn, so that a machine's changing speed affects them alike."""

import statistics
import time
from collections.abc import Callable


def in_turn(
    contenders: dict[str, Callable[[], object]], rounds: int, *, pause: float = 0.03, warm: bool = False
) -> dict[str, list[float]]:
    """Each contender's seconds in each round, after one untimed round.

    With ``warm``, each timed call follows an untimed one of the same contender, as steps do in a training loop.
    """
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            time.sleep(pause)  # Lets the last contender's OpenMP threads stop spinning.
            if warm:
                run()
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: times[1:] for name, times in seconds.items()}


def median_ratio(numerators: list[float], denominators: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))
