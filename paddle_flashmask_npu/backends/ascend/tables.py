"""A plan's lists of integers on the device. They go up together, in one copy that doesn't hold the host."""

from collections.abc import Hashable, Iterator

import numpy as np
from paddle import Tensor

from ..._core.arrays import Ints, ceil_div, concat_ranges
from ..._core.paddle_compat import Place, queue_upload
from ..._core.tensors import device_name
from . import aclnn, movement, operator
from .movement import Tokens
from .planning import CallPlan, DenseCall, PackedCall
from .views import View

_ALIGNMENT = 128
"""Each table starts at a multiple of this many entries, so that it is aligned as a tensor of its own would be."""

NamedArrays = Iterator[tuple[str, Ints]]


def has_statistics_by_token(plan: CallPlan) -> bool:
    """Return whether the plan's variable-length calls keep their statistics in the order of their tokens."""
    return not plan.options.alibi and aclnn.has(*operator.PACKED_BY_TOKEN)


def tables_of(plan: CallPlan, place: Place) -> "Tables":
    """Return the plan's tables. The plan keeps them for each stream, since only its own stream is after the upload."""
    return plan.derived(("tables", device_name(place), aclnn.current_stream(place)), lambda: Tables(plan, place))


class Tables:
    """Arrays by their name and, for those of one call, the call's number. The functions below list them."""

    def __init__(self, plan: CallPlan, place: Place) -> None:
        arrays: dict[Hashable, Ints] = {(name, None): array for name, array in _plan_arrays(plan)}
        for number, call in enumerate(plan.calls):
            named = _packed_arrays(call, plan) if isinstance(call, PackedCall) else _dense_arrays(call, plan)
            arrays.update(((name, number), array) for name, array in named)

        offsets = np.cumsum([0, *(ceil_div(array.size, _ALIGNMENT) * _ALIGNMENT for array in arrays.values())])
        joined = np.zeros(offsets[-1], np.int32)
        for array, offset in zip(arrays.values(), offsets, strict=False):
            joined[offset : offset + array.size] = array.reshape(-1)
        uploaded = View.of(queue_upload(joined, place))

        self._views: dict[Hashable, View] = {}
        self._firsts: dict[Hashable, int] = {}
        for (key, array), offset in zip(arrays.items(), offsets.tolist(), strict=False):
            self._views[key] = uploaded.narrow(0, offset, array.size).reshape(array.shape)
            if array.ndim == 1 and int(array[-1]) - int(array[0]) == len(array) - 1 and (np.diff(array) == 1).all():
                self._firsts[key] = int(array[0])

    def has(self, name: str, call: int | None = None) -> bool:
        return (name, call) in self._views

    def view(self, name: str, call: int | None = None) -> View:
        return self._views[name, call]

    def tensor(self, name: str, call: int | None = None) -> Tensor:
        """Return a copy of a table, for Paddle's kernels, which take no view."""
        return movement.copy(self.view(name, call))

    def tokens(self, name: str, call: int | None = None) -> Tokens:
        return Tokens(positions=self.view(name, call), first=self._firsts.get((name, call)))


def _plan_arrays(plan: CallPlan) -> NamedArrays:
    """Yield the tables that belong to no one call."""
    if plan.column_order is not None:
        yield "to sorted", plan.column_order
        yield "from sorted", plan.column_order.argsort()
    if plan.runs_in_place and not has_statistics_by_token(plan):
        yield from _in_place_lse_orders(plan)
    if not plan.dense_calls:
        return

    yield "counting", np.arange(max(max(call.height, call.tile) for call in plan.dense_calls))
    if plan.options.alibi or plan.options.bias:
        yield "diagonal", plan.diagonal
        yield "column positions", plan.columns
    if plan.runs is not None:
        # Each plane ends in an extra column that no row sees, for padding columns to look up.
        starts, ends = (np.pad(bounds, [(0, 0), (0, 0), (0, 1)]).reshape(len(bounds), -1) for bounds in plan.runs)
        yield "starts", starts
        yield "ends", ends
    if plan.patterns is not None:
        yield "bit of a word", (np.uint32(1) << np.arange(32, dtype=np.uint32)).view(np.int32)
        if plan.patterns.kept_bytes:
            yield "hidden bits", plan.patterns.hidden_bits.view(np.int32)


