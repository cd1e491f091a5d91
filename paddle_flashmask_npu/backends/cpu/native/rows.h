// Moving rows between the caller's tensors and float32 scratch. Here a row is the `dim` numbers of one token's head.
#pragma once

#include <algorithm>

#include "args.h"
#include "buffer.h"
#include "vector.h"

namespace flashmask {

// Calls visit(element size, read, write), where read(address) and write(address, floats) move one vector of `dtype`.
// The loop inside `visit` is thus compiled once for each dtype, with no branch in it.
template <class Visit>
FLASHMASK_INLINE auto with_dtype(Dtype dtype, Visit visit) {
  if (dtype == Dtype::kBFloat16) {
    const auto read = [](const char* from) { return load_bfloat16(from); };
    const auto write = [](char* to, Floats values) { store_bfloat16(to, values); };
    return visit(2, read, write);
  }
  if (dtype == Dtype::kFloat16) {
    const auto read = [](const char* from) { return load_float16(from); };
    const auto write = [](char* to, Floats values) { store_float16(to, values); };
    return visit(2, read, write);
  }
  const auto read = [](const char* from) { return load_as<Floats>(from); };
  const auto write = [](char* to, Floats values) { store(to, values); };
  return visit(4, read, write);
}

// Returns the bytes of up to kLanes elements that lie `byte_stride` apart, side by side and followed by zeros.
__attribute__((noinline)) inline Floats gather_bytes(const char* from, int64_t byte_stride, int count,
                                                     int element_size) {
  char gathered[sizeof(Floats)] = {};
  for (int i = 0; i < std::min(kLanes, count); ++i) {
    std::memcpy(gathered + i * element_size, from + i * byte_stride, element_size);
  }
  return load_as<Floats>(gathered);
}

// Converts a row to float32 and multiplies it by `scale`. It fills whole vectors, with zeros past `dim`.
// Returns whether every number of the row is finite.
FLASHMASK_INLINE bool load_row(const TensorView& tensor, int64_t batch, int64_t token, int64_t head, int dim, float* to,
                               float scale = 1) {
  const char* const from = tensor.row(batch, token, head);
  return with_dtype(tensor.dtype, [&](int element_size, auto read, auto) __attribute__((always_inline)) {
    Ints times_zero{};  // A finite number times 0 has no bit set but perhaps its sign. Any other gives NaN.
    const auto put = [&](int at, Floats values) {
      store(to + at, values * scale);
      times_zero |= Ints(values * 0);
    };
    const int contiguous = tensor.dim_stride == 1 ? dim : 0;
    int at = 0;
    for (; at + kLanes <= contiguous; at += kLanes) put(at, read(from + at * element_size));
    // What remains is a last, partial vector, or all of a strided row.
    for (; at < dim; at += kLanes) {
      const int64_t byte_stride = tensor.dim_stride * element_size;
      const Floats bytes = gather_bytes(from + at * byte_stride, byte_stride, dim - at, element_size);
      put(at, read(reinterpret_cast<const char*>(&bytes)));
    }
    return !any(times_zero & INT32_MAX);
  });
}

// Loads one key and its value, and returns whether both are finite.
//
// A weight of 0 doesn't hide an inf or a NaN, since 0 * NaN is NaN. So if either has one, both are loaded as zeros.
// The caller must then give the key a score of NaN, which reaches just the rows that see it.
FLASHMASK_INLINE bool load_key_and_value(const PassArgs& args, int64_t batch, int64_t token, int64_t kv_head,
                                         float* key, float* value) {
  const bool key_is_finite = load_row(args.key, batch, token, kv_head, args.dim, key);
  const bool value_is_finite = load_row(args.value, batch, token, kv_head, args.value_dim, value);
  if (key_is_finite && value_is_finite) return true;
  fill_zeros(key, args.dim);
  fill_zeros(value, args.value_dim);
  return false;
}

// Writes exactly `dim` numbers, scale * from, as `dtype`. It reads whole vectors of `from`.
inline void store_row(const float* from, int dim, char* to, Dtype dtype, float scale = 1) {
  with_dtype(dtype, [&](int element_size, auto, auto write) {
    int at = 0;
    for (; at + kLanes <= dim; at += kLanes) write(to + at * element_size, load(from + at) * scale);
    if (at < dim) {
      alignas(kCacheLine) char last_vector[sizeof(Floats)];
      write(last_vector, load(from + at) * scale);
      std::memcpy(to + at * element_size, last_vector, (dim - at) * element_size);
    }
  });
}

// to += scale * from, for exactly `dim` floats.
inline void add_row(const float* from, int dim, float* to, float scale) {
  int at = 0;
  for (; at + kLanes <= dim; at += kLanes) store(to + at, load(to + at) + load(from + at) * scale);
  for (; at < dim; ++at) to[at] += from[at] * scale;
}

// How many rows before its use a row is prefetched.
constexpr int kPrefetchDistance = 8;

// Starts to bring a row into the second-level cache. One head's rows lie a page or more apart, where the hardware's
// own prefetcher doesn't follow.
FLASHMASK_INLINE void prefetch_bytes(const void* row, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(static_cast<const char*>(row) + at, 0, 2);
}
FLASHMASK_INLINE void prefetch_row(const TensorView& tensor, int64_t batch, int64_t token, int64_t head, int64_t dim) {
  prefetch_bytes(tensor.row(batch, token, head), dim * tensor.element_size());
}

// Writes the rows of one of a pass's contiguous results. A large result bypasses the caches, which it would only flush.
class ResultWriter {
 public:
  ResultWriter(const TensorView& tensor, int64_t batch, int64_t dim) : tensor_(tensor), dim_(int(dim)) {
    const bool is_aligned = reinterpret_cast<uintptr_t>(tensor.data) % kCacheLine == 0;
    const bool rows_fill_cache_lines = dim * tensor.element_size() % kCacheLine == 0;
    bypass_caches_ = is_aligned && rows_fill_cache_lines && tensor.bytes(batch) >= kLargerThanCaches;
  }

  // Writes scale * row.
  void write(int64_t batch, int64_t token, int64_t head, const float* row, float scale) const {
    char* const to = tensor_.row(batch, token, head);
    if (!bypass_caches_) return store_row(row, dim_, to, tensor_.dtype, scale);
    alignas(kCacheLine) char converted[kMaxDim * sizeof(float)];
    store_row(row, dim_, converted, tensor_.dtype, scale);
    copy_past_caches(to, converted, dim_ * tensor_.element_size());
  }

  void write_zeros(int64_t batch, int64_t token, int64_t head) const {
    std::memset(tensor_.row(batch, token, head), 0, dim_ * tensor_.element_size());
  }

 private:
  static constexpr int64_t kLargerThanCaches = 4 << 20;
  static constexpr int64_t kMaxDim = 1024;
  const TensorView& tensor_;
  const int dim_;
  bool bypass_caches_;
};

}  // namespace flashmask
