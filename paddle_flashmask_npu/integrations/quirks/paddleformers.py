"""The faults and extras of single PaddleFormers models. `QUIRKS` says which class gets which function."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from paddle import Tensor, nn

from ..library import Quirk
from ..patches import HookedCall, replace, replaced, wrap_forward
from . import common


def _check_ernie(attention: nn.Layer) -> None:
    """Refuse the fused RoPE, under which ERNIE discards ``position_ids``."""
    if getattr(attention.config, "apply_rope_fusion", False):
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


def _free_deepseek_length(attention: nn.Layer, model: nn.Layer) -> None:
    """Let DeepSeek's attention take rows of any length. It reshapes its keys by ``config.seq_length``."""
    if not attention.sequence_parallel:
        wrap_forward(attention, partial(_run_with_own_length, attention))


def _run_with_own_length(attention: nn.Layer, call: HookedCall) -> Any:
    with replaced(attention, "seq_length", call.arguments["hidden_states"].shape[1]):
        return call.run()


def _scale_deepseek_once(attention: nn.Layer, model: nn.Layer) -> None:
    """Keep DeepSeek's ``eager`` attention from applying its scale twice: to the queries, and again to the scores."""
    if attention.config._attn_implementation == "eager":
        replace(attention, "attn_func", _EagerScaledOnce(attention.attn_func))


class _EagerScaledOnce:
    """Wraps DeepSeek's attention function, which multiplies the scores by ``(softmax_scale * sqrt(dim)) ** 2``."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.func = function

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.func)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = HookedCall(self.func, self.__signature__.bind(*args, **kwargs))
        dim = call.arguments["query_states"].shape[-1]
        call.arguments["softmax_scale"] = (call.arguments["softmax_scale"] / dim) ** 0.5
        return call.run()


def _keep_deepseek_token_axis(attention: nn.Layer, model: nn.Layer) -> None:
    """Let DeepSeek's RoPE take several rows of one token each. It squeezes the length away with the other axes."""
    wrap_forward(attention, _run_with_unsqueezable_tables)


def _run_with_unsqueezable_tables(call: HookedCall) -> Any:
    tables = call.arguments.get("position_embeddings")
    if tables is not None and tables[0].shape[1] == 1:
        call.arguments["position_embeddings"] = [_OneTokenTable(table) for table in tables]
    return call.run()


class _OneTokenTable:
    """Stands in for a ``[batch, 1, dim]`` rotary table, until the layer has squeezed it and added the batch again."""

    def __init__(self, table: Tensor) -> None:
        self._table = table

    def __getitem__(self, new_axes: Any) -> "_OneTokenTable":
        return self

    def squeeze(self) -> Tensor:
        return self._table.squeeze(0)  # Only a batch of one row loses its axis, and the layer puts that one back.


def _return_deepseek_cache(layer: nn.Layer, model: nn.Layer) -> None:
    """Let a DeepSeek layer return its cache, which it looks for after attention weights that may not be there."""
    replace(layer, "attn", partial(_attend_with_cache_fourth, layer.attn))


def _attend_with_cache_fourth(attend: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    outputs = attend(*args, **kwargs)
    return (*outputs, outputs[-1]) if len(outputs) == 3 else outputs


QUIRKS = (
    *common.QUIRKS,
    Quirk(package="deepseek_v2", class_name="DeepseekV2DecoderLayer", repair=_return_deepseek_cache),
    Quirk(package="deepseek_v2", class_name="DeepseekV2Attention", repair=_free_deepseek_length),
    Quirk(package="deepseek_v2", class_name="DeepseekV2Attention", repair=_scale_deepseek_once),
    Quirk(package="deepseek_v2", class_name="DeepseekV2Attention", repair=_keep_deepseek_token_axis),
    Quirk(package="ernie4_5", class_name="Ernie4_5Attention", check=_check_ernie),
    Quirk(package="gpt_oss", class_name="GptOssExperts", repair=_mend_gpt_oss_experts),
    Quirk(package="gpt_oss", class_name="GptOssDecoderLayer", mend=_keep_gpt_oss_router_scores),
    Quirk(package="paddleocr_vl", class_name="Ernie4_5Attention", check=_check_ernie),
)
