"""The faults and extras of single PaddleNLP models. `QUIRKS` says which class gets which function."""

from paddle import nn

from ..._core.arrays import Ints
from ...alibi import alibi_slopes
from ...masks import FlashMask
from ..batches import has_branches, positions_follow_columns
from ..decoders import DecoderHook
from ..library import Quirk
from ..patches import ConfigView, hooks_of, replace


def _check_positions_are_kept(decoder: nn.Layer) -> None:
    """Refuse the settings under which Llama and Qwen2 discard or redefine ``position_ids``."""
    config = decoder.config
    if config.sep_parallel_degree > 1:
        raise ValueError(
            f"config.sep_parallel_degree={config.sep_parallel_degree} discards position_ids; "
            "use context_parallel_degree, with FlashMaskCallback(algorithm='ulysses') for the same layout"
        )
    if getattr(config, "use_long_sequence_strategies", False):
        raise ValueError("config.use_long_sequence_strategies is not supported; use rope_scaling_type or alibi")


def _check_llama(decoder: nn.Layer) -> None:
    """Refuse the settings that discard positions, and ALiBi where Llama's own context parallelism would refuse it."""
    _check_positions_are_kept(decoder)
    config = decoder.config
    if config.alibi and config.context_parallel_degree > 1:
        raise ValueError(
            f"Llama refuses alibi with config.context_parallel_degree={config.context_parallel_degree}; "
            "set that degree in TrainingArguments alone"
        )


def _keep_llama_alibi(decoder: nn.Layer, model: nn.Layer) -> None:
    """Give each attention layer this rank's ALiBi slopes. Llama drops its own ALiBi whenever it gets indices."""
    config = decoder.config
    if not config.alibi:
        return
    ranks = max(config.tensor_parallel_degree, 1)
    rank = config.tensor_parallel_rank if ranks > 1 else 0
    slopes = alibi_slopes(config.num_attention_heads, tp_rank=rank, tp_size=ranks)
    for layer in decoder.layers:
        layer.self_attn.attn_func.settings.alibi_slopes = slopes
    next(hooks_of(decoder, DecoderHook)).position_checks.append(_check_alibi_distances)


def _check_alibi_distances(positions: Ints, mask: FlashMask, has_indices: bool) -> None:
    """Refuse a packed batch whose tokens lie further apart in columns than in ``[batch, length]`` positions."""
    if (has_indices or has_branches(mask)) and not positions_follow_columns(positions, mask):
        raise ValueError(
            "ALiBi counts distance in columns, and these position_ids count it otherwise, as they do for answers "
            "that share a prompt; give each answer its own copy of the prompt"
        )


def _hide_context_parallelism_from_llama(layer: nn.Layer, model: nn.Layer) -> None:
    """Keep Llama's head or loss from joining the ranks a second time, in the order of its own ring."""
    replace(layer, "config", ConfigView(layer.config, context_parallel_degree=1))


def _keep_qwen2_dropout(decoder: nn.Layer, model: nn.Layer) -> None:
    """Make each attention layer apply ``config.attention_dropout``, which Qwen2 has and Llama does not."""
    for layer in decoder.layers:
        layer.self_attn.attn_func.has_dropout = True


QUIRKS = (
    Quirk(package="llama", class_name="LlamaModel", check=_check_llama, mend=_keep_llama_alibi),
    Quirk(package="llama", class_name="LlamaLMHead", mend=_hide_context_parallelism_from_llama),
    Quirk(package="llama", class_name="LlamaPretrainingCriterion", mend=_hide_context_parallelism_from_llama),
    Quirk(package="qwen2", class_name="Qwen2Model", check=_check_positions_are_kept, mend=_keep_qwen2_dropout),
)
