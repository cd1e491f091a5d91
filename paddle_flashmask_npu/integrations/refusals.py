"""Makes a model that keeps its own attention refuse packed batches, and take all others as before."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet.meta_parallel import PipelineLayer

from .batches import INDICES, batch_mask, is_plain_causal, numbers_documents
from .decoders import cached_tokens, packing_error, token_shape
from .patches import replace

_FAULT = "_flashmask_packing_fault"


def refuse_packed_batches(model: nn.Layer, fault: str, *, wrap: bool = False) -> None:
    """Note why the model takes no packed batch, for `check_batch`.

    The library's models call that from their class's ``__call__``, so their ``forward`` stays stock. Any other layer,
    and a pipeline, which is never called, needs ``wrap``.
    """
    replace(model, _FAULT, fault)
    if wrap:
        replace(model, "forward", update_wrapper(partial(_run_checked, model, model.forward), model.forward))


def _run_checked(model: nn.Layer, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    check_batch(model, args, kwargs)
    return forward(*args, **kwargs)


def has_fault(model: nn.Layer) -> bool:
    """Return whether the model refuses packed batches."""
    return _FAULT in vars(model)


def check_batch(model: nn.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise a ValueError if the model refuses packed batches, and this call has one."""
    if not has_fault(model) or not paddle.in_dynamic_mode():
        return
    if isinstance(model, PipelineLayer):
        args, kwargs = _stage_arguments(args[0])
    if keeps_tokens_apart(args, kwargs) or numbers_documents(kwargs.get("attention_mask")):
        raise packing_error(vars(model)[_FAULT])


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
