"""The all-to-all within a Ulysses group, which trades tokens for heads.

A *shard* is this rank's tokens with all heads. A *pooled* tensor is the group's tokens with this rank's heads.
With two members, four tokens and two heads:

              shards                   pooled
              head 0   head 1          head 0   head 1
    token 0   rank 0   rank 0          rank 0   rank 1
    token 1   rank 0   rank 0          rank 0   rank 1
    token 2   rank 1   rank 1          rank 0   rank 1
    token 3   rank 1   rank 1          rank 0   rank 1

Tensors are ``[batch, tokens, heads, dim]``. In a group of one rank, nothing changes and nothing is sent.
"""

from functools import reduce

from paddle import Tensor

from ..._core.paddle_compat import DType, empty
from ..._core.slices import join, narrow, pad, resized, split
from ..._core.tensors import add, cast
from ...backends.merge import beside_output
from ...backends.transposing import transposed
from ..transport import Transport, Wait
from .heads import head_shares
from .rank_schedule import RankSchedule


class UlyssesExchange:
    """Turns one rank's shards into pooled tensors, and back.

    Attributes:
        share: This rank's query heads and key heads.
        pooled_keys_are_larger: Whether pooled keys can take more memory than a shard. Keeping them for backward is
            then a choice, which ``kv_cache`` makes.
    """

    def __init__(self, transport: Transport, schedule: RankSchedule, heads: int, kv_heads: int) -> None:
        self._transport = transport
        self._schedule = schedule
        self._kv_heads = kv_heads
        shares = head_shares(heads, kv_heads, len(schedule.members))
        self.share = shares[schedule.member_index]
        self._query_heads_of_members = [share.query for share in shares]
        self._kv_heads_of_members = [share.kv for share in shares]
        self._members_share_kv_heads = sum(len(share.kv_copies) for share in shares) > kv_heads
        self._repeats_kv_heads = max(self.share.kv_copies, default=1) > 1
        self.pooled_keys_are_larger = self._members_share_kv_heads or schedule.strategy.gather_kv

    def pool_queries(self, shard: Tensor) -> Wait[Tensor]:
        """Start pooling a tensor that has the query's heads: the query, or the output's gradient."""
        return self._start_pooling(shard, self._query_heads_of_members)

    def pool_keys(self, shard: Tensor) -> Wait[Tensor]:
        """Start pooling keys or values. Heads are repeated where that makes each serve equally many query heads."""
        if self._schedule.strategy.gather_kv:
            wait = self._start_pooling_by_all_gather(shard)
        else:
            wait = self._start_pooling(shard, self._kv_heads_of_members)
        if not self._repeats_kv_heads:
            return wait
        return lambda: _repeat_heads(wait(), self.share.kv_copies)

    def shard_queries(self, pooled: Tensor) -> Wait[Tensor]:
        """Start sharding a pooled tensor that has the query's heads: the output, or the query's gradient."""
        wait = self._start_sharding(pooled, self._query_heads_of_members)
        return lambda: join(wait(), 2)

    def shard_key_gradient(self, pooled: Tensor, dtype: DType) -> Wait[Tensor]:
        """Start sharding a float32 gradient of pooled keys or values. It is rounded to ``dtype`` after its last sum."""
        if self._repeats_kv_heads:
            pooled = _sum_repeated_heads(pooled, self.share.kv_copies)
        if not self._members_share_kv_heads:
            wait = self._start_sharding(cast(pooled, dtype), self._kv_heads_of_members)
            return lambda: join(wait(), 2)

        wait = self._start_sharding(pooled, self._kv_heads_of_members)

        def sum_over_members() -> Tensor:
            among_all_heads = (
                pad(part, 2, self._kv_heads, before=heads.start)
                for part, heads in zip(wait(), self._kv_heads_of_members, strict=True)
            )
            return cast(reduce(add, among_all_heads), dtype)

        return sum_over_members

    def shard_lse(self, pooled: Tensor) -> Tensor:
        """Return this rank's shard of a pooled LSE. Both are ``[batch, heads, tokens]``."""
        if len(self._schedule.members) == 1:
            return pooled
        # It travels as an output of dim 1. Paddle can't be trusted to transpose an empty tensor.
        batch, heads, tokens = pooled.shape
        if 0 in pooled.shape:
            as_output = empty([batch, tokens, heads, 1], pooled.dtype, pooled.place)
        else:
            as_output = beside_output(pooled)
        shard = self.shard_queries(as_output)()
        if 0 in shard.shape:
            return empty([batch, shard.shape[2], shard.shape[1]], pooled.dtype, pooled.place)
        return transposed(shard.squeeze(3), [0, 2, 1]).contiguous()

    def _start_pooling(self, shard: Tensor, heads_of_members: list[slice]) -> Wait[Tensor]:
        """Start sending each member its heads of this shard. The result is this rank's heads of all their shards."""
        members = self._schedule.members
        if len(members) == 1:
            return lambda: shard
        outgoing = {member: narrow(shard, 2, heads) for member, heads in zip(members, heads_of_members, strict=True)}
        own_part = outgoing[self._transport.rank]
        incoming_shapes = {member: resized(own_part, 1, self._schedule.shard_sizes[member]) for member in members}
        wait = self._transport.exchange(outgoing, incoming_shapes, like=shard)
        return lambda: self._in_sequence_order(list(wait().values()))

    def _start_pooling_by_all_gather(self, shard: Tensor) -> Wait[Tensor]:
        """Start gathering every rank's keys with all heads. The result keeps only this rank's key heads."""
        wait = self._transport.all_gather(shard, 1, self._schedule.shard_sizes)
        return lambda: self._in_sequence_order([narrow(part, 2, self.share.kv) for part in wait()])

    def _in_sequence_order(self, parts: list[Tensor]) -> Tensor:
        """Join one tensor of each member's tokens, and sort the tokens by their position in the sequence."""
        return self._schedule.sequence_order.take(join(parts, 1), 1)

    def _start_sharding(self, pooled: Tensor, heads_of_members: list[slice]) -> Wait[list[Tensor]]:
        """Start sending each member its tokens. The result is each member's heads of this rank's tokens."""
        members = self._schedule.members
        if len(members) == 1:
            return lambda: [pooled]
        outgoing = {
            member: tokens.take(pooled, 1) for member, tokens in zip(members, self._schedule.member_tokens, strict=True)
        }
        own_part = outgoing[self._transport.rank]
        incoming_shapes = {
            member: resized(own_part, 2, heads.stop - heads.start)
            for member, heads in zip(members, heads_of_members, strict=True)
        }
        wait = self._transport.exchange(outgoing, incoming_shapes, like=pooled)
        return lambda: list(wait().values())


def _repeat_heads(tensor: Tensor, copies: tuple[int, ...]) -> Tensor:
    """Return the tensor with head ``i`` repeated ``copies[i]`` times."""
    repeated = []
    for head, count in zip(_single_heads(tensor), copies, strict=True):
        repeated += [head] * count
    return join(repeated, 2)


def _sum_repeated_heads(gradient: Tensor, copies: tuple[int, ...]) -> Tensor:
    """Return the gradient of the input of `_repeat_heads`, given that of its output."""
    sums = [reduce(add, _single_heads(copies_of_head)) for copies_of_head in split(gradient, 2, copies)]
    return join(sums, 2)


def _single_heads(tensor: Tensor) -> list[Tensor]:
    """Return each head as a tensor of ``[batch, tokens, 1, dim]``."""
    return split(tensor, 2, [1] * tensor.shape[2])
