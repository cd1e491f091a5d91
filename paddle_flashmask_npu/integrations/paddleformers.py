"""FlashMask attention for PaddleFormers' models and its Trainer."""

from typing import Any

from paddle import nn

from .._dispatch.operators import register_kernels
from .adapters.paddleformers import PaddleFormersAdapter
from .callback import Callback
from .library import Library
from .library_hooks import hook_library, install_library
from .models import disable_model, enable_model
from .patches import layers
from .quirks.paddleformers import QUIRKS

__all__ = ["FlashMaskCallback", "disable", "enable", "install"]

_LIBRARY = PaddleFormersAdapter("paddleformers", QUIRKS)
_LIBRARIES = (_LIBRARY, PaddleFormersAdapter("paddlefleet", QUIRKS))  # PaddleFleet has taken it in.


def install() -> None:
    """Give Paddle's operators our kernels, and `enable` every PaddleFormers model in the process at its first use.

    That includes reference and reward models, and the stock ``flashmask`` setting then works. A Trainer's own
    setting for context parallelism needs no callback. It can be called before or after PaddleFormers is imported, and
    lasts as long as the process. On a GPU it leaves the models to Paddle's own kernel.

    Raises:
        RuntimeError: If Paddle's operators can't be given our kernels, as in `paddle_flashmask_npu.install`.

    Example:
        The second of two packed documents gets the logits that it has alone.

        >>> from paddle_flashmask_npu.integrations.paddleformers import install
        >>> install()
        >>> from paddleformers.transformers import LlamaConfig, LlamaForCausalLM
        >>> sizes = dict(vocab_size=16, hidden_size=16, intermediate_size=16, num_attention_heads=2)
        >>> model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, fuse_rms_norm=False))
        >>> batch = fm.FlashMaskCollator("paddleformers")([[3, 4, 5], [6, 7]])
        >>> packed = model(**{name: paddle.to_tensor(array) for name, array in batch.items()}, return_dict=True)
        >>> alone = model(paddle.to_tensor([[6, 7]]), return_dict=True)
        >>> np.allclose(packed.logits[:, 3:].numpy(), alone.logits.numpy(), atol=1e-5)
        True
    """
    register_kernels()
    for library in _LIBRARIES:
        install_library(library, FlashMaskCallback)


def enable(model: nn.Layer, *, backend: str | None = None) -> None:
    """Route this model's attention to FlashMask, until `disable`. Its config stays as it is.

    A small copy of the model is tried out first. If packed documents would not stay apart, the model keeps its own
    attention, and raises an error that names the layer when it gets a packed batch.

    A Trainer that holds the model evaluates a packed row sample by sample, and enables its reference model too. Other
    models keep their own attention, but raise an error for packed indices that they would ignore.

    Args:
        model: One of the library's models, or any layer that holds one, such as a LoRA, reward or value model.
        backend: The name of the backend that computes attention, as in `flashmask_attention`.

    Raises:
        ValueError: If the layer holds none of the library's models, or a setting is not supported. Nothing is changed.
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
    library = _library_of(model)
    enable_model(model, library, backend)
    hook_library(library)


def _library_of(model: nn.Layer) -> Library:
    """Return the library under the name that this model's classes know it by."""
    return next((library for library in _LIBRARIES if any(map(library.is_model, layers(model)))), _LIBRARY)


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
        if getattr(args, "context_parallel_size", 1) > 1:
            raise ValueError(
                f"context_parallel_size={args.context_parallel_size} is for PaddleFleet models; "
                f"for context parallelism with this one, set sep_parallel_size={args.context_parallel_size} instead"
            )
