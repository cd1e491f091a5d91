"""Makes the mask that a model's inputs describe, and reads documents and padding back out of a mask.

A mask holds runs for each key: the rows from a run's ``start`` up to its ``end`` see that key.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._batching.documents import documents_from_mask
from .._core.arrays import Ints
from .._core.checks import host_array, integer_array
from .._dispatch.mask_cache import given_mask
from ..masks import FlashMask, families, join
from ..masks.flashmask import column_runs
from ..masks.intervals import FEW_RUNS

INDICES = "attn_mask_startend_row_indices"
_HIDING_SCORE = -5000  # Models add -1e4 or less, which bfloat16 rounds up a little. Its exponential is 0 in any dtype.


def batch_mask(indices: Any, attention_mask: Any, batch: int, queries: int, keys: int) -> FlashMask:
    """Return the mask of a decoder's forward pass over ``queries`` new tokens and ``keys - queries`` cached ones.

    As in the trainers' models, indices win over an ``attention_mask``, and with neither the mask is causal.
    """
    if indices is None and attention_mask is None:
        return families.causal(keys, num_queries=queries)
    if indices is None:
        mask = _from_attention_mask(attention_mask, queries)
    elif isinstance(indices, FlashMask):
        mask = indices
    else:
        array = integer_array(INDICES, indices)
        mask = FlashMask(array, causal=not _are_two_way(array, queries), num_queries=queries)
    if mask.shape[0] not in (1, batch) or mask.shape[2:] != (queries, keys):
        name = "attention_mask" if indices is None else INDICES
        raise ValueError(
            f"{name} must describe {batch} rows of {queries} new and {keys - queries} cached tokens, "
            f"got {mask.shape[0]} rows of {mask.num_queries} queries and {mask.num_keys} keys"
        )
    return mask


def layer_mask(indices: Any, attention_mask: Any, causal: bool, queries: int, keys: int) -> FlashMask:
    """Return the mask of an attention layer that is called outside a decoder, where a dense mask is always additive."""
    if isinstance(indices, FlashMask):
        return indices
    if indices is not None:
        array = integer_array(INDICES, indices)
        columns = array.shape[3] if array.ndim == 4 else 1
        is_causal = columns == 1 or (columns == 2 and causal and not _are_two_way(array, queries))
        return given_mask(array, is_causal, None, queries, keys)
    if attention_mask is None:
        return given_mask(None, bool(causal), None, queries, keys)
    visible = visible_keys(host_array("attention_mask", attention_mask))[..., :keys]
    return FlashMask.from_dense(np.broadcast_to(visible, (*visible.shape[:-2], queries, keys)))


def with_prefix(mask: FlashMask, prefix_length: int) -> FlashMask:
    """Return the mask with that many keys in front, which every row sees: prefix tuning's trained keys and values."""
    shifted = join([families.full(prefix_length), mask]).slice(slice(prefix_length, None))
    prefix = FlashMask.from_ranges([[0, mask.num_queries]], [[0, prefix_length]], *shifted.shape[2:])
    return shifted | prefix


def index_columns(indices: Any) -> int:
    """Return how many keys a model's indices describe."""
    if isinstance(indices, FlashMask):
        return indices.num_keys
    shape = np.shape(indices)
    return shape[min(len(shape), 3) - 1] if shape else 0


def _are_two_way(indices: Ints, queries: int) -> bool:
    """Return whether indices are meant for ``causal=False``, since a model's arguments carry no such flag.

    Only pairs ``(a, b)`` have both meanings. A two-way pair shows its column to the rows from ``b`` up to ``a``, and
    these include the column's own row. A causal pair hides the rows from ``a`` up to ``b``, so ``a <= b``.
    """
    if indices.ndim != 4 or indices.shape[3] != 2:
        return indices.shape[3:] == (4,)
    first, second = np.moveaxis(indices, 3, 0)
    keys = indices.shape[2]
    own_row = np.maximum(np.arange(keys) - (keys - queries), 0)
    shows_own_row = (second <= own_row) & (own_row < first)
    # Padding is shown to no row by the two-way reading, and to all or none of the later rows by the causal one.
    hides_no_later_row = (first == second) | (second <= own_row)
    hides_all_later_rows = (first <= own_row) & (second >= queries)
    padding = (first <= second) & (hides_no_later_row | hides_all_later_rows)
    return bool(shows_own_row.any() and (shows_own_row | padding).all())


