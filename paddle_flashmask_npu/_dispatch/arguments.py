"""Checks of attention's tensors and score terms. Each gives what a backend takes, or raises a clear error."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from .._core.checks import FLOAT32_MAX, MAX_HEAD_DIM, MAX_TOKENS, check_bool, check_float, host_array
from .._core.paddle_compat import Place, autocast_dtype, same_place
from .._core.tensors import FLOAT_DTYPES, cast, on_device, place_of, with_batch_axis
from ..masks.tiles import block_mask_array

Layout = tuple[str, ...]
"""The names of the axes of the query, the key and the value."""
BATCHED: Layout = ("batch", "length", "heads", "dim")
PACKED: Layout = ("tokens", "heads", "dim")

# A list, not a set: `in` then tries identity first, and hashing a dtype is slow.
_ALLOWED_DTYPES = [(dtype, dtype, dtype) for dtype in FLOAT_DTYPES]
_SMALLEST_SOFTCAP = 1e-30


class Sizes(NamedTuple):
    """The sizes of one attention call."""

    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    dim: int


def checked_inputs(query: Any, key: Any, value: Any, layout: Layout) -> tuple[Tensor, Tensor, Tensor, Sizes, Place]:
    """Return the query, key and value as ``[batch, length, heads, dim]``, then their sizes and their device.

    Under ``auto_cast`` the tensors are cast as Paddle's own attention would cast them.
    """
    _check_dense_tensor("query", query)
    _check_dense_tensor("key", key)
    _check_dense_tensor("value", value)
    sizes = _checked_sizes(tuple(query.shape), tuple(key.shape), tuple(value.shape), layout)

    place = query.place
    if 0 in sizes:  # An empty tensor can drift to the CPU, so its device says nothing.
        place = place if sizes.queries and sizes.batch else place_of(key)
    elif not (same_place(place, key.place) and same_place(place, value.place)):
        raise ValueError(f"query, key and value must be on one device, got {place}, {key.place} and {value.place}")

    amp_dtype = None if place.is_cpu_place() else autocast_dtype()
    if amp_dtype is not None:
        query, key, value = (_autocast(tensor, amp_dtype) for tensor in (query, key, value))
    if (query.dtype, key.dtype, value.dtype) not in _ALLOWED_DTYPES:
        raise TypeError(
            "query, key and value must all be float32, all bfloat16 or all float16, "
            f"got {query.dtype}, {key.dtype} and {value.dtype}"
        )
    if layout is PACKED:
        query, key, value = (with_batch_axis(tensor) for tensor in (query, key, value))
    return query, key, value, sizes, place


def _autocast(tensor: Tensor, amp_dtype: Any) -> Tensor:
    return tensor.astype(amp_dtype) if tensor.dtype in FLOAT_DTYPES else tensor


@lru_cache(64)
def _checked_sizes(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...], layout: Layout) -> Sizes:
    """Return the sizes that the three shapes agree on. In both layouts the last axes are length, heads and dim."""
    axes = f"[{', '.join(layout)}]"

    def error(rule: str) -> ValueError:
        return ValueError(f"query, key and value {rule}; got {list(q)}, {list(k)} and {list(v)}")

    if not len(q) == len(k) == len(v) == len(layout):
        raise error(f"must each be {axes}")
    queries, heads, dim = q[-3:]
    keys, kv_heads, key_dim = k[-3:]
    if k[:-1] != v[:-1] or q[:-3] != k[:-3] or dim != key_dim:
        raise error(
            f"must be {axes}, where key and value differ only in dim, and query and key only in length and heads"
        )
    if not heads or not kv_heads or heads % kv_heads:
        raise error(f"are {axes}, and query heads must be a multiple of key heads")
    if not (0 < dim <= MAX_HEAD_DIM and 0 < v[-1] <= MAX_HEAD_DIM) or max(queries, keys) > MAX_TOKENS:
        raise error(f"must have dims in 1..{MAX_HEAD_DIM} and at most {MAX_TOKENS} tokens")
    batch = 1 if layout == PACKED else q[0]
    return Sizes(batch=batch, queries=queries, keys=keys, heads=heads, kv_heads=kv_heads, dim=dim)


def checked_scale(softmax_scale: Any, dim: int) -> float:
    """Return the factor on ``q.k``, which is ``dim ** -0.5`` by default."""
    return dim**-0.5 if softmax_scale is None else check_float("softmax_scale", softmax_scale)


def checked_softcap(softcap: Any) -> float:
    cap = check_float("softcap", softcap)
    if cap < _SMALLEST_SOFTCAP:
        raise ValueError(f"softcap must be positive, or None for no cap, got {softcap}")
    return cap


def checked_slopes(slopes: Any, batch: int, heads: int, place: Place) -> Tensor:
    """Return ALiBi's slopes as contiguous float32 ``[batch or 1, heads]`` on the query's device."""
    is_tensor = isinstance(slopes, Tensor)
    if is_tensor and not slopes.stop_gradient and paddle.is_grad_enabled():
        raise ValueError("alibi_slopes get no gradient, but these ask for one; detach them, or learn a bias instead")
    # Slopes that are already on the accelerator are not read, since that would wait for it.
    if not is_tensor or slopes.place.is_cpu_place() or not same_place(slopes.place, place):
        array = host_array("alibi_slopes", slopes)
        if not (np.abs(array.astype(np.float64)) < FLOAT32_MAX).all():
            raise ValueError(f"alibi_slopes must be finite, got {array.tolist()!r:.80}")
        slopes = on_device(array.astype(np.float32), place)
    if list(slopes.shape) not in ([heads], [1, heads], [batch, heads]):
        raise ValueError(f"alibi_slopes must be [heads] or [batch, heads] = [{batch}, {heads}], got {slopes.shape}")
    return cast(slopes.detach(), paddle.float32).reshape([-1, heads]).contiguous()


def checked_sink(sink: Any, heads: int, place: Place) -> Tensor:
    _check_float_tensor("sink", sink, place)
    if list(sink.shape) != [heads]:
        raise ValueError(f"sink must hold one logit for each query head, [{heads}], got {list(sink.shape)}")
    return sink


def checked_bias(bias: Any, sizes: Sizes, place: Place) -> Tensor:
    """Return the bias with four axes, each of which is 1 or matches ``[batch, heads, queries, keys]``."""
    _check_float_tensor("bias", bias, place)
    missing_axes = 4 - bias.ndim
    shape = [1] * missing_axes + list(bias.shape)
    target = [sizes.batch, sizes.heads, sizes.queries, sizes.keys]
    if missing_axes < 0 or any(size not in (1, wanted) for size, wanted in zip(shape, target, strict=True)):
        raise ValueError(f"bias must broadcast to [batch, heads, queries, keys] = {target}, got {list(bias.shape)}")
    return bias.unsqueeze(list(range(missing_axes))) if missing_axes else bias


def checked_block_mask(block_mask: Any, sizes: Sizes) -> NDArray[np.bool_]:
    """Return Paddle's block mask as booleans on the host, ``[batch, heads, row blocks, column blocks]``."""
    array = block_mask_array(block_mask, sizes.queries, sizes.keys)
    check_batch_and_heads("block_mask", array.shape, sizes)
    return array


