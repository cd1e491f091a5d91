"""Puts the hooks on one model, and takes them off again. Both libraries' ``enable`` and ``disable`` end here.

Each decoder in the model is either routed to our attention, or keeps its own and refuses packed batches.
"""

from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

from paddle import nn
from paddle.distributed.fleet.meta_parallel import PipelineLayer

from .. import backends
from .._core.paddle_compat import TO_STATIC_RECORD
from . import pipelines, structure
from .decoders import NO_STATIC_GRAPH, DecoderHook, WrapperHook
from .generation import mend_default_mask
from .library import Library
from .losses import LanguageModelHook, language_models
from .multimodal import add_position_axes, position_makers
from .passes import LayerSettings
from .patches import hooks_of, is_wrapped, layers, replace, restore, wrap_everywhere, wrap_forward
from .probe import probe
from .refusals import refuse_packed_batches, require_masked_layers
from .routes import attn_func, registry

_settled: WeakSet[nn.Layer] = WeakSet()
"""The layers that have been enabled or disabled, which ``install`` therefore leaves as they are."""

_disabled: WeakSet[nn.Layer] = WeakSet()
"""Those of them that have their own attention back."""


class _Stack(NamedTuple):
    """A decoder or a pipeline stage, and the layers that it runs in turn, which each hold attention."""

    owner: nn.Layer
    blocks: list[nn.Layer]


def enable_model(model: nn.Layer, library: Library, backend: str | None) -> None:
    """Route a model's attention to FlashMask. A model that is refused with an error is left as it was."""
    backends.check_name(backend)
    _check(model, library)
    disable_model(model)
    _disabled.difference_update(_changeable_layers(model))
    faults = [(stack, _fault(stack, library)) for stack in _stacks(model, library)]
    routed = [stack for stack, fault in faults if fault is None]
    if routed:
        _route(model, routed, library, backend)
    _refuse_unrouted(model, library, {stack.owner: fault for stack, fault in faults})
    for layer in _changeable_layers(model):
        library.mend_loss(layer)


def enable_unless_settled(model: nn.Layer, library: Library) -> None:
    """Enable a model for ``install``. One whose settings `enable_model` refuses runs on, but takes no packed batch."""
    if model in _settled or not any(map(library.is_model, layers(model))):
        return
    if any(layer in _disabled for layer in filter(library.is_model, layers(model))):
        # Enabling a wrapper would enable every model in it.
        _settled.add(model)
        for part in model.children():
            enable_unless_settled(part, library)
        return
    backend = next((hook.backend for hook in hooks_of(model, DecoderHook)), None)
    try:
        enable_model(model, library, backend)
    except ValueError as error:
        _settled.update(layers(model))
        for layer in filter(library.is_model, layers(model)):
            refuse_packed_batches(layer, f"it could not be enabled ({error})", wrap=isinstance(layer, PipelineLayer))


def disable_model(model: nn.Layer) -> None:
    """Undo every change that `enable_model` made to the model's layers."""
    for layer in _changeable_layers(model):
        restore(layer)
        _settled.add(layer)
        _disabled.add(layer)


def _changeable_layers(model: nn.Layer) -> list[nn.Layer]:
    """Return the model's layers, and each pipeline's losses, which it keeps in a plain list."""
    stages = [layer for layer in layers(model) if isinstance(layer, PipelineLayer)]
    losses = [loss for stage in stages for loss in getattr(stage, "_loss_fn", ()) if isinstance(loss, nn.Layer)]
    return layers(model) + losses


def _check(model: nn.Layer, library: Library) -> None:
    """Raise a ValueError for a model that is not the library's, is static, or has a setting that we can't serve."""
    if not any(map(library.is_model, layers(model))):
        raise ValueError(
            f"{type(model).__name__} holds no model of {library.name}; pass one, or a layer that holds one"
        )
    for layer in layers(model):
        if type(layer.forward).__name__.endswith("StaticFunction"):
            raise ValueError(f"{type(layer).__name__} has been through to_static; {NO_STATIC_GRAPH}")
        for quirk in library.quirks_of(layer):
            if quirk.check:
                quirk.check(layer)


def _stacks(model: nn.Layer, library: Library) -> list[_Stack]:
    """Return the model's decoders and pipeline stages."""
    stacks = []
    for layer in layers(model):
        if isinstance(layer, PipelineLayer) and library.is_model(layer):
            if pipelines.has_decoder_layers(layer) and not any(map(structure.calls_the_operator, layers(layer))):
                stacks.append(_Stack(owner=layer, blocks=pipelines.blocks_of(layer)))
        elif structure.is_decoder(layer):
            stacks.append(_Stack(owner=layer, blocks=list(layer.layers)))
    return stacks


