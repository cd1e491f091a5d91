"""The forward and backward passes as kernel launches, on any `Device`. They mean what `backends.contract` says.

Query, key, value, output and its gradient are bfloat16 or float16 ``[batch, length, heads, dim]``, with a dim of at
most `MAX_DIM` and a last stride of 1. The LSE and the slopes are contiguous.
"""

import math
from typing import Any, NamedTuple

from ..._core.arrays import ceil_div
from . import tables, uploads
from .device import Argument, Array, Device, Launch, pointer, stride
from .kernels.backward import key_gradients, query_gradient, sum_heads
from .kernels.forward import attend
from .tile_sizes import MAX_SIDE, TileSize

_LOG2_E = math.log2(math.e)

_WIDEST_CAP = 1e18
"""A wider cap changes no score, and would push the kernel's quotient out of float32."""

_STRIDE_PREFIXES = {
    "query": "stride_q",
    "key": "stride_k",
    "value": "stride_v",
    "out": "stride_o",
    "grad_query": "stride_dq",
    "grad_key": "stride_dk",
    "grad_value": "stride_dv",
    "grad_out": "stride_do",
}
"""The ``[batch, tokens, heads, dim]`` arrays. A prefix with ``b``, ``t`` or ``h`` after it names a stride argument."""

_SPLIT_BYTES = 2**28
"""The most scratch memory that splitting a group's heads over programs may take."""

_SUM_BLOCK = 1024
_SUM_SIZE = TileSize(block_m=0, block_n=0, num_warps=4, num_stages=1)


class DropoutCodes(NamedTuple):
    """The numbers that fix a dropout pattern, as `backends.dropout` defines them. The defaults drop nothing."""

    probability: float = 0.0
    threshold: int = 0
    row_key: int = 0
    column_key: int = 0


class KernelParams(NamedTuple):
    """`contract.AttentionParams`, without Paddle's types and without a bias."""

    pattern: tables.Pattern
    scale: float
    softcap: float | None = None
    alibi_slopes: Array | None = None
    alibi_sqrt: bool = False
    dropout: DropoutCodes | None = None
    first_head: int = 0
    alibi_origins: Array | None = None
    """Contiguous int32 ``[batch, heads, queries]``, as `backends.distant_rows` describes them."""


def forward(
    device: Device, query: Array, key: Array, value: Array, params: KernelParams, *, float32_out: bool = False
) -> tuple[Array, Array]:
    """Return the output, ``[batch, queries, heads, value dim]``, and the LSE, float32 ``[batch, heads, queries]``."""
    batch, queries, heads, _ = query.shape
    out = device.empty((batch, queries, heads, value.shape[3]), "float32" if float32_out else query.dtype)
    lse = device.empty((batch, heads, queries), "float32")
    # The backward pass's tables go in the same upload. One query is a step of generation, which has no use for them.
    work = _work(device, query, value)[: 1 if queries == 1 else None]
    mask_tables, (schedule, *_) = uploads.tables_for(device, params.pattern, batch, heads, key.shape[2], work)
    launcher = _Launcher(device, params, query=query, key=key, value=value, out=out, lse=lse, **mask_tables)
    launcher.start(attend, schedule)
    return out, lse


