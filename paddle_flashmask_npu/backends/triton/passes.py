"""The forward and backward passes as kernel launches, on any `Device`. They mean what `backends.contract` says.

Query, key, value, output and its gradient are bfloat16 or float16 ``[batch, length, heads, dim]``, with a dim of at
most `MAX_DIM` and a last stride of 1. The LSE and the slopes are contiguous.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache
from math import e, log2
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...masks import FlashMask
from ...masks.flashmask import Immutable
from ...masks.positions import Positions
from . import tables
from .device import Argument, Array, Device, Launch, pointer, stride
from .kernels.backward import key_gradients, query_gradient
from .kernels.forward import attend
from .tile_sizes import MAX_SIDE, TileSize

T = TypeVar("T")

_WIDEST_CAP = 1e18
"""A wider cap changes no score, and would push the kernel's quotient out of float32."""


class DropoutCodes(NamedTuple):
    """As `backends.dropout` defines them."""

    probability: float = 0.0
    threshold: int = 0
    row_key: int = 0
    column_key: int = 0


class Terms(NamedTuple):
    """`contract.AttentionParams`, without Paddle's types and without a bias."""

    pattern: tables.Pattern
    scale: float
    softcap: float | None = None
    alibi_slopes: Array | None = None
    alibi_sqrt: bool = False
    dropout: DropoutCodes | None = None
    first_head: int = 0


def forward(
    device: Device, query: Array, key: Array, value: Array, terms: Terms, *, float32_out: bool = False
) -> tuple[Array, Array]:
    """The output and the LSE."""
    batch, queries, heads, _ = query.shape
    out = device.empty((batch, queries, heads, value.shape[3]), "float32" if float32_out else query.dtype)
    lse = device.empty((batch, heads, queries), "float32")
    call = _Call(device, terms, query, key, value, out=out, lse=lse)
    call.start(attend, call.sizes.forward)
    return out, lse


def backward(
    device: Device,
    query: Array,
    key: Array,
    value: Array,
    out: Array,
    lse: Array,
    grad_out: Array,
    terms: Terms,
    *,
    float32_out: bool = False,
) -> tuple[Array, Array, Array]:
    """The gradients of the query, the key and the value."""
    batch, queries, heads, _ = query.shape
    d_query, d_key, d_value = (
        device.empty(x.shape, "float32" if float32_out else x.dtype) for x in (query, key, value)
    )
    row_terms = device.empty((batch * heads, 2, _whole_tiles(queries)), "float32")
    grads = {"grad_out": grad_out, "grad_query": d_query, "grad_key": d_key, "grad_value": d_value}
    call = _Call(device, terms, query, key, value, out=out, lse=lse, row_terms=row_terms, **grads)
    call.start(query_gradient, call.sizes.query_gradient)
    call.start(key_gradients, call.sizes.key_gradients, by_keys=True)
    return d_query, d_key, d_value


