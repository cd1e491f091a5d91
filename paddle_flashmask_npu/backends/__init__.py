"""The backends, and the choice between them. Each loads when it is first needed."""

import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, cast

from .._core.checks import check_choice

if TYPE_CHECKING:
    from paddle import Tensor

    from .contract import AttentionParams, Backend
    from .nsa_contract import SelectedBackend, Selection

NAMES = ("cpu", "ascend", "triton", "portable")
FAST_BACKEND_OF_DEVICE = {"cpu": "cpu", "npu": "ascend", "gpu": "triton"}


@cache
def load(name: str) -> "Backend":
    return cast("Backend", import_module(f".{name}", __name__))


def check_name(name: object) -> None:
    if name is not None:
        check_choice("backend", name, NAMES)


def choose(
    name: str | None, device: str, query: "Tensor", key: "Tensor", value: "Tensor", params: "AttentionParams"
) -> "Backend":
    """The named backend, which must accept the call; or with no name, the fastest on this device that does."""
    return load(_chosen_name(name, device, lambda fast: load(fast).refusal(query, key, value, params)))


def choose_selected(
    name: str | None, device: str, query: "Tensor", key: "Tensor", value: "Tensor", selection: "Selection"
) -> "SelectedBackend":
    """As `choose`, for NSA's selected attention."""

    def refusal(fast: str) -> str | None:
        if not _has_selected(fast):
            return "it has no kernel for NSA's selected attention"
        return _load_selected(fast).refusal(query, key, value, selection)

    return _load_selected(_chosen_name(name, device, refusal))


def _chosen_name(name: str | None, device: str, refusal: Callable[[str], str | None]) -> str:
    if name == "portable":
        return name
    fast = FAST_BACKEND_OF_DEVICE.get(device)
    if name is not None and name != fast:
        raise ValueError(f"backend={name!r} can't run on tensors that are on {device}; leave it out to follow them")
    if fast is None:
        _warn_once(f"no fast backend serves {device} devices")
        return "portable"
    reason = load(fast).unavailable() or refusal(fast)
    if reason is None:
        return fast
    if name is not None:
        raise ValueError(f"backend={name!r} can't run this call: {reason}. backend='portable' can")
    _warn_once(f"the {fast} backend can't run this call: {reason}")
    return "portable"


@cache
def _has_selected(name: str) -> bool:
    return find_spec(f".{name}.nsa", __name__) is not None


def _load_selected(name: str) -> "SelectedBackend":
    return cast("SelectedBackend", load(f"{name}.nsa"))


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"Attention is taking the slow portable path, because {reason}.", RuntimeWarning, stacklevel=2)
