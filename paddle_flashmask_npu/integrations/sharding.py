"""Context parallelism for a causal language model: each rank runs its share of the tokens.

The trainers add up the gradients of the ranks that share a sequence. So every rank returns the whole batch's loss,
with the gradient of its own tokens alone.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from .._batching.documents import IGNORED_LABEL
from ..parallel import ContextParallel
from .batches import INDICES
from .decoders import DecoderHook, token_shape
from .passes import ForwardPass, LayerTerms, check_length
from .patches import ForwardCall

_WHOLE_SEQUENCE_OUTPUTS = ("output_hidden_states", "output_router_logits")
_WHOLE_SEQUENCE_INPUTS = ("pixel_values", "pixel_values_videos", "past_key_values")


class Sharding(NamedTuple):
    cp: ContextParallel
    kv_cache: str | None
    cache_interval: int


class ShardedPass(ForwardPass):
    """A forward pass over this rank's tokens. It makes one plan for each window that its layers have."""

    def __init__(self, unsharded: ForwardPass, sharding: Sharding) -> None:
        mask = unsharded.mask
        position_count = unsharded.position_count or mask.num_queries
        super().__init__(mask, position_count=position_count, branch_positions=unsharded.branch_positions)
        self.sharding, self.plan = sharding, sharding.cp.plan(mask)
        self._plans: dict[int | None, Any] = {None: self.plan}

    def attention(
        self,
        layer: LayerTerms,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        dropout: float = 0.0,
        scale: float | None = None,
        softcap: float | None = None,
        sink: Tensor | None = None,
    ) -> Tensor:
        self.served.add(layer.number)
        cp, kv_cache, cache_interval = self.sharding
        check_length(query.shape[1], len(self.plan.positions(cp.rank)))
        if layer.window_size not in self._plans:
            self._plans[layer.window_size] = cp.plan(self.windowed_mask(layer.window_size), like=self.plan)
        return cp.attention(
            *(query, key, value, self._plans[layer.window_size]),
            dropout=dropout,
            softmax_scale=scale,
            alibi_slopes=layer.alibi_slopes,
            softcap=softcap,
            sink=sink,
            first_head=layer.tensor_parallel_rank * query.shape[2],
            kv_cache=kv_cache,
            cache_interval=cache_interval,
            layer=layer.number,
            backend=layer.backend,
        )


class LanguageModelHook:
    """Wraps the ``forward`` of a model such as ``LlamaForCausalLM``. It shares nothing out until ``sharding`` is set.

    The batch is shared out here, not where it is loaded, because trainers may repack it or broadcast it in between.
    """

    def __init__(self, model: Any, decoder: DecoderHook) -> None:
        self.model, self.decoder = model, decoder
        self.sharding: Sharding | None = None

    def __call__(self, call: ForwardCall) -> Any:
        self.decoder.index_documents(call.arguments)
        if self.sharding is None or not (self.model.training and paddle.is_grad_enabled()):
            return call.run()
        cp, arguments = self.sharding.cp, call.arguments
        self._check(call, cp.world_size)
        plan = self._shard_tokens(arguments, self.sharding)
        if arguments.get("labels") is not None and arguments.get("loss_mask") is None and self._has_token_mean_loss():
            return self._run_with_shared_loss(call, cp, plan)
        # Any other loss gets the logits of the whole sequence.
        return _run_with_hook(call, self.model.lm_head, lambda logits: cp.gather(_logits(logits), plan, axis=1))

    def _check(self, call: ForwardCall, ranks: int) -> None:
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

    def _shard_tokens(self, arguments: dict[str, Any], sharding: Sharding) -> Any:
        batch, length = token_shape(arguments)
        forward_pass = ShardedPass(self.decoder.read(arguments), sharding)
        if arguments.get("position_ids") is None:
            arguments["position_ids"] = paddle.arange(length).tile([batch, 1])
        for name, axis in (("input_ids", 1), ("inputs_embeds", 1), ("position_ids", -1)):
            if (tensor := arguments.get(name)) is not None:
                arguments[name] = sharding.cp.shard(tensor, forward_pass.plan, axis=axis % tensor.ndim)
        arguments[INDICES], arguments["attention_mask"] = forward_pass, None
        return forward_pass.plan

    def _has_token_mean_loss(self) -> bool:
        criterion = self.model.criterion
        name = type(criterion).__name__
        return criterion.loss_type == "sft" if name == "CriterionLayer" else _is_paddlenlp_criterion(criterion)

    def _run_with_shared_loss(self, call: ForwardCall, cp: ContextParallel, plan: Any) -> Any:
        criterion = self.model.criterion
        labels = cp.shard(call.arguments["labels"], plan, axis=1)
        ignored = getattr(criterion, "ignored_index", IGNORED_LABEL)
        counted = labels != ignored
        call.arguments["labels"] = labels

        def count_as_paddlenlp(layer: Any, inputs: Any, token_losses: Tensor) -> None:
            nonlocal counted  # It leaves out every token whose loss has rounded to 0.
            counted = counted & (token_losses.reshape(counted.shape) > 0)

        def whole_mean(output: Any) -> Any:
            own_mean, *rest = output if isinstance(output, tuple) else (output,)
            loss = cp.mean_loss(own_mean.expand(counted.shape), counted, grad_reduction="sum")
            return (loss, *rest) if rest else loss

        with ExitStack() as hooks:
            if _is_paddlenlp_criterion(criterion):
                hooks.callback(criterion.loss_func.register_forward_post_hook(count_as_paddlenlp).remove)
            return _run_with_hook(call, criterion, whole_mean)


def _is_paddlenlp_criterion(criterion: Any) -> bool:
    kind = type(criterion)
    return kind.__module__.startswith("paddlenlp.") and kind.__name__.endswith("PretrainingCriterion")


def _logits(output: Any) -> Tensor:
    if not isinstance(output, Tensor):
        raise ValueError("under context parallelism this loss needs logits; set use_fused_head_and_loss_fn=False")
    return output


def _run_with_hook(call: ForwardCall, layer: Any, change: Callable[[Any], Any]) -> Any:
    """Run the call, with ``change`` applied to the output of one of the model's layers."""
    runs = 0

    def hook(layer: Any, inputs: Any, output: Any) -> Any:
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
