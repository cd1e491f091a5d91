"""Routes PaddleNLP's attention to ours through each layer's ``attn_func``, and sizes its rotary tables."""

from typing import Any

import paddle
from paddle import Tensor, nn

from ..batches import INDICES
from ..library import Library
from ..passes import NEEDS_DECODER, ForwardPass, LayerSettings
from ..patches import ConfigView, HookedCall, replace, wrap_forward


class PaddleNLPAdapter(Library):
    """PaddleNLP, whose layers each hold their attention function."""

    name = "paddlenlp"
    version = "3.0.0b4"
    drops_zero_losses = True

    def route_decoder(self, decoder: nn.Layer, backend: str | None) -> None:
        """Replace each layer's attention function, and make its RoPE follow the batch's ``position_ids``."""
        config = decoder.config
        rank = config.tensor_parallel_rank if config.tensor_parallel_degree > 1 else 0
        for number, layer in enumerate(decoder.layers):
            attention = layer.self_attn
            settings = LayerSettings(number=number, backend=backend, tensor_parallel_rank=rank)
            replace(attention, "attn_func", _AttentionFunction(settings))
            # With these settings the layer neither repeats its key heads nor invents positions for its own ring.
            view = ConfigView(attention.config, use_flash_attention=True, context_parallel_degree=1)
            replace(attention, "config", view)
            replace(attention, "use_fused_rope", False)  # Ascend's fused kernel is not given position_ids.
            if hasattr(attention, "rotary_emb"):
                table = _RotaryTable()
                wrap_forward(attention, table.note_positions)
                wrap_forward(attention.rotary_emb, table.resize)

    def ignores_indices(self, model: nn.Layer) -> bool:
        """Return whether a stock model drops its indices: only flash attention reads them, and not on an NPU."""
        return not getattr(model.config, "use_flash_attention", False) or paddle.get_device().startswith("npu")

    def is_token_mean_loss(self, layer: nn.Layer) -> bool:
        """Return whether this is one of the library's ``...PretrainingCriterion`` layers."""
        kind = type(layer)
        return kind.__module__.startswith("paddlenlp.") and kind.__name__.endswith("PretrainingCriterion")


class _AttentionFunction:
    """Stands in for a model's ``scaled_dot_product_attention``. It has the same signature, which recompute relies on.

    It takes ``[batch, length, heads, dim]``, and returns ``[batch, length, heads * dim]``. Under sequence parallelism
    the first two axes of the result are one.

    Attributes:
        settings: The layer's window, ALiBi slopes and backend.
        has_dropout: Whether the model applies ``config.attention_dropout``.
    """

    def __init__(self, settings: LayerSettings) -> None:
        self.settings = settings
        self.has_dropout = False

    def __call__(
        self,
        query_states: Tensor,
        config: Any,
        key_states: Tensor,
        value_states: Tensor,
        attention_mask: Any,
        output_attentions: bool,
        alibi: Any = None,
        attn_mask_startend_row_indices: Any = None,
        sequence_parallel: bool = False,
        reshard_layer: Any = None,
        npu_is_casual: bool = False,
        training: bool = False,
    ) -> Any:
        forward_pass = attn_mask_startend_row_indices
        if not isinstance(forward_pass, ForwardPass):
            raise ValueError(NEEDS_DECODER)
        dropout = config.attention_dropout if self.has_dropout and training else 0.0
        out = forward_pass.attention(self.settings, query_states, key_states, value_states, dropout=dropout).flatten(2)
        out = out.flatten(0, 1) if sequence_parallel else out
        return (out, None) if output_attentions else out


class _RotaryTable:
    """Sizes a layer's rotary table by the positions in use, where the models go by the length of the row.

    A rank's shard holds positions beyond its length. And dynamic scaling must not stretch short documents because
    they share a long row.
    """

    position_count: int | None = None

    def note_positions(self, call: HookedCall) -> Any:
        """Run the attention layer, after noting how many positions its forward pass uses."""
        self.position_count = getattr(call.arguments.get(INDICES), "position_count", None)
        return call.run()

    def resize(self, call: HookedCall) -> Any:
        """Run the rotary embedding, for that many positions."""
        if self.position_count is not None:
            call.arguments["seq_len"] = self.position_count
        return call.run()
