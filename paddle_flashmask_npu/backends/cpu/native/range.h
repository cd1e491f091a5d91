// Integer arithmetic, and half-open ranges.
#pragma once

#include <algorithm>
#include <cstdint>

namespace flashmask {

constexpr int64_t ceil_div(int64_t dividend, int64_t divisor) { return (dividend + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t count, int64_t multiple) { return ceil_div(count, multiple) * multiple; }

// The integers from `begin` up to, but not including, `end`. It is empty whenever begin >= end.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  bool empty() const { return begin >= end; }
  int size() const { return int(end - begin); }
  bool contains(int64_t number) const { return begin <= number && number < end; }
  bool operator==(const Range& other) const { return begin == other.begin && end == other.end; }

  Range intersect(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }

  // The smallest range that holds both: [0, 2) and [4, 5) give [0, 5).
  Range hull(Range other) const {
    if (empty()) return other;
    if (other.empty()) return *this;
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }
};

// One of the pieces of `size` into which [0, total) is cut. The last may be short: piece 2 of size 2 of 5 is [4, 5).
inline Range nth_piece(int64_t index, int64_t size, int64_t total) {
  return {index * size, std::min((index + 1) * size, total)};
}

}  // namespace flashmask
