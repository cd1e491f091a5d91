"""The small call that stands for a kind of call in the check at first use. It runs the same compiled kernels."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ..._core.tensors import FLOAT_DTYPES
from ...masks.flashmask import from_runs
from ...masks.positions import Positions, whole_positions
from ...masks.tiles import BLOCK
from ..contract import AttentionParams
from ..dropout import Dropout

_QUERIES, _KEYS = 200, 140


class Kind(NamedTuple):
    """What selects the kernels' code."""

    dtype: str
    dim: int
    value_dim: int
    runs: int
    scattered_blocks: bool
    softcap: bool
    alibi: str | None
    dropout: bool
    float32_out: bool


def kind_of(query: Tensor, value: Tensor, params: AttentionParams, float32_out: bool) -> Kind:
    return Kind(
        FLOAT_DTYPES[query.dtype],
        query.shape[3],
        value.shape[3],
        params.mask.starts.shape[2],
        params.block_mask is not None and params.positions is not whole_positions(params.mask),
        params.softcap is not None,
        None if params.alibi_slopes is None else "sqrt" if params.alibi_sqrt else "linear",
        params.dropout is not None,
        float32_out,
    )


def example(kind: Kind, place: Any) -> AttentionParams:
    """For 4 query heads. At every tile size it has whole, masked and ragged tiles, and its last rows see nothing."""
    first_rows = (np.arange(_KEYS) - 128).clip(0) * 10
    cuts = [0, 150, 170][: kind.runs]
    runs = [(np.maximum(first_rows, start), end - 5) for start, end in pairwise([*cuts, _QUERIES])]
    rows, columns = np.arange(_QUERIES) + 50, np.arange(_KEYS) * 2
    blocks = np.ones((1, 1, rows[-1] // BLOCK + 1, columns[-1] // BLOCK + 1), bool)
    blocks[..., -1, -1] = False
    slopes = np.array([[0.01, 0.02, 0.04, 0.08]], np.float32)
    return AttentionParams(
        from_runs(runs, _QUERIES, causal=False),
        Positions(rows, columns, rows),
        kind.dim**-0.5,
        softcap=1.5 if kind.softcap else None,
        alibi_slopes=paddle.to_tensor(slopes, place=place) if kind.alibi else None,
        alibi_sqrt=kind.alibi == "sqrt",
        block_mask=blocks if kind.scattered_blocks else None,
        dropout=Dropout(0.25, 1, 2) if kind.dropout else None,
        first_head=3,
    )
