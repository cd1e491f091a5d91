"""`ContextParallel`: attention, sharding and the loss for a sequence that is spread over a group of ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import paddle
from numpy.typing import ArrayLike
from paddle import Tensor

from .. import backends
from .._core.checks import MAX_TOKENS, check_bool, check_choice, check_int
from .._core.untraced import untraced
from .._dispatch.arguments import BATCHED, PACKED, Sizes
from .._dispatch.autograd import Operands, needs_gradients, run
from .._dispatch.prepare import prepare, results
from ..backends.contract import AttentionParams
from ..masks import FlashMask
from ..masks.positions import Positions
from ..masks.varlen import checked_bounds, varlen_mask
from ..masks.windows import Window, window_sides
from . import sharding
from .agreement import CallSignature, KnownSignatures, call_log
from .execution.op import ContextParallelAttention
from .execution.rank_schedule import rank_schedule
from .execution.ulysses import UlyssesExchange
from .loss import check_losses, mean_over_ranks
from .planning.placements import split_sizes
from .planning.plan import Plan
from .planning.strategy import checked_strategy
from .transport import make_transport
from .transport.groups import Group, check_overlap_group, checked_group, is_fleets_sep_group


class ContextParallel:
    """Spreads one sequence over a group of ranks, and gives each rank its rows of the one-device result.

    Every rank of the group makes one, and then makes the same calls in the same order, backward passes included.
    In a single process it runs as one rank, as the examples here do.

    Args:
        group: A Paddle process group, ``"sep"`` for fleet's sep group, or None for all ranks. See also `mesh_group`.
        algorithm: How keys reach the queries that see them. ``"adaptive"`` sends each rank only the keys that it
            needs, ``"ring"`` passes keys from neighbour to neighbour, ``"allgather"`` gives every rank all keys, and
            ``"ulysses"`` gives each rank all tokens of some heads.
        placement: Which rank holds each token: ``"contiguous"``, ``"zigzag"``, ``"zigzag_document"`` or
            ``"adaptive"``. For the four algorithms, the defaults are adaptive, zigzag, zigzag and contiguous.
        ulysses_degree: With ``"ring"`` or ``"adaptive"``, run Ulysses within groups of this many consecutive ranks,
            and the algorithm between those groups.
        inner_ring_size: With ``"ring"``, use two levels, with inner rings of this many ranks or Ulysses groups.
        overlap_group: A second group of the same ranks, so that a rank's sends and receives use different streams.
        gather_kv: With ``"ulysses"``, all-gather keys and values in place of their all-to-all.

    Raises:
        ValueError: If this rank is not in the group, or an option does not go with the algorithm or the group's size.

    Example:
        >>> cp = fm.parallel.ContextParallel()
        >>> plan = cp.plan(fm.masks.causal_document([2, 2]))
        >>> value = cp.shard(paddle.to_tensor([1.0, 2.0, 3.0, 4.0]).reshape([1, 4, 1, 1]), plan)
        >>> zeros = paddle.zeros_like(value)
        >>> cp.gather(cp.attention(zeros, zeros, value, plan), plan).flatten().tolist()
        [1.0, 1.5, 3.0, 3.5]
    """

    @untraced
    def __init__(
        self,
        group: Group | str | None = None,
        algorithm: str = "adaptive",
        *,
        placement: str | None = None,
        ulysses_degree: int = 1,
        inner_ring_size: int | None = None,
        overlap_group: Group | None = None,
        gather_kv: bool = False,
    ) -> None:
        self._group = checked_group(group)
        check_overlap_group(overlap_group, self._group)
        self._has_overlap_group = overlap_group is not None
        self._transport = make_transport(self._group, overlap_group)
        self._strategy = checked_strategy(
            self.world_size,
            algorithm,
            placement=placement,
            ulysses_degree=ulysses_degree,
            inner_ring_size=inner_ring_size,
            gather_kv=gather_kv,
        )
        self._log = call_log(self._group)
        self._known_by_plan: WeakKeyDictionary[Plan, KnownSignatures] = WeakKeyDictionary()
        self._known_losses: KnownSignatures = {}

    @property
    def rank(self) -> int:
        """This rank's number within the group.

        Example:
            >>> fm.parallel.ContextParallel().rank
            0
        """
        return self._transport.rank

    @property
    def world_size(self) -> int:
        """The number of ranks in the group.

        Example:
            >>> fm.parallel.ContextParallel().world_size
            1
        """
        return self._transport.size

    @untraced
    def plan(self, mask: FlashMask, *, like: Plan | None = None, block_mask: Tensor | ArrayLike | None = None) -> Plan:
        """Return the plan for a sequence. It sends nothing. Make it once for each batch, and use it in every layer.

        Args:
            mask: The square `FlashMask` of the whole sequence, the same on every rank.
            like: A plan whose placement to keep, for a layer that has another mask over the same tokens.
            block_mask: The block mask that `attention` will get. The adaptive placement then balances the pairs that it
                keeps. Pass it to `attention` too.

        Returns:
            The `Plan`, which says which rank holds each token and which keys travel.

        Raises:
            ValueError: If the mask is not square, or ``like`` is for another number of tokens or ranks.

        Example:
            >>> cp = fm.parallel.ContextParallel()
            >>> plan = cp.plan(fm.masks.causal(4))
            >>> cp.plan(plan.mask.with_window(1), like=plan).positions(cp.rank).tolist()
            [0, 1, 2, 3]
        """
        return Plan(mask, self._strategy, like, block_mask=block_mask)

    @untraced
    def plan_varlen(
        self,
        cu_seqlens_q: Tensor | ArrayLike,
        cu_seqlens_k: Tensor | ArrayLike | None = None,
        *,
        causal: bool = False,
        window_size: Window | None = None,
        num_tokens: int | None = None,
        like: Plan | None = None,
    ) -> Plan:
        """Return the plan for packed sequences, with the meaning that `varlen_attention` gives these arguments.

        Args:
            cu_seqlens_q: ``[sequences + 1]``, the cumulative lengths of the queries, from 0.
            cu_seqlens_k: The same for the keys. By default they are the queries'.
            causal: Hide what lies above each sequence's own bottom-right diagonal.
            window_size: Also hide what lies outside ``(left, right)`` of that diagonal, or one number for both.
            num_tokens: The number of tokens, if there is padding after the last sequence.
            like: A plan whose placement to keep.

        Returns:
            The `Plan`.

        Raises:
            ValueError: If the queries and the keys end at different lengths, and ``num_tokens`` is not given.

        Example:
            >>> plan = fm.parallel.ContextParallel().plan_varlen([0, 2, 3], causal=True)
            >>> plan.mask.to_dense()[0, 0].astype(int).tolist()
            [[1, 0, 0], [1, 1, 0], [0, 0, 1]]
        """
        limit = MAX_TOKENS if num_tokens is None else check_int("num_tokens", num_tokens, maximum=MAX_TOKENS)
        if cu_seqlens_k is None:
            cu_seqlens_k = cu_seqlens_q
        query_bounds, key_bounds = checked_bounds(cu_seqlens_q, cu_seqlens_k, limit, limit)
        if num_tokens is None and query_bounds[-1] != key_bounds[-1]:
            raise ValueError(
                f"cu_seqlens_q and cu_seqlens_k must end at the same length, got {query_bounds[-1]} and "
                f"{key_bounds[-1]}; pad both to one length, and pass it as num_tokens"
            )
        length = int(query_bounds[-1]) if num_tokens is None else limit
        mask, global_positions = varlen_mask(
            query_bounds, key_bounds, length, length, check_bool("causal", causal), window_sides(window_size)
        )
        return Plan(mask, self._strategy, like, global_positions)

    @untraced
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
        fixed_seed_offset: Tensor | ArrayLike | None = None,
        rng_name: str = "",
        training: bool = True,
        softmax_scale: float | None = None,
        block_mask: Tensor | ArrayLike | None = None,
        alibi_slopes: Tensor | ArrayLike | None = None,
        alibi_mode: str = "linear",
        bias: Tensor | None = None,
        softcap: float | None = None,
        sink: Tensor | None = None,
        first_head: int = 0,
        kv_cache: str | None = None,
        cache_interval: int = 0,
        layer: int = 0,
        backend: str | None = None,
    ) -> Tensor | list[Tensor]:
        """Compute this rank's rows of what `flashmask_attention` gives for the whole sequence.

        Below, ``tokens`` counts this rank's tokens, and ``length`` those of the whole sequence.

        Args:
            query: This rank's shard, ``[batch, tokens, heads, dim]``, or packed as ``[tokens, heads, dim]``.
            key: ``[batch, tokens, kv heads, dim]``, or packed like the query.
            value: ``[batch, tokens, kv heads, value dim]``, or packed like the query.
            plan: The sequence's `Plan`, by which the three were sharded.
            dropout: The probability of dropping an attention weight while ``training``.
            return_softmax_lse: Also return the log-sum-exp: float32 ``[batch, heads, tokens]``, or
                ``[tokens, heads]`` for packed input. It has no gradient.
            return_seed_offset: Also return the int64 pair that, as ``fixed_seed_offset``, repeats this dropout.
            fixed_seed_offset: A seed and an offset for dropout, the same on every rank. By default the seed comes
                from the generator of the group's first rank, and sharing it waits for the device.
            rng_name: A named Paddle generator whose seed also shapes the dropout pattern.
            training: False turns dropout off.
            softmax_scale: The factor on ``q.k``. By default ``dim ** -0.5``.
            block_mask: int32 ``[batch, heads, ceil(length / 128), ceil(length / 128)]``; 0 hides a block.
            alibi_slopes: ``[heads]`` or ``[batch, heads]``. Adds ``-slope * distance from the diagonal``.
            alibi_mode: ``"sqrt"`` takes that distance's root.
            bias: Added to the scores. It broadcasts to ``[batch, heads, length, length]``. Its gradient is this rank's
                share, and the shares add up to the one-device gradient.
            softcap: Replace each scaled ``q.k`` by ``softcap * tanh(score / softcap)``, before bias and ALiBi.
            sink: ``[heads]`` logits that join the softmax's denominator. Their gradient is a share, like the bias's.
            first_head: Under tensor parallelism, the global number of this rank's first query head, for dropout.
            kv_cache: What to keep of other ranks' keys and values, so that backward need not fetch it again:
                None for nothing, ``"half"`` for the keys, or ``"full"`` for both.
            cache_interval: Apply ``kv_cache`` only in layers 0, ``cache_interval + 1``, twice that, and so on.
            layer: This layer's number, for ``cache_interval``.
            backend: The name of a backend, as in `flashmask_attention`. By default it follows the device.

        Returns:
            The output, ``[batch, tokens, heads, value dim]``, or packed like the query. If more was asked for, a list
            of the output, the LSE and the seed and offset, in that order.

        Raises:
            ValueError: If the shards don't fit the plan, or the ranks disagree on the plan, a shape or an option.

        Example:
            With a query and a key of zero, each output is the mean of the values that its row sees.

            >>> cp = fm.parallel.ContextParallel()
            >>> plan = cp.plan(fm.masks.causal(3))
            >>> value = cp.shard(paddle.to_tensor([1.0, 2.0, 3.0]).reshape([1, 3, 1, 1]), plan)
            >>> zeros = paddle.zeros_like(value)
            >>> cp.attention(zeros, zeros, value, plan).flatten().tolist()
            [1.0, 1.5, 2.0]
        """
        layout = PACKED if getattr(query, "ndim", None) == len(PACKED) else BATCHED
        with self._check_same_call("attention", self._known_signatures(plan)) as signature:
            self._check_plan(plan)
            check_bool("return_softmax_lse", return_softmax_lse)
            check_bool("return_seed_offset", return_seed_offset)
            operands, params = prepare(
                query,
                key,
                value,
                layout,
                partial(_mask_for_shards, plan, self.rank),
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
            kv_cache = _kv_cache_of_layer(kv_cache, cache_interval, layer)
            backends.check_name(backend)
            signature |= self._plan_signature(plan)
            signature |= _attention_signature(operands, params)
            signature["kv_cache"] = kv_cache
            signature["return_softmax_lse"] = return_softmax_lse
            signature["having a fixed_seed_offset"] = params.dropout is not None and fixed_seed_offset is not None

        if fixed_seed_offset is None:
            params = self._with_first_ranks_seed(params)
        schedule = rank_schedule(plan, self.rank)
        op = ContextParallelAttention(
            transport=self._transport,
            schedule=schedule,
            ulysses=UlyssesExchange(
                self._transport, schedule, heads=operands.query.shape[2], kv_heads=operands.key.shape[2]
            ),
            params=params,
            backend_name=backend,
            caches_keys=kv_cache in ("half", "full"),
            caches_values=kv_cache == "full",
            returns_lse=return_softmax_lse,
            check_backward=self._backward_check(),
        )
        out, lse = run(op, operands)
        return results(
            out,
            lse,
            layout,
            return_softmax_lse=return_softmax_lse,
            return_seed_offset=return_seed_offset,
            dropout=params.dropout,
        )

    @untraced
    def shard(self, tensor: Tensor | np.ndarray, plan: Plan, axis: int = 1) -> Tensor | np.ndarray:
        """Return this rank's tokens of a tensor that covers the whole sequence. It sends nothing.

        Args:
            tensor: A tensor or a NumPy array, with ``plan.num_tokens`` entries on ``axis``.
            plan: The sequence's `Plan`.
            axis: The axis of the tokens.

        Returns:
            A copy of the entries at ``plan.positions(rank)``, of the input's type. In backward, the input's gradient
            has zeros at other ranks' tokens.

        Raises:
            ValueError: If the axis does not have the plan's number of tokens.

        Example:
            On two ranks with the zigzag placement, this gives ``[[10, 13]]`` and ``[[11, 12]]``. On one rank:

            >>> cp = fm.parallel.ContextParallel(placement="zigzag")
            >>> cp.shard(np.array([[10, 11, 12, 13]]), cp.plan(fm.masks.causal(4))).tolist()
            [[10, 11, 12, 13]]
        """
        self._check_plan(plan)
        if not isinstance(tensor, (Tensor, np.ndarray)):
            raise TypeError(f"tensor must be a paddle.Tensor or a NumPy array, got {type(tensor).__name__}")
        axis = sharding.checked_axis(tensor, axis)
        sharding.check_length(tensor, axis, plan.num_tokens, "the plan's")
        layout = sharding.plan_layout(plan, self.rank)
        if isinstance(tensor, np.ndarray):
            return tensor.take(layout.own_positions.positions, axis)
        return sharding.shard(layout, tensor, axis)

    @untraced
    def gather(self, tensor: Tensor, plan: Plan, axis: int = 1) -> Tensor:
        """Join the ranks' shards into the tensor of the whole sequence, on every rank. This reverses `shard`.

        Args:
            tensor: This rank's shard, with its own tokens on ``axis``.
            plan: The `Plan` by which it was sharded.
            axis: The axis of the tokens.

        Returns:
            A tensor with ``plan.num_tokens`` entries on ``axis``, in the order of the sequence. In backward, the shard
            gets this rank's slice of the gradient.

        Raises:
            ValueError: If the shard does not fit the plan, or the ranks disagree on the plan, the shape or the dtype.

        Example:
            >>> cp = fm.parallel.ContextParallel()
            >>> plan = cp.plan(fm.masks.causal(3))
            >>> cp.gather(cp.shard(paddle.to_tensor([[7, 8, 9]]), plan), plan).tolist()
            [[7, 8, 9]]
        """
        with self._check_same_call("gather", self._known_signatures(plan)) as signature:
            self._check_plan(plan)
            sharding.check_sendable(tensor)
            axis = sharding.checked_axis(tensor, axis)
            sharding.check_length(tensor, axis, plan._shard_sizes[self.rank], f"rank {self.rank}'s")
            signature |= self._plan_signature(plan)
            signature |= sharding.tensor_signature(tensor, axis)
        return sharding.gather(self._transport, sharding.plan_layout(plan, self.rank), tensor, axis)

    @untraced
    def split_forward_gather_backward(
        self, tensor: Tensor, axis: int = 1, *, sizes: Tensor | ArrayLike | None = None
    ) -> Tensor:
        """Return this rank's contiguous part of a tensor. Backward gathers the full gradient. It needs no plan.

        Args:
            tensor: The full tensor, of the same shape on every rank.
            axis: The axis to split.
            sizes: ``[ranks]``, the size of each rank's part. By default they are those of `split_sizes`.

        Returns:
            A copy of this rank's ``sizes[rank]`` entries on ``axis``.

        Raises:
            ValueError: If the sizes don't add up to the axis, or the ranks disagree on them, the shape or the dtype.

        Example:
            On two ranks, this gives ``[[1, 2]]`` and ``[[3]]``. On one rank:

            >>> fm.parallel.ContextParallel().split_forward_gather_backward(paddle.to_tensor([[1, 2, 3]])).tolist()
            [[1, 2, 3]]
        """
        with self._check_same_call("split_forward_gather_backward", known={}) as signature:
            sharding.check_sendable(tensor)
            axis = sharding.checked_axis(tensor, axis)
            if sizes is None:
                sizes = split_sizes(tensor.shape[axis], self.world_size)
            shard_sizes = sharding.checked_sizes(sizes, self.world_size)
            sharding.check_length(tensor, axis, sum(shard_sizes), "the sizes'")
            signature |= sharding.tensor_signature(tensor, axis)
            signature["sizes"] = shard_sizes
            signature["needing gradients"] = paddle.is_grad_enabled() and not tensor.stop_gradient
        layout = sharding.contiguous_layout(shard_sizes, self.rank)
        return sharding.split(self._transport, layout, tensor, axis, self._backward_check())

    @untraced
    def gather_forward_split_backward(
        self, tensor: Tensor, axis: int = 1, *, sizes: Tensor | ArrayLike | None = None
    ) -> Tensor:
        """Join the ranks' parts end to end, on every rank. Backward keeps this rank's slice. It needs no plan.

        Args:
            tensor: This rank's part. The ranks' parts may differ in size only on ``axis``.
            axis: The axis to join.
            sizes: ``[ranks]``, the size of each rank's part. By default the ranks tell each other, in one more message.

        Returns:
            A tensor with ``sum(sizes)`` entries on ``axis``.

        Raises:
            ValueError: If this part does not have its size, or the ranks disagree on the sizes, the shape or the dtype.

        Example:
            On two ranks, ``[[1, 2]]`` and ``[[3]]`` give ``[[1, 2, 3]]``. On one rank:

            >>> fm.parallel.ContextParallel().gather_forward_split_backward(paddle.to_tensor([[1, 2]])).tolist()
            [[1, 2]]
        """
        with self._check_same_call("gather_forward_split_backward", known={}) as signature:
            sharding.check_sendable(tensor)
            axis = sharding.checked_axis(tensor, axis)
            shard_sizes = None
            if sizes is not None:
                shard_sizes = sharding.checked_sizes(sizes, self.world_size)
                sharding.check_length(tensor, axis, shard_sizes[self.rank], f"rank {self.rank}'s")
            signature |= sharding.tensor_signature(tensor, axis)
            signature["sizes"] = shard_sizes
        if shard_sizes is None:
            shard_sizes = self._transport.gather_integers([tensor.shape[axis]])[:, 0].tolist()
        return sharding.gather(self._transport, sharding.contiguous_layout(shard_sizes, self.rank), tensor, axis)

    @untraced
    def mean_loss(
        self, token_losses: Tensor, valid: Tensor | None = None, *, grad_reduction: str | None = None
    ) -> Tensor:
        """Return the mean loss over the valid tokens of all ranks.

        Args:
            token_losses: This rank's losses, a float tensor of any shape.
            valid: Booleans of that shape, such as ``labels != -100``. By default every token counts.
            grad_reduction: How the caller combines the ranks' parameter gradients: ``"mean"``, as
                ``paddle.DataParallel`` does, or ``"sum"``. Either then gives the one-device gradient. By default it
                is ``"sum"`` on the ranks of fleet's sep group, over which fleet sums, and ``"mean"`` otherwise.

        Returns:
            A float32 scalar, the same on every rank. It is 0 if no rank has a valid token. Each valid token's loss
            gets the gradient ``1 / count`` under ``"sum"``, and ``ranks / count`` under ``"mean"``.

        Raises:
            ValueError: If ``valid`` has another shape or device, or the ranks disagree on ``grad_reduction``.

        Example:
            >>> losses = paddle.to_tensor([1.0, 2.0, 9.0])
            >>> float(fm.parallel.ContextParallel().mean_loss(losses, paddle.to_tensor([True, True, False])))
            1.5
        """
        if grad_reduction is None:
            grad_reduction = "sum" if is_fleets_sep_group(self._group) else "mean"
        with self._check_same_call("mean_loss", self._known_losses) as signature:
            signature["grad_reduction"] = check_choice("grad_reduction", grad_reduction, ("mean", "sum"))
            check_losses(token_losses, valid)
        gradient_factor = self.world_size if grad_reduction == "mean" else 1
        return mean_over_ranks(self._transport, token_losses, valid, gradient_factor)

    def _check_same_call(self, method: str, known: KnownSignatures) -> AbstractContextManager[CallSignature]:
        """Return the context for a method's checks. At its end, ranks compare a signature that is not yet ``known``."""
        return self._log.check_same_call(self._transport, method, known)

    def _backward_check(self) -> Callable[[], None]:
        """Return the check with which the backward pass of the latest call must start."""
        return partial(self._log.check_same_backward, self._transport, self._log.latest_call)

    def _known_signatures(self, plan: object) -> KnownSignatures:
        """Return the calls that the ranks have already compared under this plan. What is not a plan has none."""
        return self._known_by_plan.setdefault(plan, {}) if isinstance(plan, Plan) else {}

    def _plan_signature(self, plan: Plan) -> CallSignature:
        """Return what the ranks must agree on to follow a plan together."""
        return plan._signature | {"having an overlap_group": self._has_overlap_group}

    def _check_plan(self, plan: object) -> None:
        if not isinstance(plan, Plan):
            raise TypeError(f"plan must be a Plan, as ContextParallel.plan(mask) gives, got {type(plan).__name__}")
        if plan.world_size != self.world_size:
            raise ValueError(f"plan must be for this group's {self.world_size} ranks, got one for {plan.world_size}")

    def _with_first_ranks_seed(self, params: AttentionParams) -> AttentionParams:
        """Return the parameters with the dropout seed that rank 0 drew, so that all ranks use one pattern.

        Every rank has drawn a seed, so each generator moves as it would on one device, and recompute restores it.
        """
        if params.dropout is None:
            return params
        seeds = self._transport.gather_integers([params.dropout.seed])[:, 0]
        return params._replace(dropout=params.dropout._replace(seed=int(seeds[0])))


