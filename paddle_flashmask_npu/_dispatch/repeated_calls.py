"""A short way in for the commonest call: CPU tensors, a `FlashMask`, and no option but the scale.

On a few tokens, checking the arguments and describing the call take several times as long as the kernel. Every layer of
a model makes the same call, so the mask remembers what came of them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from .. import backends
from .._core.paddle_compat import DType
from ..backends.contract import AttentionParams
from ..backends.cpu.launch import Launch, Records
from ..backends.cpu.records import KernelMask, kernel_mask
from ..backends.registry import preferred_backend
from ..masks import FlashMask
from ..masks.positions import Positions, whole_positions
from .arguments import BATCHED, Sizes
from .autograd import ForwardResult, Operands, run
from .local import LocalAttention, local_op
from .mask_cache import given_mask
from .prepare import prepare


class _CheckedCall(NamedTuple):
    """It leaves out the mask, which would otherwise hold itself and be freed late."""

    dtype: DType
    scale: float
    launch: Launch
    records: Records
    kernel_mask: KernelMask
    """It keeps alive what the records point to."""


def attend_again(query: Any, key: Any, value: Any, mask: FlashMask, causal: Any, softmax_scale: Any) -> Tensor | None:
    """Return the output of such a call, or None if it must take the ordinary way."""
    if type(causal) is not bool or not (softmax_scale is None or type(softmax_scale) is float):
        return None
    for tensor in (query, key, value):
        if not (isinstance(tensor, Tensor) and tensor.is_dense() and tensor.place.is_cpu_place()):
            return None

    call = (*query.shape, None, *key.shape, None, *value.shape, causal, softmax_scale, preferred_backend())
    checked = mask.derived(call, lambda: _check(query, key, value, mask, causal, softmax_scale))
    # Hashing a dtype is slow, so it is compared here.
    if checked is None or not (checked.dtype is query.dtype is key.dtype is value.dtype):
        return None
    if (query.stop_gradient and key.stop_gradient and value.stop_gradient) or not paddle.is_grad_enabled():
        return checked.launch.output(query, key, value, checked.records)
    return run(_RepeatedAttention(checked, mask), Operands(query, key, value))[0]


class _RepeatedAttention:
    """The op of a checked call. Only its backward pass, which may never run, has to describe the call anew."""

    __slots__ = ("_checked", "_mask")

    def __init__(self, checked: _CheckedCall, mask: FlashMask) -> None:
        self._checked = checked
        self._mask = mask

    def forward(self, operands: Operands, *, for_backward: bool) -> ForwardResult:
        query, key, value, _, _ = operands
        out, lse = self._checked.launch.forward(query, key, value, self._checked.records)
        return ForwardResult(out, lse, (query, key, value, out, lse))

    def backward(self, saved: Sequence[Any], grad_out: Tensor) -> Operands:
        query, key, value, out, lse = saved
        params = AttentionParams(self._mask, whole_positions(self._mask), self._checked.scale)
        grads = backends.load("cpu").backward(query, key, value, out, lse, grad_out, params)
        return Operands(query=grads.query, key=grads.key, value=grads.value)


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
    described = kernel_mask(params, by_keys=False)
    return _CheckedCall(
        dtype=query.dtype,
        scale=params.scale,
        launch=Launch("flashmask_forward", query, value, params.scale, described.pairs_per_head),
        records=(described.runs, described.table, None),
        kernel_mask=described,
    )
