"""Routes PaddleFormers' attention to ours through its registry, and mends its cross-entropy."""

from functools import partial
from importlib import import_module
from typing import Any

import paddle
from paddle import Tensor, nn

from ..._dispatch.mask_cache import given_mask
from ..library import Library
from ..passes import NEEDS_DECODER, ForwardPass, LayerSettings
from ..patches import ConfigView, HookedCall, is_wrapped, replace, wrap_forward

# Not "flashmask": that is Paddle's own kernel, and some models change their scale on seeing the name.
_IMPLEMENTATION = "paddle_flashmask_npu"


class PaddleFormersAdapter(Library):
    """PaddleFormers, whose layers look up their attention function by the name in their config."""

    name = "paddleformers"
    version = "1.2.0"
    drops_zero_losses = False

    def route_decoder(self, decoder: nn.Layer, backend: str | None) -> None:
        """Route each layer's attention, and move a sliding layer's window from the decoder into that attention."""
        config = decoder.config
        rank = config.tensor_parallel_rank if config.tensor_model_parallel_size > 1 else 0
        for number, layer in enumerate(decoder.layers):
            settings = LayerSettings(number=number, backend=backend, tensor_parallel_rank=rank)
            if getattr(layer, "attention_type", None) == "sliding_attention" and config.sliding_window is not None:
                settings.window_size = config.sliding_window - 1  # The model's window includes the token itself.
            route_attention(layer.self_attn, settings)
            # The decoder would write the window into the indices, one token at a time.
            replace(layer, "attention_type", "full_attention")
        replace(decoder, "has_sliding_layers", False)

    def ignores_indices(self, model: nn.Layer) -> bool:
        """Return whether a stock model drops its indices, as ``sdpa`` does on any device but a GPU."""
        implementation = getattr(model.config, "_attn_implementation", None)
        return implementation == "sdpa" and not paddle.get_device().startswith("gpu")

    def is_token_mean_loss(self, layer: nn.Layer) -> bool:
        """Return whether this is a ``CriterionLayer`` that computes the cross-entropy, and not DPO's or KTO's loss."""
        return type(layer).__name__ == "CriterionLayer" and layer.loss_type == "sft"

    def mend_loss(self, criterion: nn.Layer) -> None:
        """Give a batch with no label a loss of 0 in place of NaN."""
        if not is_wrapped(criterion):
            wrap_forward(criterion, partial(_zero_loss_without_labels, criterion))


def route_attention(attention: nn.Layer, settings: LayerSettings) -> None:
    """Make one attention layer look up our entry in the library's registry of attention functions."""
    registry = import_module("paddleformers.nn.attention.interface").ALL_ATTENTION_FUNCTIONS
    registry.register(_IMPLEMENTATION, _attention)
    replace(attention, "_flashmask_settings", settings)
    replace(attention, "config", ConfigView(attention.config, _attn_implementation=_IMPLEMENTATION))
    replace(attention, "attn_implementation", _IMPLEMENTATION)  # Some layers keep a copy of the name.


def _attention(
    module: nn.Layer,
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
    """Compute attention for the registry: ``[batch, heads, length, dim]`` in, ``[batch, length, heads * dim]`` out."""
    query = query.transpose([0, 2, 1, 3])
    key = key.transpose([0, 2, 1, 3])
    value = value.transpose([0, 2, 1, 3])
    forward_pass = attn_mask_startend_row_indices
    if not isinstance(forward_pass, ForwardPass):
        if is_causal is not False or attention_mask is not None:
            raise ValueError(NEEDS_DECODER)
        # A vision tower makes its own indices. Its layers find their one mask by the contents.
        mask = given_mask(attn_mask_startend_row_indices, False, None, query.shape[1], key.shape[1])
        forward_pass = ForwardPass(mask)
    out = forward_pass.attention(
        module._flashmask_settings, query, key, value, dropout=dropout, scale=scaling, softcap=softcap, sink=sink
    )
    return out.flatten(2), None


def _zero_loss_without_labels(criterion: nn.Layer, call: HookedCall) -> Any:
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
