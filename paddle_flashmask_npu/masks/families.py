"""A builder for each family of masks. In the docstrings, row ``i`` is a query and column ``j`` is a key."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from .._core.arrays import Ints
from .._core.checks import MAX_TOKENS, check_int, check_iterable, integer_list
from .flashmask import FlashMask, from_runs
from .intervals import diagonal_rows


def full(length: int, *, num_queries: int | None = None) -> FlashMask:
    """Every row sees every column."""
    keys, queries = _size(length, num_queries)
    return from_runs([(np.zeros(keys, np.int32), queries)], queries, causal=False)


def causal(length: int, *, num_queries: int | None = None) -> FlashMask:
    """``j <= i``, with the diagonal at the bottom right."""
    keys, queries = _size(length, num_queries)
    return from_runs([(diagonal_rows(queries, keys), queries)], queries, causal=True)


def sliding_window(length: int, left: int, right: int = 0) -> FlashMask:
    """``i - left <= j <= i + right``."""
    return full(length).with_window((check_int("left", left), check_int("right", right)))


def document(lengths: Any) -> FlashMask:
    """Both lie in one document."""
    starts, ends = _bounds_of_each_token(_lengths("lengths", lengths))
    return from_runs([(starts, ends)], len(ends), causal=False)


def causal_document(lengths: Any) -> FlashMask:
    """Both lie in one document, and ``j <= i``."""
    return _causal_until(_bounds_of_each_token(_lengths("lengths", lengths))[1])


def shared_question(documents: Iterable[Any]) -> FlashMask:
    """``j <= i`` in one document, and ``j`` lies in its prompt or in the same answer as ``i``.

    Each document is a list of lengths: its prompt's, then each answer's.
    """
    documents = check_iterable("documents", documents, "[prompt length, answer length, ...]")
    parts = [integer_list(f"documents[{n}]", lengths) for n, lengths in enumerate(documents)]
    counts = np.array([len(lengths) for lengths in parts if len(lengths)], np.int64)
    lengths = _lengths("documents", np.concatenate([counts[:0], *parts]))
    ends, last_parts = lengths.cumsum(), counts.cumsum() - 1
    ends[last_parts - counts + 1] = ends[last_parts]
    return _causal_until(ends.repeat(lengths))


def global_window(length: int, num_global: int, window: int) -> FlashMask:
    """Either is among the first ``num_global`` tokens, or ``abs(i - j) <= window``."""
    length = _size(length)[0]
    num_global, window = min(check_int("num_global", num_global), length), check_int("window", window)
    first = np.maximum(diagonal_rows(length, length, -window), num_global)
    last = diagonal_rows(length, length, window + 1)
    first[:num_global], last[:num_global] = num_global, length
    return from_runs([(0, num_global), (first, last)], length, causal=False)


def causal_blockwise(lengths: Any) -> FlashMask:
    """``j <= i``, and both lie in one block or ``i`` lies in the last block."""
    lengths = _lengths("lengths", lengths)
    ends, last_block = _bounds_of_each_token(lengths)[1], lengths[:-1].sum()
    return from_runs([(np.arange(len(ends)), ends), (np.maximum(ends, last_block), len(ends))], len(ends), causal=True)


def prefix_lm(length: int, prefix_length: int) -> FlashMask:
    """``j <= i``, or ``j`` lies in the prefix."""
    length = _size(length)[0]
    return prefix_lm_document([length], [check_int("prefix_length", prefix_length, maximum=length)])


def prefix_lm_document(lengths: Any, prefix_lengths: Any) -> FlashMask:
    """`prefix_lm` within each document."""
    lengths, prefixes = _lengths("lengths", lengths), integer_list("prefix_lengths", prefix_lengths)
    if len(prefixes) != len(lengths):
        raise ValueError(f"prefix_lengths needs one entry for each of {len(lengths)} documents, got {len(prefixes)}")
    if (prefixes > lengths).any():
        at = np.argmax(prefixes > lengths)
        raise ValueError(f"prefix_lengths[{at}] must be at most its document's {lengths[at]}, got {prefixes[at]}")
    starts, ends = _bounds_of_each_token(lengths)
    columns = np.arange(len(ends))
    in_prefix = columns < starts + prefixes.repeat(lengths)
    return from_runs([(np.where(in_prefix, starts, columns), ends)], len(ends), causal=False)


def qk_sparse(length: int, *, dropped_keys: Any = (), dropped_rows: tuple[int, int] = (0, 0)) -> FlashMask:
    """``j <= i``, unless ``j`` is listed in ``dropped_keys`` or ``dropped_rows[0] <= i < dropped_rows[1]``."""
    length = _size(length)[0]
    rows = integer_list("dropped_rows", dropped_rows, maximum=length)
    if len(rows) != 2 or rows[0] > rows[1]:
        raise ValueError(f"dropped_rows must be (start, end) with start <= end, got {dropped_rows!r:.60}")
    first = np.arange(length)
    first[integer_list("dropped_keys", dropped_keys, maximum=length - 1)] = length
    return from_runs([(first, rows[0]), (np.maximum(first, rows[1]), length)], length, causal=True)


def eviction(expiry: Any) -> FlashMask:
    """``j <= i < expiry[j]``."""
    expiry = integer_list("expiry", expiry, maximum=2**63 - 1, longest=MAX_TOKENS)
    return _causal_until(np.minimum(expiry, len(expiry)))


def hash_sparse(buckets: Any) -> FlashMask:
    """``j <= i``, and ``buckets[i] == buckets[j]``. The tokens must come sorted by bucket."""
    buckets = integer_list("buckets", buckets, minimum=-(2**63), maximum=2**63 - 1, longest=MAX_TOKENS)
    falls = np.flatnonzero(buckets[1:] < buckets[:-1])
    if falls.size:
        at = falls[0] + 1
        raise ValueError(f"buckets must be sorted, got {buckets[at]} after {buckets[at - 1]} at position {at}")
    return causal_document(np.diff(np.flatnonzero(buckets[1:] != buckets[:-1]) + 1, prepend=0, append=len(buckets)))


def _causal_until(ends: Ints) -> FlashMask:
    return from_runs([(np.arange(len(ends), dtype=np.int32), ends)], len(ends), causal=True)


def _size(length: int, num_queries: int | None = None) -> tuple[int, int]:
    keys = check_int("length", length, maximum=MAX_TOKENS)
    return keys, keys if num_queries is None else check_int("num_queries", num_queries, maximum=MAX_TOKENS)


def _lengths(name: str, lengths: Any) -> Ints:
    checked = integer_list(name, lengths, longest=MAX_TOKENS)
    if checked.sum() > MAX_TOKENS:
        raise ValueError(f"{name} add up to {checked.sum()} tokens; a sequence has at most {MAX_TOKENS}")
    return checked


def _bounds_of_each_token(lengths: Ints) -> tuple[Ints, Ints]:
    ends = lengths.cumsum()
    return (ends - lengths).astype(np.int32).repeat(lengths), ends.astype(np.int32).repeat(lengths)
