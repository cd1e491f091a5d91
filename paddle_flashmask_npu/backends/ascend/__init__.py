"""Attention on Ascend NPUs, through CANN's fused operator.

A call passes through these modules:

1. `backend` decides whether the operator can take it, and `selfcheck` tries each kind of call at its first use.
2. `planning` turns the mask into operator calls, in NumPy alone. `explain` describes those.
3. `passes` lays the inputs out for the calls, with `folding` and `folded`. `tables` uploads the plan's indices.
4. `in_place` runs a plan whose calls read slices. `merged` runs any other: `packed` and `dense` prepare one call each,
   and `accumulators` collects their results.
5. `operator` puts a call's arguments in order, and `aclnn` launches it.

Rows move through `views` and `movement`, because several of Paddle's own NPU kernels compile anew for each shape.
`nsa` and `nsa_call` do the same for CANN's NSA operator. Whatever needs Paddle loads on first use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "backend": [
            "backward",
            "backward_without_lse",
            "forward",
            "forward_without_lse",
            "refusal",
            "reservation",
            "unavailable",
        ]
    },
)
