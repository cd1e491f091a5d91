// Laying out float32 rows as operands of the matrix product.
//
// An operand is made of 32-bit packs. A pack holds kPack numbers that are neighbours along the product's depth: one
// float32, or two bfloat16. With one number in a pack, packing in place is no work. With two:
//
//   rows        pack_along     pack_down
//   a b c d     ab cd          aA bB cC dD
//   A B C D     AB CD
#pragma once

#include "range.h"
#include "vector.h"

namespace flashmask {

// The number of packs that hold `count` numbers.
constexpr int packs_for(int64_t count) { return int(ceil_div(count, kPack)); }

// Packs one row, for a product whose depth runs along it. `to` may be `from`.
FLASHMASK_INLINE void pack_along(const float* from, int count, float* to) {
  if (kPack == 1 && from == to) return;
  for (int at = 0; at < count; at += kLanes) store_packs(to + at / kPack, load(from + at));
}

// Packs some lines of `vectors` vectors, for a product whose depth runs down them. `from` points to line
// `lines.begin`. `to` may be `from`, with the same stride.
//
// Packs start at multiples of kPack, and hold zeros for lines outside the range: [1, 4) gives (zero, 1) and (2, 3).
FLASHMASK_INLINE void pack_down(const float* from, int from_stride, Range lines, int vectors, float* to,
                                int to_stride) {
  if (kPack == 1 && from == to) return;
  const int count = lines.size();
  for (int line = -int(lines.begin % kPack); line < count; line += kPack) {
    for (int at = 0; at < vectors * kLanes; at += kLanes) {
      const auto line_or_zeros = [&](int i) {
        return i >= 0 && i < count ? load(from + i * from_stride + at) : Floats{};
      };
      store(to + at, make_packs(line_or_zeros(line), line_or_zeros(line + kPack - 1)));
    }
    to += to_stride;
  }
}

// The lines of packs that pack_down makes of these lines.
constexpr Range packed_lines(Range lines) { return {lines.begin / kPack, ceil_div(lines.end, kPack)}; }

// The floats in a [dim][kPanel] panel, which is a transposed matrix: each of its tokens runs down one lane.
constexpr int64_t panel_size(int64_t dim) { return round_up(dim, kLanes) * kPanel; }

// Packs rows[kLanes][dim] in place, then transposes them into the kLanes lanes of a panel that begin at `lanes`.
inline void rows_to_panel(float* rows, int stride, int dim, float* lanes) {
  for (int i = 0; i < kLanes; ++i) pack_along(rows + i * stride, dim, rows + i * stride);
  for (int at = 0; at < packs_for(dim); at += kLanes) transpose_square(rows + at, stride, lanes + at * kPanel, kPanel);
}

// Transposes the kLanes lanes of a float32 panel that begin at `lanes` into rows[kLanes][dim].
inline void panel_to_rows(const float* lanes, int dim, float* rows, int stride) {
  for (int at = 0; at < dim; at += kLanes) transpose_square(lanes + at * kPanel, kPanel, rows + at, stride);
}

}  // namespace flashmask
