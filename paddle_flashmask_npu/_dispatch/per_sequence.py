"""Packed attention in which each sequence has its own ALiBi slopes.

A backend takes one set of slopes for a whole batch row, so each sequence gets a call of its own.
"""

from itertools import pairwise

import paddle
from paddle import Tensor

from .._core.arrays import Ints
from .._core.paddle_compat import empty
from ..backends.contract import AttentionParams
from .autograd import Operands
from .local import attend


def attend_per_sequence(
    operands: Operands,
    params: AttentionParams,
    slopes: Tensor,
    backend: str | None,
    query_bounds: Ints,
    key_bounds: Ints,
    *,
    lse_gradient: bool,
) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE for ``slopes`` of ``[sequences, heads]`` and the given cumulative lengths."""
    all_rows = _slices(query_bounds, operands.query.shape[1])
    all_columns = _slices(key_bounds, operands.key.shape[1])
    queries = _split(operands.query, all_rows)
    keys = _split(operands.key, all_columns)
    values = _split(operands.value, all_columns)

    outs = []
    lses = []
    for number, (rows, columns) in enumerate(zip(all_rows, all_columns, strict=True)):
        if rows.start == rows.stop:
            continue
        own_operands = operands._replace(query=queries[number], key=keys[number], value=values[number])
        own_params = params._replace(
            mask=params.mask.slice(rows, columns),
            positions=params.positions.take(rows, columns),
            alibi_slopes=slopes[number : number + 1],
        )
        out, lse = attend(own_operands, own_params, backend, lse_gradient=lse_gradient)
        outs.append(out.astype("float32"))  # Paddle's concat has no bfloat16 gradient on the CPU.
        lses.append(lse)
    return paddle.concat(outs, axis=1).astype(operands.query.dtype), paddle.concat(lses, axis=2)


def _slices(bounds: Ints, tokens: int) -> list[slice]:
    """Return each sequence's tokens. The last one also takes any tail, which the mask hides."""
    return [slice(start, end) for start, end in pairwise([*bounds[:-1].tolist(), tokens])]


def _split(tensor: Tensor, parts: list[slice]) -> list[Tensor]:
    """Cut the token axis with one operator, because the gradient of each slice would be as large as the whole."""
    sizes = [part.stop - part.start for part in parts]
    pieces = iter(paddle.split(tensor.astype("float32"), [size for size in sizes if size], axis=1))
    no_tokens = empty([1, 0, *tensor.shape[2:]], tensor.dtype, tensor.place)
    return [next(pieces).astype(tensor.dtype) if size else no_tokens for size in sizes]
