"""Attention over the key blocks that each query lists: the sparse branch of NSA, for any way of choosing blocks."""

import numpy as np
from numpy.typing import ArrayLike
from paddle import Tensor

from .. import backends
from .._core.checks import MAX_TOKENS, check_bool, check_choice, check_int
from .._core.untraced import untraced
from .._dispatch.arguments import PACKED, checked_inputs, checked_scale
from .._dispatch.autograd import Operands, run
from .._dispatch.local import EmptyAttention
from .._dispatch.prepare import results
from ..backends.nsa_contract import Selection, key_ranges
from ..masks.varlen import checked_bounds
from .block_indices import check_in_range, check_no_repeats, checked_topk_indices, int32_copy, uses_all_slots
from .op import attend_selected


@untraced
def nsa_selected_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    topk_indices: Tensor | ArrayLike,
    cu_seqlens_q: Tensor | ArrayLike,
    cu_seqlens_k: Tensor | ArrayLike,
    *,
    block_size: int,
    causal: bool = True,
    align: str = "bottom_right",
    softmax_scale: float | None = None,
    return_softmax_lse: bool = False,
    validate: bool = True,
    backend: str | None = None,
) -> Tensor | list[Tensor]:
    """Attend from each query to the blocks of keys that it lists, at a cost that depends on those blocks alone.

    Args:
        query: ``[queries, heads, dim]``, in float32, bfloat16 or float16, with any strides.
        key: ``[keys, kv heads, dim]``. ``heads`` is a multiple of ``kv heads``.
        value: ``[keys, kv heads, value dim]``.
        topk_indices: Integers ``[queries, kv heads, count]``: for each group of heads, its blocks in any order,
            counted from the start of the query's own sequence. -1 is an unused slot.
        cu_seqlens_q: ``[sequences + 1]`` cumulative lengths from 0. Rows past the last of them see nothing.
        cu_seqlens_k: ``[sequences + 1]`` cumulative lengths of the keys.
        block_size: The number of keys in a block. A sequence's last block may be short.
        causal: Hide the keys that lie above their sequence's diagonal.
        align: Where that diagonal is: ``"bottom_right"``, or ``"top_left"`` as in Ascend's own operator.
        softmax_scale: The factor on ``q.k``. By default ``dim ** -0.5``.
        return_softmax_lse: Also return the log-sum-exp, float32 ``[queries, heads]``. It has no gradient.
        validate: Raise for a repeated or out-of-range block, which waits for the device. Without the check, a
            block out of range is unused and a repeated one gives unspecified numbers.
        backend: ``"cpu"``, ``"ascend"`` or ``"portable"``. By default it follows the tensors' device.

    Returns:
        The output, ``[queries, heads, value dim]``, or a list of it and the LSE. A row that sees nothing has
        output 0 and LSE ``-inf``.

    Raises:
        ValueError: If the shapes don't fit, if a block is repeated or out of range, or if the named backend can't
            run the call.
        TypeError: If a tensor or an option has the wrong type.

    Example:
        With queries and keys of zero, an output is the mean of the visible values. The first query reads block 0,
        and the second reads blocks 2 and 1.

        >>> query = paddle.zeros([2, 1, 1])
        >>> key = paddle.zeros([6, 1, 1])
        >>> value = paddle.to_tensor([1.0, 2.0, 3.0, 4.0, 5.0, 6.0]).reshape([6, 1, 1])
        >>> topk_indices = [[[0, -1]], [[2, 1]]]
        >>> out = fm.nsa_selected_attention(query, key, value, topk_indices, [0, 2], [0, 6], block_size=2)
        >>> out.flatten().tolist()
        [1.5, 4.5]
    """
    q, k, v, sizes, place = checked_inputs(query, key, value, PACKED)
    query_bounds, key_bounds = checked_bounds(cu_seqlens_q, cu_seqlens_k, sizes.queries, sizes.keys)
    block_indices = checked_topk_indices(topk_indices, sizes.queries, sizes.kv_heads)
    block_size = check_int("block_size", block_size, minimum=1, maximum=MAX_TOKENS)
    scale = checked_scale(softmax_scale, sizes.dim)
    check_bool("causal", causal)
    check_bool("return_softmax_lse", return_softmax_lse)
    check_bool("validate", validate)
    check_choice("align", align, ("bottom_right", "top_left"))
    backends.check_name(backend)

    first_key, key_limit = key_ranges(query_bounds, key_bounds, sizes.queries, causal, align)
    all_slots_used = False  # Only reading the indices can show that they are.
    if validate:
        on_host = np.asarray(block_indices)
        in_sequences = on_host[: query_bounds[-1]]  # The rows past the last sequence may hold anything.
        check_in_range(in_sequences, query_bounds, key_bounds, block_size)
        check_no_repeats(in_sequences)
        all_slots_used = uses_all_slots(on_host, key_limit - first_key, block_size)

    if not sizes.queries or not sizes.keys:
        out, lse = run(EmptyAttention(), Operands(query=q, key=k, value=v))
    else:
        selection = Selection(
            block_indices=int32_copy(block_indices, place),
            block_size=block_size,
            first_key=first_key,
            key_limit=key_limit,
            scale=scale,
            query_bounds=query_bounds,
            key_bounds=key_bounds,
            all_slots_used=all_slots_used,
        )
        out, lse = attend_selected(q, k, v, selection, backend)
    return results(out, lse, PACKED, return_softmax_lse=return_softmax_lse)
