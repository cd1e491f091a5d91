"""FlashMask attention for PaddleFormers' models and its Trainer."""

from typing import Any

from paddle import nn

from .adapters.paddleformers import PaddleFormersAdapter
from .callback import Callback
from .library import Family
from .library_hooks import hook_library
from .models import disable_model, enable_model
from .quirks.paddleformers import QUIRKS

__all__ = ["FlashMaskCallback", "disable", "enable"]

_FAMILIES = (
    Family("llama", "LlamaModel", "LLamaAttention", "LlamaForCausalLM"),
    Family("ernie4_5", "Ernie4_5Model", "Ernie4_5Attention", "Ernie4_5ForCausalLM"),
    Family("gemma3_text", "Gemma3TextModel", "Gemma3Attention", "Gemma3ForCausalLM"),
    Family("gpt_oss", "GptOssModel", "GptOssAttention", "GptOssForCausalLM"),
    Family("phi3", "Phi3Model", "Phi3Attention", "Phi3ForCausalLM"),
    Family("paddleocr_vl", "Ernie4_5Model", "Ernie4_5Attention", "PaddleOCRVLForConditionalGeneration"),
)
_LIBRARY = PaddleFormersAdapter(families=_FAMILIES, quirks=QUIRKS)


def enable(model: nn.Layer, *, backend: str | None = None) -> None:
    """Route this model's attention to FlashMask, until `disable`. Its config stays as it is.

    A Trainer that holds the model evaluates a packed row sample by sample, and enables its reference model too. Other
    models keep their own attention, but raise an error for packed indices that they would ignore.

    Args:
        model: A model that docs/trainers.md lists, or any layer that holds one, such as a LoRA, reward or value model.
        backend: The name of the backend that computes attention, as in `flashmask_attention`.

    Raises:
        ValueError: If the model, one of its settings or the library's version is not supported. Nothing is changed.
        TypeError: If ``model`` is not a layer.

    Example:
        The second of two packed documents gets the logits that it has alone.

        >>> from paddleformers.transformers import LlamaConfig, LlamaForCausalLM
        >>> sizes = dict(vocab_size=16, hidden_size=16, intermediate_size=16, num_attention_heads=2)
        >>> model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, fuse_rms_norm=False))
        >>> from paddle_flashmask_npu.integrations.paddleformers import enable
        >>> enable(model)
        >>> batch = fm.FlashMaskCollator("paddleformers")([[3, 4, 5], [6, 7]])
        >>> packed = model(**{name: paddle.to_tensor(array) for name, array in batch.items()}, return_dict=True)
        >>> list(packed.logits.shape)
        [1, 5, 16]
        >>> alone = model(paddle.to_tensor([[6, 7]]), return_dict=True)
        >>> np.allclose(packed.logits[:, 3:].numpy(), alone.logits.numpy(), atol=1e-5)
        True
    """
    enable_model(model, _LIBRARY, backend)
    hook_library(_LIBRARY)


def disable(model: nn.Layer) -> None:
    """Give a model its library's own attention back. A model that is not enabled is left as it is.

    Args:
        model: The layer that was passed to `enable`.

    Raises:
        TypeError: If ``model`` is not a layer.

    Example:
        >>> from paddleformers.transformers import LlamaConfig, LlamaForCausalLM
        >>> sizes = dict(vocab_size=16, hidden_size=16, intermediate_size=16, num_attention_heads=2)
        >>> model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, fuse_rms_norm=False))
        >>> from paddle_flashmask_npu.integrations.paddleformers import disable, enable
        >>> stock_forward = model.forward
        >>> enable(model)
        >>> disable(model)
        >>> model.forward == stock_forward
        True
    """
    disable_model(model)


class FlashMaskCallback(Callback):
    """A callback for PaddleFormers' Trainer that runs context parallelism and logs what packing gains.

    It also reorders a `PackedBatchSampler` for each epoch. ``sep_parallel_size`` in the training arguments
    turns context parallelism on, and the first four options matter only then.

    Args:
        algorithm: How the ranks exchange keys and values, as in `ContextParallel`.
        ulysses_degree: How many ranks share out the heads, as in `ContextParallel`.
        kv_cache: ``"half"`` keeps other ranks' keys for the backward pass, and ``"full"`` keeps their values too.
        cache_interval: ``n`` caches only layers 0, ``n + 1``, ``2 (n + 1)`` and so on. Alone, it implies ``"full"``.
        token_mean: Make a step's loss and gradient the mean over all its labels, across accumulated batches and ranks.
            Otherwise each batch counts equally, however many labels it has.

    Raises:
        ValueError: If an option is out of range, or when training begins with a model that is not enabled.

    Example:
        Documents of 6 and 2 tokens take 8 tokens when packed and 12 when padded.

        >>> from paddleformers.transformers import LlamaConfig, LlamaForCausalLM
        >>> sizes = dict(vocab_size=16, hidden_size=16, intermediate_size=16, num_attention_heads=2)
        >>> model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, fuse_rms_norm=False))
        >>> from paddleformers.trainer import Trainer, TrainerCallback, TrainingArguments
        >>> from paddle_flashmask_npu.integrations.paddleformers import FlashMaskCallback, enable
        >>> logged = {}
        >>> class KeepLogs(TrainerCallback):
        ...     def on_log(self, args, state, control, logs, **kwargs):
        ...         logged.update(logs)
        >>> enable(model)
        >>> options = dict(device="cpu", max_steps=1, logging_steps=1, save_strategy="no", report_to="none")
        >>> trainer = Trainer(
        ...     model=model,
        ...     args=TrainingArguments("output", disable_tqdm=True, amp_master_grad=False, **options),
        ...     train_dataset=[[3, 4, 5, 6, 7, 8], [9, 10]],
        ...     data_collator=fm.FlashMaskCollator("paddleformers"),
        ...     callbacks=[FlashMaskCallback(), KeepLogs()],
        ... )
        >>> result = trainer.train()
        >>> logged["padding_avoided"]
        0.3333
    """

    _library = _LIBRARY

    def _check_arguments(self, args: Any) -> None:
        """Refuse the kinds of parallelism that an enabled model can't take part in."""
        if args.pipeline_model_parallel_size > 1:
            raise ValueError(f"pipeline_model_parallel_size must be 1, got {args.pipeline_model_parallel_size}")
        if args.context_parallel_size > 1:
            raise ValueError(
                f"context_parallel_size={args.context_parallel_size} is for PaddleFleet models; "
                f"for context parallelism with this one, set sep_parallel_size={args.context_parallel_size} instead"
            )
