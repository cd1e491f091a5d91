"""The gradients: first the queries', over strips of queries, then the keys' and values', over strips of keys."""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from .parts import LOG2_E, kept_in, load_tile, logits_of, read_task, store_tile, visible_in


@triton.jit
def query_gradient(
    query, query_batch, query_token, query_head,
    key, key_batch, key_token, key_head,
    value, value_batch, value_token, value_head,
    out, out_batch, out_token, out_head, lse,
    grad_out, grad_out_batch, grad_out_token, grad_out_head,
    grad_query, grad_query_batch, grad_query_token, grad_query_head,
    row_terms, padded_queries, tasks, spans, queries, keys, heads, group,
    runs, padded_keys, blocks, row_blocks, column_blocks, row_ids, column_ids, diagonal,
    scale, gain, cap, slopes, slopes_batch, first_head, row_key, column_key, threshold, kept_gain,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    DIM: tl.constexpr, SPAN: tl.constexpr, VALUE_DIM: tl.constexpr, VALUE_SPAN: tl.constexpr,
    RUNS: tl.constexpr, BLOCKS: tl.constexpr, SOFTCAP: tl.constexpr, ALIBI: tl.constexpr, DROPOUT: tl.constexpr,
):  # fmt: skip
    """Also fills ``row_terms``, for `key_gradients`."""
    batch, head, strip, plane, bounds = read_task(tasks, tl.program_id(0))
    first_row = strip * HEIGHT
    rows = first_row + tl.arange(0, HEIGHT)
    query += batch * query_batch + head * query_head
    key += batch * key_batch + head // group * key_head
    value += batch * value_batch + head // group * value_head
    out += batch * out_batch + head * out_head
    grad_out += batch * grad_out_batch + head * grad_out_head
    slopes += batch * slopes_batch + head
    q = load_tile(query, first_row, query_token, queries, HEIGHT, DIM, SPAN, True)
    o = load_tile(out, first_row, out_token, queries, HEIGHT, VALUE_DIM, VALUE_SPAN, True)
    d_out = load_tile(grad_out, first_row, grad_out_token, queries, HEIGHT, VALUE_DIM, VALUE_SPAN, True)

    row_lse = tl.load(lse + (batch * heads + head) * queries + rows, mask=rows < queries, other=0.0) * LOG2_E
    expected = tl.sum(o.to(tl.float32) * d_out.to(tl.float32), 1)
    row_terms += (batch * heads + head) * 2 * padded_queries
    tl.store(row_terms + rows, row_lse)
    tl.store(row_terms + padded_queries + rows, expected)

    d_query = tl.zeros([HEIGHT, SPAN], tl.float32)
    for masked in tl.static_range(2):
        for span in range(tl.load(bounds + masked), tl.load(bounds + masked + 1)):
            for tile in range(tl.load(spans + 2 * span), tl.load(spans + 2 * span + 1)):
                first_column = tile * WIDTH
                columns = first_column + tl.arange(0, WIDTH)
                k = load_tile(key, first_column, key_token, keys, WIDTH, DIM, SPAN, masked)
                v = load_tile(value, first_column, value_token, keys, WIDTH, VALUE_DIM, VALUE_SPAN, masked)
                logits, cap_slope = logits_of(
                    tl.dot(q, tl.trans(k)), rows, columns, gain, cap, slopes, diagonal, column_ids,
                    SOFTCAP, ALIBI, False,
                )  # fmt: skip
                weights = tl.exp2(logits - row_lse[:, None]) * cap_slope
                d_weights = tl.dot(d_out, tl.trans(v))
                if DROPOUT:
                    kept = kept_in(
                        batch, first_head + head, rows, columns, row_ids, column_ids, row_key, column_key, threshold,
                        False,
                    )  # fmt: skip
                    d_weights = tl.where(kept, d_weights * kept_gain, 0.0)
                d_scores = weights * (d_weights - expected[:, None])
                if masked:
                    visible = visible_in(
                        plane, rows, columns, runs, padded_keys, blocks, row_blocks, column_blocks, row_ids, column_ids,
                        RUNS, BLOCKS, False,
                    )  # fmt: skip
                    d_scores = tl.where(visible, d_scores, 0.0)
                d_query = tl.dot(d_scores.to(k.dtype), k, d_query)

    grad_query += batch * grad_query_batch + head * grad_query_head
    store_tile(grad_query, first_row, grad_query_token, queries, d_query * scale, HEIGHT, DIM, SPAN)


