"""From a mask to a few calls of Ascend's attention operator, whose results merge by LSE. NumPy only.

Each batch row and mask head is a *plane*, and planes lie end to end: row ``i`` of plane ``p`` is query token
``p * queries + i``, and likewise for keys. Columns are in the order of their global positions.
"""

from .calls import Call, DenseCall, Mode, PackedCall
from .plans import Plan, Terms, plan_for

__all__ = ["Call", "DenseCall", "Mode", "PackedCall", "Plan", "Terms", "plan_for"]
