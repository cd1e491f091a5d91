"""Carrying keys or values out along a plan's steps, and their gradients home. Tokens lie along axis 1."""

from collections.abc import Iterator

from paddle import Tensor

from ..._core.slices import join, resized, split, zeros
from ..._core.tensors import add
from ..transport import Transport, Wait
from .itinerary import Itinerary, Leg


def deliveries(transport: Transport, route: Itinerary, own: Tensor) -> Iterator[Tensor | None]:
    """Yields ``own``, then the keys of each leg's block, or None. The next leg travels while the caller computes."""
    arrived: dict[int, Tensor] = {}
    at_hand: Tensor | None = own
    for leg in route.legs:
        wait = _send_out(transport, route, leg, own, arrived)
        yield at_hand
        received = wait()
        arrived = {hop.owner: received[route.peer(hop.source)] for hop in leg.receives}
        at_hand = None if leg.block is None else leg.block.at_hand.take(join(list(arrived.values()), 1), 1)
    yield at_hand


def _send_out(
    transport: Transport, route: Itinerary, leg: Leg, own: Tensor, arrived: dict[int, Tensor]
) -> Wait[dict[int, Tensor]]:
    if route.strategy.algorithm == "allgather":
        wait = transport.all_gather(own, 1, route.sizes)
        return lambda: dict(enumerate(wait()))
    outgoing = {
        route.peer(hop.target): leg.own_keys[hop.target].take(own, 1) if hop.owner == route.team else arrived[hop.owner]
        for hop in leg.sends
    }
    incoming = {route.peer(hop.source): resized(own, 1, hop.keys.size) for hop in leg.receives}
    return transport.exchange(outgoing, incoming, own)


class GradientCourier:
    """Sums the float32 gradients of this team's keys or values. They travel one step behind the computing."""

    def __init__(self, transport: Transport, route: Itinerary, own_gradient: Tensor) -> None:
        self._transport, self._route, self._total = transport, route, own_gradient
        self._collect: Wait[dict[int, Tensor]] = dict

    def send(self, leg: Leg, gradient: Tensor | None) -> None:
        """Pass on the gradient of a leg's block, with what earlier holders of the same keys have added up."""
        carried = self._collect()
        sizes = [hop.keys.size for hop in leg.receives]
        if leg.block is None or gradient is None:
            whole = zeros(self._total, 1, sum(sizes))
        else:
            whole = leg.block.at_hand.spread(gradient, 1)
        outgoing = {
            self._route.peer(hop.gradient_target): add(part, carried[hop.owner]) if hop.owner in carried else part
            for hop, part in zip(leg.receives, split(whole, 1, sizes), strict=True)
        }
        if self._route.strategy.algorithm == "allgather":
            self._collect = self._reduce_scatter(outgoing)
        else:
            self._collect = self._exchange(leg, outgoing)

    def total(self) -> Tensor:
        self._collect()
        del self._collect  # It refers to this courier, whose tensors would then wait for the cycle collector.
        return self._total

    def _exchange(self, leg: Leg, outgoing: dict[int, Tensor]) -> Wait[dict[int, Tensor]]:
        route = self._route
        incoming = {route.peer(hop.target): resized(self._total, 1, hop.keys.size) for hop in leg.returns}
        wait = self._transport.exchange(outgoing, incoming, self._total)

        def collect() -> dict[int, Tensor]:
            received, carried = wait(), {}
            for hop in leg.returns:
                part = received[route.peer(hop.target)]
                if hop.owner == route.team:
                    self._total = add(self._total, leg.own_keys[hop.target].spread(part, 1))
                else:
                    carried[hop.owner] = part
            return carried

        return collect

    def _reduce_scatter(self, outgoing: dict[int, Tensor]) -> Wait[dict[int, Tensor]]:
        # Ranks without tokens are owed nothing, and this rank's own part takes part in the sum.
        parts = dict.fromkeys(range(self._transport.size), zeros(self._total, 1, 0)) | outgoing
        wait = self._transport.reduce_scatter(list((parts | {self._transport.rank: self._total}).values()), 1)

        def collect() -> dict[int, Tensor]:
            self._total = wait()
            return {}

        return collect
