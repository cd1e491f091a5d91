"""Timing several contenders in turn, so that a machine's changing speed affects them alike."""

import statistics
import time
from collections.abc import Callable

LONG_CALL = 1.5
"""Seconds. A call that takes longer gains nothing from an untimed one before it."""


def in_turn(
    contenders: dict[str, Callable[[], object]],
    rounds: int,
    *,
    pause: float = 0.03,
    warm: bool = False,
    rehearse: bool = True,
) -> dict[str, list[float]]:
    """Return each contender's seconds in each round. With ``rehearse``, an untimed round comes first.

    With ``warm``, a short call follows an untimed one of the same contender, as steps do in a training loop.
    """
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + rehearse):
        for name, run in contenders.items():
            time.sleep(pause)  # Lets the last contender's OpenMP threads stop spinning.
            if warm and seconds[name] and min(seconds[name]) < LONG_CALL:
                run()
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: times[-rounds:] for name, times in seconds.items()}


def median_ratio(numerators: list[float], denominators: list[float]) -> float:
    """Return the median over the rounds of one contender's seconds divided by another's."""
    return statistics.median(top / bottom for top, bottom in zip(numerators, denominators, strict=True))
