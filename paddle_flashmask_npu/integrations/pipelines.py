"""The hooks on one stage of a pipeline model.

Stages send each other tuples of tensors, whose second item is the mask: int32 for indices, and float32 for an
``attention_mask``. A stage reads that tensor once, gives its layers a `ForwardPass` in its place, and sends it on.
"""

import sys
from functools import partial
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddle.distributed.fleet.utils.sequence_parallel_utils import ScatterOp

from .batches import INDICES
from .decoders import DecoderHook
from .passes import ForwardPass
from .patches import HookedCall, replace, wrap_forward
from .structure import attention_layers, is_decoder_class


def blocks_of(pipeline: PipelineLayer) -> list[nn.Layer]:
    """Return this rank's decoder layers. With virtual stages, those are spread over several chunks."""
    found = [layer for layer in pipeline.sublayers() if "DecoderLayer" in type(layer).__name__]
    return list(dict.fromkeys(found))


def has_decoder_layers(pipeline: PipelineLayer) -> bool:
    """Return whether any stage has layers that `blocks_of` finds. All stages must agree on what they send."""
    planned: list[Any] = getattr(pipeline, "get_sequential_layers", list)()
    return any("DecoderLayer" in getattr(getattr(each, "layer_func", each), "__name__", "") for each in planned)


def decoder_class_of(blocks: list[nn.Layer]) -> type | None:
    """Return the class that runs such layers without a pipeline, such as ``LlamaModel``, if their module has one."""
    attention = attention_layers(blocks[0])[0]
    members = vars(sys.modules[type(attention).__module__]).values()
    models = (kind for kind in members if isinstance(kind, type) and kind.__name__.endswith("Model"))
    return next((kind for kind in models if issubclass(kind, nn.Layer) and is_decoder_class(kind)), None)


def hook_stage(pipeline: PipelineLayer, hook: "StageHook") -> None:
    """Put the hooks on a stage, on its embedding and its decoder layers, and on the function that feeds it."""
    wrap_forward(pipeline, hook)
    for number, block in enumerate(blocks_of(pipeline)):
        wrap_forward(block, partial(_run_block, block, number))
    for layer in pipeline.sublayers():
        if "embed_tokens" in dict(layer.named_children()) and _has_two_masks(layer):
            wrap_forward(layer, partial(_embed, layer))
    prepare = pipeline._prepare_pipeline_inputs_func
    replace(pipeline, "_prepare_pipeline_inputs_func", partial(_prepare_inputs, prepare))


class StageHook(DecoderHook):
    """Wraps a pipeline's ``forward``, which runs one stage on one micro-batch."""

    def __call__(self, call: HookedCall) -> Any:
        """Run the stage under its micro-batch's mask."""
        name = next(iter(call.arguments))
        given = call.arguments[name]
        given = tuple(given) if isinstance(given, (tuple, list)) else (given,)
        if not given[0].is_floating_point():
            # The fourth item, which is None, keeps DeepSeek's embedding from taking the mask for positions.
            given = (given[0], *_mask_and_positions(given), None)
        states, mask, positions, *rest = given
        # Hidden states can't give the batch's shape, as sequence parallelism has flattened them.
        arguments = {"input_ids": positions, "position_ids": positions}
        arguments[INDICES if mask.dtype == paddle.int32 else "attention_mask"] = mask
        forward_pass = self.read(arguments)
        call.arguments[name] = (states, forward_pass, positions, *rest)
        output = call.run()
        if not isinstance(output, tuple):
            return output
        # The pipeline frees what it has sent, and this stage still needs its own tensors for the backward pass.
        return tuple(mask.clone() if item is forward_pass else item for item in output)


def _mask_and_positions(inputs: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    """Return the mask to send down the pipeline, and the ``[batch, length]`` positions, for the first stage's inputs.

    Those are ``(ids, attention_mask, indices, positions)`` in PaddleNLP, with None for what is missing, and
    ``(ids, mask, positions)`` in PaddleFormers, without what is missing.
    """
    ids, *others = inputs
    if len(others) == 3:
        attention_mask, indices, positions = others
    else:
        mask, positions = (*others, None, None)[:2]
        is_indices = mask is not None and mask.dtype == paddle.int32 and mask.ndim > 2
        indices = mask if is_indices else None
        attention_mask = None if is_indices else mask
    if positions is None:
        positions = paddle.arange(ids.shape[1])
    if indices is not None:
        mask = indices.astype("int32")
    else:
        mask = (paddle.ones_like(ids) if attention_mask is None else attention_mask).astype("float32")
    return mask.detach(), positions.expand(ids.shape).contiguous().detach()


def _prepare_inputs(prepare: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Give each micro-batch exactly one mask, before the library's ``prepare`` turns them into tuples.

    PaddleFormers would drop indices that come with an ``attention_mask``, and take lone positions for a mask.
    """
    for batch in [inputs] if isinstance(inputs, dict) else inputs:
        if batch.get(INDICES) is not None:
            batch.pop("attention_mask", None)
            batch[INDICES] = batch[INDICES].astype("int32")
        elif "attention_mask" not in batch and batch.get("input_ids") is not None:
            batch["attention_mask"] = paddle.ones_like(batch["input_ids"])
    return prepare(inputs, *args, **kwargs)


def _has_two_masks(layer: nn.Layer) -> bool:
    """Return whether the layer's tuple has a place for an ``attention_mask`` and one for indices, as PaddleNLP's do."""
    return any(hasattr(sys.modules.get(kind.__module__), "return_args") for kind in type(layer).__mro__)


def _embed(embedding: nn.Layer, call: HookedCall) -> tuple[Tensor, ForwardPass, Tensor]:
    """Embed the tokens in place of PaddleNLP's first layer, which builds a dense mask for ALiBi and on an NPU."""
    ids, forward_pass, positions, _ = call.arguments["args"]
    states = embedding.embed_tokens(ids)
    if embedding.config.sequence_parallel:
        states = ScatterOp.apply(states.reshape([-1, states.shape[-1]]))
    return states, forward_pass, positions


def _run_block(block: nn.Layer, number: int, call: HookedCall) -> Any:
    """Run one decoder layer, and raise an error if it did not use its mask."""
    states, forward_pass, positions = call.arguments["args"][:3]
    if _has_two_masks(block):
        # Off a GPU, Llama takes the last item of a shorter tuple for its positions, or for its ALiBi if it has that.
        alibi = (positions,) if getattr(block.config, "alibi", False) else ()
        call.arguments["args"] = (states, None, forward_pass, positions, *alibi)
        output = (call.run()[0], forward_pass, positions)
    else:
        output = call.run()
    if number not in forward_pass.served:
        raise RuntimeError(f"a {type(block).__name__} ran without its mask, so tokens saw what they must not")
    return output
