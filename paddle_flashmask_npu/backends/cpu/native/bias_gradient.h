// The bias's gradient: the scores' gradient, summed over the axes along which the bias broadcasts.
#pragma once

#include <algorithm>
#include <vector>

#include "args.h"

namespace flashmask {

// The rounding error of a float32 sum grows with its length, and one entry of a bias can serve millions of scores.
// So long sums are kept in float64 until finish(). Short ones go straight to the result, and take no memory.
class BiasGradient {
 public:
  BiasGradient(const PassArgs& args, const ScoreTerms* terms) : result_(terms ? terms->grad_bias : nullptr) {
    if (!result_) return;
    const int64_t score_shape[] = {args.batch, args.heads, args.queries, args.keys};
    const int64_t strides[] = {terms->bias_batch_stride, terms->bias_head_stride, terms->bias_row_stride,
                               terms->bias_key_stride};
    int64_t entries = 1;
    int64_t scores_per_entry = 1;
    for (int axis = 0; axis < 4; ++axis) {
      if (strides[axis] == 0) {
        scores_per_entry *= score_shape[axis];
      } else {
        entries *= score_shape[axis];
      }
    }
    if (scores_per_entry > kLongestFloat32Sum) wide_sums_.resize(entries);
  }

  // Adds grad_scores[j] to entry index_of(j), for each j below `count`. No two threads may share an entry.
  template <class IndexOf>
  void add(const float* grad_scores, int count, IndexOf index_of) {
    if (wide_sums_.empty()) {
      for (int j = 0; j < count; ++j) result_[index_of(j)] += grad_scores[j];
    } else {
      for (int j = 0; j < count; ++j) wide_sums_[index_of(j)] += grad_scores[j];
    }
  }

  // Rounds the float64 sums, if there are any, into the result.
  void finish() const { std::copy(wide_sums_.begin(), wide_sums_.end(), result_); }

 private:
  static constexpr int64_t kLongestFloat32Sum = 128;
  float* const result_;
  std::vector<double> wide_sums_;
};

}  // namespace flashmask