def backward(
    device: Device,
    query: Array,
    key: Array,
    value: Array,
    out: Array,
    lse: Array,
    grad_out: Array,
    params: KernelParams,
    *,
    float32_out: bool = False,
    split_groups: bool = True,
) -> tuple[Array, Array, Array]:
    """Return the gradients of the query, the key and the value.

    With ``split_groups``, the query heads of one key head may be split over programs, if the GPU would else be idle.
    """
    batch, queries, heads, dim = query.shape
    _, keys, kv_heads, value_dim = value.shape
    work = _work(device, query, value, split_groups=split_groups)
    mask_tables, (_, by_queries, by_keys) = uploads.tables_for(device, params.pattern, batch, heads, kv_heads, work)

    grad_dtype = "float32" if float32_out else query.dtype
    grad_query = device.empty(query.shape, grad_dtype)
    grad_key = device.empty(key.shape, grad_dtype)
    grad_value = device.empty(value.shape, grad_dtype)
    splits = heads // kv_heads // by_keys.program_heads
    key_parts = grad_key if splits == 1 else device.empty((batch, keys, kv_heads * splits, dim), "float32")
    value_parts = grad_value if splits == 1 else device.empty((batch, keys, kv_heads * splits, value_dim), "float32")
    launcher = _Launcher(
        device,
        params,
        query=query,
        key=key,
        value=value,
        out=out,
        lse=lse,
        grad_out=grad_out,
        grad_query=grad_query,
        grad_key=key_parts,
        grad_value=value_parts,
        row_stats=device.empty((batch * heads, 2, tables.padded_length(queries)), "float32"),
        **mask_tables,
    )
    # The order matters: the first kernel fills row_stats for the second.
    launcher.start(query_gradient, by_queries)
    launcher.start(key_gradients, by_keys)
    if splits > 1:
        device.start(_sum_launch(key_parts, grad_key, splits))
        device.start(_sum_launch(value_parts, grad_value, splits))
    return grad_query, grad_key, grad_value


