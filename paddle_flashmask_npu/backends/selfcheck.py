"""The driver of self-checks: a tiny call on an accelerator's backend, forward and backward, against a trusted one.

We can't test a backend on every device and driver, so it runs a `Check` before it first trusts a kind of call.
``flashmask doctor`` runs all of them.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from .._core.paddle_compat import DType, Place
from .._core.tensors import FLOAT_DTYPES, device_name
from . import portable
from .contract import AttentionParams, Gradients
from .registry import load

# Wide enough for matrix units that round float32 to 10 bits. A misread argument is off by about 1.
TOLERANCES = {"float32": 2.0**-7, "float16": 2.0**-7, "bfloat16": 2.0**-4}

_passed: set[tuple[str, str]] = set()
"""The name and the device of each check that has passed."""


class Check(NamedTuple):
    """One kind of call, and the way to try it on a device."""

    name: str
    """Such as "Ascend's band call with ALiBi in bfloat16". It identifies the check."""
    mismatch: Callable[[], str | None]
    """Runs the call, and says what was wrong with its results, or gives None."""


class Passes(NamedTuple):
    """A backend's ``forward`` and ``backward``, without its own check at first use."""

    forward: Callable[..., tuple[Tensor, Tensor]]
    backward: Callable[..., Gradients]


def require(name: str, place: Place, mismatch: Callable[[], str | None]) -> None:
    """Raise if ``mismatch()`` finds one. Once it has passed for this name and device, it isn't run again."""
    key = name, device_name(place)
    if key in _passed:
        return
    problem = mismatch()
    if problem is not None:
        raise RuntimeError(
            f"{name} gives wrong results on {place}: {problem}. Use backend='portable' for now, and please report "
            "this with the output of `flashmask doctor`"
        )
    _passed.add(key)


def run_all(backend: str, place: Place) -> Iterator[tuple[str, str | None]]:
    """Run each of a backend's checks on a device, and yield its name with what went wrong, or with None."""
    module = load(backend, "selfcheck")
    for check in () if module is None else module.checks(place):
        try:
            problem = check.mismatch()
        except (RuntimeError, OSError) as error:  # The library refused the call, or the device failed it.
            problem = str(error)
        yield check.name, problem


def mismatch(
    passes: Passes,
    params: AttentionParams,
    dtype: DType,
    place: Place,
    *,
    batch: int = 1,
    heads: int = 4,
    kv_heads: int = 2,
    dim: int = 64,
    value_dim: int | None = None,
    reads_float32_out: bool = False,
) -> str | None:
    """Return how ``passes`` differ from the portable backend on random inputs that fit ``params``, or None.

    The backward pass is given a float32 output under dropout, as in a real call, and with ``reads_float32_out``.
    """
    queries, keys = params.mask.shape[2:]
    value_dim = value_dim or dim
    shapes = [
        (batch, queries, heads, dim),
        (batch, keys, kv_heads, dim),
        (batch, keys, kv_heads, value_dim),
        (batch, queries, heads, value_dim),
    ]
    float32_out = reads_float32_out or params.dropout is not None

    def trusted_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
        return portable.forward(*arguments, float32_out=float32_out)

    trusted = Passes(forward=trusted_forward, backward=portable.backward)
    return compare(passes, trusted, params, random_tensors(shapes, dtype, place))


@paddle.no_grad()
def compare(passes: Passes, trusted: Passes, params: Any, tensors: Sequence[Tensor]) -> str | None:
    """Return the first result in which ``passes`` differ from ``trusted``, or None if they agree.

    ``tensors`` are the query, the key, the value and the output's gradient. ``params`` is the passes' last argument.
    Both backward passes read the trusted output and LSE, so that a fault shows in the pass that has it.
    """
    query, key, value, grad_out = tensors
    out, lse = trusted.forward(query, key, value, params)
    expected = [out, lse, *trusted.backward(query, key, value, out, lse, grad_out, params)]
    actual = [
        *passes.forward(query, key, value, params),
        *passes.backward(query, key, value, out, lse, grad_out, params),
    ]
    return first_difference(actual, expected, query.dtype)


def first_difference(actual: Sequence[Any], expected: Sequence[Any], dtype: DType) -> str | None:
    """Return the first `difference` between two sequences of an output, an LSE and the `Gradients`."""
    names = ["the output", "the LSE", *(f"the gradient of {name}" for name in Gradients._fields)]
    for name, ours, theirs in zip(names, actual, expected, strict=True):
        if theirs is not None and (problem := difference(name, to_host(ours), to_host(theirs), dtype)):
            return problem
    return None


def difference(name: str, actual: np.ndarray, expected: np.ndarray, dtype: DType) -> str | None:
    """Return a sentence about ``name`` if the arrays differ by more than rounding in ``dtype`` explains."""
    if actual.shape != expected.shape:
        return f"{name} has shape {list(actual.shape)}, not {list(expected.shape)}"
    unequal = actual != expected  # Leaves out an LSE of -inf on both sides.
    error = np.abs(actual[unequal] - expected[unequal]).max(initial=0)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    bound = TOLERANCES[FLOAT_DTYPES[dtype]] * largest
    return None if error <= bound else f"{name} is off by {error:.3g}, where rounding explains {bound:.3g}"


def random_tensors(shapes: Sequence[Sequence[int]], dtype: DType, place: Place) -> list[Tensor]:
    """Return unit-normal tensors that are the same every time, and leave Paddle's generators as they were."""
    rng = np.random.default_rng(0)
    return [paddle.to_tensor(rng.standard_normal(shape, np.float32), place=place).astype(dtype) for shape in shapes]


def to_host(tensor: Tensor) -> np.ndarray:
    """Return a tensor of any float dtype as a float32 array."""
    return tensor.astype("float32").numpy()
