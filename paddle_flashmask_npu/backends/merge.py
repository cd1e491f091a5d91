"""Joining attentions of the same queries over different keys."""

import paddle
from einops import rearrange
from paddle import Tensor

from .._core.tensors import without_autocast

LOWEST = -3.4028234663852886e38
"""Stands in for a maximum of ``-inf``, from which ``-inf`` can't be subtracted."""


@without_autocast
def merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """Merge float32 outputs, ``[batch, queries, heads, dim]``, by their LSEs, ``[batch, heads, queries]``."""
    highest = paddle.maximum(lse_a, lse_b).clip(min=LOWEST)
    weight_a, weight_b = softmax_weight(lse_a - highest), softmax_weight(lse_b - highest)
    total = weight_a + weight_b
    divisor = total.clip(min=1.0)  # The total is 0 for a row that sees nothing, and otherwise at least 1.
    out = out_a * beside_output(weight_a / divisor) + out_b * beside_output(weight_b / divisor)
    return out, highest + paddle.log(total)


def beside_output(per_row: Tensor) -> Tensor:
    """Lay out values shaped as an LSE so that they broadcast against an output."""
    return rearrange(per_row, "batch heads queries -> batch queries heads 1")


def softmax_weight(logit: Tensor) -> Tensor:
    """``exp``, and exactly 0 where that underflows. Paddle's own gives about 1e-38 for ``-inf`` on the CPU."""
    return paddle.exp(logit) * (logit > -87.0).astype("float32")
