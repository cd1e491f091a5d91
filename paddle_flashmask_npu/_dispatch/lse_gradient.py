"""The gradient that flows back through the LSE, as an `AttentionOp` whose output is the LSE itself.

A backend finds the gradient of score ``(i, j)`` as ``weight[i, j] * (grad_out[i] . value[j] - grad_out[i] . out[i])``.
The LSE's share is ``weight[i, j] * grad_lse[i]``, which is what that formula gives for one value dim, with values of 0,
a ``grad_out`` of 1 and an ``out`` of ``-grad_lse``. So it takes one more backward pass, and nothing new of a backend.
Dropout doesn't change the LSE, so that pass has none.
"""

from collections.abc import Sequence
from typing import Any

from paddle import Tensor

from .._core.paddle_compat import full
from .._core.tensors import masked_fill, negated, place_of
from ..backends.contract import AttentionParams, Backend
from ..backends.merge import LOWEST, beside_output
from .autograd import ForwardResult, Operands
from .gradient_rules import backend_params, learns_row_bias, sink_weight, sum_to_row_bias


class LseOfAttention:
    """Stands for an LSE, ``[batch, heads, queries]``, that attention has just computed."""

    def __init__(self, backend: Backend | None, params: AttentionParams, lse: Tensor) -> None:
        self.backend = backend
        """None if the call has no rows or no keys."""
        self.params = params._replace(dropout=None)
        self.lse = lse

    def forward(self, operands: Operands, *, for_backward: bool) -> ForwardResult:
        return ForwardResult(out=self.lse.clone(), lse=None, saved=(*operands, self.lse))

    def backward(self, saved: Sequence[Any], grad_out: Tensor) -> Operands:
        query, key, value, bias, sink, lse = saved
        # A row that sees nothing has no gradient, and a loss's own arithmetic on -inf may have sent it NaN.
        grad_lse = masked_fill(grad_out, lse < LOWEST, 0)
        sink_share = None if sink is None else grad_lse * sink_weight(sink, lse)
        grad_sink = None if sink_share is None else sink_share.sum(axis=[0, 2])
        if self.backend is None:
            return Operands(query=None, key=None, value=None, sink=grad_sink)

        place = place_of(query)
        zero_values = full([*value.shape[:3], 1], 0, value.dtype, place)
        ones = full([*query.shape[:3], 1], 1, query.dtype, place)
        stand_in_out = beside_output(negated(grad_lse)).contiguous()
        grads = self.backend.backward(query, key, zero_values, stand_in_out, lse, ones, backend_params(self.params))

        grad_bias = grads.bias
        if learns_row_bias(self.params):
            grad_bias = sum_to_row_bias(grad_lse if sink_share is None else grad_lse - sink_share, bias)
        return Operands(query=grads.query, key=grads.key, value=None, bias=grad_bias, sink=grad_sink)
