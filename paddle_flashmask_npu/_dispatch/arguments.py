"""From what the user passes to what a backend takes, or to a clear error."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from .._core.checks import MAX_HEAD_DIM, MAX_TOKENS, check_choice, check_float, host_array
from .._core.tensors import FLOAT_DTYPES, autocast_dtype, on_device
from ..backends.contract import AttentionParams
from ..backends.dropout import Dropout
from ..masks import FlashMask
from ..masks.positions import Positions
from ..masks.tiles import BLOCK

BATCHED = ("batch", "length", "heads", "dim")
PACKED = ("tokens", "heads", "dim")
_ALL_ALIKE = [(dtype,) * 3 for dtype in FLOAT_DTYPES]  # A list tries identity first, and hashing a dtype is slow.


class Sizes(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    dim: int


def checked_inputs(query: Any, key: Any, value: Any, layout: tuple[str, ...]) -> tuple[Tensor, Tensor, Tensor, Sizes]:
    """The tensors as ``[batch, length, heads, dim]``, cast as ``auto_cast`` would cast them, and their sizes."""
    _check_tensor("query", query)
    _check_tensor("key", key)
    _check_tensor("value", value)
    sizes = _checked_sizes(tuple(query.shape), tuple(key.shape), tuple(value.shape), layout)
    place = query.place
    # An empty tensor can drift to the CPU.
    if not (place._equals(key.place) and place._equals(value.place)) and 0 not in sizes:
        raise ValueError(f"query, key and value must be on one device, got {place}, {key.place} and {value.place}")
    low_precision = None if place.is_cpu_place() else autocast_dtype()
    if low_precision is not None:
        query, key, value = (x.astype(low_precision) if x.dtype in FLOAT_DTYPES else x for x in (query, key, value))
    dtype = query.dtype
    if (dtype, key.dtype, value.dtype) not in _ALL_ALIKE:
        raise TypeError(
            "query, key and value must all be float32, all bfloat16 or all float16, "
            f"got {dtype}, {key.dtype} and {value.dtype}"
        )
    if layout is PACKED:
        return query.unsqueeze(0), key.unsqueeze(0), value.unsqueeze(0), sizes
    return query, key, value, sizes


@lru_cache(64)
def _checked_sizes(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...], layout: tuple[str, ...]) -> Sizes:
    if not len(q) == len(k) == len(v) == len(layout):
        raise _shape_error(f"must each be [{', '.join(layout)}]", q, k, v)
    if k[:-1] != v[:-1] or q[:-3] != k[:-3] or q[-1] != k[-1]:
        raise _shape_error(
            f"must be [{', '.join(layout)}], where key and value differ only in dim, "
            "and query and key only in length and heads",
            *(q, k, v),
        )
    if not q[-2] or not k[-2] or q[-2] % k[-2]:
        raise _shape_error(f"are [{', '.join(layout)}], and query heads must be a multiple of key heads", q, k, v)
    if not (0 < q[-1] <= MAX_HEAD_DIM and 0 < v[-1] <= MAX_HEAD_DIM) or q[-3] > MAX_TOKENS or k[-3] > MAX_TOKENS:
        raise _shape_error(f"must have dims in 1..{MAX_HEAD_DIM} and at most {MAX_TOKENS} tokens", q, k, v)
    return Sizes(1 if layout == PACKED else q[0], q[-3], k[-3], q[-2], k[-2], q[-1])


def _check_tensor(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a paddle.Tensor in dynamic-graph mode, got {type(tensor).__name__}")
    if not tensor.is_dense():
        raise TypeError(
            f"{name} must be an ordinary tensor, got a sparse, distributed or uninitialised one; "
            "pass its dense form, or this rank's local tensor"
        )


def _shape_error(rule: str, *shapes: tuple[int, ...]) -> ValueError:
    return ValueError("query, key and value {}; got {}, {} and {}".format(rule, *map(list, shapes)))


def checked_params(
    sizes: Sizes,
    place: Any,
    mask: FlashMask,
    positions: Positions,
    *,
    softmax_scale: Any = None,
    softcap: Any = None,
    bias: Any = None,
    alibi_slopes: Any = None,
    alibi_mode: Any = "linear",
    block_mask: Any = None,
    dropout: Dropout | None = None,
) -> AttentionParams:
    """The score terms of a whole attention of these sizes, whose tensors are at ``place``."""
    batch, heads, queries, keys = mask.shape
    if queries != sizes.queries or keys != sizes.keys:
        raise ValueError(
            f"startend_row_indices describe {queries} queries and {keys} keys, but query has length {sizes.queries} "
            f"and key has length {sizes.keys}; a FlashMask is square unless it is made with num_queries"
        )
    _check_batch_and_heads("startend_row_indices", batch, heads, sizes)
    if softcap is not None and not check_float("softcap", softcap) >= 1e-30:
        raise ValueError(f"softcap must be positive, or None for no cap, got {softcap}")
    return AttentionParams(
        mask,
        positions,
        sizes.dim**-0.5 if softmax_scale is None else check_float("softmax_scale", softmax_scale),
        None if softcap is None else float(softcap),
        None if bias is None else _checked_bias(bias, sizes, place),
        bias is not None and not bias.stop_gradient and paddle.is_grad_enabled(),
        None if alibi_slopes is None else checked_slopes(alibi_slopes, sizes.batch, sizes.heads, place),
        check_choice("alibi_mode", alibi_mode, ("linear", "sqrt")) == "sqrt",
        None if block_mask is None else _checked_block_mask(block_mask, sizes),
        dropout,
    )


def checked_slopes(slopes: Any, batch: int, heads: int, place: Any) -> Tensor:
    """float32 ``[batch or 1, heads]`` at ``place``."""
    if isinstance(slopes, Tensor) and not slopes.stop_gradient and paddle.is_grad_enabled():
        raise ValueError("alibi_slopes get no gradient, but these ask for one; detach them, or learn a bias instead")
    if not isinstance(slopes, Tensor) or slopes.place.is_cpu_place() or not slopes.place._equals(place):
        array = host_array("alibi_slopes", slopes)
        if not (np.abs(array.astype(np.float64)) < 3.4e38).all():
            raise ValueError(f"alibi_slopes must be finite, got {array.tolist()!r:.80}")
        slopes = on_device(array.astype(np.float32), place)
    if list(slopes.shape) not in ([heads], [1, heads], [batch, heads]):
        raise ValueError(f"alibi_slopes must be [heads] or [batch, heads] = [{batch}, {heads}], got {slopes.shape}")
    return slopes.detach().astype("float32").reshape([-1, heads]).contiguous()


def checked_sink(sink: Any, heads: int, place: Any) -> Tensor:
    _check_float_tensor("sink", sink, place)
    if list(sink.shape) != [heads]:
        raise ValueError(f"sink must hold one logit for each query head, [{heads}], got {list(sink.shape)}")
    return sink


def _checked_bias(bias: Any, sizes: Sizes, place: Any) -> Tensor:
    _check_float_tensor("bias", bias, place)
    shape, target = [1] * (4 - bias.ndim) + list(bias.shape), [sizes.batch, sizes.heads, sizes.queries, sizes.keys]
    if len(shape) > 4 or any(size not in (1, wanted) for size, wanted in zip(shape, target, strict=True)):
        raise ValueError(f"bias must broadcast to [batch, heads, queries, keys] = {target}, got {list(bias.shape)}")
    return bias if bias.ndim == 4 else bias.unsqueeze(list(range(4 - bias.ndim)))


def _checked_block_mask(block_mask: Any, sizes: Sizes) -> np.ndarray:
    array = host_array("block_mask", block_mask)
    blocks = (-(-sizes.queries // BLOCK), -(-sizes.keys // BLOCK))
    if array.dtype.kind == "f":
        raise TypeError(f"block_mask must be int32, with 1 for a block to keep, got {array.dtype}")
    if array.ndim != 4 or array.shape[2:] != blocks:
        raise ValueError(
            f"block_mask must be [batch, heads, {blocks[0]}, {blocks[1]}], with one entry for each {BLOCK} by {BLOCK} "
            f"block of {sizes.queries} queries and {sizes.keys} keys, got {list(array.shape)}"
        )
    _check_batch_and_heads("block_mask", array.shape[0], array.shape[1], sizes)
    if array.size and (array.min() < 0 or array.max() > 1):
        raise ValueError(f"block_mask must hold only 0 and 1, got values from {array.min()} to {array.max()}")
    return array.astype(np.bool_, order="C")


def _check_batch_and_heads(name: str, batch: int, heads: int, sizes: Sizes) -> None:
    if batch not in (1, sizes.batch):
        raise ValueError(f"{name} must have a batch size of 1 or the query's {sizes.batch}, got {batch}")
    if heads not in (1, sizes.kv_heads, sizes.heads):
        raise ValueError(
            f"{name} must have 1 head, the key's {sizes.kv_heads} or the query's {sizes.heads}, got {heads}"
        )


def _check_float_tensor(name: str, tensor: Any, place: Any) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in FLOAT_DTYPES:
        received = f"{type(tensor).__name__} of {tensor.dtype}" if hasattr(tensor, "dtype") else type(tensor).__name__
        raise TypeError(f"{name} must be a paddle.Tensor of float32, bfloat16 or float16, got {received}")
    _check_tensor(name, tensor)
    if not tensor.place._equals(place) and tensor.size:
        raise ValueError(f"{name} must be on the query's device, {place}, got {tensor.place}")
