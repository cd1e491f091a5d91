"""ALiBi's slopes, and the compressed bias that Ascend's operator takes."""

from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from ._core.checks import MAX_DENSE_CELLS, MAX_TOKENS, check_bool, check_int
from ._core.tensors import FLOAT_DTYPES, dtype_name


def alibi_slopes(num_heads: int, *, tp_rank: int = 0, tp_size: int = 1) -> Tensor:
    """The slopes of Press et al. (2022) for one tensor-parallel rank's heads: float32 ``[num_heads / tp_size]``."""
    return paddle.to_tensor(_slopes(num_heads, tp_rank, tp_size))


def alibi_bias(
    seqlen: int,
    num_heads: int,
    dtype: Any,
    *,
    last_k: int = 1024,
    signed: bool = False,
    tp_rank: int = 0,
    tp_size: int = 1,
) -> Tensor:
    """The last ``last_k`` rows of ``-slope * abs(j - i)``, or of ``slope * (j - i)`` when ``signed``.

    It is ``[1, num_heads / tp_size, min(last_k, seqlen), seqlen]``, for people who call Ascend's operator
    themselves. Our own attention takes `alibi_slopes`.
    """
    slopes, seqlen = _slopes(num_heads, tp_rank, tp_size), check_int("seqlen", seqlen, minimum=1, maximum=MAX_TOKENS)
    rows = min(check_int("last_k", last_k, minimum=1), seqlen)
    name = dtype_name(dtype)
    if name not in FLOAT_DTYPES.values():
        raise TypeError(f"dtype must be float32, bfloat16 or float16, got {dtype!r}")
    if len(slopes) * rows * seqlen > MAX_DENSE_CELLS:
        raise ValueError(
            f"a bias of [1, {len(slopes)}, {rows}, {seqlen}] has more than {MAX_DENSE_CELLS} cells; "
            "lower last_k, or pass alibi_slopes to flashmask_attention"
        )
    offsets = np.arange(seqlen, dtype=np.float32) - np.arange(seqlen - rows, seqlen, dtype=np.float32)[:, None]
    offsets = offsets if check_bool("signed", signed) else -np.abs(offsets)
    return (paddle.to_tensor(slopes.reshape(1, -1, 1, 1)) * paddle.to_tensor(offsets)).astype(name)


def _slopes(num_heads: int, tp_rank: int, tp_size: int) -> NDArray[np.float32]:
    num_heads = check_int("num_heads", num_heads, minimum=1, maximum=MAX_TOKENS)
    tp_size = check_int("tp_size", tp_size, minimum=1)
    tp_rank = check_int("tp_rank", tp_rank, maximum=tp_size - 1)
    if num_heads % tp_size:
        raise ValueError(f"num_heads must be a multiple of tp_size, got {num_heads} and {tp_size}")
    power = 1 << (num_heads.bit_length() - 1)
    steps = np.concatenate([np.arange(power) + 1, np.arange(num_heads - power) + 0.5])
    return np.exp2(-8 * steps / power).astype(np.float32).reshape(tp_size, -1)[tp_rank]
