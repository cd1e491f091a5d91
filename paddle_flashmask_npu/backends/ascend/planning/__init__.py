"""Turning a mask into a few calls of Ascend's attention operator, whose results merge by LSE. NumPy only.

`plans.plan_for` is the way in. It takes these steps:

1. `pieces` splits the mask into rectangles, triangles and bands.
2. `cuts` cuts the pieces that are too large for one call, or not square enough for the operator's ALiBi.
3. `packed` makes each piece one sequence of a variable-length call.
4. `dense` covers whatever is left with calls that take a dense mask. `live_tiles` says where those must go, and
   `patterns` what they hide. A mask with many runs in a column, or with a block mask, takes this step alone.

A *plane* is the ``[queries, keys]`` mask of one batch row and one mask head. Planes lie end to end: row ``i`` of plane
``p`` is query token ``p * queries + i``, and likewise for keys. Columns are in the order of their global positions.
An *area* is rows times columns, whether or not those pairs are visible.
"""

from .calls import CallPlan, DenseCall, OperatorCall, PackedCall, PlanOptions, SparseMode, Uses
from .plans import plan_for

__all__ = ["CallPlan", "DenseCall", "OperatorCall", "PackedCall", "PlanOptions", "SparseMode", "Uses", "plan_for"]
