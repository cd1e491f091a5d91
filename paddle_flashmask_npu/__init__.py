"""FlashMask attention, packing and context parallelism for PaddlePaddle.

Names load on first use, so that the masks import without Paddle.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._core import old_pickles as _old_pickles

if TYPE_CHECKING:
    from . import masks
    from .alibi import alibi_bias, alibi_slopes
    from .attention import flashmask_attention, varlen_attention
    from .backends.explain import explain
    from .collator import FlashMaskCollator
    from .masks import FlashMask
    from .nsa import NativeSparseAttention, nsa_selected_attention
    from .packing import PackedBatchSampler, pack_documents
    from .padding import (
        cu_seqlens_from_position_ids,
        pad_input,
        prepare_flashmask_inputs,
        sequence_parallel_pad_inputs,
        unpad_input,
    )
    from .pylayers import index_first_axis, index_put_first_axis

__version__ = "0.1.0"

_old_pickles.register_removed_modules()

__all__ = [
    "FlashMask",
    "FlashMaskCollator",
    "NativeSparseAttention",
    "PackedBatchSampler",
    "alibi_bias",
    "alibi_slopes",
    "cu_seqlens_from_position_ids",
    "explain",
    "flashmask_attention",
    "index_first_axis",
    "index_put_first_axis",
    "masks",
    "nsa_selected_attention",
    "pack_documents",
    "pad_input",
    "prepare_flashmask_inputs",
    "sequence_parallel_pad_inputs",
    "unpad_input",
    "varlen_attention",
]

_NAMES_BY_MODULE = {
    "alibi": ("alibi_bias", "alibi_slopes"),
    "attention": ("flashmask_attention", "varlen_attention"),
    "backends.explain": ("explain",),
    "collator": ("FlashMaskCollator",),
    "masks": ("FlashMask",),
    "nsa": ("NativeSparseAttention", "nsa_selected_attention"),
    "packing": ("PackedBatchSampler", "pack_documents"),
    "padding": (
        "cu_seqlens_from_position_ids",
        "pad_input",
        "prepare_flashmask_inputs",
        "sequence_parallel_pad_inputs",
        "unpad_input",
    ),
    "pylayers": ("index_first_axis", "index_put_first_axis"),
}


def __getattr__(name: str) -> Any:
    if name == "masks":
        return import_module(".masks", __name__)
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            globals()[name] = getattr(import_module(f".{module}", __name__), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
