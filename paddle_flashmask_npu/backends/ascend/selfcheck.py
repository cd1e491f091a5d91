"""The kinds of operator call, and for each a tiny attention that shows whether a device computes it rightly."""

from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ..._core.paddle_compat import DType, Place
from ..._core.tensors import FLOAT_DTYPES
from ...masks import FlashMask, families
from ...masks.flashmask import from_runs
from ...masks.positions import Positions
from .. import portable
from .. import selfcheck as driver
from ..contract import AttentionParams, Gradients
from ..dropout import Dropout
from ..nsa_contract import Selection, key_ranges
from ..portable import nsa as portable_nsa
from ..selfcheck import Check, Passes
from . import aclnn, operator, passes
from .folding import takes_dims_unpadded
from .nsa_call import DIM, NSA, VALUE_DIM, NsaCall
from .planning import CallPlan, SparseMode
from .size_checks import size_checks

_BATCH = 2
_HEADS = 4
_DIM = 64
_DROP_PROBABILITY = 0.25


class Feature(Enum):
    """What sets a call apart from the plainest one in its mode. Each value is the feature's name in a message."""

    BIAS = "a bias"
    DROPOUT = "dropout"
    LINEAR_ALIBI = "ALiBi"
    SQRT_ALIBI = "square-root ALiBi"
    SQUARES = "square sequences"
    PATTERNS = "patterns of tiles"
    UNEQUAL_DIMS = "dims of 192 and 128"


class CallKind(NamedTuple):
    """A way of calling the attention operator that is checked on its own."""

    mode: SparseMode | None
    """None stands for gathering the tokens of several calls, and merging their results."""
    feature: Feature | None
    dtype: DType

    @property
    def name(self) -> str:
        """The kind's name in a message, such as "Ascend's band call with ALiBi in bfloat16"."""
        call = "merging of calls" if self.mode is None else f"{self.mode.label} call"
        feature = "" if self.feature is None else f" with {self.feature.value}"
        return f"Ascend's {call}{feature} in {FLOAT_DTYPES[self.dtype]}"


class NsaKind(NamedTuple):
    """A way of calling the NSA operator. CANN has different kernels for different counts and sizes of blocks."""

    causal: bool
    block_count: int
    block_size: int
    dtype: DType

    @property
    def name(self) -> str:
        """The kind's name in a message, such as "Ascend's causal NSA call on 2 blocks of 64 in float16"."""
        direction = "causal" if self.causal else "two-way"
        blocks = f"{self.block_count} blocks of {self.block_size}"
        return f"Ascend's {direction} NSA call on {blocks} in {FLOAT_DTYPES[self.dtype]}"


def checks(place: Place) -> Iterator[Check]:
    """Yield a check for each kind of call that this CANN has, and then those of large calls."""
    for kind in every_kind():
        yield attention_check(kind, place)
    yield from nsa_checks(place)
    yield from size_checks(place)


# The attention operator


def kinds_in(plan: CallPlan, params: AttentionParams, dtype: DType, dims: tuple[int, int]) -> Iterator[CallKind]:
    """Yield the kinds of call that running this plan relies on. ``dims`` are those of the key and the value."""
    alibi = None
    if params.alibi_slopes is not None:
        alibi = Feature.SQRT_ALIBI if params.alibi_sqrt else Feature.LINEAR_ALIBI
    for mode in sorted({call.mode for call in plan.calls}):
        # A dense call takes its ALiBi as a bias.
        has_bias = mode is SparseMode.DENSE and (alibi is not None or params.bias is not None)
        yield CallKind(mode=mode, feature=Feature.BIAS if has_bias else alibi, dtype=dtype)
        if params.dropout is not None:
            yield CallKind(mode=mode, feature=Feature.DROPOUT, dtype=dtype)
        if takes_dims_unpadded(*dims):
            yield CallKind(mode=mode, feature=Feature.UNEQUAL_DIMS, dtype=dtype)
    if any(call.forward_mode is not call.mode for call in plan.calls):
        yield CallKind(mode=SparseMode.CAUSAL, feature=Feature.SQUARES, dtype=dtype)
    if plan.patterns is not None:
        yield CallKind(mode=SparseMode.DENSE, feature=Feature.PATTERNS, dtype=dtype)
    if not plan.runs_in_place:
        yield CallKind(mode=None, feature=None, dtype=dtype)


