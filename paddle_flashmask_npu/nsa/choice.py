"""Choosing each row's blocks from the weights of the compressed branch (equations 9 to 11 of the paper)."""

from collections.abc import Iterator

import numpy as np
import paddle
from einops import rearrange
from paddle import Tensor

from .._core.paddle_compat import full
from .._core.tensors import on_device
from .layout import BlockSizes, Layout

STEP_CELLS = 2**21
"""The most weights that are held at once, unless one row has more."""


@paddle.no_grad()
def choose_blocks(query: Tensor, summaries: Tensor, lse: Tensor, layout: Layout, scale: float) -> Tensor:
    """int32 ``[tokens, kv heads, block_count]``: the weightiest blocks that each row can see, then -1.

    Args:
        query: ``[tokens, heads, dim]``.
        summaries: The compressed keys, ``[summaries, kv heads, dim]``.
        lse: The compressed branch's LSE, float32 ``[heads, tokens]``.
        layout: The documents.
        scale: The compressed branch's factor on ``q.k``.
    """
    sizes, kv_heads, place = layout.sizes, summaries.shape[1], query.place
    own_blocks = on_device((layout.positions // sizes.block_size).astype(np.int32), place).reshape([-1, 1, 1])
    slots = on_device(np.arange(sizes.block_count, dtype=np.int32), place)
    in_order = ((slots + 1) * (slots <= own_blocks).astype("int32") - 1).tile([1, kv_heads, 1])
    keys = rearrange(summaries.astype("float32"), "summaries kv dim -> kv summaries dim")
    counting = on_device(np.arange(keys.shape[1] + 1, dtype=np.int32), place)  # Enough for the blocks too.
    seen = on_device(sizes.summaries_within(layout.positions + 1).astype(np.int32), place).unsqueeze(-1)

    pieces, done = [], 0
    for rows, columns in _steps(layout, query.shape[1]):
        weights = _group_weights(query[rows].astype("float32") * scale, keys[:, columns], lse[:, rows])
        weights = _replace(counting[: weights.shape[2]] >= seen[rows], 0, weights)
        importance = _importance(weights, int(layout.positions[rows.stop - 1]) // sizes.block_size + 1, sizes)
        blocks, own = counting[: importance.shape[2]], own_blocks[rows, 0]
        always = (blocks < sizes.initial_blocks) | (blocks > own - sizes.local_blocks)
        importance = _replace(blocks > own, -1, _replace(always, float("inf"), importance))
        best = rearrange(importance.topk(sizes.block_count)[1], "kv rows count -> rows kv count").astype("int32")
        pieces += [in_order[done : rows.start], best] if done < rows.start else [best]
        done = rows.stop
    return paddle.concat([*pieces, in_order[done:]] if done < query.shape[0] else pieces)


def _steps(layout: Layout, heads: int) -> Iterator[tuple[slice, slice]]:
    """Runs of rows that see more blocks than they may take, each with the summaries that its last row sees."""
    sizes = layout.sizes
    without_choice = sizes.block_size * sizes.block_count
    for document in np.flatnonzero(np.diff(layout.bounds) > without_choice):
        start, end = layout.bounds[document : document + 2].tolist()
        first, last = layout.summary_bounds[document : document + 2].tolist()
        step = max(STEP_CELLS // (heads * (last - first)), 1)
        for row in range(start + without_choice, end, step):
            stop = min(row + step, end)
            yield slice(row, stop), slice(first, first + int(sizes.summaries_within(stop - start)))


def _group_weights(query: Tensor, keys: Tensor, lse: Tensor) -> Tensor:
    """``[kv heads, rows, summaries]``: the softmax weights, summed over each group. Hidden ones are meaningless."""
    kv_heads, rows = keys.shape[0], query.shape[0]
    query = rearrange(query, "rows (kv group) dim -> kv (group rows) dim", kv=kv_heads)
    weights = paddle.exp(paddle.matmul(query, keys, transpose_y=True) - lse.reshape([kv_heads, -1, 1]))
    return rearrange(weights, "kv (group rows) summaries -> kv group rows summaries", rows=rows).sum(axis=1)


def _importance(weights: Tensor, blocks: int, sizes: BlockSizes) -> Tensor:
    """``[kv heads, rows, blocks]``. A summary's weight goes to a block once for each stride that they share."""
    *leading, summaries = weights.shape
    covered, strides = sizes.compress_size // sizes.compress_stride, blocks * sizes.block_size // sizes.compress_stride
    before, after = (full([*leading, n], 0, paddle.float32, weights.place) for n in (covered, strides - summaries + 1))
    padded = paddle.concat([before, weights, after], axis=2)
    of_strides = paddle.add_n([padded[:, :, shift : shift + strides] for shift in range(1, covered + 1)])
    return of_strides.reshape([*leading, blocks, -1]).sum(axis=-1)


def _replace(condition: Tensor, number: float, values: Tensor) -> Tensor:
    return paddle.where(condition.expand(values.shape), full(values.shape, number, values.dtype, values.place), values)
