"""The hooks on a library's own classes, for the faults that lie outside an enabled model.

They are put in place by the first `enable` or `install`, as each class is imported, and stay for the rest of the
process. Without `install`, a Trainer whose model is not enabled runs as before, and so does any model until it is given
packed indices that it would ignore.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from types import ModuleType
from typing import Any

import paddle
from paddle import nn
from paddle.distributed.fleet.meta_parallel import PipelineLayer

from ..collator import FlashMaskCollator
from .batches import INDICES
from .callback import Callback, train_with_callback
from .decoders import DecoderHook, context_parallel_size
from .evaluation import evaluate_by_sample
from .imports import when_imported
from .library import Library
from .models import enable_model, enable_unless_settled
from .patches import HookedCall, hooks_of
from .refusals import has_own_checks, keeps_tokens_apart, run_checked
from .routes import fleet, registry

_installed: dict[Library, type[Callback]] = {}
"""The libraries whose every model is enabled at its first use, each with its ``FlashMaskCallback`` class."""

# These wrappers take their model's ``forward`` for their own, so that the model itself is never called.
_TUNING_WRAPPERS = {"lora.lora_model": "LoRAModel", "vera.vera_model": "VeRAModel", "lokr.lokr_model": "LoKrModel"}
# With one of these, a DPO loss reads response_indexs otherwise than as columns of the row.
_SPARSE_LABEL_SETTINGS = ("use_filtered_label_loss", "use_sparse_head_and_loss_fn")


def install_library(library: Library, callback_class: type[Callback]) -> None:
    """Have every model of the library enabled at its first use, whether or not the library is imported yet."""
    _installed[library] = callback_class
    hook_library(library)
    _mend_operator_calls(library)


@cache
def _mend_operator_calls(library: Library) -> None:
    """Mend the shared code that drops a layer's settings on the way to Paddle's operator, once."""
    interface = f"{library.name}.nn.attention.interface"
    when_imported(interface, lambda module: registry.mend_flashmask_entry(module.ALL_ATTENTION_FUNCTIONS))
    when_imported(f"{library.name}.{fleet.MODULE}", fleet.route_class)


@cache
def hook_library(library: Library) -> None:
    """Hook the library's ``Trainer`` and ``PretrainedModel`` classes, and its tuning wrappers, once."""
    when_imported(f"{library.name}.trainer.trainer", partial(_hook_trainer, library))
    when_imported(f"{library.name}.transformers.model_utils", partial(_hook_models, library))
    for module, class_name in _TUNING_WRAPPERS.items():
        when_imported(f"{library.name}.peft.{module}", partial(_enable_before, library, class_name, "__call__"))


def _enable_before(library: Library, class_name: str, method_name: str, module: ModuleType) -> None:
    """Make a call of one method of a layer's class count as that layer's first use, if the module has the class."""
    layer_class = getattr(module, class_name, None)
    method = getattr(layer_class, method_name, None)
    if layer_class is None or method is None:
        return

    @wraps(method)
    def hooked(layer: nn.Layer, *args: Any, **kwargs: Any) -> Any:
        _enable_if_installed(library, layer)
        return method(layer, *args, **kwargs)

    setattr(layer_class, method_name, hooked)


def _hook_trainer(library: Library, module: ModuleType) -> None:
    _hook_trainer_method(library, module.Trainer, "train", train_with_callback)
    _hook_trainer_method(library, module.Trainer, "evaluation_loop", evaluate_by_sample)


def _enable_if_installed(library: Library, model: Any) -> None:
    """Enable a model that nobody has enabled or disabled, after `install_library`. A GPU keeps Paddle's kernel."""
    if library not in _installed or not isinstance(model, nn.Layer):
        return
    if paddle.in_dynamic_mode() and not paddle.get_device().startswith("gpu"):
        enable_unless_settled(model, library)


def _hook_trainer_method(
    library: Library, trainer_class: type, name: str, around: Callable[[Any, HookedCall], Any]
) -> None:
    """Send the method's calls through ``around(trainer, call)`` for each Trainer whose model is enabled."""
    method = getattr(trainer_class, name)

    @wraps(method)
    def hooked(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        _enable_if_installed(library, trainer.model)
        decoder_hook = _decoder_hook(trainer.model)
        if decoder_hook is None:
            return method(trainer, *args, **kwargs)
        _enable_reference_model(library, trainer, decoder_hook.backend)
        _check_preference_layout(trainer)
        _add_missing_callback(library, trainer)
        library.mend_loss(trainer.criterion)
        return around(trainer, HookedCall(method, inspect.signature(method).bind(trainer, *args, **kwargs)))

    setattr(trainer_class, name, hooked)


def _decoder_hook(model: Any) -> DecoderHook | None:
    """Return the hook of one of the model's decoders, or None if the model is not enabled."""
    return next(hooks_of(model, DecoderHook), None) if isinstance(model, nn.Layer) else None


def _add_missing_callback(library: Library, trainer: Any) -> None:
    """Give a Trainer the callback that runs context parallelism, if its own setting asks for that after `install`."""
    has_callback = any(isinstance(callback, Callback) for callback in trainer.callback_handler.callbacks)
    if library in _installed and context_parallel_size() > 1 and not has_callback:
        trainer.add_callback(_installed[library]())


def _enable_reference_model(library: Library, trainer: Any, backend: str | None) -> None:
    """Enable a preference Trainer's reference model, which gets the same batches as the model in training."""
    reference = getattr(trainer, "ref_model", None)
    if isinstance(reference, nn.Layer) and _decoder_hook(reference) is None:
        # A model that enable() refuses may still read indices by itself. If it doesn't, _hook_models stops it.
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


def _hook_models(library: Library, module: ModuleType) -> None:
    """Make each of the library's models refuse packed indices that it would ignore, unless `install` enables it."""
    call_model = module.PretrainedModel.__call__

    @wraps(call_model)
    def guarded(model: Any, *args: Any, **kwargs: Any) -> Any:
        _enable_if_installed(library, model)
        if kwargs.get(INDICES) is not None and _would_leak(library, model, args, kwargs):
            raise ValueError(
                f"this {type(model).__name__} is not enabled and would ignore {INDICES}, so packed documents would "
                "see each other; call enable(model) on it too, or give it padded batches"
            )
        return run_checked(model, partial(call_model, model), *args, **kwargs)

    def run_stage(pipeline: Any, *args: Any, **kwargs: Any) -> Any:
        # Fleet runs a pipeline's forward without calling the layer. An enabled one has a forward of its own.
        was_stock = "forward" not in vars(pipeline)
        _enable_if_installed(library, pipeline)
        if was_stock and "forward" in vars(pipeline):
            return pipeline.forward(*args, **kwargs)
        return super(module.PipelinePretrainedModel, pipeline).forward(*args, **kwargs)

    module.PretrainedModel.__call__ = guarded
    _enable_before(library, "PretrainedModel", "generate", module)  # It makes its mask before it calls the model.
    module.PipelinePretrainedModel.forward = wraps(PipelineLayer.forward)(run_stage)


def _would_leak(library: Library, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether the call's indices keep tokens apart, and the model's attention would not read them."""
    if not paddle.in_dynamic_mode() or has_own_checks(model) or not library.ignores_indices(model):
        return False
    return _decoder_hook(model) is None and keeps_tokens_apart(args, kwargs)
