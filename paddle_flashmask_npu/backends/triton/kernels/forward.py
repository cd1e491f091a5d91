"""The forward kernel. The package's docstring lists its arguments."""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from .parts import LOG2_E, dropout_keeps, load_tile, read_task, store_tile, tile_logits, visible_pairs


@triton.jit
def attend(
    query, stride_qb, stride_qt, stride_qh,
    key, stride_kb, stride_kt, stride_kh,
    value, stride_vb, stride_vt, stride_vh,
    out, stride_ob, stride_ot, stride_oh, lse,
    tasks, spans, patterns, bits, queries, keys, heads, group_size,
    runs, padded_keys, block_mask, row_blocks, column_blocks, row_ids, column_ids, diagonal, origins, origin_rows,
    qk_scale, cap, slopes, stride_slopes, first_head, row_key, column_key, threshold, dropout_scale,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    DIM: tl.constexpr, BLOCK_D: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_DV: tl.constexpr,
    RUNS: tl.constexpr, BLOCK_MASK: tl.constexpr, SOFTCAP: tl.constexpr, ALIBI: tl.constexpr, DROPOUT: tl.constexpr,
):  # fmt: skip
    """Write the output and the LSE of ``BLOCK_M`` queries of one head, by online softmax over their live tiles."""
    batch, head, strip, plane, span_bounds = read_task(tasks, tl.program_id(0))
    first_row = strip * BLOCK_M
    rows = first_row + tl.arange(0, BLOCK_M)
    query += batch * stride_qb + head * stride_qh
    key += batch * stride_kb + head // group_size * stride_kh
    value += batch * stride_vb + head // group_size * stride_vh
    slopes += batch * stride_slopes + head
    head_origins = origins + (batch * heads + head) * origin_rows
    q = load_tile(query, first_row, stride_qt, queries, BLOCK_M, DIM, BLOCK_D, RAGGED=True)

    row_max = tl.full([BLOCK_M], -3.0e38, tl.float32)  # Finite, so that -inf less it is not NaN.
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_DV], tl.float32)
    # The loop is compiled twice: for whole tiles, with no masking and no bounds checks, and for the others.
    for masked in tl.static_range(2):
        for span in range(tl.load(span_bounds + masked), tl.load(span_bounds + masked + 1)):
            for tile in range(tl.load(spans + 2 * span), tl.load(spans + 2 * span + 1)):
                first_column = tile * BLOCK_N
                columns = first_column + tl.arange(0, BLOCK_N)
                k = load_tile(key, first_column, stride_kt, keys, BLOCK_N, DIM, BLOCK_D, RAGGED=masked)
                qk = tl.dot(q, tl.trans(k))
                logits, _cap_derivative = tile_logits(
                    qk, rows, columns, qk_scale, cap, slopes, diagonal, column_ids, head_origins, origin_rows,
                    SOFTCAP, ALIBI, KEYS_FIRST=False,
                )  # fmt: skip
                if masked:
                    visible = visible_pairs(
                        plane, rows, columns, span, tile, patterns, bits,
                        runs, padded_keys, block_mask, row_blocks, column_blocks, row_ids, column_ids,
                        BLOCK_M, BLOCK_N, RUNS, BLOCK_MASK, KEYS_FIRST=False,
                    )  # fmt: skip
                    logits = tl.where(visible, logits, float("-inf"))

                # What was summed so far is relative to the old maximum, and is rescaled to the new one.
                new_max = tl.maximum(row_max, tl.max(logits, 1))
                probs = tl.exp2(logits - new_max[:, None])
                rescale = tl.exp2(row_max - new_max)
                row_sum = row_sum * rescale + tl.sum(probs, 1)
                row_max = new_max

                if DROPOUT:
                    kept = dropout_keeps(
                        batch, first_head + head, rows, columns, row_ids, column_ids, row_key, column_key, threshold,
                        KEYS_FIRST=False,
                    )  # fmt: skip
                    probs = tl.where(kept, probs, 0.0)
                v = load_tile(value, first_column, stride_vt, keys, BLOCK_N, VALUE_DIM, BLOCK_DV, RAGGED=masked)
                acc = tl.dot(probs.to(v.dtype), v, acc * rescale[:, None])

    # A row that sees nothing has a sum of 0: its output is 0, and its LSE is -inf.
    acc *= (dropout_scale / tl.where(row_sum == 0.0, 1.0, row_sum))[:, None]
    out += batch * stride_ob + head * stride_oh
    store_tile(out, first_row, stride_ot, queries, acc, BLOCK_M, VALUE_DIM, BLOCK_DV)
    lse += (batch * heads + head) * queries
    tl.store(lse + rows, (row_max + tl.log2(row_sum)) * (1.0 / LOG2_E), mask=rows < queries)
