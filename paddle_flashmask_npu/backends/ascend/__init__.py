"""Attention on Ascend NPUs, through CANN's fused operator.

`planning` turns a mask into operator calls, in NumPy alone. The rest needs Paddle, and so loads on first use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={"backend": ["backward", "first_use_checks", "forward", "refusal", "reservation", "unavailable"]},
)
