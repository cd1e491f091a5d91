"""A builder for each family of masks.

In the docstrings, row ``i`` is a query and column ``j`` is a key. The code says the same thing from the column's side:
which runs of rows see it.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from .._core.arrays import Ints
from .._core.checks import MAX_TOKENS, check_int, check_iterable, integer_list
from .._core.untraced import untraced
from .flashmask import FlashMask, from_runs
from .intervals import diagonal_rows

_INT64 = np.iinfo(np.int64)


@untraced
def full(length: int, *, num_queries: int | None = None) -> FlashMask:
    """Return the mask in which every query sees every key.

    Args:
        length: The number of keys.
        num_queries: The number of queries. By default it is ``length``.

    Returns:
        A mask of shape ``(1, 1, num_queries, length)``.

    Example:
        >>> print(fm.masks.full(3, num_queries=2).to_dense()[0, 0].astype(int))
        [[1 1 1]
         [1 1 1]]
    """
    queries, keys = _checked_size(length, num_queries)
    return from_runs([(np.zeros(keys, np.int32), queries)], queries, causal=False)


@untraced
def causal(length: int, *, num_queries: int | None = None) -> FlashMask:
    """Return the mask in which a query sees its own key and all earlier ones: ``j <= i``.

    Args:
        length: The number of keys.
        num_queries: The number of queries. By default it is ``length``. The diagonal ends at the bottom right, so the
            last query always sees every key.

    Returns:
        A mask of shape ``(1, 1, num_queries, length)``.

    Example:
        >>> print(fm.masks.causal(4, num_queries=3).to_dense()[0, 0].astype(int))
        [[1 1 0 0]
         [1 1 1 0]
         [1 1 1 1]]
    """
    queries, keys = _checked_size(length, num_queries)
    return from_runs([(diagonal_rows(queries, keys), queries)], queries, causal=True)


@untraced
def sliding_window(length: int, left: int, right: int = 0) -> FlashMask:
    """Return the mask in which a query sees the keys near its own: ``i - left <= j <= i + right``.

    Args:
        length: The number of tokens.
        left: How many earlier keys a query sees. A model's ``sliding_window=w`` is ``left = w - 1``.
        right: How many later keys a query sees.

    Returns:
        A mask of shape ``(1, 1, length, length)``.

    Example:
        >>> print(fm.masks.sliding_window(4, left=1).to_dense()[0, 0].astype(int))
        [[1 0 0 0]
         [1 1 0 0]
         [0 1 1 0]
         [0 0 1 1]]
    """
    return full(length).with_window((check_int("left", left), check_int("right", right)))


@untraced
def document(lengths: ArrayLike) -> FlashMask:
    """Return the mask of packed documents, in which a query sees every key of its own document.

    Args:
        lengths: Integers ``[documents]``: the tokens in each document.

    Returns:
        A square mask of ``sum(lengths)`` tokens.

    Example:
        >>> print(fm.masks.document([2, 3]).to_dense()[0, 0].astype(int))
        [[1 1 0 0 0]
         [1 1 0 0 0]
         [0 0 1 1 1]
         [0 0 1 1 1]
         [0 0 1 1 1]]
    """
    starts, ends = _document_bounds(checked_lengths("lengths", lengths))
    return from_runs([(starts, ends)], len(ends), causal=False)


@untraced
def causal_document(lengths: ArrayLike) -> FlashMask:
    """Return the mask of packed documents, in which a query sees the keys of its own document with ``j <= i``.

    Args:
        lengths: Integers ``[documents]``: the tokens in each document.

    Returns:
        A square mask of ``sum(lengths)`` tokens.

    Example:
        >>> print(fm.masks.causal_document([2, 3]).to_dense()[0, 0].astype(int))
        [[1 0 0 0 0]
         [1 1 0 0 0]
         [0 0 1 0 0]
         [0 0 1 1 0]
         [0 0 1 1 1]]
    """
    _, ends = _document_bounds(checked_lengths("lengths", lengths))
    return _causal_until(ends)


@untraced
def shared_question(documents: Iterable[ArrayLike]) -> FlashMask:
    """Return the causal mask of documents in which several answers share one prompt, as in preference training.

    A query sees the keys with ``j <= i`` that lie in its document's prompt or in its own answer.

    Args:
        documents: For each document, a list of lengths: its prompt's, and then each answer's.

    Returns:
        A square mask of as many tokens as all the lengths add up to.

    Example:
        A prompt of two tokens has an answer of one token and an answer of two.

        >>> print(fm.masks.shared_question([[2, 1, 2]]).to_dense()[0, 0].astype(int))
        [[1 0 0 0 0]
         [1 1 0 0 0]
         [1 1 1 0 0]
         [1 1 0 1 0]
         [1 1 0 1 1]]
    """
    documents = check_iterable("documents", documents, "[prompt length, answer length, ...]")
    checked = [integer_list(f"documents[{i}]", lengths) for i, lengths in enumerate(documents)]

    # A part is a prompt or an answer.
    part_lengths = checked_lengths("documents", np.concatenate(checked) if checked else [])
    parts_per_document = np.array([len(lengths) for lengths in checked if len(lengths)], np.int64)
    last_parts = parts_per_document.cumsum() - 1
    prompts = last_parts - parts_per_document + 1

    # An answer is seen until its own end, and a prompt until its document's.
    seen_until = part_lengths.cumsum()
    seen_until[prompts] = seen_until[last_parts]
    return _causal_until(seen_until.repeat(part_lengths))


@untraced
def global_window(length: int, num_global: int, window: int) -> FlashMask:
    """Return the mask of a two-way window, ``abs(i - j) <= window``, with a few global tokens at the start.

    Args:
        length: The number of tokens.
        num_global: How many of the first tokens see every token, and are seen by every token.
        window: How many keys on each side of its own any other query sees.

    Returns:
        A mask of shape ``(1, 1, length, length)``.

    Example:
        >>> print(fm.masks.global_window(5, num_global=1, window=1).to_dense()[0, 0].astype(int))
        [[1 1 1 1 1]
         [1 1 1 0 0]
         [1 1 1 1 0]
         [1 0 1 1 1]
         [1 0 0 1 1]]
    """
    length = _checked_length(length)
    num_global = min(check_int("num_global", num_global), length)
    window = check_int("window", window)

    # The global rows see every column. Of the other rows, those in its window see a column, and all see a global one.
    window_start = np.maximum(diagonal_rows(length, length, shift=-window), num_global)
    window_end = diagonal_rows(length, length, shift=window + 1)
    window_start[:num_global] = num_global
    window_end[:num_global] = length
    return from_runs([(0, num_global), (window_start, window_end)], length, causal=False)


@untraced
def causal_blockwise(lengths: ArrayLike) -> FlashMask:
    """Return the causal mask of in-context learning: each block sees itself, and the last block sees all blocks.

    Args:
        lengths: Integers ``[blocks]``: the tokens in each block.

    Returns:
        A square mask of ``sum(lengths)`` tokens.

    Example:
        >>> print(fm.masks.causal_blockwise([2, 2, 1]).to_dense()[0, 0].astype(int))
        [[1 0 0 0 0]
         [1 1 0 0 0]
         [0 0 1 0 0]
         [0 0 1 1 0]
         [1 1 1 1 1]]
    """
    lengths = checked_lengths("lengths", lengths)
    _, block_ends = _document_bounds(lengths)
    tokens = len(block_ends)
    last_block_start = lengths[:-1].sum()
    own_block = (np.arange(tokens), block_ends)
    last_block = (np.maximum(block_ends, last_block_start), tokens)
    return from_runs([own_block, last_block], tokens, causal=True)


@untraced
def prefix_lm(length: int, prefix_length: int) -> FlashMask:
    """Return the mask in which a query sees the whole prefix, and the other keys with ``j <= i``.

    Args:
        length: The number of tokens.
        prefix_length: How many of the first tokens make up the prefix, at most ``length``.

    Returns:
        A mask of shape ``(1, 1, length, length)``.

    Example:
        >>> print(fm.masks.prefix_lm(4, prefix_length=2).to_dense()[0, 0].astype(int))
        [[1 1 0 0]
         [1 1 0 0]
         [1 1 1 0]
         [1 1 1 1]]
    """
    length = _checked_length(length)
    prefix_length = check_int("prefix_length", prefix_length, maximum=length)
    return prefix_lm_document([length], [prefix_length])


@untraced
def prefix_lm_document(lengths: ArrayLike, prefix_lengths: ArrayLike) -> FlashMask:
    """Return the mask of packed documents, each of which is masked as `prefix_lm` does it.

    Args:
        lengths: Integers ``[documents]``: the tokens in each document.
        prefix_lengths: Integers ``[documents]``: the tokens in each document's prefix.

    Returns:
        A square mask of ``sum(lengths)`` tokens.

    Raises:
        ValueError: If the two lists differ in length, or a prefix is longer than its document.

    Example:
        >>> print(fm.masks.prefix_lm_document([3, 2], [2, 0]).to_dense()[0, 0].astype(int))
        [[1 1 0 0 0]
         [1 1 0 0 0]
         [1 1 1 0 0]
         [0 0 0 1 0]
         [0 0 0 1 1]]
    """
    lengths = checked_lengths("lengths", lengths)
    prefixes = integer_list("prefix_lengths", prefix_lengths)
    if len(prefixes) != len(lengths):
        raise ValueError(f"prefix_lengths needs one entry for each of {len(lengths)} documents, got {len(prefixes)}")
    if (prefixes > lengths).any():
        i = np.argmax(prefixes > lengths)
        raise ValueError(f"prefix_lengths[{i}] must be at most its document's {lengths[i]}, got {prefixes[i]}")

    starts, ends = _document_bounds(lengths)
    columns = np.arange(len(ends))
    in_prefix = columns < starts + prefixes.repeat(lengths)
    first_rows = np.where(in_prefix, starts, columns)
    return from_runs([(first_rows, ends)], len(ends), causal=False)


@untraced
def qk_sparse(length: int, *, dropped_keys: ArrayLike = (), dropped_rows: tuple[int, int] = (0, 0)) -> FlashMask:
    """Return the causal mask without some of its keys and one run of its queries.

    Args:
        length: The number of tokens.
        dropped_keys: The positions of the keys that no query sees.
        dropped_rows: ``(start, end)``. The queries with ``start <= i < end`` see nothing.

    Returns:
        A mask of shape ``(1, 1, length, length)``.

    Raises:
        ValueError: If a position lies outside the mask, or ``start > end``.

    Example:
        >>> mask = fm.masks.qk_sparse(5, dropped_keys=[1], dropped_rows=(3, 4))
        >>> print(mask.to_dense()[0, 0].astype(int))
        [[1 0 0 0 0]
         [1 0 0 0 0]
         [1 0 1 0 0]
         [0 0 0 0 0]
         [1 0 1 1 1]]
    """
    length = _checked_length(length)
    row_bounds = integer_list("dropped_rows", dropped_rows, maximum=length)
    if len(row_bounds) != 2 or row_bounds[0] > row_bounds[1]:
        raise ValueError(f"dropped_rows must be (start, end) with start <= end, got {dropped_rows!r:.60}")
    dropped_start, dropped_end = row_bounds

    # A dropped key's runs start past the last row, which makes them empty.
    first_rows = np.arange(length)
    first_rows[integer_list("dropped_keys", dropped_keys, maximum=length - 1)] = length
    above_dropped_rows = (first_rows, dropped_start)
    below_dropped_rows = (np.maximum(first_rows, dropped_end), length)
    return from_runs([above_dropped_rows, below_dropped_rows], length, causal=True)


@untraced
def eviction(expiry: ArrayLike) -> FlashMask:
    """Return the causal mask of a cache that evicts keys: ``j <= i < expiry[j]``.

    Args:
        expiry: Integers ``[tokens]``: for each key, the first query that no longer sees it.

    Returns:
        A square mask of ``len(expiry)`` tokens.

    Example:
        >>> print(fm.masks.eviction([4, 2, 3, 4]).to_dense()[0, 0].astype(int))
        [[1 0 0 0]
         [1 1 0 0]
         [1 0 1 0]
         [1 0 0 1]]
    """
    expiry = integer_list("expiry", expiry, maximum=_INT64.max, longest=MAX_TOKENS)
    return _causal_until(np.minimum(expiry, len(expiry)))


@untraced
def hash_sparse(buckets: ArrayLike) -> FlashMask:
    """Return the causal mask in which a query sees only the keys of its own hash bucket.

    Args:
        buckets: Integers ``[tokens]``: each token's bucket. The tokens must come sorted by bucket.

    Returns:
        A square mask of ``len(buckets)`` tokens.

    Raises:
        ValueError: If ``buckets`` is not sorted.

    Example:
        >>> print(fm.masks.hash_sparse([3, 3, 7, 7]).to_dense()[0, 0].astype(int))
        [[1 0 0 0]
         [1 1 0 0]
         [0 0 1 0]
         [0 0 1 1]]
    """
    buckets = integer_list("buckets", buckets, minimum=_INT64.min, maximum=_INT64.max, longest=MAX_TOKENS)
    falls = np.flatnonzero(buckets[1:] < buckets[:-1])
    if falls.size:
        i = falls[0] + 1
        raise ValueError(f"buckets must be sorted, got {buckets[i]} after {buckets[i - 1]} at position {i}")
    bucket_changes = np.flatnonzero(buckets[1:] != buckets[:-1]) + 1
    return causal_document(np.diff(bucket_changes, prepend=0, append=len(buckets)))


def _causal_until(ends: Ints) -> FlashMask:
    """Return the square mask in which column ``j`` is seen by the rows ``j <= i < ends[j]``."""
    tokens = len(ends)
    return from_runs([(np.arange(tokens, dtype=np.int32), ends)], tokens, causal=True)


def _document_bounds(lengths: Ints) -> tuple[Ints, Ints]:
    """Return the start and the end of each token's document, as int32 ``[tokens]``.

    The lengths ``[2, 3]`` give the starts ``[0, 0, 2, 2, 2]`` and the ends ``[2, 2, 5, 5, 5]``.
    """
    ends = lengths.cumsum()
    starts = ends - lengths
    return starts.astype(np.int32).repeat(lengths), ends.astype(np.int32).repeat(lengths)


def _checked_length(length: int) -> int:
    return check_int("length", length, maximum=MAX_TOKENS)


def _checked_size(length: int, num_queries: int | None) -> tuple[int, int]:
    """Return ``(queries, keys)`` for a mask of ``length`` keys, which is square by default."""
    keys = _checked_length(length)
    queries = keys if num_queries is None else check_int("num_queries", num_queries, maximum=MAX_TOKENS)
    return queries, keys


def checked_lengths(name: str, lengths: ArrayLike) -> Ints:
    """Return a list of lengths as int64, if together they fit in one sequence."""
    checked = integer_list(name, lengths, longest=MAX_TOKENS)
    if checked.sum() > MAX_TOKENS:
        raise ValueError(f"{name} add up to {checked.sum()} tokens; a sequence has at most {MAX_TOKENS}")
    return checked
