"""Decides by the names of a model's classes whether `enable` serves it."""

import re

from paddle import nn
from paddle.distributed.fleet.meta_parallel import PipelineLayer

from .library import Family, Library
from .patches import layers

_TOKEN_MIXERS = (nn.RNN, nn.BiRNN, nn.layer.rnn.RNNBase, nn.RNNCellBase, nn.Conv1D, nn.MultiHeadAttention)
# The libraries' own heads of these kinds take no indices, or give one result for a whole row.
_PADDED_ONLY_HEADS = ("ForSequenceClassification", "ForTokenClassification", "SentenceEmbedding")


def token_mixer(model: nn.Layer) -> str | None:
    """Return the class name of a layer that mixes tokens and takes no mask of ours, if the model has one."""
    return next((type(layer).__name__ for layer in layers(model) if isinstance(layer, _TOKEN_MIXERS)), None)


def served_decoders(model: nn.Layer, library: Library) -> list[tuple[nn.Layer, Family]]:
    """Return the model's decoders, each with its family. Raise a ValueError if any part of it is not served."""
    served = f"enable() serves {library.name}'s " + ", ".join(family.language_model for family in library.families)
    found = []
    for layer in layers(model):
        name = type(layer).__name__
        if isinstance(layer, PipelineLayer):
            raise ValueError(f"{name} is a pipeline-parallel or PaddleFleet model, which is not supported; {served}")
        if type(layer.forward).__name__.endswith("StaticFunction"):
            raise ValueError(f"{name} has been through to_static, which is not supported; use the dynamic model")
        if _is_padded_only_head(layer, library):
            raise ValueError(f"{name} is not supported, as it takes each row for one document; {served}")
        if _is_from_another_model(layer, library):
            raise ValueError(f"{name} is not supported; {served}, and models that wrap those or their decoders")
        found += [(layer, family) for family in library.families if library.is_a(layer, family.package, family.decoder)]
    if not found:
        raise ValueError(f"{type(model).__name__} holds no supported decoder; {served}")
    for decoder, family in found:
        for layer in decoder.layers:
            if not library.is_a(layer.self_attn, family.package, family.attention):
                raise ValueError(f"{type(layer.self_attn).__name__} is not supported in place of {family.attention}")
    return found


def _is_padded_only_head(layer: nn.Layer, library: Library) -> bool:
    """Return whether this is one of the library's heads that take each row for one document."""
    kinds = (kind for kind in type(layer).__mro__ if kind.__module__.startswith(f"{library.name}.transformers."))
    return any(kind.__name__.endswith(_PADDED_ONLY_HEADS) for kind in kinds)


def _is_from_another_model(layer: nn.Layer, library: Library) -> bool:
    """Return whether the layer's class comes from a model that is in none of the library's served families."""
    known = {f"{library.name}.transformers.{family.package}.modeling" for family in library.families}
    modules = {kind.__module__ for kind in type(layer).__mro__}
    return any(re.fullmatch(r"\w+\.transformers\.\w+\.modeling\w*", module) for module in modules - known)
