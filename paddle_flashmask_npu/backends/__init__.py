"""The backends, and the choice between them. Each loads when it is first needed."""

import warnings
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, cast

from ..checks import one_of

if TYPE_CHECKING:
    from paddle import Tensor

    from .contract import Backend, Scores

NAMES = ("cpu", "ascend", "triton", "portable")
FAST_BACKEND_OF_DEVICE = {"cpu": "cpu", "npu": "ascend", "gpu": "triton"}


@cache
def load(name: str) -> "Backend":
    return cast("Backend", import_module(f".{name}", __name__))


def check_name(name: object) -> None:
    if name is not None:
        one_of("backend", name, NAMES)


def choose(
    name: str | None, device: str, query: "Tensor", key: "Tensor", value: "Tensor", scores: "Scores"
) -> "Backend":
    """The named backend, which must accept the call; or with no name, the fastest on this device that does."""
    if name == "portable":
        return load(name)
    fast = FAST_BACKEND_OF_DEVICE.get(device)
    if name is not None and name != fast:
        raise ValueError(f"backend={name!r} can't run on tensors that are on {device}; leave it out to follow them")
    if fast is None:
        _warn_once(f"no fast backend serves {device} devices")
        return load("portable")
    backend = load(fast)
    reason = backend.unavailable() or backend.refusal(query, key, value, scores)
    return backend if reason is None else fall_back(name, fast, reason)


def fall_back(requested: str | None, fast: str, reason: str) -> "Backend":
    """The portable backend, with one warning for each reason, unless the caller asked for ``fast`` by name."""
    if requested is not None:
        raise ValueError(f"backend={requested!r} can't run this call: {reason}. backend='portable' can")
    _warn_once(f"the {fast} backend can't run this call: {reason}")
    return load("portable")


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"Attention is taking the slow portable path, because {reason}.", RuntimeWarning, stacklevel=2)