class _Call:
    """The arguments of one pass, from which each of its kernels takes those that it names."""

    def __init__(self, device: Device, terms: Terms, query: Array, key: Array, value: Array, **others: Array) -> None:
        batch, _, heads, dim = query.shape
        self.sizes = device.tile_sizes(max(dim, value.shape[3]))
        self._device, self._pattern, self._keeper = device, terms.pattern, _keeper_of(terms.pattern)
        self._counts = batch, heads, heads // key.shape[2]
        self._arguments = {
            **_array_arguments(query=query, key=key, value=value, **others),
            **self._mask_arguments(),
            **_score_arguments(terms),
            "heads": Argument(heads, "i32"),
            "group": Argument(heads // key.shape[2], "i32"),
        }
        self._constants = {
            "DIM": dim,
            "SPAN": _span(dim),
            "VALUE_DIM": value.shape[3],
            "VALUE_SPAN": _span(value.shape[3]),
            "RUNS": terms.pattern.mask.starts.shape[2],
            "SOFTCAP": terms.softcap is not None,
            "ALIBI": 0 if terms.alibi_slopes is None else 1 + terms.alibi_sqrt,
            "DROPOUT": terms.dropout is not None,
        }

    def start(self, kernel: Any, size: TileSize, *, by_keys: bool = False) -> None:
        layout = (*self._counts, size.height, size.width, by_keys)

        def upload_schedule() -> tuple[Array, Array, bool]:
            tasks, spans, splits_blocks = tables.schedule(self._pattern, *layout)
            return self._device.upload(tasks), self._device.upload(spans), splits_blocks

        tasks, spans, splits_blocks = self._kept(layout, upload_schedule)
        offered = self._arguments | {"tasks": pointer(tasks), "spans": pointer(spans)}
        arguments = {name: offered[name] for name in kernel.arg_names if not name.isupper()}
        constants = self._constants | {"HEIGHT": size.height, "WIDTH": size.width, "BLOCKS": splits_blocks}
        self._device.start(Launch(kernel, tasks.shape[0], size, arguments, constants))

    def _mask_arguments(self) -> dict[str, Argument]:
        pattern, upload = self._pattern, self._device.upload
        mask, positions, block_mask = pattern
        blocks = Array(0, "int8", (0, 0, 0), ())
        if block_mask is not None:
            blocks = self._kept("blocks", lambda: upload(pattern.each_plane(block_mask).astype(np.int8)))
        row_ids, column_ids, diagonal = positions.derived(
            ("triton", self._device),
            lambda: [upload(tables.padded(ids)) for ids in (positions.rows, positions.columns, positions.diagonal)],
        )
        runs = self._kept("runs", lambda: upload(tables.run_bounds(pattern)))
        return {
            **_array_arguments(runs=runs, blocks=blocks, row_ids=row_ids, column_ids=column_ids, diagonal=diagonal),
            "row_blocks": Argument(blocks.shape[1], "i32"),
            "column_blocks": Argument(blocks.shape[2], "i32"),
            "queries": Argument(mask.num_queries, "i32"),
            "keys": Argument(mask.num_keys, "i32"),
            "padded_queries": Argument(_whole_tiles(mask.num_queries), "i32", MAX_SIDE),
            "padded_keys": Argument(_whole_tiles(mask.num_keys), "i32", MAX_SIDE),
        }

    def _kept(self, name: Hashable, build: Callable[[], T]) -> T:
        return self._keeper.derived(("triton", self._device, name), build)


def _keeper_of(pattern: tables.Pattern) -> Immutable:
    """What holds a pattern's tables. Block masks can change at every step, so only the last few have theirs kept."""
    mask, positions, blocks = pattern
    return mask if blocks is None else _block_keeper(mask, positions, blocks.shape, blocks.tobytes())


@lru_cache(maxsize=16)
def _block_keeper(mask: FlashMask, positions: Positions, shape: tuple[int, ...], blocks: bytes) -> Immutable:
    return Immutable()


def _array_arguments(**arrays: Array) -> dict[str, Argument]:
    arguments = {name: pointer(array) for name, array in arrays.items()}
    for name, array in arrays.items():
        if len(array.shape) == 4:
            for axis, size, elements in zip(("batch", "token", "head"), array.shape, array.strides, strict=False):
                # An axis of one entry may have any stride, which must not cost a compile or the wide loads.
                arguments[f"{name}_{axis}"] = stride(elements if size > 1 else 0, within_tile=axis == "token")
    return arguments


def _score_arguments(terms: Terms) -> dict[str, Argument]:
    cap = 0.0 if terms.softcap is None else min(terms.softcap, _WIDEST_CAP)
    slopes, dropout = terms.alibi_slopes or Array(0, "float32", (1, 0), ()), terms.dropout or DropoutCodes()
    return {
        "scale": Argument(terms.scale, "fp32"),
        "gain": Argument(terms.scale / cap if cap else terms.scale * log2(e), "fp32"),
        "cap": Argument(cap * log2(e), "fp32"),
        "slopes": pointer(slopes)._replace(multiple_of=1),
        "slopes_batch": Argument(slopes.shape[1] if slopes.shape[0] > 1 else 0, "i32"),
        "first_head": Argument(terms.first_head, "i32"),
        "row_key": Argument(_signed(dropout.row_key), "i32"),
        "column_key": Argument(_signed(dropout.column_key), "i32"),
        "threshold": Argument(dropout.threshold, "i32"),
        "kept_gain": Argument(1 / (1 - dropout.probability), "fp32"),
    }


def _signed(word: int) -> int:
    return (word + 2**31) % 2**32 - 2**31


def _span(dim: int) -> int:
    """The width of a tile that holds this dim: a power of two that a matrix unit accepts."""
    return max(16, 1 << (dim - 1).bit_length())


def _whole_tiles(tokens: int) -> int:
    return tokens + -tokens % MAX_SIDE
