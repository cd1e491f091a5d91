"""`ContextParallel`: attention, sharding and the loss for a sequence that is spread over a group of ranks."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import paddle
from paddle import Tensor

from .. import backends
from .._core.checks import MAX_TOKENS, check_bool, check_choice, check_int
from .._dispatch.arguments import BATCHED, PACKED, Sizes
from .._dispatch.prepare import prepare
from .._dispatch.seeds import seed_offset_tensor
from ..backends.contract import AttentionParams
from ..masks import FlashMask
from ..masks.flashmask import Window, window_sides
from ..masks.varlen import checked_bounds, varlen_mask
from . import sharding
from .agreement import CallSignature, KnownSignatures, call_log
from .execution.autograd import KV_CACHES, Call
from .execution.itinerary import itinerary
from .execution.ulysses import Ulysses
from .loss import check_losses, mean_over_ranks
from .planning.placements import split_sizes
from .planning.plan import Plan
from .planning.strategy import checked_strategy
from .transport import connect
from .transport.groups import checked_group, is_fleets_sep_group


class ContextParallel:
    """Every rank of the group makes one, and then makes the same calls in the same order, backward passes included.

    Args:
        group: A Paddle group, ``"sep"`` for fleet's, or None for all ranks. See also `mesh_group`.
        algorithm: ``"adaptive"``, ``"ring"``, ``"allgather"`` or ``"ulysses"``.
        placement: ``"contiguous"``, ``"zigzag"``, ``"zigzag_document"`` or ``"adaptive"``. By default the algorithm's
            own: adaptive, zigzag, zigzag and contiguous.
        ulysses_degree: Put Ulysses, over this many consecutive ranks, inside ``"ring"`` or ``"adaptive"``.
        inner_ring_size: Make ``"ring"`` two-level, with inner rings of this many consecutive ranks or Ulysses teams.
        overlap_group: A second group of the same ranks, so that a rank's sends and receives use different streams.
        gather_kv: Make ``"ulysses"`` all-gather keys and values, in place of their all-to-all.
    """

    def __init__(
        self,
        group: Any = None,
        algorithm: str = "adaptive",
        *,
        placement: str | None = None,
        ulysses_degree: int = 1,
        inner_ring_size: int | None = None,
        overlap_group: Any = None,
        gather_kv: bool = False,
    ) -> None:
        self._group = checked_group(group)
        self._transport = connect(self._group, overlap_group)
        self._log = call_log(self._group)
        self._strategy = checked_strategy(
            self.world_size,
            algorithm,
            placement=placement,
            ulysses_degree=ulysses_degree,
            inner_ring_size=inner_ring_size,
            gather_kv=gather_kv,
        )
        self._facts = {"having an overlap_group": overlap_group is not None}
        self._histories: WeakKeyDictionary[Plan, KnownSignatures] = WeakKeyDictionary()
        self._planless_history: KnownSignatures = {}

    @property
    def rank(self) -> int:
        """This rank's number within the group."""
        return self._transport.rank

    @property
    def world_size(self) -> int:
        return self._transport.size

    def plan(self, mask: FlashMask, *, like: Plan | None = None) -> Plan:
        """The plan for the whole sequence's mask. It sends nothing. Make it once a batch, for all layers.

        ``like`` is a plan whose placement to keep, for a layer that has another mask over the same tokens.
        """
        return Plan(mask, self._strategy, like)

    def plan_varlen(
        self,
        cu_seqlens_q: Any,
        cu_seqlens_k: Any = None,
        *,
        causal: bool = False,
        window_size: Window | None = None,
        num_tokens: int | None = None,
        like: Plan | None = None,
    ) -> Plan:
        """The plan for packed sequences, with the meaning that `varlen_attention` gives them.

        The keys' bounds are the queries' by default. ``num_tokens`` counts any tail after the last sequence too.
        """
        tokens = MAX_TOKENS if num_tokens is None else check_int("num_tokens", num_tokens, maximum=MAX_TOKENS)
        bounds = checked_bounds(cu_seqlens_q, cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k, tokens, tokens)
        queries, keys = (int(each[-1]) if num_tokens is None else tokens for each in bounds)
        if queries != keys:
            raise ValueError(
                f"cu_seqlens_q and cu_seqlens_k must end at the same length, got {queries} and {keys}; "
                "pad both to one length, and pass it as num_tokens"
            )
        mask, coordinates = varlen_mask(*bounds, queries, keys, check_bool("causal", causal), window_sides(window_size))
        return Plan(mask, self._strategy, like, coordinates)

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        plan: Plan,
        *,
        dropout: float = 0.0,
        return_softmax_lse: bool = False,
        return_seed_offset: bool = False,
        fixed_seed_offset: Any = None,
        rng_name: str = "",
        training: bool = True,
        softmax_scale: float | None = None,
        block_mask: Any = None,
        alibi_slopes: Any = None,
        alibi_mode: str = "linear",
        bias: Tensor | None = None,
        softcap: float | None = None,
        sink: Tensor | None = None,
        first_head: int = 0,
        kv_cache: str | None = None,
        cache_interval: int = 0,
        layer: int = 0,
        backend: str | None = None,
    ) -> Any:
        """This rank's rows of what `flashmask_attention` gives for the whole sequence, with the same options.

        Query, key and value are this rank's shards: ``[batch, tokens, heads, dim]``, or packed as
        ``[tokens, heads, dim]``, for which the LSE is ``[tokens, heads]``. ``bias`` and ``block_mask`` are whole.
        The gradients of ``bias`` and ``sink`` are this rank's shares, which add up to the one-device gradients.
        Dropout takes its seed from the generator of the group's first rank.

        Args:
            first_head: Under tensor parallelism, the global number of this rank's first query head, for dropout.
            kv_cache: What is kept of other ranks' keys and values, so that backward need not fetch it again:
                None, ``"half"`` for the keys, or ``"full"`` for both.
            cache_interval, layer: ``kv_cache`` holds only for layers 0, ``cache_interval + 1``, twice that, and so on.
        """
        with self._log.check_same_call(self._transport, "attention", self._history(plan)) as facts:
            facts |= self._plan_facts(plan)
            check_bool("return_softmax_lse", return_softmax_lse)
            check_bool("return_seed_offset", return_seed_offset)
            packed = getattr(query, "ndim", None) == len(PACKED)

            def find_mask(sizes: Sizes) -> Any:
                _whole_sizes(sizes, plan, self.rank)
                return plan.mask, plan._global_positions

            (query, key, value, _, sink), params = prepare(
                query,
                key,
                value,
                PACKED if packed else BATCHED,
                find_mask,
                softmax_scale=softmax_scale,
                softcap=softcap,
                bias=bias,
                alibi_slopes=alibi_slopes,
                alibi_mode=alibi_mode,
                block_mask=block_mask,
                sink=sink,
                dropout=dropout,
                training=training,
                fixed_seed_offset=fixed_seed_offset,
                rng_name=rng_name,
                first_head=check_int("first_head", first_head, maximum=MAX_TOKENS),
            )
            kv_cache = _layer_cache(kv_cache, cache_interval, layer)
            backends.check_name(backend)
            leaves = (query, key, value, params.bias, sink)
            record = paddle.is_grad_enabled() and any(x is not None and not x.stop_gradient for x in leaves)
            facts |= _attention_facts(query, value, params, sink) | {
                "kv_cache": kv_cache,
                "return_softmax_lse": return_softmax_lse,
                "having a fixed_seed_offset": params.dropout is not None and fixed_seed_offset is not None,
                "needing gradients": record,
            }
        if fixed_seed_offset is None:
            params = self._with_first_ranks_seed(params)
        route = itinerary(plan, self.rank)
        ulysses = Ulysses(self._transport, route, query.shape[2], key.shape[2])
        call = Call(
            self._transport,
            route,
            ulysses,
            params,
            backend,
            kv_cache=kv_cache,
            wants_lse=return_softmax_lse,
            check_backward=self._backward_check(),
        )
        out = call.run(query, key, value, sink, record=record)
        results = [out.squeeze(0) if packed else out]
        if call.lse is not None:
            results.append(call.lse.squeeze(0).transpose([1, 0]).contiguous() if packed else call.lse)
        if return_seed_offset:
            results.append(seed_offset_tensor(params.dropout))
        return results if len(results) > 1 else results[0]

    def shard(self, tensor: Any, plan: Plan, axis: int = 1) -> Any:
        """This rank's tokens of a whole tensor or NumPy array. The gradient has zeros at other ranks' tokens."""
        self._check_plan(plan)
        if not isinstance(tensor, (Tensor, np.ndarray)):
            raise TypeError(f"tensor must be a paddle.Tensor or a NumPy array, got {type(tensor).__name__}")
        axis, own = sharding.checked_axis(tensor, axis), sharding.plan_layout(plan, self.rank).own
        sharding.check_length(tensor, axis, plan.num_tokens, "the plan's")
        if isinstance(tensor, np.ndarray):
            return tensor.take(own.positions, axis)
        return sharding.move(tensor, lambda whole: own.take(whole, axis), lambda part: own.spread(part, axis))

    def gather(self, tensor: Tensor, plan: Plan, axis: int = 1) -> Tensor:
        """The whole tensor, in the sequence's order, on every rank. The gradient is this rank's slice."""
        with self._log.check_same_call(self._transport, "gather", self._history(plan)) as facts:
            facts |= self._plan_facts(plan)
            axis = sharding.sendable_axis(tensor, axis, facts)
            sharding.check_length(tensor, axis, plan._shard_sizes[self.rank], f"rank {self.rank}'s")
        return sharding.gather(self._transport, sharding.plan_layout(plan, self.rank), tensor, axis)

    def split_forward_gather_backward(self, tensor: Tensor, axis: int = 1, *, sizes: Any = None) -> Tensor:
        """This rank's contiguous part. Backward gathers the whole gradient. ``sizes`` default to `split_sizes`."""
        with self._log.check_same_call(self._transport, "split_forward_gather_backward", {}) as facts:
            axis = sharding.sendable_axis(tensor, axis, facts)
            sizes = split_sizes(tensor.shape[axis], self.world_size) if sizes is None else sizes
            facts["sizes"] = sizes = sharding.checked_sizes(sizes, self.world_size)
            facts["needing gradients"] = paddle.is_grad_enabled() and not tensor.stop_gradient
            sharding.check_length(tensor, axis, sum(sizes), "the sizes'")
        layout = sharding.contiguous_layout(sizes, self.rank)
        return sharding.split(self._transport, layout, tensor, axis, self._backward_check())

    def gather_forward_split_backward(self, tensor: Tensor, axis: int = 1, *, sizes: Any = None) -> Tensor:
        """The ranks' parts, end to end. The gradient is this rank's slice. Without ``sizes``, ranks tell theirs."""
        with self._log.check_same_call(self._transport, "gather_forward_split_backward", {}) as facts:
            axis = sharding.sendable_axis(tensor, axis, facts)
            facts["sizes"] = sizes = None if sizes is None else sharding.checked_sizes(sizes, self.world_size)
            if sizes is not None:
                sharding.check_length(tensor, axis, sizes[self.rank], f"rank {self.rank}'s")
        sizes = sizes or self._transport.gather_integers([tensor.shape[axis]])[:, 0].tolist()
        return sharding.gather(self._transport, sharding.contiguous_layout(sizes, self.rank), tensor, axis)

    def mean_loss(
        self, token_losses: Tensor, valid: Tensor | None = None, *, grad_reduction: str | None = None
    ) -> Tensor:
        """The float32 mean over all ranks' valid tokens, the same on every rank, or 0 if there are none.

        Args:
            token_losses: This rank's losses, of any shape.
            valid: Booleans of that shape, such as ``labels != -100``. By default every token counts.
            grad_reduction: How the caller combines the ranks' parameter gradients: ``"mean"``, as
                ``paddle.DataParallel`` does, or ``"sum"``. Either then gives the one-device gradient. By default it
                is ``"sum"`` on the ranks of fleet's sep group, over which fleet sums, and ``"mean"`` otherwise.
        """
        if grad_reduction is None:
            grad_reduction = "sum" if is_fleets_sep_group(self._group) else "mean"
        with self._log.check_same_call(self._transport, "mean_loss", self._planless_history) as facts:
            facts["grad_reduction"] = check_choice("grad_reduction", grad_reduction, ("mean", "sum"))
            check_losses(token_losses, valid)
        return mean_over_ranks(self._transport, token_losses, valid, self.world_size if grad_reduction == "mean" else 1)

    def _backward_check(self) -> Callable[[], None]:
        """Return the check with which the backward pass of the latest call must start."""
        return partial(self._log.check_same_backward, self._transport, self._log.latest_call)

    def _with_first_ranks_seed(self, params: AttentionParams) -> AttentionParams:
        """Every rank has drawn one, so each generator moves as it would on one device, and recompute restores it."""
        if params.dropout is None:
            return params
        seed = int(self._transport.gather_integers([params.dropout.seed])[0, 0])
        return params._replace(dropout=params.dropout._replace(seed=seed))

    def _history(self, plan: Any) -> KnownSignatures:
        return self._histories.setdefault(plan, {}) if isinstance(plan, Plan) else {}

    def _plan_facts(self, plan: Any) -> CallSignature:
        self._check_plan(plan)
        return plan._signature | self._facts

    def _check_plan(self, plan: Any) -> None:
        if not isinstance(plan, Plan):
            raise TypeError(f"plan must be a Plan, as ContextParallel.plan(mask) gives, got {type(plan).__name__}")
        if plan.world_size != self.world_size:
            raise ValueError(f"plan must be for this group's {self.world_size} ranks, got one for {plan.world_size}")


