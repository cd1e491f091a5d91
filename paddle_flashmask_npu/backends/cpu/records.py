"""The structs of ``native/call.h``, as bytes. They hold addresses: the caller keeps what those point to alive."""

from struct import Struct

import numpy as np
import paddle
from paddle import Tensor

from ...masks import FlashMask
from ..contract import AttentionParams
from ..nsa_contract import Selection

TENSOR = "Q5q"
CALL = Struct(f"7qdqQ{TENSOR * 4}Q")
GRADIENTS = Struct(TENSOR * 4)
_MASK = Struct("2Q4q")
_TERMS = Struct("3Q d 2Q4q Q2q Q2q Q4q d4q")
_SELECTION = Struct("3Q2q")

FLOAT32, BFLOAT16, FLOAT16 = range(3)
DTYPE_CODES = {paddle.float32: FLOAT32, paddle.bfloat16: BFLOAT16, paddle.float16: FLOAT16}


def mask_record(mask: FlashMask) -> bytes:
    return mask.derived(
        "cpu",
        lambda: _MASK.pack(_address(mask.starts), _address(mask.ends), *mask.starts.shape[:3], mask.visible_pairs),
    )


def terms_record(
    params: AttentionParams,
    query: Tensor,
    bias: Tensor | None,
    grad_bias: Tensor | None = None,
    origins: Tensor | None = None,
) -> bytes | None:
    """None for a call with no score term and no dropout. The bias and its gradient are contiguous float32."""
    slopes, blocks, dropout, at = params.alibi_slopes, params.block_mask, params.dropout, params.positions
    if params.softcap is None and bias is None and slopes is None and blocks is None and dropout is None:
        return None
    fields = [_address(at.rows), _address(at.columns), _address(at.diagonal), params.softcap or 0]
    if bias is None:
        fields += [0] * 6
    else:
        fields += [bias.data_ptr(), 0 if grad_bias is None else grad_bias.data_ptr(), *_broadcast_strides(bias.shape)]
    fields += [0] * 3 if slopes is None else [slopes.data_ptr(), _broadcast_strides(slopes.shape)[0], params.alibi_sqrt]
    fields += [0] * 3 if origins is None else [origins.data_ptr(), *origins.strides[:2]]
    if blocks is None:
        fields += [0, 0, 0, 0, 1]
    else:
        if blocks.shape[3] > 1 and blocks.strides[3] != 1:
            raise ValueError("the cpu backend needs a block mask whose last axis is contiguous")
        batch_stride = blocks.strides[0] if len(blocks) > 1 else 0
        fields += [_address(blocks), batch_stride, *blocks.strides[1:3], query.shape[2] // blocks.shape[1]]
    fields += [0] * 4 if dropout is None else [dropout.probability, dropout.threshold, *dropout.keys]
    return _TERMS.pack(*fields, params.first_head)


def selection_record(selection: Selection) -> bytes:
    first_key, key_limit, blocks = selection.first_key, selection.key_limit, selection.block_indices
    return _SELECTION.pack(
        blocks.data_ptr(), _address(first_key), _address(key_limit), blocks.shape[2], selection.block_size
    )


def _address(array: np.ndarray) -> int:
    return int(array.ctypes.data)


def _broadcast_strides(shape: list[int]) -> list[int]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step if size > 1 else 0)
        step *= size
    return strides[::-1]
