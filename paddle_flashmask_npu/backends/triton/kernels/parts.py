"""What the kernels share. ``KEYS_FIRST`` says that a tile lies ``[keys, queries]``, and not ``[queries, keys]``."""
# Triton reads annotations as instructions, so only compile-time arguments have them.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def read_task(tasks, number):
    """Return a task's batch row, query head, strip and plane, and the address of its three bounds in ``spans``."""
    task = tasks + tl.cast(number, tl.int64) * 7
    batch = tl.load(task).to(tl.int64)
    head = tl.load(task + 1).to(tl.int64)
    plane = tl.load(task + 3).to(tl.int64)
    strip = tl.load(task + 2)
    return batch, head, strip, plane, task + 4


@triton.jit
def _tile_addresses(base, first, stride, TOKENS: tl.constexpr, BLOCK_D: tl.constexpr):
    """Return the ``[TOKENS, BLOCK_D]`` addresses of one head's tokens, from token ``first`` on."""
    # The launcher makes a stride 64 bits wide if offsets within a tile need that.
    within_tile = tl.arange(0, TOKENS)[:, None] * stride + tl.arange(0, BLOCK_D)[None, :]
    return base + tl.cast(first, tl.int64) * stride + within_tile


@triton.jit
def load_tile(
    base, first, stride, length, TOKENS: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, RAGGED: tl.constexpr
):
    """Load ``[TOKENS, BLOCK_D]`` from token ``first`` on, with zeros past ``DIM`` and, if ``RAGGED``, ``length``."""
    addresses = _tile_addresses(base, first, stride, TOKENS, BLOCK_D)
    if RAGGED:
        inside = (first + tl.arange(0, TOKENS))[:, None] < length
        if DIM < BLOCK_D:
            inside = inside & (tl.arange(0, BLOCK_D)[None, :] < DIM)
        tile = tl.load(addresses, mask=inside, other=0.0)
    elif DIM < BLOCK_D:
        tile = tl.load(addresses, mask=tl.arange(0, BLOCK_D)[None, :] < DIM, other=0.0)
    else:
        tile = tl.load(addresses)
    return tile


