"""Attention under a FlashMask, for batched tensors and for sequences that are packed end to end."""

from functools import partial

from numpy.typing import ArrayLike
from paddle import Tensor
from paddle.distributed.communication.group import Group

from ._core.checks import MAX_TOKENS, check_bool
from ._core.tensors import place_of
from ._core.untraced import untraced
from ._dispatch.arguments import BATCHED, PACKED, Sizes, check_single_rank, checked_lse_gradient, checked_slopes
from ._dispatch.device_indices import attend_on_indices
from ._dispatch.local import attend
from ._dispatch.mask_cache import given_mask, given_varlen_mask
from ._dispatch.per_sequence import attend_per_sequence
from ._dispatch.prepare import prepare, results
from ._dispatch.repeated_calls import attend_again
from ._dispatch.static_graph import attention_operator
from .masks import FlashMask
from .masks.positions import Positions, whole_positions
from .masks.varlen import checked_bounds, checked_cu_seqlens
from .masks.windows import Window

__all__ = ["flashmask_attention", "varlen_attention"]


@partial(untraced, in_static_graph=attention_operator)
def flashmask_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    startend_row_indices: FlashMask | Tensor | ArrayLike | None = None,
    *,
    dropout: float = 0.0,
    causal: bool = False,
    window_size: Window | None = None,
    return_softmax_lse: bool = False,
    return_seed_offset: bool = False,
    fixed_seed_offset: Tensor | ArrayLike | None = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
    softmax_scale: float | None = None,
    block_mask: Tensor | ArrayLike | None = None,
    alibi_slopes: Tensor | ArrayLike | None = None,
    alibi_mode: str = "linear",
    bias: Tensor | None = None,
    softcap: float | None = None,
    sink: Tensor | None = None,
    backend: str | None = None,
    group: Group | None = None,
    lse_gradient: bool = False,
) -> Tensor | list[Tensor]:
    """Compute attention under a FlashMask, in memory linear in the length.

    The arguments are those of Paddle's function of this name, followed by some additions.

    Args:
        query: ``[batch, queries, heads, dim]``, in float32, bfloat16 or float16, with any strides.
        key: ``[batch, keys, kv heads, dim]``. ``heads`` is a multiple of ``kv heads``.
        value: ``[batch, keys, kv heads, value dim]``.
        startend_row_indices: A `FlashMask`, or Paddle's indices ``[batch or 1, 1 or kv heads or heads, keys, n]``
            as a tensor or an array, or None for no mask beyond ``causal`` and ``window_size``.
        dropout: The probability of dropping an attention weight while ``training``.
        causal: Hide what lies above the bottom-right diagonal. It also says what the indices mean.
        window_size: Also hide what lies outside ``(left, right)``, or one number for both. It is inclusive.
        return_softmax_lse: Also return the log-sum-exp, float32 ``[batch, heads, queries]``.
        return_seed_offset: Also return the int64 pair that, as ``fixed_seed_offset``, repeats this dropout.
        fixed_seed_offset: A seed and an offset for dropout. By default they follow ``paddle.seed``.
        rng_name: A named Paddle generator whose seed also shapes the pattern, such as a rank's own.
        training: False turns dropout off.
        name: Unused, as in Paddle's dynamic graphs.
        softmax_scale: The factor on ``q.k``. By default ``dim ** -0.5``.
        block_mask: int32 ``[batch, heads, ceil(queries / 128), ceil(keys / 128)]``; 0 hides a block.
        alibi_slopes: ``[heads]`` or ``[batch, heads]``. Adds ``-slope * distance from the diagonal``.
        alibi_mode: ``"sqrt"`` takes that distance's root.
        bias: Added to the scores. It broadcasts to ``[batch, heads, queries, keys]``, and can have a gradient.
        softcap: Replace each scaled ``q.k`` by ``softcap * tanh(score / softcap)``, before bias and ALiBi.
        sink: ``[heads]`` logits that join the softmax's denominator. They can have a gradient.
        backend: ``"cpu"``, ``"ascend"``, ``"pto"``, ``"paddle"``, ``"triton"`` or ``"portable"``. By default it
            follows the device.
        group: Paddle's group for context parallelism. It must be None or hold one rank; see `ContextParallel`.
        lse_gradient: Let gradients flow back through the returned LSE, at the cost of a second backward pass.

    Returns:
        The output, ``[batch, queries, heads, value dim]``. If more was asked for, a list of the output, the LSE and
        the seed and offset, in that order. A row that sees nothing has output 0, and LSE ``-inf`` or its sink.

    Raises:
        TypeError: If an argument has the wrong type, or the query, key and value differ in dtype.
        ValueError: If shapes or devices disagree, or the named backend can't run the call.

    Example:
        With a query and a key of zero, each output is the mean of the values that its row sees.

        >>> zeros = paddle.zeros([1, 4, 1, 1])
        >>> value = paddle.to_tensor([1.0, 2.0, 3.0, 4.0]).reshape([1, 4, 1, 1])
        >>> mask = fm.masks.causal_document([2, 2])
        >>> fm.flashmask_attention(zeros, zeros, value, mask).flatten().tolist()
        [1.0, 1.5, 3.0, 3.5]
    """
    no_mask_options = window_size is None and block_mask is None
    no_alibi = alibi_slopes is None and type(alibi_mode) is str and alibi_mode == "linear"
    no_score_terms = no_alibi and bias is None and softcap is None and sink is None
    no_dropout = type(dropout) is float and dropout == 0
    only_output = return_softmax_lse is False and return_seed_offset is False and lse_gradient is False
    if no_mask_options and no_score_terms and no_dropout and only_output and backend is None and group is None:
        out = None
        if isinstance(startend_row_indices, FlashMask):
            out = attend_again(query, key, value, startend_row_indices, causal, softmax_scale)
        elif isinstance(startend_row_indices, Tensor):
            out = attend_on_indices(query, key, value, startend_row_indices, causal, softmax_scale)
        if out is not None:
            return out

    check_bool("return_softmax_lse", return_softmax_lse)
    check_bool("return_seed_offset", return_seed_offset)
    lse_gradient = checked_lse_gradient(lse_gradient, return_softmax_lse)
    check_single_rank(group)

    def find_mask(sizes: Sizes) -> tuple[FlashMask, Positions]:
        mask = given_mask(startend_row_indices, causal, window_size, sizes.queries, sizes.keys)
        return mask, whole_positions(mask)

    operands, params = prepare(
        query,
        key,
        value,
        BATCHED,
        find_mask,
        softmax_scale=softmax_scale,
        softcap=softcap,
        bias=bias,
        alibi_slopes=alibi_slopes,
        alibi_mode=alibi_mode,
        block_mask=block_mask,
        sink=sink,
        dropout=dropout,
        training=training,
        fixed_seed_offset=fixed_seed_offset,
        rng_name=rng_name,
    )
    out, lse = attend(operands, params, backend, needs_lse=return_softmax_lse, lse_gradient=lse_gradient)
    return results(
        out,
        lse,
        BATCHED,
        return_softmax_lse=return_softmax_lse,
        return_seed_offset=return_seed_offset,
        dropout=params.dropout,
    )


