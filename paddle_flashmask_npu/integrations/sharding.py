"""Context parallelism for a causal language model: each rank runs its share of the tokens.

The trainers add up the gradients of the ranks that share a sequence. So every rank returns the whole batch's loss,
with the gradient of its own tokens alone.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn

from .._batching.documents import IGNORED_LABEL
from ..parallel import ContextParallel, Plan
from .batches import INDICES
from .decoders import DecoderHook, token_shape
from .library import Library
from .passes import ForwardPass, LayerSettings, check_length
from .patches import HookedCall

_WHOLE_SEQUENCE_OUTPUTS = ("output_hidden_states", "output_router_logits")
_WHOLE_SEQUENCE_INPUTS = ("pixel_values", "pixel_values_videos", "past_key_values")


class Sharding(NamedTuple):
    """The ranks that share each sequence, and which of each other's keys and values they keep for backward."""

    cp: ContextParallel
    kv_cache: str | None
    cache_interval: int


class ShardedPass(ForwardPass):
    """A forward pass over this rank's tokens. It makes one plan for each window that its layers have."""

    def __init__(self, unsharded: ForwardPass, sharding: Sharding) -> None:
        mask = unsharded.mask
        position_count = unsharded.position_count or mask.num_queries
        super().__init__(mask, position_count=position_count, branch_positions=unsharded.branch_positions)
        self.sharding = sharding
        self.plan = sharding.cp.plan(mask)
        self._plans: dict[int | None, Plan] = {None: self.plan}

    def attention(
        self,
        layer: LayerSettings,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        dropout: float = 0.0,
        scale: float | None = None,
        softcap: float | None = None,
        sink: Tensor | None = None,
    ) -> Tensor:
        """Return one layer's attention for this rank's tokens. All tensors are ``[batch, tokens, heads, dim]``."""
        self.served.add(layer.number)
        cp = self.sharding.cp
        check_length(query.shape[1], len(self.plan.positions(cp.rank)))
        if layer.window_size not in self._plans:
            self._plans[layer.window_size] = cp.plan(self.windowed_mask(layer.window_size), like=self.plan)
        return cp.attention(
            query,
            key,
            value,
            self._plans[layer.window_size],
            dropout=dropout,
            softmax_scale=scale,
            alibi_slopes=layer.alibi_slopes,
            softcap=softcap,
            sink=sink,
            first_head=layer.tensor_parallel_rank * query.shape[2],
            kv_cache=self.sharding.kv_cache,
            cache_interval=self.sharding.cache_interval,
            layer=layer.number,
            backend=layer.backend,
        )


