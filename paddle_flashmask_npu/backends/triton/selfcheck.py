"""The triton backend's self-checks. Each kind of call has a small example that runs the same compiled kernels."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ..._core.paddle_compat import Place
from ..._core.tensors import FLOAT_DTYPES
from ...masks.flashmask import from_runs
from ...masks.positions import Positions, whole_positions
from ...masks.tiles import BLOCK
from ..contract import AttentionParams
from ..dropout import Dropout
from ..selfcheck import Check, Passes, mismatch, require
from . import adapter
from .tables import Pattern
from .tile_sizes import MAX_SIDE, MIN_CAPABILITY

_QUERIES = 200
_KEYS = 140


class CallKind(NamedTuple):
    """All that selects the kernels' code."""

    dtype: str
    dim: int
    value_dim: int
    runs: int = 1
    """The most runs of visible rows in a column, or 0 for so many that the kernels read bits."""
    scattered_blocks: bool = False
    """Whether there is a block mask whose blocks may not line up with the tiles."""
    softcap: bool = False
    alibi: str | None = None
    dropout: bool = False
    float32_out: bool = False
    reads_float32_out: bool = False
    """Whether the backward pass is given a float32 output without dropout, which is checked with one anyway."""
    grouped: bool = False
    """Whether query heads share a key head, so that the keys' gradients may split them over programs."""

    def __str__(self) -> str:
        """Return a name for the kind that no other kind has."""
        features = {
            f"dims {self.dim} and {self.value_dim}": True,
            f"{self.runs} runs in a column": self.runs > 1,
            "many runs in a column": self.runs == 0,
            "a scattered block mask": self.scattered_blocks,
            "a soft cap": self.softcap,
            f"{self.alibi} ALiBi": self.alibi is not None,
            "dropout": self.dropout,
            "float32 results": self.float32_out,
            "a saved float32 output": self.reads_float32_out,
            "grouped heads": self.grouped,
        }
        present = ", ".join(feature for feature, is_present in features.items() if is_present)
        return f"The triton backend's call in {self.dtype} with {present}"


_TYPICAL_KINDS = (
    CallKind(dtype="bfloat16", dim=128, value_dim=128),
    CallKind(dtype="float16", dim=64, value_dim=64, runs=0, reads_float32_out=True, grouped=True),
    CallKind(
        dtype="bfloat16",
        dim=192,
        value_dim=128,
        runs=3,
        scattered_blocks=True,
        softcap=True,
        alibi="linear",
        dropout=True,
        float32_out=True,
    ),
)
"""Each kind compiles three kernels or more, so these are few. They use every tile size and score term."""


def checks(place: Place) -> Iterator[Check]:
    """Yield the checks that ``flashmask doctor`` runs on a GPU. There are none for one that the backend refuses."""
    if adapter.device_of(place).gpu.capability >= MIN_CAPABILITY:
        for kind in _TYPICAL_KINDS:
            yield Check(name=str(kind), mismatch=partial(_mismatch, kind, place))


def check_at_first_use(kind: CallKind, place: Place) -> None:
    """Raise if the kernels for this kind of call give wrong results on this GPU. A check that passed isn't repeated."""
    require(str(kind), place, partial(_mismatch, kind, place))


def kind_of(
    query: Tensor, value: Tensor, params: AttentionParams, float32_out: bool, *, reads_float32_out: bool = False
) -> CallKind:
    """Return the kind of a call. ``reads_float32_out`` says that it is a backward pass, given a float32 output."""
    alibi = None
    if params.alibi_slopes is not None:
        alibi = "sqrt" if params.alibi_sqrt else "linear"
    return CallKind(
        dtype=FLOAT_DTYPES[query.dtype],
        dim=query.shape[3],
        value_dim=value.shape[3],
        runs=Pattern(mask=params.mask, positions=params.positions).runs,
        scattered_blocks=params.block_mask is not None and params.positions is not whole_positions(params.mask),
        softcap=params.softcap is not None,
        alibi=alibi,
        dropout=params.dropout is not None,
        float32_out=float32_out,
        reads_float32_out=reads_float32_out and params.dropout is None,
        grouped=query.shape[2] > value.shape[2],
    )


def example(kind: CallKind, place: Place) -> AttentionParams:
    """Return the parameters of a small call of this kind, for 4 query heads.

    At every tile size the call has whole, masked and ragged tiles, and its last rows see nothing.
    """
    # The first rows see all the keys of the widest tile. Each later key is first seen 10 rows further down.
    first_rows = (np.arange(_KEYS) - MAX_SIDE).clip(0) * 10
    # The rows are cut into one part for each run, and the last 5 rows of each part are hidden.
    part_starts = [0, 150, 170, 180, 190][: kind.runs or None]
    runs = [(np.maximum(first_rows, start), end - 5) for start, end in pairwise([*part_starts, _QUERIES])]

    # These positions put the edges of blocks inside tiles.
    rows = np.arange(_QUERIES) + 50
    columns = np.arange(_KEYS) * 2
    block_mask = np.ones((1, 1, rows[-1] // BLOCK + 1, columns[-1] // BLOCK + 1), bool)
    block_mask[..., -1, -1] = False

    slopes = np.array([[0.01, 0.02, 0.04, 0.08]], np.float32)
    return AttentionParams(
        mask=from_runs(runs, _QUERIES, causal=False),
        positions=Positions(rows=rows, columns=columns, diagonal=rows),
        scale=kind.dim**-0.5,
        softcap=1.5 if kind.softcap else None,
        alibi_slopes=paddle.to_tensor(slopes, place=place) if kind.alibi else None,
        alibi_sqrt=kind.alibi == "sqrt",
        block_mask=block_mask if kind.scattered_blocks else None,
        dropout=Dropout(probability=0.25, seed=1, offset=2) if kind.dropout else None,
        first_head=3,
    )


def _mismatch(kind: CallKind, place: Place) -> str | None:
    """Run a kind's example, and return how its results differ from the portable backend's, or None if they agree."""
    for split_groups in (False, True) if kind.grouped else (False,):
        unchecked = Passes(
            forward=partial(adapter.forward, float32_out=kind.float32_out),
            backward=partial(adapter.backward, float32_out=kind.float32_out, split_groups=split_groups),
        )
        problem = mismatch(
            unchecked,
            example(kind, place),
            getattr(paddle, kind.dtype),
            place,
            dim=kind.dim,
            value_dim=kind.value_dim,
            reads_float32_out=kind.reads_float32_out,
        )
        if problem is not None:
            return problem
    return None
