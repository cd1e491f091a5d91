"""Sending keys or values to the Ulysses groups that need them, and bringing their gradients back to the owners.

Keys and values travel alike, in separate messages. This file says "keys" for either.
Tensors are ``[batch, tokens, this rank's heads, dim]``.
"""

from collections.abc import Iterator

from paddle import Tensor

from ..._core.slices import join, resized, split, zeros
from ..._core.tensors import add
from ..transport import Transport, Wait
from .rank_schedule import RankSchedule, RankStep


def stream_kv(transport: Transport, schedule: RankSchedule, own_keys: Tensor) -> Iterator[Tensor | None]:
    """Yield this group's own keys, and then the keys of each step's block, or None for a step that has no block.

    Each step's messages start before the previous keys are yielded, so they travel while the caller computes.
    """
    received_by_owner: dict[int, Tensor] = {}
    block_keys: Tensor | None = own_keys
    for step in schedule.steps:
        wait = _start_step(transport, schedule, step, own_keys, received_by_owner)
        yield block_keys
        by_rank = wait()
        received_by_owner = {transfer.owner: by_rank[schedule.peer_in(transfer.source)] for transfer in step.receives}
        block_keys = None
        if step.block is not None:
            block_keys = step.block.keys_in_received.take(join(list(received_by_owner.values()), 1), 1)
    yield block_keys


def _start_step(
    transport: Transport, schedule: RankSchedule, step: RankStep, own_keys: Tensor, last_received: dict[int, Tensor]
) -> Wait[dict[int, Tensor]]:
    """Start one step's messages. The result is the received keys, by the rank that sent them.

    ``last_received`` has the previous step's keys by their owner, for a ring to pass on.
    """
    if schedule.strategy.algorithm == "allgather":
        wait = transport.all_gather(own_keys, 1, schedule.shard_sizes)
        return lambda: dict(enumerate(wait()))

    outgoing = {}
    for transfer in step.sends:
        if transfer.owner == schedule.ulysses_group:
            keys = step.own_keys_by_target[transfer.target].take(own_keys, 1)
        else:
            keys = last_received[transfer.owner]
        outgoing[schedule.peer_in(transfer.target)] = keys
    incoming_shapes = {
        schedule.peer_in(transfer.source): resized(own_keys, 1, transfer.keys.size) for transfer in step.receives
    }
    return transport.exchange(outgoing, incoming_shapes, like=own_keys)


class KVGradReducer:
    """Sums, in float32, what all groups add to the gradient of this Ulysses group's keys.

    Call `send` after each step, and then `finish`. A step's gradients travel while the next step computes. In a ring
    they follow the keys: each holder adds its own and passes the sum on, and the last one sends it to the owner.
    """

    def __init__(self, transport: Transport, schedule: RankSchedule, own_block_gradient: Tensor) -> None:
        self._transport = transport
        self._schedule = schedule
        self._total = own_block_gradient
        self._finish_last_step: Wait[dict[int, Tensor]] | None = None

    def send(self, step: RankStep, block_gradient: Tensor | None) -> None:
        """Start sending the gradient of the keys that this step received. None means that no query used them."""
        passed_on = self._receive()
        sizes = [transfer.keys.size for transfer in step.receives]
        if step.block is None or block_gradient is None:
            gradient = zeros(self._total, 1, sum(sizes))
        else:
            gradient = step.block.keys_in_received.spread(block_gradient, 1)

        outgoing = {}
        for transfer, part in zip(step.receives, split(gradient, 1, sizes), strict=True):
            target = self._schedule.peer_in(transfer.gradient_target)
            outgoing[target] = add(part, passed_on[transfer.owner]) if transfer.owner in passed_on else part
        if self._schedule.strategy.algorithm == "allgather":
            self._finish_last_step = self._start_reduce_scatter(outgoing)
        else:
            self._finish_last_step = self._start_exchange(step, outgoing)

    def finish(self) -> Tensor:
        """Wait for the last step's gradients, and return the full gradient of this group's keys."""
        self._receive()
        return self._total

    def _receive(self) -> dict[int, Tensor]:
        """Wait for the last step's gradients. Add this group's to the total, and return the others by their owner."""
        finish = self._finish_last_step
        # That function refers to this object. Kept here, it would leave the tensors to the cycle collector.
        self._finish_last_step = None
        return {} if finish is None else finish()

    def _start_exchange(self, step: RankStep, outgoing: dict[int, Tensor]) -> Wait[dict[int, Tensor]]:
        """Start sending ``outgoing[rank]`` and receiving this step's gradients. The result is that of `_receive`."""
        schedule = self._schedule
        incoming_shapes = {
            schedule.peer_in(transfer.target): resized(self._total, 1, transfer.keys.size)
            for transfer in step.gradient_receives
        }
        wait = self._transport.exchange(outgoing, incoming_shapes, like=self._total)

        def finish() -> dict[int, Tensor]:
            by_rank = wait()
            passed_on = {}
            for transfer in step.gradient_receives:
                part = by_rank[schedule.peer_in(transfer.target)]
                if transfer.owner == schedule.ulysses_group:
                    self._total = add(self._total, step.own_keys_by_target[transfer.target].spread(part, 1))
                else:
                    passed_on[transfer.owner] = part
            return passed_on

        return finish

    def _start_reduce_scatter(self, outgoing: dict[int, Tensor]) -> Wait[dict[int, Tensor]]:
        """Start summing every rank's ``outgoing[owner]`` on that owner, which reverses an all-gather."""
        no_tokens = zeros(self._total, 1, 0)
        parts = [outgoing.get(rank, no_tokens) for rank in range(self._transport.size)]
        parts[self._transport.rank] = self._total
        wait = self._transport.reduce_scatter(parts, 1)

        def finish() -> dict[int, Tensor]:
            self._total = wait()
            return {}

        return finish
