"""What the kernels share. ``KEYS_FIRST`` says that a tile lies ``[keys, queries]``, and not ``[queries, keys]``."""
# Triton reads annotations as instructions, so only compile-time arguments have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def read_task(tasks, number):
    """A task's batch row, query head, tile and plane, and the address of its three span bounds."""
    task = tasks + tl.cast(number, tl.int64) * 7
    batch, head, plane = tl.load(task).to(tl.int64), tl.load(task + 1).to(tl.int64), tl.load(task + 3).to(tl.int64)
    return batch, head, tl.load(task + 2), plane, task + 4


@triton.jit
def _addresses(base, first, stride, TOKENS: tl.constexpr, SPAN: tl.constexpr):
    # The launcher makes a stride 64 bits wide if offsets within a tile need that.
    within = tl.arange(0, TOKENS)[:, None] * stride + tl.arange(0, SPAN)[None, :]
    return base + tl.cast(first, tl.int64) * stride + within


@triton.jit
def load_tile(
    base, first, stride, count, TOKENS: tl.constexpr, DIM: tl.constexpr, SPAN: tl.constexpr, RAGGED: tl.constexpr
):
    """``[TOKENS, SPAN]`` from token ``first`` on. Zeros fill it past ``DIM`` and, if ``RAGGED``, past ``count``."""
    addresses = _addresses(base, first, stride, TOKENS, SPAN)
    if RAGGED:
        inside = (first + tl.arange(0, TOKENS))[:, None] < count
        if DIM < SPAN:
            inside = inside & (tl.arange(0, SPAN)[None, :] < DIM)
        tile = tl.load(addresses, mask=inside, other=0.0)
    elif DIM < SPAN:
        tile = tl.load(addresses, mask=tl.arange(0, SPAN)[None, :] < DIM, other=0.0)
    else:
        tile = tl.load(addresses)
    return tile


@triton.jit
def store_tile(base, first, stride, count, tile, TOKENS: tl.constexpr, DIM: tl.constexpr, SPAN: tl.constexpr):
    inside = (first + tl.arange(0, TOKENS))[:, None] < count
    if DIM < SPAN:
        inside = inside & (tl.arange(0, SPAN)[None, :] < DIM)
    tl.store(_addresses(base, first, stride, TOKENS, SPAN), tile.to(base.dtype.element_ty), mask=inside)


@triton.jit
def _crossed(of_rows, of_columns, KEYS_FIRST: tl.constexpr):
    """Two vectors, laid out to broadcast against a tile."""
    if KEYS_FIRST:
        by_row, by_column = of_rows[None, :], of_columns[:, None]
    else:
        by_row, by_column = of_rows[:, None], of_columns[None, :]
    return by_row, by_column


@triton.jit
def _tanh(x):
    # No library tanh exists on every target. The quotient cancels near 0, where a large cap would magnify its error.
    square = x * x
    series = x + x * square * (square * (2.0 / 15.0) - 1.0 / 3.0)
    return tl.where(square < 1.0 / 64.0, series, 1.0 - 2.0 / (tl.exp2(x * (2.0 * LOG2_E)) + 1.0))


@triton.jit
def logits_of(
    products, rows, columns, gain, cap, slope_at, diagonal, column_ids,
    SOFTCAP: tl.constexpr, ALIBI: tl.constexpr, KEYS_FIRST: tl.constexpr,
):  # fmt: skip
    """A tile's logits, and the soft cap's derivative."""
    logits, cap_slope = products * gain, 1.0
    if SOFTCAP:
        squashed = _tanh(logits)
        logits, cap_slope = squashed * cap, 1.0 - squashed * squashed
    if ALIBI:
        # float32 holds every position exactly, and converting two vectors is cheaper than converting a tile.
        centres, places = tl.load(diagonal + rows).to(tl.float32), tl.load(column_ids + columns).to(tl.float32)
        centre, place = _crossed(centres, places, KEYS_FIRST)
        distance = tl.abs(centre - place)
        if ALIBI == 2:
            distance = tl.sqrt(distance)
        logits -= distance * (tl.load(slope_at) * LOG2_E)
    return logits, cap_slope


@triton.jit
def _in_run(bounds, padded_keys, rows, columns, KEYS_FIRST: tl.constexpr):
    row, start = _crossed(rows, tl.load(bounds + columns), KEYS_FIRST)
    row, end = _crossed(rows, tl.load(bounds + padded_keys + columns), KEYS_FIRST)
    return (start <= row) & (row < end)


@triton.jit
def visible_in(
    plane, rows, columns, runs, padded_keys, blocks, row_blocks, column_blocks, row_ids, column_ids,
    RUNS: tl.constexpr, BLOCKS: tl.constexpr, KEYS_FIRST: tl.constexpr,
):  # fmt: skip
    """Which pairs of a tile are visible. None past the last query or key is."""
    bounds = runs + plane * (2 * RUNS) * padded_keys
    visible = _in_run(bounds, padded_keys, rows, columns, KEYS_FIRST)
    for run in tl.static_range(1, RUNS):
        visible = visible | _in_run(bounds + 2 * run * padded_keys, padded_keys, rows, columns, KEYS_FIRST)
    if BLOCKS:
        row_starts = (plane * row_blocks + tl.load(row_ids + rows) // 128) * column_blocks
        row_start, column = _crossed(row_starts, tl.load(column_ids + columns) // 128, KEYS_FIRST)
        visible = visible & (tl.load(blocks + row_start + column) != 0)
    return visible


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def kept_in(batch, head, rows, columns, row_ids, column_ids, row_key, column_key, threshold, KEYS_FIRST: tl.constexpr):
    """Which pairs of a tile dropout keeps, for a global head. `backends.dropout` defines the pattern."""
    head_code = _mix(_mix(row_key.to(tl.uint32) + batch.to(tl.uint32)) + head.to(tl.uint32))
    row_codes = _mix(head_code + tl.load(row_ids + rows).to(tl.uint32))
    column_codes = _mix(column_key.to(tl.uint32) + tl.load(column_ids + columns).to(tl.uint32))
    row_code, column_code = _crossed(row_codes, column_codes, KEYS_FIRST)
    return (_mix(row_code + column_code) >> 8).to(tl.int32) >= threshold
