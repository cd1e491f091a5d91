"""Paddle's operators, behind the passes that `backends.contract` describes."""

from functools import cache
from typing import NamedTuple

import paddle
from paddle import Tensor

from ..._core.paddle_compat import DType, full, operator_named
from ..._core.slices import narrow, pad
from ..._core.tensors import cast, masked_fill, without_autocast
from ..contract import AttentionParams, Gradients
from .uploads import DeviceMask

_ALIGNMENT = 16
"""The kernel loads this many bytes at a time."""


class KernelPasses(NamedTuple):
    """One version of the kernel on one mask. Of a call's parameters, its passes read only the scale.

    The kernel has one head dim, so narrower values are padded with zeros. Its results have the query's dtype, so
    ``float32_out`` only widens them.
    """

    version: int
    mask: DeviceMask

    @without_autocast
    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, *, float32_out: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the output and the LSE."""
        q, k, v = (_kernel_input(tensor, query) for tensor in (query, key, value))
        indices, causal, block_mask = self.mask
        if self.version == 3:
            out, lse = operator_named("flashmask_attention_v2")(q, k, v, indices, block_mask, params.scale, causal)
        else:
            # The last arguments are the seed, dropout, causal, return_softmax, is_test and rng_name.
            operator = operator_named("flashmask_attention")
            out, _, lse, _ = operator(q, k, v, indices, None, 0.0, causal, False, False, "")
            lse = _plain_lse(lse, query.shape[1])
        return _result(out, value, paddle.float32 if float32_out else query.dtype), lse

    @without_autocast
    def backward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        lse: Tensor,
        grad_out: Tensor,
        params: AttentionParams,
        *,
        float32_out: bool = False,
    ) -> Gradients:
        """Return the gradients. Both versions read an LSE of ``[batch, heads, queries]``, and take ``-inf`` in it."""
        q, k, v, out, grad_out = (_kernel_input(tensor, query) for tensor in (query, key, value, out, grad_out))
        indices, causal, block_mask = self.mask
        if self.version == 3:
            operator = operator_named("flashmask_attention_v2_grad")
            grads = operator(q, k, v, out, lse, indices, block_mask, grad_out, params.scale, causal)
        else:
            operator = operator_named("flashmask_attention_grad")
            grads = operator(q, k, v, indices, out, lse, _no_seed(), grad_out, 0.0, causal)
        grad_query, grad_key, grad_value = grads
        dtype = paddle.float32 if float32_out else query.dtype
        return Gradients(
            query=cast(grad_query, dtype), key=cast(grad_key, dtype), value=_result(grad_value, value, dtype)
        )


def _kernel_input(tensor: Tensor, query: Tensor) -> Tensor:
    """Return a ``[batch, tokens, heads, dim]`` tensor with the query's dtype and dim, at an aligned address.

    Paddle itself copies a tensor that is not contiguous.
    """
    tensor = cast(tensor, query.dtype)
    if tensor.shape[3] < query.shape[3]:
        return pad(tensor, 3, query.shape[3])
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor


def _result(padded: Tensor, value: Tensor, dtype: DType) -> Tensor:
    """Return an output or a value's gradient without the padding of its last axis."""
    if padded.shape[3] > value.shape[3]:
        padded = narrow(padded, 3, slice(0, value.shape[3])).contiguous()
    return cast(padded, dtype)


def _plain_lse(lse: Tensor, queries: int) -> Tensor:
    """Return version 2's LSE as ``[batch, heads, queries]``, with ``-inf`` in place of its ``+inf`` for an empty row.

    Paddle may round the last axis up to 128, but the kernel writes the heads' rows end to end all the same. With two
    heads of three rows, they are the first six entries of head 0, and all the rest is unset.
    """
    batch, heads, length = lse.shape
    if length != queries:
        lse = lse.flatten()[: batch * heads * queries].reshape([batch, heads, queries])
    return masked_fill(lse, paddle.isinf(lse), float("-inf"))


@cache
def _no_seed() -> Tensor:
    """Return a seed and an offset, which version 2's backward pass reads on the host even without dropout."""
    return full([2], 0, paddle.int64, paddle.CPUPlace())
