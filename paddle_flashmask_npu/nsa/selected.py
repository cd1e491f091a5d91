"""`nsa_selected_attention`."""

from typing import Any

import numpy as np
from einops import rearrange
from paddle import Tensor

from .. import backends
from .._core.checks import MAX_TOKENS, check_bool, check_choice, check_float, check_int
from .._dispatch.arguments import PACKED, checked_inputs
from ..attention import varlen_attention
from ..backends.nsa_contract import Selection, key_ranges
from ..masks.varlen import checked_bounds
from .autograd import attend_selected
from .lists import are_filled, check_blocks, checked_lists, own_copy


def nsa_selected_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    topk_indices: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    *,
    block_size: int,
    causal: bool = True,
    align: str = "bottom_right",
    softmax_scale: float | None = None,
    return_softmax_lse: bool = False,
    validate: bool = True,
    backend: str | None = None,
) -> Any:
    """Attention of each query over the blocks of keys that it lists, at a cost that follows those blocks alone.

    Args:
        query: ``[queries, heads, dim]``, in float32, bfloat16 or float16, with any strides.
        key: ``[keys, kv heads, dim]``. ``heads`` is a multiple of ``kv heads``.
        value: ``[keys, kv heads, value dim]``.
        topk_indices: Integers ``[queries, kv heads, count]``: for each group of heads, its blocks in any order,
            counted from the start of the query's own sequence. -1 is an unused slot.
        cu_seqlens_q: ``[sequences + 1]`` cumulative lengths from 0. Rows past the last of them see nothing.
        cu_seqlens_k: The same for the keys.
        block_size: The keys in a block. A sequence's last block may be short.
        causal: Hide the keys that lie above their sequence's diagonal.
        align: Where that diagonal is: ``"bottom_right"``, or ``"top_left"`` as in Ascend's own operator.
        softmax_scale: The factor on ``q.k``. By default ``dim ** -0.5``.
        return_softmax_lse: Also return the log-sum-exp, float32 ``[queries, heads]``. It has no gradient.
        validate: Raise for a repeated or out-of-range block, which waits for the device. Without the check, a
            block out of range is unused and a repeated one gives unspecified numbers.
        backend: ``"cpu"``, ``"ascend"`` or ``"portable"``. By default it follows the device.

    Returns:
        The output, ``[queries, heads, value dim]``, or a list of it and the LSE. A row that sees nothing has
        output 0 and LSE ``-inf``.
    """
    q, k, v, sizes, _ = checked_inputs(query, key, value, PACKED)
    bounds = checked_bounds(cu_seqlens_q, cu_seqlens_k, sizes.queries, sizes.keys)
    lists = checked_lists(topk_indices, sizes.queries, sizes.kv_heads)
    block_size = check_int("block_size", block_size, minimum=1, maximum=MAX_TOKENS)
    scale = sizes.dim**-0.5 if softmax_scale is None else check_float("softmax_scale", softmax_scale)
    check_bool("return_softmax_lse", return_softmax_lse)
    check_choice("align", align, ("bottom_right", "top_left"))
    backends.check_name(backend)
    ranges, filled = key_ranges(*bounds, sizes.queries, check_bool("causal", causal), align), False
    if check_bool("validate", validate):
        on_host = np.asarray(lists)
        check_blocks(on_host, *bounds, block_size)
        filled = are_filled(on_host, *ranges, block_size)
    if not sizes.queries or not sizes.keys:  # There is nothing to select, so any attention gives the same.
        return varlen_attention(query, key, value, *bounds, return_softmax_lse=return_softmax_lse)

    selection = Selection(own_copy(lists, q.place), block_size, *ranges, scale, *bounds, filled)
    out, lse = attend_selected(q, k, v, selection, backend)
    if not return_softmax_lse:
        return out.squeeze(0)
    return [out.squeeze(0), rearrange(lse, "1 heads tokens -> tokens heads").contiguous()]
