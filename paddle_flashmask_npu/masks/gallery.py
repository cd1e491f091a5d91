"""A typical mask of each family, and some with many runs in a column, for pictures, checks and benchmarks."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from .._core.arrays import Ints, ceil_div
from .._core.checks import check_choice
from . import families
from .flashmask import FlashMask
from .scanning import VisibleFunction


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


def _dilated_window(tokens: int) -> VisibleFunction:
    """Return the rule of every second key within a 32nd of the tokens on each side, and at least within 8."""
    reach = max(tokens // 32, 8)
    return lambda b, h, i, j: (j >= i - reach) & (j <= i + reach) & (i % 2 == j % 2)


def _neighbourhood(tokens: int) -> VisibleFunction:
    """Return the rule of a square image's 13 by 13 nearest pixels, or of fewer in a small image."""
    width = max(math.isqrt(tokens), 1)
    height = ceil_div(tokens, width)
    radius = min(6, width // 4)

    def near(query_place: Ints, key_place: Ints, size: int) -> Ints:
        centre = query_place.clip(radius, size - 1 - radius)
        return (key_place >= centre - radius) & (key_place <= centre + radius)

    return lambda b, h, i, j: near(i // width, j // width, height) & near(i % width, j % width, width)


def _scattered_globals(tokens: int) -> VisibleFunction:
    """Return the rule of a two-way window with 16 evenly spaced global tokens, or fewer in a short sequence."""
    reach = tokens // 32
    gap = max(tokens // 16, 8)
    return lambda b, h, i, j: ((j >= i - reach) & (j <= i + reach)) | (i % gap == gap // 2) | (j % gap == gap // 2)


def _block_diffusion(tokens: int) -> VisibleFunction:
    """Return the rule of four packed samples, each a noisy copy and then a clean copy of its blocks.

    A noisy block sees itself and the clean blocks before it. A clean block sees the clean blocks up to its own.
    """
    half = max(ceil_div(tokens, 8), 1)
    block = max(half // 64, min(half // 4, 4), 1)

    def visible(b: Ints, h: Ints, i: Ints, j: Ints) -> Ints:
        query_block = i % half // block
        key_block = j % half // block
        same_copy = i // half == j // half
        same_sample = i // (2 * half) == j // (2 * half)
        key_is_clean = j // half % 2 == 1
        return (same_copy & (key_block == query_block)) | (same_sample & key_is_clean & (key_block < query_block))

    return visible


def _breadth_first_tree(tokens: int) -> VisibleFunction:
    """Return the rule of a binary tree of about 1,024 nodes, or of one token in each node, laid out level by level."""
    node_length = max(tokens // 1024, 1)
    levels = ceil_div(tokens, node_length).bit_length()

    def visible(b: Ints, h: Ints, i: Ints, j: Ints) -> Ints:
        # With the root numbered 1, a node's parent has half its number.
        query_node = i // node_length + 1
        key_node = j // node_length + 1
        result = (key_node == query_node) & (j <= i)
        for generations in range(1, levels):
            result = result | (key_node == query_node >> generations)
        return result

    return visible


_RULES: dict[str, Callable[[int], VisibleFunction]] = {
    "dilated_window": _dilated_window,
    "neighbourhood": _neighbourhood,
    "scattered_globals": _scattered_globals,
    "block_diffusion": _block_diffusion,
    "tree": _breadth_first_tree,
}

MANY_RUNS = tuple(_RULES)
"""Masks that Paddle's indices can't say."""


def rule(name: str, tokens: int) -> VisibleFunction:
    """Return ``visible(b, h, i, j)`` for one of `MANY_RUNS`. It is plain arithmetic, so FlexAttention takes it."""
    return _RULES[check_choice("name", name, MANY_RUNS)](tokens)


def example(family: str, lengths: Sequence[int]) -> FlashMask:
    """Return the mask of ``sum(lengths)`` tokens for one of `FAMILIES` or `MANY_RUNS`.

    ``lengths`` are its documents, blocks or buckets, if it has any.
    """
    tokens = sum(lengths)
    if check_choice("family", family, FAMILIES + MANY_RUNS) in MANY_RUNS:
        return FlashMask.from_function(rule(family, tokens), tokens)
    return _BUILDERS[family](tokens, lengths)
