// The one matrix product. A is read a cell at a time and broadcast; B and C are rows of whole vectors.
// Each sum runs in the order of its depth, so its bits don't depend on the tile that computes it.
#pragma once

#include <algorithm>

#include "vector.h"

namespace flashmask {

enum class Layout { kByRows, kByColumns };  // Of A: whether a row or a column of it is contiguous.

struct Product {
  const float* a;
  int64_t a_stride;
  const float* b;
  float* c;
  int64_t c_stride;
  int depth;                    // In cells.
  float scale = 1;              // C = scale A B,
  bool accumulate = false;      // or C = C * fade + scale A B.
  const float* fade = nullptr;  // One factor for each column of C, or none.
};

template <Layout kLayout, int kStride, int kRows, int kVectors>
FLASHMASK_INLINE void multiply_tile(const Product& p, int first_row) {
  const int64_t row_step = kLayout == Layout::kByRows ? p.a_stride : 1;
  const int64_t depth_step = kLayout == Layout::kByRows ? 1 : p.a_stride;
  const int64_t c_stride = p.c_stride;
  const float *a = p.a + first_row * row_step, *b = p.b;
  float* const c = p.c + first_row * c_stride;

  Floats sums[kRows][kVectors];
  FLASHMASK_UNROLL
  for (int row = 0; row < kRows; ++row) {
    FLASHMASK_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[row][v] = Floats{};
  }
#pragma GCC unroll 4
  for (int left = p.depth; left > 0; --left, a += depth_step, b += kStride) {
    Floats line[kVectors];
    FLASHMASK_UNROLL
    for (int v = 0; v < kVectors; ++v) line[v] = load(b + v * kLanes);
    FLASHMASK_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const float factor = a[row * row_step];
      FLASHMASK_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[row][v] = multiply_add(factor, line[v], sums[row][v]);
    }
  }
  if (p.scale != 1) {
    FLASHMASK_UNROLL
    for (int row = 0; row < kRows; ++row) {
      FLASHMASK_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[row][v] *= p.scale;
    }
  }
  if (p.accumulate) {
    FLASHMASK_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats fade = p.fade ? load(p.fade + v * kLanes) : splat(1.f);
      FLASHMASK_UNROLL
      for (int row = 0; row < kRows; ++row) sums[row][v] += load(c + row * c_stride + v * kLanes) * fade;
    }
  }
  FLASHMASK_UNROLL
  for (int row = 0; row < kRows; ++row) {
    FLASHMASK_UNROLL
    for (int v = 0; v < kVectors; ++v) store(c + row * c_stride + v * kLanes, sums[row][v]);
  }
}

// Rows [row, rows) of C, in the tallest tiles that fit.
template <Layout kLayout, int kStride, int kVectors, int kRows = kTileRows[kVectors]>
__attribute__((noinline)) void multiply_rows(const Product& product, int row, int rows) {
  const Product p = product;  // A copy that no store to C can change.
  for (; row + kRows <= rows; row += kRows) multiply_tile<kLayout, kStride, kRows, kVectors>(p, row);
  if constexpr (kRows > 1) {
    if (row < rows) multiply_rows<kLayout, kStride, kVectors, (kRows > 4 ? 4 : kRows - 1)>(product, row, rows);
  }
}

// C is `rows` by `vectors`, and at most kMost vectors wide. B's rows are kStride apart.
template <Layout kLayout, int kStride = kPanel, int kMost = kPanelVectors>
FLASHMASK_INLINE void multiply(const Product& product, int rows, int vectors) {
  if (vectors == kMost) return multiply_rows<kLayout, kStride, kMost>(product, 0, rows);
  if constexpr (kMost > 1) multiply<kLayout, kStride, kMost - 1>(product, rows, vectors);
}

}  // namespace flashmask
