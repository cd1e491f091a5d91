"""What a transport does. Every rank makes the same calls in the same order, even with nothing to send."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, reduce
from math import gcd
from typing import NamedTuple, TypeVar

import numpy as np
from paddle import Tensor

from ..._core.arrays import Ints
from ..._core.paddle_compat import empty
from ..._core.slices import resized
from ..._core.tensors import add, place_of

T = TypeVar("T")
Wait = Callable[[], T]
"""Call it once, to finish what was started and get the result. Until then, the tensors being sent must not change."""

TURNS_PER_DISTANCE = 3
"""The turns that all messages need which go equally far round the ranks. See `message_turn`."""


class Message(NamedTuple):
    """One send or one receive of this rank."""

    turn: int
    """When it goes. A send and its receive have the same turn."""
    is_send: bool
    peer: int
    tensor: Tensor
    """What to send, or the buffer to receive into. It is contiguous and not empty."""


class Transport:
    """The base of all transports, and by itself the transport of a single rank. Ranks are numbered within the group."""

    rank = 0
    size = 1
    compares_every_call = False
    """Whether ranks check that they agree before every pass, and not only when a plan is new."""

    def session(self) -> AbstractContextManager[None]:
        """Return the context to hold around one pass's exchanges and computing. Only `gather_integers` needs none."""
        return nullcontext()

    def gather_integers(self, values: Sequence[int] | Ints) -> Ints:
        """Return every rank's values, as int64 ``[ranks, len(values)]`` on the host. It waits for the device."""
        return np.array([values], np.int64)

    def exchange(
        self, outgoing: dict[int, Tensor], incoming_shapes: dict[int, list[int]], like: Tensor
    ) -> Wait[dict[int, Tensor]]:
        """Start sending ``outgoing[peer]`` to some peers, and receiving ``incoming_shapes[peer]`` from some.

        The result has the received tensors in the order of ``incoming_shapes``, with the dtype and device of ``like``.
        A rank may be its own peer. Such a tensor does not travel, and neither does an empty one.
        """
        received = {
            peer: outgoing[peer] if peer == self.rank else empty(shape, like.dtype, place_of(like))
            for peer, shape in incoming_shapes.items()
        }
        messages = self._messages(outgoing, is_send=True) + self._messages(received, is_send=False)
        wait = self._start(sorted(messages, key=lambda message: message.turn))
        return lambda: received | wait()

    def all_gather(self, tensor: Tensor, axis: int, sizes: Sequence[int]) -> Wait[list[Tensor]]:
        """Start gathering every rank's tensor. Their shapes differ only on ``axis``, where they are ``sizes``."""
        if 0 not in tensor.shape:
            tensor = tensor.contiguous()  # Once, and not again for each peer.
        shapes = {peer: resized(tensor, axis, size) for peer, size in enumerate(sizes)}
        wait = self.exchange(dict.fromkeys(shapes, tensor), shapes, like=tensor)
        return lambda: list(wait().values())

    def reduce_scatter(self, parts: Sequence[Tensor], axis: int) -> Wait[Tensor]:
        """Start summing, on each rank ``r``, every rank's float32 ``parts[r]``. Shapes differ only on ``axis``."""
        own_part = parts[self.rank]
        shapes = dict.fromkeys(range(self.size), own_part.shape)
        wait = self.exchange(dict(enumerate(parts)), shapes, like=own_part)
        return lambda: reduce(add, wait().values())

    def _messages(self, tensors: dict[int, Tensor], *, is_send: bool) -> list[Message]:
        """Return a send, or a receive, for each peer's tensor that has to travel."""
        messages = []
        for peer, tensor in tensors.items():
            if peer != self.rank and 0 not in tensor.shape:
                source = self.rank if is_send else peer
                target = peer if is_send else self.rank
                turn = message_turn(source, target, self.size)
                messages.append(Message(turn=turn, is_send=is_send, peer=peer, tensor=tensor.contiguous()))
        return messages

    def _start(self, messages: list[Message]) -> Wait[dict[int, Tensor]]:
        """Start the messages, which are sorted by turn. The result is what was received, by peer."""
        return dict  # A single rank has no messages.


@lru_cache(8192)
def message_turn(source: int, target: int, world_size: int) -> int:
    """Return when a message goes, such that no rank has two in one turn. Then even blocking sends can't deadlock.

    Messages that go equally far round the ranks form cycles. Those of one cycle alternate between two turns, and the
    last message of a cycle of odd length takes a third. On three ranks:

        message    0->1  1->2  2->0    0->2  2->1  1->0
        turn        0     1     2       3     4     5
    """
    distance = (target - source) % world_size
    num_cycles = gcd(distance, world_size)
    cycle_length = world_size // num_cycles
    # How many steps of this distance lead from the cycle's lowest rank to the source: a division modulo the length.
    index_in_cycle = source // num_cycles * pow(distance // num_cycles, -1, cycle_length) % cycle_length

    ends_odd_cycle = cycle_length % 2 == 1 and index_in_cycle == cycle_length - 1
    first_turn = (distance - 1) * TURNS_PER_DISTANCE
    return first_turn + (2 if ends_odd_cycle else index_in_cycle % 2)
