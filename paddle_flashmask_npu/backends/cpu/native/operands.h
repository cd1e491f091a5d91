// Operands of the matrix product. They are made of 32-bit cells, and a cell holds kPack numbers that are neighbours
// along the product's depth: one float32, or two bfloat16. With one number in a cell, packing in place is no work.
#pragma once

#include "rows.h"

namespace flashmask {

constexpr int cells_for(int64_t count) { return int(ceil_div(count, kPack)); }

// For a depth that runs along a row. `to` may be `from`.
FLASHMASK_INLINE void pack_along(const float* from, int count, float* to) {
  if (kPack == 1 && from == to) return;
  for (int at = 0; at < count; at += kLanes) store_cells(to + at / kPack, load(from + at));
}

// For a depth that runs down some lines, the first of which is at `from`. Cells start at multiples of kPack, and
// what they hold of other lines is zero. `to` may be `from`, with the same stride.
FLASHMASK_INLINE void pack_down(const float* from, int from_stride, Range lines, int vectors, float* to,
                                int to_stride) {
  if (kPack == 1 && from == to) return;
  const int count = lines.size();
  for (int line = -int(lines.first % kPack); line < count; line += kPack, to += to_stride) {
    for (int at = 0; at < vectors * kLanes; at += kLanes) {
      const auto read = [&](int n) { return n >= 0 && n < count ? load(from + n * from_stride + at) : Floats{}; };
      store(to + at, cells_of(read(line), read(line + kPack - 1)));
    }
  }
}

// The lines of cells that pack_down makes of these lines.
constexpr Range cells_for(Range lines) { return {lines.first / kPack, ceil_div(lines.last, kPack)}; }

// Between kLanes rows, `stride` apart, and one vector's width of a [dim][kPanel] panel. The rows are overwritten.
inline void pack_into_panel(float* rows, int stride, int dim, float* panel) {
  for (int n = 0; n < kLanes; ++n) pack_along(rows + n * stride, dim, rows + n * stride);
  for (int at = 0; at < cells_for(dim); at += kLanes) transpose_square(rows + at, stride, panel + at * kPanel, kPanel);
}
inline void panel_to_rows(const float* panel, int dim, float* rows, int stride) {
  for (int at = 0; at < dim; at += kLanes) transpose_square(panel + at * kPanel, kPanel, rows + at, stride);
}
constexpr int64_t panel_size(int64_t dim) { return round_up(dim, kLanes) * kPanel; }

}  // namespace flashmask
