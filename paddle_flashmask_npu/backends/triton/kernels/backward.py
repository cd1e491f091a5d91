"""The backward kernels: first the queries' gradient, and then the keys' and values'.

With ``probs = exp(logits - lse)``, ``d_probs = grad_out . v`` and ``delta = grad_out . out``, a score's gradient is
``d_scores = probs * (d_probs - delta)``. The package's docstring lists the arguments.
"""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from .parts import LOG2_E, dropout_keeps, load_tile, read_task, store_tile, tile_logits, visible_pairs


@triton.jit
def query_gradient(
    query, stride_qb, stride_qt, stride_qh,
    key, stride_kb, stride_kt, stride_kh,
    value, stride_vb, stride_vt, stride_vh,
    out, stride_ob, stride_ot, stride_oh, lse,
    grad_out, stride_dob, stride_dot, stride_doh,
    grad_query, stride_dqb, stride_dqt, stride_dqh,
    row_stats, padded_queries, tasks, spans, patterns, bits, queries, keys, heads, group_size,
    runs, padded_keys, block_mask, row_blocks, column_blocks, row_ids, column_ids, diagonal, origins, origin_rows,
    scale, qk_scale, cap, slopes, stride_slopes, first_head, row_key, column_key, threshold, dropout_scale,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    DIM: tl.constexpr, BLOCK_D: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_DV: tl.constexpr,
    RUNS: tl.constexpr, BLOCK_MASK: tl.constexpr, SOFTCAP: tl.constexpr, ALIBI: tl.constexpr, DROPOUT: tl.constexpr,
):  # fmt: skip
    """Write the gradient of ``BLOCK_M`` queries of one head, and their base-2 LSE and delta for `key_gradients`."""
    batch, head, strip, plane, span_bounds = read_task(tasks, tl.program_id(0))
    first_row = strip * BLOCK_M
    rows = first_row + tl.arange(0, BLOCK_M)
    query += batch * stride_qb + head * stride_qh
    key += batch * stride_kb + head // group_size * stride_kh
    value += batch * stride_vb + head // group_size * stride_vh
    out += batch * stride_ob + head * stride_oh
    grad_out += batch * stride_dob + head * stride_doh
    slopes += batch * stride_slopes + head
    head_origins = origins + (batch * heads + head) * origin_rows
    q = load_tile(query, first_row, stride_qt, queries, BLOCK_M, DIM, BLOCK_D, RAGGED=True)
    out_tile = load_tile(out, first_row, stride_ot, queries, BLOCK_M, VALUE_DIM, BLOCK_DV, RAGGED=True)
    d_out = load_tile(grad_out, first_row, stride_dot, queries, BLOCK_M, VALUE_DIM, BLOCK_DV, RAGGED=True)

    row_lse = tl.load(lse + (batch * heads + head) * queries + rows, mask=rows < queries, other=0.0) * LOG2_E
    delta = tl.sum(out_tile.to(tl.float32) * d_out.to(tl.float32), 1)
    row_stats += (batch * heads + head) * 2 * padded_queries
    tl.store(row_stats + rows, row_lse)
    tl.store(row_stats + padded_queries + rows, delta)

    dq = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    # The loop is compiled twice: for whole tiles, with no masking and no bounds checks, and for the others.
    for masked in tl.static_range(2):
        for span in range(tl.load(span_bounds + masked), tl.load(span_bounds + masked + 1)):
            for tile in range(tl.load(spans + 2 * span), tl.load(spans + 2 * span + 1)):
                first_column = tile * BLOCK_N
                columns = first_column + tl.arange(0, BLOCK_N)
                k = load_tile(key, first_column, stride_kt, keys, BLOCK_N, DIM, BLOCK_D, RAGGED=masked)
                v = load_tile(value, first_column, stride_vt, keys, BLOCK_N, VALUE_DIM, BLOCK_DV, RAGGED=masked)
                qk = tl.dot(q, tl.trans(k))
                logits, cap_derivative = tile_logits(
                    qk, rows, columns, qk_scale, cap, slopes, diagonal, column_ids, head_origins, origin_rows,
                    SOFTCAP, ALIBI, KEYS_FIRST=False,
                )  # fmt: skip
                capped_probs = tl.exp2(logits - row_lse[:, None]) * cap_derivative
                d_probs = tl.dot(d_out, tl.trans(v))
                if DROPOUT:
                    kept = dropout_keeps(
                        batch, first_head + head, rows, columns, row_ids, column_ids, row_key, column_key, threshold,
                        KEYS_FIRST=False,
                    )  # fmt: skip
                    d_probs = tl.where(kept, d_probs * dropout_scale, 0.0)
                d_scores = capped_probs * (d_probs - delta[:, None])
                if masked:
                    visible = visible_pairs(
                        plane, rows, columns, span, tile, patterns, bits,
                        runs, padded_keys, block_mask, row_blocks, column_blocks, row_ids, column_ids,
                        BLOCK_M, BLOCK_N, RUNS, BLOCK_MASK, KEYS_FIRST=False,
                    )  # fmt: skip
                    d_scores = tl.where(visible, d_scores, 0.0)
                dq = tl.dot(d_scores.to(k.dtype), k, dq)

    grad_query += batch * stride_dqb + head * stride_dqh
    store_tile(grad_query, first_row, stride_dqt, queries, dq * scale, BLOCK_M, DIM, BLOCK_D)


