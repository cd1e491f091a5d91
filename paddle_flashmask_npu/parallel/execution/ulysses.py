"""The all-to-all within a team: from a rank's tokens with all heads to the team's tokens with some heads, and back.

Tensors are ``[batch, tokens, heads, dim]``. For a team of one, nothing changes and nothing is sent.
"""

from functools import reduce

import paddle
from paddle import Tensor

from ..._core.slices import join, narrow, resized, split, zeros
from ..._core.tensors import add, cast
from ..transport import Transport, Wait
from .heads import head_shares
from .itinerary import Itinerary


class Ulysses:
    def __init__(self, transport: Transport, route: Itinerary, heads: int, kv_heads: int) -> None:
        self._transport, self._route, self._kv_heads = transport, route, kv_heads
        shares = head_shares(heads, kv_heads, len(route.members))
        self.share = shares[route.member]
        self._query_heads, self._key_heads = [share.query for share in shares], [share.kv for share in shares]
        self._keys_are_shared = sum(len(share.copies) for share in shares) > kv_heads
        self.keys_grow = self._keys_are_shared or route.strategy.gather_kv
        """Whether keeping the team's keys, in place of the rank's, is a trade of memory for traffic."""

    def queries_to_heads(self, tensor: Tensor) -> Wait[Tensor]:
        return self._to_heads(tensor, self._query_heads)

    def keys_to_heads(self, tensor: Tensor) -> Wait[Tensor]:
        wait = self._gather(tensor) if self._route.strategy.gather_kv else self._to_heads(tensor, self._key_heads)
        copies = self.share.copies
        if max(copies, default=1) == 1:
            return wait
        return lambda: join(
            [head for head, n in zip(split(wait(), 2, [1] * len(copies)), copies, strict=True) for _ in range(n)], 2
        )

    def queries_to_tokens(self, tensor: Tensor) -> Wait[Tensor]:
        wait = self._to_tokens(tensor, self._query_heads)
        return lambda: join(wait(), 2)

    def key_gradient_to_tokens(self, gradient: Tensor, dtype: paddle.dtype) -> Wait[Tensor]:
        """From float32, which it stays for as long as anything remains to be added to it."""
        copies = self.share.copies
        if max(copies, default=1) > 1:
            heads = split(gradient, 2, copies)
            gradient = join([reduce(add, split(head, 2, [1] * head.shape[2])) for head in heads], 2)
        if not self._keys_are_shared:
            wait = self._to_tokens(cast(gradient, dtype), self._key_heads)
            return lambda: join(wait(), 2)
        wait = self._to_tokens(gradient, self._key_heads)
        return lambda: cast(reduce(add, map(self._among_all_key_heads, wait(), self._key_heads)), dtype)

    def _among_all_key_heads(self, part: Tensor, heads: slice) -> Tensor:
        return join([zeros(part, 2, heads.start), part, zeros(part, 2, self._kv_heads - heads.stop)], 2)

    def _to_heads(self, tensor: Tensor, heads: list[slice]) -> Wait[Tensor]:
        route = self._route
        if len(heads) == 1:
            return lambda: tensor
        outgoing = {peer: narrow(tensor, 2, run) for peer, run in zip(route.members, heads, strict=True)}
        own = outgoing[self._transport.rank]
        incoming = {peer: resized(own, 1, route.sizes[peer]) for peer in route.members}
        wait = self._transport.exchange(outgoing, incoming, tensor)
        return lambda: route.team_order.take(join(list(wait().values()), 1), 1)

    def _gather(self, tensor: Tensor) -> Wait[Tensor]:
        wait = self._transport.all_gather(tensor, 1, self._route.sizes)
        return lambda: self._route.team_order.take(join([narrow(part, 2, self.share.kv) for part in wait()], 1), 1)

    def _to_tokens(self, tensor: Tensor, heads: list[slice]) -> Wait[list[Tensor]]:
        """Each member's heads of this rank's tokens."""
        route = self._route
        if len(heads) == 1:
            return lambda: [tensor]
        outgoing = {peer: rows.take(tensor, 1) for peer, rows in zip(route.members, route.member_rows, strict=True)}
        own = outgoing[self._transport.rank]
        incoming = {peer: resized(own, 2, run.stop - run.start) for peer, run in zip(route.members, heads, strict=True)}
        wait = self._transport.exchange(outgoing, incoming, tensor)
        return lambda: list(wait().values())
