// Scratch memory, and how to size it for the caches.
#pragma once

#include <sys/mman.h>

#include <cstring>
#include <memory>

#include "args.h"
#include "range.h"

namespace flashmask {

constexpr int kCacheLine = 64;
constexpr int kFloatsPerCacheLine = kCacheLine / sizeof(float);
constexpr int64_t kHugePage = 2 << 20;

// Asks the system to back fresh memory with huge pages.
// In small pages, the first touches of a large result cost as much as computing it.
inline void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  const int64_t address = reinterpret_cast<intptr_t>(memory);
  const int64_t bytes_to_next_page = round_up(address, kHugePage) - address;
  const int64_t pages = (bytes - bytes_to_next_page) / kHugePage;
  if (pages > 0) madvise(static_cast<char*>(memory) + bytes_to_next_page, pages * kHugePage, MADV_HUGEPAGE);
#endif
}

// An array of floats that starts on a cache line, and is not initialised. A vector may be read from any of them.
// It aligns itself, because glibc's aligned allocation is several times as slow.
class Buffer {
 public:
  explicit Buffer(int64_t count) : memory_(new float[count + 2 * kFloatsPerCacheLine]) {
    const uintptr_t bytes_to_next_line = -reinterpret_cast<uintptr_t>(memory_.get()) % kCacheLine;
    data_ = memory_.get() + bytes_to_next_line / sizeof(float);
    prefer_huge_pages(data_, count * sizeof(float));
  }
  operator float*() const { return data_; }

 private:
  std::unique_ptr<float[]> memory_;
  float* data_;
};

inline void fill_zeros(float* data, int64_t count) { std::memset(data, 0, count * sizeof(float)); }

// The stride for scratch rows of `count` floats. It is an odd number of cache lines, so that a column of such rows
// spreads over all the cache's sets.
constexpr int padded_stride(int64_t count) {
  const int64_t cache_lines = ceil_div(count, kFloatsPerCacheLine) | 1;
  return int(cache_lines * kFloatsPerCacheLine);
}

// The most slots or keys in a task's block. Its panels stream from the last cache level, and take a few megabytes.
inline int64_t largest_block(const PassArgs& args) {
  constexpr int64_t kMaxTokens = 1536;
  constexpr int64_t kUsualWidth = 256;  // Of the two head dims together. Wider heads get fewer tokens.
  return kMaxTokens * kUsualWidth / std::max(kUsualWidth, args.dim + args.value_dim);
}

}  // namespace flashmask
