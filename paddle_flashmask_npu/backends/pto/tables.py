"""What the kernel reads beside its tensors, on the device. A mask keeps its tables, so layers share one upload."""

from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ..._core.paddle_compat import Place
from ..._core.tensors import device_name
from ...masks.positions import Positions
from ..contract import AttentionParams
from .schedule import Workload, make_schedule
from .steps import list_steps
from .structs import ZEROS_BYTES


class Tables(NamedTuple):
    """One int32 tensor with all of a pass's tables, and the address of each."""

    memory: Tensor
    zeros: int
    by_queries: int
    by_keys: int
    """0 in the forward pass."""


def tables_for(params: AttentionParams, workload: Workload, place: Place, *, backward: bool) -> Tables:
    """Return the tables of a forward pass, or of a backward pass."""
    blocks = params.block_mask
    # The positions matter only for finding a token's block.
    block_key = None if blocks is None else (blocks.shape, blocks.tobytes(), params.positions)
    key = ("pto tables", workload, device_name(place), backward, block_key)
    return params.mask.derived(key, lambda: _upload_tables(params, workload, place, backward))


def alibi_positions(positions: Positions, place: Place) -> tuple[Tensor, Tensor]:
    """Return the queries' and the keys' positions as float32, which holds them exactly."""

    def upload() -> tuple[Tensor, Tensor]:
        of_queries = paddle.to_tensor(positions.diagonal.astype(np.float32), place=place)
        of_keys = paddle.to_tensor(positions.columns.astype(np.float32), place=place)
        return of_queries, of_keys

    return positions.derived(("pto positions", device_name(place)), upload)


def _upload_tables(params: AttentionParams, workload: Workload, place: Place, backward: bool) -> Tables:
    zeros = np.zeros(ZEROS_BYTES, np.uint8).view(np.int32)
    by_keys = None
    if backward:
        key_steps = list_steps(params.mask, params.block_mask, params.positions, by_keys=True)
        by_keys = make_schedule(key_steps, workload, by_keys=True)
    query_steps = list_steps(params.mask, params.block_mask, params.positions, by_keys=False)
    by_queries = make_schedule(query_steps, workload, by_keys=False, after=by_keys)

    parts = [zeros, by_queries.table] if by_keys is None else [zeros, by_queries.table, by_keys.table]
    memory = paddle.to_tensor(np.concatenate(parts), place=place)
    by_queries_address = memory.data_ptr() + zeros.nbytes
    return Tables(
        memory=memory,
        zeros=memory.data_ptr(),
        by_queries=by_queries_address,
        by_keys=by_queries_address + by_queries.table.nbytes if backward else 0,
    )
