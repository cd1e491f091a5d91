"""`flashmask_attention` and `varlen_attention`."""

from itertools import pairwise
from typing import Any

import paddle
from einops import rearrange
from paddle import Tensor

from ._core.arrays import Ints
from ._core.checks import check_bool
from ._core.tensors import empty
from ._dispatch.arguments import BATCHED, PACKED, checked_inputs, checked_params, checked_sink, checked_slopes
from ._dispatch.autograd import attend
from ._dispatch.mask_cache import given_mask, given_varlen_mask
from ._dispatch.seeds import draw_dropout, seed_offset_tensor
from .backends.contract import AttentionParams
from .backends.dropout import Dropout
from .masks.flashmask import Window
from .masks.positions import whole_positions
from .masks.varlen import checked_bounds


def flashmask_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    startend_row_indices: Any = None,
    *,
    dropout: float = 0.0,
    causal: bool = False,
    window_size: Window | None = None,
    return_softmax_lse: bool = False,
    return_seed_offset: bool = False,
    fixed_seed_offset: Any = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
    softmax_scale: float | None = None,
    block_mask: Any = None,
    alibi_slopes: Any = None,
    alibi_mode: str = "linear",
    bias: Tensor | None = None,
    softcap: float | None = None,
    sink: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """Attention under a FlashMask, in memory linear in the length. Paddle's signature, then some additions.

    Args:
        query: ``[batch, queries, heads, dim]``, in float32, bfloat16 or float16, with any strides.
        key: ``[batch, keys, kv heads, dim]``. ``heads`` is a multiple of ``kv heads``.
        value: ``[batch, keys, kv heads, value dim]``.
        startend_row_indices: A `FlashMask`, or Paddle's indices ``[batch or 1, 1 or kv heads or heads, keys, n]``
            as a tensor or an array, or None for no mask beyond ``causal`` and ``window_size``.
        dropout: The probability of dropping an attention weight while ``training``.
        causal: Hide what lies above the bottom-right diagonal. It also says what the indices mean.
        window_size: Also hide what lies outside ``(left, right)``, or one number for both. It is inclusive.
        return_softmax_lse: Also return the log-sum-exp, float32 ``[batch, heads, queries]``. It has no gradient.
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
        backend: ``"cpu"``, ``"ascend"``, ``"triton"`` or ``"portable"``. By default it follows the device.

    Returns:
        The output, ``[batch, queries, heads, value dim]``, or a list of it and whatever else was asked for.
        A row that sees nothing has output 0 and LSE ``-inf``, or its sink.
    """
    check_bool("return_softmax_lse", return_softmax_lse)
    check_bool("return_seed_offset", return_seed_offset)
    query, key, value, sizes = checked_inputs(query, key, value, BATCHED)
    place = query.place
    mask = given_mask(startend_row_indices, causal, window_size, sizes.queries, sizes.keys)
    params = checked_params(
        sizes,
        place,
        mask,
        whole_positions(mask),
        softmax_scale=softmax_scale,
        softcap=softcap,
        bias=bias,
        alibi_slopes=alibi_slopes,
        alibi_mode=alibi_mode,
        block_mask=block_mask,
        dropout=draw_dropout(dropout, training, fixed_seed_offset, rng_name, place),
    )
    sink = None if sink is None else checked_sink(sink, sizes.heads, place)
    out, lse = attend(query, key, value, params, sink, backend)
    return _results(out, lse if return_softmax_lse else None, return_seed_offset, params.dropout)


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    *,
    dropout: float = 0.0,
    causal: bool = False,
    window_size: Window | None = None,
    return_softmax_lse: bool = False,
    return_seed_offset: bool = False,
    fixed_seed_offset: Any = None,
    rng_name: str = "",
    training: bool = True,
    softmax_scale: float | None = None,
    alibi_slopes: Any = None,
    alibi_mode: str = "linear",
    softcap: float | None = None,
    sink: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """Attention within each of several sequences that are packed end to end.

    Query, key, value and the output are ``[tokens, heads, dim]``, and the LSE is ``[tokens, heads]``.
    ``cu_seqlens_q`` and ``cu_seqlens_k`` are ``[sequences + 1]`` integers that start with 0. Rows past the last of
    them see nothing. The diagonal, the window and ALiBi are each sequence's own, and ``alibi_slopes`` are
    ``[heads]`` or ``[sequences, heads]``. The other options are those of `flashmask_attention`.
    """
    check_bool("return_softmax_lse", return_softmax_lse)
    check_bool("return_seed_offset", return_seed_offset)
    query, key, value, sizes = checked_inputs(query, key, value, PACKED)
    place = query.place
    query_bounds, key_bounds = checked_bounds(cu_seqlens_q, cu_seqlens_k, sizes.queries, sizes.keys)
    params = checked_params(
        sizes,
        place,
        *given_varlen_mask(query_bounds, key_bounds, causal, window_size, sizes.queries, sizes.keys),
        softmax_scale=softmax_scale,
        softcap=softcap,
        alibi_mode=alibi_mode,
        dropout=draw_dropout(dropout, training, fixed_seed_offset, rng_name, place),
    )
    sink = None if sink is None else checked_sink(sink, sizes.heads, place)
    slopes = None if alibi_slopes is None else checked_slopes(alibi_slopes, len(query_bounds) - 1, sizes.heads, place)
    params = params._replace(alibi_slopes=slopes)
    if slopes is not None and slopes.shape[0] > 1 and sizes.queries and sizes.keys:
        out, lse = _sequence_by_sequence(query, key, value, params, slopes, sink, backend, query_bounds, key_bounds)
    else:
        out, lse = attend(query, key, value, params, sink, backend)
    lse = rearrange(lse, "1 heads tokens -> tokens heads").contiguous() if return_softmax_lse else None
    return _results(out.squeeze(0), lse, return_seed_offset, params.dropout)


