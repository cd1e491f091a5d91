// Which query heads are worked on together.
#pragma once

#include "args.h"
#include "mask.h"
#include "tile_table.h"

namespace flashmask {

// A bundle is the query heads of one batch row that share both their keys and their mask, so that one loaded key
// serves them all. That is a key head's whole group, unless each query head has a mask or a table of its own.
//
// With 2 batch rows, 4 heads, 2 key heads and one mask, bundle 3 is heads 2 and 3 of batch row 1. Its slots are
// (row 0, head 2), (row 0, head 3), (row 1, head 2), and so on.
class HeadBundles {
 public:
  const int64_t heads;  // In each bundle.
  const int64_t slots;  // In each bundle.
  const int64_t per_batch_row;
  const int64_t count;

  HeadBundles(const PassArgs& args, const MaskArgs& mask, const TableArgs* table)
      : heads(mask.heads > args.kv_heads || (table && args.kv_heads % table->heads) ? 1 : args.heads_per_kv_head()),
        slots(args.queries * heads),
        per_batch_row(args.heads / heads),
        count(args.batch * per_batch_row),
        args_(args),
        mask_(mask),
        table_(table) {}

  int64_t batch_of(int64_t bundle) const { return bundle / per_batch_row; }
  int64_t first_head_of(int64_t bundle) const { return bundle % per_batch_row * heads; }
  int64_t kv_head_of(int64_t bundle) const { return first_head_of(bundle) / args_.heads_per_kv_head(); }

  // The rows that some slots belong to, and all the slots of some rows.
  Range rows_of(Range some_slots) const { return {some_slots.begin / heads, ceil_div(some_slots.end, heads)}; }
  Range slots_of(Range rows) const { return {rows.begin * heads, rows.end * heads}; }

  // A plane is one batch row and head of the mask. Several bundles may share one.
  int64_t plane_count() const { return mask_.batch * mask_.heads; }
  MaskPlane plane(int64_t index) const { return MaskPlane::of(mask_, index, args_.keys); }
  int64_t plane_index_of(int64_t bundle) const { return plane_index_among(mask_.batch, mask_.heads, bundle); }

  // A bundle's plane of the table. `own_tokens` are the queries in the forward pass, and the keys in the backward pass.
  TablePlane table_of(int64_t bundle, int64_t own_tokens) const {
    if (!table_) return {};
    return TablePlane(*table_, plane_index_among(table_->batch, table_->heads, bundle), own_tokens);
  }

  // An upper bound on one head's visible pairs, on average. It is exact without a table.
  int64_t pairs_per_head() const {
    const int64_t in_runs = mask_.visible_pairs / plane_count();
    if (!table_) return in_runs;
    return std::min(in_runs, table_->live_tiles * kTableSide * kTableSide / (table_->batch * table_->heads));
  }

 private:
  // Which of an array's [batch_rows][head_count] planes serves a bundle.
  int64_t plane_index_among(int64_t batch_rows, int64_t head_count, int64_t bundle) const {
    return batch_of(bundle) % batch_rows * head_count + first_head_of(bundle) / (args_.heads / head_count);
  }

  const PassArgs& args_;
  const MaskArgs& mask_;
  const TableArgs* table_;
};

}  // namespace flashmask
