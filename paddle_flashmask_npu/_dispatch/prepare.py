"""The way into every attention call, from the user's arguments to checked operands and parameters, and the way out."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from .._core.checks import check_choice
from .._core.paddle_compat import empty
from .._core.tensors import place_of
from ..backends.contract import AttentionParams
from ..backends.dropout import Dropout
from ..backends.transposing import transposed
from ..masks import FlashMask
from ..masks.positions import Positions
from .arguments import (
    PACKED,
    Layout,
    Sizes,
    check_batch_and_heads,
    checked_bias,
    checked_block_mask,
    checked_inputs,
    checked_scale,
    checked_sink,
    checked_slopes,
    checked_softcap,
)
from .autograd import Operands
from .seeds import draw_dropout, seed_offset_tensor

MaskFinder = Callable[[Sizes], tuple[FlashMask, Positions]]
"""Gives the whole attention's mask and positions for tensors of these sizes, or raises if it doesn't fit them."""


def prepare(
    query: Any,
    key: Any,
    value: Any,
    layout: Layout,
    find_mask: MaskFinder,
    *,
    softmax_scale: Any = None,
    softcap: Any = None,
    bias: Any = None,
    alibi_slopes: Any = None,
    alibi_mode: Any = "linear",
    block_mask: Any = None,
    sink: Any = None,
    dropout: Any = 0.0,
    training: Any = True,
    fixed_seed_offset: Any = None,
    rng_name: Any = "",
    first_head: int = 0,
) -> tuple[Operands, AttentionParams]:
    """Check a call's arguments, and draw its dropout seed. The options are those of ``flashmask_attention``.

    The operands come back as ``[batch, length, heads, dim]`` in either layout. Under context parallelism they are one
    rank's shards, while the mask, the bias and the block mask cover the whole sequence.
    """
    query, key, value, sizes, place = checked_inputs(query, key, value, layout)
    mask, positions = find_mask(sizes)
    check_batch_and_heads("startend_row_indices", mask.shape, sizes)

    if bias is not None or block_mask is not None:
        sequence_sizes = sizes._replace(queries=mask.num_queries, keys=mask.num_keys)
        bias = None if bias is None else checked_bias(bias, sequence_sizes, place)
        block_mask = None if block_mask is None else checked_block_mask(block_mask, sequence_sizes)
    if alibi_slopes is not None:
        alibi_slopes = checked_slopes(alibi_slopes, sizes.batch, sizes.heads, place)
    if sink is not None:
        sink = checked_sink(sink, sizes.heads, place)

    params = AttentionParams(
        mask=mask,
        positions=positions,
        scale=checked_scale(softmax_scale, sizes.dim),
        softcap=None if softcap is None else checked_softcap(softcap),
        bias=bias,
        bias_needs_grad=bias is not None and not bias.stop_gradient and paddle.is_grad_enabled(),
        alibi_slopes=alibi_slopes,
        alibi_sqrt=check_choice("alibi_mode", alibi_mode, ("linear", "sqrt")) == "sqrt",
        block_mask=block_mask,
        dropout=draw_dropout(dropout, training, fixed_seed_offset, rng_name, place),
        first_head=first_head,
        has_sink=sink is not None,
    )
    return Operands(query, key, value, bias, sink), params


def results(
    out: Tensor,
    lse: Tensor | None,
    layout: Layout,
    *,
    return_softmax_lse: bool,
    return_seed_offset: bool = False,
    dropout: Dropout | None = None,
) -> Tensor | list[Tensor]:
    """Return what the user asked for, in the user's layout: the output alone, or a list that starts with it."""
    if layout is PACKED:
        out = out.squeeze(0) if 0 in out.shape else out.reshape(out.shape[1:])  # On an NPU, squeeze is a kernel.
    if not return_softmax_lse and not return_seed_offset:
        return out
    returned = [out]
    if return_softmax_lse:
        returned.append(_packed_lse(lse) if layout is PACKED else lse)
    if return_seed_offset:
        returned.append(seed_offset_tensor(dropout))
    return returned


def _packed_lse(lse: Tensor) -> Tensor:
    """Turn an LSE of ``[1, heads, tokens]`` into ``[tokens, heads]``."""
    _, heads, tokens = lse.shape
    if not tokens:
        return empty([0, heads], lse.dtype, place_of(lse))
    return transposed(lse.reshape([heads, tokens]), [1, 0]).contiguous()