def numbers_documents(attention_mask: Any) -> bool:
    """Return whether this is a ``[batch, keys]`` mask that numbers a row's documents 1, 2, 3 and so on."""
    if attention_mask is None or np.ndim(attention_mask) != 2:
        return False
    return bool((host_array("attention_mask", attention_mask) > 1).any())


def _from_attention_mask(attention_mask: Any, queries: int) -> FlashMask:
    """Return the mask of a dense ``attention_mask``, or the causal mask of a ``[batch, keys]`` one."""
    array = host_array("attention_mask", attention_mask)
    if array.ndim not in (2, 3, 4):
        raise ValueError(
            "attention_mask must be [batch, keys], [batch, queries, keys] or [batch, heads, queries, keys], "
            f"got shape {list(array.shape)}"
        )
    visible = visible_keys(array)
    if array.ndim > 2 and not visible.any():
        raise ValueError("attention_mask hides every key; it must be 0 or False only for what is hidden")
    if array.ndim > 2 and array.shape[-2] == 1 < queries:  # One row for all queries marks the padding.
        return families.causal(array.shape[-1], num_queries=queries) & FlashMask.from_dense(
            np.broadcast_to(visible, (*array.shape[:-2], queries, array.shape[-1]))
        )
    if array.ndim > 2:
        return FlashMask.from_dense(visible)
    if numbers_documents(array):
        cached = array.shape[1] - queries
        return FlashMask(np.maximum(_document_ends(array) - cached, 0), causal=True, num_queries=queries)
    if visible.all():
        return families.causal(array.shape[1], num_queries=queries)
    return FlashMask(np.where(visible, queries, 0), causal=True, num_queries=queries)


def visible_keys(attention_mask: NDArray[Any]) -> NDArray[np.bool_]:
    """Return what a mask shows. One with a negative number, or of floats that are all 0, is added to the scores."""
    is_additive = (attention_mask < 0).any() or (attention_mask.dtype.kind == "f" and not attention_mask.any())
    if not is_additive:
        return attention_mask != 0
    visible = attention_mask == 0
    others = attention_mask[~visible & ~(attention_mask <= _HIDING_SCORE)]
    if others.size:
        raise ValueError(
            f"an attention_mask that is added to the scores must hold only 0 and numbers of {_HIDING_SCORE} or less, "
            f"got {others[0]}; a model takes no other bias"
        )
    return visible


def _document_ends(numbers: Ints) -> Ints:
    """Return the column just past each token's document: the numbers ``1 1 2 2 0`` give ``2 2 4 4 0``."""
    documents = documents_from_mask(numbers, numbers.shape)
    last_tokens = documents.indices[documents.ends() - 1]  # For each real token, as an index into the flat batch.
    ends = np.zeros(numbers.shape, np.int64)
    ends.flat[documents.indices] = last_tokens % numbers.shape[1] + 1
    return ends


def last_rows(mask: FlashMask) -> Ints:
    """Return ``[batch, keys]``: one past the last row that sees each key, and 0 for padding, which none sees."""
    _, last_ends = column_runs(mask).first_and_last_rows()
    return last_ends.reshape(*mask.shape[:2], mask.num_keys).max(axis=1)


def document_lengths(mask: FlashMask) -> Ints:
    """Return how many real tokens each document of a square mask has. It ends where no later row sees into it.

    If the keys' last rows are ``2 2 4 4 0``, documents start at columns 0, 2 and 4. The last is only padding, so the
    lengths are ``2 2``.
    """
    ends = last_rows(mask)
    document_numbers = _starts_document(ends).cumsum()
    lengths = np.bincount(document_numbers[ends.ravel() > 0])
    return lengths[lengths > 0]


def _starts_document(ends: Ints) -> NDArray[np.bool_]:
    """Return ``[batch, length]``: whether no earlier key is seen by this row or a later one, given `last_rows`."""
    furthest_so_far = np.maximum.accumulate(ends, axis=1)
    starts = np.ones(ends.shape, bool)
    starts[:, 1:] = furthest_so_far[:, :-1] <= np.arange(1, ends.shape[1])
    return starts


