"""A typical mask of each family, for pictures, checks and benchmarks."""

from collections.abc import Callable, Sequence

import numpy as np

from .._core.checks import check_choice
from . import families
from .flashmask import FlashMask


def mixed_lengths(total: int, seed: int = 0) -> list[int]:
    """Log-normal document lengths, between 16 and 32768, that fill ``total`` tokens. The last is cut to fit."""
    rng, lengths = np.random.default_rng(seed), []
    while total > 0:
        lengths.append(min(int(np.clip(rng.lognormal(7.5, 1.3), 16, 32768)), total))
        total -= lengths[-1]
    return lengths


def _prompt_and_answers(length: int) -> list[int]:
    answer = (length - length // 2) // 4
    return [length - 4 * answer, *[answer] * 4]


def _expiry(n: int) -> np.ndarray:
    return np.random.default_rng(0).integers(np.maximum(np.arange(n) + 1, n // 2), n, endpoint=True)


_BUILDERS: dict[str, Callable[[int, Sequence[int]], FlashMask]] = {
    "full": lambda n, _: families.full(n),
    "causal": lambda n, _: families.causal(n),
    "sliding_window": lambda n, _: families.sliding_window(n, n // 16),
    "document": lambda _, lengths: families.document(lengths),
    "causal_document": lambda _, lengths: families.causal_document(lengths),
    "shared_question": lambda _, lengths: families.shared_question(map(_prompt_and_answers, lengths)),
    "global_window": lambda n, _: families.global_window(n, min(16, n // 16), n // 16),
    "causal_blockwise": lambda _, lengths: families.causal_blockwise(lengths),
    "prefix_lm": lambda n, _: families.prefix_lm(n, n // 2),
    "prefix_lm_document": lambda _, lengths: families.prefix_lm_document(lengths, [size // 2 for size in lengths]),
    "qk_sparse": lambda n, _: families.qk_sparse(
        n, dropped_keys=np.arange(n // 8, n // 4), dropped_rows=(n // 2, 5 * n // 8)
    ),
    "eviction": lambda n, _: families.eviction(_expiry(n)),
    "hash_sparse": lambda _, lengths: families.hash_sparse(np.arange(len(lengths)).repeat(lengths)),
}

FAMILIES = tuple(_BUILDERS)


def example(family: str, lengths: Sequence[int]) -> FlashMask:
    """A mask of ``sum(lengths)`` tokens. ``lengths`` are its documents, blocks or buckets, if it has any."""
    return _BUILDERS[check_choice("family", family, FAMILIES)](sum(lengths), lengths)
