// The one matrix product:
//
//   result[rows][width] = scale * left[rows][depth] @ right[depth][width]
//
// The width is a few vectors. `left` is read one pack at a time and broadcast, so it may be stored either way round.
// Each sum runs in the order of its depth, so its bits don't depend on how the rows are cut up.
#pragma once

#include "buffer.h"
#include "vector.h"

namespace flashmask {

// How `left` is stored: as [rows][depth], or as [depth][rows].
enum class Left { kAsIs, kTransposed };

struct Product {
  const float* left;
  int64_t left_stride;
  const float* right;  // Its stride is a template argument.
  float* result;
  int64_t result_stride;
  int depth;  // In packs.
  float scale = 1;
  bool accumulate = false;         // Whether to add to the result, in place of overwriting it.
  const float* rescale = nullptr;  // Null, or [width]: factors on the old result's columns before it is added to.
};

// Computes kRows x kVectors of the result from `first_row` on. The sums stay in registers over the whole depth.
template <Left kLeft, int kRightStride, int kRows, int kVectors>
FLASHMASK_INLINE void multiply_in_registers(const Product& product, int first_row) {
  const int64_t left_row_step = kLeft == Left::kAsIs ? product.left_stride : 1;
  const int64_t left_depth_step = kLeft == Left::kAsIs ? 1 : product.left_stride;
  const int64_t result_stride = product.result_stride;
  const float* left = product.left + first_row * left_row_step;
  const float* right = product.right;
  float* const result = product.result + first_row * result_stride;

  Floats sums[kRows][kVectors];
  FLASHMASK_UNROLL
  for (int i = 0; i < kRows; ++i) {
    FLASHMASK_UNROLL
    for (int j = 0; j < kVectors; ++j) sums[i][j] = Floats{};
  }

  // Such a result is one of a block's many panels, and has left the nearer caches since it was last added to.
  if constexpr (kLeft == Left::kTransposed) {
    FLASHMASK_UNROLL
    for (int at = 0; at < kRows * kPanel; at += kFloatsPerCacheLine) __builtin_prefetch(result + at, /* rw = */ 1);
  }

  // Each step adds the outer product of one column of `left` and one row of `right`.
#pragma GCC unroll 4
  for (int steps = product.depth; steps > 0; --steps) {
    Floats right_row[kVectors];
    FLASHMASK_UNROLL
    for (int j = 0; j < kVectors; ++j) right_row[j] = load(right + j * kLanes);
    FLASHMASK_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const float left_pack = left[i * left_row_step];
      FLASHMASK_UNROLL
      for (int j = 0; j < kVectors; ++j) sums[i][j] = multiply_add(left_pack, right_row[j], sums[i][j]);
    }
    left += left_depth_step;
    right += kRightStride;
  }

  if (product.scale != 1) {
    FLASHMASK_UNROLL
    for (int i = 0; i < kRows; ++i) {
      FLASHMASK_UNROLL
      for (int j = 0; j < kVectors; ++j) sums[i][j] *= product.scale;
    }
  }
  if (product.accumulate) {
    FLASHMASK_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      const Floats rescale = product.rescale ? load(product.rescale + j * kLanes) : splat(1.f);
      FLASHMASK_UNROLL
      for (int i = 0; i < kRows; ++i) sums[i][j] += load(result + i * result_stride + j * kLanes) * rescale;
    }
  }
  FLASHMASK_UNROLL
  for (int i = 0; i < kRows; ++i) {
    FLASHMASK_UNROLL
    for (int j = 0; j < kVectors; ++j) store(result + i * result_stride + j * kLanes, sums[i][j]);
  }
}

// Computes rows [row, end_row) of the result, as many at a time as fit in the registers. 15 rows go as 8 + 4 + 3.
template <Left kLeft, int kRightStride, int kVectors, int kRows = kRegisterRows[kVectors]>
__attribute__((noinline)) void multiply_rows(const Product& product, int row, int end_row) {
  const Product local = product;  // No store to the result can change a copy, so its fields stay in registers.
  for (; row + kRows <= end_row; row += kRows) multiply_in_registers<kLeft, kRightStride, kRows, kVectors>(local, row);
  if constexpr (kRows > 1) {
    constexpr int kFewerRows = kRows > 4 ? 4 : kRows - 1;
    if (row < end_row) multiply_rows<kLeft, kRightStride, kVectors, kFewerRows>(product, row, end_row);
  }
}

// Computes a result of `rows` by `vectors`, by choosing the code that was compiled for that width.
// By default `right` is a panel or a grid.
template <Left kLeft, int kRightStride = kPanel, int kMaxVectors = kPanelVectors>
FLASHMASK_INLINE void multiply(const Product& product, int rows, int vectors) {
  if (vectors == kMaxVectors) return multiply_rows<kLeft, kRightStride, kMaxVectors>(product, 0, rows);
  if constexpr (kMaxVectors > 1) multiply<kLeft, kRightStride, kMaxVectors - 1>(product, rows, vectors);
}

}  // namespace flashmask