def every_kind() -> Iterator[CallKind]:
    """Yield every kind of attention call that a plan can make with this CANN."""
    for dtype in FLOAT_DTYPES:
        for mode in SparseMode:
            for feature in _features_of(mode):
                yield CallKind(mode=mode, feature=feature, dtype=dtype)
        yield CallKind(mode=None, feature=None, dtype=dtype)


def _features_of(mode: SparseMode) -> list[Feature | None]:
    """Return the features that a call in this mode can have with this CANN, beginning with None for a plain call."""
    features: list[Feature | None] = [None]
    if mode is SparseMode.DENSE:
        features += [Feature.BIAS, Feature.PATTERNS]
    # ALiBi needs squares, and a causal square is always planned from the bottom right.
    elif mode is not SparseMode.TOP_LEFT_CAUSAL and aclnn.has(*operator.PACKED_WITH_ALIBI):
        features += [Feature.LINEAR_ALIBI, Feature.SQRT_ALIBI]
    if mode is SparseMode.CAUSAL:
        features.append(Feature.SQUARES)
    if takes_dims_unpadded(*operator.UNEQUAL_DIMS):
        features.append(Feature.UNEQUAL_DIMS)
    if aclnn.has(operator.DROPOUT):
        features.append(Feature.DROPOUT)
    return features


def attention_check(kind: CallKind, place: Place) -> Check:
    """Return the check of one kind of attention call on a device."""
    return Check(name=kind.name, mismatch=partial(_attention_mismatch, kind, place))


def _attention_mismatch(kind: CallKind, place: Place) -> str | None:
    """Run a tiny call of this kind, forward and backward. Return what was wrong with its results, or None."""
    params = params_for(kind, place)
    if kind.feature is Feature.DROPOUT:
        return _dropout_mismatch(params, kind.dtype, place)
    dim, value_dim = dims_for(kind)

    def mismatch_with(backward: Callable[..., Gradients]) -> str | None:
        unchecked = Passes(forward=passes.forward, backward=backward)
        return driver.mismatch(
            unchecked, params, kind.dtype, place, batch=_BATCH, heads=_HEADS, dim=dim, value_dim=value_dim
        )

    problem = mismatch_with(passes.backward)
    if problem is None and kind.feature in (None, Feature.SQUARES) and kind.mode not in (None, SparseMode.DENSE):
        return mismatch_with(_backward_from_own_statistics)
    return problem


def _backward_from_own_statistics(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor, params: AttentionParams
) -> Gradients:
    """Return the gradients as a call that asks for no LSE gets them."""
    result = passes.forward_without_lse(query, key, value, params)
    if result is None:
        return passes.backward(query, key, value, out, lse, grad_out, params)
    return passes.backward_without_lse(query, key, value, out, result[1], grad_out, params)


def dims_for(kind: CallKind) -> tuple[int, int]:
    """Return the key dim and the value dim with which a kind of call is checked."""
    return operator.UNEQUAL_DIMS if kind.feature is Feature.UNEQUAL_DIMS else (_DIM, _DIM)


