"""Attention on one device, as an `AttentionOp` over one backend."""

from collections.abc import Sequence
from typing import Any, cast

import paddle
from paddle import Tensor

from .. import backends
from .._core.paddle_compat import full
from .._core.tensors import device_type, place_of
from ..backends.contract import AttentionParams, Backend, BackendWithStatistics
from .autograd import AttentionOp, ForwardResult, Operands, run
from .gradient_rules import (
    backend_params,
    keeps_float32_output,
    learns_row_bias,
    row_bias_gradient,
    sink_gradient,
    with_sink,
)
from .lse_gradient import LseOfAttention


def attend(
    operands: Operands,
    params: AttentionParams,
    backend: str | None,
    *,
    needs_lse: bool = True,
    lse_gradient: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE of a call that `prepare` has checked. Only the output has a gradient by default.

    Unless it ``needs_lse``, the caller may get None for it.
    """
    op = local_op(operands, params, backend)
    if not needs_lse and isinstance(op, LocalAttention) and op.can_do_without_lse(operands):
        op = AttentionWithoutLse(op)
    out, lse = run(op, operands)
    if lse_gradient and lse is not None and 0 not in lse.shape:
        chosen = op.backend if isinstance(op, LocalAttention) else None
        # The LSE doesn't depend on the values.
        lse, _ = run(LseOfAttention(chosen, params, lse), operands._replace(value=operands.value.detach()))
    return out, lse


def local_op(operands: Operands, params: AttentionParams, backend: str | None) -> AttentionOp:
    """Return the op for a call, on the named backend or on the best one that takes it."""
    backends.check_name(backend)
    if 0 in params.mask.shape or not operands.query.shape[0]:
        return EmptyAttention()
    query, key, value, _, _ = operands
    return LocalAttention(backends.choose(backend, device_type(query), query, key, value, params), params)


class LocalAttention:
    """One backend's passes, with the sink and the closed-form gradients around them."""

    __slots__ = ("backend", "params")

    def __init__(self, backend: Backend, params: AttentionParams) -> None:
        self.backend = backend
        self.params = params

    def can_do_without_lse(self, operands: Operands) -> bool:
        """Return whether the backend has passes that make no LSE, and the rules around it need none."""
        is_plain = operands.bias is None and not keeps_float32_output(self.params, operands.sink)
        return is_plain and hasattr(self.backend, "forward_without_lse")

    def forward(self, operands: Operands, *, for_backward: bool) -> ForwardResult:
        query, key, value, _, sink = operands
        float32_out = keeps_float32_output(self.params, sink)
        out, lse = self.backend.forward(query, key, value, self.params, float32_out=float32_out)
        if sink is not None:
            out, lse = with_sink(out, lse, sink)
        rounded_out = out.astype(query.dtype) if float32_out else out
        return ForwardResult(out=rounded_out, lse=lse, saved=(*operands, out, lse))

    def backward(self, saved: Sequence[Any], grad_out: Tensor) -> Operands:
        query, key, value, bias, sink, out, lse = saved
        grads = self.backend.backward(query, key, value, out, lse, grad_out, backend_params(self.params))
        grad_bias = row_bias_gradient(bias, sink, out, lse, grad_out) if learns_row_bias(self.params) else grads.bias
        grad_sink = None if sink is None else sink_gradient(sink, out, lse, grad_out)
        return Operands(query=grads.query, key=grads.key, value=grads.value, bias=grad_bias, sink=grad_sink)


class AttentionWithoutLse:
    """A `LocalAttention` whose backend keeps statistics of its own for the backward pass, wherever it can."""

    def __init__(self, with_lse: LocalAttention) -> None:
        self._with_lse = with_lse
        self._backend = cast(BackendWithStatistics, with_lse.backend)
        self._has_statistics = False

    def forward(self, operands: Operands, *, for_backward: bool) -> ForwardResult:
        query, key, value, _, _ = operands
        result = self._backend.forward_without_lse(query, key, value, self._with_lse.params)
        if result is None:
            return self._with_lse.forward(operands, for_backward=for_backward)
        self._has_statistics = True
        out, statistics = result
        return ForwardResult(out=out, lse=None, saved=(query, key, value, out, *statistics))

    def backward(self, saved: Sequence[Any], grad_out: Tensor) -> Operands:
        if not self._has_statistics:
            return self._with_lse.backward(saved, grad_out)
        query, key, value, out, *statistics = saved
        grads = self._backend.backward_without_lse(query, key, value, out, statistics, grad_out, self._with_lse.params)
        return Operands(query=grads.query, key=grads.key, value=grads.value)


class EmptyAttention:
    """A call with no batch rows, no queries or no keys. Every row sees nothing, and no backend has to handle that."""

    def forward(self, operands: Operands, *, for_backward: bool) -> ForwardResult:
        query, _, value, _, sink = operands
        batch, queries, heads, _ = query.shape
        place = place_of(query)
        out = full([batch, queries, heads, value.shape[3]], 0, query.dtype, place)
        if sink is None or 0 in query.shape:
            lse = full([batch, heads, queries], float("-inf"), paddle.float32, place)
        else:
            lse = full([batch, heads, queries], 0, paddle.float32, place) + sink.astype("float32").reshape([-1, 1])
        return ForwardResult(out=out, lse=lse, saved=operands)

    def backward(self, saved: Sequence[Any], grad_out: Tensor) -> Operands:
        operands = saved[: len(Operands._fields)]
        return Operands(*(None if x is None else full(x.shape, 0, x.dtype, place_of(x)) for x in operands))
