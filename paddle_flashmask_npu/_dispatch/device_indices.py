"""A short way in for the commonest call on a GPU: Paddle's indices as a tensor, and no option but the scale.

The ordinary way reads the indices in every layer, and each read waits for the GPU. Here they are read once, only to
check them, and Paddle's kernel gets the tensor's own values. So a change in place that leaves no trace still counts.
"""

from typing import Any, NamedTuple, cast

import paddle
from paddle import Tensor

from .. import backends
from .._core.cache import LruCache
from .._core.paddle_compat import inplace_version, same_place
from .._core.tensors import device_name, device_type
from ..backends.contract import Backend
from ..backends.paddle_kernel.backend import checked_passes
from ..backends.paddle_kernel.indices import are_in_order
from ..backends.paddle_kernel.uploads import DeviceMask
from ..masks import FlashMask
from ..masks.positions import Positions, whole_positions
from .arguments import BATCHED, Sizes
from .autograd import run
from .local import LocalAttention, local_op
from .mask_cache import given_mask
from .prepare import prepare

_read_indices = LruCache(8)


class _ReadIndices(NamedTuple):
    tensor: Tensor
    """Holding it keeps other tensors from taking its address."""
    mask: FlashMask
    in_order: bool


def attend_on_indices(
    query: Any, key: Any, value: Any, indices: Tensor, causal: Any, softmax_scale: Any
) -> Tensor | None:
    """Return the output of such a call, or None if it must take the ordinary way."""
    if type(causal) is not bool or not _suit_the_kernel(indices, query, key, causal):
        return None
    queries = query.shape[1]

    def read() -> _ReadIndices:
        array = indices.numpy()
        mask = given_mask(array, causal, None, queries, key.shape[1])
        return _ReadIndices(tensor=indices, mask=mask, in_order=are_in_order(array))

    memory = (device_name(indices.place), indices.data_ptr(), tuple(indices.shape), inplace_version(indices))
    known = _read_indices.get((memory, causal, queries), read)

    def find_mask(sizes: Sizes) -> tuple[FlashMask, Positions]:
        return known.mask, whole_positions(known.mask)

    if not known.in_order:
        return None
    operands, params = prepare(query, key, value, BATCHED, find_mask, softmax_scale=softmax_scale)
    op = local_op(operands, params, None)
    if not isinstance(op, LocalAttention) or op.backend is not backends.load("paddle"):
        return None
    # The copy is for the backward pass, before which the caller may fill the tensor again.
    passes = checked_passes(operands.query, DeviceMask(indices=indices.clone(), causal=causal))
    return run(LocalAttention(cast(Backend, passes), params), operands)[0]


def _suit_the_kernel(indices: Tensor, query: Any, key: Any, causal: bool) -> bool:
    """Say whether the indices are on the query's GPU, in the form that Paddle's kernel reads."""
    if device_type(indices) != backends.DEVICE_OF_BACKEND["paddle"]:
        return False
    for tensor in (indices, query, key):
        if not (isinstance(tensor, Tensor) and tensor.is_dense() and tensor.ndim == 4 and 0 not in tensor.shape):
            return False
    batch, _, keys, _ = indices.shape
    fits_the_key = [batch, keys] == list(key.shape[:2])
    # Version 2 draws the causal diagonal from the top-left corner.
    same_diagonal = not causal or query.shape[1] == keys
    return indices.dtype == paddle.int32 and same_place(indices.place, query.place) and fits_the_key and same_diagonal
