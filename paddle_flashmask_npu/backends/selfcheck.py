"""A tiny call on an accelerator's backend, forward and backward, against the portable one.

A backend that can't be tested on every device and driver runs one before it first trusts a kind of call.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from .._core.tensors import FLOAT_DTYPES
from . import portable
from .contract import AttentionParams, Gradients

# Wide enough for matrix units that round float32 to 10 bits. A misread argument is off by about 1.
TOLERANCES = {"float32": 2.0**-7, "float16": 2.0**-7, "bfloat16": 2.0**-4}

_passed: set[Hashable] = set()


class Passes(NamedTuple):
    """A backend's `forward` and `backward`, without its own check at first use."""

    forward: Callable[..., tuple[Tensor, Tensor]]
    backward: Callable[..., Gradients]


def require(name: str, place: Any, check: Callable[[], str | None]) -> None:
    """Raise if ``check()`` reports a mismatch. Once it has passed for this name and device, it isn't run again."""
    key = name, str(place)
    if key in _passed:
        return
    problem = check()
    if problem is not None:
        raise RuntimeError(
            f"{name} gives wrong results on {place}: {problem}. Use backend='portable' for now, and please report "
            "this with the output of `flashmask doctor`"
        )
    _passed.add(key)


def mismatch(
    passes: Passes,
    params: AttentionParams,
    dtype: Any,
    place: Any,
    *,
    batch: int = 1,
    heads: int = 4,
    kv_heads: int = 2,
    dim: int = 64,
    value_dim: int | None = None,
) -> str | None:
    """How ``passes`` differ from the portable backend on random inputs that fit ``scores``, or None if they agree."""
    queries, keys, value_dim = params.mask.num_queries, params.mask.num_keys, value_dim or dim
    shapes = (queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, value_dim), (queries, heads, value_dim)
    *inputs, grad_out = random_tensors([(batch, *shape) for shape in shapes], dtype, place)
    query, key, value = inputs
    with paddle.no_grad():
        out, lse = portable.forward(query, key, value, params, float32_out=params.keeps_float32_output)
        expected = out, lse, *portable.backward(query, key, value, out, lse, grad_out, params)
        actual = *passes.forward(*inputs, params), *passes.backward(*inputs, out, lse, grad_out, params)
    return first_difference(actual, expected, dtype)


def first_difference(actual: Sequence[Any], expected: Sequence[Any], dtype: Any) -> str | None:
    """The first `difference` between two sequences of an output, an LSE and the `Gradients`."""
    names = "the output", "the LSE", *(f"the gradient of {name}" for name in Gradients._fields)
    problems = (
        difference(name, to_host(ours), to_host(theirs), dtype)
        for name, ours, theirs in zip(names, actual, expected, strict=True)
        if theirs is not None
    )
    return next(filter(None, problems), None)


def random_tensors(shapes: Sequence[Sequence[int]], dtype: Any, place: Any) -> list[Tensor]:
    """Unit-normal tensors that are the same every time, and leave Paddle's generators as they were."""
    rng = np.random.default_rng(0)
    return [paddle.to_tensor(rng.standard_normal(shape, np.float32), place=place).astype(dtype) for shape in shapes]


def to_host(tensor: Tensor) -> np.ndarray:
    return tensor.astype("float32").numpy()


def difference(name: str, actual: np.ndarray, expected: np.ndarray, dtype: Any) -> str | None:
    """A sentence about ``name`` if the arrays differ by more than rounding in ``dtype`` explains."""
    if actual.shape != expected.shape:
        return f"{name} has shape {list(actual.shape)}, not {list(expected.shape)}"
    unequal = actual != expected  # Leaves out an LSE of -inf on both sides.
    error = np.abs(actual[unequal] - expected[unequal]).max(initial=0)
    bound = TOLERANCES[FLOAT_DTYPES[dtype]] * np.abs(expected[np.isfinite(expected)]).max(initial=1)
    return None if error <= bound else f"{name} is off by {error:.3g}, where rounding explains {bound:.3g}"
