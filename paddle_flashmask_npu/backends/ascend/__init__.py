"""Attention on Ascend NPUs, through CANN's fused operator.

A call passes through these modules:

1. `backend` decides whether the operator can take it, and `selfcheck` tries each kind of call at its first use.
2. `planning` turns the mask into operator calls, in NumPy alone. `explain` describes those.
3. `passes` runs the calls. `folding` lays the inputs out for them, and `accumulators` collects their results.
4. `packed` and `dense` prepare one call each, `operator` puts its arguments in order, and `aclnn` launches it.

`nsa` and `nsa_call` do the same for CANN's NSA operator. Whatever needs Paddle loads on first use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"backend": ["backward", "forward", "refusal", "reservation", "unavailable"]}
)
