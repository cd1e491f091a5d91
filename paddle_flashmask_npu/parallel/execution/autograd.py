"""One differentiable attention call across ranks: Ulysses on the outside, the executor within, and the sink."""

from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle import Tensor

from ..._core.paddle_compat import empty, full
from ..._core.pylayer_guards import guarded, save_tensors, saved_tensors
from ..._core.tensors import cast, without_autocast
from ..._dispatch.gradient_rules import keeps_float32_output, learns_row_bias, sink_gradient, with_sink
from ...backends.contract import AttentionParams
from ..transport import Transport
from .courier import deliveries
from .executor import Executor, Feed
from .itinerary import Itinerary
from .terms import Terms
from .ulysses import Ulysses

KV_CACHES = {None: (False, False), "half": (True, False), "full": (True, True)}
"""Whether each policy keeps the keys, and the values, that came from other ranks."""

Kept = list[Tensor | None]
"""Keys or values as they wait for backward: the rank's own, or the team's, or the team's and then each block's."""


class Call:
    """Everything about one call but its differentiable tensors."""

    def __init__(
        self,
        transport: Transport,
        route: Itinerary,
        ulysses: Ulysses,
        params: AttentionParams,
        backend: str | None,
        *,
        kv_cache: str | None,
        wants_lse: bool,
        check_backward: Callable[[], None],
    ) -> None:
        self.transport, self.route, self.ulysses, self.params, self.backend = transport, route, ulysses, params, backend
        self.cached, self.wants_lse = KV_CACHES[kv_cache], wants_lse
        self.check_backward = check_backward
        self.lse: Tensor | None = None

    def run(self, query: Tensor, key: Tensor, value: Tensor, sink: Tensor | None, *, record: bool) -> Tensor:
        """This rank's output. Its LSE, if wanted, is left in ``lse``."""
        if record:
            extras = (tensor for tensor in (self.params.bias, sink) if tensor is not None)
            return _Attention.apply(self, query, key, value, *extras)
        self.cached = KV_CACHES[None]
        with paddle.no_grad():
            return self.forward(query, key, value, sink)[0]

    @without_autocast
    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, sink: Tensor | None
    ) -> tuple[Tensor, list[Tensor], list[Kept]]:
        """The output; the team's query, output and LSE; and the keys and the values to keep."""
        ulysses, executor = self.ulysses, self._executor()
        with self.transport.session():
            waits = ulysses.queries_to_heads(query), ulysses.keys_to_heads(key), ulysses.keys_to_heads(value)
            team_query, *team_kv = (wait() for wait in waits)
            kept: list[Kept] = [[], []]
            feeds = map(self._first_feed, (key, value), team_kv, self.cached, kept)
            out, lse = executor.forward(team_query, value.shape[3], *feeds)
            if sink is not None and 0 not in out.shape:
                out, lse = with_sink(out, lse, executor.terms.heads.take(sink, 0))
            rounded = cast(out, query.dtype)
            own_out = ulysses.queries_to_tokens(rounded)()
            if self.wants_lse:
                self.lse = self._own_lse(lse)
        # A sink's gradient would sum the rounding errors of every row.
        unrounded = keeps_float32_output(self.params, sink)
        return own_out, [team_query, out if unrounded else rounded, lse], kept

    @without_autocast
    def backward(
        self, grad_out: Tensor, team: list[Tensor], kept: list[Kept], bias: Tensor | None, sink: Tensor | None
    ) -> list[Tensor]:
        """The gradients of the query, the key and the value, and this rank's shares of those of the bias and sink."""
        ulysses, executor, (query, out, lse) = self.ulysses, self._executor(), team
        with self.transport.session():
            wait = ulysses.queries_to_heads(cast(grad_out, query.dtype))
            feeds = list(map(self._second_feed, kept, self.cached))
            grad_out = wait()
            grad_query, *grad_kv = executor.backward(query, out, lse, grad_out, *feeds)
            waits = [ulysses.queries_to_tokens(cast(grad_query, query.dtype))]
            waits += [ulysses.key_gradient_to_tokens(gradient, query.dtype) for gradient in grad_kv]
            grads = [wait() for wait in waits]
        terms, has_work = executor.terms, 0 not in out.shape
        own_sink = terms.heads.take(sink, 0) if sink is not None and has_work else None
        if learns_row_bias(self.params) and has_work:
            terms.set_row_bias_gradient(own_sink, out, lse, grad_out)
        if bias is not None:
            grads.append(terms.bias_gradient(bias) if self.params.bias_needs_grad else None)
        if own_sink is not None:
            grads.append(terms.heads.spread(sink_gradient(own_sink, out, lse, grad_out), 0).astype(own_sink.dtype))
        elif sink is not None:
            grads.append(full(sink.shape, 0, sink.dtype, sink.place))
        return grads

    def _executor(self) -> Executor:
        terms = Terms(self.params, self.route.rows, self.ulysses.share)
        return Executor(self.transport, self.route, terms, self.backend)

    def _first_feed(self, own: Tensor, team: Tensor, cached: bool, kept: Kept) -> Iterator[Tensor | None]:
        if not cached:
            kept.append(own if self.ulysses.keys_grow else team)
        for tensor in deliveries(self.transport, self.route, team):
            if cached:
                kept.append(tensor)
            yield tensor

    def _second_feed(self, kept: Kept, cached: bool) -> Feed:
        if cached:
            return kept
        team = self.ulysses.keys_to_heads(kept[0])() if self.ulysses.keys_grow else kept[0]
        return deliveries(self.transport, self.route, team)

    def _own_lse(self, lse: Tensor) -> Tensor:
        if len(self.route.members) == 1:
            return lse
        batch, heads, tokens = lse.shape
        as_output = empty([batch, tokens, heads, 1], lse.dtype, lse.place)
        if 0 not in lse.shape:
            as_output = lse.transpose([0, 2, 1]).unsqueeze(3)
        own = self.ulysses.queries_to_tokens(as_output)()
        if 0 in own.shape:
            return empty([batch, own.shape[2], own.shape[1]], lse.dtype, lse.place)
        return own.squeeze(3).transpose([0, 2, 1]).contiguous()


@guarded
class _Attention(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, call: Call, query: Tensor, key: Tensor, value: Tensor, *extras: Tensor) -> Tensor:
        """``extras`` are the bias, if there is one, then the sink, if there is one."""
        bias = None if call.params.bias is None else extras[0]
        sink = extras[-1] if len(extras) > (bias is not None) else None
        out, team, kept = call.forward(query, key, value, sink)
        groups = [team, *kept, [bias, sink]]
        saved = [tensor for group in groups for tensor in group if tensor is not None]
        save_tensors(ctx, saved, out)
        ctx.call, ctx.layout = call, [[tensor is not None for tensor in group] for group in groups]
        ctx.frozen = [tensor.stop_gradient for tensor in (query, key, value, *extras)]
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        ctx.call.check_backward()
        tensors = iter(saved_tensors(ctx))
        team, *kept, extras = ([next(tensors) if present else None for present in group] for group in ctx.layout)
        grads = ctx.call.backward(grad_out, team, kept, *extras)
        return tuple(None if frozen else grad for grad, frozen in zip(grads, ctx.frozen, strict=True))
