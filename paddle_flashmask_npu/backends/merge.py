"""Joining attentions of the same queries over different keys."""

import paddle
from paddle import Tensor

from .._core.tensors import without_autocast
from .transposing import transposed

LOWEST = -3.4028234663852886e38
"""The lowest finite float32. It stands in for a maximum of ``-inf``, from which ``-inf`` can't be subtracted."""

_UNDERFLOW = -87.0  # Not far below this, exp gives denormal numbers in float32.


@without_autocast
def merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE over two sets of keys together, given those over each set.

    Outputs are float32 ``[batch, queries, heads, dim]``, and LSEs ``[batch, heads, queries]``. Each output counts in
    proportion to ``exp`` of its LSE: outputs 2 and 6 with LSEs ``log(1)`` and ``log(3)`` give 5, with ``log(4)``.
    """
    row_max = paddle.maximum(lse_a, lse_b).clip(min=LOWEST)
    weight_a = softmax_weight(lse_a - row_max)
    weight_b = softmax_weight(lse_b - row_max)
    row_sum = weight_a + weight_b
    divisor = row_sum.clip(min=1.0)  # The sum is 0 for a row that sees nothing, and otherwise at least 1.
    out = out_a * beside_output(weight_a / divisor) + out_b * beside_output(weight_b / divisor)
    return out, row_max + paddle.log(row_sum)


def beside_output(per_row: Tensor) -> Tensor:
    """Lay out values shaped as an LSE so that they broadcast against an output."""
    batch, heads, queries = per_row.shape
    return transposed(per_row, [0, 2, 1]).reshape([batch, queries, heads, 1])


def softmax_weight(logit: Tensor) -> Tensor:
    """Return ``exp(logit)``, and exactly 0 where that underflows. Paddle's gives about 1e-38 for ``-inf`` on a CPU."""
    return paddle.exp(logit) * (logit > _UNDERFLOW).astype("float32")
