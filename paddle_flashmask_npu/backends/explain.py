"""`explain`: the route that a mask takes through a backend, and what it costs. It needs no device and no Paddle."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.arrays import Ints
from .._core.checks import check_bool, check_choice, check_int
from .._core.untraced import untraced
from ..masks import FlashMask
from ..masks.flashmask import stored_bytes
from ..masks.intervals import FEW_RUNS
from ..masks.positions import whole_positions
from ..masks.tile_bits import WHOLE_TILE, patterned_stretches
from ..masks.tiles import (
    BLOCK,
    as_stretches,
    block_mask_array,
    block_mask_tiles,
    common_planes,
    live_stretches,
    live_tiles,
    tiles_of,
)
from .registry import DEVICE_OF_BACKEND, load

_BITS_IN_BYTE = np.array([byte.bit_count() for byte in range(256)], np.uint8)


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
    block_mask: NDArray[np.bool_] | None

    def count_visible_pairs(self) -> int:
        """Return the pairs that the mask shows and the block mask keeps, over the batch rows and heads of both."""
        mask = self.mask
        if self.block_mask is None:
            return mask.visible_pairs
        stretches = patterned_stretches(mask, BLOCK, BLOCK)
        tiles, stretch_of_tile = tiles_of(as_stretches(stretches), mask.shape, self.block_mask.astype(np.int8))
        pattern = stretches.pattern[stretch_of_tile]
        is_whole = pattern == WHOLE_TILE
        whole = tiles.take(is_whole)
        pairs_of_pattern = _BITS_IN_BYTE[np.ascontiguousarray(stretches.bits).view(np.uint8)].sum(axis=(1, 2))
        in_whole_tiles = _pairs_in_tiles(mask, whole.column, whole.row, whole.row + 1, BLOCK, BLOCK)
        return in_whole_tiles + int(pairs_of_pattern[pattern[~is_whole]].sum())


@dataclass(frozen=True)
class Explanation:
    """The cost of one forward pass over all of a mask's batch rows and heads. Backward takes the same route.

    Attributes:
        backend: The backend's name.
        route: One line for each kind of call.
        calls: Launches of an attention kernel. For ``portable``, the tiles, each of which is several operations.
        computed_pairs: The (row, column) pairs that those calls are asked for, hidden ones included.
        visible_pairs: The pairs that the mask shows, less those that a block mask hides.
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
    block_mask: ArrayLike | None = None,
) -> Explanation:
    """Say how a backend would compute attention under a mask, without running it.

    Args:
        mask: The mask, of shape ``[batch, heads, queries, keys]``.
        backend: The name of a backend. It need not be able to run on this machine.
        heads: The number of query heads, by default the fewest that the masks allow. With ALiBi, dropout or a bias, it
            decides the size of Ascend's calls.
        alibi: Whether the call has ALiBi slopes, which change Ascend's route.
        dropout: Whether the call has dropout, which changes Ascend's route.
        bias: Whether the call has a bias that needs no gradient, which changes Ascend's route.
        kv_heads: The number of key heads, by default ``heads``. It serves to estimate Ascend's workspace.
        head_dim: The larger of the key dim and the value dim, which serves the same estimate.
        block_mask: The call's ``[batch, heads, ceil(queries / 128), ceil(keys / 128)]`` block mask; 0 hides a block.

    Returns:
        An explanation to print. Its attributes are ``backend``, ``route`` (one line for each kind of call), ``calls``
        (kernel launches in a pass), ``computed_pairs``, ``visible_pairs``, ``mask_bytes`` (on the device) and
        ``workspace_bytes`` (an estimate of the scratch of Ascend's operator, and 0 for other backends). If the backend
        refuses these options, it explains the backend that serves in its place, and its route says why.

    Raises:
        ValueError: If the backend is unknown, the block mask doesn't fit the mask, or ``heads`` is not a multiple of
            each mask's head count and of ``kv_heads``.

    Example:
        >>> cost = fm.explain(fm.masks.causal_document([3, 5]), "ascend")
        >>> cost.calls, cost.visible_pairs, cost.computed_pairs
        (1, 21, 21)
    """
    if not isinstance(mask, FlashMask):
        raise TypeError(f"mask must be a FlashMask, got {type(mask).__name__}; make one with FlashMask(indices, ...)")
    blocks = None if block_mask is None else _checked_block_mask(block_mask, mask)
    _, mask_heads = common_planes(mask.shape, blocks)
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
        block_mask=blocks,
    )
    if request.heads % mask_heads:
        raise ValueError(f"heads must be a multiple of the mask's {mask_heads}, got {heads}")
    if request.heads % request.kv_heads:
        raise ValueError(f"heads must be a multiple of kv_heads, got {request.heads} and {kv_heads}")
    if not mask.num_queries or not mask.num_keys:
        return Explanation(backend=backend, route=(), calls=0, computed_pairs=0, visible_pairs=0, mask_bytes=0)
    return load(backend, "explain").explain(request)


