"""Timing for the demo and the doctor."""

import statistics
import time
from collections.abc import Callable, Sequence

import paddle
from paddle import Tensor


def median_seconds(work: Callable[[], Tensor], repeats: int = 3) -> float:
    """Time ``work`` after one call to warm up. Reading a number from its result waits for the device."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        work().flatten()[:1].numpy()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def forward_and_backward(attend: Callable[..., Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
    """The output and the three gradients, given the query, the key, the value and the output's gradient."""
    inputs = [tensor.detach() for tensor in tensors[:3]]
    for tensor in inputs:
        tensor.stop_gradient = False
    out = attend(*inputs)
    return [out, *paddle.grad([out], inputs, [tensors[3]])]
