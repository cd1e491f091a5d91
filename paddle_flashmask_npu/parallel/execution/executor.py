"""The one executor of every plan. It computes a Ulysses group's own block, and then one block for each step.

Queries stay where they are, and keys and values come to them. Tensors are ``[batch, tokens, heads, dim]`` and an LSE is
``[batch, heads, tokens]``, with the group's tokens and this rank's heads.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import paddle
from paddle import Tensor

from ... import backends
from ..._core.paddle_compat import full
from ..._core.slices import add_at, narrow, put_at
from ..._core.tensors import device_type
from ...backends.contract import Gradients
from ...backends.merge import merge
from ..transport import Transport
from .kv_exchange import KVGradReducer
from .rank_params import RankParams
from .rank_schedule import Block, RankSchedule

KVStream = Iterable[Tensor | None]
"""The keys, or the values, of each block in turn: the group's own, and then each step's, or None if it has no block."""


class Executor(NamedTuple):
    transport: Transport
    schedule: RankSchedule
    params: RankParams
    backend_name: str | None

    def forward(self, query: Tensor, keys: KVStream, values: KVStream, value_dim: int) -> tuple[Tensor, Tensor]:
        """Return the float32 output and the LSE, merged over all blocks."""
        blocks = self._blocks(query, keys, values)
        own_block, key, value = next(blocks)
        if own_block is None:  # This rank has no tokens or no heads, so both results are empty.
            batch, tokens, heads, _ = query.shape
            out = full([batch, tokens, heads, value_dim], 0, paddle.float32, query.place)
            lse = full([batch, heads, tokens], 0, paddle.float32, query.place)
        else:
            out, lse = self._forward_block(own_block, query, key, value)

        for block, key, value in blocks:
            if block is None:
                continue
            rows_out, rows_lse = self._forward_block(block, query, key, value)
            rows_out, rows_lse = merge(narrow(out, 1, block.rows), narrow(lse, 2, block.rows), rows_out, rows_lse)
            out = put_at(out, 1, block.rows, rows_out)
            lse = put_at(lse, 2, block.rows, rows_lse)
        return out, lse

    def backward(
        self, query: Tensor, keys: KVStream, values: KVStream, out: Tensor, lse: Tensor, grad_out: Tensor
    ) -> Gradients:
        """Return the float32 gradients of the group's queries, keys and values, and of this rank's cut of the bias."""
        blocks = self._blocks(query, keys, values)
        own_block, key, value = next(blocks)
        grad_bias = None
        if own_block is None:
            grads = Gradients(query=_float32_zeros(query), key=_float32_zeros(key), value=_float32_zeros(value))
        else:
            grads = self._backward_block(own_block, query, key, value, out, lse, grad_out)
            grad_bias = self.params.add_bias_gradient(grad_bias, own_block, grads.bias)
        grad_query = grads.query
        key_reducer = KVGradReducer(self.transport, self.schedule, grads.key)
        value_reducer = KVGradReducer(self.transport, self.schedule, grads.value)
        del grads  # Or these tensors would stay alive beside the sums that replace them.

        for step, (block, key, value) in zip(self.schedule.steps, blocks, strict=True):
            if block is None:
                key_reducer.send(step, None)
                value_reducer.send(step, None)
                continue
            grads = self._backward_block(block, query, key, value, out, lse, grad_out)
            grad_query = add_at(grad_query, 1, block.rows, grads.query)
            grad_bias = self.params.add_bias_gradient(grad_bias, block, grads.bias)
            key_reducer.send(step, grads.key)
            value_reducer.send(step, grads.value)
            del grads
        return Gradients(query=grad_query, key=key_reducer.finish(), value=value_reducer.finish(), bias=grad_bias)

    def _blocks(self, query: Tensor, keys: KVStream, values: KVStream) -> Iterator[tuple[Block | None, Tensor, Tensor]]:
        """Yield each block with its keys and values. A rank with no heads gets None, and still makes every exchange."""
        blocks = [self.schedule.own_block] + [step.block for step in self.schedule.steps]
        for block, key, value in zip(blocks, keys, values, strict=True):
            yield (None if 0 in query.shape else block), key, value

    def _forward_block(self, block: Block, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the float32 output and the LSE of the block's rows of ``query``, over these keys alone."""
        query = narrow(query, 1, block.rows)
        params = self.params.for_block(block)
        backend = backends.choose(self.backend_name, device_type(query), query, key, value, params)
        return backend.forward(query, key, value, params, float32_out=True)

    def _backward_block(
        self, block: Block, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor
    ) -> Gradients:
        """Return the block's float32 share of the gradients. ``out`` and ``lse`` are those merged over all blocks."""
        query = narrow(query, 1, block.rows)
        out = narrow(out, 1, block.rows).contiguous()
        lse = narrow(lse, 2, block.rows).contiguous()
        grad_out = narrow(grad_out, 1, block.rows).contiguous()
        params = self.params.for_block(block)
        backend = backends.choose(self.backend_name, device_type(query), query, key, value, params)
        return backend.backward(query, key, value, out, lse, grad_out, params, float32_out=True)


def _float32_zeros(like: Tensor) -> Tensor:
    return full(like.shape, 0, paddle.float32, like.place)
