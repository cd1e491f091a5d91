"""`explain`: the route that a mask takes through a backend, and what it costs. It needs no device and no Paddle."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from .._core.checks import check_bool, check_choice, check_int
from ..masks import FlashMask
from ..masks.positions import whole_positions
from ..masks.tiles import BLOCK, live_stretches
from . import NAMES
from .ascend.planning import Mode, Terms, plan_for

# These backends choose their tiles by the processor, the heads and the head dim, so these sizes are only typical.
_TILES = {"cpu": (24, 24), "triton": (128, 64), "portable": (256, 256)}


@dataclass(frozen=True)
class Explanation:
    """One forward pass over each of a mask's batch rows and heads. A backward pass takes the same route.

    Attributes:
        route: One line for each kind of call.
        calls: Launches of an attention kernel. For ``portable``, the tiles, each of which is several operations.
        computed_pairs: The (row, column) pairs that those calls are asked for, hidden ones included.
        visible_pairs: The mask's own count.
        mask_bytes: The most memory that the mask takes at once on the device.
    """

    backend: str
    route: tuple[str, ...]
    calls: int
    computed_pairs: int
    visible_pairs: int
    mask_bytes: int

    def __repr__(self) -> str:
        ratio = f" ({self.computed_pairs / self.visible_pairs:.2f} times)" if self.visible_pairs else ""
        return "\n".join(
            [
                f"{self.backend}: {_count(self.calls, 'call')} a pass",
                *(f"  {line}" for line in self.route),
                f"pairs: {self.visible_pairs:,} visible, {self.computed_pairs:,} computed{ratio}",
                f"mask memory: {self.mask_bytes / 2**20:.1f} MiB",
            ]
        )


def explain(
    mask: FlashMask, backend: str = "ascend", *, heads: int | None = None, alibi: bool = False, dropout: bool = False
) -> Explanation:
    """How ``backend`` would compute attention under ``mask``. Print the result, or read its attributes.

    ``alibi`` and ``dropout`` change only Ascend's route. With either, the size of its calls depends on the number of
    query ``heads``, which is by default the mask's own.
    """
    if not isinstance(mask, FlashMask):
        raise TypeError(f"mask must be a FlashMask, got {type(mask).__name__}; make one with FlashMask(indices, ...)")
    check_choice("backend", backend, NAMES)
    heads = mask.shape[1] if heads is None else check_int("heads", heads, minimum=1)
    if heads % mask.shape[1]:
        raise ValueError(f"heads must be a multiple of the mask's {mask.shape[1]}, got {heads}")
    terms = Terms(mask.shape[0], heads, alibi=check_bool("alibi", alibi), dropout=check_bool("dropout", dropout))
    if not mask.num_queries or not mask.num_keys:
        return Explanation(backend, (), 0, 0, 0, 0)
    return _on_ascend(mask, terms) if backend == "ascend" else _on_tiles(mask, backend)


def _on_ascend(mask: FlashMask, terms: Terms) -> Explanation:
    plan, route = plan_for(mask, whole_positions(mask), terms), []
    for mode, count in Counter(call.mode for call in plan.calls).items():
        calls = [call for call in plan.calls if call.mode is mode]
        parts = _count(sum(call.sequences for call in calls), "strip" if mode is Mode.DENSE else "sequence")
        pairs = _count(sum(call.computed_pairs for call in calls), "pair")
        bias = ", ALiBi as a bias" if mode is Mode.DENSE and terms.alibi else ""
        route.append(f"{_count(count, f'{mode.label} call')} (sparse mode {mode.value}{bias}): {parts}, {pairs}")
    costs = len(plan.calls), plan.computed_pairs, mask.visible_pairs, plan.mask_bytes
    return Explanation("ascend", tuple(route), *costs)


def _on_tiles(mask: FlashMask, backend: str) -> Explanation:
    height, width = _TILES.get(backend, (BLOCK, BLOCK))
    tiles, pairs = _live_counts(mask, height, width)
    route = (f"{_count(tiles, 'live tile')} of about {height} by {width}",)
    calls = tiles if backend == "portable" else 1
    return Explanation(backend, route, calls, pairs, mask.visible_pairs, mask.starts.nbytes + mask.ends.nbytes)


def _live_counts(mask: FlashMask, height: int, width: int) -> tuple[int, int]:
    """The number of live tiles, and of the pairs in them."""
    _, column, top, bottom, _ = live_stretches(mask, height, width)
    rows = np.minimum(bottom * height, mask.num_queries) - top * height
    return int((bottom - top).sum()), int(rows @ np.minimum(width, mask.num_keys - column * width))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