def check_batch_and_heads(name: str, shape: tuple[int, ...], sizes: Sizes) -> None:
    """Raise unless a mask of ``shape``, which starts with its batch size and head count, can serve the call."""
    if shape[0] not in (1, sizes.batch):
        raise ValueError(f"{name} must have a batch size of 1 or the query's {sizes.batch}, got {shape[0]}")
    if shape[1] not in (1, sizes.kv_heads, sizes.heads):
        raise ValueError(
            f"{name} must have 1 head, the key's {sizes.kv_heads} or the query's {sizes.heads}, got {shape[1]}"
        )


def check_single_rank(group: Any) -> None:
    """Raise unless Paddle's ``group=`` argument asks for no context parallelism."""
    if group is None:
        return
    if not hasattr(group, "nranks"):
        raise TypeError(f"group must be None or a paddle.distributed group, got {type(group).__name__}")
    if group.nranks != 1:
        raise ValueError(
            f"group must be None or hold one rank, got {group.nranks} ranks; to share a sequence among ranks, use "
            "paddle_flashmask_npu.parallel.ContextParallel(group).attention"
        )


def checked_lse_gradient(lse_gradient: Any, return_softmax_lse: bool) -> bool:
    if check_bool("lse_gradient", lse_gradient) and not return_softmax_lse:
        raise ValueError("lse_gradient=True needs return_softmax_lse=True, as there is otherwise no LSE to use")
    return bool(lse_gradient)


def _check_dense_tensor(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a paddle.Tensor in dynamic-graph mode, got {type(tensor).__name__}")
    if not tensor.is_dense():
        raise TypeError(
            f"{name} must be an ordinary tensor, got a sparse, distributed or uninitialised one; "
            "pass its dense form, or this rank's local tensor"
        )


def _check_float_tensor(name: str, tensor: Any, place: Place) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in FLOAT_DTYPES:
        received = f"{type(tensor).__name__} of {tensor.dtype}" if hasattr(tensor, "dtype") else type(tensor).__name__
        raise TypeError(f"{name} must be a paddle.Tensor of float32, bfloat16 or float16, got {received}")
    _check_dense_tensor(name, tensor)
    if not same_place(tensor.place, place) and tensor.size:
        raise ValueError(f"{name} must be on the query's device, {place}, got {tensor.place}")
