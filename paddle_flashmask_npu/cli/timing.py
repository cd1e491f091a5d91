"""Running and timing attention, for the demo and the doctor."""

import statistics
import time
from collections.abc import Callable, Sequence

import paddle
from paddle import Tensor


def median_seconds(work: Callable[[], Tensor], repeats: int = 3) -> float:
    """Return the median time that ``work`` takes, after one call to warm up."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        work().flatten()[:1].numpy()  # Reading a number from the result waits for the device.
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def forward_and_backward(attend: Callable[..., Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the output and the gradients of query, key and value.

    ``tensors`` are the query, the key, the value and the output's gradient.
    """
    query, key, value, grad_out = tensors
    inputs = [query.detach(), key.detach(), value.detach()]
    for tensor in inputs:
        tensor.stop_gradient = False
    out = attend(*inputs)
    return [out, *paddle.grad([out], inputs, [grad_out])]
