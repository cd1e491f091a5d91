"""A typical mask of each family, for pictures, checks and benchmarks."""

from collections.abc import Callable, Sequence

import numpy as np

from .._core.checks import check_choice
from . import families
from .flashmask import FlashMask


def mixed_lengths(total: int, seed: int = 0) -> list[int]:
    """Return log-normal document lengths, between 16 and 32768, that fill ``total`` tokens. The last is cut to fit."""
    rng = np.random.default_rng(seed)
    lengths = []
    remaining = total
    while remaining > 0:
        drawn = int(np.clip(rng.lognormal(7.5, 1.3), 16, 32768))
        lengths.append(min(drawn, remaining))
        remaining -= lengths[-1]
    return lengths


def _shared_question(lengths: Sequence[int]) -> FlashMask:
    """Return a mask in which each document is about half prompt, and half four answers of one length."""
    documents = []
    for length in lengths:
        answer = (length - length // 2) // 4
        documents.append([length - 4 * answer] + 4 * [answer])
    return families.shared_question(documents)


def _qk_sparse(tokens: int) -> FlashMask:
    """Return a causal mask without the second eighth of its keys and the fifth eighth of its queries."""
    dropped_keys = np.arange(tokens // 8, tokens // 4)
    return families.qk_sparse(tokens, dropped_keys=dropped_keys, dropped_rows=(tokens // 2, 5 * tokens // 8))


def _eviction(tokens: int) -> FlashMask:
    """Return a causal mask whose keys expire at random rows in the second half."""
    earliest = np.maximum(np.arange(tokens) + 1, tokens // 2)
    return families.eviction(np.random.default_rng(0).integers(earliest, tokens, endpoint=True))


_BUILDERS: dict[str, Callable[[int, Sequence[int]], FlashMask]] = {
    "full": lambda tokens, _: families.full(tokens),
    "causal": lambda tokens, _: families.causal(tokens),
    "sliding_window": lambda tokens, _: families.sliding_window(tokens, tokens // 16),
    "document": lambda _, lengths: families.document(lengths),
    "causal_document": lambda _, lengths: families.causal_document(lengths),
    "shared_question": lambda _, lengths: _shared_question(lengths),
    "global_window": lambda tokens, _: families.global_window(tokens, min(16, tokens // 16), tokens // 16),
    "causal_blockwise": lambda _, lengths: families.causal_blockwise(lengths),
    "prefix_lm": lambda tokens, _: families.prefix_lm(tokens, tokens // 2),
    "prefix_lm_document": lambda _, lengths: families.prefix_lm_document(lengths, [size // 2 for size in lengths]),
    "qk_sparse": lambda tokens, _: _qk_sparse(tokens),
    "eviction": lambda tokens, _: _eviction(tokens),
    "hash_sparse": lambda _, lengths: families.hash_sparse(np.arange(len(lengths)).repeat(lengths)),
}

FAMILIES = tuple(_BUILDERS)


def example(family: str, lengths: Sequence[int]) -> FlashMask:
    """Return a family's mask of ``sum(lengths)`` tokens. ``lengths`` are its documents, blocks or buckets, if any."""
    build = _BUILDERS[check_choice("family", family, FAMILIES)]
    return build(sum(lengths), lengths)
