"""ALiBi's slopes, and the compressed bias that Ascend's operator takes."""

import numpy as np
import paddle
from numpy.typing import DTypeLike, NDArray
from paddle import Tensor

from ._core.checks import MAX_DENSE_CELLS, MAX_TOKENS, check_bool, check_int
from ._core.tensors import FLOAT_DTYPES, dtype_name
from ._core.untraced import untraced

__all__ = ["alibi_bias", "alibi_slopes"]


@untraced
def alibi_slopes(num_heads: int, *, tp_rank: int = 0, tp_size: int = 1) -> Tensor:
    """Return ALiBi's slopes (Press et al., 2022) for the heads of one tensor-parallel rank.

    With ``n`` heads, where ``n`` is a power of two, head ``h`` has the slope ``2 ** (-8 * (h + 1) / n)``. Any other
    count takes the slopes of the power of two below it, and then every other slope of the next power.

    Args:
        num_heads: The number of query heads in the whole model.
        tp_rank: This process's rank in its tensor-parallel group.
        tp_size: The number of tensor-parallel ranks. Each has an equal, consecutive share of the heads.

    Returns:
        A float32 tensor of shape ``[num_heads / tp_size]``, for the ``alibi_slopes`` of `flashmask_attention`.

    Raises:
        ValueError: If ``num_heads`` is not a multiple of ``tp_size``.

    Example:
        >>> fm.alibi_slopes(6).tolist()
        [0.25, 0.0625, 0.015625, 0.00390625, 0.5, 0.125]
        >>> fm.alibi_slopes(6, tp_rank=2, tp_size=3).tolist()
        [0.5, 0.125]
    """
    return paddle.to_tensor(_slopes(num_heads, tp_rank, tp_size))


@untraced
def alibi_bias(
    seqlen: int,
    num_heads: int,
    dtype: paddle.dtype | DTypeLike,
    *,
    last_k: int = 1024,
    signed: bool = False,
    tp_rank: int = 0,
    tp_size: int = 1,
) -> Tensor:
    """Return ALiBi's bias for the last ``last_k`` queries, which is the compressed form that Ascend's operator takes.

    It is for people who call that operator themselves. `flashmask_attention` takes `alibi_slopes` instead.

    Args:
        seqlen: The number of tokens in the sequence.
        num_heads: The number of query heads in the whole model.
        dtype: float32, bfloat16 or float16.
        last_k: The number of query rows to build, counted from the last.
        signed: Whether query ``i`` and key ``j`` get ``slope * (j - i)``. Otherwise they get ``-slope * abs(j - i)``.
        tp_rank: This process's rank in its tensor-parallel group.
        tp_size: The number of tensor-parallel ranks. Each has an equal, consecutive share of the heads.

    Returns:
        A tensor of shape ``[1, num_heads / tp_size, min(last_k, seqlen), seqlen]``.

    Raises:
        TypeError: If ``dtype`` is not one of the three.
        ValueError: If ``num_heads`` is not a multiple of ``tp_size``, or the bias would have over 2^30 elements.

    Example:
        >>> bias = fm.alibi_bias(3, 8, "float32", last_k=2, signed=True)
        >>> bias[0, 0].tolist()  # The first head's slope is 0.5.
        [[-0.5, 0.0, 0.5], [-1.0, -0.5, 0.0]]
    """
    slopes = _slopes(num_heads, tp_rank, tp_size)
    seqlen = check_int("seqlen", seqlen, minimum=1, maximum=MAX_TOKENS)
    rows = min(check_int("last_k", last_k, minimum=1), seqlen)
    name = dtype_name(dtype)
    if name not in FLOAT_DTYPES.values():
        raise TypeError(f"dtype must be float32, bfloat16 or float16, got {dtype!r}")
    if len(slopes) * rows * seqlen > MAX_DENSE_CELLS:
        raise ValueError(
            f"a bias of [1, {len(slopes)}, {rows}, {seqlen}] has more than {MAX_DENSE_CELLS} cells; "
            "lower last_k, or pass alibi_slopes to flashmask_attention"
        )

    key_positions = np.arange(seqlen, dtype=np.float32)
    query_positions = key_positions[seqlen - rows :]
    offsets = key_positions - query_positions[:, None]  # [rows, seqlen]
    if not check_bool("signed", signed):
        offsets = -np.abs(offsets)
    bias = paddle.to_tensor(slopes.reshape(1, -1, 1, 1)) * paddle.to_tensor(offsets)
    return bias.astype(name)


def _slopes(num_heads: int, tp_rank: int, tp_size: int) -> NDArray[np.float32]:
    """Check the arguments, and return the slopes of one tensor-parallel rank's heads on the host."""
    num_heads = check_int("num_heads", num_heads, minimum=1, maximum=MAX_TOKENS)
    tp_size = check_int("tp_size", tp_size, minimum=1)
    tp_rank = check_int("tp_rank", tp_rank, maximum=tp_size - 1)
    if num_heads % tp_size:
        raise ValueError(f"num_heads must be a multiple of tp_size, got {num_heads} and {tp_size}")

    # The heads beyond a power of two take the steps halfway between the others. Six heads have 1 2 3 4 0.5 1.5.
    power_of_two = 1 << (num_heads.bit_length() - 1)
    whole_steps = np.arange(power_of_two) + 1
    half_steps = np.arange(num_heads - power_of_two) + 0.5
    slopes = np.exp2(-8 * np.concatenate([whole_steps, half_steps]) / power_of_two)
    return slopes.astype(np.float32).reshape(tp_size, -1)[tp_rank]
