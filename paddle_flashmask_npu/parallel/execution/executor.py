"""The one executor of ring, all-gather and adaptive plans: a team's own block, and then one block for each step.

Queries stay where they are. Tensors are ``[batch, the team's tokens, this rank's heads, dim]``.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import paddle
from paddle import Tensor

from ... import backends
from ..._core.paddle_compat import full
from ..._core.slices import add_at, narrow, put_at
from ..._core.tensors import device_type
from ...backends.contract import AttentionParams, Backend, Gradients
from ...backends.merge import merge
from ..transport import Transport
from .courier import GradientCourier
from .itinerary import Block, Itinerary
from .terms import Terms

Feed = Iterable[Tensor | None]
"""The keys, or the values, of each block in turn."""


class Executor(NamedTuple):
    transport: Transport
    route: Itinerary
    terms: Terms
    backend: str | None

    def forward(self, query: Tensor, value_dim: int, keys: Feed, values: Feed) -> tuple[Tensor, Tensor]:
        """The float32 output and the LSE."""
        out = lse = None
        for block, key, value in self._blocks(query, keys, values):
            if block is None:
                continue
            rows, params = narrow(query, 1, block.rows), self.terms.of(block)
            part = self._backend(rows, key, value, params).forward(rows, key, value, params, float32_out=True)
            if out is None or lse is None:
                out, lse = part
            else:
                part = merge(narrow(out, 1, block.rows), narrow(lse, 2, block.rows), *part)
                out, lse = put_at(out, 1, block.rows, part[0]), put_at(lse, 2, block.rows, part[1])
        if out is None or lse is None:
            batch, tokens, heads, _ = query.shape  # One of which is 0.
            shapes = [batch, tokens, heads, value_dim], [batch, heads, tokens]
            out, lse = (full(shape, 0, paddle.float32, query.place) for shape in shapes)
        return out, lse

    def backward(
        self, query: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor, keys: Feed, values: Feed
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The float32 gradients of the team's own queries, keys and values."""

        def gradients(block: Block, key: Tensor, value: Tensor) -> Gradients:
            rows, params = narrow(query, 1, block.rows), self.terms.of(block)
            row_out, row_lse, row_grad = (
                narrow(x, axis, block.rows).contiguous() for x, axis in ((out, 1), (lse, 2), (grad_out, 1))
            )
            backend = self._backend(rows, key, value, params)
            grads = backend.backward(rows, key, value, row_out, row_lse, row_grad, params, float32_out=True)
            self.terms.add_bias_gradient(block, grads.bias)
            return grads

        blocks = self._blocks(query, keys, values)
        block, key, value = next(blocks)
        if block is None:
            grad_query, *own = (full(x.shape, 0, paddle.float32, x.place) for x in (query, key, value))
        else:
            grad_query, *own = gradients(block, key, value)[:3]
        couriers = [GradientCourier(self.transport, self.route, gradient) for gradient in own]
        del own
        for leg, (block, key, value) in zip(self.route.legs, blocks, strict=True):
            remote: Iterable[Tensor | None] = (None, None)
            if block is not None:
                part, *remote = gradients(block, key, value)[:3]
                grad_query = add_at(grad_query, 1, block.rows, part)
            for courier, gradient in zip(couriers, remote, strict=True):
                courier.send(leg, gradient)
        return grad_query, couriers[0].total(), couriers[1].total()

    def _blocks(self, query: Tensor, keys: Feed, values: Feed) -> Iterator[tuple[Block | None, Tensor, Tensor]]:
        """A rank with no heads computes no block, and still takes part in every exchange."""
        blocks = [self.route.own_block, *(leg.block for leg in self.route.legs)]
        for block, key, value in zip(blocks, keys, values, strict=True):
            yield None if 0 in query.shape else block, key, value

    def _backend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Backend:
        return backends.choose(self.backend, device_type(query), query, key, value, params)
