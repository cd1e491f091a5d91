"""The faults and extras of single PaddleFormers models. `QUIRKS` says which class gets which function."""

from functools import partial
from typing import Any

from paddle import nn

from ..adapters.paddleformers import route_attention
from ..batches import INDICES, numbers_documents
from ..decoders import DecoderHook
from ..library import Quirk
from ..passes import LayerSettings
from ..patches import HookedCall, hooks_of, replaced, wrap_everywhere, wrap_forward


def _check_ernie(decoder: nn.Layer) -> None:
    """Refuse the fused RoPE, under which ERNIE discards ``position_ids``."""
    if getattr(decoder.config, "apply_rope_fusion", False):
        raise ValueError("config.apply_rope_fusion makes ERNIE discard position_ids; set it to False")


def _mend_gpt_oss_experts(experts: nn.Layer, model: nn.Layer) -> None:
    """Make GPT-OSS's experts always take their training path.

    Their other path weighs each token by other tokens' routing scores, across documents too.
    """
    wrap_forward(experts, partial(_run_as_in_training, experts))


def _run_as_in_training(layer: nn.Layer, call: HookedCall) -> Any:
    with replaced(layer, "training", True):
        return call.run()


def _keep_gpt_oss_router_scores(layer: nn.Layer, model: nn.Layer) -> None:
    """Make a GPT-OSS layer return its router's scores when asked. It returns None, on which the router loss fails."""
    wrap_forward(layer, partial(_run_with_router_scores, layer))


def _run_with_router_scores(layer: nn.Layer, call: HookedCall) -> Any:
    if not call.arguments.get("output_router_logits"):
        return call.run()
    scores = []
    handle = layer.mlp.register_forward_post_hook(lambda mlp, inputs, output: scores.append(output[1]))
    try:
        *others, _ = call.run()
    finally:
        handle.remove()
    return (*others, *scores)


def _route_ocr_vision_attention(attention: nn.Layer, model: nn.Layer) -> None:
    """Route a layer of PaddleOCR-VL's vision tower, which lies outside the decoder and makes its own indices."""
    backend = next(hooks_of(model, DecoderHook)).backend
    route_attention(attention, LayerSettings(number=0, backend=backend))


def _mend_ocr_text_positions(decoder: nn.Layer, model: nn.Layer) -> None:
    """Let PaddleOCR-VL's decoder, which needs three axes of positions, take the single one that collators give."""
    wrap_everywhere(model, decoder, _run_with_three_position_axes)


def _run_with_three_position_axes(call: HookedCall) -> Any:
    """Run the call with ``[batch, length]`` positions as ``[3, batch, length]``. Text has one position on all three."""
    positions = call.arguments.get("position_ids")
    if positions is not None and positions.ndim == 2:
        call.arguments["position_ids"] = positions.unsqueeze(0).tile([3, 1, 1])
    return call.run()


def _guard_ocr_image_positions(language_model: nn.Layer, model: nn.Layer) -> None:
    """Keep PaddleOCR-VL from making up the positions of a packed row, as it assumes one image in each row."""
    wrap_everywhere(model, language_model, _run_if_images_have_positions)


def _run_if_images_have_positions(call: HookedCall) -> Any:
    """Run the call, unless it is a packed batch with images that lacks ``[3, batch, length]`` positions."""
    positions = call.arguments.get("position_ids")
    packed = INDICES in call.given() or numbers_documents(call.arguments.get("attention_mask"))
    if packed and "pixel_values" in call.given() and (positions is None or positions.ndim != 3):
        raise ValueError(
            "a packed batch with images needs position_ids of [3, batch, length], as the model's own assume one image "
            "a row; give each sample the positions from model.get_rope_index"
        )
    return call.run()


QUIRKS = (
    Quirk(package="ernie4_5", class_name="Ernie4_5Model", check=_check_ernie),
    Quirk(package="gpt_oss", class_name="GptOssDecoderLayer", mend=_keep_gpt_oss_router_scores),
    Quirk(package="gpt_oss", class_name="GptOssExperts", mend=_mend_gpt_oss_experts),
    Quirk(package="paddleocr_vl", class_name="PaddleOCRAttention", mend=_route_ocr_vision_attention),
    Quirk(package="paddleocr_vl", class_name="Ernie4_5Model", check=_check_ernie, mend=_mend_ocr_text_positions),
    Quirk(package="paddleocr_vl", class_name="PaddleOCRVLForConditionalGeneration", mend=_guard_ocr_image_positions),
)
