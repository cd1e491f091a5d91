"""One forward pass's mask, on its way down a model, and the attention that it ends in."""

from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from .._core.arrays import Ints
from .._dispatch.arguments import BATCHED, Sizes
from .._dispatch.local import attend
from .._dispatch.mask_cache import given_mask
from .._dispatch.prepare import prepare
from ..masks import FlashMask
from ..masks.positions import Positions, whole_positions


@dataclass(kw_only=True)
class LayerSettings:
    """What one attention layer keeps from its model's config.

    Attributes:
        number: The layer's index in its decoder.
        backend: The backend that the model was enabled with.
        window_size: How many earlier tokens each token sees, in a sliding layer.
        alibi_slopes: The ``[heads]`` slopes of this rank's heads, in a model with ALiBi.
        tensor_parallel_rank: Which share of the heads this rank has. The dropout pattern depends on it.
    """

    number: int
    backend: str | None
    window_size: int | None = None
    alibi_slopes: Tensor | None = None
    tensor_parallel_rank: int = 0


class ForwardPass:
    """Takes the place of ``attn_mask_startend_row_indices`` among a decoder's arguments.

    The models hand that argument to each layer unread, and recompute keeps it for backward. So every layer shares one
    mask, and several passes can be under way at once.

    A few models slice or copy the indices on the way, or write a window into them token by token. To those, a pass
    looks like indices of no tokens, so there is nothing to change. The layer's window is applied in `attention`.

    Attributes:
        mask: The mask over all of the pass's tokens, before any layer's window.
        position_count: The largest position plus one, where the pass needs its own rotary table.
        branch_positions: The ``[batch or 1, length]`` position ids, where answers share a prompt. A window then counts
            in these, so that one answer does not push the prompt out of the next one's view.
        served: The numbers of the layers that have used the mask.
    """

    shape = (0, 0, 0, 1)
    ndim = 4
    dtype = paddle.int32
    __iter__ = None  # Or Python would take __getitem__ for an endless sequence.

    def __init__(
        self, mask: FlashMask, *, position_count: int | None = None, branch_positions: Ints | None = None
    ) -> None:
        self.mask = mask
        self.position_count = position_count
        self.branch_positions = branch_positions
        self.served: set[int] = set()
        self._windowed_masks: dict[int | None, FlashMask] = {None: mask}

    def __getitem__(self, index: object) -> "ForwardPass":
        return self

    def clone(self) -> "ForwardPass":
        """Return this pass, which needs no copy."""
        return self

    def windowed_mask(self, window_size: int | None) -> FlashMask:
        """Return the mask of the layers with this window. They all get the same object, and so share its tiles."""
        if window_size not in self._windowed_masks:
            self._windowed_masks[window_size] = self.mask.with_window(window_size, positions=self.branch_positions)
        return self._windowed_masks[window_size]

    def attention(
        self,
        layer: LayerSettings,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        dropout: float = 0.0,
        scale: float | None = None,
        softcap: float | None = None,
        sink: Tensor | None = None,
    ) -> Tensor:
        """Return one layer's attention under this pass's mask. All tensors are ``[batch, length, heads, dim]``."""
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
        return attend(operands, params, layer.backend, needs_lse=False)[0]

    def _layer_mask(self, layer: LayerSettings, keys: int) -> FlashMask:
        """Return the mask of a layer that has ``keys`` keys, cached ones included."""
        mask = self.windowed_mask(layer.window_size)
        if layer.window_size is None or keys >= mask.num_keys:
            return mask
        # A sliding layer's cache has let go of its oldest keys.
        return mask.derived(("newest keys", keys), lambda: mask.slice(columns=slice(-keys, None)))


class CachedBranchesPass(ForwardPass):
    """A cached pass in which new tokens skip earlier ones, as where several answers go on from one prompt.

    The cached tokens' positions are not known. But a token sees just those that come before it in its own answer, so a
    window counts the keys that it sees: of ``p p a a b``, with a window of 2, the ``b`` keeps ``p p`` and itself.
    """

    def windowed_mask(self, window_size: int | None) -> FlashMask:
        if window_size is not None and window_size not in self._windowed_masks:
            visible = self.mask.to_dense()
            keys_from_here_on = np.cumsum(visible[..., ::-1], axis=-1, dtype=np.int32)[..., ::-1]
            self._windowed_masks[window_size] = FlashMask.from_dense(visible & (keys_from_here_on <= window_size + 1))
        return self._windowed_masks[window_size]

    def _layer_mask(self, layer: LayerSettings, keys: int) -> FlashMask:
        mask = super()._layer_mask(layer, keys)
        if mask.visible_pairs != self.windowed_mask(layer.window_size).visible_pairs:
            raise ValueError(
                "a sliding layer's cache has let go of keys that are still in an answer's window, as other answers "
                "took their room; pass a cache that keeps every key, such as DynamicCache() without a config"
            )
        return mask


class PrefixedPass(ForwardPass):
    """A pass over packed documents that all see one prefix, as in prefix tuning."""

    def _layer_mask(self, layer: LayerSettings, keys: int) -> FlashMask:
        if layer.window_size is not None or layer.alibi_slopes is not None:
            raise ValueError(
                "a sliding window or ALiBi would count earlier documents in the distance to the prefix; "
                "give this prefix-tuned model padded batches"
            )
        return self.mask


def check_length(received: int, expected: int) -> None:
    """Raise a ValueError if a model has cut the batch's rows to another length on the way to attention."""
    if received != expected:
        raise ValueError(
            f"attention got rows of {received} tokens where the batch has {expected}. With sequence_parallel, a model "
            "cuts its tokens into rows of config.seq_length or config.max_sequence_length: pad every row to that length"
        )
