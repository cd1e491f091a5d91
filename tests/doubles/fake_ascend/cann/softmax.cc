#include "softmax.h"

#include <algorithm>

namespace fake {
namespace {

// Calls visit(d, offset in the matrix, offset in the row, count) for each run of a [dim, length] matrix under the row.
template <typename Visit>
void for_each_run(const Row& row, int64_t dim, int64_t length, Visit visit) {
  int64_t done = 0;
  for (const Span& span : row.spans) {
    for (int64_t d = 0; d < dim; ++d) visit(d, d * length + span.begin, done, span.size());
    done += span.size();
  }
}

void add_scaled(float* __restrict to, const float* __restrict from, float factor, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] += factor * from[i];
}

float dot(const float* a, const float* b, int64_t count) {
  float total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t i = 0; i < count; ++i) total += a[i] * b[i];
  return total;
}

// Flushed before it is subnormal, which is slow on a host. A NaN stays one.
float exponential(float x) { return x < -80 ? 0 : std::exp(x); }

// Calls visit(place in [tokens, heads, dim], place in [dim, keys]) for one head of a run of keys.
template <typename Visit>
void transpose(Span keys, int64_t head, int64_t heads, int64_t dim, Visit visit) {
  for (int64_t j = 0; j < keys.size(); ++j) {
    for (int64_t d = 0; d < dim; ++d) visit(((keys.begin + j) * heads + head) * dim + d, d * keys.size() + j);
  }
}

}  // namespace

std::vector<Sequence> packed_sequences(const Ints& query_ends, const Ints& key_ends, int64_t queries, int64_t keys) {
  REQUIRE(!query_ends.empty() && query_ends.size() == key_ends.size(),
          "actualSeqQLen has %zu entries and actualSeqKvLen %zu", query_ends.size(), key_ends.size());
  std::vector<Sequence> sequences;
  Sequence last = {};
  for (size_t i = 0; i < query_ends.size(); ++i) {
    last = {{last.queries.end, query_ends[i]}, {last.keys.end, key_ends[i]}};
    REQUIRE(last.queries.size() >= 0 && last.keys.size() >= 0, "the cumulative lengths fall at sequence %zu", i);
    REQUIRE(last.queries.size() == 0 || last.keys.size() > 0, "sequence %zu has queries and no keys", i);
    sequences.push_back(last);
  }
  REQUIRE(0 < last.queries.end && last.queries.end <= queries && last.keys.end <= keys,
          "the lengths add up to %ld queries and %ld keys, but the tensors hold %ld and %ld", last.queries.end,
          last.keys.end, queries, keys);
  return sequences;
}

Pass::Pass(const Tensors& given, Sizes sizes, float scale) : tensors(given), sizes(sizes), scale(scale) {
  query = given.query.read(), key = given.key.read(), value = given.value.read();
  // Outputs were poisoned before this, so they read as NaN.
  out = given.out.read(), max = given.max.read(), sum = given.sum.read();
  dy = given.dy.read(), dq = given.dq.read(), dk = given.dk.read(), dv = given.dv.read();
}

void Pass::for_each_head(const Sequence& sequence, const std::function<void(int64_t)>& visit) {
  length = sequence.keys.size();
  keys.resize(sizes.dim * length);
  values.resize(sizes.value_dim * length);
  int64_t group = sizes.heads / sizes.key_heads;
  for (int64_t head = 0; head < sizes.key_heads; ++head) {
    auto each = [&](int64_t dim, auto copy) { transpose(sequence.keys, head, sizes.key_heads, dim, copy); };
    each(sizes.dim, [&](int64_t packed, int64_t loaded) { keys[loaded] = key[packed]; });
    each(sizes.value_dim, [&](int64_t packed, int64_t loaded) { values[loaded] = value[packed]; });
    key_grads.assign(keys.size(), 0);
    value_grads.assign(values.size(), 0);
    for (int64_t member = 0; member < group; ++member) visit(head * group + member);
    if (!tensors.dy) continue;
    each(sizes.dim, [&](int64_t packed, int64_t loaded) { dk[packed] = key_grads[loaded]; });
    each(sizes.value_dim, [&](int64_t packed, int64_t loaded) { dv[packed] = value_grads[loaded]; });
  }
}

