"""A short way in for the commonest call: CPU tensors, a `FlashMask`, and no option but the scale.

On a few tokens, checking the arguments and choosing a backend take as long as the kernel. Every layer of a model makes
the same call, so the mask remembers what came of them.
"""

from functools import partial
from typing import Any, NamedTuple

from paddle import Tensor

from .. import backends
from .._core.paddle_compat import DType
from ..backends.contract import AttentionParams, Backend
from ..backends.registry import preferred_backend
from ..masks import FlashMask
from ..masks.positions import Positions, whole_positions
from .arguments import BATCHED, Sizes
from .autograd import Operands, run
from .local import LocalAttention, local_op
from .mask_cache import given_mask
from .prepare import prepare


class _CheckedCall(NamedTuple):
    """It leaves out the mask, which would otherwise hold itself and be freed late."""

    dtype: DType
    backend: Backend
    positions: Positions
    scale: float


def attend_again(query: Any, key: Any, value: Any, mask: FlashMask, causal: Any, softmax_scale: Any) -> Tensor | None:
    """Return the output of such a call, or None if it must take the ordinary way."""
    if type(causal) is not bool or not (softmax_scale is None or type(softmax_scale) is float):
        return None
    for tensor in (query, key, value):
        if not (isinstance(tensor, Tensor) and tensor.is_dense() and tensor.place.is_cpu_place()):
            return None

    shapes = (tuple(query.shape), tuple(key.shape), tuple(value.shape))
    call = (shapes, causal, softmax_scale, preferred_backend())
    checked = mask.derived(call, partial(_check, query, key, value, mask, causal, softmax_scale))
    # Hashing a dtype is slow, so it is compared here.
    if checked is None or not (checked.dtype is query.dtype is key.dtype is value.dtype):
        return None
    params = AttentionParams(mask, checked.positions, checked.scale)
    return run(LocalAttention(checked.backend, params), Operands(query, key, value))[0]


def _check(
    query: Tensor, key: Tensor, value: Tensor, mask: FlashMask, causal: bool, softmax_scale: float | None
) -> _CheckedCall | None:
    """Check the call as the ordinary way does. Return None unless the cpu backend takes it."""

    def find_mask(sizes: Sizes) -> tuple[FlashMask, Positions]:
        return given_mask(mask, causal, None, sizes.queries, sizes.keys), whole_positions(mask)

    operands, params = prepare(query, key, value, BATCHED, find_mask, softmax_scale=softmax_scale)
    op = local_op(operands, params, None)
    if not isinstance(op, LocalAttention) or op.backend is not backends.load("cpu"):
        return None
    return _CheckedCall(dtype=query.dtype, backend=op.backend, positions=params.positions, scale=params.scale)
