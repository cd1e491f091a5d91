"""One forward pass's mask, on its way down a model, and the attention that it ends in."""

from dataclasses import dataclass
from typing import Any

from paddle import Tensor

from .._core.arrays import Ints
from .._dispatch.arguments import BATCHED, Sizes
from .._dispatch.local import attend
from .._dispatch.mask_cache import given_mask
from .._dispatch.prepare import prepare
from ..masks import FlashMask
from ..masks.positions import Positions, whole_positions


@dataclass
class LayerTerms:
    """What one attention layer keeps from its model's config."""

    number: int
    backend: str | None
    window_size: int | None = None
    alibi_slopes: Tensor | None = None
    tensor_parallel_rank: int = 0


class ForwardPass:
    """Takes the place of ``attn_mask_startend_row_indices`` among a decoder's arguments.

    The models hand that argument to each layer unread, and recompute keeps it for backward. So every layer shares one
    mask, and several passes can be under way at once.

    Attributes:
        mask: Over all of the pass's tokens, before any layer's window.
        position_count: The largest position plus one, where the pass needs its own rotary table.
        branch_positions: The ``[batch or 1, length]`` position ids, where answers share a prompt. A window then counts
            in these, so that one answer does not push the prompt out of the next one's view.
        served: The numbers of the layers that have used the mask.
    """

    def __init__(
        self, mask: FlashMask, *, position_count: int | None = None, branch_positions: Ints | None = None
    ) -> None:
        self.mask, self.position_count = mask, position_count
        self.branch_positions = branch_positions
        self.served: set[int] = set()
        self._windowed_masks: dict[int | None, FlashMask] = {None: mask}

    def windowed_mask(self, window_size: int | None) -> FlashMask:
        """Return the mask of the layers with this window. They all get the same object, and so share its tiles."""
        if window_size not in self._windowed_masks:
            self._windowed_masks[window_size] = self.mask.with_window(window_size, positions=self.branch_positions)
        return self._windowed_masks[window_size]

    def attention(
        self,
        layer: LayerTerms,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        dropout: float = 0.0,
        scale: float | None = None,
        softcap: float | None = None,
        sink: Tensor | None = None,
    ) -> Tensor:
        """``[batch, length, heads, dim]``, in and out."""
        self.served.add(layer.number)

        def find_mask(sizes: Sizes) -> tuple[FlashMask, Positions]:
            check_length(sizes.queries, self.mask.num_queries)
            mask = given_mask(self._layer_mask(layer, sizes.keys), False, None, sizes.queries, sizes.keys)
            return mask, whole_positions(mask)

        operands, params = prepare(
            query,
            key,
            value,
            BATCHED,
            find_mask,
            softmax_scale=scale,
            softcap=softcap,
            alibi_slopes=layer.alibi_slopes,
            sink=sink,
            dropout=dropout,
            first_head=layer.tensor_parallel_rank * query.shape[2],
        )
        return attend(operands, params, layer.backend)[0]

    def _layer_mask(self, layer: LayerTerms, keys: int) -> FlashMask:
        mask = self.windowed_mask(layer.window_size)
        if layer.window_size is None or keys >= mask.num_keys:
            return mask
        # A sliding layer's cache has let go of its oldest keys.
        return mask.derived(("newest keys", keys), lambda: mask.slice(columns=slice(-keys, None)))


def check_length(received: Any, expected: int) -> None:
    if received != expected:
        raise ValueError(
            f"attention got rows of {received} tokens where the batch has {expected}. With sequence_parallel, a model "
            "cuts its tokens into rows of config.seq_length or config.max_sequence_length: pad every row to that length"
        )