def _in_place_lse_orders(plan: CallPlan) -> NamedArrays:
    """Yield the two ways between the caller's flat LSE and the statistics of all tokens, for a plan that runs in place.

    The rows between two sequences count as a sequence here, so that every row has a place among the statistics.
    """
    num_queries = len(plan.diagonal)
    edges = [np.arange(plan.planes + 1) * num_queries]
    for call in plan.packed_calls:
        edges += call.row_ranges
    bounds = np.unique(np.concatenate(edges))
    lse_positions = _lse_positions(bounds[:-1], np.diff(bounds), num_queries, plan.heads_in_plane)
    statistics_positions = np.empty_like(lse_positions)
    statistics_positions[lse_positions] = np.arange(len(lse_positions))
    yield "lse positions", lse_positions
    yield "statistics positions", statistics_positions


def _packed_arrays(call: PackedCall, plan: CallPlan) -> NamedArrays:
    """Yield the tables of a variable-length call. A plan that runs in place reads slices, and needs no token lists."""
    pieces = call.pieces
    num_queries = len(plan.diagonal)
    heads = plan.heads_in_plane
    yield "planes", pieces.top // num_queries
    if plan.runs_in_place:
        return

    real_heights = pieces.height - pieces.padding_rows
    row_in_sequence = concat_ranges(0, pieces.height)
    is_real = row_in_sequence < real_heights.repeat(pieces.height)
    # A row that pads a sequence repeats the sequence's last.
    rows = pieces.top.repeat(pieces.height) + np.minimum(row_in_sequence, real_heights.repeat(pieces.height) - 1)
    yield "rows", rows
    yield "columns", concat_ranges(pieces.left, pieces.width)
    if not is_real.all():
        yield "real rows in call", np.flatnonzero(is_real)
        yield "real rows", rows[is_real]
    if has_statistics_by_token(plan):
        return

    stored_at = _statistics_order(pieces.height, heads)
    yield "statistics positions", stored_at[is_real].reshape(-1)
    lse_positions = _lse_positions(pieces.top, pieces.height, num_queries, heads)
    lse_positions[stored_at[~is_real]] = plan.planes * heads * num_queries  # Padding reads a spare entry at the end.
    yield "lse positions", lse_positions


def _dense_arrays(call: DenseCall, plan: CallPlan) -> NamedArrays:
    """Yield the tables of a dense call. Its lists of tokens are too long to keep, so the device computes them."""
    yield "plane", call.plane[:, None]
    yield "top", call.top[:, None]
    yield "tile starts", call.tiles[..., None] * call.tile
    if plan.patterns is not None and plan.patterns.kept_bytes:
        yield "pattern numbers", pattern_numbers(call, plan).reshape(-1)


def pattern_numbers(call: DenseCall, plan: CallPlan) -> Ints:
    """Return the number of each tile's pattern, ``[strips, rows of tiles, tiles]``."""
    assert plan.patterns is not None
    tile_rows = call.top[:, None] // call.tile + np.arange(ceil_div(call.height, call.tile))
    return plan.patterns.numbers(call.plane[:, None, None], tile_rows[:, :, None], call.tiles[:, None, :])


def _lse_positions(tops: Ints, heights: Ints, num_queries: int, heads: int) -> Ints:
    """Return where each of the statistics of these sequences lies in a flat ``[planes, heads, queries]`` LSE.

    Sequences of two tokens and three, in one plane with two heads, give ``[0, 1, 5, 6, 2, 3, 4, 7, 8, 9]``.
    """
    plane, top_in_plane = np.divmod(tops, num_queries)
    origins = (plane[:, None] * heads + np.arange(heads)) * num_queries + top_in_plane[:, None]
    return concat_ranges(origins.reshape(-1), heights.repeat(heads))


def _statistics_order(lengths: Ints, heads: int) -> Ints:
    """Return where each of ``[tokens, heads]`` lies in statistics that are each sequence's ``[heads, length]``.

    Two heads, over sequences of two tokens and three::

        token     0  1    2  3  4
        head 0    0  1    4  5  6
        head 1    2  3    7  8  9
    """
    sequence_origins = (lengths.cumsum() - lengths) * heads
    in_head_0 = concat_ranges(sequence_origins, lengths).astype(np.int32)
    head_strides = lengths.astype(np.int32).repeat(lengths)
    return in_head_0[:, None] + head_strides[:, None] * np.arange(heads, dtype=np.int32)
