"""Choosing each row's key blocks from the weights of the compressed branch (equations 9 to 11 of the paper).

The smallest difference in rounding can swap one block for another, so nothing here may depend on what follows a row.
The shapes of each step follow from its position in the document alone, and ties go to the block nearer the row.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import paddle
from einops import rearrange
from paddle import Tensor

from .._core.arrays import ceil_div
from .._core.paddle_compat import Place
from .._core.slices import pad
from .._core.tensors import keep_where, masked_fill, on_device
from .layout import BlockSizes, DocumentLayout

MAX_STEP_WEIGHTS = 2**21
"""The most attention weights that one step holds, unless a single row has more."""


@paddle.no_grad()
def choose_blocks(query: Tensor, compressed_key: Tensor, layout: DocumentLayout, scale: float) -> Tensor:
    """Return the most important key blocks that each row can see, then -1, as int32 ``[tokens, kv heads, count]``.

    Args:
        query: ``[tokens, heads, dim]``.
        compressed_key: ``[compressed, kv heads, dim]``.
        layout: Where the documents and their compressed keys lie.
        scale: The compressed branch's factor on ``q.k``.
    """
    tokens, heads, _ = query.shape
    sizes = layout.sizes
    every_visible_block = _every_visible_block(layout, compressed_key.shape[1], query.place)
    # A row that sees at most block_count blocks takes them all, so only the later rows of long documents choose.
    rows_without_choice = sizes.block_size * sizes.block_count
    lengths = np.diff(layout.bounds)
    long_documents = np.flatnonzero(lengths > rows_without_choice)
    if not long_documents.size:
        return every_visible_block

    # A step is never longer than the rows before it, so it ends within twice the document's length.
    tables = _position_tables(2 * int(lengths.max()), sizes, query.place)
    pieces = []
    rows_done = 0
    for document in long_documents:
        start, end = layout.bounds[document : document + 2].tolist()
        first_key, end_key = layout.compressed_bounds[document : document + 2].tolist()
        pieces.append(every_visible_block[rows_done : start + rows_without_choice])
        for positions in _steps(rows_without_choice, end - start, heads, sizes):
            # A document's last step is padded to its full size, so that it rounds as it would in a longer document.
            rows = slice(start + positions.start, min(start + positions.stop, end))
            num_keys = int(sizes.num_compressed(positions.stop))
            keys = slice(first_key, min(first_key + num_keys, end_key))
            step_query = pad(query[rows].astype("float32") * scale, 0, positions.stop - positions.start)
            step_key = pad(compressed_key[keys].astype("float32"), 0, num_keys)
            chosen = _choose_in_step(step_query, step_key, positions, tables, sizes)
            pieces.append(chosen[: rows.stop - rows.start])
        rows_done = end
    if rows_done < tokens:
        pieces.append(every_visible_block[rows_done:])
    return paddle.concat(pieces)


def _every_visible_block(layout: DocumentLayout, kv_heads: int, place: Place) -> Tensor:
    """Return int32 ``[tokens, kv heads, count]``: the blocks 0, 1, 2 and so on up to each row's own, then -1."""
    own_block = on_device((layout.positions // layout.sizes.block_size).astype(np.int32), place)
    slots = on_device(np.arange(layout.sizes.block_count, dtype=np.int32), place)
    is_visible = slots <= own_block.reshape([-1, 1, 1])
    return keep_where(slots.expand(is_visible.shape), is_visible, -1).tile([1, kv_heads, 1])


class _PositionTables(NamedTuple):
    """These int32 tables on the device are indexed by a position in a document. Each step takes slices of them."""

    counting: Tensor
    """``[2 * positions]``: 0, 1, 2 and so on."""
    own_block: Tensor
    """``[positions, 1]``: the block that holds the position."""
    num_visible_keys: Tensor
    """``[positions, 1]``: how many compressed keys have ended by the position."""


def _position_tables(num_positions: int, sizes: BlockSizes, place: Place) -> _PositionTables:
    # An upload waits for the device. Tables whose length is a power of two are uploaded once for many batches.
    positions = np.arange(1 << (num_positions - 1).bit_length(), dtype=np.int32)[:, None]
    return _PositionTables(
        counting=on_device(np.arange(2 * len(positions), dtype=np.int32), place),
        own_block=on_device(positions // sizes.block_size, place),
        num_visible_keys=on_device(sizes.num_compressed(positions + 1), place),
    )


def _steps(start: int, length: int, heads: int, sizes: BlockSizes) -> Iterator[slice]:
    """Yield consecutive ranges of positions from ``start`` until they cover ``length``. The last may pass it.

    Each range has at most `MAX_STEP_WEIGHTS` weights, and the ranges are the same for every ``length``.
    """

    def rows_that_fit(end: int) -> int:
        """Return how many rows fit in a step if each has a weight for every compressed key before ``end``."""
        return MAX_STEP_WEIGHTS // (heads * int(sizes.num_compressed(end)))

    while start < length:
        # Short steps near a document's start keep the last step's padding small beside the document's own work.
        most_rows = min(start // 8, rows_that_fit(start))
        rows = max(1, min(most_rows, rows_that_fit(start + most_rows)))
        yield slice(start, start + rows)
        start += rows


def _choose_in_step(query: Tensor, key: Tensor, positions: slice, tables: _PositionTables, sizes: BlockSizes) -> Tensor:
    """Return the int32 ``[rows, kv heads, count]`` blocks of the scaled queries at these positions of one document.

    ``query`` is ``[rows, heads, dim]``, and ``key`` holds the document's first compressed keys.
    """
    is_future_key = tables.counting[: key.shape[0]] >= tables.num_visible_keys[positions]
    weights = _group_weights(query, key, is_future_key)

    num_blocks = ceil_div(positions.stop, sizes.block_size)
    importance = _block_importance(weights, num_blocks, sizes)
    importance = keep_where(importance, importance >= 0, 0)  # Even a row of NaNs must list distinct blocks.

    blocks = tables.counting[:num_blocks]
    own_block = tables.own_block[positions]
    always_chosen = (blocks < sizes.initial_blocks) | (blocks > own_block - sizes.local_blocks)
    importance = masked_fill(importance, always_chosen, float("inf"))
    importance = masked_fill(importance, blocks > own_block, -1)

    chosen = _stable_topk(importance, sizes.block_count, tables.counting)
    return rearrange(chosen, "kv rows count -> rows kv count").astype("int32")


def _group_weights(query: Tensor, key: Tensor, is_future_key: Tensor) -> Tensor:
    """Return the softmax weights, summed over the query heads of each group, as ``[kv heads, rows, keys]``.

    ``query`` is ``[rows, heads, dim]`` and already scaled, ``key`` is ``[keys, kv heads, dim]``, and ``is_future_key``
    is boolean ``[rows, keys]``.
    """
    rows = query.shape[0]
    query = rearrange(query, "rows (kv group) dim -> kv (group rows) dim", kv=key.shape[1])
    key = rearrange(key, "keys kv dim -> kv keys dim")
    logits = paddle.matmul(query, key, transpose_y=True)
    logits = rearrange(logits, "kv (group rows) keys -> kv group rows keys", rows=rows)
    # The attention kernel's LSE would save a pass, but it comes from logits that were rounded differently. A weight
    # that should be exactly 1 would then be off by a little, and that noise would decide between tied blocks.
    weights = paddle.nn.functional.softmax(masked_fill(logits, is_future_key, float("-inf")), axis=-1)
    return weights.sum(axis=1)


def _block_importance(weights: Tensor, num_blocks: int, sizes: BlockSizes) -> Tensor:
    """Turn the compressed keys' weights, ``[kv heads, rows, keys]``, into ``[kv heads, rows, blocks]``.

    A key gives its weight to each stride of tokens that it covers, and a block adds up its strides. With keys that
    cover two strides and blocks of two strides, the weights ``a b c`` give::

        strides   a  a+b  b+c  c
        blocks    2a+b    b+2c
    """
    kv_heads, rows, _ = weights.shape
    strides_per_key = sizes.compress_size // sizes.compress_stride
    num_strides = num_blocks * sizes.block_size // sizes.compress_stride

    padded = pad(weights, 2, num_strides + strides_per_key - 1, before=strides_per_key - 1)
    shifted = [padded[:, :, shift : shift + num_strides] for shift in range(strides_per_key)]
    stride_importance = paddle.add_n(shifted)
    return stride_importance.reshape([kv_heads, rows, num_blocks, -1]).sum(axis=-1)


def _stable_topk(values: Tensor, count: int, counting: Tensor) -> Tensor:
    """Return the indices of the ``count`` largest values along the last axis. Of equal values, the later ones win.

    ``topk`` leaves ties open, so it only finds the smallest value that gets in. A second ``topk`` ranks priorities
    that can't tie. ``counting`` is 0, 1, 2 and so on, at least twice as long as the axis. For a count of 3::

        values      9  4  4  1  4      the third largest is 4
        priority    5  1  2 -1  4      5 + index above it, the index at it, and -1 below it
        result      0  4  2
    """
    length = values.shape[-1]
    threshold = values.topk(count)[0][..., -1:]
    priority_if_tied = counting[:length].expand(values.shape)
    priority_if_above = counting[length : 2 * length].expand(values.shape)
    priority = paddle.where(values > threshold, priority_if_above, priority_if_tied)
    return masked_fill(priority, values < threshold, -1).topk(count)[1]