def _checked_block_mask(block_mask: ArrayLike, mask: FlashMask) -> NDArray[np.bool_]:
    """Return the block mask as booleans, after checking that one call could have both it and the mask."""
    blocks = block_mask_array(block_mask, mask.num_queries, mask.num_keys)
    if 0 in blocks.shape[:2] or len({1, blocks.shape[0], mask.shape[0]}) > 2:
        raise ValueError(
            f"block_mask must have a batch size of 1 or the mask's {mask.shape[0]}, and at least one head, "
            f"got shape {list(blocks.shape)}"
        )
    return blocks


def explain_fallback(request: ExplainRequest, backend: str, reason: str) -> Explanation:
    """Explain the backend that serves in place of the requested one, which refuses the call for ``reason``."""
    instead = load(backend, "explain").explain(request._replace(backend=backend))
    return replace(instead, route=(f"in place of the {request.backend} backend, as {reason}", *instead.route))


def explain_tiles(request: ExplainRequest, *, block_m: int, block_n: int, launch_per_tile: bool = False) -> Explanation:
    """Explain a backend that visits every live tile of ``block_m`` queries by ``block_n`` keys."""
    mask = request.mask
    mask_bytes = stored_bytes(mask)
    if request.block_mask is None:
        _, column, top, bottom, _ = live_stretches(mask, block_m, block_n)
    else:
        positions = whole_positions(mask)
        kept = block_mask_tiles(request.block_mask, positions.rows, positions.columns, block_m, block_n)
        _, _, top, column, _ = live_tiles(mask, block_m, block_n, kept)
        bottom = top + 1
    tiles = int((bottom - top).sum())
    if mask.max_runs > FEW_RUNS:  # The kernels read the patterns' bits, and a pattern's number for each tile.
        mask_bytes = patterned_stretches(mask, block_m, block_n).bits.nbytes + 4 * tiles
    if request.block_mask is not None:
        mask_bytes += 4 * request.block_mask.size
    return Explanation(
        backend=request.backend,
        route=(f"{plural(tiles, 'live tile')} of about {block_m} by {block_n}",),
        calls=tiles if launch_per_tile else 1,
        computed_pairs=_pairs_in_tiles(mask, column, top, bottom, block_m, block_n),
        visible_pairs=request.count_visible_pairs(),
        mask_bytes=mask_bytes,
    )


def _pairs_in_tiles(mask: FlashMask, column: Ints, top: Ints, bottom: Ints, block_m: int, block_n: int) -> int:
    """Return the pairs in the tiles from ``top`` up to ``bottom`` of each ``column``, all counted in tiles."""
    # The last row and the last column of tiles may be short.
    rows = np.minimum(bottom * block_m, mask.num_queries) - top * block_m
    columns = np.minimum(block_n, mask.num_keys - column * block_n)
    return int(rows.astype(np.int64) @ columns)


def plural(number: int, noun: str) -> str:
    """Return a phrase such as ``"1 call"`` or ``"1,024 calls"``."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