def _fault(stack: _Stack, library: Library) -> str | None:
    """Return why this decoder or stage must keep its own attention, by its layers and then by the probe, or None."""
    config = stack.owner.config
    if (fault := structure.blocks_fault(stack.owner, stack.blocks, config)) or not stack.blocks:
        return fault
    is_stage = isinstance(stack.owner, PipelineLayer)
    decoder_class = pipelines.decoder_class_of(stack.blocks) if is_stage else type(stack.owner)

    def enable_copy(decoder: nn.Layer) -> None:
        disable_model(decoder)
        _route(decoder, [_Stack(owner=decoder, blocks=list(decoder.layers))], library, "portable")

    return probe(decoder_class, config, repair=partial(repair_model, library=library), enable=enable_copy)


def repair_model(model: nn.Layer, library: Library) -> None:
    """Mend the faults that the stock model has whatever its attention is."""
    for layer in layers(model):
        for quirk in library.quirks_of(layer):
            if quirk.repair:
                quirk.repair(layer, model)


def _route(model: nn.Layer, stacks: list[_Stack], library: Library, backend: str | None) -> None:
    """Route these decoders or stages of the model to our attention, and any vision tower beside them."""
    repair_model(model, library)
    hooks = [_route_stack(model, stack, backend) for stack in stacks]
    in_stacks = {layer for stack in _stacks(model, library) for layer in layers(stack.owner)}
    for attention in structure.attention_layers(model):
        if attention not in in_stacks:
            _route_attention(attention, LayerSettings(number=0, backend=backend))
    if model is not stacks[0].owner:
        wrap_forward(model, WrapperHook(type(model).__name__, hooks))
    add_position_axes(model, [stack.owner for stack in stacks])
    for layer in filter(is_wrapped, layers(model)):
        replace(layer, TO_STATIC_RECORD, _NoStaticGraph())
    for layer in layers(model):
        for quirk in library.quirks_of(layer):
            if quirk.mend:
                quirk.mend(layer, model)


def _route_stack(model: nn.Layer, stack: _Stack, backend: str | None) -> DecoderHook:
    """Hook one decoder or stage, its attention layers and the models that hold it. Return its hook."""
    config = stack.owner.config
    for number, block in enumerate(stack.blocks):
        for attention in structure.attention_layers(block):
            settings = LayerSettings(
                number=number,
                backend=backend,
                window_size=structure.window_size(block, config),
                tensor_parallel_rank=structure.tensor_parallel_share(config)[0],
            )
            _route_attention(attention, settings)
    packing_fault = structure.mixing_fault(model)
    if isinstance(stack.owner, PipelineLayer):
        stage_hook = pipelines.StageHook(stack.owner, packing_fault=packing_fault, backend=backend)
        pipelines.hook_stage(stack.owner, stage_hook)
        return stage_hook
    hook = DecoderHook(stack.owner, packing_fault=packing_fault, backend=backend)
    wrap_everywhere(model, stack.owner, hook)
    for layer in language_models(model, stack.owner):
        wrap_everywhere(model, layer, LanguageModelHook(layer, hook))
        mend_default_mask(layer)
    for layer in position_makers(model):
        if stack.owner in layer.sublayers():  # It would add up an attention_mask that numbers documents.
            wrap_everywhere(model, layer, hook.run_with_indexed_documents)
    return hook


def _route_attention(attention: nn.Layer, settings: LayerSettings) -> None:
    route = attn_func.route if attn_func.holds_function(attention) else registry.route
    route(attention, settings)


def _refuse_unrouted(model: nn.Layer, library: Library, faults: dict[nn.Layer, str | None]) -> None:
    """Make the model, and each of the library's models in it, refuse packed batches unless its attention is ours."""
    for part in dict.fromkeys([model, *filter(library.is_model, layers(model))]):
        inside = layers(part)
        own_faults = [faults[layer] for layer in inside if layer in faults]
        if own_faults:
            fault = next(filter(None, own_faults), None) or structure.mixing_fault(part)
        elif any(map(structure.calls_the_operator, inside)):
            fault = structure.mixing_fault(part)
            if fault is None and library.is_model(part):
                require_masked_layers(part)
        else:
            fault = structure.mixing_fault(part) or structure.unreached_fault(part, part)
        if fault is not None:
            refuse_packed_batches(part, fault, wrap=not library.is_model(part) or isinstance(part, PipelineLayer))


class _NoStaticGraph(dict):
    """Stands where ``paddle.jit.to_static`` first notes the ``forward`` that it is about to replace, and stops it."""

    def __setitem__(self, name: str, function: Any) -> None:
        raise ValueError(NO_STATIC_GRAPH)
