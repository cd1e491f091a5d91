"""The route of layers that hold their attention function as ``attn_func``: PaddleNLP's, and some of PaddleFormers'."""

import inspect
from collections.abc import Callable
from typing import Any

from paddle import nn

from ..batches import INDICES, layer_mask
from ..passes import ForwardPass, LayerSettings
from ..patches import ConfigView, HookedCall, replace, wrap_forward
from .registry import has_heads_first, registry_used_by


def holds_function(layer: nn.Layer) -> bool:
    """Return whether the layer has an ``attn_func`` that takes the queries, the keys, the values and indices."""
    function = vars(layer).get("attn_func")
    needed = {"query_states", "key_states", "value_states", "config", INDICES}
    return callable(function) and needed <= inspect.signature(function).parameters.keys()


def route(attention: nn.Layer, settings: LayerSettings) -> None:
    """Replace one layer's attention function, and make its RoPE follow the batch's ``position_ids``."""
    replace(attention, "attn_func", _AttentionFunction(attention.attn_func, settings))
    # With these settings the layer neither repeats its key heads nor invents positions for its own ring.
    view = ConfigView(attention.config, use_flash_attention=True, context_parallel_degree=1, context_parallel_size=1)
    replace(attention, "config", view)
    replace(attention, "use_fused_rope", False)  # Ascend's fused kernel is not given position_ids.
    rotary = getattr(attention, "rotary_emb", None)
    if rotary is not None and "seq_len" in inspect.signature(rotary.forward).parameters:
        table = _RotaryTable()
        wrap_forward(attention, table.note_positions)
        wrap_forward(rotary, table.resize)


class _AttentionFunction:
    """Stands in for a model's ``scaled_dot_product_attention``. It has the same signature, which recompute relies on.

    It returns ``[batch, length, heads * dim]``. Under sequence parallelism the first two axes of that are one.

    Attributes:
        settings: The layer's window, ALiBi slopes and backend.
    """

    def __init__(self, stock: Callable[..., Any], settings: LayerSettings) -> None:
        stock = getattr(stock, "func", stock)  # Refined recompute adds an option, with functools.partial.
        self.__signature__ = inspect.signature(stock)
        self.settings = settings
        # A function that hands its tensors on to a registry has the registry's layout.
        registry = registry_used_by(stock)
        self._heads_first = registry is not None and has_heads_first(registry)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        bound = self.__signature__.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = bound.arguments
        states = [arguments[name] for name in ("query_states", "key_states", "value_states")]
        query, key, value = (each.transpose([0, 2, 1, 3]) for each in states) if self._heads_first else states
        forward_pass = arguments[INDICES]
        if not isinstance(forward_pass, ForwardPass):  # The layer was called by itself, and not by a decoder.
            mask = layer_mask(forward_pass, arguments.get("attention_mask"), True, query.shape[1], key.shape[1])
            forward_pass = ForwardPass(mask)
        # Only the models that have attention dropout tell their function whether they are training.
        dropout = arguments["config"].attention_dropout if arguments.get("training") else 0.0
        scale = arguments.get("softmax_scale")
        out = forward_pass.attention(self.settings, query, key, value, dropout=dropout, scale=scale)
        tokens = [-1] if arguments.get("sequence_parallel") else out.shape[:2]
        out = out.reshape([*tokens, out.shape[2] * out.shape[3]])  # An NPU has no flatten in bfloat16.
        return (out, None) if arguments.get("output_attentions") else out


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
