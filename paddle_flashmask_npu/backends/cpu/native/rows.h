// Moving one token's head between the caller's memory and float32 scratch, and the scratch itself.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <memory>

#include "call.h"
#include "functions.h"

namespace flashmask {

constexpr int kCacheLine = 64;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
constexpr int vectors_for(int64_t count) { return int(ceil_div(count, kLanes)); }
// An odd number of cache lines, so that a column of such rows spreads over all the cache's sets.
constexpr int padded_stride(int64_t count) { return int((ceil_div(count, 16) | 1) * 16); }

struct Range {
  int64_t first = 0, last = 0;

  bool empty() const { return first >= last; }
  int size() const { return int(last - first); }
  bool operator==(const Range& other) const { return first == other.first && last == other.last; }
  Range within(Range other) const { return {std::max(first, other.first), std::min(last, other.last)}; }
  Range hull(Range other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {std::min(first, other.first), std::max(last, other.last)};
  }
};

// First touches of a large result cost as much as computing it, unless they come in huge pages.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t address = reinterpret_cast<intptr_t>(data), skipped = round_up(address, kHugePage) - address;
  const int64_t whole_pages = (bytes - skipped) / kHugePage;
  if (whole_pages > 0) madvise(static_cast<char*>(data) + skipped, whole_pages * kHugePage, MADV_HUGEPAGE);
#endif
}

// Aligned and not initialised. It aligns itself because glibc's aligned allocation is several times as slow.
class Buffer {
  std::unique_ptr<float[]> memory_;
  float* data_;

 public:
  explicit Buffer(int64_t count)
      : memory_(new float[count + kCacheLine / sizeof(float)]),
        data_(memory_.get() + -reinterpret_cast<uintptr_t>(memory_.get()) % kCacheLine / sizeof(float)) {}
  operator float*() const { return data_; }
};

// Calls visit(size of an element, load, store) with the dtype's conversions.
template <class Visit>
FLASHMASK_INLINE auto with_dtype(Dtype dtype, Visit visit) {
  if (dtype == Dtype::kBFloat16) {
    return visit(
        2, [](const char* at) { return load_bfloat16(at); }, [](char* at, Floats x) { store_bfloat16(at, x); });
  }
  if (dtype == Dtype::kFloat16) {
    return visit(2, [](const char* at) { return load_float16(at); }, [](char* at, Floats x) { store_float16(at, x); });
  }
  return visit(4, [](const char* at) { return load_as<Floats>(at); }, [](char* at, Floats x) { store(at, x); });
}

// Up to a vector's worth of numbers that lie `stride` bytes apart, side by side and followed by zeros.
__attribute__((noinline)) inline Floats gather(const char* from, int64_t stride, int count, int size) {
  char gathered[sizeof(Floats)] = {};
  for (int n = 0; n < std::min(kLanes, count); ++n) std::memcpy(gathered + n * size, from + n * stride, size);
  return load_as<Floats>(gathered);
}

// Fills whole vectors, with zeros past `count`. Returns whether every number is finite.
FLASHMASK_INLINE bool load_row(const Tensor& tensor, int64_t batch, int64_t token, int64_t head, int count, float* to,
                               float scale = 1) {
  const char* const from = tensor.row(batch, token, head);
  return with_dtype(tensor.dtype, [&](int size, auto read, auto) __attribute__((always_inline)) {
    Ints strange{};
    const auto put = [&](int at, Floats x) {
      store(to + at, x * scale);
      strange |= Ints(x * 0);
    };
    const int adjacent = tensor.dim_stride == 1 ? count : 0;
    int at = 0;
    for (; at + kLanes <= adjacent; at += kLanes) put(at, read(from + at * size));
    for (; at < count; at += kLanes) {
      const Floats bits = gather(from + at * tensor.dim_stride * size, tensor.dim_stride * size, count - at, size);
      put(at, read(reinterpret_cast<const char*>(&bits)));
    }
    return !any(strange & INT32_MAX);
  });
}

// Reads whole vectors of `from`, and writes exactly `count` numbers.
inline void store_row(const float* from, int count, char* to, Dtype dtype, float scale = 1) {
  with_dtype(dtype, [&](int size, auto, auto write) {
    int at = 0;
    for (; at + kLanes <= count; at += kLanes) write(to + at * size, load(from + at) * scale);
    if (at < count) {
      alignas(kCacheLine) char tail[sizeof(Floats)];
      write(tail, load(from + at) * scale);
      std::memcpy(to + at * size, tail, (count - at) * size);
    }
  });
}

// Writes one of a pass's contiguous results.
class Result {
 public:
  Result(const Tensor& tensor, int64_t batch, int64_t dim) : tensor_(tensor), dim_(int(dim)) {
    const int64_t bytes = batch * tensor.batch_stride * tensor.element_size();
    const bool whole_lines = (reinterpret_cast<intptr_t>(tensor.data) | dim * tensor.element_size()) % kCacheLine == 0;
    streamed_ = whole_lines && bytes >= kLargerThanCaches;
  }

  void put(int64_t batch, int64_t token, int64_t head, const float* row, float scale = 1) const {
    char* const to = tensor_.row(batch, token, head);
    if (!streamed_) return store_row(row, dim_, to, tensor_.dtype, scale);
    alignas(kCacheLine) char converted[kLargestDim * sizeof(float)];
    store_row(row, dim_, converted, tensor_.dtype, scale);
    stream_lines(to, converted, dim_ * tensor_.element_size());
  }

 private:
  static constexpr int64_t kLargerThanCaches = 4 << 20, kLargestDim = 1024;
  const Tensor& tensor_;
  const int dim_;
  bool streamed_;
};

inline void add_row(const float* from, int count, float* to, float scale) {
  int at = 0;
  for (; at + kLanes <= count; at += kLanes) store(to + at, load(to + at) + load(from + at) * scale);
  for (; at < count; ++at) to[at] += from[at] * scale;
}

inline void clear(float* data, int64_t count) { std::memset(data, 0, count * sizeof(float)); }

// A head's rows lie a page or more apart, where the hardware's own prefetcher doesn't follow.
FLASHMASK_INLINE void prefetch_row(const Tensor& tensor, int64_t batch, int64_t token, int64_t head, int64_t count) {
  const char* const row = tensor.row(batch, token, head);
  for (int64_t at = 0; at < count * tensor.element_size(); at += kCacheLine) __builtin_prefetch(row + at, 0, 2);
}
constexpr int kRowsAhead = 8;

// The most slots or keys in a task. Its panels stream from the last cache level, and take a few megabytes.
inline int64_t largest_block(const Call& call) {
  return 1536 * 256 / std::max<int64_t>(256, call.dim + call.value_dim);
}

}  // namespace flashmask
