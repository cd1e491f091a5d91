// The forward pass for one query on a cache of keys, as in generation.
//
// Such a call is bound by memory, and a key head has too few slots to fill a vector. So nothing is copied into tiles.
// A task takes all the heads through some keys, which reads the tensors in the order in which they usually lie:
//
//   for each task, one split of a batch row's visible keys:      in parallel
//     for each panel of keys:
//       S = scale * Q K^T                                        [heads][keys], from the rows where they lie
//       one step of the online softmax, for each head
//       O = rescale * O + P V                                    [heads][value_dim], likewise
//   merge the splits, in order
//
// It has no rules for an inf or a NaN. It gives up on meeting one, and ForwardPass takes over.
#pragma once

#include <atomic>
#include <vector>

#include "rows.h"
#include "scores.h"
#include "threads.h"

namespace flashmask {

// Every head's softmax over some keys. It owns no memory.
struct PartialSoftmax {
  float* out;      // [heads][value_dim], not yet divided by the sum of the weights.
  float* row_sum;  // [heads][kLanes]: each lane sums the weights of its own keys.
  float* row_max;  // [heads]

  static int64_t storage_size(const PassArgs& args) {
    return round_up(args.heads * (args.value_dim + kLanes + 1), kFloatsPerCacheLine);
  }

  PartialSoftmax(const PassArgs& args, float* storage)
      : out(storage), row_sum(out + args.heads * args.value_dim), row_max(row_sum + args.heads * kLanes) {}
};

// One thread's scratch, and its arithmetic. Call start(), attend_to_key() for each key, and finish().
class OneQueryWorker {
 public:
  static constexpr int kMaxHeads = 128;

  OneQueryWorker(const PassArgs& args, const ScoreTerms* terms)
      : args_(args), terms_(terms), queries_(args.heads * args.dim), scores_(args.heads * kPanel) {}

  // Loads a batch row's queries, and begins a softmax over no keys.
  void start(int64_t batch, const PartialSoftmax& softmax) {
    batch_ = batch;
    keys_.count = 0;
    times_zero_ = Ints{};
    slots_.assign({0, args_.heads}, /* first_head = */ 0, args_.heads);
    slots_.prepare(terms_, batch);
    for (int64_t head = 0; head < args_.heads; ++head) {
      load_row(args_.query, batch, /* token = */ 0, head, args_.dim, queries_ + head * args_.dim, args_.query_scale());
    }
    fill_zeros(softmax.out, args_.heads * args_.value_dim);
    fill_zeros(softmax.row_sum, args_.heads * kLanes);
    std::fill_n(softmax.row_max, args_.heads, kLowest);
  }

  void attend_to_key(int64_t token, const PartialSoftmax& softmax) {
    keys_.append(token, Range{0, 1});
    if (keys_.count == kPanel) attend_to_panel(softmax);
  }

  // Returns whether all the products and the output were finite.
  bool finish(const PartialSoftmax& softmax) {
    if (keys_.count > 0) attend_to_panel(softmax);
    for (int64_t at = 0; at < args_.heads * args_.value_dim; at += kLanes) check_finite(load(softmax.out + at));
    return !any(times_zero_ & INT32_MAX);
  }

 private:
  // A finite number times 0 has no bit set but perhaps its sign.
  FLASHMASK_INLINE void check_finite(Floats values) { times_zero_ |= Ints(values * 0); }

  // Takes the listed keys into the softmax, and empties the list.
  void attend_to_panel(const PartialSoftmax& softmax) {
    keys_.prepare(terms_);
    const bool is_padded = keys_.count % kLanes != 0;
    const ScoreGrid<InLanes::kKeys, kMaxHeads, kPanel> grid(slots_, keys_, {0, args_.heads}, is_padded);
    compute_scores();
    if (terms_) grid.apply_terms(*terms_, scores_);
    grid.apply_mask(scores_);
    for (int64_t head = 0; head < args_.heads; ++head) softmax_step(head, softmax);
    if (terms_ && terms_->dropout) grid.apply_dropout(*terms_, scores_, terms_->dropout_scale());
    add_values(softmax);
    keys_.count = 0;
  }