@triton.jit
def store_tile(base, first, stride, length, tile, TOKENS: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    """Store ``[TOKENS, BLOCK_D]`` from token ``first`` on, in the array's dtype, up to ``length`` and ``DIM``."""
    inside = (first + tl.arange(0, TOKENS))[:, None] < length
    if DIM < BLOCK_D:
        inside = inside & (tl.arange(0, BLOCK_D)[None, :] < DIM)
    addresses = _tile_addresses(base, first, stride, TOKENS, BLOCK_D)
    tl.store(addresses, tile.to(base.dtype.element_ty), mask=inside)


@triton.jit
def _along_tile(of_rows, of_columns, KEYS_FIRST: tl.constexpr):
    """Give a vector over the queries and a vector over the keys the shapes that broadcast against a tile."""
    if KEYS_FIRST:
        by_row = of_rows[None, :]
        by_column = of_columns[:, None]
    else:
        by_row = of_rows[:, None]
        by_column = of_columns[None, :]
    return by_row, by_column


@triton.jit
def _tanh(value):
    """Return tanh, which no library offers on every target."""
    # The quotient cancels near 0, where a large cap would magnify its error. There we take the Taylor series.
    square = value * value
    series = value + value * square * (square * (2.0 / 15.0) - 1.0 / 3.0)
    near_zero = square < 1.0 / 64.0
    quotient = 1.0 - 2.0 / (tl.exp2(value * (2.0 * LOG2_E)) + 1.0)
    return tl.where(near_zero, series, quotient)


@triton.jit
def tile_logits(
    qk, rows, columns, qk_scale, cap, slope_address, diagonal, column_ids, origins, origin_rows,
    SOFTCAP: tl.constexpr, ALIBI: tl.constexpr, KEYS_FIRST: tl.constexpr,
):  # fmt: skip
    """Scale, cap and add ALiBi to a tile of ``q.k``. Return the base-2 logits, and the soft cap's derivative."""
    logits = qk * qk_scale
    cap_derivative = 1.0
    if SOFTCAP:
        squashed = _tanh(logits)
        logits = squashed * cap
        cap_derivative = 1.0 - squashed * squashed
    if ALIBI:
        # float32 holds every position exactly, and converting two vectors is cheaper than converting a tile.
        query_positions = tl.load(diagonal + rows).to(tl.float32)
        key_positions = tl.load(column_ids + columns).to(tl.float32)
        query_position, key_position = _along_tile(query_positions, key_positions, KEYS_FIRST)
        distance = tl.abs(query_position - key_position)
        row_origins = tl.load(origins + rows, mask=rows < origin_rows, other=0).to(tl.float32)
        origin, _key_position = _along_tile(row_origins, key_positions, KEYS_FIRST)
        excess = distance - origin
        if ALIBI == 2:
            # This equals the difference of the two roots, which would cancel. The divisor is 0 or at least 1.
            excess = excess / tl.maximum(tl.sqrt(distance) + tl.sqrt(origin), 1.0)
        logits -= excess * (tl.load(slope_address) * LOG2_E)
    return logits, cap_derivative


@triton.jit
def _in_run(bounds, padded_keys, rows, columns, KEYS_FIRST: tl.constexpr):
    """Return which pairs of a tile lie in one run, whose ``[2, padded_keys]`` starts and ends are at ``bounds``."""
    row, start = _along_tile(rows, tl.load(bounds + columns), KEYS_FIRST)
    row, end = _along_tile(rows, tl.load(bounds + padded_keys + columns), KEYS_FIRST)
    return (start <= row) & (row < end)


@triton.jit
def _in_pattern(pattern, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, KEYS_FIRST: tl.constexpr):
    """Return the bits of a tile, from its ``[BLOCK_M / 32, BLOCK_N]`` words at ``pattern``."""
    rows = tl.arange(0, BLOCK_M)
    columns = tl.arange(0, BLOCK_N)
    row, word = _along_tile(rows, tl.load(pattern + columns), KEYS_FIRST)
    for number in tl.static_range(1, BLOCK_M // 32):
        row, later_word = _along_tile(rows, tl.load(pattern + number * BLOCK_N + columns), KEYS_FIRST)
        word = tl.where(row >= 32 * number, later_word, word)
    return ((word >> (row & 31)) & 1) != 0


@triton.jit
def visible_pairs(
    plane, rows, columns, span, tile, patterns, bits,
    runs, padded_keys, block_mask, row_blocks, column_blocks, row_ids, column_ids,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, RUNS: tl.constexpr, BLOCK_MASK: tl.constexpr,
    KEYS_FIRST: tl.constexpr,
):  # fmt: skip
    """Return which pairs of a span's tile the mask and the block mask leave visible.

    Pairs past the end of the axis that the program walks along are hidden.
    """
    if RUNS == 0:
        pattern = tl.load(patterns + tl.load(patterns + span) + tile).to(tl.int64)
        visible = _in_pattern(bits + pattern * (BLOCK_M // 32 * BLOCK_N), BLOCK_M, BLOCK_N, KEYS_FIRST)
    else:
        bounds = runs + plane * (2 * RUNS) * padded_keys
        visible = _in_run(bounds, padded_keys, rows, columns, KEYS_FIRST)
        for run in tl.static_range(1, RUNS):
            visible = visible | _in_run(bounds + 2 * run * padded_keys, padded_keys, rows, columns, KEYS_FIRST)
    if BLOCK_MASK:
        # A block is 128 by 128 global positions.
        row_offsets = (plane * row_blocks + tl.load(row_ids + rows) // 128) * column_blocks
        column_offsets = tl.load(column_ids + columns) // 128
        row_offset, column_offset = _along_tile(row_offsets, column_offsets, KEYS_FIRST)
        visible = visible & (tl.load(block_mask + row_offset + column_offset) != 0)
    return visible


@triton.jit
def _mix(word):
    """Return the 32-bit hash that `backends.dropout` uses."""
    word = (word ^ (word >> 16)) * 0x21F0AAAD
    word = (word ^ (word >> 15)) * 0x735A2D97
    return word ^ (word >> 15)


@triton.jit
def dropout_keeps(
    batch, head, rows, columns, row_ids, column_ids, row_key, column_key, threshold, KEYS_FIRST: tl.constexpr
):
    """Return which pairs of a tile dropout keeps: those whose hash of batch row, global head and positions is high."""
    head_code = _mix(_mix(row_key.to(tl.uint32) + batch.to(tl.uint32)) + head.to(tl.uint32))
    row_codes = _mix(head_code + tl.load(row_ids + rows).to(tl.uint32))
    column_codes = _mix(column_key.to(tl.uint32) + tl.load(column_ids + columns).to(tl.uint32))
    row_code, column_code = _along_tile(row_codes, column_codes, KEYS_FIRST)
    return (_mix(row_code + column_code) >> 8).to(tl.int32) >= threshold
