// The arithmetic of attention, one query row at a time, for the dense and the NSA operators alike.
#pragma once

#include <cfloat>

#include "tensor.h"

namespace fake {

constexpr int kLanes = 8;  // each statistic is stored eight times over
constexpr float kHidden = -FLT_MAX;

struct Span {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

struct Sequence {
  Span queries, keys;  // in the packed tokens
};

// Cumulative lengths, without a leading 0, as spans.
std::vector<Sequence> packed_sequences(const Ints& query_ends, const Ints& key_ends, int64_t queries, int64_t keys);

struct Row {
  std::vector<Span> spans;  // of keys, counted from the start of the sequence
  Floats scores;            // of the spans' keys, one after another
  Floats dropout;           // a factor for each score, or empty
};

// One pass of one operator call, in float32 and laid out [tokens, heads, dim]. Anything that no row writes stays NaN.
class Pass {
 public:
  struct Tensors {
    Tensor query, key, value, out, max, sum;
    Tensor dy, dq, dk, dv;  // absent in a forward pass
  };
  struct Sizes {
    int64_t heads, key_heads, dim, value_dim;
  };

  Pass(const Tensors& tensors, Sizes sizes, float scale);

  // Calls visit(head) for every query head, with the keys and values of its group loaded.
  void for_each_head(const Sequence& sequence, const std::function<void(int64_t)>& visit);
  // Sets the row's scores to q·k, unscaled.
  void multiply(int64_t token, int64_t head, Row& row) const;
  // Takes the finished scores through softmax, forward or backward. `statistic` is the row's place in max and sum.
  void attend(int64_t token, int64_t head, int64_t statistic, Row& row);
  void store() const;

 private:
  void forward(int64_t at, int64_t statistic, Row& row);
  void backward(int64_t at, int64_t statistic, Row& row);

  const Tensors& tensors;
  Sizes sizes;
  float scale;
  Floats query, key, value, out, max, sum, dy, dq, dk, dv;
  int64_t length = 0;  // of the loaded sequence. The next four are [dim, length], so that loops run along the keys.
  Floats keys, values, key_grads, value_grads;
  Floats score_grads;
};

}  // namespace fake
