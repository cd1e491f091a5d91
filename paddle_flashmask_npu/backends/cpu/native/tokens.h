// The two sides of a grid of scores: a list of slots and a list of keys. Each keeps one array for every fact that
// the mask and the score terms need, so that a vector load reads that fact for kLanes tokens.
#pragma once

#include "args.h"
#include "functions.h"
#include "mask.h"
#include "rows.h"

namespace flashmask {

// Up to kCapacity slots. A slot is one query row of one head.
template <int kCapacity>
struct SlotList {
  int count;
  int32_t row[kCapacity];
  int32_t head[kCapacity];
  int32_t mask_row[kCapacity];  // What the keys' runs are compared with. It ascends. Except in NSA, it is the row.

  // These are set only for a call with score terms.
  int32_t diagonal[kCapacity];
  int32_t alibi_origin[kCapacity];
  float alibi_slope[kCapacity];
  uint32_t dropout_code[kCapacity];
  int64_t bias_offset[kCapacity];  // Of the slot's row of the bias.

  // Lists some of the slots of `heads` heads from `first_head` on, which are numbered row by row.
  // Slots [1, 4) of heads 6 and 7 are (row 0, head 7), (row 1, head 6) and (row 1, head 7).
  void assign(Range slots, int64_t first_head, int64_t heads) {
    count = slots.size();
    int64_t next_row = slots.begin / heads;
    int64_t next_head = slots.begin % heads;
    for (int i = 0; i < count; ++i) {
      row[i] = int32_t(next_row);
      mask_row[i] = int32_t(next_row);
      head[i] = int32_t(first_head + next_head);
      if (++next_head == heads) {
        next_head = 0;
        ++next_row;
      }
    }
  }

  // Makes the list ready for a grid: pads its last vector with copies of its last slot, and looks up the score terms.
  void prepare(const ScoreTerms* terms, int64_t batch) {
    const int padded_count = vectors_for(count) * kLanes;
    for (int i = count; i < padded_count; ++i) {
      row[i] = row[i - 1];
      head[i] = head[i - 1];
      mask_row[i] = mask_row[i - 1];
    }
    if (!terms) return;
    for (int i = 0; i < padded_count; ++i) look_up_terms(*terms, batch, i);
  }

  // From the first slot's mask row to the last's.
  Range mask_rows() const { return {mask_row[0], mask_row[count - 1] + 1}; }

  // The positions in this list of the slots whose mask rows are in `wanted`.
  Range find_mask_rows(Range wanted) const {
    if (wanted.empty()) return {};
    if (wanted == mask_rows()) return {0, count};
    const auto first_from = [&](int64_t bound) {
      return std::lower_bound(mask_row, mask_row + count, bound) - mask_row;
    };
    return {first_from(wanted.begin), first_from(wanted.end)};
  }

  // The slot to prefetch while slot i is being loaded.
  int ahead_of(int i) const { return std::min(i + kPrefetchDistance, count - 1); }

 private:
  // Fills in slot i's share of each score term.
  void look_up_terms(const ScoreTerms& terms, int64_t batch, int i) {
    const int32_t global_row = terms.rows[row[i]];

    diagonal[i] = terms.diagonal[row[i]];
    alibi_slope[i] = terms.slopes ? terms.slopes[batch * terms.slopes_batch_stride + head[i]] : 0;
    if (terms.origins) {
      alibi_origin[i] =
          terms.origins[batch * terms.origins_batch_stride + head[i] * terms.origins_head_stride + row[i]];
    }

    const uint32_t batch_code = mix(uint32_t(terms.dropout_row_key + batch));
    const uint32_t head_code = mix(batch_code + uint32_t(terms.first_head + head[i]));
    dropout_code[i] = mix(head_code + uint32_t(global_row));

    bias_offset[i] =
        batch * terms.bias_batch_stride + head[i] * terms.bias_head_stride + row[i] * terms.bias_row_stride;
  }
};

// Up to kCapacity keys of one head. They need not be neighbours.
template <int kCapacity>
struct KeyList {
  int count;
  int32_t token[kCapacity];  // Each key's index in the key tensor.
  RunTable<kCapacity> runs;

  // These are set only for a call with score terms.
  int32_t column[kCapacity];  // Each key's position in the whole sequence.
  uint32_t dropout_code[kCapacity];

  // Adds a key, with the runs that the mask gives it.
  void append(int64_t key, const MaskPlane& plane) {
    token[count] = int32_t(key);
    runs.copy_runs(count, plane, key);
    ++count;
  }

  // Adds a key that one run of rows sees.
  void append(int64_t key, Range rows) {
    token[count] = int32_t(key);
    runs.set_only_run(count, rows);
    ++count;
  }

  // Makes the list ready for a grid: pads its last vector with hidden copies of its last key, and looks up the terms.
  void prepare(const ScoreTerms* terms) {
    const int padded_count = vectors_for(count) * kLanes;
    for (int j = count; j < padded_count; ++j) {
      token[j] = token[j - 1];
      runs.hide(j);
    }
    if (!terms) return;
    for (int j = 0; j < padded_count; ++j) {
      column[j] = terms->columns[token[j]];
      dropout_code[j] = mix(uint32_t(terms->dropout_column_key + column[j]));
    }
  }
};

}  // namespace flashmask