class LanguageModelHook:
    """Wraps the ``forward`` of a model such as ``LlamaForCausalLM``. It shares nothing out until ``sharding`` is set.

    The batch is shared out here, not where it is loaded, because trainers may repack it or broadcast it in between.
    """

    def __init__(self, model: nn.Layer, decoder: DecoderHook, library: Library) -> None:
        self.model = model
        self.decoder = decoder
        self.library = library
        self.sharding: Sharding | None = None

    def __call__(self, call: HookedCall) -> Any:
        """Run the model. While it trains under context parallelism, it runs on this rank's tokens alone."""
        self.decoder.index_documents(call.arguments)
        if self.sharding is None or not (self.model.training and paddle.is_grad_enabled()):
            return call.run()
        cp = self.sharding.cp
        arguments = call.arguments
        self._check(call, cp.world_size)
        plan = self._shard_tokens(arguments, self.sharding)
        has_plain_labels = arguments.get("labels") is not None and arguments.get("loss_mask") is None
        if has_plain_labels and self.library.is_token_mean_loss(self.model.criterion):
            return self._run_with_shared_loss(call, cp, plan)
        # Any other loss gets the logits of the whole sequence.
        return _run_with_hook(call, self.model.lm_head, lambda logits: cp.gather(_logits(logits), plan, axis=1))

    def _check(self, call: HookedCall, ranks: int) -> None:
        """Refuse inputs and settings that need the whole sequence on one rank, and rows too short to share."""
        config = self.model.config
        refused = [name for name in _WHOLE_SEQUENCE_INPUTS if name in call.given()]
        refused += [name for name in _WHOLE_SEQUENCE_OUTPUTS if call.arguments.get(name) or getattr(config, name, 0)]
        rope_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
        if rope_type in ("dynamic", "longrope"):
            refused.append(f"rope_type={rope_type!r}")
        if refused:
            raise ValueError(f"{refused[0]} needs the whole sequence on one rank; train without context parallelism")
        length = token_shape(call.arguments)[1]
        if length < ranks:
            raise ValueError(f"{ranks} ranks can't share a row of {length} tokens; pass pad_to_multiple_of={ranks}")

    def _shard_tokens(self, arguments: dict[str, Any], sharding: Sharding) -> Plan:
        """Cut the model's arguments down to this rank's tokens, in place. Return the plan that shares them out."""
        batch, length = token_shape(arguments)
        forward_pass = ShardedPass(self.decoder.read(arguments), sharding)
        if arguments.get("position_ids") is None:
            arguments["position_ids"] = paddle.arange(length).tile([batch, 1])
        for name, axis in (("input_ids", 1), ("inputs_embeds", 1), ("position_ids", -1)):
            if (tensor := arguments.get(name)) is not None:
                arguments[name] = sharding.cp.shard(tensor, forward_pass.plan, axis=axis % tensor.ndim)
        arguments[INDICES] = forward_pass
        arguments["attention_mask"] = None
        return forward_pass.plan

    def _run_with_shared_loss(self, call: HookedCall, cp: ContextParallel, plan: Plan) -> Any:
        """Run the model on this rank's labels, and turn its loss into the mean over all ranks' labels."""
        criterion = self.model.criterion
        labels = cp.shard(call.arguments["labels"], plan, axis=1)
        ignored = getattr(criterion, "ignored_index", IGNORED_LABEL)
        counted = labels != ignored
        call.arguments["labels"] = labels

        def drop_zero_losses(layer: nn.Layer, inputs: Any, token_losses: Tensor) -> None:
            nonlocal counted
            counted = counted & (token_losses.reshape(counted.shape) > 0)

        def mean_over_ranks(output: Any) -> Any:
            own_mean, *rest = output if isinstance(output, tuple) else (output,)
            loss = cp.mean_loss(own_mean.expand(counted.shape), counted, grad_reduction="sum")
            return (loss, *rest) if rest else loss

        with ExitStack() as hooks:
            if self.library.drops_zero_losses:  # The weights must count the tokens that its own mean counted.
                hooks.callback(criterion.loss_func.register_forward_post_hook(drop_zero_losses).remove)
            return _run_with_hook(call, criterion, mean_over_ranks)


def _logits(output: Any) -> Tensor:
    """Return the head's output, after checking that it is logits and not the parts of a fused loss."""
    if not isinstance(output, Tensor):
        raise ValueError("under context parallelism this loss needs logits; set use_fused_head_and_loss_fn=False")
    return output


def _run_with_hook(call: HookedCall, layer: nn.Layer, change: Callable[[Any], Any]) -> Any:
    """Run the call, with ``change`` applied to the output of one of the model's layers."""
    runs = 0

    def hook(layer: nn.Layer, inputs: Any, output: Any) -> Any:
        nonlocal runs
        runs += 1
        return change(output)

    handle = layer.register_forward_post_hook(hook)
    try:
        output = call.run()
    finally:
        handle.remove()
    if runs != 1:
        raise ValueError(
            f"context parallelism joins the ranks at the model's {type(layer).__name__}, which ran {runs} times "
            "instead of once; turn off fused losses, such as use_fused_linear_cross_entropy"
        )
    return output
