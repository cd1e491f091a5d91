"""One differentiable attention call, on any backend."""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from .. import backends
from .._core.pylayer_guards import guarded, save_tensors, saved_tensors
from .._core.tensors import device_type, full, without_autocast
from ..backends.contract import AttentionParams, Backend, Gradients
from .sinks import learns_row_bias, row_bias_gradient, sink_gradient, with_sink


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    params: AttentionParams,
    sink: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the LSE for checked ``[batch, length, heads, dim]`` inputs. The LSE carries no gradient."""
    backends.check_name(backend)
    chosen: Any = NothingVisible
    if 0 not in params.mask.shape and query.shape[0]:
        chosen = backends.choose(backend, device_type(query), query, key, value, params)
    frozen = query.stop_gradient and key.stop_gradient and value.stop_gradient and not params.bias_needs_grad
    if not paddle.is_grad_enabled() or (frozen and (sink is None or sink.stop_gradient)):
        out, lse = _forward(chosen, query, key, value, params, sink)
        return _rounded(out, query), lse
    call = _Call(chosen, params)
    extras = [tensor for tensor in (params.bias, sink) if tensor is not None]
    return _Attention.apply(call, query, key, value, *extras), call.lse


def _forward(
    backend: Backend, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, sink: Tensor | None
) -> tuple[Tensor, Tensor]:
    """With a sink the output is still float32, since its gradient would sum the rounding errors of every row."""
    if sink is None:
        return backend.forward(query, key, value, params, float32_out=params.keeps_float32_output)
    return with_sink(*backend.forward(query, key, value, params, float32_out=True), sink)


def _rounded(out: Tensor, query: Tensor) -> Tensor:
    # Even an astype that changes nothing shows in the time of a small call.
    return out if out.element_size() == query.element_size() else out.astype(query.dtype)


def _sink_among(extras: Sequence[Tensor], params: AttentionParams) -> Tensor | None:
    """``extras`` are the bias, if there is one, then the sink, if there is one."""
    return extras[-1] if len(extras) > (params.bias is not None) else None


class _Call:
    """Carries what isn't differentiated into `_Attention`, and the LSE out of it."""

    __slots__ = ("backend", "lse", "params")
    lse: Tensor

    def __init__(self, backend: Backend, params: AttentionParams) -> None:
        self.backend, self.params = backend, params


@guarded
class _Attention(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, call: _Call, query: Tensor, key: Tensor, value: Tensor, *extras: Tensor) -> Tensor:
        inputs, sink = (query, key, value, *extras), _sink_among(extras, call.params)
        out, call.lse = _forward(call.backend, query, key, value, call.params, sink)
        save_tensors(ctx, (out, call.lse, *inputs), out)
        ctx.state = call.backend, call.params, [x.stop_gradient for x in inputs]
        return _rounded(out, query)

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        backend, params, frozen = ctx.state
        out, lse, *inputs = saved_tensors(ctx)
        query, key, value, *extras = inputs
        given_out = out if params.keeps_float32_output else _rounded(out, query)
        grad_out = grad_out.astype(query.dtype)
        by_row = learns_row_bias(params)
        asked = params._replace(bias_needs_grad=False) if by_row else params
        *grads, grad_bias = backend.backward(query, key, value, given_out, lse, grad_out, asked)
        sink = _sink_among(extras, params)
        if params.bias is not None:
            grads.append(row_bias_gradient(params.bias, sink, out, lse, grad_out) if by_row else grad_bias)
        if sink is not None:
            grads.append(sink_gradient(sink, out, lse, grad_out))
        return tuple(
            None if stopped else grad.astype(tensor.dtype)
            for grad, tensor, stopped in zip(grads, inputs, frozen, strict=True)
        )


class NothingVisible:
    """Stands in for a backend when an axis is empty, so that no backend has to handle that."""

    @staticmethod
    def forward(
        query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, *, float32_out: bool = False
    ) -> tuple[Tensor, Tensor]:
        batch, queries, heads, _ = query.shape
        out = full(
            [batch, queries, heads, value.shape[3]], 0, paddle.float32 if float32_out else query.dtype, query.place
        )
        return out, full([batch, heads, queries], float("-inf"), paddle.float32, query.place)

    @staticmethod
    def backward(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        lse: Tensor,
        grad_out: Tensor,
        params: AttentionParams,
        *,
        float32_out: bool = False,
    ) -> Gradients:
        dtype, bias = paddle.float32 if float32_out else query.dtype, params.bias
        grad_bias = None if bias is None else full(bias.shape, 0, paddle.float32, query.place)
        return Gradients(*(full(x.shape, 0, dtype, query.place) for x in (query, key, value)))._replace(bias=grad_bias)