def params_for(kind: CallKind, place: Place) -> AttentionParams:
    """Return a tiny attention whose plan has a call of this kind."""
    if kind.feature is Feature.PATTERNS:
        mask = FlashMask.from_dense(np.random.default_rng(0).random((90, 140)) < 0.1)
    else:
        mask = _mask_for(kind.mode, square=kind.feature in (Feature.LINEAR_ALIBI, Feature.SQRT_ALIBI, Feature.SQUARES))
    rows = np.arange(mask.num_queries)
    # A diagonal that is off the main one shows whether ALiBi's offset arrives.
    positions = Positions(rows=rows, columns=np.arange(mask.num_keys), diagonal=rows + 5)
    params = AttentionParams(mask=mask, positions=positions, scale=_DIM**-0.5)
    if kind.feature in (None, Feature.SQUARES, Feature.PATTERNS, Feature.UNEQUAL_DIMS):
        return params
    if kind.feature is Feature.DROPOUT:
        return params._replace(dropout=Dropout(probability=_DROP_PROBABILITY, seed=1, offset=0))
    # A dense call turns these slopes into a bias, so they serve to check that too.
    slopes = np.linspace(0.05, 0.6, _BATCH * _HEADS, dtype=np.float32).reshape(_BATCH, _HEADS)
    is_sqrt = kind.feature is Feature.SQRT_ALIBI
    return params._replace(alibi_slopes=paddle.to_tensor(slopes, place=place), alibi_sqrt=is_sqrt)


def _mask_for(mode: SparseMode | None, *, square: bool) -> FlashMask:
    """Return a small mask that is planned as a call in this mode, or as several calls if the mode is None."""
    if mode is None:
        return families.global_window(90, 7, 12)
    if mode is SparseMode.DENSE:
        ragged = np.random.default_rng(0).integers(0, 40, 75)
        return from_runs([(ragged, ragged[::-1] + 41)], 90, causal=False)

    # Unequal numbers of queries and keys tell the two causal modes apart.
    extra_keys = -9 if mode is SparseMode.TOP_LEFT_CAUSAL else 9
    if square or mode is SparseMode.PREFIX:
        extra_keys = 0
    # Two sequences of awkward, unequal lengths, and then three rows that see nothing.
    starts = []
    ends = []
    top = 0
    for num_queries in (27, 50):
        start, end = _sequence_runs(mode, num_queries, num_queries + extra_keys)
        starts.append(top + start)
        ends.append(top + end)
        top += num_queries
    return from_runs([(np.concatenate(starts), np.concatenate(ends))], top + 3, causal=False)


