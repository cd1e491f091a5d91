"""FlashMask attention for PaddleNLP's models, its Trainer and its reinforcement-learning code."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from paddle import nn

from .. import padding, pylayers
from .._dispatch.operators import register_kernels
from .adapters.paddlenlp import PaddleNLPAdapter
from .callback import Callback
from .library_hooks import hook_library, install_library
from .models import disable_model, enable_model
from .patches import replace, restore
from .quirks.paddlenlp import QUIRKS

__all__ = ["FlashMaskCallback", "disable", "enable", "install", "replace_bert_padding", "restore_bert_padding"]

_LIBRARY = PaddleNLPAdapter("paddlenlp", QUIRKS)
_BERT_PADDING = "paddlenlp.rl.utils.bert_padding"
_PADDING_FUNCTIONS: tuple[Callable[..., Any], ...] = (
    pylayers.index_first_axis,
    pylayers.index_put_first_axis,
    padding.unpad_input,
    padding.pad_input,
    padding.sequence_parallel_pad_inputs,
    padding.prepare_flashmask_inputs,
)


def install() -> None:
    """Give Paddle's operators our kernels, and `enable` every PaddleNLP model in the process at its first use.

    That includes reference and reward models, and ``use_flash_attention`` with ``flash_mask`` then works. A Trainer's
    own setting for context parallelism needs no callback. It can be called before or after PaddleNLP is imported, and
    lasts as long as the process. On a GPU it leaves the models to Paddle's own kernel.

    Raises:
        RuntimeError: If Paddle's operators can't be given our kernels, as in `paddle_flashmask_npu.install`.

    Example:
        The second of two packed documents gets the logits that it has alone.

        >>> from paddle_flashmask_npu.integrations.paddlenlp import install
        >>> install()
        >>> from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM
        >>> sizes = dict(vocab_size=16, hidden_size=16, intermediate_size=16, num_attention_heads=2)
        >>> model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1))
        >>> batch = fm.FlashMaskCollator("paddlenlp")([[3, 4, 5], [6, 7]])
        >>> packed = model(**{name: paddle.to_tensor(array) for name, array in batch.items()}, return_dict=True)
        >>> alone = model(paddle.to_tensor([[6, 7]]), return_dict=True)
        >>> np.allclose(packed.logits[:, 3:].numpy(), alone.logits.numpy(), atol=1e-5)
        True
    """
    register_kernels()
    install_library(_LIBRARY, FlashMaskCallback)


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

        >>> from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM
        >>> sizes = dict(vocab_size=16, hidden_size=16, intermediate_size=16, num_attention_heads=2)
        >>> model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1))
        >>> from paddle_flashmask_npu.integrations.paddlenlp import enable
        >>> enable(model)
        >>> batch = fm.FlashMaskCollator("paddlenlp")([[3, 4, 5], [6, 7]])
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
        >>> from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM
        >>> sizes = dict(vocab_size=16, hidden_size=16, intermediate_size=16, num_attention_heads=2)
        >>> model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1))
        >>> from paddle_flashmask_npu.integrations.paddlenlp import disable, enable
        >>> stock_forward = model.forward
        >>> enable(model)
        >>> disable(model)
        >>> model.forward == stock_forward
        True
    """
    disable_model(model)


class FlashMaskCallback(Callback):
    """A callback for PaddleNLP's Trainer that runs context parallelism and logs what packing gains.

    It also reorders a `PackedBatchSampler` for each epoch. ``context_parallel_degree`` in the training arguments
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

        >>> from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM
        >>> sizes = dict(vocab_size=16, hidden_size=16, intermediate_size=16, num_attention_heads=2)
        >>> model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1))
        >>> from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments
        >>> from paddle_flashmask_npu.integrations.paddlenlp import FlashMaskCallback, enable
        >>> logged = {}
        >>> class KeepLogs(TrainerCallback):
        ...     def on_log(self, args, state, control, logs, **kwargs):
        ...         logged.update(logs)
        >>> enable(model)
        >>> options = dict(device="cpu", max_steps=1, logging_steps=1, save_strategy="no", report_to="none")
        >>> trainer = Trainer(
        ...     model=model,
        ...     args=TrainingArguments("output", disable_tqdm=True, **options),
        ...     train_dataset=[[3, 4, 5, 6, 7, 8], [9, 10]],
        ...     data_collator=fm.FlashMaskCollator("paddlenlp"),
        ...     callbacks=[FlashMaskCallback(), KeepLogs()],
        ... )
        >>> result = trainer.train()
        >>> logged["padding_avoided"]
        0.3333
    """

    _library = _LIBRARY


def replace_bert_padding() -> None:
    """Put our padding functions in ``paddlenlp.rl.utils.bert_padding``, until `restore_bert_padding`.

    PaddleNLP's reinforcement-learning code imports them from there inside its own functions.

    Raises:
        ValueError: If that module is missing. Only PaddleNLP's development branch has it.

    Example:
        No release has the module, so an empty one stands in for it here.

        >>> import sys, types
        >>> from paddle_flashmask_npu.integrations.paddlenlp import replace_bert_padding
        >>> module = sys.modules["paddlenlp.rl.utils.bert_padding"] = types.ModuleType("bert_padding")
        >>> replace_bert_padding()
        >>> module.unpad_input is fm.unpad_input
        True
        >>> del sys.modules["paddlenlp.rl.utils.bert_padding"]
    """
    module = _bert_padding()
    for function in _PADDING_FUNCTIONS:
        replace(module, function.__name__, function)


def restore_bert_padding() -> None:
    """Put PaddleNLP's own functions back in ``paddlenlp.rl.utils.bert_padding``, after `replace_bert_padding`.

    Raises:
        ValueError: If that module is missing. Only PaddleNLP's development branch has it.

    Example:
        No release has the module, so an empty one stands in for it here.

        >>> import sys, types
        >>> from paddle_flashmask_npu.integrations.paddlenlp import replace_bert_padding, restore_bert_padding
        >>> module = sys.modules["paddlenlp.rl.utils.bert_padding"] = types.ModuleType("bert_padding")
        >>> module.unpad_input = "PaddleNLP's own"
        >>> replace_bert_padding()
        >>> restore_bert_padding()
        >>> module.unpad_input
        "PaddleNLP's own"
        >>> del sys.modules["paddlenlp.rl.utils.bert_padding"]
    """
    restore(_bert_padding())


def _bert_padding() -> ModuleType:
    """Import PaddleNLP's padding module, or raise a ValueError that says where to get it."""
    try:
        return import_module(_BERT_PADDING)
    except ModuleNotFoundError as error:
        if not _BERT_PADDING.startswith(str(error.name)):
            raise
        raise ValueError(
            f"{_BERT_PADDING} is not installed; PaddleNLP has it on its development branch, not in 3.0.0b4"
        ) from None
