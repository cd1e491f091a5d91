"""What Paddle's attention operators compute. Each function takes its operator's inputs, then its attributes.

Tensors are ``[batch, length, heads, dim]``, and an LSE is ``[batch, heads, queries]``. Paddle records the gradients
itself, so the forward and the backward kernel each describe the call anew, and run one pass of the local op.
"""

import threading
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ..._core.paddle_compat import full
from ..._core.tensors import cast, keep_where, on_device, place_of
from ...backends.contract import AttentionParams
from ...masks import FlashMask
from ...masks.positions import Positions, whole_positions
from ...masks.windows import Window
from ..arguments import BATCHED, Sizes
from ..autograd import Operands
from ..local import local_op
from ..mask_cache import given_mask
from ..prepare import prepare
from .host_copies import host_values, with_host_copy

ThreeGradients = tuple[Tensor, Tensor, Tensor]

_NOT_TRAINING = [-(2**63), -(2**63)]
"""The seed and offset that say that dropout was off. A backward kernel gets the probability, but not ``is_test``."""

_zero_seed_was_used = threading.Event()
"""Set once a forward pass drops weights with a seed and an offset of 0. See `_dropout_options`."""


def flashmask_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    indices: Tensor | None,
    fixed_seed_offset: Tensor | None,
    dropout: float,
    causal: bool,
    return_softmax: bool,
    is_test: bool,
    rng_name: str,
    bias: Tensor | None = None,
) -> tuple[Tensor, None, Tensor, Tensor]:
    """Return the output, no softmax, the LSE, and the seed and offset that the backward kernel will get."""
    if return_softmax:
        raise ValueError("return_softmax must be False, as no queries-by-keys array is built; ask for the LSE instead")
    operands, params = _describe(
        query,
        key,
        value,
        indices,
        causal,
        bias=bias,
        dropout=dropout,
        training=not is_test,
        fixed_seed_offset=fixed_seed_offset,
        rng_name=rng_name,
    )
    out, lse = _forward(operands, params)
    if not dropout:
        return out, None, lse, on_device(np.zeros(2, np.int64), place_of(query))
    pair = _NOT_TRAINING if params.dropout is None else [params.dropout.seed, params.dropout.offset]
    if pair == [0, 0]:
        _zero_seed_was_used.set()
    return out, None, lse, with_host_copy(np.array(pair, np.int64), place_of(query))


def flashmask_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    indices: Tensor,
    out: Tensor,
    lse: Tensor,
    seed_offset: Tensor,
    grad_out: Tensor | None,
    dropout: float,
    causal: bool,
) -> ThreeGradients:
    operands, params = _describe(query, key, value, indices, causal, **_dropout_options(dropout, seed_offset))
    return _backward(operands, params, out, lse, grad_out)


def flashmask_attention_v2(
    query: Tensor, key: Tensor, value: Tensor, indices: Tensor, block_mask: Tensor | None, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    blocks = None if block_mask is None else host_values(block_mask)
    return _forward(*_describe(query, key, value, indices, causal, block_mask=blocks, softmax_scale=scale))


def flashmask_attention_v2_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    indices: Tensor,
    block_mask: Tensor | None,
    grad_out: Tensor | None,
    scale: float,
    causal: bool,
) -> ThreeGradients:
    blocks = None if block_mask is None else host_values(block_mask)
    operands, params = _describe(query, key, value, indices, causal, block_mask=blocks, softmax_scale=scale)
    return _backward(operands, params, out, lse, grad_out)


def flash_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    fixed_seed_offset: Tensor | None,
    attn_mask: Tensor | None,
    dropout: float,
    causal: bool,
    return_softmax: bool,
    is_test: bool,
    rng_name: str,
) -> tuple[Tensor, None, Tensor, Tensor]:
    bias = _as_bias(attn_mask)
    return flashmask_attention(
        query, key, value, None, fixed_seed_offset, dropout, causal, return_softmax, is_test, rng_name, bias
    )


def flash_attn_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    seed_offset: Tensor,
    attn_mask: Tensor | None,
    grad_out: Tensor | None,
    dropout: float,
    causal: bool,
) -> ThreeGradients:
    options = _dropout_options(dropout, seed_offset)
    operands, params = _describe(query, key, value, None, causal, bias=_as_bias(attn_mask), **options)
    return _backward(operands, params, out, lse, grad_out)