def _sees_previous_token(mask: FlashMask, real: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return ``[batch, length]``: whether each ``real`` row of a square mask sees the last real token before it."""
    rows = np.arange(mask.num_keys)
    batch, heads, _, keys = mask.shape
    # A real key's reader is the next real row. Rows of padding in between are never asked about.
    next_real = np.minimum.accumulate(np.where(real, rows, keys)[:, ::-1], axis=1)[:, ::-1]
    readers = np.concatenate([next_real[:, 1:], np.full((batch, 1), keys)], axis=1)
    sees = np.zeros(real.shape, bool)
    for runs in column_runs(mask).parts():
        batch_row = runs.column // (heads * keys)
        reader = readers[batch_row, runs.column % keys]
        inside = (runs.start <= reader) & (reader < runs.end)
        sees[batch_row[inside], reader[inside]] = True
    return sees


def has_branches(mask: FlashMask) -> bool:
    """Return whether a document of a square mask forks, as it does where several answers share a prompt.

    In the row ``p p a a b``, the answer ``b`` sees the prompt ``p p`` but not the ``a`` just before it. So it lies
    further from the prompt in columns than in positions.
    """
    ends = last_rows(mask)
    real = ends > 0
    return bool((real & ~_starts_document(ends) & ~_sees_previous_token(mask, real)).any())


def skips_cached_tokens(mask: FlashMask) -> bool:
    """Return whether a new token sees no later key, and skips one between the first that it sees and its own."""
    visible = mask.to_dense()
    own_column = np.arange(mask.num_queries) + mask.num_keys - mask.num_queries
    if (visible & (np.arange(mask.num_keys) > own_column[:, None])).any():
        return False
    seen = visible.sum(axis=-1)
    return bool(((seen > 0) & (seen < own_column + 1 - visible.argmax(axis=-1))).any())


def is_plain_causal(mask: FlashMask) -> bool:
    """Return whether each real token sees just the keys up to its own, so that causal attention needs no mask."""
    if mask.max_runs > FEW_RUNS:
        return False
    cached = mask.num_keys - mask.num_queries
    real = (last_rows(mask) > 0)[:, None]
    real_rows = real.sum(axis=-1, keepdims=True) - cached
    own_row = np.maximum(np.arange(mask.num_keys) - cached, 0)
    seen_from_own_row_on = (mask.starts[:, :, 0] == own_row) & (mask.ends[:, :, 0] >= real_rows)
    padding_comes_last = (real[..., 1:] <= real[..., :-1]).all()
    return bool(padding_comes_last and (seen_from_own_row_on | ~real).all())


def positions_cross_mask(positions: Ints, mask: FlashMask) -> bool:
    """Return whether ``[batch, length]`` positions start again on a token that still sees the real one before it.

    So it is for ``0 1 2 0 1`` under a plain causal mask: two documents were packed, and their mask was lost. Only a 0
    that a 1 follows counts, since padding may have any position.
    """
    real = last_rows(mask) > 0
    sees_previous = _sees_previous_token(mask, real)[:, 1:-1]
    restarts = (positions[:, 1:-1] == 0) & (positions[:, 2:] == 1)
    return bool((restarts & sees_previous & real[:, 1:-1] & real[:, 2:]).any())


def positions_follow_columns(positions: Ints, mask: FlashMask) -> bool:
    """Return whether each key is as many positions as columns away from the last real token that sees it.

    A prompt and two answers at positions ``0 1 2 3 2`` have the offsets ``0 0 0 0 2`` from their columns. The last
    token sees the prompt and has another offset, so the result is False.
    """
    ends, positions = np.broadcast_arrays(last_rows(mask), positions)
    real = ends > 0
    columns = np.arange(mask.num_keys)
    last_real = np.maximum.accumulate(np.where(real, columns, 0), axis=1)
    last_readers = np.take_along_axis(last_real, np.maximum(ends - 1, 0), axis=1)
    offsets = columns - positions
    reader_offsets = np.take_along_axis(offsets, last_readers, axis=1)
    return bool((reader_offsets == offsets)[real].all())