def _mask_for_shards(plan: Plan, rank: int, sizes: Sizes) -> tuple[FlashMask, Positions]:
    """Return the whole sequence's mask and positions, after checking that the query and key are this rank's shards."""
    shard_size = plan._shard_sizes[rank]
    if sizes.queries != shard_size or sizes.keys != shard_size:
        raise ValueError(
            f"query and key must be rank {rank}'s {shard_size} of the plan's {plan.num_tokens} tokens, "
            f"as shard gives them; got {sizes.queries} and {sizes.keys}"
        )
    return plan.mask, plan._global_positions


def _kv_cache_of_layer(kv_cache: str | None, cache_interval: int, layer: int) -> str | None:
    """Return the checked ``kv_cache`` for layers 0, ``cache_interval + 1`` and so on, and None for the others."""
    kv_cache = check_choice("kv_cache", kv_cache, (None, "half", "full"))
    layer = check_int("layer", layer)
    period = check_int("cache_interval", cache_interval) + 1
    return kv_cache if layer % period == 0 else None


def _attention_signature(operands: Operands, params: AttentionParams) -> CallSignature:
    """Return the shapes and options of an attention call that all ranks must agree on. Tensors' values are left out."""
    alibi_mode = "sqrt" if params.alibi_sqrt else "linear"
    return {
        "the batch size": operands.query.shape[0],
        "the query's heads and dim": list(operands.query.shape[2:]),
        "the value's heads and dim": list(operands.value.shape[2:]),
        "the dtype": operands.query.dtype,
        "softmax_scale": params.scale,
        "softcap": params.softcap,
        "dropout": None if params.dropout is None else params.dropout.probability,
        "first_head": params.first_head,
        "ALiBi": None if params.alibi_slopes is None else alibi_mode,
        "having a bias": operands.bias is not None,
        "having a block_mask": params.block_mask is not None,
        "having a sink": operands.sink is not None,
        "needing gradients": needs_gradients(operands),
    }
