"""Context parallelism for a model in a Trainer: each rank runs the decoder's layers on its share of the tokens.

The tokens are shared out where the decoder starts. They are joined again at the first of these that applies:

- the loss, if it is the language model's own cross-entropy;
- the logits, if the decoder belongs to a language model;
- the decoder's output.

What comes before or after, such as a vision tower or a value head, runs in full on every rank. So every rank has the
whole batch's loss. A join multiplies the gradient of this rank's tokens by the number of ranks. Then the *mean* of the
ranks' gradients is the one-rank gradient for every parameter, wherever it is used.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn

from .._core.checks import host_array
from .._core.rows import RowIndex
from ..parallel import ContextParallel, Plan
from ..parallel.sharding import with_gradient
from .batches import INDICES
from .decoders import DecoderHook, cached_tokens, token_shape
from .library import Library
from .losses import ignored_label, language_models
from .passes import ForwardPass, LayerSettings, check_length
from .patches import HookedCall, WrappedForward, hooks_of, layers, replaced

# The methods by which the libraries' MoE gates, such as DeepSeek's, work out a loss that their layer adds by itself.
_GATE_LOSSES = ("_cal_aux_loss", "_cal_seq_aux_loss", "_cal_z_loss")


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


class ShardedModel:
    """Shares out the batches of each decoder in a model, while its hooks are on.

    The batch is shared out in the model, not where it is loaded, because trainers may repack or broadcast it between.

    Attributes:
        evaluating: Whether a Trainer is evaluating. At other times a call that does not train runs whole, as some of
            the ranks may be making it alone.
        needs_logits: Whether the caller reads the logits beside the loss.
    """

    def __init__(self, model: nn.Layer, library: Library, sharding: Sharding) -> None:
        self.model = model
        self.library = library
        self.sharding = sharding
        self.evaluating = False
        self.needs_logits = False

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Put the hooks on the model for the length of a ``with`` block."""
        with ExitStack() as changes:
            for decoder_hook in dict.fromkeys(hooks_of(self.model, DecoderHook)):
                decoder = _ShardedDecoder(self, decoder_hook)
                hooks: dict[nn.Layer, Callable[[HookedCall], Any]] = {decoder_hook.decoder: decoder.run_decoder}
                for language_model in language_models(self.model, decoder_hook.decoder):
                    hooks[language_model] = partial(decoder.run_language_model, language_model)
                for layer in layers(self.model):
                    # A LoRA model takes its inner model's method for its own.
                    method_owner = getattr(inspect.unwrap(layer.forward), "__self__", None)
                    if hook := hooks.get(layer) or hooks.get(method_owner):
                        changes.enter_context(_wrapped(layer, hook))
                for layer in decoder_hook.decoder.sublayers():
                    for name in filter(partial(hasattr, type(layer)), _GATE_LOSSES):
                        changes.enter_context(replaced(layer, name, partial(decoder.gate_loss, getattr(layer, name))))
            yield


