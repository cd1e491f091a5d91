"""The kinds of call, and for each a tiny attention that shows whether this device computes it rightly."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import paddle

from ..._core.tensors import FLOAT_DTYPES
from ...masks import FlashMask, families
from ...masks.flashmask import from_runs
from ...masks.positions import Positions
from .. import portable, selfcheck
from ..contract import AttentionParams
from ..dropout import Dropout
from . import aclnn, operator, passes
from .planning import Mode, Plan

_PASSES = selfcheck.Passes(passes.forward, passes.backward)
_BATCH, _HEADS, _DIM, _SCALE = 2, 4, 64, 0.125
BIAS, DROPOUT, LINEAR_ALIBI, SQRT_ALIBI = "a bias", "dropout", "ALiBi", "square-root ALiBi"


class Kind(NamedTuple):
    mode: Mode | None
    """None stands for the merging of several calls."""
    term: str | None
    dtype: Any

    @property
    def name(self) -> str:
        """Such as "Ascend's band call with ALiBi in bfloat16"."""
        call = "merging of calls" if self.mode is None else f"{self.mode.label} call"
        return f"Ascend's {call}{f' with {self.term}' if self.term else ''} in {FLOAT_DTYPES[self.dtype]}"


def kinds_in(plan: Plan, params: AttentionParams, dtype: Any) -> Iterator[Kind]:
    """Those that running this plan relies on."""
    alibi = None if params.alibi_slopes is None else SQRT_ALIBI if params.alibi_sqrt else LINEAR_ALIBI
    for mode in sorted({call.mode for call in plan.calls}):
        yield Kind(mode, BIAS if mode is Mode.DENSE and (alibi or params.bias is not None) else alibi, dtype)
        if params.dropout is not None:
            yield Kind(mode, DROPOUT, dtype)
    if len(plan.calls) > 1:
        yield Kind(None, None, dtype)


def every_kind() -> Iterator[Kind]:
    """Those that this CANN has."""
    alibi = (LINEAR_ALIBI, SQRT_ALIBI) if aclnn.has(*operator.PACKED_WITH_ALIBI) else ()
    dropout = (DROPOUT,) if aclnn.has(operator.DROPOUT) else ()
    # ALiBi needs squares, and a causal square is the same from either corner.
    own_terms = {Mode.DENSE: (BIAS,), Mode.TOP_LEFT_CAUSAL: ()}
    for dtype in FLOAT_DTYPES:
        yield from (Kind(mode, term, dtype) for mode in Mode for term in (None, *own_terms.get(mode, alibi), *dropout))
        yield Kind(None, None, dtype)


def mismatch(kind: Kind, place: Any) -> str | None:
    params = trial_params(kind, place)
    if kind.term == DROPOUT:
        return _dropout_mismatch(params, kind.dtype, place)
    return selfcheck.mismatch(_PASSES, params, kind.dtype, place, batch=_BATCH, heads=_HEADS, dim=_DIM)


def trial_params(kind: Kind, place: Any) -> AttentionParams:
    has_alibi = kind.term in (LINEAR_ALIBI, SQRT_ALIBI)
    mask = _mask(kind.mode, square=has_alibi)
    rows, columns = (np.arange(size) for size in mask.shape[2:])
    params = AttentionParams(mask, Positions(rows, columns, rows + 5), _SCALE)
    if has_alibi or kind.term == BIAS:
        slopes = np.linspace(0.05, 0.6, _BATCH * _HEADS, dtype=np.float32).reshape(_BATCH, _HEADS)
        return params._replace(alibi_slopes=paddle.to_tensor(slopes, place=place), alibi_sqrt=kind.term == SQRT_ALIBI)
    return params._replace(dropout=Dropout(0.25, 1, 0)) if kind.term == DROPOUT else params


def _mask(mode: Mode | None, *, square: bool) -> FlashMask:
    """Two sequences of unequal, odd lengths, and then rows that see nothing."""
    if mode is None:
        return families.global_window(90, 7, 12)
    if mode is Mode.DENSE:
        ragged = np.random.default_rng(0).integers(0, 40, 75)
        return from_runs([(ragged, ragged[::-1] + 41)], 90, causal=False)
    more_keys = 0 if square or mode is Mode.PREFIX else -9 if mode is Mode.TOP_LEFT_CAUSAL else 9
    starts, ends, top = [], [], 0
    for height in (27, 50):
        column = np.arange(height + more_keys)
        diagonal = column - more_keys
        first, last = {
            Mode.FULL: (0 * column, height),
            Mode.TOP_LEFT_CAUSAL: (column, height),
            Mode.CAUSAL: (diagonal, height),
            Mode.BAND: (diagonal - 3, diagonal + 13),
            Mode.PREFIX: (column * (column >= height // 2), height),
        }[mode]
        starts.append(top + first.clip(0))
        ends.append(top + np.minimum(last + 0 * column, height))
        top += height
    return from_runs([(np.concatenate(starts), np.concatenate(ends))], top + 3, causal=False)


def _dropout_mismatch(params: AttentionParams, dtype: Any, place: Any) -> str | None:
    """The operator draws its own pattern. With an identity matrix for values, the output shows which."""
    queries, keys = params.mask.shape[2:]
    shapes = (1, queries, _HEADS, _DIM), (1, keys, _HEADS, _DIM), (1, queries, _HEADS, keys)
    query, key, grad_out = selfcheck.random_tensors(shapes, dtype, place)
    identity = np.eye(keys, dtype=np.float32)[None, :, None].repeat(_HEADS, axis=2)
    value = paddle.to_tensor(identity, place=place).astype(dtype)
    with paddle.no_grad():
        weights = portable.forward(query, key, value, params._replace(dropout=None))[0]
        out, lse = passes.forward(query, key, value, params)
        grad_value = passes.backward(query, key, value, out, lse, grad_out, params).value
    weights, out, grad_out, grad_value = map(selfcheck.to_host, (weights, out, grad_out, grad_value))
    factors = out[weights > 1e-3] / weights[weights > 1e-3]
    kept = factors > 0.5
    if not abs(kept.mean() - 0.75) < 0.04:
        return f"a dropout of 0.25 keeps {kept.mean():.0%} of the weights"
    return selfcheck.difference("dropout's factor", factors, kept / 0.75, dtype) or selfcheck.difference(
        "the gradient of value", grad_value, np.einsum("bihj,bihd->bjhd", out, grad_out), dtype
    )
