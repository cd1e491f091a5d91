"""The child process of `trial`. Its arguments are the backend, the device, and the number of tokens or 0."""

import statistics
import sys

import paddle

from ... import backends
from ...backends import selfcheck
from ...masks.gallery import FAMILIES
from .diagnostics import ACCELERATOR_SIZES, seconds_for_both_passes, timed_mask


def main(backend: str, device: str, tokens: str) -> int:
    """Print the result of each check, then the timings and some advice. Return 1 at the first check that fails."""
    place = paddle.set_device(device)
    for name, problem in selfcheck.run_all(backend, paddle.to_tensor([0], place=place).place):
        print(f"{name}: {problem or 'ok'}")
        if problem:
            return 1
    _compare_speeds(backend, device, int(tokens) or ACCELERATOR_SIZES.tokens)
    return 0


def _compare_speeds(backend: str, device: str, tokens: int) -> None:
    """Time each mask family on the backend and on the device's usual one, and say which to use."""
    usual = next(name for name in backends.names_for(device.partition(":")[0]) if not backends.load(name).unavailable())
    sizes = ACCELERATOR_SIZES
    print(f"{tokens} tokens, {sizes.heads} heads of {sizes.dim}, {sizes.dtype}, forward and backward:")
    tensors = selfcheck.random_tensors([(1, tokens, sizes.heads, sizes.dim)] * 4, sizes.dtype, device)
    speedups = []
    for family in FAMILIES:
        mask = timed_mask(family, tokens)
        seconds = seconds_for_both_passes(mask, backend, tensors)
        usual_seconds = seconds_for_both_passes(mask, usual, tensors)
        print(f"{family:23} {backend} {1000 * seconds:9.1f} ms    {usual} {1000 * usual_seconds:9.1f} ms")
        speedups.append(usual_seconds / seconds)
    speedup = statistics.geometric_mean(speedups)
    advice = f"Use {backend}: set FLASHMASK_BACKEND={backend}." if speedup > 1 else f"Stay with {usual}, the default."
    print(f"Over these families, {backend} has {speedup:.2f} times the speed of {usual}. {advice}")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
