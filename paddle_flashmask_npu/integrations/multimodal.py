"""The positions of vision-language models, which have three axes: time, height and width."""

import inspect
from typing import Any

from paddle import nn

from .._batching.documents import POSITION_AXES
from .batches import INDICES, numbers_documents
from .patches import HookedCall, layers, wrap_everywhere


def add_position_axes(model: nn.Layer, decoders: list[nn.Layer]) -> None:
    """Let the decoders that need three axes of positions take one, and guard the layers that make up positions."""
    for decoder in filter(needs_three_axes, decoders):
        if "position_ids" in inspect.signature(decoder.forward).parameters:
            wrap_everywhere(model, decoder, _run_with_three_axes)
    for layer in position_makers(model):
        wrap_everywhere(model, layer, _run_if_images_have_positions)


def position_makers(model: nn.Layer) -> list[nn.Layer]:
    """Return the layers that make up positions for a batch that has none."""
    return [layer for layer in layers(model) if hasattr(type(layer), "get_rope_index")]


def needs_three_axes(decoder: nn.Layer) -> bool:
    """Return whether the decoder shares out its rotary frequencies among the axes, by an ``mrope_section``."""
    settings = [getattr(decoder.config, name, None) or {} for name in ("rope_parameters", "rope_scaling")]
    return any("mrope_section" in each for each in settings + [vars(layer) for layer in decoder.children()])


def _run_with_three_axes(call: HookedCall) -> Any:
    """Run the call with ``[batch, length]`` positions as ``[3, batch, length]``. Text has one position on all three."""
    positions = call.arguments.get("position_ids")
    if positions is not None and positions.ndim == 2:
        call.arguments["position_ids"] = positions.unsqueeze(0).tile([POSITION_AXES, 1, 1])
    return call.run()


def _run_if_images_have_positions(call: HookedCall) -> Any:
    """Run the call, unless it is a packed batch with images that lacks ``[3, batch, length]`` positions."""
    positions = call.arguments.get("position_ids")
    packed = INDICES in call.given() or numbers_documents(call.arguments.get("attention_mask"))
    has_images = "pixel_values" in call.given() or "pixel_values_videos" in call.given()
    if packed and has_images and (positions is None or positions.ndim != 3):
        raise ValueError(
            "a packed batch with images needs position_ids of [3, batch, length], as the model's own take a row for "
            "one sample; give each sample the positions from the model's get_rope_index"
        )
    return call.run()
