"""Finding the parts of a model, refusing what we can't serve, and putting the shared hooks in place."""

import inspect
import re
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, NamedTuple

from paddle import nn
from paddle.distributed.fleet.meta_parallel import PipelineLayer

from .. import backends
from .decoders import NO_STATIC_GRAPH, DecoderHook, WrapperHook
from .patches import WrappedForward, replace, restore, wrap_forward
from .sharding import LanguageModelHook

_TOKEN_MIXERS = (nn.RNN, nn.BiRNN, nn.layer.rnn.RNNBase, nn.RNNCellBase, nn.Conv1D, nn.MultiHeadAttention)
# The libraries' own heads of these kinds take no indices, or give one result for a whole row.
_PADDED_ONLY_HEADS = ("ForSequenceClassification", "ForTokenClassification", "SentenceEmbedding")


class Family(NamedTuple):
    """The names of a model's classes in ``<library>.transformers.<package>.modeling``."""

    package: str
    decoder: str
    attention: str
    language_model: str


class Library(NamedTuple):
    name: str
    version: str
    families: tuple[Family, ...]
    enable: Callable[..., None]
    ignores_indices: Callable[[Any], bool]
    mend_criterion: Callable[[Any], None]

    def is_a(self, layer: Any, package: str, class_name: str) -> bool:
        wanted = (f"{self.name}.transformers.{package}.modeling", class_name)
        return any((kind.__module__, kind.__name__) == wanted for kind in type(layer).__mro__)

    def check_version(self) -> None:
        installed = import_module(self.name).__version__
        # Builds from the development branch add ".post" and a date to the last release's number.
        if installed.partition(".post")[0] != self.version:
            raise ValueError(
                f"{self.name} {installed} is not supported, as its models may treat masks otherwise than "
                f"{self.version} does; run pip install {self.name}=={self.version}"
            )


def enable_model(
    model: Any,
    library: Library,
    backend: str | None,
    check_decoder: Callable[[Any], None],
    route_decoder: Callable[[Any, str | None], None],
) -> None:
    """Check everything, and only then change anything. The last two arguments are the library's own steps."""
    backends.check_name(backend)
    library.check_version()
    decoders = _served_decoders(model, library)
    for decoder, _ in decoders:
        check_decoder(decoder)
    disable(model)
    unmasked_layer = next((type(layer).__name__ for layer in layers(model) if isinstance(layer, _TOKEN_MIXERS)), None)
    hooks = [DecoderHook(decoder, unmasked_layer, backend) for decoder, _ in decoders]
    for hook, (decoder, family) in zip(hooks, decoders, strict=True):
        route_decoder(decoder, backend)
        wrap_everywhere(model, decoder, hook)
        for layer in layers(model):
            if library.is_a(layer, family.package, family.language_model) and decoder in layer.children():
                wrap_everywhere(model, layer, LanguageModelHook(layer, hook))
    if model is not decoders[0][0]:
        wrap_forward(model, WrapperHook(type(model).__name__, hooks))
    for layer in layers(model):
        if isinstance(vars(layer).get("forward"), WrappedForward):
            replace(layer, "_original_funcs", _NoStaticGraph())


class _NoStaticGraph(dict):
    """Stands where ``paddle.jit.to_static`` first notes the ``forward`` that it is about to replace."""

    def __setitem__(self, name: str, function: Any) -> None:
        raise ValueError(NO_STATIC_GRAPH)


def disable(model: nn.Layer) -> None:
    """Undo `enable`. A model that isn't enabled is left as it is."""
    for layer in layers(model):
        restore(layer)


def layers(model: Any) -> list[Any]:
    if not isinstance(model, nn.Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, got {type(model).__name__}")
    return model.sublayers(include_self=True)


def wrap_everywhere(model: Any, owner: Any, around: Any) -> None:
    """Wrap ``owner.forward``, also where a LoRA model has taken it for its own."""
    for layer in layers(model):
        if layer is owner or getattr(inspect.unwrap(layer.forward), "__self__", None) is owner:
            wrap_forward(layer, around)


def hooks_of(model: Any, kind: type) -> Iterator[Any]:
    """The hooks of one class that `enable` put on a model. One that is shared comes up more than once."""
    for layer in layers(model):
        forward = vars(layer).get("forward")
        while isinstance(forward, WrappedForward):
            if isinstance(forward.around, kind):
                yield forward.around
            forward = forward.__wrapped__


def _served_decoders(model: Any, library: Library) -> list[tuple[Any, Family]]:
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


def _is_padded_only_head(layer: Any, library: Library) -> bool:
    kinds = (kind for kind in type(layer).__mro__ if kind.__module__.startswith(f"{library.name}.transformers."))
    return any(kind.__name__.endswith(_PADDED_ONLY_HEADS) for kind in kinds)


def _is_from_another_model(layer: Any, library: Library) -> bool:
    known = {f"{library.name}.transformers.{family.package}.modeling" for family in library.families}
    modules = {kind.__module__ for kind in type(layer).__mro__}
    return any(re.fullmatch(r"\w+\.transformers\.\w+\.modeling\w*", module) for module in modules - known)
