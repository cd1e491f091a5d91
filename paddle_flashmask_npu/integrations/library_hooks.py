"""The hooks on a library's own classes, for the faults that lie outside an enabled model.

They are put in place by the first `enable`, and stay for the rest of the process. A Trainer whose model is not enabled
runs as before, and so does any model until it is given packed indices that it would ignore.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from importlib import import_module
from typing import Any

import paddle
from paddle import nn

from ..collator import FlashMaskCollator
from .batches import INDICES, batch_mask, is_plain_causal
from .callback import train_with_callback
from .decoders import DecoderHook, cached_tokens, token_shape
from .evaluation import evaluate_by_sample
from .library import Library
from .models import enable_model
from .patches import HookedCall, hooks_of

# With one of these, a DPO loss reads response_indexs otherwise than as columns of the row.
_SPARSE_LABEL_SETTINGS = ("use_filtered_label_loss", "use_sparse_head_and_loss_fn")


@cache
def hook_library(library: Library) -> None:
    """Hook the library's ``Trainer`` and ``PretrainedModel`` classes, once."""
    trainer_class = import_module(f"{library.name}.trainer").Trainer
    _hook_trainer_method(library, trainer_class, "train", train_with_callback)
    _hook_trainer_method(library, trainer_class, "evaluation_loop", evaluate_by_sample)
    _guard_models(library, import_module(f"{library.name}.transformers.model_utils").PretrainedModel)


def _hook_trainer_method(
    library: Library, trainer_class: type, name: str, around: Callable[[Any, HookedCall], Any]
) -> None:
    """Send the method's calls through ``around(trainer, call)`` for each Trainer whose model is enabled."""
    method = getattr(trainer_class, name)

    @wraps(method)
    def hooked(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        decoder_hook = _decoder_hook(trainer.model)
        if decoder_hook is None:
            return method(trainer, *args, **kwargs)
        _enable_reference_model(library, trainer, decoder_hook.backend)
        _check_preference_layout(trainer)
        if library.is_token_mean_loss(trainer.criterion):
            library.mend_loss(trainer.criterion)
        return around(trainer, HookedCall(method, inspect.signature(method).bind(trainer, *args, **kwargs)))

    setattr(trainer_class, name, hooked)


def _decoder_hook(model: Any) -> DecoderHook | None:
    """Return the hook of one of the model's decoders, or None if the model is not enabled."""
    return next(hooks_of(model, DecoderHook), None) if isinstance(model, nn.Layer) else None


def _enable_reference_model(library: Library, trainer: Any, backend: str | None) -> None:
    """Enable a preference Trainer's reference model, which gets the same batches as the model in training."""
    reference = getattr(trainer, "ref_model", None)
    if isinstance(reference, nn.Layer) and _decoder_hook(reference) is None:
        # A model that enable() refuses may still read indices by itself. If it doesn't, _guard_models stops it.
        with suppress(ValueError):
            enable_model(reference, library, backend)


def _check_preference_layout(trainer: Any) -> None:
    """Refuse the DPO settings that would read other tokens than the answers in `FlashMaskCollator`'s rows."""
    if not isinstance(trainer.data_collator, FlashMaskCollator) or not hasattr(trainer, "dpo_config"):
        return
    criterion = getattr(trainer, "dpo_criterion", None) or getattr(trainer.model, "criterion", None)
    config = getattr(criterion, "config", None)
    refused = [name for name in _SPARSE_LABEL_SETTINGS if getattr(config, name, False)]
    if getattr(criterion, "ignore_eos_token", False):  # PaddleNLP's, which skips the rejected answer's first token.
        refused.append("ignore_eos_token")
    if refused:
        raise ValueError(
            f"with {refused[0]}=True the DPO loss expects another layout than FlashMaskCollator's, and would score "
            "the wrong tokens; set it to False"
        )


def _guard_models(library: Library, model_class: type) -> None:
    """Make each of the library's models refuse packed indices that it would ignore."""
    call_model = model_class.__call__

    @wraps(call_model)
    def guarded(model: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get(INDICES) is not None and _would_leak(library, model, args, kwargs):
            raise ValueError(
                f"this {type(model).__name__} is not enabled and would ignore {INDICES}, so packed documents would "
                "see each other; call enable(model) on it too, or give it padded batches"
            )
        return call_model(model, *args, **kwargs)

    model_class.__call__ = guarded  # type: ignore[method-assign]


def _would_leak(library: Library, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether the call's indices keep tokens apart, and the model's attention would not read them."""
    if not paddle.in_dynamic_mode() or not library.ignores_indices(model) or _decoder_hook(model):
        return False
    batch, length = token_shape({"input_ids": args[0] if args else None} | kwargs)
    keys = cached_tokens(kwargs.get("past_key_values")) + length
    return not is_plain_causal(batch_mask(kwargs[INDICES], None, batch, length, keys))
