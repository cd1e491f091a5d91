"""The list of backends, and the choice between them. Each is a folder here, and loads when it is first needed."""

import os
import warnings
from collections.abc import Callable
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from .._core.checks import check_choice

if TYPE_CHECKING:
    from paddle import Tensor

    from .contract import AttentionParams, Backend
    from .nsa_contract import SelectedBackend, Selection

DEVICE_OF_BACKEND: dict[str, str | None] = {
    "cpu": "cpu",
    "ascend": "npu",
    "pto": "npu",
    "paddle": "gpu",
    "triton": "gpu",
    "portable": None,
}
"""Each backend's kind of device, in order of preference. None means every device."""

ON_REQUEST_ONLY = ("pto",)
"""Backends that have never run on their device. A call gets one only by its name, or through ``FLASHMASK_BACKEND``."""

_FOLDERS = {"paddle": "paddle_kernel"}
"""The folders that don't have their backend's name, which would shadow a package."""

FALLBACK = "portable"
"""The backend that takes every call on every device, slowly."""

_PREFERENCE = "FLASHMASK_BACKEND"
"""The environment variable that names a backend to try first, for calls that name none."""


class FallbackWarning(RuntimeWarning):
    """A call that named no backend found no fast one that would take it."""


def check_name(name: object) -> None:
    """Raise unless ``name`` is None or the name of a backend."""
    if name is not None:
        check_choice("backend", name, DEVICE_OF_BACKEND)


def names_for(device: str) -> list[str]:
    """Return the backends that a kind of device, such as ``"npu"``, gets unasked, in order of preference."""
    names = [name for name, own_device in DEVICE_OF_BACKEND.items() if own_device in (device, None)]
    return [name for name in names if name not in ON_REQUEST_ONLY]


@lru_cache
def load(name: str, part: str | None = None) -> Any:
    """Return a backend's package, or its module called ``part``, or None if it has no such module."""
    folder = _FOLDERS.get(name, name)
    path = f".{folder}" if part is None else f".{folder}.{part}"
    return import_module(path, __package__) if find_spec(path, __package__) else None


def choose(
    name: str | None, device: str, query: "Tensor", key: "Tensor", value: "Tensor", params: "AttentionParams"
) -> "Backend":
    """Return the named backend, which must take the call. With no name, return the device's first that takes it."""

    def refusal(candidate: str) -> str | None:
        backend = load(candidate)
        reason = backend.refusal(query, key, value, params)
        if reason is None and name is None and "reservation" in backend.__all__:
            return backend.reservation(query, key, value, params)
        return reason

    return load(_first_willing(name, device, refusal))


def choose_nsa(
    name: str | None, device: str, query: "Tensor", key: "Tensor", value: "Tensor", selection: "Selection"
) -> "SelectedBackend":
    """Return the ``nsa`` module of a backend, chosen as in `choose`, for attention over selected blocks."""

    def refusal(candidate: str) -> str | None:
        nsa = load(candidate, "nsa")
        if nsa is None:
            return "it has no kernel for NSA's selected attention"
        return nsa.refusal(query, key, value, selection)

    return load(_first_willing(name, device, refusal), "nsa")


def _first_willing(name: str | None, device: str, refusal: Callable[[str], str | None]) -> str:
    """Return the name of the backend to use. ``refusal`` gives a backend's reason not to take the call, or None."""
    if name is not None:
        if DEVICE_OF_BACKEND[name] not in (device, None):
            raise ValueError(f"backend={name!r} can't run on tensors that are on {device}; leave it out to follow them")
        reason = load(name).unavailable() or refusal(name)
        if reason is not None:
            raise ValueError(f"backend={name!r} can't run this call: {reason}. backend={FALLBACK!r} can")
        return name

    reasons = []
    for candidate in _candidates(device, preferred_backend()):
        reason = None if candidate == FALLBACK else load(candidate).unavailable() or refusal(candidate)
        if reason is None:
            return candidate
        reasons.append(f"the {candidate} backend can't run this call: {reason}")
    warn_of_fallback(", and ".join(reasons) or f"no fast backend serves {device} devices")
    return FALLBACK


def preferred_backend() -> str | None:
    """Return the name of the backend that the environment says to try first, unchecked."""
    return os.environ.get(_PREFERENCE)


def _candidates(device: str, preferred: str | None) -> list[str]:
    """Return the device's fast backends in the order to try them, after ``preferred`` if that serves the device."""
    fast = [name for name in names_for(device) if DEVICE_OF_BACKEND[name] == device]
    if not preferred:
        return fast
    if DEVICE_OF_BACKEND[check_choice(_PREFERENCE, preferred, DEVICE_OF_BACKEND)] not in (device, None):
        return fast
    if preferred in ON_REQUEST_ONLY and (reason := load(preferred).unavailable()):
        warnings.warn(f"{_PREFERENCE}={preferred} has no effect, because {reason}.", RuntimeWarning, stacklevel=2)
    return [preferred, *(name for name in fast if name != preferred)]


@lru_cache(256)
def warn_of_fallback(reason: str) -> None:
    """Warn, once for each reason, that a call takes the slow path."""
    warnings.warn(f"Attention is taking the slow portable path, because {reason}.", FallbackWarning, stacklevel=2)
