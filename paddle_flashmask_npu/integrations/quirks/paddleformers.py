"""The faults and extras of single PaddleFormers models. `QUIRKS` says which class gets which function."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet.utils import recompute

from ..decoders import cached_tokens, token_shape
from ..library import Quirk
from ..patches import HookedCall, replace, replaced, wrap_everywhere, wrap_forward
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


def _count_deepseek_positions(decoder: nn.Layer, model: nn.Layer) -> None:
    """Give DeepSeek positions where a batch has none. Its own have ``config.seq_length`` columns, and start at 0."""
    if not decoder.config.apply_rope_fusion:
        wrap_forward(decoder, _run_with_positions)


def _run_with_positions(call: HookedCall) -> Any:
    if call.arguments.get("position_ids") is None:
        batch, length = token_shape(call.arguments)
        cached = cached_tokens(call.arguments.get("past_key_values"))
        call.arguments["position_ids"] = paddle.arange(cached, cached + length).tile([batch, 1])
    return call.run()


def _let_deepseek_recompute(decoder: nn.Layer, model: nn.Layer) -> None:
    """Let DeepSeek recompute whole layers. Its own method for that takes one argument fewer than it is given."""
    replace(decoder, "recompute_training_full", partial(_recompute_layer, decoder))


def _recompute_layer(decoder: nn.Layer, layer: nn.Layer, *inputs: Any) -> Any:
    return recompute(layer, *inputs, use_reentrant=decoder.config.recompute_use_reentrant)


def _return_one_deepseek_loss(language_model: nn.Layer, model: nn.Layer) -> None:
    """Make DeepSeek return its mean loss alone. It returns the mean and the sum, on which the Trainer fails."""
    wrap_everywhere(model, language_model, _run_with_one_loss)


def _run_with_one_loss(call: HookedCall) -> Any:
    output = call.run()
    if call.arguments.get("labels") is None or not isinstance(output[0], tuple):
        return output
    mean_loss = output[0][0]
    if isinstance(output, tuple):
        return (mean_loss, *output[1:])
    return type(output)(**{**output, "loss": mean_loss})


QUIRKS = (
    *common.QUIRKS,
    Quirk(package="deepseek_v2", class_name="DeepseekV2ForCausalLM", repair=_return_one_deepseek_loss),
    Quirk(package="deepseek_v3", class_name="DeepseekV3ForCausalLM", repair=_return_one_deepseek_loss),
    Quirk(package="deepseek_v2", class_name="DeepseekV2Model", repair=_count_deepseek_positions),
    Quirk(package="deepseek_v2", class_name="DeepseekV2Model", repair=_let_deepseek_recompute),
    Quirk(package="deepseek_v2", class_name="DeepseekV2DecoderLayer", repair=_return_deepseek_cache),
    Quirk(package="deepseek_v2", class_name="DeepseekV2Attention", repair=_free_deepseek_length),
    Quirk(package="deepseek_v2", class_name="DeepseekV2Attention", repair=_scale_deepseek_once),
    Quirk(package="deepseek_v2", class_name="DeepseekV2Attention", repair=_keep_deepseek_token_axis),
    Quirk(package="ernie4_5", class_name="Ernie4_5Attention", check=_check_ernie),
    Quirk(package="gpt_oss", class_name="GptOssExperts", repair=_mend_gpt_oss_experts),
    Quirk(package="gpt_oss", class_name="GptOssDecoderLayer", mend=_keep_gpt_oss_router_scores),
    Quirk(package="paddleocr_vl", class_name="Ernie4_5Attention", check=_check_ernie),
)
