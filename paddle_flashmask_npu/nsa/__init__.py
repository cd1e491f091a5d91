"""Native Sparse Attention (Yuan et al., 2025): attention over selected blocks, and the layer that selects them."""

from .layer import NativeSparseAttention
from .selected import nsa_selected_attention

__all__ = ["NativeSparseAttention", "nsa_selected_attention"]