void Pass::multiply(int64_t token, int64_t head, Row& row) const {
  int64_t count = 0;
  for (const Span& span : row.spans) count += span.size();
  row.scores.assign(count, 0);
  const float* q = &query[(token * sizes.heads + head) * sizes.dim];
  for_each_run(row, sizes.dim, length, [&](int64_t d, int64_t at, int64_t j, int64_t n) {
    add_scaled(row.scores.data() + j, keys.data() + at, q[d], n);
  });
}

void Pass::attend(int64_t token, int64_t head, int64_t statistic, Row& row) {
  int64_t at = token * sizes.heads + head;
  tensors.dy ? backward(at, statistic * kLanes, row) : forward(at, statistic * kLanes, row);
}

// Weights and score gradients are rounded to the inputs' type, as they are on their way into the matrix unit.
void Pass::forward(int64_t at, int64_t statistic, Row& row) {
  Floats& weights = row.scores;
  float largest = kHidden;
  for (float score : weights) largest = std::max(largest, score);
  double total = 0;
  for (float& weight : weights) total += weight = exponential(weight - largest);
  for (size_t j = 0; j < row.dropout.size(); ++j) weights[j] *= row.dropout[j];
  for (float& weight : weights) weight = round_to(tensors.query.dtype, weight);
  if (weights.empty()) total = FLT_MAX;
  float* result = &out[at * sizes.value_dim];
  std::fill_n(result, sizes.value_dim, 0);
  for_each_run(row, sizes.value_dim, length, [&](int64_t d, int64_t place, int64_t j, int64_t n) {
    result[d] += dot(weights.data() + j, values.data() + place, n) / total;
  });
  std::fill_n(&max[statistic], kLanes, largest);
  std::fill_n(&sum[statistic], kLanes, total);
}

void Pass::backward(int64_t at, int64_t statistic, Row& row) {
  float largest = max[statistic], total = sum[statistic];
  REQUIRE(!std::isinf(largest) && total != 0, "a row has softmaxMax %g and softmaxSum %g", largest, total);
  for (const Floats* all : {&max, &sum}) {
    const float* lanes = &(*all)[statistic];
    REQUIRE(!std::memcmp(lanes, lanes + 1, (kLanes - 1) * sizeof(float)), "the 8 lanes of a row's statistics differ");
  }
  const float *q = &query[at * sizes.dim], *upstream = &dy[at * sizes.value_dim];
  float mean = dot(upstream, &out[at * sizes.value_dim], sizes.value_dim);
  Floats& weights = row.scores;
  score_grads.assign(weights.size(), 0);
  for_each_run(row, sizes.value_dim, length, [&](int64_t d, int64_t place, int64_t j, int64_t n) {
    add_scaled(score_grads.data() + j, values.data() + place, upstream[d], n);
  });
  for (size_t j = 0; j < weights.size(); ++j) {
    float weight = exponential(weights[j] - largest) / total, kept = row.dropout.empty() ? 1 : row.dropout[j];
    score_grads[j] = scale * round_to(tensors.query.dtype, weight * (kept * score_grads[j] - mean));
    weights[j] = round_to(tensors.query.dtype, weight * kept);
  }
  for_each_run(row, sizes.value_dim, length, [&](int64_t d, int64_t place, int64_t j, int64_t n) {
    add_scaled(value_grads.data() + place, weights.data() + j, upstream[d], n);
  });
  float* result = &dq[at * sizes.dim];
  std::fill_n(result, sizes.dim, 0);
  for_each_run(row, sizes.dim, length, [&](int64_t d, int64_t place, int64_t j, int64_t n) {
    result[d] += dot(score_grads.data() + j, keys.data() + place, n);
    add_scaled(key_grads.data() + place, score_grads.data() + j, q[d], n);
  });
}

void Pass::store() const {
  if (tensors.dy) {
    tensors.dq.write(dq), tensors.dk.write(dk), tensors.dv.write(dv);
  } else {
    tensors.out.write(out), tensors.max.write(max), tensors.sum.write(sum);
  }
}

}  // namespace fake
