"""Puts the hooks on one model, and takes them off again. Both libraries' ``enable`` and ``disable`` end here."""

from paddle import nn

from .. import backends
from .._core.paddle_compat import TO_STATIC_RECORD
from .decoders import NO_STATIC_GRAPH, DecoderHook, WrapperHook
from .library import Family, Library
from .losses import LanguageModelHook
from .patches import is_wrapped, layers, replace, restore, wrap_everywhere, wrap_forward
from .served import served_decoders, token_mixer


def enable_model(model: nn.Layer, library: Library, backend: str | None) -> None:
    """Route a model's attention to FlashMask. Every check comes first, so a refused model is left as it was."""
    backends.check_name(backend)
    library.check_version()
    decoders = served_decoders(model, library)
    quirks = [(layer, quirk) for layer in layers(model) for quirk in library.quirks_of(layer)]
    for layer, quirk in quirks:
        if quirk.check:
            quirk.check(layer)

    disable_model(model)
    hooks = [_hook_decoder(model, decoder, family, library, backend) for decoder, family in decoders]
    first_decoder, _ = decoders[0]
    if model is not first_decoder:
        wrap_forward(model, WrapperHook(type(model).__name__, hooks))
    for layer in filter(is_wrapped, layers(model)):
        replace(layer, TO_STATIC_RECORD, _NoStaticGraph())
    for layer in filter(library.is_token_mean_loss, layers(model)):
        library.mend_loss(layer)
    for layer, quirk in quirks:
        if quirk.mend:
            quirk.mend(layer, model)


def disable_model(model: nn.Layer) -> None:
    """Undo every change that `enable_model` made to the model's layers."""
    for layer in layers(model):
        restore(layer)


def _hook_decoder(
    model: nn.Layer, decoder: nn.Layer, family: Family, library: Library, backend: str | None
) -> DecoderHook:
    """Hook one decoder, its attention layers and the language model that holds it. Return the decoder's hook."""
    hook = DecoderHook(decoder, unmasked_layer=token_mixer(model), backend=backend)
    library.route_decoder(decoder, backend)
    wrap_everywhere(model, decoder, hook)
    for layer in layers(model):
        if library.is_a(layer, family.package, family.language_model) and decoder in layer.children():
            wrap_everywhere(model, layer, LanguageModelHook(layer, hook))
    return hook


class _NoStaticGraph(dict):
    """Stands where ``paddle.jit.to_static`` first notes the ``forward`` that it is about to replace, and stops it."""

    def __setitem__(self, name: str, function: object) -> None:
        raise ValueError(NO_STATIC_GRAPH)
