// The query's gradient, to which several tasks of a backward pass may add.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "rows.h"
#include "threads.h"

namespace flashmask {

// The rows to whose gradient a task may add, for the query heads of one key head.
struct TaskRows {
  int64_t kv_head;  // Counted over all the batch rows.
  Range rows;
};

// A row that lies in one task's rows alone goes straight to the result. The others are *shared*, and are summed in
// float32: in the result if it is float32, and else in a buffer that holds only them.
//
//   row       0 1 2 3 4
//   task 0    # # # . .
//   task 1    . . # # .      row 2 is shared, and finish() zeroes row 4
//
// Nothing is zeroed beforehand, since a slot's first gradient is stored and not added.
class QueryGradient {
 public:
  QueryGradient(const PassArgs& args, const TensorView& result, const std::vector<TaskRows>& tasks)
      : args_(args),
        result_(result),
        writer_(result, args.batch, args.dim),
        group_(args.heads_per_kv_head()),
        sums_in_place_(result.dtype == Dtype::kFloat32),
        shared_(find_shared_rows(tasks)),
        own_sums_(sums_in_place_ ? 0 : shared_.back().rows_before * group_ * args.dim),
        has_gradient_(args.batch * args.heads * args.queries) {}

  // The address of a slot's float32 sums, or null if its row is not shared.
  float* sums_of(int64_t batch, int64_t row, int64_t head) const {
    const int64_t at = (batch * args_.kv_heads + head / group_) * args_.queries + row;
    const auto ends_before = [&](const SharedRows& shared) { return shared.rows.end <= at; };
    const SharedRows& next = *std::partition_point(shared_.begin(), shared_.end(), ends_before);
    if (at < next.rows.begin) return nullptr;
    if (sums_in_place_) return reinterpret_cast<float*>(result_.row(batch, row, head));
    const int64_t shared_row = next.rows_before + at - next.rows.begin;
    return own_sums_ + (shared_row * group_ + head % group_) * args_.dim;
  }

  // Adds scale * gradient to a slot's, where `sums` is from sums_of(). The caller must have waited for its turn.
  void add(int64_t batch, int64_t row, int64_t head, float* sums, const float* gradient, float scale) {
    const bool is_first = !std::exchange(has_gradient_[args_.lse_index(batch, row, head)], true);
    if (!sums) {
      writer_.write(batch, row, head, gradient, scale);
    } else if (is_first) {
      store_row(gradient, args_.dim, reinterpret_cast<char*>(sums), Dtype::kFloat32, scale);
    } else {
      add_row(gradient, args_.dim, sums, scale);
    }
  }

  // Zeroes the slots that got no gradient, and rounds the buffer's sums into the result.
  void finish() const {
    constexpr int64_t kFloatsPerTask = 1 << 19;
    const int64_t token_count = args_.batch * args_.queries;
    const int64_t tokens_per_task = ceil_div(kFloatsPerTask, args_.heads * args_.dim);
    parallel_for(args_, ceil_div(token_count, tokens_per_task), [&] {
      return [&](int64_t task) {
        const Range tokens = nth_piece(task, tokens_per_task, token_count);
        for (int64_t token = tokens.begin; token < tokens.end; ++token) {
          finish_row(token / args_.queries, token % args_.queries);
        }
      };
    });
  }

 private:
  // Neighbouring shared rows. Here the rows of all key heads lie end to end.
  struct SharedRows {
    Range rows;
    int64_t rows_before;  // That are shared.
  };

  // Returns the shared rows in ascending order, and then an empty range that lies past every row.
  std::vector<SharedRows> find_shared_rows(const std::vector<TaskRows>& tasks) const {
    std::vector<Range> claims;
    claims.reserve(tasks.size());
    for (const auto& [kv_head, rows] : tasks) {
      if (!rows.empty()) claims.push_back({kv_head * args_.queries + rows.begin, kv_head * args_.queries + rows.end});
    }
    std::sort(claims.begin(), claims.end(), [](Range claim, Range other) { return claim.begin < other.begin; });

    std::vector<SharedRows> shared;
    int64_t shared_count = 0;
    int64_t claimed_end = 0;
    int64_t shared_end = 0;
    for (const Range claim : claims) {
      const Range newly_shared = claim.intersect({shared_end, claimed_end});
      claimed_end = std::max(claimed_end, claim.end);
      if (newly_shared.empty()) continue;
      shared.push_back({.rows = newly_shared, .rows_before = shared_count});
      shared_count += newly_shared.size();
      shared_end = newly_shared.end;
    }
    shared.push_back({.rows = {INT64_MAX, INT64_MAX}, .rows_before = shared_count});
    return shared;
  }

  void finish_row(int64_t batch, int64_t row) const {
    for (int64_t head = 0; head < args_.heads; ++head) {
      if (!has_gradient_[args_.lse_index(batch, row, head)]) {
        writer_.write_zeros(batch, row, head);
      } else if (const float* const sums = sums_in_place_ ? nullptr : sums_of(batch, row, head)) {
        writer_.write(batch, row, head, sums, 1);
      }
    }
  }

  const PassArgs& args_;
  const TensorView& result_;
  const ResultWriter writer_;
  const int64_t group_;  // Query heads for each key head.
  const bool sums_in_place_;
  const std::vector<SharedRows> shared_;
  const Buffer own_sums_;              // [shared rows][group_][dim], or empty if the sums are in place.
  std::vector<uint8_t> has_gradient_;  // [batch, heads, queries]
};

}  // namespace flashmask