def flash_attn_v3(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_for_values: Tensor | None,
    query_descale: Tensor | None,
    key_descale: Tensor | None,
    value_descale: Tensor | None,
    scale: float,
    causal: bool,
    window_left: int,
    window_right: int,
    softcap: float,
    *_gpu_tuning: int,
) -> tuple[Tensor, Tensor]:
    if any(tensor is not None for tensor in (query_for_values, query_descale, key_descale, value_descale)):
        raise ValueError("q_v, q_descale, k_descale and v_descale must be None; only Paddle's GPU kernel takes them")
    window = _window(window_left, window_right)
    return _forward(*_describe(query, key, value, None, causal, window, softmax_scale=scale, softcap=softcap or None))


def flash_attn_v3_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor | None,
    scale: float,
    causal: bool,
    window_left: int,
    window_right: int,
    softcap: float,
    *_gpu_tuning: int,
) -> ThreeGradients:
    window = _window(window_left, window_right)
    operands, params = _describe(query, key, value, None, causal, window, softmax_scale=scale, softcap=softcap or None)
    return _backward(operands, params, out, lse, grad_out)


def _describe(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    indices: Tensor | None,
    causal: bool,
    window: Window | None = None,
    **options: Any,
) -> tuple[Operands, AttentionParams]:
    """Check a call and find its mask. The options are those of `prepare`."""

    def find_mask(sizes: Sizes) -> tuple[FlashMask, Positions]:
        host_indices = None if indices is None else host_values(indices)
        mask = given_mask(host_indices, causal, window, sizes.queries, sizes.keys)
        return mask, whole_positions(mask)

    return prepare(query, key, value, BATCHED, find_mask, **options)


def _forward(operands: Operands, params: AttentionParams) -> tuple[Tensor, Tensor]:
    result = local_op(operands, params, None).forward(operands, for_backward=False)
    return result.out, result.lse


def _backward(
    operands: Operands, params: AttentionParams, out: Tensor, lse: Tensor, grad_out: Tensor | None
) -> ThreeGradients:
    """Return the gradients. The caller may have made ``out`` and ``lse`` itself, to merge blocks or to add a sink."""
    query, key, value, _, _ = operands
    batch, queries, heads, _ = query.shape
    out_shape = [batch, queries, heads, value.shape[3]]
    if grad_out is None:  # The loss uses only the LSE, which Paddle's operator treats as a constant.
        grad_out = full(out_shape, 0, paddle.float32, query.place)
    if list(out.shape) != out_shape or list(grad_out.shape) != out_shape:
        raise ValueError(f"out and out_grad must be {out_shape}, got {list(out.shape)} and {list(grad_out.shape)}")
    if lse.ndim != 3 or list(lse.shape[:2]) != [batch, heads] or lse.shape[2] < queries:
        raise ValueError(f"softmax_lse must be {[batch, heads, queries]}, got {list(lse.shape)}")
    if lse.shape[2] > queries:  # Paddle's GPU kernel pads it to a multiple of 128, and its callers do the same.
        lse = lse[:, :, :queries].contiguous()
    if out.dtype != query.dtype:
        out = cast(out, paddle.float32)

    saved = (*operands, out, cast(lse, paddle.float32))
    gradients = local_op(operands, params, None).backward(saved, cast(grad_out, query.dtype))
    return cast(gradients.query, query.dtype), cast(gradients.key, key.dtype), cast(gradients.value, value.dtype)


def _dropout_options(probability: float, seed_offset: Tensor) -> dict[str, Any]:
    """Return the options of `prepare` that repeat the forward kernel's dropout."""
    if not probability:
        return {}
    pair = host_values(seed_offset).tolist()
    if pair == _NOT_TRAINING:
        return {}
    # Some callers pass zeros for want of the real seed, which would give the gradients of another pattern.
    if pair == [0, 0] and not _zero_seed_was_used.is_set():
        raise ValueError(
            f"with a dropout of {probability:g}, seed_offset must be the one that the forward operator returned, "
            "got zeros; pass that one on, or turn attention dropout off"
        )
    return {"dropout": probability, "fixed_seed_offset": pair}


def _as_bias(attn_mask: Tensor | None) -> Tensor | None:
    """Return a dense mask as a term to add to the scores. In a boolean one, True means visible."""
    if attn_mask is None or attn_mask.dtype != paddle.bool:
        return attn_mask
    return keep_where(full(attn_mask.shape, 0, paddle.float32, attn_mask.place), attn_mask, float("-inf"))


def _window(left: int, right: int) -> Window:
    """Return a window from FlashAttention's two sides, where a negative one has no limit."""
    return (None if left < 0 else left, None if right < 0 else right)