def _whole_sizes(sizes: Sizes, plan: Plan, rank: int) -> Sizes:
    if not sizes.queries == sizes.keys == plan._shard_sizes[rank]:
        raise ValueError(
            f"query and key must be rank {rank}'s {plan._shard_sizes[rank]} of the plan's {plan.num_tokens} tokens, "
            f"as shard gives them; got {sizes.queries} and {sizes.keys}"
        )
    return sizes._replace(queries=plan.num_tokens, keys=plan.num_tokens)


def _layer_cache(kv_cache: Any, cache_interval: Any, layer: Any) -> str | None:
    kv_cache = check_choice("kv_cache", kv_cache, tuple(KV_CACHES))
    return None if check_int("layer", layer) % (check_int("cache_interval", cache_interval) + 1) else kv_cache


def _attention_facts(query: Tensor, value: Tensor, params: AttentionParams, sink: Tensor | None) -> CallSignature:
    return {
        "the batch size": query.shape[0],
        "the query's heads and dim": list(query.shape[2:]),
        "the value's heads and dim": list(value.shape[2:]),
        "the dtype": query.dtype,
        "softmax_scale": params.scale,
        "softcap": params.softcap,
        "dropout": None if params.dropout is None else params.dropout.probability,
        "first_head": params.first_head,
        "ALiBi": None if params.alibi_slopes is None else "sqrt" if params.alibi_sqrt else "linear",
        "having a bias": params.bias is not None,
        "having a block_mask": params.block_mask is not None,
        "having a sink": sink is not None,
    }
