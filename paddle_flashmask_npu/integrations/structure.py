"""Finds the parts of a model by what they do, and not by their names: its attention layers, decoders and mixers."""

import inspect
import sys
from typing import Any

from paddle import nn
from paddle.distributed.fleet.meta_parallel import PipelineLayer

from .batches import INDICES
from .decoders import has_window
from .patches import layers
from .routes.attn_func import holds_function
from .routes.fleet import is_fleet_attention
from .routes.registry import registry_of

_TOKEN_MIXERS = (nn.RNN, nn.BiRNN, nn.layer.rnn.RNNBase, nn.RNNCellBase, nn.Conv1D, nn.MultiHeadAttention)
# The libraries' own heads of these kinds take no indices, or give one result for a whole row.
_PADDED_ONLY_HEADS = ("ForSequenceClassification", "ForTokenClassification", "SentenceEmbedding")


def is_attention(layer: nn.Layer) -> bool:
    """Return whether the layer computes attention by a route that can be led to ours."""
    return holds_function(layer) or registry_of(layer) is not None


def attention_layers(model: nn.Layer) -> list[nn.Layer]:
    """Return the layers in the model, itself included, for which `is_attention` holds."""
    return list(filter(is_attention, layers(model)))


def calls_the_operator(layer: nn.Layer) -> bool:
    """Return whether the layer's own code calls ``flashmask_attention``, and so needs a kernel and no route."""
    if is_fleet_attention(layer):
        return True
    kind = type(layer)
    codes = [method.__code__ for method in vars(kind).values() if inspect.isfunction(method)]
    named = any("flashmask_attention" in code.co_names for code in codes)
    return named or "flashmask_attention" in vars(sys.modules.get(kind.__module__, kind))


def is_decoder_class(kind: type) -> bool:
    """Return whether the class's ``forward`` takes tokens and indices but no labels, as ``LlamaModel``'s does."""
    takes = inspect.signature(kind.forward).parameters  # type: ignore[attr-defined]
    return "input_ids" in takes and INDICES in takes and "labels" not in takes


def is_decoder(layer: nn.Layer) -> bool:
    """Return whether the layer embeds tokens and runs them through a list of ``layers`` that hold attention."""
    stack = dict(layer.named_children()).get("layers")
    return isinstance(stack, nn.LayerList) and is_decoder_class(type(layer)) and bool(attention_layers(stack))


def window_size(block: nn.Layer, config: Any) -> int | None:
    """Return how many earlier tokens each token sees in one of a decoder's layers, or None if it sees them all."""
    if not has_window(config):
        return None
    # A model whose layers have no type of their own gives them all the window.
    is_sliding = getattr(block, "attention_type", "sliding_attention") == "sliding_attention"
    return config.sliding_window - 1 if is_sliding else None  # The model's window includes the token itself.


def described(model: nn.Layer, layer: nn.Layer) -> str:
    """Return a layer's class and its place in the model, such as ``Conv1D (layers.0.conv)``."""
    path = next((name for name, each in model.named_sublayers() if each is layer), None)
    return type(layer).__name__ if path is None else f"{type(layer).__name__} ({path})"


def mixing_fault(model: nn.Layer) -> str | None:
    """Return why the model would mix packed documents whatever its attention does, or None if it would not."""
    for layer in layers(model):
        if isinstance(layer, _TOKEN_MIXERS):
            return f"its {described(model, layer)} would mix the documents"
        if any(_is_padded_only_head(kind) for kind in type(layer).__mro__):
            return f"its {described(model, layer)} takes each row for one document"
    return None


def _is_padded_only_head(kind: type) -> bool:
    return ".transformers." in kind.__module__ and kind.__name__.endswith(_PADDED_ONLY_HEADS)


def unreached_fault(model: nn.Layer, part: nn.Layer) -> str:
    """Return the reason to refuse a packed batch, for a ``part`` of the model that holds no attention of ours."""
    named_so = (layer for name, layer in part.named_sublayers() if name.endswith(("attn", "attention", "mixer")))
    return f"its {described(model, next(named_so, part))} takes no FlashMask, so the documents would see each other"


def blocks_fault(model: nn.Layer, blocks: list[nn.Layer], config: Any) -> str | None:
    """Return why a decoder or pipeline with these layers can't be given our attention, or None if it can."""
    if getattr(config, "num_nextn_predict_layers", 0) and any(map(_predicts_further_tokens, layers(model))):
        return (
            "its multi-token prediction layers would read and predict the next document's tokens "
            "(config.num_nextn_predict_layers=0 turns them off)"
        )
    for block in blocks:
        if any(isinstance(layer, _TOKEN_MIXERS) for layer in layers(block)):
            return mixing_fault(model)
        if not attention_layers(block):
            return unreached_fault(model, block)
    return None


def _predicts_further_tokens(layer: nn.Layer) -> bool:
    """Return whether the layer predicts further tokens, or is a pipeline, whose other stages may."""
    return "MTP" in type(layer).__name__ or isinstance(layer, PipelineLayer) or hasattr(layer, "mtp_block")


def tensor_parallel_share(config: Any) -> tuple[int, int]:
    """Return this rank's number among those that share out the heads, and how many those are."""
    ranks = max(getattr(config, name, 1) for name in ("tensor_parallel_degree", "tensor_model_parallel_size"))
    return (config.tensor_parallel_rank, ranks) if ranks > 1 else (0, 1)
