// The queries' side of the backward pass.
#pragma once

#include "operands.h"
#include "scores.h"
#include "threads.h"

namespace flashmask {

constexpr int kQueryTile = 96;

// What all tasks share: each row's dO.O, and the float32 sum of the query's gradient.
class QueryState {
 public:
  QueryState(const Call& call, const Gradients& grads)
      : call_(call),
        grads_(grads),
        in_place_(grads.query.dtype == Dtype::kFloat32),
        expected_(call.batch * call.heads * call.queries),
        own_sums_(in_place_ ? 0 : call.batch * grads.query.batch_stride),
        sums_(grads.query) {
    if (!in_place_) sums_.data = reinterpret_cast<char*>(static_cast<float*>(own_sums_)), sums_.dtype = Dtype::kFloat32;
    for (const Tensor& result : {sums_, grads.query, grads.key, grads.value}) {
      prefer_huge_pages(result.data, call.batch * result.batch_stride * result.element_size());
    }
    each_row([&](int64_t batch, int64_t row, int64_t head, float* scratch) {
      float* const grad_out = scratch + round_up(call.value_dim, kLanes);
      load_row(call.out, batch, row, head, call.value_dim, scratch);
      load_row(grads.out, batch, row, head, call.value_dim, grad_out);
      Floats products{};
      for (int at = 0; at < call.value_dim; at += kLanes) products += load(scratch + at) * load(grad_out + at);
      expected_[call.lse_index(batch, row, head)] = sum_of_lanes(products);
      clear(sum(batch, row, head), call.dim);
    });
  }

  const Tensor& sums() const { return sums_; }
  float* sum(int64_t batch, int64_t row, int64_t head) const {
    return reinterpret_cast<float*>(sums_.row(batch, row, head));
  }
  float expected(int64_t index) const { return expected_[index]; }

  void finish() const {
    if (in_place_) return;
    each_row([&](int64_t batch, int64_t row, int64_t head, float* scratch) {
      load_row(sums_, batch, row, head, call_.dim, scratch);
      store_row(scratch, call_.dim, grads_.query.row(batch, row, head), grads_.query.dtype);
    });
  }

 private:
  template <class Visit>
  void each_row(Visit visit) const {
    const int64_t tokens = call_.batch * call_.queries, width = std::max(call_.dim, call_.value_dim);
    const int64_t step = ceil_div(1 << 19, call_.heads * width);  // A huge page of sums.
    share_tasks(call_, ceil_div(tokens, step), [&] {
      return [&, scratch = Buffer(2 * round_up(width, kLanes))](int64_t task) {
        for (int64_t token = task * step; token < std::min((task + 1) * step, tokens); ++token) {
          const int64_t batch = token / call_.queries, row = token % call_.queries;
          for (int64_t head = 0; head < call_.heads; ++head) visit(batch, row, head, scratch);
        }
      };
    });
  }

  const Call& call_;
  const Gradients& grads_;
  const bool in_place_;
  const Buffer expected_, own_sums_;
  Tensor sums_;
};

// Up to kQueryTile slots as operands, and their gradient from one block of keys.
class QueryTile {
 public:
  Slots<kQueryTile> slots;
  float lse[kQueryTile], expected[kQueryTile];
  const int stride, out_stride;
  const Buffer queries, grad_out, grad_queries;     // The first two are packed along their rows,
  float *const queries_down, *const grad_out_down;  // and these are the same, packed down them.

  explicit QueryTile(const Call& call)
      : stride(padded_stride(call.dim)),
        out_stride(padded_stride(call.value_dim)),
        queries(kPack * kQueryTile * stride),
        grad_out(kPack * kQueryTile * out_stride),
        grad_queries(kQueryTile * stride),
        queries_down(queries + (kPack - 1) * kQueryTile * stride),
        grad_out_down(grad_out + (kPack - 1) * kQueryTile * out_stride) {}

  void load_rows(const Call& call, const Gradients& grads, const QueryState& state, int64_t batch) {
    const float query_scale = call.query_scale();
    for (int n = 0; n < slots.count; ++n) {
      const int ahead = std::min(n + kRowsAhead, slots.count - 1);
      prefetch_row(call.query, batch, slots.row[ahead], slots.head[ahead], call.dim);
      prefetch_row(grads.out, batch, slots.row[ahead], slots.head[ahead], call.value_dim);
      const int64_t row = slots.row[n], head = slots.head[n], index = call.lse_index(batch, row, head);
      float *const query = queries + n * stride, *const out = grad_out + n * out_stride;
      lse[n] = std::max(call.lse[index], kLowest);
      expected[n] = state.expected(index);
      const bool finite = load_row(call.query, batch, row, head, call.dim, query, query_scale);
      if (!load_row(grads.out, batch, row, head, call.value_dim, out) || !finite) {
        // As for keys: the NaN must reach the keys that this row sees, and no others.
        clear(query, call.dim);
        clear(out, call.value_dim);
        lse[n] = kNotANumber;
      }
    }
    pack_both_ways(queries, stride, call.dim, queries_down);
    pack_both_ways(grad_out, out_stride, call.value_dim, grad_out_down);
    clear(grad_queries, slots.count * stride);
  }

  void add_gradient(const Call& call, const QueryState& state, int64_t batch) const {
    for (int n = 0; n < slots.count; ++n) {
      const int ahead = std::min(n + kRowsAhead, slots.count - 1);
      prefetch_row(state.sums(), batch, slots.row[ahead], slots.head[ahead], call.dim);
      add_row(grad_queries + n * stride, call.dim, state.sum(batch, slots.row[n], slots.head[n]), float(call.scale));
    }
  }

  Range ranks() const { return {slots.rank[0], slots.rank[slots.count - 1] + 1}; }

  Range slots_of(Range wanted) const {
    if (wanted.empty()) return {};
    if (wanted == ranks()) return {0, slots.count};
    const auto find = [&](int64_t rank) {
      return std::lower_bound(slots.rank, slots.rank + slots.count, rank) - slots.rank;
    };
    return {find(wanted.first), find(wanted.last)};
  }

 private:
  void pack_both_ways(float* rows, int row_stride, int dim, float* down) const {
    pack_down(rows, row_stride, {0, slots.count}, vectors_for(dim), down, row_stride);
    for (int n = 0; n < slots.count; ++n) pack_along(rows + n * row_stride, dim, rows + n * row_stride);
  }
};

}  // namespace flashmask
