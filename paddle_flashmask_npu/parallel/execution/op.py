"""Context-parallel attention as an `AttentionOp`: Ulysses on the outside, and the executor and the sink within.

A *shard* is this rank's tokens with all heads. A *pooled* tensor is its Ulysses group's tokens with this rank's heads.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from paddle import Tensor

from ..._core.paddle_compat import full
from ..._core.tensors import cast, without_autocast
from ..._dispatch.autograd import ForwardResult, Operands
from ..._dispatch.gradient_rules import (
    keeps_float32_output,
    learns_row_bias,
    row_bias_gradient,
    sink_gradient,
    with_sink,
)
from ...backends.contract import AttentionParams
from ..transport import Transport
from .executor import Executor, KVStream
from .kv_exchange import stream_kv
from .rank_params import RankParams
from .rank_schedule import RankSchedule
from .ulysses import UlyssesExchange


@dataclass(kw_only=True)
class ContextParallelAttention:
    """One attention call on one rank. Its operands and results are shards, but the bias and the sink are uncut."""

    transport: Transport
    schedule: RankSchedule
    ulysses: UlyssesExchange
    params: AttentionParams
    """Those of the whole sequence."""
    backend_name: str | None
    caches_keys: bool
    """Whether to keep other ranks' keys for backward, which otherwise fetches them again."""
    caches_values: bool
    returns_lse: bool
    check_backward: Callable[[], None]
    """Checks, before anything is sent, that the other ranks are in the backward pass of the same call."""

    @without_autocast
    def forward(self, operands: Operands, *, for_backward: bool) -> ForwardResult:
        query, key, value, bias, sink = operands
        caches_keys = for_backward and self.caches_keys
        caches_values = for_backward and self.caches_values
        saved_keys: list[Tensor | None] = []
        saved_values: list[Tensor | None] = []
        with self.transport.session():
            executor = self._executor()
            wait_query = self.ulysses.pool_queries(query)
            wait_key = self.ulysses.pool_keys(key)
            wait_value = self.ulysses.pool_keys(value)
            pooled_query = wait_query()
            keys = self._stream_and_save(key, wait_key(), saved_keys, caches=caches_keys)
            values = self._stream_and_save(value, wait_value(), saved_values, caches=caches_values)

            out, lse = executor.forward(pooled_query, keys, values, value_dim=value.shape[3])
            if sink is not None and 0 not in out.shape:
                out, lse = with_sink(out, lse, executor.params.heads.take(sink, 0))

            rounded_out = cast(out, query.dtype)
            out_shard = self.ulysses.shard_queries(rounded_out)()
            lse_shard = self.ulysses.shard_lse(lse) if self.returns_lse else None
        saved_out = out if keeps_float32_output(self.params, sink) else rounded_out
        saved = [pooled_query, saved_out, lse, bias, sink, *saved_keys, *saved_values]
        return ForwardResult(out=out_shard, lse=lse_shard, saved=saved)

    def backward(self, saved: Sequence[Tensor], grad_out: Tensor) -> Operands:
        """Return the gradients of the shards, and this rank's shares of those of the bias and the sink."""
        self.check_backward()
        query, out, lse, bias, sink, *saved_kv = saved
        num_saved_keys = 1 + len(self.schedule.steps) if self.caches_keys else 1
        with self.transport.session():
            executor = self._executor()
            wait_grad_out = self.ulysses.pool_queries(grad_out)
            keys = self._stream_again(saved_kv[:num_saved_keys], cached=self.caches_keys)
            values = self._stream_again(saved_kv[num_saved_keys:], cached=self.caches_values)
            grad_out = wait_grad_out()

            grads = executor.backward(query, keys, values, out, lse, grad_out)

            wait_query = self.ulysses.shard_queries(cast(grads.query, query.dtype))
            wait_key = self.ulysses.shard_key_gradient(grads.key, query.dtype)
            wait_value = self.ulysses.shard_key_gradient(grads.value, query.dtype)
            shard_grads = Operands(query=wait_query(), key=wait_key(), value=wait_value())

        if 0 in out.shape:  # This rank computed nothing.
            learned_bias = bias if self.params.bias_needs_grad else None
            return shard_grads._replace(bias=_zeros_like(learned_bias), sink=_zeros_like(sink))
        rank_params = executor.params
        own_sink = None
        grad_sink = None
        if sink is not None:
            own_sink = rank_params.heads.take(sink, 0)
            grad_sink = rank_params.heads.spread(sink_gradient(own_sink, out, lse, grad_out), 0)
        grad_bias = grads.bias
        if learns_row_bias(self.params):
            grad_bias = row_bias_gradient(rank_params.bias, own_sink, out, lse, grad_out)
        if grad_bias is not None:
            grad_bias = rank_params.spread_bias_gradient(cast(grad_bias, bias.dtype))
        return shard_grads._replace(bias=grad_bias, sink=grad_sink)

    def _executor(self) -> Executor:
        """Return an executor for one pass. It holds a cut of the bias, which should not stay alive between passes."""
        return Executor(
            transport=self.transport,
            schedule=self.schedule,
            params=RankParams(self.params, self.schedule.group_tokens, self.ulysses.share),
            backend_name=self.backend_name,
        )

    def _stream_and_save(
        self, shard: Tensor, pooled: Tensor, saved: list[Tensor | None], *, caches: bool
    ) -> Iterator[Tensor | None]:
        """Yield the keys, or values, of each block, and append to ``saved`` what backward will need.

        With ``caches`` that is every block's tensor. Otherwise it is one tensor: the smaller of the two that are given.
        """
        if not caches:
            saved.append(shard if self.ulysses.pooled_keys_are_larger else pooled)
        for block_keys in stream_kv(self.transport, self.schedule, pooled):
            if caches:
                saved.append(block_keys)
            yield block_keys

    def _stream_again(self, saved: list[Tensor], *, cached: bool) -> KVStream:
        """Return the keys, or values, of each block once more, from what `_stream_and_save` saved."""
        if cached:
            return saved
        pooled = self.ulysses.pool_keys(saved[0])() if self.ulysses.pooled_keys_are_larger else saved[0]
        return stream_kv(self.transport, self.schedule, pooled)


def _zeros_like(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else full(tensor.shape, 0, tensor.dtype, tensor.place)
