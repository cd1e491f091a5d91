// The queries' side of the backward pass.
#pragma once

#include "operands.h"
#include "rows.h"
#include "threads.h"
#include "tokens.h"

namespace flashmask {

constexpr int kQueryTile = 96;

// What all the tasks of a backward pass share: each slot's delta, and the float32 sums of dQ.
class QueryState {
 public:
  // Computes delta = dO . O for every slot, and zeroes the sums.
  QueryState(const PassArgs& args, const GradArgs& grads)
      : args_(args),
        grads_(grads),
        sums_in_place_(grads.query.dtype == Dtype::kFloat32),
        delta_(args.batch * args.heads * args.queries),
        own_sums_(sums_in_place_ ? 0 : args.batch * grads.query.batch_stride),
        sums_(grads.query) {
    if (!sums_in_place_) {
      sums_.data = reinterpret_cast<char*>(static_cast<float*>(own_sums_));
      sums_.dtype = Dtype::kFloat32;
    }
    for (const TensorView& result : {sums_, grads.query, grads.key, grads.value}) prefer_huge_pages(result, args.batch);

    for_each_slot([&](int64_t batch, int64_t row, int64_t head, float* scratch) {
      float* const out = scratch;
      float* const grad_out = scratch + round_up(args.value_dim, kLanes);
      load_row(args.out, batch, row, head, args.value_dim, out);
      load_row(grads.out, batch, row, head, args.value_dim, grad_out);
      Floats products{};
      for (int at = 0; at < args.value_dim; at += kLanes) products += load(out + at) * load(grad_out + at);
      delta_[args.lse_index(batch, row, head)] = sum_of_lanes(products);
      fill_zeros(sums_of(batch, row, head), args.dim);
    });
  }

  float delta(int64_t lse_index) const { return delta_[lse_index]; }

  // dQ so far, float32 [batch, queries, heads, dim], and one slot's row of it.
  const TensorView& sums() const { return sums_; }
  float* sums_of(int64_t batch, int64_t row, int64_t head) const {
    return reinterpret_cast<float*>(sums_.row(batch, row, head));
  }

  // Rounds the sums into the query's gradient, unless that is float32 and holds them already.
  void finish() const {
    if (sums_in_place_) return;
    for_each_slot([&](int64_t batch, int64_t row, int64_t head, float* scratch) {
      load_row(sums_, batch, row, head, args_.dim, scratch);
      store_row(scratch, args_.dim, grads_.query.row(batch, row, head), grads_.query.dtype);
    });
  }

 private:
  // Calls visit(batch, row, head, scratch) for every slot, in parallel. The scratch holds two rows.
  template <class Visit>
  void for_each_slot(Visit visit) const {
    constexpr int64_t kFloatsPerTask = 1 << 19;  // A huge page of sums.
    const int64_t token_count = args_.batch * args_.queries;
    const int64_t widest_dim = std::max(args_.dim, args_.value_dim);
    const int64_t tokens_per_task = ceil_div(kFloatsPerTask, args_.heads * widest_dim);
    parallel_for(args_, ceil_div(token_count, tokens_per_task), [&] {
      return [&, scratch = Buffer(2 * round_up(widest_dim, kLanes))](int64_t task) {
        const Range tokens = nth_piece(task, tokens_per_task, token_count);
        for (int64_t token = tokens.begin; token < tokens.end; ++token) {
          const int64_t batch = token / args_.queries;
          const int64_t row = token % args_.queries;
          for (int64_t head = 0; head < args_.heads; ++head) visit(batch, row, head, scratch);
        }
      };
    });
  }

  const PassArgs& args_;
  const GradArgs& grads_;
  const bool sums_in_place_;
  const Buffer delta_;     // [batch, heads, queries]
  const Buffer own_sums_;  // Empty if the sums are in place.
  TensorView sums_;
};

// A [kQueryTile][dim] operand that one product sums along its rows, and another down them.
// With one number in a pack, the two packings are the same array.
struct TwoWayRows {
  const int dim;
  const int stride;
  const Buffer along;
  float* const down;

  explicit TwoWayRows(int64_t width)
      : dim(int(width)),
        stride(padded_stride(width)),
        along(kPack * kQueryTile * stride),
        down(along + (kPack - 1) * kQueryTile * stride) {}

  float* row(int64_t i) const { return along + i * stride; }

  // Packs both ways the float32 numbers that were written to row(0) ... row(count - 1).
  void pack(int count) const {
    pack_down(along, stride, {0, count}, vectors_for(dim), down, stride);
    for (int i = 0; i < count; ++i) pack_along(row(i), dim, row(i));
  }
};

// Up to kQueryTile slots as operands, and their gradient from one block of keys.
struct QueryTile {
  SlotList<kQueryTile> slots;
  float lse[kQueryTile];
  float delta[kQueryTile];
  const TwoWayRows queries;   // Q, [slots][dim], times the query's share of the scale.
  const TwoWayRows grad_out;  // dO, [slots][value_dim].
  const Buffer grad_queries;  // dS K, [slots][dim], with the stride of `queries`.

  explicit QueryTile(const PassArgs& args)
      : queries(args.dim), grad_out(args.value_dim), grad_queries(kQueryTile * queries.stride) {}

  // Loads Q, dO, the LSE and delta for the slots that `slots` lists, and zeroes their gradient.
  void load_rows(const PassArgs& args, const GradArgs& grads, const QueryState& state, int64_t batch) {
    const float query_scale = args.query_scale();
    for (int i = 0; i < slots.count; ++i) {
      const int ahead = slots.ahead_of(i);
      prefetch_row(args.query, batch, slots.row[ahead], slots.head[ahead], args.dim);
      prefetch_row(grads.out, batch, slots.row[ahead], slots.head[ahead], args.value_dim);

      const int64_t row = slots.row[i];
      const int64_t head = slots.head[i];
      const int64_t lse_index = args.lse_index(batch, row, head);
      lse[i] = std::max(args.lse[lse_index], kLowest);
      delta[i] = state.delta(lse_index);
      const bool query_is_finite = load_row(args.query, batch, row, head, args.dim, queries.row(i), query_scale);
      const bool grad_is_finite = load_row(grads.out, batch, row, head, args.value_dim, grad_out.row(i));
      if (!query_is_finite || !grad_is_finite) {
        // 0 * NaN would carry it to every key. In the LSE, it reaches just the keys that this row sees.
        fill_zeros(queries.row(i), args.dim);
        fill_zeros(grad_out.row(i), args.value_dim);
        lse[i] = kNotANumber;
      }
    }
    queries.pack(slots.count);
    grad_out.pack(slots.count);
    fill_zeros(grad_queries, slots.count * queries.stride);
  }

  // dQ += scale * dS K, in the sums that all tasks share. The caller must have waited for its turn.
  void add_to_grad_query(const PassArgs& args, const QueryState& state, int64_t batch) const {
    for (int i = 0; i < slots.count; ++i) {
      const int ahead = slots.ahead_of(i);
      prefetch_row(state.sums(), batch, slots.row[ahead], slots.head[ahead], args.dim);
      float* const sums = state.sums_of(batch, slots.row[i], slots.head[i]);
      add_row(grad_queries + i * queries.stride, args.dim, sums, float(args.scale));
    }
  }
};

}  // namespace flashmask
