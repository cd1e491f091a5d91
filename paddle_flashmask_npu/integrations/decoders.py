"""The hooks around a decoder's forward pass. They make its mask, and allow nothing to ignore it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn

from .._batching.documents import POSITION_AXES
from .._core.arrays import Ints
from .._core.checks import host_array, integer_array
from .._core.paddle_compat import fleet_topology
from ..masks import FlashMask
from .batches import (
    INDICES,
    batch_mask,
    has_branches,
    index_columns,
    is_plain_causal,
    numbers_documents,
    positions_cross_mask,
    skips_cached_tokens,
    visible_keys,
    with_prefix,
)
from .passes import CachedBranchesPass, ForwardPass, PrefixedPass
from .patches import HookedCall

NO_STATIC_GRAPH = "to_static is not supported, as each batch's mask is made on the host; use the dynamic model"


class IndicesAsMask(NamedTuple):
    """Carries indices in the ``attention_mask`` argument, through a model that has no argument for them."""

    indices: Any


class DecoderHook:
    """Wraps the ``forward`` of a stack of decoder layers, such as ``LlamaModel``.

    It makes the batch's mask once, and sends it down to the attention layers in place of the indices.

    Attributes:
        decoder: The layer that it wraps.
        backend: The backend that the model was enabled with.
        packing_fault: Why a layer elsewhere in the model rules out packed batches, if one does.
        indexed_passes: How many passes have come with indices.
        position_checks: A model's own refusals. Each is called with a batch's ``[batch or 1, length]`` positions, its
            mask, and whether it came with indices.
    """

    def __init__(self, decoder: nn.Layer, *, packing_fault: str | None, backend: str | None) -> None:
        self.decoder = decoder
        self.packing_fault = packing_fault
        self.backend = backend
        self.indexed_passes = 0
        self.position_checks: list[Callable[[Ints, FlashMask, bool], None]] = []

    def __call__(self, call: HookedCall) -> Any:
        """Run the decoder under its batch's mask, and raise an error if any layer did not use that mask."""
        if not paddle.in_dynamic_mode():
            raise ValueError(NO_STATIC_GRAPH)
        arguments = call.arguments
        self.index_documents(arguments)
        if not isinstance(arguments.get(INDICES), ForwardPass):
            self._refuse_unshared_sequence()
            arguments[INDICES] = self.read(arguments)
        forward_pass = arguments[INDICES]
        arguments["attention_mask"] = None  # With indices and no attention_mask, the models build no dense mask.
        output = call.run()
        missed = sorted(set(range(len(self.decoder.layers))) - forward_pass.served)
        if missed:
            raise RuntimeError(
                f"layers {missed} of {type(self.decoder).__name__} ran without their mask, so tokens saw what they "
                "must not; their attention was replaced or reconfigured after enable(), or does not call the library's"
            )
        return output

    def run_with_indexed_documents(self, call: HookedCall) -> Any:
        """Run a layer that holds the decoder, after `index_documents` if that layer has an argument for indices."""
        if call.takes(INDICES):
            self.index_documents(call.arguments)
        return call.run()

    def index_documents(self, arguments: dict[str, Any]) -> None:
        """Put indices in place of an ``attention_mask`` that numbers documents, and booleans for an additive one.

        Some models cast that argument or add it up, before it reaches their decoder.
        """
        if isinstance(arguments.get("attention_mask"), IndicesAsMask):
            arguments[INDICES] = arguments["attention_mask"].indices
            arguments["attention_mask"] = None
        if arguments.get(INDICES) is None and numbers_documents(arguments.get("attention_mask")):
            arguments[INDICES] = self.read(arguments).mask
            arguments["attention_mask"] = None
        attention_mask = arguments.get("attention_mask")
        if isinstance(attention_mask, Tensor) and attention_mask.is_floating_point():
            visible = visible_keys(host_array("attention_mask", attention_mask))
            arguments["attention_mask"] = paddle.to_tensor(visible if visible.ndim > 2 else visible.astype(np.int64))

    def read(self, arguments: dict[str, Any]) -> ForwardPass:
        """Return the mask and the positions that a model's arguments describe."""
        if isinstance(arguments.get("attention_mask"), IndicesAsMask):
            self.index_documents(arguments)
        batch, length = token_shape(arguments)
        cached = cached_tokens(arguments.get("past_key_values"))
        indices = arguments.get(INDICES)
        positions = arguments.get("position_ids")
        # Prefix tuning adds a cache on the way to the decoder, and leaves the indices as they were.
        prefix_length = cached if indices is not None and index_columns(indices) == length else 0
        mask = batch_mask(indices, arguments.get("attention_mask"), batch, length, cached + length - prefix_length)
        self.indexed_passes += indices is not None
        if indices is not None and self.packing_fault and not is_plain_causal(mask):
            raise packing_error(self.packing_fault)
        if prefix_length:
            return PrefixedPass(with_prefix(mask, prefix_length))
        given_by_row = indices is not None or getattr(arguments.get("attention_mask"), "ndim", 0) > 2
        if cached and given_by_row and has_window(self.decoder.config) and skips_cached_tokens(mask):
            return CachedBranchesPass(mask)
        if positions is None or cached:
            return ForwardPass(mask)
        positions = np.atleast_2d(integer_array("position_ids", positions))
        if positions.ndim == 3 and len(positions) >= POSITION_AXES:  # Some models put the text's positions in front.
            # Within an image, single axes go back to 0. All three are 0 only at a document's first token.
            positions = positions.max(axis=0)
        branch_positions = None
        if positions.shape in ((1, length), (batch, length)):
            self._check_positions(positions, mask, indices is not None)
            if has_branches(mask):
                branch_positions = positions
        position_count = None if indices is None else int(positions.max()) + 1
        return ForwardPass(mask, position_count=position_count, branch_positions=branch_positions)

    def _check_positions(self, positions: Ints, mask: FlashMask, has_indices: bool) -> None:
        """Refuse positions that show a packed batch whose mask was lost, and any that this model can't serve."""
        if not has_indices and positions_cross_mask(positions, mask):
            raise ValueError(
                f"position_ids start again from 0 inside a row, as a packed batch's do, but {INDICES} did not reach "
                f"{type(self.decoder).__name__}, so the documents would see each other; pass the indices on to it"
            )
        for check in self.position_checks:
            check(positions, mask, has_indices)

    def _refuse_unshared_sequence(self) -> None:
        """Refuse to train on a whole row in a context-parallel job, where the ranks' gradients are added up."""
        ranks = context_parallel_size()
        if ranks > 1 and self.decoder.training and paddle.is_grad_enabled():
            raise ValueError(
                f"this job shares each sequence among {ranks} ranks, but nothing has shared out this batch, so its "
                "loss and gradients would be wrong; pass callbacks=[FlashMaskCallback()] to the Trainer"
            )


