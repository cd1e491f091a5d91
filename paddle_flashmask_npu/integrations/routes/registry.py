"""The route of PaddleFormers' layers, which look up their attention function by the name in their config."""

import sys
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import paddle
from paddle import Tensor, nn

from ..batches import layer_mask
from ..passes import ForwardPass, LayerSettings
from ..patches import ConfigView, replace

_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
# Not "flashmask": that is Paddle's own kernel, and some models change their scale on seeing the name.
_IMPLEMENTATION = "paddle_flashmask_npu"
_SETTINGS = "_flashmask_settings"

Registry = Any
"""A library's ``AttentionInterface``: a mapping from names to attention functions, with a ``register`` method."""


def registry_of(layer: nn.Layer) -> Registry | None:
    """Return the registry that the layer's methods look their attention up in, or None if they use none."""
    layer_class: type = type(layer)
    return _registry_of_class(layer_class)


@cache
def _registry_of_class(layer_class: type) -> Registry | None:
    methods = (method for kind in layer_class.__mro__ for method in vars(kind).values())
    return next((registry for registry in map(registry_used_by, methods) if registry is not None), None)


def registry_used_by(function: object) -> Registry | None:
    """Return the registry that this function's code names, or None."""
    code = getattr(function, "__code__", None)
    if code is None or _REGISTRY not in code.co_names:
        return None
    return getattr(sys.modules.get(function.__module__), _REGISTRY, None)


def has_heads_first(registry: Registry) -> bool:
    """Return whether the registry's functions take ``[batch, heads, length, dim]``, as PaddleFormers' do from 1.0."""
    return _takes_heads_first(registry["eager"])


@cache
def _takes_heads_first(eager: Callable[..., Any]) -> bool:
    """Run the library's own attention on two heads of three tokens, and see which number it takes for the length."""
    states = paddle.zeros([1, 2, 3, 1], "float32").cpu()
    with paddle.amp.auto_cast(enable=False):
        out, _ = eager(SimpleNamespace(training=False), states, states, states, scaling=1.0)
    return out.shape[1] == 3


def route(attention: nn.Layer, settings: LayerSettings) -> None:
    """Make one attention layer look up our entry in its registry."""
    registry = registry_of(attention)
    assert registry is not None
    registry.register(_IMPLEMENTATION, partial(_attention, registry))
    replace(attention, _SETTINGS, settings)
    replace(attention, "config", ConfigView(attention.config, _attn_implementation=_IMPLEMENTATION))
    replace(attention, "attn_implementation", _IMPLEMENTATION)  # Some layers keep a copy of the name.


def mend_flashmask_entry(registry: Registry) -> None:
    """Make the stock ``flashmask`` setting right off a GPU, for the layers that are not routed one by one.

    The stock function calls Paddle's operator without the scale, the dropout and the ``attention_mask``.
    """
    stock = registry["flashmask"]

    def attention(module: nn.Layer, *args: Any, **kwargs: Any) -> Any:
        if paddle.get_device().startswith("gpu"):
            return stock(module, *args, **kwargs)
        if type(module) is nn.Layer:  # DeepSeek passes a blank layer, and has scaled its queries for this setting.
            kwargs["scaling"] = None
        return _attention(registry, module, *args, **kwargs)

    registry.register("flashmask", attention)


def _attention(
    registry: Registry,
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
    """Compute attention for a registry. It returns ``[batch, length, heads * dim]``, and no weights."""
    if has_heads_first(registry):
        query = query.transpose([0, 2, 1, 3])
        key = key.transpose([0, 2, 1, 3])
        value = value.transpose([0, 2, 1, 3])
    forward_pass = attn_mask_startend_row_indices
    if not isinstance(forward_pass, ForwardPass):  # The layer is outside a decoder, as a vision tower's are.
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        mask = layer_mask(attn_mask_startend_row_indices, attention_mask, causal, query.shape[1], key.shape[1])
        forward_pass = ForwardPass(mask)
    settings = getattr(module, _SETTINGS, None) or LayerSettings(number=0, backend=None)
    out = forward_pass.attention(
        settings, query, key, value, dropout=dropout, scale=scaling, softcap=softcap, sink=sink
    )
    return out.reshape([0, 0, -1]), None
