"""FlashMask attention for PaddleFormers' models and its Trainer."""

from functools import partial
from importlib import import_module
from typing import Any

import paddle
from paddle import Tensor, nn

from .._dispatch.mask_cache import given_mask
from .batches import INDICES, numbers_documents
from .callback import Callback
from .library_hooks import hook_library
from .models import Family, Library, disable, enable_model, layers, wrap_everywhere
from .passes import ForwardPass, LayerTerms
from .patches import ConfigView, ForwardCall, replace, wrap_forward

__all__ = ["FlashMaskCallback", "disable", "enable"]

_OCR = Family("paddleocr_vl", "Ernie4_5Model", "Ernie4_5Attention", "PaddleOCRVLForConditionalGeneration")
# Not "flashmask": that is Paddle's own kernel, and some models change their scale on seeing the name.
_IMPLEMENTATION = "paddle_flashmask_npu"


def enable(model: nn.Layer, *, backend: str | None = None) -> None:
    """Route this model's attention to FlashMask, until `disable`. Its config and every other model stay as they are.

    Args:
        model: A model that docs/trainers.md lists, or any layer that holds one, such as a LoRA, reward or value model.
        backend: As in `flashmask_attention`.
    """
    enable_model(model, _LIBRARY, backend, _check_decoder, _route_decoder)
    hook_library(_LIBRARY)
    import_module("paddleformers.nn.attention.interface").ALL_ATTENTION_FUNCTIONS.register(_IMPLEMENTATION, _attention)
    for number, layer in enumerate(layers(model)):
        if _LIBRARY.is_a(layer, _OCR.package, "PaddleOCRAttention"):
            _route_attention(layer, LayerTerms(number, backend))
        elif _LIBRARY.is_a(layer, _OCR.package, _OCR.decoder):
            wrap_everywhere(model, layer, _with_three_position_axes)
        elif _LIBRARY.is_a(layer, _OCR.package, _OCR.language_model):
            wrap_everywhere(model, layer, _require_image_positions)
        elif _LIBRARY.is_a(layer, "gpt_oss", "GptOssExperts"):
            wrap_forward(layer, partial(_as_in_training, layer))
        elif type(layer).__name__ == "CriterionLayer":
            _mend_criterion(layer)


class FlashMaskCallback(Callback):
    """For PaddleFormers' Trainer, where ``sep_parallel_size`` turns on context parallelism."""

    def _check_arguments(self, args: Any) -> None:
        if args.pipeline_model_parallel_size > 1:
            raise ValueError(f"pipeline_model_parallel_size must be 1, got {args.pipeline_model_parallel_size}")
        if args.context_parallel_size > 1:
            raise ValueError(
                f"context_parallel_size={args.context_parallel_size} is for PaddleFleet models; "
                f"for context parallelism with this one, set sep_parallel_size={args.context_parallel_size} instead"
            )


def _ignores_indices(config: Any) -> bool:
    """Return whether a stock model drops its indices, as ``sdpa`` does on any device but a GPU."""
    return getattr(config, "_attn_implementation", None) == "sdpa" and not paddle.get_device().startswith("gpu")


def _mend_criterion(criterion: Any) -> None:
    """Give a batch with no label a loss of 0, if this is the library's cross-entropy and it is not yet mended."""
    if getattr(criterion, "loss_type", None) == "sft" and "forward" not in vars(criterion):
        wrap_forward(criterion, partial(_zero_loss_without_labels, criterion))


def _zero_loss_without_labels(criterion: Any, call: ForwardCall) -> Any:
    """Run the cross-entropy, whose mean over no labels is NaN. Such a batch gets stand-in labels, and no weight."""
    labels = call.arguments["labels"]
    loss_mask = None if criterion.use_filtered_label_loss else call.arguments.get("loss_mask")
    counted = labels != criterion.ignored_index if loss_mask is None else loss_mask.astype("bool")
    has_label = counted.any()  # It stays a tensor, so that the host need not wait for the device.
    stand_ins = paddle.full_like(labels, 1 if criterion.ignored_index == 0 else 0)
    call.arguments["labels"] = paddle.where(has_label.expand(labels.shape), labels, stand_ins)
    if loss_mask is not None:
        call.arguments["loss_mask"] = loss_mask.astype("float32") + (~has_label).astype("float32")
    return paddle.utils.map_structure(lambda loss: loss * has_label.astype(loss.dtype), call.run())


