"""The faults of models that both libraries ship. `QUIRKS` says which class gets which function."""

import inspect
from functools import partial
from typing import Any

from paddle import nn

from ..._core.arrays import Ints
from ...alibi import alibi_slopes
from ...masks import FlashMask
from ..batches import INDICES, has_branches, positions_follow_columns
from ..decoders import DecoderHook, IndicesAsMask
from ..library import Quirk
from ..patches import ConfigView, HookedCall, hooks_of, layers, replace, wrap_everywhere
from ..structure import tensor_parallel_share


def check_positions_are_kept(attention: nn.Layer) -> None:
    """Refuse the settings under which Llama and Qwen2 discard or redefine ``position_ids``."""
    config = attention.config
    if getattr(attention, "reshard_layer", None) is not None or getattr(config, "sep_parallel_degree", 1) > 1:
        raise ValueError(
            "a config.sep_parallel_degree above 1 discards position_ids; "
            "use context_parallel_degree, with FlashMaskCallback(algorithm='ulysses') for the same layout"
        )
    if getattr(config, "use_long_sequence_strategies", False):
        raise ValueError("config.use_long_sequence_strategies is not supported; use rope_scaling_type or alibi")


def _check_llama(attention: nn.Layer) -> None:
    """Refuse the settings that discard positions, and ALiBi where Llama's own context parallelism would refuse it."""
    check_positions_are_kept(attention)
    degree = getattr(attention.config, "context_parallel_degree", 1)
    if attention.config.alibi and degree > 1:
        raise ValueError(
            f"Llama refuses alibi with config.context_parallel_degree={degree}; "
            "set that degree in TrainingArguments alone"
        )


def _keep_llama_alibi(attention: nn.Layer, model: nn.Layer) -> None:
    """Give an attention layer this rank's ALiBi slopes. Llama drops its own ALiBi whenever it gets indices."""
    config = attention.config
    if not config.alibi or not hasattr(attention.attn_func, "settings"):
        return
    rank, ranks = tensor_parallel_share(config)
    attention.attn_func.settings.alibi_slopes = alibi_slopes(config.num_attention_heads, tp_rank=rank, tp_size=ranks)
    for hook in hooks_of(model, DecoderHook):
        if _check_alibi_distances not in hook.position_checks and attention in layers(hook.decoder):
            hook.position_checks.append(_check_alibi_distances)


def _check_alibi_distances(positions: Ints, mask: FlashMask, has_indices: bool) -> None:
    """Refuse a packed batch whose tokens lie further apart in columns than in ``[batch, length]`` positions."""
    if (has_indices or has_branches(mask)) and not positions_follow_columns(positions, mask):
        raise ValueError(
            "ALiBi counts distance in columns, and these position_ids count it otherwise, as they do for answers "
            "that share a prompt; give each answer its own copy of the prompt"
        )


def _hide_context_parallelism_from_llama(layer: nn.Layer, model: nn.Layer) -> None:
    """Keep Llama's head or loss from joining the ranks a second time, in the order of its own ring."""
    replace(layer, "config", ConfigView(layer.config, context_parallel_degree=1, context_parallel_size=1))


def _let_deepseek_v3_take_indices(language_model: nn.Layer, model: nn.Layer) -> None:
    """Give DeepSeek-V3's ``forward`` the argument for indices, where only its decoder has one."""
    if INDICES in inspect.signature(language_model.forward).parameters:
        return
    for layer in layers(model):  # A LoRA model has taken the method for its own.
        if getattr(layer.forward, "__self__", None) is language_model:
            replace(layer, "forward", _taking_indices(layer.forward))


def _taking_indices(forward: Any) -> Any:
    """Return ``forward`` with one more argument. It sends the indices to the decoder in the ``attention_mask``."""
    signature = inspect.signature(forward)
    extended = partial(_run_with_indices_as_mask, forward)
    added = inspect.Parameter(INDICES, inspect.Parameter.KEYWORD_ONLY, default=None)
    vars(extended).update(
        __wrapped__=forward, __signature__=signature.replace(parameters=[*signature.parameters.values(), added])
    )
    return extended


def _run_with_indices_as_mask(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    indices = kwargs.pop(INDICES, None)
    call = HookedCall(forward, inspect.signature(forward).bind(*args, **kwargs))
    if indices is not None:
        call.arguments["attention_mask"] = IndicesAsMask(indices)
    return call.run()


def _mend_deepseek_v2_head(language_model: nn.Layer, model: nn.Layer) -> None:
    """Let DeepSeek-V2's head find its decoder, and that decoder's last states when it is asked for a dictionary."""
    if not hasattr(language_model, "deepseek_v2"):
        replace(language_model, "deepseek_v2", language_model.model)
    wrap_everywhere(model, language_model, partial(_run_with_last_states, language_model.deepseek_v2))


def _run_with_last_states(decoder: nn.Layer, call: HookedCall) -> Any:
    """Run the model, which takes the field for all layers' states for the last layer's when it returns a dictionary."""
    return_dict = call.arguments.get("return_dict")
    if not (decoder.config.use_return_dict if return_dict is None else return_dict):
        return call.run()
    all_states = []

    def put_last_states_there(layer: nn.Layer, inputs: Any, output: Any) -> None:
        if hasattr(output, "last_hidden_state"):
            all_states.append(output.hidden_states)
            output.hidden_states = output.last_hidden_state

    handle = decoder.register_forward_post_hook(put_last_states_there)
    try:
        output = call.run()
    finally:
        handle.remove()
    return type(output)(**{**output, "hidden_states": all_states[0]}) if all_states else output


QUIRKS = (
    Quirk(package="deepseek_v2", class_name="DeepseekV2ForCausalLM", repair=_mend_deepseek_v2_head),
    Quirk(package="llama", class_name="LlamaAttention", check=_check_llama, mend=_keep_llama_alibi),
    Quirk(package="llama", class_name="LlamaLMHead", mend=_hide_context_parallelism_from_llama),
    Quirk(package="llama", class_name="LlamaPretrainingCriterion", mend=_hide_context_parallelism_from_llama),
    Quirk(package="deepseek_v3", class_name="DeepseekV3ForCausalLM", repair=_let_deepseek_v3_take_indices),
)
