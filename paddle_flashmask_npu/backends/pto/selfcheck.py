"""The kernel's checks against the portable backend: one for each kind of call, at its first use on a device."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ..._core.paddle_compat import Place
from ..._core.tensors import FLOAT_DTYPES
from ...masks import FlashMask
from ...masks.positions import whole_positions
from ..contract import AttentionParams
from ..selfcheck import Check, Passes, mismatch
from . import passes
from .steps import TILE

_DTYPES = {name: dtype for dtype, name in FLOAT_DTYPES.items()}

# Seven tiles on the long side make steps of 4, 2 and 1. The short side leaves the second vector core a few rows.
_LONG_SIDE = 6 * TILE + 37
_SHORT_SIDE = 70

_GROUPS = 2
"""With so few groups of cores, each one's pipeline runs through several strips, as it does in a large call."""


class KernelKind(NamedTuple):
    """What decides which of the kernel's instructions a call runs."""

    dtype: str
    is_wide: bool
    """Whether a head has more than one block of 128 dims."""
    has_terms: bool
    """Whether there is a softcap or ALiBi."""


def kind_of(query: Tensor, value: Tensor, params: AttentionParams) -> KernelKind:
    """Return the kind of a call."""
    return KernelKind(
        dtype=FLOAT_DTYPES[query.dtype],
        is_wide=max(query.shape[3], value.shape[3]) > TILE,
        has_terms=params.softcap is not None or params.alibi_slopes is not None,
    )


def check_of(kind: KernelKind, place: Place) -> Check:
    """Return the check of one kind of call."""
    heads = " with wide heads" if kind.is_wide else ""
    terms = " under a softcap and ALiBi" if kind.has_terms else ""
    return Check(name=f"The pto kernel{heads}{terms} in {kind.dtype}", mismatch=partial(_mismatch, kind, place))


def checks(place: Place) -> Iterator[Check]:
    """Yield checks that between them run all of the kernel, in both dtypes."""
    for dtype in ("bfloat16", "float16"):
        yield check_of(KernelKind(dtype=dtype, is_wide=False, has_terms=False), place)
        yield check_of(KernelKind(dtype=dtype, is_wide=True, has_terms=True), place)


def _mismatch(kind: KernelKind, place: Place) -> str | None:
    """Run one call with long strips of queries, and one with long strips of keys. Return what was wrong, or None."""
    for queries, keys, is_second in ((_SHORT_SIDE, _LONG_SIDE, False), (_LONG_SIDE, _SHORT_SIDE, True)):
        visible = np.random.default_rng(0).random((queries, keys)) < 0.7
        visible[:TILE, :TILE] = True
        visible[-1] = False  # A row that sees nothing.
        mask = FlashMask.from_dense(visible)
        params = AttentionParams(mask=mask, positions=whole_positions(mask), scale=0.1)
        if kind.has_terms:
            slopes = paddle.to_tensor(np.array([[0.01, 0.03]], np.float32), place=place)
            params = params._replace(softcap=2.0, alibi_slopes=slopes, alibi_sqrt=is_second)
        problem = mismatch(
            Passes(
                forward=partial(passes.forward, float32_out=is_second, groups=_GROUPS),
                backward=partial(passes.backward, float32_out=is_second, groups=_GROUPS),
            ),
            params,
            _DTYPES[kind.dtype],
            place,
            heads=2,
            kv_heads=1,
            dim=TILE + 72 if kind.is_wide else 72,
            value_dim=2 * TILE if kind.is_wide else TILE,
            reads_float32_out=is_second,
        )
        if problem is not None:
            return problem
    return None