def _check_decoder(decoder: Any) -> None:
    if getattr(decoder.config, "apply_rope_fusion", False) and type(decoder).__name__ == "Ernie4_5Model":
        raise ValueError("config.apply_rope_fusion makes ERNIE discard position_ids; set it to False")


def _route_decoder(decoder: Any, backend: str | None) -> None:
    config = decoder.config
    rank = config.tensor_parallel_rank if config.tensor_model_parallel_size > 1 else 0
    for number, layer in enumerate(decoder.layers):
        sliding = getattr(layer, "attention_type", None) == "sliding_attention" and config.sliding_window is not None
        window_size = config.sliding_window - 1 if sliding else None
        _route_attention(layer.self_attn, LayerTerms(number, backend, window_size, tensor_parallel_rank=rank))
        # The window is now the attention's. The decoder would write it into the indices, one token at a time.
        replace(layer, "attention_type", "full_attention")
    replace(decoder, "has_sliding_layers", False)


def _route_attention(attention: Any, terms: LayerTerms) -> None:
    replace(attention, "_flashmask_terms", terms)
    replace(attention, "config", ConfigView(attention.config, _attn_implementation=_IMPLEMENTATION))
    replace(attention, "attn_implementation", _IMPLEMENTATION)  # ERNIE and Gemma keep a copy.


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    attn_mask_startend_row_indices: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    sink: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """An entry of ``ALL_ATTENTION_FUNCTIONS``: ``[batch, heads, length, dim]`` to ``[batch, length, heads * dim]``."""
    query, key, value = (x.transpose([0, 2, 1, 3]) for x in (query, key, value))
    forward_pass = attn_mask_startend_row_indices
    if not isinstance(forward_pass, ForwardPass):
        if is_causal is not False or attention_mask is not None:
            raise ValueError("an enabled attention layer gets its mask from its decoder; call that, not the layer")
        # A vision tower makes its own indices. Its layers find their one mask by the contents.
        forward_pass = ForwardPass(given_mask(forward_pass, False, None, query.shape[1], key.shape[1]))
    out = forward_pass.attention(
        module._flashmask_terms, query, key, value, dropout=dropout, scale=scaling, softcap=softcap, sink=sink
    )
    return out.flatten(2), None


def _as_in_training(experts: Any, call: ForwardCall) -> Any:
    """In evaluation, GPT-OSS's experts weigh each token by other tokens' routing scores, across documents too."""
    training, experts.training = experts.training, True
    try:
        return call.run()
    finally:
        experts.training = training


def _require_image_positions(call: ForwardCall) -> Any:
    arguments = call.arguments
    positions = arguments.get("position_ids")
    packed = INDICES in call.given() or numbers_documents(arguments.get("attention_mask"))
    if packed and "pixel_values" in call.given() and (positions is None or positions.ndim != 3):
        raise ValueError(
            "a packed batch with images needs position_ids of [3, batch, length], as the model's own assume one image "
            "a row; give each sample the positions from model.get_rope_index"
        )
    return call.run()


def _with_three_position_axes(call: ForwardCall) -> Any:
    """Text has the same position on all three axes, and collators give it once."""
    positions = call.arguments.get("position_ids")
    if positions is not None and positions.ndim == 2:
        call.arguments["position_ids"] = positions.unsqueeze(0).tile([3, 1, 1])
    return call.run()


_LIBRARY = Library(
    "paddleformers",
    "1.2.0",
    (
        Family("llama", "LlamaModel", "LLamaAttention", "LlamaForCausalLM"),
        Family("ernie4_5", "Ernie4_5Model", "Ernie4_5Attention", "Ernie4_5ForCausalLM"),
        Family("gemma3_text", "Gemma3TextModel", "Gemma3Attention", "Gemma3ForCausalLM"),
        Family("gpt_oss", "GptOssModel", "GptOssAttention", "GptOssForCausalLM"),
        Family("phi3", "Phi3Model", "Phi3Attention", "Phi3ForCausalLM"),
        _OCR,
    ),
    enable,
    _ignores_indices,
    _mend_criterion,
)
