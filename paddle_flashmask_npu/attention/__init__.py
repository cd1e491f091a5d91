"""The attention functions: checks of their arguments, autograd and sinks, written once above the backends."""

from .functions import flashmask_attention, varlen_attention

__all__ = ["flashmask_attention", "varlen_attention"]
