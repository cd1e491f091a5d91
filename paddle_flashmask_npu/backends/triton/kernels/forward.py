"""The output and the LSE, by online softmax over one strip of queries."""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from .parts import LOG2_E, kept_in, load_tile, logits_of, read_task, store_tile, visible_in


@triton.jit
def attend(
    query, query_batch, query_token, query_head,
    key, key_batch, key_token, key_head,
    value, value_batch, value_token, value_head,
    out, out_batch, out_token, out_head, lse,
    tasks, spans, queries, keys, heads, group,
    runs, padded_keys, blocks, row_blocks, column_blocks, row_ids, column_ids, diagonal,
    gain, cap, slopes, slopes_batch, first_head, row_key, column_key, threshold, kept_gain,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    DIM: tl.constexpr, SPAN: tl.constexpr, VALUE_DIM: tl.constexpr, VALUE_SPAN: tl.constexpr,
    RUNS: tl.constexpr, BLOCKS: tl.constexpr, SOFTCAP: tl.constexpr, ALIBI: tl.constexpr, DROPOUT: tl.constexpr,
):  # fmt: skip
    batch, head, strip, plane, bounds = read_task(tasks, tl.program_id(0))
    first_row = strip * HEIGHT
    rows = first_row + tl.arange(0, HEIGHT)
    query += batch * query_batch + head * query_head
    key += batch * key_batch + head // group * key_head
    value += batch * value_batch + head // group * value_head
    slopes += batch * slopes_batch + head
    q = load_tile(query, first_row, query_token, queries, HEIGHT, DIM, SPAN, True)

    highest = tl.full([HEIGHT], -3.0e38, tl.float32)  # Finite, so that -inf less it is not NaN.
    total = tl.zeros([HEIGHT], tl.float32)
    weighted = tl.zeros([HEIGHT, VALUE_SPAN], tl.float32)
    for masked in tl.static_range(2):
        for span in range(tl.load(bounds + masked), tl.load(bounds + masked + 1)):
            for tile in range(tl.load(spans + 2 * span), tl.load(spans + 2 * span + 1)):
                first_column = tile * WIDTH
                columns = first_column + tl.arange(0, WIDTH)
                k = load_tile(key, first_column, key_token, keys, WIDTH, DIM, SPAN, masked)
                logits, _cap_slope = logits_of(
                    tl.dot(q, tl.trans(k)), rows, columns, gain, cap, slopes, diagonal, column_ids,
                    SOFTCAP, ALIBI, False,
                )  # fmt: skip
                if masked:
                    visible = visible_in(
                        plane, rows, columns, runs, padded_keys, blocks, row_blocks, column_blocks, row_ids, column_ids,
                        RUNS, BLOCKS, False,
                    )  # fmt: skip
                    logits = tl.where(visible, logits, float("-inf"))
                raised = tl.maximum(highest, tl.max(logits, 1))
                weights, fade = tl.exp2(logits - raised[:, None]), tl.exp2(highest - raised)
                highest, total = raised, total * fade + tl.sum(weights, 1)
                if DROPOUT:
                    kept = kept_in(
                        batch, first_head + head, rows, columns, row_ids, column_ids, row_key, column_key, threshold,
                        False,
                    )  # fmt: skip
                    weights = tl.where(kept, weights, 0.0)
                v = load_tile(value, first_column, value_token, keys, WIDTH, VALUE_DIM, VALUE_SPAN, masked)
                weighted = tl.dot(weights.to(v.dtype), v, weighted * fade[:, None])

    # A row that sees nothing has a total of 0: its output is 0, and its LSE is -inf.
    weighted *= (kept_gain / tl.where(total == 0.0, 1.0, total))[:, None]
    out += batch * out_batch + head * out_head
    store_tile(out, first_row, out_token, queries, weighted, HEIGHT, VALUE_DIM, VALUE_SPAN)
    lse += (batch * heads + head) * queries
    tl.store(lse + rows, (highest + tl.log2(total)) * (1.0 / LOG2_E), mask=rows < queries)
