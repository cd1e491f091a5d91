"""`explain`: the route that a mask takes through a backend, and what it costs. It needs no device and no Paddle."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._core.checks import check_bool, check_choice, check_int
from .._core.untraced import untraced
from ..masks import FlashMask
from ..masks.flashmask import stored_bytes
from ..masks.intervals import FEW_RUNS
from ..masks.tile_bits import patterned_stretches
from ..masks.tiles import live_stretches
from .registry import DEVICE_OF_BACKEND, load


class ExplainRequest(NamedTuple):
    """The checked arguments of `explain`, as a backend's own ``explain`` gets them. The mask is not empty."""

    backend: str
    mask: FlashMask
    heads: int
    alibi: bool
    dropout: bool
    bias: bool
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class Explanation:
    """The cost of one forward pass over all of a mask's batch rows and heads. Backward takes the same route.

    Attributes:
        backend: The backend's name.
        route: One line for each kind of call.
        calls: Launches of an attention kernel. For ``portable``, the tiles, each of which is several operations.
        computed_pairs: The (row, column) pairs that those calls are asked for, hidden ones included.
        visible_pairs: The mask's own count.
        mask_bytes: The most memory that the mask takes at once on the device. On Ascend it includes a bias,
            dropout's bits, and the scratch in which those are built.
        workspace_bytes: An estimate of the scratch that Ascend's operator asks for in its largest backward launch.
    """

    backend: str
    route: tuple[str, ...]
    calls: int
    computed_pairs: int
    visible_pairs: int
    mask_bytes: int
    workspace_bytes: int = 0

    def __repr__(self) -> str:
        ratio = f" ({self.computed_pairs / self.visible_pairs:.2f} times)" if self.visible_pairs else ""
        workspace = [f"operator's workspace: about {self.workspace_bytes / 2**20:,.0f} MiB"]
        return "\n".join(
            [
                f"{self.backend}: {plural(self.calls, 'call')} a pass",
                *(f"  {line}" for line in self.route),
                f"pairs: {self.visible_pairs:,} visible, {self.computed_pairs:,} computed{ratio}",
                f"mask memory: {self.mask_bytes / 2**20:.1f} MiB",
                *(workspace if self.workspace_bytes else []),
            ]
        )


@untraced
def explain(
    mask: FlashMask,
    backend: str = "ascend",
    *,
    heads: int | None = None,
    alibi: bool = False,
    dropout: bool = False,
    bias: bool = False,
    kv_heads: int | None = None,
    head_dim: int = 128,
) -> Explanation:
    """Say how a backend would compute attention under a mask, without running it.

    Args:
        mask: The mask, of shape ``[batch, heads, queries, keys]``.
        backend: The name of a backend. It need not be able to run on this machine.
        heads: The number of query heads, by default the mask's own. With ALiBi, dropout or a bias, it decides the
            size of Ascend's calls.
        alibi: Whether the call has ALiBi slopes, which change Ascend's route.
        dropout: Whether the call has dropout, which changes Ascend's route.
        bias: Whether the call has a bias that needs no gradient, which changes Ascend's route.
        kv_heads: The number of key heads, by default ``heads``. It serves to estimate Ascend's workspace.
        head_dim: The larger of the key dim and the value dim, which serves the same estimate.

    Returns:
        An explanation to print. Its attributes are ``backend``, ``route`` (one line for each kind of call), ``calls``
        (kernel launches in a pass), ``computed_pairs``, ``visible_pairs``, ``mask_bytes`` (on the device) and
        ``workspace_bytes`` (an estimate of the scratch of Ascend's operator, and 0 for other backends).

    Raises:
        ValueError: If the backend is unknown, or ``heads`` is not a multiple of the mask's head count and of
            ``kv_heads``.

    Example:
        >>> cost = fm.explain(fm.masks.causal_document([3, 5]), "ascend")
        >>> cost.calls, cost.visible_pairs, cost.computed_pairs
        (1, 21, 21)
    """
    if not isinstance(mask, FlashMask):
        raise TypeError(f"mask must be a FlashMask, got {type(mask).__name__}; make one with FlashMask(indices, ...)")
    mask_heads = mask.shape[1]
    query_heads = mask_heads if heads is None else check_int("heads", heads, minimum=1)
    request = ExplainRequest(
        backend=check_choice("backend", backend, DEVICE_OF_BACKEND),
        mask=mask,
        heads=query_heads,
        alibi=check_bool("alibi", alibi),
        dropout=check_bool("dropout", dropout),
        bias=check_bool("bias", bias),
        kv_heads=query_heads if kv_heads is None else check_int("kv_heads", kv_heads, minimum=1),
        head_dim=check_int("head_dim", head_dim, minimum=1),
    )
    if request.heads % mask_heads:
        raise ValueError(f"heads must be a multiple of the mask's {mask_heads}, got {heads}")
    if request.heads % request.kv_heads:
        raise ValueError(f"heads must be a multiple of kv_heads, got {request.heads} and {kv_heads}")
    if not mask.num_queries or not mask.num_keys:
        return Explanation(backend=backend, route=(), calls=0, computed_pairs=0, visible_pairs=0, mask_bytes=0)
    return load(backend, "explain").explain(request)


def explain_tiles(request: ExplainRequest, *, block_m: int, block_n: int, launch_per_tile: bool = False) -> Explanation:
    """Explain a backend that visits every live tile of ``block_m`` queries by ``block_n`` keys."""
    mask = request.mask
    _, column, top, bottom, _ = live_stretches(mask, block_m, block_n)
    tiles = int((bottom - top).sum())
    # The last row and the last column of tiles may be short.
    rows = np.minimum(bottom * block_m, mask.num_queries) - top * block_m
    columns = np.minimum(block_n, mask.num_keys - column * block_n)
    mask_bytes = stored_bytes(mask)
    if mask.max_runs > FEW_RUNS:  # The kernels read the patterns' bits, and a pattern's number for each tile.
        mask_bytes = patterned_stretches(mask, block_m, block_n).bits.nbytes + 4 * tiles
    return Explanation(
        backend=request.backend,
        route=(f"{plural(tiles, 'live tile')} of about {block_m} by {block_n}",),
        calls=tiles if launch_per_tile else 1,
        computed_pairs=int(rows @ columns),
        visible_pairs=mask.visible_pairs,
        mask_bytes=mask_bytes,
    )


def plural(number: int, noun: str) -> str:
    """Return a phrase such as ``"1 call"`` or ``"1,024 calls"``."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
