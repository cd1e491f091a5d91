"""A call's indices and block mask on the GPU. Each is uploaded once, and the host doesn't wait for it."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from ..._core.cache import LruCache
from ..._core.paddle_compat import Place, current_cuda_stream
from ..._core.tensors import device_name, queue_upload
from ..contract import AttentionParams
from .indices import NO_INDICES, indices_of

_block_masks = LruCache(16)
"""A block mask can change at every step, so the last few are found by their contents."""


class DeviceMask(NamedTuple):
    """The kernel's arguments that say who sees whom. Both tensors are int32, with the key's batch size."""

    indices: Tensor
    """``[batch, mask heads, keys, n]``."""
    causal: bool
    block_mask: Tensor | None = None
    """``[batch, mask heads, row blocks, column blocks]``."""


def device_mask(params: AttentionParams, batch: int, place: Place) -> DeviceMask:
    """Return the mask and the block mask of a call with ``batch`` rows."""
    indices = indices_of(params.mask)
    if indices is None:
        raise ValueError(f"Paddle's kernel can't run this call: {NO_INDICES}")
    blocks = params.block_mask
    heads = math.lcm(params.mask.shape[1], 1 if blocks is None else blocks.shape[1])

    def upload(array: NDArray[np.generic]) -> Tensor:
        repeated = array.repeat(batch // array.shape[0], axis=0).repeat(heads // array.shape[1], axis=1)
        return queue_upload(repeated.astype(np.int32, copy=False), place)

    # An upload is only sure to have arrived on the stream that copied it.
    key = ("paddle", device_name(place), current_cuda_stream(place), batch, heads)
    on_device = DeviceMask(indices=params.mask.derived(key, lambda: upload(indices.array)), causal=indices.causal)
    if blocks is None:
        return on_device
    return on_device._replace(
        block_mask=_block_masks.get((key, blocks.shape, blocks.tobytes()), lambda: upload(blocks))
    )