@untraced
def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor | ArrayLike,
    cu_seqlens_k: Tensor | ArrayLike,
    *,
    dropout: float = 0.0,
    causal: bool = False,
    window_size: Window | None = None,
    return_softmax_lse: bool = False,
    return_seed_offset: bool = False,
    fixed_seed_offset: Tensor | ArrayLike | None = None,
    rng_name: str = "",
    training: bool = True,
    softmax_scale: float | None = None,
    alibi_slopes: Tensor | ArrayLike | None = None,
    alibi_mode: str = "linear",
    softcap: float | None = None,
    sink: Tensor | None = None,
    backend: str | None = None,
    lse_gradient: bool = False,
) -> Tensor | list[Tensor]:
    """Compute attention within each of several sequences that are packed end to end.

    The diagonal, the window and ALiBi's distances are each sequence's own.

    Args:
        query: ``[query tokens, heads, dim]``, in float32, bfloat16 or float16, with any strides.
        key: ``[key tokens, kv heads, dim]``. ``heads`` is a multiple of ``kv heads``.
        value: ``[key tokens, kv heads, value dim]``.
        cu_seqlens_q: ``[sequences + 1]`` cumulative lengths that start with 0. Rows past the last one see nothing.
        cu_seqlens_k: The same for the keys.
        dropout: The probability of dropping an attention weight while ``training``.
        causal: Hide what lies above each sequence's bottom-right diagonal.
        window_size: Also hide what lies outside ``(left, right)``, or one number for both. It is inclusive.
        return_softmax_lse: Also return the log-sum-exp, float32 ``[query tokens, heads]``.
        return_seed_offset: Also return the int64 pair that, as ``fixed_seed_offset``, repeats this dropout.
        fixed_seed_offset: A seed and an offset for dropout. By default they follow ``paddle.seed``.
        rng_name: A named Paddle generator whose seed also shapes the dropout pattern.
        training: False turns dropout off.
        softmax_scale: The factor on ``q.k``. By default ``dim ** -0.5``.
        alibi_slopes: ``[heads]``, or ``[sequences, heads]`` at the cost of one call for each sequence.
        alibi_mode: ``"linear"``, or ``"sqrt"`` to take the root of ALiBi's distance.
        softcap: Replace each scaled ``q.k`` by ``softcap * tanh(score / softcap)``, before ALiBi.
        sink: ``[heads]`` logits that join the softmax's denominator. They can have a gradient.
        backend: As in `flashmask_attention`.
        lse_gradient: Let gradients flow back through the returned LSE, at the cost of a second backward pass.

    Returns:
        The output, ``[query tokens, heads, value dim]``. If more was asked for, a list of the output, the LSE and the
        seed and offset, in that order.

    Raises:
        TypeError: If an argument has the wrong type, or the query, key and value differ in dtype.
        ValueError: If shapes disagree, or the cumulative lengths decrease or run past the tokens.

    Example:
        >>> zeros = paddle.zeros([4, 1, 1])
        >>> value = paddle.to_tensor([1.0, 2.0, 3.0, 4.0]).reshape([4, 1, 1])
        >>> fm.varlen_attention(zeros, zeros, value, [0, 2, 4], [0, 2, 4]).flatten().tolist()
        [1.5, 1.5, 3.5, 3.5]
    """
    check_bool("return_softmax_lse", return_softmax_lse)
    check_bool("return_seed_offset", return_seed_offset)
    lse_gradient = checked_lse_gradient(lse_gradient, return_softmax_lse)
    query_bounds = checked_cu_seqlens("cu_seqlens_q", cu_seqlens_q, MAX_TOKENS)
    key_bounds = checked_cu_seqlens("cu_seqlens_k", cu_seqlens_k, MAX_TOKENS)

    def find_mask(sizes: Sizes) -> tuple[FlashMask, Positions]:
        bounds = checked_bounds(query_bounds, key_bounds, sizes.queries, sizes.keys)
        return given_varlen_mask(*bounds, causal, window_size, sizes.queries, sizes.keys)

    operands, params = prepare(
        query,
        key,
        value,
        PACKED,
        find_mask,
        softmax_scale=softmax_scale,
        softcap=softcap,
        alibi_mode=alibi_mode,
        sink=sink,
        dropout=dropout,
        training=training,
        fixed_seed_offset=fixed_seed_offset,
        rng_name=rng_name,
    )
    slopes = None
    if alibi_slopes is not None:
        slopes = checked_slopes(alibi_slopes, len(query_bounds) - 1, query.shape[1], place_of(query))

    if slopes is not None and slopes.shape[0] > 1 and 0 not in params.mask.shape:
        out, lse = attend_per_sequence(
            operands, params, slopes, backend, query_bounds, key_bounds, lse_gradient=lse_gradient
        )
    else:
        params = params._replace(alibi_slopes=slopes)
        out, lse = attend(operands, params, backend, needs_lse=return_softmax_lse, lse_gradient=lse_gradient)
    return results(
        out,
        lse,
        PACKED,
        return_softmax_lse=return_softmax_lse,
        return_seed_offset=return_seed_offset,
        dropout=params.dropout,
    )