class WrapperHook:
    """Wraps the outermost ``forward``, and refuses a call in which its ``**kwargs`` swallowed the indices."""

    def __init__(self, name: str, decoders: list[DecoderHook]) -> None:
        self.name = name
        self.decoders = decoders

    def __call__(self, call: HookedCall) -> Any:
        given = [name for name in call.given() if name.endswith("row_indices")]
        passes_before = self._indexed_passes()
        output = call.run()
        if given and self._indexed_passes() == passes_before:
            raise ValueError(
                f"{self.name} was given {given[0]} and did not pass it on to its decoder as {INDICES}, "
                "so packed documents saw each other"
            )
        return output

    def _indexed_passes(self) -> int:
        return sum(decoder.indexed_passes for decoder in self.decoders)


def packing_error(fault: str) -> ValueError:
    """Return the error for a packed batch that reached a model with this fault."""
    return ValueError(f"this model takes no packed batch, because {fault}; give it padded batches")


def has_window(config: Any) -> bool:
    """Return whether any layer of the model with this config has a sliding window."""
    layer_types = getattr(config, "layer_types", None) or ()
    return getattr(config, "sliding_window", None) is not None and "sliding_attention" in layer_types


def token_shape(arguments: dict[str, Any]) -> tuple[int, int]:
    """Return the batch size and the length of the tokens among a model's arguments."""
    for name, axes in (("input_ids", 2), ("inputs_embeds", 3)):
        if arguments.get(name) is not None:
            shape = list(arguments[name].shape)
            if len(shape) != axes:
                raise ValueError(f"{name} must have {axes} axes, the batch and the length first, got shape {shape}")
            return shape[0], shape[1]
    raise ValueError("the model needs input_ids or inputs_embeds, got neither")


def context_parallel_size() -> int:
    """Return how many ranks share each sequence: the trainers give them one batch, and add up their gradients."""
    groups = fleet_topology()
    return 1 if groups is None else groups.get_sep_parallel_world_size()


def cached_tokens(cache: Any) -> int:
    """Return how many tokens a cache holds: PaddleFormers' object, PaddleNLP's pair for each layer, or None."""
    if hasattr(cache, "get_seq_length"):
        return int(cache.get_seq_length())
    return 0 if not cache or cache[0] is None else cache[0][0].shape[1]
