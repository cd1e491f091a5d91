"""`Plan`, which says where each token lives and how keys reach the queries that see them."""

import hashlib
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from ..._core.arrays import Ints, ceil_div
from ..._core.checks import check_int, host_array
from ..._core.untraced import untraced
from ...masks import FlashMask
from ...masks.flashmask import column_runs
from ...masks.immutable import Immutable
from ...masks.positions import Positions, whole_positions
from .needs import Needs
from .placements import PLACEMENTS
from .plotting import plot_plan
from .steps import Routing, make_routing
from .strategy import Strategy, checked_strategy
from .workload import BLOCK, row_work

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Plan(Immutable):
    """Which rank holds each token of one sequence, and which keys travel between the ranks.

    A plan is plain data, the same on every rank, and it can be pickled. Get one from `make_plan`,
    `ContextParallel.plan` or `ContextParallel.plan_varlen`.

    Attributes:
        mask: The `FlashMask` of the whole sequence.

    Example:
        >>> plan = fm.parallel.make_plan(fm.masks.causal(8), 2, "ring")
        >>> plan
        Plan(8 tokens on 2 ranks, ring, zigzag placement, steps 1, load 1.000,
             6 key/value tokens sent = 75.0% of a plain ring)
    """

    __module__ = "paddle_flashmask_npu.parallel"  # So that a pickle names the public module.

    mask: FlashMask
    _global_positions: Positions
    """Each row's and column's position and each row's diagonal, for ALiBi, dropout and block masks."""
    _strategy: Strategy
    _rank_of_token: Ints
    _shard_sizes: list[int]
    """The number of tokens on each rank."""
    _needs: Needs
    _routing: Routing
    _block_mask: Ints | None
    """The blocks whose pairs count as work. It has no effect on which keys travel."""

    def __init__(
        self,
        mask: FlashMask,
        strategy: Strategy,
        like: "Plan | None" = None,
        global_positions: Positions | None = None,
        block_mask: ArrayLike | None = None,
    ) -> None:
        _check_mask(mask)
        kept = None if block_mask is None else _checked_block_mask(block_mask, mask)
        if like is None:
            rank_of_token = PLACEMENTS[strategy.placement](mask, strategy.world_size, strategy.ulysses_degree, kept)
        else:
            _check_like(like, mask, strategy)
            rank_of_token = like._rank_of_token
            strategy = strategy._replace(placement=like._strategy.placement)
        self._fill(mask, strategy, rank_of_token, global_positions or whole_positions(mask), kept)

    def _fill(
        self,
        mask: FlashMask,
        strategy: Strategy,
        rank_of_token: Ints,
        global_positions: Positions,
        block_mask: Ints | None,
    ) -> None:
        """Work out the steps for a given placement, and set every field."""
        shard_sizes = np.bincount(rank_of_token, minlength=strategy.world_size)
        group_sizes = shard_sizes.reshape(-1, strategy.ulysses_degree).sum(axis=1)
        needs = Needs(mask, rank_of_token // strategy.ulysses_degree, len(group_sizes))
        self.__dict__.update(
            mask=mask,
            _global_positions=global_positions,
            _strategy=strategy,
            _rank_of_token=rank_of_token,
            _needs=needs,
            _routing=make_routing(strategy, needs, group_sizes),
            _shard_sizes=shard_sizes.tolist(),
            _block_mask=block_mask,
        )

    @property
    def world_size(self) -> int:
        """The number of ranks that share the sequence.

        Example:
            >>> fm.parallel.make_plan(fm.masks.causal(8), 2).world_size
            2
        """
        return self._strategy.world_size

    @property
    def num_tokens(self) -> int:
        """The number of tokens in the whole sequence.

        Example:
            >>> fm.parallel.make_plan(fm.masks.causal(8), 2).num_tokens
            8
        """
        return len(self._rank_of_token)

    @untraced
    def positions(self, rank: int) -> Ints:
        """Return the positions in the whole sequence of the tokens that a rank holds.

        Args:
            rank: A rank's number within the group, from 0 to ``world_size - 1``.

        Returns:
            An int64 array ``[the rank's tokens]``, in ascending order.

        Example:
            >>> plan = fm.parallel.make_plan(fm.masks.causal(7), 2, placement="zigzag")
            >>> plan.positions(0).tolist(), plan.positions(1).tolist()
            ([0, 1, 6], [2, 3, 4, 5])
        """
        rank = check_int("rank", rank, maximum=self.world_size - 1)
        return np.flatnonzero(self._rank_of_token == rank)

    @cached_property
    def load(self) -> float:
        """The busiest rank's visible (query, key) pairs, divided by the mean over all ranks. 1.0 is a perfect balance.

        The ranks of a Ulysses group count as sharing its pairs evenly.

        Example:
            >>> fm.parallel.make_plan(fm.masks.causal(4), 2, placement="contiguous").load  # 3 and 7 pairs.
            1.4
        """
        group_of_token = self._rank_of_token // self._strategy.ulysses_degree
        work = row_work(self.mask, self._block_mask)
        group_work = np.bincount(group_of_token, work, minlength=self._strategy.num_ulysses_groups)
        return float(group_work.max() / group_work.mean()) if group_work.any() else 1.0

    @cached_property
    def kv_tokens_sent(self) -> int:
        """The number of key/value tokens that all ranks together send in one forward pass.

        Under Ulysses, sending half of a token's heads counts as half a token.

        Example:
            >>> fm.parallel.make_plan(fm.masks.causal(8), 2, placement="contiguous").kv_tokens_sent
            4
            >>> fm.parallel.make_plan(fm.masks.causal_document([4, 4]), 2).kv_tokens_sent
            0
        """
        ulysses_degree = self._strategy.ulysses_degree
        within_groups = self.num_tokens * (ulysses_degree - 1)
        if not self._strategy.gather_kv:
            within_groups //= ulysses_degree  # An all-to-all sends each other member only its share of the heads.
        return within_groups + self._routing.keys_sent

    def plot(self, path: str | PathLike[str] | None = None, *, ax: "Axes | None" = None) -> "Axes":
        """Draw the tokens that each rank holds, and the keys that it needs from other ranks. This needs matplotlib.

        Args:
            path: A file to save the picture in, or None.
            ax: The matplotlib axes to draw on. By default it makes a new figure.

        Returns:
            The axes, which hold an image with one line for each rank.

        Example:
            >>> ax = fm.parallel.make_plan(fm.masks.causal(8), 2).plot("plan.png")
            >>> ax.images[0].get_array().shape  # Ranks, tokens and colours.
            (2, 8, 3)
        """
        return plot_plan(self._rank_of_token, self._strategy, self._needs, path, ax)

    def __repr__(self) -> str:
        strategy = self._strategy
        algorithm = strategy.algorithm
        if 1 < strategy.ulysses_degree < self.world_size:
            algorithm += f" over Ulysses groups of {strategy.ulysses_degree}"
        plain_ring = max(self.num_tokens * (self.world_size - 1), 1)
        return (
            f"Plan({self.num_tokens} tokens on {self.world_size} ranks, {algorithm}, "
            f"{strategy.placement} placement, steps {self._routing.num_steps}, load {self.load:.3f}, "
            f"{self.kv_tokens_sent} key/value tokens sent = {self.kv_tokens_sent / plain_ring:.1%} of a plain ring)"
        )

    def __getstate__(self) -> dict[str, Any]:
        """Return the stored form, which holds only public types. The steps are worked out again on loading."""
        return {
            "mask": self.mask,
            "strategy": self._strategy._asdict(),
            "rank_of_token": self._rank_of_token,
            "diagonal": self._global_positions.diagonal,
            "block_mask": self._block_mask,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_ranks" in state:  # Version 0.1.0 stored its private fields.
            state = {
                "mask": state["mask"],
                "strategy": state["_strategy"]._asdict(),
                "rank_of_token": state["_ranks"],
                "diagonal": state["_coordinates"].diagonal,
            }
        tokens = np.arange(len(state["rank_of_token"]))
        global_positions = Positions(rows=tokens, columns=tokens, diagonal=state["diagonal"])
        strategy = Strategy(**state["strategy"])
        self._fill(state["mask"], strategy, state["rank_of_token"], global_positions, state.get("block_mask"))

    @cached_property
    def _signature(self) -> dict[str, object]:
        """What ranks compare to know that they have the same plan."""
        mask_digest = _digest(*column_runs(self.mask), self._global_positions.diagonal)
        return self._strategy._asdict() | {
            "the mask": f"{self.mask} #{mask_digest}",
            "the tokens' ranks": f"#{_digest(self._rank_of_token)}",
        }


@untraced
def make_plan(
    mask: FlashMask,
    world_size: int,
    algorithm: str = "adaptive",
    *,
    placement: str | None = None,
    ulysses_degree: int = 1,
    inner_ring_size: int | None = None,
    gather_kv: bool = False,
    like: Plan | None = None,
    block_mask: ArrayLike | None = None,
) -> Plan:
    """Return the plan that a `ContextParallel` with these options would make. It needs no process group and no Paddle.

    Args:
        mask: The square `FlashMask` of the whole sequence.
        world_size: The number of ranks, up to 4096.
        algorithm: ``"adaptive"``, ``"ring"``, ``"allgather"`` or ``"ulysses"``.
        placement: ``"contiguous"``, ``"zigzag"``, ``"zigzag_document"``, ``"adaptive"``, or None for the default.
        ulysses_degree: With ``"ring"`` or ``"adaptive"``, the number of consecutive ranks in a Ulysses group.
        inner_ring_size: With ``"ring"``, the number of consecutive ranks, or Ulysses groups, in an inner ring.
        gather_kv: With ``"ulysses"``, whether to all-gather keys and values in place of their all-to-all.
        like: A plan whose placement to keep, for a layer that has another mask over the same tokens.
        block_mask: The ``[batch, heads, ceil(tokens / 128), ceil(tokens / 128)]`` block mask that attention will get.
            The adaptive placement then balances the pairs that it keeps. Pass it to attention too.

    Returns:
        The `Plan`.

    Raises:
        ValueError: If the mask is not square, or an option does not go with the algorithm or the number of ranks.

    Example:
        >>> plan = fm.parallel.make_plan(fm.masks.causal_document([1, 1, 4]), 2)
        >>> plan.positions(0).tolist(), plan.positions(1).tolist(), plan.load
        ([0, 1, 5], [2, 3, 4], 1.0)
    """
    strategy = checked_strategy(
        world_size,
        algorithm,
        placement=placement,
        ulysses_degree=ulysses_degree,
        inner_ring_size=inner_ring_size,
        gather_kv=gather_kv,
    )
    return Plan(mask, strategy, like, block_mask=block_mask)


def _check_mask(mask: object) -> None:
    if not isinstance(mask, FlashMask):
        raise TypeError(
            f"mask must be a FlashMask, got {type(mask).__name__}; "
            "make one with FlashMask(startend_row_indices, causal=...)"
        )
    if mask.num_queries != mask.num_keys or not mask.num_keys:
        raise ValueError(
            "mask must be square, with at least one token, for context parallelism; "
            f"got {mask.num_queries} queries and {mask.num_keys} keys"
        )


def _checked_block_mask(block_mask: ArrayLike, mask: FlashMask) -> Ints:
    """Return a boolean copy of a block mask, after checking that it fits the mask."""
    array = host_array("block_mask", block_mask)
    blocks = ceil_div(mask.num_keys, BLOCK)
    has_blocks = array.ndim == 4 and array.shape[2:] == (blocks, blocks) and array.size > 0
    if not has_blocks or len({1, array.shape[0], mask.shape[0]}) > 2:
        raise ValueError(
            f"block_mask must be [batch or 1, heads, {blocks}, {blocks}] for a mask of shape {list(mask.shape)}, "
            f"got shape {list(array.shape)}"
        )
    return array != 0


def _check_like(like: object, mask: FlashMask, strategy: Strategy) -> None:
    """Raise unless ``like`` is a plan for as many tokens as the mask has, on as many ranks as the strategy has."""
    if not isinstance(like, Plan):
        raise TypeError(f"like must be a Plan or None, got {type(like).__name__}")
    if like.num_tokens != mask.num_keys or like.world_size != strategy.world_size:
        raise ValueError(
            f"like must be a plan of {mask.num_keys} tokens on {strategy.world_size} ranks, "
            f"got one of {like.num_tokens} on {like.world_size}"
        )


def _digest(*arrays: Ints) -> str:
    """Return a short hash of the arrays' contents."""
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:12]
