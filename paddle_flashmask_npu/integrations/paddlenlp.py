"""FlashMask attention for PaddleNLP's models, its Trainer and its reinforcement-learning code."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import paddle
from paddle import Tensor, nn

from .. import padding, pylayers
from ..alibi import alibi_slopes
from .batches import INDICES
from .callback import Callback
from .library_hooks import hook_library
from .models import Family, Library, disable, enable_model, layers
from .passes import ForwardPass, LayerTerms
from .patches import ConfigView, ForwardCall, replace, restore, wrap_forward

__all__ = ["FlashMaskCallback", "disable", "enable", "replace_bert_padding", "restore_bert_padding"]

_BERT_PADDING = "paddlenlp.rl.utils.bert_padding"
_PADDING_FUNCTIONS: tuple[Callable[..., Any], ...] = (
    pylayers.index_first_axis,
    pylayers.index_put_first_axis,
    padding.unpad_input,
    padding.pad_input,
    padding.sequence_parallel_pad_inputs,
    padding.prepare_flashmask_inputs,
)


def enable(model: nn.Layer, *, backend: str | None = None) -> None:
    """Route this model's attention to FlashMask, until `disable`. Its config and every other model stay as they are.

    Args:
        model: A Llama or Qwen2 model, or any layer that holds one, such as a LoRA, reward or value model.
        backend: As in `flashmask_attention`.
    """
    enable_model(model, _LIBRARY, backend, _check_decoder, _route_decoder)
    hook_library(_LIBRARY)
    for layer in layers(model):
        # Told of context parallelism, these would join the ranks a second time, in their own ring's order.
        if type(layer).__name__ in ("LlamaPretrainingCriterion", "LlamaLMHead"):
            replace(layer, "config", ConfigView(layer.config, context_parallel_degree=1))


class FlashMaskCallback(Callback):
    """For PaddleNLP's Trainer, where ``context_parallel_degree`` turns on context parallelism."""

    def _check_arguments(self, args: Any) -> None:
        if args.pipeline_parallel_degree > 1:
            raise ValueError(f"pipeline_parallel_degree must be 1, got {args.pipeline_parallel_degree}")


def replace_bert_padding() -> None:
    """Put our padding functions in ``paddlenlp.rl.utils.bert_padding``, until `restore_bert_padding`."""
    module = _bert_padding()
    for function in _PADDING_FUNCTIONS:
        replace(module, function.__name__, function)


def restore_bert_padding() -> None:
    """Undo `replace_bert_padding`."""
    restore(_bert_padding())


def _bert_padding() -> Any:
    try:
        return import_module(_BERT_PADDING)
    except ModuleNotFoundError as error:
        if not _BERT_PADDING.startswith(str(error.name)):
            raise
        raise ValueError(
            f"{_BERT_PADDING} is not installed; PaddleNLP has it on its development branch, not in {_LIBRARY.version}"
        ) from None


def _ignores_indices(config: Any) -> bool:
    """Return whether a stock model drops its indices: only flash attention reads them, and not on an NPU."""
    return not getattr(config, "use_flash_attention", False) or paddle.get_device().startswith("npu")


def _check_decoder(decoder: Any) -> None:
    config = decoder.config
    if config.sep_parallel_degree > 1:
        raise ValueError(
            f"config.sep_parallel_degree={config.sep_parallel_degree} discards position_ids; "
            "use context_parallel_degree, with FlashMaskCallback(algorithm='ulysses') for the same layout"
        )
    if getattr(config, "use_long_sequence_strategies", False):
        raise ValueError("config.use_long_sequence_strategies is not supported; use rope_scaling_type or alibi")
    if getattr(config, "alibi", False) and config.context_parallel_degree > 1:
        raise ValueError(
            f"Llama refuses alibi with config.context_parallel_degree={config.context_parallel_degree}; "
            "set that degree in TrainingArguments alone"
        )


def _route_decoder(decoder: Any, backend: str | None) -> None:
    config = decoder.config
    is_llama = _LIBRARY.is_a(decoder, "llama", "LlamaModel")
    ranks = max(config.tensor_parallel_degree, 1)
    rank = config.tensor_parallel_rank if ranks > 1 else 0
    slopes = (
        alibi_slopes(config.num_attention_heads, tp_rank=rank, tp_size=ranks) if is_llama and config.alibi else None
    )
    for number, layer in enumerate(decoder.layers):
        attention = layer.self_attn
        terms = LayerTerms(number, backend, alibi_slopes=slopes, tensor_parallel_rank=rank)
        replace(attention, "attn_func", _Attention(terms, has_dropout=not is_llama))
        # So that it neither repeats its key heads nor invents positions for its own ring.
        view = ConfigView(attention.config, use_flash_attention=True, context_parallel_degree=1)
        replace(attention, "config", view)
        replace(attention, "use_fused_rope", False)  # Ascend's fused kernel is not given position_ids.
        if hasattr(attention, "rotary_emb"):
            table = _RotaryTable()
            wrap_forward(attention, table.note_positions)
            wrap_forward(attention.rotary_emb, table.resize)


class _Attention:
    """Has the signature of both models' ``scaled_dot_product_attention``, which recompute calls by position."""

    def __init__(self, terms: LayerTerms, has_dropout: bool) -> None:
        self.terms, self.has_dropout = terms, has_dropout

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
            raise ValueError("an enabled attention layer gets its mask from its decoder; call that, not the layer")
        dropout = config.attention_dropout if self.has_dropout and training else 0.0
        out = forward_pass.attention(self.terms, query_states, key_states, value_states, dropout=dropout).flatten(2)
        out = out.flatten(0, 1) if sequence_parallel else out
        return (out, None) if output_attentions else out


class _RotaryTable:
    """Sizes a layer's rotary table by the positions in use, where the models go by the length of the row.

    A rank's shard holds positions beyond its length. And dynamic scaling must not stretch short documents because
    they share a long row.
    """

    position_count: int | None = None

    def note_positions(self, call: ForwardCall) -> Any:
        self.position_count = getattr(call.arguments.get(INDICES), "position_count", None)
        return call.run()

    def resize(self, call: ForwardCall) -> Any:
        if self.position_count is not None:
            call.arguments["seq_len"] = self.position_count
        return call.run()


_LIBRARY = Library(
    "paddlenlp",
    "3.0.0b4",
    (
        Family("llama", "LlamaModel", "LlamaAttention", "LlamaForCausalLM"),
        Family("qwen2", "Qwen2Model", "Qwen2Attention", "Qwen2ForCausalLM"),
    ),
    enable,
    _ignores_indices,
    lambda criterion: None,
)
