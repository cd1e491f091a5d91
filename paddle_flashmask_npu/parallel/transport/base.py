"""What a transport does. Every rank makes the same calls in the same order, even with nothing to send."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, reduce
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
"""Call it once, to finish what was started. Until then, the tensors that were handed over must not change."""

TURNS_PER_SHIFT = 3


class Message(NamedTuple):
    turn: int
    outgoing: bool
    peer: int
    tensor: Tensor


class Transport:
    """By itself, the transport of a single rank. Peers are numbered within the group."""

    rank, size = 0, 1
    compares_every_call = False
    """Whether ranks should check that they agree before each call, and not only when a plan is new."""

    def session(self) -> AbstractContextManager[None]:
        """Surrounds the exchanges and the computing of one pass. Only `gather_integers` is called outside one."""
        return nullcontext()

    def gather_integers(self, values: Sequence[int] | Ints) -> Ints:
        """int64 ``[ranks, len(values)]`` on the host, at once."""
        return np.array([values], np.int64)

    def exchange(
        self, outgoing: dict[int, Tensor], incoming: dict[int, list[int]], like: Tensor
    ) -> Wait[dict[int, Tensor]]:
        """Start sending a tensor to some peers, and receiving tensors of given shapes, and otherwise ``like`` this."""
        received = {
            peer: outgoing[peer] if peer == self.rank else empty(shape, like.dtype, place_of(like))
            for peer, shape in incoming.items()
        }
        messages = [
            Message(turn(*((self.rank, peer) if sends else (peer, self.rank)), self.size), sends, peer, x.contiguous())
            for sends, tensors in ((True, outgoing), (False, received))
            for peer, x in tensors.items()
            if peer != self.rank and 0 not in x.shape
        ]
        wait = self._start(sorted(messages, key=lambda message: message.turn))
        return lambda: received | wait()

    def all_gather(self, tensor: Tensor, axis: int, sizes: Sequence[int]) -> Wait[list[Tensor]]:
        """Start gathering each rank's tensor. They differ only in their sizes along ``axis``."""
        shapes = {peer: resized(tensor, axis, size) for peer, size in enumerate(sizes)}
        wait = self.exchange(
            dict.fromkeys(shapes, tensor if 0 in tensor.shape else tensor.contiguous()), shapes, tensor
        )
        return lambda: list(wait().values())

    def reduce_scatter(self, parts: Sequence[Tensor], axis: int) -> Wait[Tensor]:
        """Start summing, on each rank ``r``, every rank's float32 ``parts[r]``. They differ only along ``axis``."""
        own = parts[self.rank]
        wait = self.exchange(dict(enumerate(parts)), dict.fromkeys(range(self.size), own.shape), own)
        return lambda: reduce(add, wait().values())

    def _start(self, messages: list[Message]) -> Wait[dict[int, Tensor]]:
        """Start contiguous messages, given in the order of their turns. The result is what was received, by peer."""
        return dict


@cache
def turn(source: int, target: int, size: int) -> int:
    """When a message goes, such that no rank has two in one turn. Then sends that block can't deadlock.

    Messages that go equally far form cycles. Those of a cycle alternate between two turns, and the last of an odd
    cycle takes a third.
    """
    shift = (target - source) % size
    cycles = gcd(shift, size)
    length = size // cycles
    seat = source // cycles * pow(shift // cycles, -1, length) % length
    return (shift - 1) * TURNS_PER_SHIFT + (2 if length % 2 and seat == length - 1 else seat % 2)
