"""The mask value and its builders. NumPy only: this package imports without Paddle."""

from .combine import join, stack
from .families import (
    causal,
    causal_blockwise,
    causal_document,
    document,
    eviction,
    full,
    global_window,
    hash_sparse,
    prefix_lm,
    prefix_lm_document,
    qk_sparse,
    shared_question,
    sliding_window,
)
from .flashmask import FlashMask
from .trees import tree

__all__ = [
    "FlashMask",
    "causal",
    "causal_blockwise",
    "causal_document",
    "document",
    "eviction",
    "full",
    "global_window",
    "hash_sparse",
    "join",
    "prefix_lm",
    "prefix_lm_document",
    "qk_sparse",
    "shared_question",
    "sliding_window",
    "stack",
    "tree",
]
