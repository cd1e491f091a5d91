"""The route of PaddleFleet's GPT models, whose every layer attends through one class, ``DotProductAttention``.

Given indices, that class calls Paddle's operator without its scale and its sink, and with dropout in evaluation too. In
float32 it ignores the indices. Its ``forward`` is therefore replaced, for all models at once.
"""

import inspect
import math
from functools import wraps
from types import ModuleType
from typing import Any

import paddle
from paddle import Tensor, nn

from ..batches import INDICES, layer_mask
from ..passes import ForwardPass, LayerSettings

MODULE = "transformer.dot_product_attention"


def is_fleet_attention(layer: nn.Layer) -> bool:
    """Return whether this is one of PaddleFleet's attention layers."""
    return any(kind.__module__ == f"paddlefleet.{MODULE}" for kind in type(layer).__mro__)


def route_class(module: ModuleType) -> None:
    """Make ``DotProductAttention`` call our attention whenever it gets indices, except on a GPU."""
    stock = module.DotProductAttention.forward
    signature = inspect.signature(stock)

    @wraps(stock)
    def forward(layer: nn.Layer, *args: Any, **kwargs: Any) -> Tensor:
        arguments = signature.bind(layer, *args, **kwargs).arguments
        if arguments.get(INDICES) is None or paddle.get_device().startswith("gpu"):
            return stock(layer, *args, **kwargs)
        if _needs_stock_code(layer, arguments):
            _check_nothing_is_dropped(layer, arguments["query"])
            return stock(layer, *args, **kwargs)
        return _attention(layer, arguments)

    module.DotProductAttention.forward = forward


def _needs_stock_code(layer: nn.Layer, arguments: dict[str, Any]) -> bool:
    """Return whether the call uses something that only the stock code knows, before it reaches Paddle's operator."""
    return bool(
        getattr(layer, "context_parallel_size", 1) > 1
        or (getattr(layer, "sliding_window", None) and getattr(layer, "head_wise_swa_ratio", 0))
        or getattr(layer.config, "gpt_model_use_experimental_version", False)
        or any(arguments.get(name) is not None for name in ("attention_bias", "packed_seq_params", "past_key_values"))
    )


def _check_nothing_is_dropped(layer: nn.Layer, query: Tensor) -> None:
    """Raise a ValueError if the stock code would lose the indices, the layer's scale or its sink."""
    has_usual_scale = math.isclose(layer.softmax_scale, query.shape[-1] ** -0.5)
    if query.dtype == paddle.float32 or not has_usual_scale or layer.softmax_offset is not None:
        raise ValueError(
            "with context parallelism, a cache, packed_seq_params or head_wise_swa_ratio, PaddleFleet's attention "
            f"needs half precision, the usual scale and no sink; got {query.dtype} and a scale of {layer.softmax_scale}"
        )


def _attention(layer: nn.Layer, arguments: dict[str, Any]) -> Tensor:
    """Return ``[batch, length, heads * dim]`` for the arguments of one call of the layer."""
    value = arguments["value"]
    query = arguments["query"].astype(value.dtype)
    key = arguments["key"].astype(value.dtype)
    mask_type = arguments.get("attn_mask_type") or layer.attn_mask_type
    mask = layer_mask(arguments[INDICES], None, mask_type.name == "causal", query.shape[1], key.shape[1])
    window = getattr(layer, "sliding_window", None) or 0
    window = window if isinstance(window, int) else window[0]  # It includes the token itself.
    settings = LayerSettings(number=0, backend=None, window_size=window - 1 if window > 0 else None)
    dropout = layer.attention_dropout.p if layer.training else 0.0
    out = ForwardPass(mask).attention(
        settings, query, key, value, dropout=dropout, scale=layer.softmax_scale, sink=layer.softmax_offset
    )
    return out.reshape([0, 0, -1])