@triton.jit
def key_gradients(
    query, query_batch, query_token, query_head,
    key, key_batch, key_token, key_head,
    value, value_batch, value_token, value_head,
    grad_out, grad_out_batch, grad_out_token, grad_out_head,
    grad_key, grad_key_batch, grad_key_token, grad_key_head,
    grad_value, grad_value_batch, grad_value_token, grad_value_head,
    row_terms, padded_queries, tasks, spans, queries, keys, heads, group,
    runs, padded_keys, blocks, row_blocks, column_blocks, row_ids, column_ids, diagonal,
    scale, gain, cap, slopes, slopes_batch, first_head, row_key, column_key, threshold, kept_gain,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    DIM: tl.constexpr, SPAN: tl.constexpr, VALUE_DIM: tl.constexpr, VALUE_SPAN: tl.constexpr,
    RUNS: tl.constexpr, BLOCKS: tl.constexpr, SOFTCAP: tl.constexpr, ALIBI: tl.constexpr, DROPOUT: tl.constexpr,
):  # fmt: skip
    """A program does one task for each query head of its key head. Its tiles lie ``[keys, queries]``."""
    first_task = tl.program_id(0) * group
    batch, leader, strip, _plane, _bounds = read_task(tasks, first_task)
    kv_head, first_column = leader // group, strip * WIDTH
    columns = first_column + tl.arange(0, WIDTH)
    key += batch * key_batch + kv_head * key_head
    value += batch * value_batch + kv_head * value_head
    k = load_tile(key, first_column, key_token, keys, WIDTH, DIM, SPAN, True)
    v = load_tile(value, first_column, value_token, keys, WIDTH, VALUE_DIM, VALUE_SPAN, True)

    d_key, d_value = tl.zeros([WIDTH, SPAN], tl.float32), tl.zeros([WIDTH, VALUE_SPAN], tl.float32)
    for masked in tl.static_range(2):
        for task in range(first_task, first_task + group):
            _batch, head, _strip, plane, bounds = read_task(tasks, task)
            own_query = query + batch * query_batch + head * query_head
            own_grad_out = grad_out + batch * grad_out_batch + head * grad_out_head
            own_terms = row_terms + (batch * heads + head) * 2 * padded_queries
            own_slope = slopes + batch * slopes_batch + head
            for span in range(tl.load(bounds + masked), tl.load(bounds + masked + 1)):
                for tile in range(tl.load(spans + 2 * span), tl.load(spans + 2 * span + 1)):
                    first_row = tile * HEIGHT
                    rows = first_row + tl.arange(0, HEIGHT)
                    q = load_tile(own_query, first_row, query_token, queries, HEIGHT, DIM, SPAN, masked)
                    d_out = load_tile(
                        own_grad_out, first_row, grad_out_token, queries, HEIGHT, VALUE_DIM, VALUE_SPAN, masked
                    )
                    logits, cap_slope = logits_of(
                        tl.dot(k, tl.trans(q)), rows, columns, gain, cap, own_slope, diagonal, column_ids,
                        SOFTCAP, ALIBI, True,
                    )  # fmt: skip
                    weights = tl.exp2(logits - tl.load(own_terms + rows)[None, :])
                    if masked:
                        visible = visible_in(
                            plane, rows, columns, runs, padded_keys, blocks, row_blocks, column_blocks,
                            row_ids, column_ids, RUNS, BLOCKS, True,
                        )  # fmt: skip
                        weights = tl.where(visible, weights, 0.0)
                    d_weights, kept_weights = tl.dot(v, tl.trans(d_out)), weights
                    if DROPOUT:
                        kept = kept_in(
                            batch, first_head + head, rows, columns, row_ids, column_ids, row_key, column_key,
                            threshold, True,
                        )  # fmt: skip
                        d_weights = tl.where(kept, d_weights * kept_gain, 0.0)
                        kept_weights = tl.where(kept, weights, 0.0)
                    d_value = tl.dot(kept_weights.to(q.dtype), d_out, d_value)
                    d_scores = weights * cap_slope * (d_weights - tl.load(own_terms + padded_queries + rows)[None, :])
                    if masked:  # A weight of 0 doesn't hide a product that overflowed.
                        d_scores = tl.where(visible, d_scores, 0.0)
                    d_key = tl.dot(d_scores.to(q.dtype), q, d_key)

    grad_key += batch * grad_key_batch + kv_head * grad_key_head
    grad_value += batch * grad_value_batch + kv_head * grad_value_head
    store_tile(grad_key, first_column, grad_key_token, keys, d_key * scale, WIDTH, DIM, SPAN)
    store_tile(grad_value, first_column, grad_value_token, keys, d_value * kept_gain, WIDTH, VALUE_DIM, VALUE_SPAN)