def _sequence_by_sequence(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    params: AttentionParams,
    slopes: Tensor,
    sink: Tensor | None,
    backend: str | None,
    query_bounds: Ints,
    key_bounds: Ints,
) -> tuple[Tensor, Tensor]:
    """Each sequence has its own slopes, and a backend takes one set for a whole batch row."""
    # The last sequence takes the tails too, which the mask hides.
    row_cuts, column_cuts = [*query_bounds[:-1].tolist(), query.shape[1]], [*key_bounds[:-1].tolist(), key.shape[1]]
    pieces = zip(_cut(query, row_cuts), _cut(key, column_cuts), _cut(value, column_cuts), strict=True)
    outs, lses = [], []
    for n, (q, k, v) in enumerate(pieces):
        rows, columns = slice(*row_cuts[n : n + 2]), slice(*column_cuts[n : n + 2])
        if rows.start == rows.stop:
            continue
        part = params._replace(
            mask=params.mask.slice(rows, columns),
            positions=params.positions.take(rows, columns),
            alibi_slopes=slopes[n : n + 1],
        )
        out, lse = attend(q, k, v, part, sink, backend)
        outs.append(out.astype("float32"))  # Paddle's concat has no bfloat16 gradient on the CPU.
        lses.append(lse)
    return paddle.concat(outs, axis=1).astype(query.dtype), paddle.concat(lses, axis=2)


def _cut(tensor: Tensor, cuts: list[int]) -> list[Tensor]:
    """One split, because the gradient of each slice would be as large as the whole."""
    sizes = [last - first for first, last in pairwise(cuts)]
    parts = iter(paddle.split(tensor.astype("float32"), [size for size in sizes if size], axis=1))
    nothing = empty([1, 0, *tensor.shape[2:]], tensor.dtype, tensor.place)
    return [next(parts).astype(tensor.dtype) if size else nothing for size in sizes]


def _results(out: Tensor, lse: Tensor | None, return_seed_offset: bool, dropout: Dropout | None) -> Any:
    if lse is None and not return_seed_offset:
        return out
    return [out, *([] if lse is None else [lse]), *([seed_offset_tensor(dropout)] if return_seed_offset else [])]