class _ShardedDecoder:
    """The hooks on one decoder, and on the language models that hold it."""

    def __init__(self, owner: ShardedModel, hook: DecoderHook) -> None:
        self._owner = owner
        self._hook = hook
        self._cp = owner.sharding.cp
        self._joins_later = False
        self._is_generating = False
        self._plan: Plan | None = None  # That of the decoder's latest pass, if it was shared out.
        self._batch = 0

    def run_decoder(self, call: HookedCall) -> Any:
        """Run the decoder on this rank's tokens. Its outputs cover all tokens, unless a language model joins them."""
        self._plan = None
        arguments = call.arguments
        is_training = self._hook.decoder.training and paddle.is_grad_enabled()
        if not (is_training or self._owner.evaluating) or self._is_generating:
            return call.run()
        obstacle = self._obstacle(arguments)
        if obstacle and is_training:
            raise ValueError(f"{obstacle} needs the whole sequence on one rank; train without context parallelism")
        batch, length = token_shape(arguments)
        forward_pass = self._hook.read(arguments)
        if obstacle or length < self._cp.world_size:
            arguments[INDICES] = forward_pass
            return call.run()

        sharded_pass = ShardedPass(forward_pass, self._owner.sharding)
        plan = sharded_pass.plan
        arguments[INDICES] = sharded_pass
        arguments["attention_mask"] = None
        _shard_decoder_arguments(arguments, self._cp, plan)
        self._plan = plan
        self._batch = batch
        return _join_decoder_output(call.run(), self._join_states, keep_first=self._joins_later)

    def gate_loss(self, method: Callable[..., Tensor], *args: Any) -> Tensor:
        """Call a MoE gate's loss with all ranks' scores and choices, unless the layer has cut its tokens further."""
        config = self._hook.decoder.config
        is_cut = any(
            getattr(config, name, 0) for name in ("sequence_parallel", "moe_subbatch_token_num_before_dispatch")
        )
        if self._plan is None or is_cut or not self._hook.decoder.training:
            return method(*args)
        return method(*map(self._join_states, args))

    def run_language_model(self, model: nn.Layer, call: HookedCall) -> Any:
        """Run a model such as ``LlamaForCausalLM``, with its head on this rank's tokens too."""
        if call.arguments.get("use_cache") and not paddle.is_grad_enabled():  # The cache must hold every token.
            with replaced(self, "_is_generating", True):
                return call.run()
        kept_logits = call.arguments.get("logits_to_keep")
        if isinstance(kept_logits, Tensor) or kept_logits:  # The model picks these among all tokens.
            return call.run()
        criterion = getattr(model, "criterion", None)
        shares_loss = (
            call.arguments.get("labels") is not None
            and not self._owner.needs_logits
            and self._owner.library.is_token_mean_loss(criterion)
        )
        layer = criterion if shares_loss else model.lm_head
        joins = 0

        def join(inner_call: HookedCall) -> Any:
            nonlocal joins
            if self._plan is None:
                return inner_call.run()
            joins += 1
            if shares_loss:
                return self._run_shared_loss(layer, inner_call, self._plan)
            return self._join(_logits(inner_call.run()))

        with replaced(self, "_joins_later", True), _wrapped(layer, join):
            output = call.run()
        if self._plan is not None and joins != 1:
            raise ValueError(
                f"context parallelism joins the ranks at the model's {type(layer).__name__}, which ran {joins} times "
                "instead of once; turn off fused losses, such as use_fused_linear_cross_entropy"
            )
        return output

    def _obstacle(self, arguments: dict[str, Any]) -> str | None:
        """Return the name of an input or a setting that needs the whole sequence on one rank, if there is one."""
        config = self._hook.decoder.config
        rope_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
        if cached_tokens(arguments.get("past_key_values")):
            return "past_key_values"
        if rope_type in ("dynamic", "longrope"):
            return f"rope_type={rope_type!r}"
        if getattr(config, "num_nextn_predict_layers", 0):
            return "num_nextn_predict_layers"
        if any(hasattr(layer, "interventions") for layer in (self._owner.model, *self._owner.model.children())):
            return "ReFT"  # It finds its tokens by their columns.
        return None

    def _run_shared_loss(self, criterion: nn.Layer, call: HookedCall, plan: Plan) -> Any:
        """Run the cross-entropy on this rank's labels, and turn its mean into the mean over all ranks' labels."""
        arguments = call.arguments
        labels_name = list(arguments)[1]  # The libraries name it differently.
        labels = self._cp.shard(arguments[labels_name], plan)
        arguments[labels_name] = labels
        weights = (labels != ignored_label(criterion)).astype("float32")
        if arguments.get("loss_mask") is not None:
            arguments["loss_mask"] = self._cp.shard(arguments["loss_mask"], plan)
            if not getattr(criterion, "use_filtered_label_loss", False):
                weights = arguments["loss_mask"].astype("float32")

        def drop_zero_losses(layer: nn.Layer, inputs: Any, token_losses: Tensor) -> None:
            nonlocal weights
            weights = weights * (token_losses.reshape(weights.shape) > 0).astype("float32")

        with ExitStack() as hooks:
            if self._owner.library.drops_zero_losses:  # The weights must count the tokens that its own mean counted.
                hooks.callback(criterion.loss_func.register_forward_post_hook(drop_zero_losses).remove)
            output = call.run()
        own_mean, *rest = output if isinstance(output, tuple) else (output,)
        own_count = weights.sum()
        sum_per_rank = self._cp.mean_loss(own_mean.astype("float32") * own_count, grad_reduction="mean")
        count_per_rank = self._cp.mean_loss(own_count, grad_reduction="mean")
        loss = sum_per_rank / count_per_rank.clip(min=1e-12)  # With no label on any rank, the loss is 0.
        return (loss, *rest) if rest else loss

    def _join(self, shard: Tensor) -> Tensor:
        """Return all ranks' ``[batch, tokens, ...]`` joined. The shard's gradient grows by the number of ranks."""
        assert self._plan is not None
        ranks = self._cp.world_size
        if not shard.stop_gradient:
            shard = with_gradient(shard, forward=lambda tensor: tensor, backward=lambda gradient: gradient * ranks)
        return self._cp.gather(shard, self._plan)

    def _join_states(self, output: Any) -> Any:
        """Join hidden states, ``[batch, tokens, width]``, or a router's scores, ``[batch * tokens, experts]``."""
        if not isinstance(output, Tensor) or output.ndim not in (2, 3):
            return output
        joined = self._join(output.reshape([self._batch, -1, output.shape[-1]]))
        return joined if output.ndim == 3 else joined.reshape([-1, output.shape[-1]])


