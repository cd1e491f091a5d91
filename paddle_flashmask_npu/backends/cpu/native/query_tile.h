// The queries' side of the backward pass.
#pragma once

#include "operands.h"
#include "pages.h"
#include "query_gradient.h"
#include "rows.h"
#include "tokens.h"

namespace flashmask {

constexpr int kQueryTile = 96;

// Each slot's delta = dO . O, which the first task to load the slot's dO computes.
// Two tasks may both do so, and then they store the same number.
class Deltas {
 public:
  explicit Deltas(const PassArgs& args) : deltas_(args.batch * args.heads * args.queries) {
    std::fill_n(&deltas_[0], args.batch * args.heads * args.queries, kNotANumber);
  }

  // Returns NaN if it isn't known yet.
  float get(int64_t lse_index) const {
    float delta;
    __atomic_load(deltas_ + lse_index, &delta, __ATOMIC_RELAXED);
    return delta;
  }
  void set(int64_t lse_index, float delta) { __atomic_store(deltas_ + lse_index, &delta, __ATOMIC_RELAXED); }

 private:
  const Buffer deltas_;  // [batch, heads, queries]
};

// What all the tasks of a backward pass share.
struct QueryState {
  Deltas deltas;
  QueryGradient gradient;

  QueryState(const PassArgs& args, const GradArgs& grads, const std::vector<TaskRows>& tasks)
      : deltas(args), gradient(args, grads.query, tasks) {
    prepare_pages(args, {grads.query, grads.key, grads.value});
  }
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
  const Buffer out_row;       // O, [value_dim], for one slot at a time.

  explicit QueryTile(const PassArgs& args)
      : queries(args.dim),
        grad_out(args.value_dim),
        grad_queries(kQueryTile * queries.stride),
        out_row(grad_out.stride) {}

  // Loads Q, dO, the LSE and delta for the slots that `slots` lists, and zeroes their gradient.
  void load_rows(const PassArgs& args, const GradArgs& grads, Deltas& deltas, int64_t batch) {
    for (int i = 0; i < slots.count; ++i) delta[i] = deltas.get(args.lse_index(batch, slots.row[i], slots.head[i]));

    const float query_scale = args.query_scale();
    for (int i = 0; i < slots.count; ++i) {
      const int ahead = slots.ahead_of(i);
      prefetch_row(args.query, batch, slots.row[ahead], slots.head[ahead], args.dim);
      prefetch_row(grads.out, batch, slots.row[ahead], slots.head[ahead], args.value_dim);
      if (std::isnan(delta[ahead])) prefetch_row(args.out, batch, slots.row[ahead], slots.head[ahead], args.value_dim);

      const int64_t row = slots.row[i];
      const int64_t head = slots.head[i];
      const int64_t lse_index = args.lse_index(batch, row, head);
      lse[i] = std::max(args.lse[lse_index], kLowest);
      const bool query_is_finite = load_row(args.query, batch, row, head, args.dim, queries.row(i), query_scale);
      const bool grad_is_finite = load_row(grads.out, batch, row, head, args.value_dim, grad_out.row(i));
      if (std::isnan(delta[i])) {
        load_row(args.out, batch, row, head, args.value_dim, out_row);
        delta[i] = dot_product(out_row, grad_out.row(i), args.value_dim);
        deltas.set(lse_index, delta[i]);
      }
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

  // dQ += scale * dS K. The caller must have waited for its turn.
  void add_to_grad_query(const PassArgs& args, QueryGradient& gradient, int64_t batch) const {
    float* sums[kQueryTile];
    for (int i = 0; i < slots.count; ++i) sums[i] = gradient.sums_of(batch, slots.row[i], slots.head[i]);
    for (int i = 0; i < slots.count; ++i) {
      if (const float* const ahead = sums[slots.ahead_of(i)]) prefetch_bytes(ahead, args.dim * sizeof(float));
      gradient.add(batch, slots.row[i], slots.head[i], sums[i], grad_queries + i * queries.stride, float(args.scale));
    }
  }
};

}  // namespace flashmask