  // Calls visit(head, first lane, rows) for each query head and each vector of the listed keys.
  // rows[j] is the address in `tensor` of that vector's key j, for the head's key head.
  template <class Visit>
  FLASHMASK_INLINE void for_each_vector_of_rows(const TensorView& tensor, Visit visit) const {
    const int64_t group = args_.heads_per_kv_head();
    for (int lane = 0; lane < keys_.count; lane += kLanes) {
      const char* rows[kLanes];
      for (int j = 0; j < kLanes; ++j) rows[j] = tensor.row(batch_, keys_.token[lane + j], /* head = */ 0);
      for (int64_t first_head = 0; first_head < args_.heads; first_head += group) {
        for (int64_t head = first_head; head < first_head + group; ++head) visit(head, lane, rows);
        for (int j = 0; j < kLanes; ++j) rows[j] += tensor.head_stride * tensor.element_size();
      }
    }
  }

  // S[heads][keys] = scale * Q[heads][dim] @ K^T[dim][keys]
  void compute_scores() {
    const float qk_scale = args_.qk_scale();
    const int dim = int(args_.dim);
    with_dtype(args_.key.dtype, [&](int element_size, auto read, auto) __attribute__((always_inline)) {
      for_each_vector_of_rows(args_.key, [&](int64_t head, int lane, const char* const* rows) {
        const float* const query = queries_ + head * dim;
        Floats products[kLanes] = {};
        for (int at = 0; at < dim; at += kLanes) {
          const Floats query_part = load(query + at);
          FLASHMASK_UNROLL
          for (int j = 0; j < kLanes; ++j) products[j] += query_part * read(rows[j] + at * element_size);
        }
        const Floats scores = sums_of_lanes(products) * qk_scale;
        check_finite(scores);
        store(scores_ + head * kPanel + lane, scores);
      });
    });
  }

  // Turns one head's scores into weights, and updates its row_max and row_sum. Rescales its output to match.
  void softmax_step(int64_t head, const PartialSoftmax& softmax) {
    float* const scores = scores_ + head * kPanel;
    float* const row_sum = softmax.row_sum + head * kLanes;
    const float old_max = softmax.row_max[head];
    Floats maxima = splat(old_max);
    for (int lane = 0; lane < keys_.count; lane += kLanes) maxima = maximum(load(scores + lane), maxima);

    if (any(maxima > old_max)) {
      for (int lane = 0; lane < kLanes; ++lane) softmax.row_max[head] = std::max(softmax.row_max[head], maxima[lane]);
      const Floats rescale = exponential(splat(old_max - softmax.row_max[head]));
      store(row_sum, load(row_sum) * rescale);
      float* const out = softmax.out + head * args_.value_dim;
      for (int at = 0; at < args_.value_dim; at += kLanes) store(out + at, load(out + at) * rescale);
    }

    for (int lane = 0; lane < keys_.count; lane += kLanes) {
      const Floats weights = exponential(load(scores + lane) - softmax.row_max[head]);
      store(scores + lane, weights);
      store(row_sum, load(row_sum) + weights);
    }
  }

  // O[heads][value_dim] += P[heads][keys] @ V[keys][value_dim]
  void add_values(const PartialSoftmax& softmax) {
    const int dim = int(args_.value_dim);
    with_dtype(args_.value.dtype, [&](int element_size, auto read, auto) __attribute__((always_inline)) {
      for_each_vector_of_rows(args_.value, [&](int64_t head, int lane, const char* const* shared_rows) {
        // No store to the output can change these copies, so they stay in registers.
        const char* rows[kLanes];
        Floats weights[kLanes];
        FLASHMASK_UNROLL
        for (int j = 0; j < kLanes; ++j) {
          rows[j] = shared_rows[j];
          weights[j] = splat(scores_[head * kPanel + lane + j]);
        }
        float* const out = softmax.out + head * dim;
        for (int at = 0; at < dim; at += kLanes) {
          Floats sums[2] = {};  // Two chains hide each other's latency.
          FLASHMASK_UNROLL
          for (int j = 0; j < kLanes; ++j) sums[j % 2] += weights[j] * read(rows[j] + at * element_size);
          store(out + at, load(out + at) + (sums[0] + sums[1]));
        }
      });
    });
  }