@triton.jit
def key_gradients(
    query, stride_qb, stride_qt, stride_qh,
    key, stride_kb, stride_kt, stride_kh,
    value, stride_vb, stride_vt, stride_vh,
    grad_out, stride_dob, stride_dot, stride_doh,
    grad_key, stride_dkb, stride_dkt, stride_dkh,
    grad_value, stride_dvb, stride_dvt, stride_dvh,
    row_stats, padded_queries, tasks, spans, patterns, bits, queries, keys, heads, group_size, program_heads,
    runs, padded_keys, block_mask, row_blocks, column_blocks, row_ids, column_ids, diagonal, origins, origin_rows,
    scale, qk_scale, cap, slopes, stride_slopes, first_head, row_key, column_key, threshold, dropout_scale,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    DIM: tl.constexpr, BLOCK_D: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_DV: tl.constexpr,
    RUNS: tl.constexpr, BLOCK_MASK: tl.constexpr, SOFTCAP: tl.constexpr, ALIBI: tl.constexpr, DROPOUT: tl.constexpr,
):  # fmt: skip
    """Write the gradients of ``BLOCK_N`` keys and values of one key head, summed over some query heads.

    The program has one task for each of ``program_heads`` query heads. If those are fewer than the group, the results
    have a head for each such part of a group, and `sum_heads` adds them up. The tiles lie ``[keys, queries]``.
    """
    first_task = tl.program_id(0) * program_heads
    batch, first_query_head, strip, _plane, _span_bounds = read_task(tasks, first_task)
    kv_head = first_query_head // group_size
    first_column = strip * BLOCK_N
    columns = first_column + tl.arange(0, BLOCK_N)
    key += batch * stride_kb + kv_head * stride_kh
    value += batch * stride_vb + kv_head * stride_vh
    k = load_tile(key, first_column, stride_kt, keys, BLOCK_N, DIM, BLOCK_D, RAGGED=True)
    v = load_tile(value, first_column, stride_vt, keys, BLOCK_N, VALUE_DIM, BLOCK_DV, RAGGED=True)

    dk = tl.zeros([BLOCK_N, BLOCK_D], tl.float32)
    dv = tl.zeros([BLOCK_N, BLOCK_DV], tl.float32)
    # The loop is compiled twice: for whole tiles, with no masking and no bounds checks, and for the others.
    for masked in tl.static_range(2):
        for task in range(first_task, first_task + program_heads):
            _batch, head, _strip, plane, span_bounds = read_task(tasks, task)
            head_query = query + batch * stride_qb + head * stride_qh
            head_grad_out = grad_out + batch * stride_dob + head * stride_doh
            head_stats = row_stats + (batch * heads + head) * 2 * padded_queries
            head_slope = slopes + batch * stride_slopes + head
            head_origins = origins + (batch * heads + head) * origin_rows
            for span in range(tl.load(span_bounds + masked), tl.load(span_bounds + masked + 1)):
                for tile in range(tl.load(spans + 2 * span), tl.load(spans + 2 * span + 1)):
                    first_row = tile * BLOCK_M
                    rows = first_row + tl.arange(0, BLOCK_M)
                    q = load_tile(head_query, first_row, stride_qt, queries, BLOCK_M, DIM, BLOCK_D, RAGGED=masked)
                    d_out = load_tile(
                        head_grad_out, first_row, stride_dot, queries, BLOCK_M, VALUE_DIM, BLOCK_DV, RAGGED=masked
                    )
                    qk = tl.dot(k, tl.trans(q))
                    logits, cap_derivative = tile_logits(
                        qk, rows, columns, qk_scale, cap, head_slope, diagonal, column_ids, head_origins, origin_rows,
                        SOFTCAP, ALIBI, KEYS_FIRST=True,
                    )  # fmt: skip
                    row_lse = tl.load(head_stats + rows)
                    probs = tl.exp2(logits - row_lse[None, :])
                    if masked:
                        visible = visible_pairs(
                            plane, rows, columns, span, tile, patterns, bits,
                            runs, padded_keys, block_mask, row_blocks, column_blocks, row_ids, column_ids,
                            BLOCK_M, BLOCK_N, RUNS, BLOCK_MASK, KEYS_FIRST=True,
                        )  # fmt: skip
                        probs = tl.where(visible, probs, 0.0)

                    d_probs = tl.dot(v, tl.trans(d_out))
                    kept_probs = probs
                    if DROPOUT:
                        kept = dropout_keeps(
                            batch, first_head + head, rows, columns, row_ids, column_ids, row_key, column_key,
                            threshold, KEYS_FIRST=True,
                        )  # fmt: skip
                        d_probs = tl.where(kept, d_probs * dropout_scale, 0.0)
                        kept_probs = tl.where(kept, probs, 0.0)
                    dv = tl.dot(kept_probs.to(q.dtype), d_out, dv)

                    capped_probs = probs * cap_derivative
                    delta = tl.load(head_stats + padded_queries + rows)
                    d_scores = capped_probs * (d_probs - delta[None, :])
                    if masked:  # A probability of 0 doesn't hide a product that overflowed.
                        d_scores = tl.where(visible, d_scores, 0.0)
                    dk = tl.dot(d_scores.to(q.dtype), q, dk)

    result_head = first_query_head // program_heads
    grad_key += batch * stride_dkb + result_head * stride_dkh
    grad_value += batch * stride_dvb + result_head * stride_dvh
    store_tile(grad_key, first_column, stride_dkt, keys, dk * scale, BLOCK_N, DIM, BLOCK_D)
    store_tile(grad_value, first_column, stride_dvt, keys, dv * dropout_scale, BLOCK_N, VALUE_DIM, BLOCK_DV)


@triton.jit
def sum_heads(parts, total, size, splits, dim, BLOCK: tl.constexpr):
    """Add up contiguous float32 ``[n, splits, dim]`` to ``[n, dim]``, which has ``size`` entries, in a fixed order."""
    entries = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    first_part = entries // dim * splits * dim + entries % dim
    acc = tl.zeros([BLOCK], tl.float32)
    for split in range(splits):
        acc += tl.load(parts + first_part + split * dim, mask=entries < size, other=0.0)
    tl.store(total + entries, acc.to(total.dtype.element_ty), mask=entries < size)