def _work(device: Device, query: Array, value: Array, *, split_groups: bool = True) -> tuple[uploads.Work, ...]:
    """Return the work of the forward kernel, of the query's gradient, and of the keys' gradients."""
    batch, _, heads, dim = query.shape
    _, keys, kv_heads, value_dim = value.shape
    widest = max(dim, value_dim)
    sizes = device.tile_sizes(widest)
    # At most this much float32 holds one more part of the keys' and the values' gradients.
    bytes_per_split = 2 * 4 * batch * keys * kv_heads * widest
    most_splits = min(heads // kv_heads, _SPLIT_BYTES // bytes_per_split) if split_groups else 1
    return (
        uploads.Work(size=sizes.forward),
        uploads.Work(size=sizes.query_gradient),
        uploads.Work(size=sizes.key_gradients, by_keys=True, most_splits=most_splits),
    )


def _sum_launch(parts: Array, total: Array, splits: int) -> Launch:
    """Return the launch that adds up each ``splits`` neighbouring heads of ``parts`` to one head of ``total``."""
    size = math.prod(total.shape)
    arguments = {
        "parts": pointer(parts),
        "total": pointer(total),
        "size": Argument(size, "i32"),
        "splits": Argument(splits, "i32"),
        "dim": Argument(total.shape[3], "i32"),
    }
    programs = ceil_div(size, _SUM_BLOCK)
    return Launch(sum_heads, programs=programs, size=_SUM_SIZE, arguments=arguments, constants={"BLOCK": _SUM_BLOCK})


class _Launcher:
    """Holds the arguments of one pass by name. Each of the pass's kernels takes those that it names."""

    def __init__(self, device: Device, params: KernelParams, **arrays: Array) -> None:
        """``arrays`` are the kernels' inputs and outputs, among them ``query``, ``value`` and the mask's tables."""
        _, _, self._heads, dim = arrays["query"].shape
        _, _, kv_heads, value_dim = arrays["value"].shape
        self._group_size = self._heads // kv_heads
        self._device = device
        self._pattern = params.pattern

        # An argument holds only an address, so the arrays must stay here until the kernels are queued.
        self._arrays = arrays
        self._arguments = _array_arguments(arrays) | self._size_arguments() | _score_arguments(params)
        self._constants = {
            "DIM": dim,
            "BLOCK_D": _block_dim(dim),
            "VALUE_DIM": value_dim,
            "BLOCK_DV": _block_dim(value_dim),
            "RUNS": params.pattern.runs,
            "SOFTCAP": params.softcap is not None,
            "ALIBI": _alibi_mode(params),
            "DROPOUT": params.dropout is not None,
        }

    def start(self, kernel: Any, schedule: uploads.DeviceSchedule) -> None:
        """Queue a kernel, with the programs of a schedule."""
        size = schedule.size
        offered = self._arguments | {name: pointer(array) for name, array in schedule.arrays.items()}
        offered["program_heads"] = Argument(schedule.program_heads, "i32")
        tile_constants = {"BLOCK_M": size.block_m, "BLOCK_N": size.block_n, "BLOCK_MASK": schedule.splits_blocks}
        launch = Launch(
            kernel=kernel,
            programs=schedule.arrays["tasks"].shape[0],
            size=size,
            arguments={name: offered[name] for name in kernel.arg_names if not name.isupper()},
            constants=self._constants | tile_constants,
        )
        self._device.start(launch)

    def _size_arguments(self) -> dict[str, Argument]:
        """Return the counts of heads, tokens and blocks that the kernels take."""
        mask = self._pattern.mask
        _, row_blocks, column_blocks = self._arrays["block_mask"].shape
        return {
            "heads": Argument(self._heads, "i32"),
            "group_size": Argument(self._group_size, "i32"),
            "queries": Argument(mask.num_queries, "i32"),
            "keys": Argument(mask.num_keys, "i32"),
            "padded_queries": Argument(tables.padded_length(mask.num_queries), "i32", multiple_of=MAX_SIDE),
            "padded_keys": Argument(tables.padded_length(mask.num_keys), "i32", multiple_of=MAX_SIDE),
            "row_blocks": Argument(row_blocks, "i32"),
            "column_blocks": Argument(column_blocks, "i32"),
        }


def _array_arguments(arrays: dict[str, Array]) -> dict[str, Argument]:
    """Return each array's address, and the batch, token and head strides of those that have them."""
    arguments = {name: pointer(array) for name, array in arrays.items()}
    for name in arrays.keys() & _STRIDE_PREFIXES.keys():
        array = arrays[name]
        for axis, letter in enumerate("bth"):
            # An axis of one entry may have any stride, which must not cost a compile or the wide loads.
            elements = array.strides[axis] if array.shape[axis] > 1 else 0
            arguments[_STRIDE_PREFIXES[name] + letter] = stride(elements, within_tile=letter == "t")
    return arguments


def _score_arguments(params: KernelParams) -> dict[str, Argument]:
    """Return the arguments for the scale, the soft cap, ALiBi and dropout. A term that is off gets unread ones."""
    # The kernels take exponentials in base 2, so the last factor of a logit carries log2(e).
    cap = 0.0 if params.softcap is None else min(params.softcap, _WIDEST_CAP)
    qk_scale = params.scale / cap if cap else params.scale * _LOG2_E
    origins = params.alibi_origins or Array(address=0, dtype="int32", shape=(0, 0, 0), strides=())
    slopes = params.alibi_slopes or Array(address=0, dtype="float32", shape=(1, 0), strides=())
    slope_batch, slope_heads = slopes.shape
    dropout = params.dropout or DropoutCodes()
    return {
        "scale": Argument(params.scale, "fp32"),
        "qk_scale": Argument(qk_scale, "fp32"),
        "cap": Argument(cap * _LOG2_E, "fp32"),
        "slopes": pointer(slopes)._replace(multiple_of=1),
        "stride_slopes": Argument(slope_heads if slope_batch > 1 else 0, "i32"),
        "origins": pointer(origins)._replace(multiple_of=1),
        "origin_rows": Argument(origins.shape[2], "i32"),
        "first_head": Argument(params.first_head, "i32"),
        "row_key": Argument(_as_int32(dropout.row_key), "i32"),
        "column_key": Argument(_as_int32(dropout.column_key), "i32"),
        "threshold": Argument(dropout.threshold, "i32"),
        "dropout_scale": Argument(1 / (1 - dropout.probability), "fp32"),
    }


def _alibi_mode(params: KernelParams) -> int:
    """Return the kernels' ``ALIBI``: 0 for none, 1 for the distance, and 2 for its root."""
    if params.alibi_slopes is None:
        return 0
    return 2 if params.alibi_sqrt else 1


def _as_int32(word: int) -> int:
    """Return the signed integer that has the same 32 bits as an unsigned one."""
    return (word + 2**31) % 2**32 - 2**31


def _block_dim(dim: int) -> int:
    """Return the width of a tile that holds this head dim: a power of two, and at least the 16 of a matrix unit."""
    return max(16, 1 << (dim - 1).bit_length())