  const PassArgs& args_;
  const ScoreTerms* terms_;
  const Buffer queries_;  // [heads][dim], times the query's share of the scale.
  const Buffer scores_;   // [heads][kPanel]: S, and then P.
  SlotList<kMaxHeads> slots_;
  KeyList<kPanel> keys_;
  int64_t batch_ = 0;
  Ints times_zero_{};
};

class OneQueryPass {
 public:
  // Whether this pass can take a call that has no table, and is likely to be the faster one.
  static bool suits(const PassArgs& args, const MaskArgs& mask) {
    constexpr int64_t kMaxGroup = 8;  // More query heads on a key head fill ForwardPass's vectors well.
    const bool has_few_heads = args.heads <= OneQueryWorker::kMaxHeads && args.heads_per_kv_head() <= kMaxGroup;
    const bool rows_are_contiguous = args.key.dim_stride == 1 && args.value.dim_stride == 1;
    const bool rows_fill_vectors = args.dim % kLanes == 0 && args.value_dim % kLanes == 0;
    return args.queries == 1 && mask.heads == 1 && has_few_heads && rows_are_contiguous && rows_fill_vectors;
  }

  OneQueryPass(const PassArgs& args, const MaskArgs& mask, const ScoreTerms* terms)
      : args_(args),
        mask_(mask),
        terms_(terms),
        splits_(choose_splits()),
        storage_(args.batch * splits_ * PartialSoftmax::storage_size(args)) {}

  // Fills args.out and args.lse and returns true, or returns false if it meets an inf or a NaN.
  bool compute() const {
    std::atomic<bool> all_finite{true};
    parallel_for(args_, args_.batch * splits_, [&] {
      return [&, worker = OneQueryWorker(args_, terms_)](int64_t task) mutable {
        if (!attend_to_split(task / splits_, task % splits_, worker)) all_finite = false;
      };
    });
    if (!all_finite || args_.interrupted()) return false;
    for (int64_t batch = 0; batch < args_.batch; ++batch) {
      for (int64_t head = 0; head < args_.heads; ++head) merge_splits(batch, head);
    }
    return true;
  }

 private:
  // Returns the parts into which to split each batch row's keys. It shapes the sums, so it must not follow the threads.
  int64_t choose_splits() const {
    constexpr int64_t kEnoughTasks = 64;
    constexpr int64_t kMinKeys = 64;
    constexpr int64_t kMaxKeys = 4096;  // A longer sum would lose accuracy.
    const int64_t for_balance = std::min(kEnoughTasks / args_.batch, args_.keys / kMinKeys);
    return std::max(for_balance, ceil_div(args_.keys, kMaxKeys));
  }

  PartialSoftmax softmax_of(int64_t batch, int64_t split) const {
    return PartialSoftmax(args_, storage_ + (batch * splits_ + split) * PartialSoftmax::storage_size(args_));
  }

  // Computes one split's softmax, and returns whether it is finite.
  bool attend_to_split(int64_t batch, int64_t split, OneQueryWorker& worker) const {
    const MaskPlane plane = MaskPlane::of(mask_, batch % mask_.batch, args_.keys);
    const PartialSoftmax softmax = softmax_of(batch, split);
    const Range keys = {split * args_.keys / splits_, (split + 1) * args_.keys / splits_};
    worker.start(batch, softmax);
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      if (plane.is_seen(key, {0, 1})) worker.attend_to_key(key, softmax);
    }
    return worker.finish(softmax);
  }

  // Adds up one head's splits in the first, and writes its output and LSE. One that saw nothing gets 0 and -inf.
  void merge_splits(int64_t batch, int64_t head) const {
    float row_max = kLowest;
    for (int64_t split = 0; split < splits_; ++split)
      row_max = std::max(row_max, softmax_of(batch, split).row_max[head]);

    float* const total = softmax_of(batch, 0).out + head * args_.value_dim;
    Floats lane_sums{};
    for (int64_t split = 0; split < splits_; ++split) {
      const PartialSoftmax part = softmax_of(batch, split);
      const Floats rescale = exponential(splat(part.row_max[head] - row_max));
      lane_sums += load(part.row_sum + head * kLanes) * rescale;
      for (int at = 0; at < args_.value_dim; at += kLanes) {
        const Floats earlier = split == 0 ? Floats{} : load(total + at);
        store(total + at, earlier + load(part.out + head * args_.value_dim + at) * rescale);
      }
    }

    const float row_sum = sum_of_lanes(lane_sums);
    store_row(total, args_.value_dim, args_.out.row(batch, 0, head), args_.out.dtype, row_sum == 0 ? 0 : 1 / row_sum);
    if (args_.lse) args_.lse[args_.lse_index(batch, 0, head)] = row_max + std::log(row_sum);
  }

  const PassArgs& args_;
  const MaskArgs& mask_;
  const ScoreTerms* terms_;
  const int64_t splits_;
  const Buffer storage_;  // [batch][splits] of PartialSoftmax.
};

}  // namespace flashmask
