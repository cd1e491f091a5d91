"""From a model's inputs to its mask, and what a mask says about its batch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._batching.documents import documents_from_mask
from .._core.arrays import Ints
from .._core.checks import host_array, integer_array
from ..masks import FlashMask, families

INDICES = "attn_mask_startend_row_indices"


def batch_mask(indices: Any, attention_mask: Any, batch: int, queries: int, keys: int) -> FlashMask:
    """The mask of a decoder's forward pass. As in the trainers' models, indices win over an ``attention_mask``."""
    if indices is None and attention_mask is None:
        return families.causal(keys, num_queries=queries)
    if indices is None:
        name, mask = "attention_mask", _from_attention_mask(attention_mask, queries)
    elif isinstance(indices, FlashMask):
        name, mask = INDICES, indices
    else:
        array = integer_array(INDICES, indices)
        name, mask = INDICES, FlashMask(array, causal=not _are_two_way(array, queries), num_queries=queries)
    if mask.shape[0] not in (1, batch) or mask.shape[2:] != (queries, keys):
        raise ValueError(
            f"{name} must describe {batch} rows of {queries} new and {keys - queries} cached tokens, "
            f"got {mask.shape[0]} rows of {mask.num_queries} queries and {mask.num_keys} keys"
        )
    return mask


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
    """Whether this is a ``[batch, keys]`` mask that numbers a row's documents 1, 2, 3..."""
    if attention_mask is None or np.ndim(attention_mask) != 2:
        return False
    return bool((host_array("attention_mask", attention_mask) > 1).any())


def _from_attention_mask(attention_mask: Any, queries: int) -> FlashMask:
    array = host_array("attention_mask", attention_mask)
    if array.ndim not in (2, 3, 4) or (array < 0).any():
        raise ValueError(
            "attention_mask must be [batch, keys], [batch, queries, keys] or [batch, heads, queries, keys], with 0 for "
            f"what is hidden and nothing negative; got shape {list(array.shape)} and a least value of {array.min()}"
        )
    if not array.any() and (array.ndim > 2 or array.dtype.kind == "f"):
        raise ValueError(
            "attention_mask is 0 everywhere, which hides every key; if it is meant to be added to the scores, "
            "pass attention_mask == 0 instead"
        )
    if array.ndim > 2:
        return FlashMask.from_dense(array != 0)
    if numbers_documents(array):
        documents, keys = documents_from_mask(array, array.shape), array.shape[1]
        ends = np.zeros(array.shape, np.int64)
        ends.flat[documents.indices] = documents.indices[documents.ends() - 1] % keys + 1
        return FlashMask(np.maximum(ends - (keys - queries), 0), causal=True, num_queries=queries)
    if array.all():
        return families.causal(array.shape[1], num_queries=queries)
    return FlashMask(np.where(array, queries, 0), causal=True, num_queries=queries)


def last_rows(mask: FlashMask) -> NDArray[Any]:
    """``[batch, keys]``: one past the last row that sees each key, and 0 for padding, which none sees."""
    return np.where(mask.ends > mask.starts, mask.ends, 0).max(axis=(1, 2))


def document_lengths(mask: FlashMask) -> NDArray[Any]:
    """The real tokens in each document of a square mask. A document ends where no later row sees into it."""
    ends = last_rows(mask)
    lengths = np.bincount(_starts_document(ends).cumsum()[ends.ravel() > 0])
    return lengths[lengths > 0]


def _starts_document(ends: Ints) -> NDArray[np.bool_]:
    """Return ``[batch, length]``: whether no earlier key is seen by this row or a later one, given `last_rows`."""
    furthest_so_far = np.maximum.accumulate(ends, axis=1)
    starts = np.ones(ends.shape, bool)
    starts[:, 1:] = furthest_so_far[:, :-1] <= np.arange(1, ends.shape[1])
    return starts


def _sees_previous_token(mask: FlashMask, real: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return ``[batch, length]``: whether each row of a square mask sees the last ``real`` token before it."""
    rows = np.arange(mask.num_keys)
    last_real = np.maximum.accumulate(np.where(real, rows, 0), axis=1)
    previous = last_real[:, None, None, :-1]
    starts = np.take_along_axis(mask.starts, previous, axis=-1)
    ends = np.take_along_axis(mask.ends, previous, axis=-1)
    sees = np.zeros(real.shape, bool)
    sees[:, 1:] = ((starts <= rows[1:]) & (rows[1:] < ends)).any(axis=(1, 2))
    return sees


def has_branches(mask: FlashMask) -> bool:
    """Return whether a document of a square mask forks, as it does where several answers share a prompt.

    In the row ``p p a a b``, the answer ``b`` sees the prompt ``p p`` but not the ``a`` just before it. So it lies
    further from the prompt in columns than in positions.
    """
    ends = last_rows(mask)
    real = ends > 0
    return bool((real & ~_starts_document(ends) & ~_sees_previous_token(mask, real)).any())


def is_plain_causal(mask: FlashMask) -> bool:
    """Return whether each real token sees just the keys up to its own, so that causal attention needs no mask."""
    cached = mask.num_keys - mask.num_queries
    real = (last_rows(mask) > 0)[:, None]
    real_rows = real.sum(axis=-1, keepdims=True) - cached
    own_row = np.maximum(np.arange(mask.num_keys) - cached, 0)
    seen_from_own_row_on = (mask.starts[:, :, 0] == own_row) & (mask.ends[:, :, 0] >= real_rows)
    padding_comes_last = (real[..., 1:] <= real[..., :-1]).all()
    return bool(padding_comes_last and (seen_from_own_row_on | ~real).all())


def positions_cross_mask(positions: NDArray[Any], mask: FlashMask) -> bool:
    """Whether ``[batch, length]`` positions start again, at 0 then 1, on a token that sees the real one before it."""
    real = last_rows(mask) > 0
    sees_previous = _sees_previous_token(mask, real)[:, 1:-1]
    restarts = (positions[:, 1:-1] == 0) & (positions[:, 2:] == 1)
    return bool((restarts & sees_previous & real[:, 1:-1] & real[:, 2:]).any())


def positions_follow_columns(positions: NDArray[Any], mask: FlashMask) -> bool:
    """Whether each key is as many positions as columns away from the last real token that sees it."""
    ends, positions = np.broadcast_arrays(last_rows(mask), positions)
    columns = np.arange(mask.num_keys)
    last_real = np.maximum.accumulate(np.where(ends > 0, columns, 0), axis=1)
    offsets = columns - positions
    readers = np.take_along_axis(last_real, np.maximum(ends - 1, 0), axis=1)
    return bool((np.take_along_axis(offsets, readers, axis=1) == offsets)[ends > 0].all())
