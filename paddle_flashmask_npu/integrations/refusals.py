"""The checks on a model that keeps its own attention: it refuses the packed batches that it can't keep apart."""

import inspect
import warnings
from collections.abc import Callable
from functools import partial, update_wrapper, wraps
from types import MethodType
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet.meta_parallel import PipelineLayer

from .._dispatch.mask_cache import indexed_calls
from .batches import INDICES, batch_mask, is_plain_causal, numbers_documents
from .decoders import cached_tokens, packing_error, token_shape
from .patches import replace

_FAULT = "_flashmask_packing_fault"
_MASKED_LAYERS = "_flashmask_masked_layers"


def refuse_packed_batches(model: nn.Layer, fault: str, *, wrap: bool = False) -> None:
    """Note why the model takes no packed batch, for `run_checked`.

    The library's models call that from their class's ``__call__``, so their ``forward`` stays stock. Any other layer,
    and a pipeline, which is never called, needs ``wrap``.
    """
    replace(model, _FAULT, fault)
    if wrap:
        replace(model, "forward", _checked_forward(model))


def _checked_forward(model: nn.Layer) -> Callable[..., Any]:
    """Return the model's ``forward`` behind `run_checked`. A method stays a method, so that it can be exported."""
    forward = model.forward
    if not isinstance(forward, MethodType):
        return update_wrapper(partial(run_checked, model, forward), forward)
    function = forward.__func__

    @wraps(function)
    def checked(owner: nn.Layer, *args: Any, **kwargs: Any) -> Any:
        return run_checked(owner, partial(function, owner), *args, **kwargs)

    vars(checked)["__signature__"] = inspect.signature(function)  # to_static doesn't find it by itself.
    return MethodType(checked, forward.__self__)  # In a LoRA model that is the inner model, which is refused too.


def require_masked_layers(model: nn.Layer) -> None:
    """Note for `run_checked` that a model calls ``flashmask_attention`` itself, and must do so in every layer."""
    warnings.warn(
        f"{type(model).__name__} calls flashmask_attention itself, so there is no eager attention to try it against. "
        "It is checked only for whether each attention layer uses its mask.",
        stacklevel=2,
    )
    if not isinstance(model, PipelineLayer):  # A stage has only some of the layers.
        replace(model, _MASKED_LAYERS, getattr(model.config, "num_hidden_layers", 1))


def has_own_checks(model: nn.Layer) -> bool:
    """Return whether `run_checked` has anything to check for this model."""
    return _FAULT in vars(model) or _MASKED_LAYERS in vars(model)


def run_checked(model: nn.Layer, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Return ``run(*args, **kwargs)``, which runs the model, unless that lets packed documents see each other."""
    if _FAULT in vars(model) and paddle.in_dynamic_mode():
        batch = _stage_arguments(args[0]) if isinstance(model, PipelineLayer) else (args, kwargs)
        if keeps_tokens_apart(*batch) or numbers_documents(kwargs.get("attention_mask")):
            raise packing_error(vars(model)[_FAULT])
    if _MASKED_LAYERS not in vars(model) or not paddle.get_device().startswith(("cpu", "npu")):
        return run(*args, **kwargs)  # Paddle's own kernels can't be counted.
    calls_before = indexed_calls()
    output = run(*args, **kwargs)
    masked = indexed_calls() - calls_before
    expected = vars(model)[_MASKED_LAYERS]
    if masked < expected and paddle.in_dynamic_mode() and keeps_tokens_apart(args, kwargs):
        raise packing_error(f"only {masked} of the {expected} layers of {type(model).__name__} used the indices")
    return output


def _stage_arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the tokens and the indices among a first stage's inputs, as a model's arguments. Later stages get none."""
    if not isinstance(inputs, tuple) or inputs[0].is_floating_point():
        return (), {}
    indices = (item for item in inputs[1:] if item is not None and item.dtype == paddle.int32 and item.ndim > 2)
    return inputs[:1], {INDICES: next(indices, None)}


def keeps_tokens_apart(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether a call of a language model has indices that hide more than a causal mask does."""
    tokens = {"input_ids": args[0] if args and isinstance(args[0], Tensor) else None} | kwargs
    if kwargs.get(INDICES) is None or (tokens["input_ids"] is None and tokens.get("inputs_embeds") is None):
        return False
    batch, length = token_shape(tokens)
    keys = cached_tokens(kwargs.get("past_key_values")) + length
    return not is_plain_causal(batch_mask(kwargs[INDICES], None, batch, length, keys))
