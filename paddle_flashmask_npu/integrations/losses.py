"""Finds a language model's head and its labels, and keeps padding out of a MoE router's loss."""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from paddle import Tensor, nn

from .._batching.documents import IGNORED_LABEL
from .._core.checks import host_array
from .._core.rows import RowIndex
from ..parallel.sharding import with_gradient
from .batches import INDICES, batch_mask, last_rows, visible_keys
from .decoders import DecoderHook, token_shape
from .patches import HookedCall, layers, replaced

_ROUTER_LOSS = "load_balancing_loss_func"


def language_models(model: nn.Layer, decoder: nn.Layer) -> list[nn.Layer]:
    """Return the layers of ``model`` that put an ``lm_head`` of their own on this decoder."""
    with_heads = (layer for layer in layers(model) if "lm_head" in dict(layer.named_children()))
    return [layer for layer in with_heads if decoder in layer.sublayers()]


def ignored_label(criterion: nn.Layer | None) -> int:
    """Return the label that a library's cross-entropy leaves out."""
    return getattr(criterion, "ignored_index", getattr(criterion, "ignore_index", IGNORED_LABEL))


class LanguageModelHook:
    """Wraps the ``forward`` of a model such as ``LlamaForCausalLM``, for what it does with a mask outside its decoder.

    A MoE model's router loss knows padding only from an ``attention_mask``, which the model drops beside indices.
    GPT-OSS's also fails with a mask of integers.
    """

    def __init__(self, model: nn.Layer, decoder: DecoderHook) -> None:
        self.model = model
        self.decoder = decoder

    def __call__(self, call: HookedCall) -> Any:
        has_padding_mask = getattr(call.arguments.get("attention_mask"), "ndim", None) == 2
        with ExitStack() as changes:
            if has_padding_mask or call.arguments.get(INDICES) is not None:
                for module in {sys.modules.get(kind.__module__) for kind in type(self.model).__mro__}:
                    if router_loss := getattr(module, _ROUTER_LOSS, None):
                        mended = partial(_router_loss_of_real_tokens, router_loss, call.arguments)
                        changes.enter_context(replaced(module, _ROUTER_LOSS, mended))
            return self.decoder.run_with_indexed_documents(call)


def _router_loss_of_real_tokens(
    router_loss: Callable[..., Any], arguments: dict[str, Any], scores: Any, *args: Any, **kwargs: Any
) -> Any:
    """Call a model's router loss without the padding's rows in each layer's ``[batch * length, experts]`` scores."""
    batch, length = token_shape(arguments)
    if arguments.get(INDICES) is None:
        is_real = visible_keys(host_array("attention_mask", arguments["attention_mask"]))[:, -length:]
    else:
        is_real = last_rows(batch_mask(arguments[INDICES], None, batch, length, length)) > 0
    is_real = np.broadcast_to(is_real, (batch, length))
    real_tokens = RowIndex(np.flatnonzero(is_real), is_real.size)

    def without_padding(layer_scores: Tensor) -> Tensor:
        return with_gradient(layer_scores, forward=real_tokens.take, backward=real_tokens.spread)

    if isinstance(scores, tuple) and not is_real.all():
        scores = tuple(map(without_padding, scores))
    call = HookedCall(router_loss, inspect.signature(router_loss).bind(scores, *args, **kwargs))
    call.arguments.pop("attention_mask", None)
    return call.run()
