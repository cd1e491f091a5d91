"""Attention on Ascend NPUs, through CANN's fused operator.

`planning` turns a mask into operator calls, in NumPy alone. The rest needs Paddle, and so loads on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .backend import backward, first_use_checks, forward, refusal, unavailable

__all__ = ["backward", "first_use_checks", "forward", "refusal", "unavailable"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(".backend", __name__), name)
    return globals()[name]