def _wrapped(layer: nn.Layer, hook: Callable[[HookedCall], Any]) -> Any:
    """Return a context in which each call of the layer goes through ``hook`` first."""
    return replaced(layer, "forward", WrappedForward(layer.forward, hook, type(layer).__name__))


def _shard_decoder_arguments(arguments: dict[str, Any], cp: ContextParallel, plan: Plan) -> None:
    """Cut every argument that has an entry for each token down to this rank's tokens, in place."""
    batch, length = token_shape(arguments)
    if arguments.get("position_ids") is None:
        arguments["position_ids"] = paddle.arange(length).tile([batch, 1])
    for named in (arguments, arguments.get("kwargs", {})):
        if named.get("deepstack_visual_embeds") is not None:
            _shard_deepstack(named, cp, plan)
        for name, value in named.items():
            if not isinstance(value, Tensor) or name == "visual_pos_masks":
                continue
            if name in ("position_ids", "cache_position"):
                named[name] = cp.shard(value, plan, axis=-1)
            elif list(value.shape[:2]) == [batch, length]:
                named[name] = cp.shard(value, plan)


def _shard_deepstack(arguments: dict[str, Any], cp: ContextParallel, plan: Plan) -> None:
    """Share out the ``[image tokens, width]`` features that Qwen3-VL adds after some layers.

    Text tokens get features of zero. So a rank with no image token still takes part in the vision tower's gradient.
    """
    is_image = host_array("visual_pos_masks", arguments["visual_pos_masks"])
    image_tokens = RowIndex(is_image.ravel().nonzero()[0], is_image.size)

    def shard(features: Tensor) -> Tensor:
        for_all_tokens = with_gradient(features, forward=image_tokens.spread, backward=image_tokens.take)
        return cp.shard(for_all_tokens.reshape([*is_image.shape, -1]), plan).reshape([-1, features.shape[-1]])

    arguments["deepstack_visual_embeds"] = [shard(features) for features in arguments["deepstack_visual_embeds"]]
    arguments["visual_pos_masks"] = paddle.ones_like(cp.shard(arguments["visual_pos_masks"], plan))


def _join_decoder_output(output: Any, join: Callable[[Any], Any], *, keep_first: bool) -> Any:
    """Apply ``join`` to each tensor in a decoder's output. ``keep_first`` leaves out the last layer's states."""
    if isinstance(output, Tensor):
        return output if keep_first else join(output)
    joined = output if isinstance(output, dict) else list(output)
    names = list(joined) if isinstance(joined, dict) else range(len(joined))
    for name in names[1:] if keep_first else names:
        joined[name] = paddle.utils.map_structure(join, joined[name])
    return tuple(joined) if isinstance(output, tuple) else joined


def _logits(output: Any) -> Tensor:
    """Return the head's output, after checking that it is logits and not the parts of a fused loss."""
    if not isinstance(output, Tensor):
        raise ValueError("under context parallelism this loss needs logits; set use_fused_head_and_loss_fn=False")
    return output