def _sequence_runs(mode: SparseMode, num_queries: int, num_keys: int) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each key of a sequence in this variable-length mode, the first row that sees it and the end row."""
    column = np.arange(num_keys)
    diagonal_row = column - (num_keys - num_queries)
    start = {
        SparseMode.FULL: np.zeros_like(column),
        SparseMode.TOP_LEFT_CAUSAL: column,
        SparseMode.CAUSAL: diagonal_row,
        SparseMode.BAND: diagonal_row - 3,
        SparseMode.PREFIX: np.where(column < num_queries // 2, 0, column),
    }[mode]
    end = diagonal_row + 13 if mode is SparseMode.BAND else np.full_like(column, num_queries)
    return start.clip(min=0), end.clip(max=num_queries)


def _dropout_mismatch(params: AttentionParams, dtype: DType, place: Place) -> str | None:
    """Check dropout's rate, its factor, and that backward drops the same weights. Return what was wrong, or None.

    The operator draws its own pattern. With an identity matrix for values, the output is the weights, and shows it.
    """
    num_queries, num_keys = params.mask.shape[2:]
    shapes = [(1, num_queries, _HEADS, _DIM), (1, num_keys, _HEADS, _DIM), (1, num_queries, _HEADS, num_keys)]
    query, key, grad_out = driver.random_tensors(shapes, dtype, place)
    identity = np.eye(num_keys, dtype=np.float32)[None, :, None].repeat(_HEADS, axis=2)
    value = paddle.to_tensor(identity, place=place).astype(dtype)
    with paddle.no_grad():
        plain_out, _ = portable.forward(query, key, value, params._replace(dropout=None))
        out, lse = passes.forward(query, key, value, params)
        grads = passes.backward(query, key, value, out, lse, grad_out, params)

    weights = driver.to_host(plain_out)
    dropped_weights = driver.to_host(out)
    is_measurable = weights > 1e-3
    factors = dropped_weights[is_measurable] / weights[is_measurable]
    is_kept = factors > 0.5
    keep_probability = 1 - _DROP_PROBABILITY
    if not abs(is_kept.mean() - keep_probability) < 0.04:
        return f"a dropout of {_DROP_PROBABILITY} keeps {is_kept.mean():.0%} of the weights"
    if problem := driver.difference("dropout's factor", factors, is_kept / keep_probability, dtype):
        return problem
    expected_grad_value = np.einsum("bihj,bihd->bjhd", dropped_weights, driver.to_host(grad_out))
    return driver.difference("the gradient of value", driver.to_host(grads.value), expected_grad_value, dtype)


# The NSA operator


def nsa_checks(place: Place) -> Iterator[Check]:
    """Yield checks of a causal and a two-way NSA call in each half precision, if this CANN has the operator."""
    if aclnn.has(*NSA):
        for causal, dtype in product((True, False), (paddle.bfloat16, paddle.float16)):
            yield nsa_check(NsaKind(causal=causal, block_count=2, block_size=64, dtype=dtype), place)


def nsa_check(kind: NsaKind, place: Place) -> Check:
    """Return the check of one kind of NSA call on a device."""
    return Check(name=kind.name, mismatch=partial(_nsa_mismatch, kind, place))


def _nsa_mismatch(kind: NsaKind, place: Place) -> str | None:
    """Run a tiny NSA call beside the portable backend. Return what was wrong with its results, or None."""
    selection = _selection_for(kind, place, kv_heads=2)
    num_queries = int(selection.query_bounds[-1])
    num_keys = int(selection.key_bounds[-1])
    shapes = [
        (1, num_queries, _HEADS, DIM),
        (1, num_keys, 2, DIM),
        (1, num_keys, 2, VALUE_DIM),
        (1, num_queries, _HEADS, VALUE_DIM),
    ]
    call = NsaCall(selection, place)

    def forward(query: Tensor, key: Tensor, value: Tensor, _: Selection) -> tuple[Tensor, Tensor]:
        return call.forward(query, key, value)

    def backward(
        query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor, _: Selection
    ) -> Gradients:
        return call.backward(query, key, value, out, lse, grad_out)

    unchecked = Passes(forward=forward, backward=backward)
    trusted = Passes(forward=portable_nsa.forward, backward=portable_nsa.backward)
    return driver.compare(unchecked, trusted, selection, driver.random_tensors(shapes, kind.dtype, place))


def _selection_for(kind: NsaKind, place: Place, kv_heads: int) -> Selection:
    """Return two sequences, one with more blocks than a list holds and one without. Each row lists its last blocks."""
    listed_keys = kind.block_size * kind.block_count
    if kind.causal:
        key_bounds = np.cumsum([0, listed_keys + 9, 5])
        query_bounds = key_bounds
    else:
        key_bounds = np.cumsum([0, listed_keys + kind.block_size, listed_keys])
        query_bounds = np.array([0, 9, 14])
    first_key, key_limit = key_ranges(query_bounds, key_bounds, int(query_bounds[-1]), kind.causal, "top_left")
    last_block = (key_limit - first_key - 1) // kind.block_size
    lists = (last_block[:, None, None] - np.arange(kind.block_count)).clip(min=-1)
    return Selection(
        block_indices=paddle.to_tensor(lists.repeat(kv_heads, axis=1).astype(np.int32), place=place),
        block_size=kind.block_size,
        first_key=first_key,
        key_limit=key_limit,
        scale=0.1,
        query_bounds=query_bounds,
        key_bounds=key_bounds,
        all_slots_used=True,
    )
