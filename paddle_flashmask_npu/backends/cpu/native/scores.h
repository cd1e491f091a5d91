// The mask, the score terms and dropout, applied to a grid of scores. Forward grids have a line for each key and
// queries in their lanes; backward grids are the other way round. Neither needs a sum across lanes.
#pragma once

#include "call.h"
#include "functions.h"
#include "rows.h"

namespace flashmask {

constexpr int kMostRuns = 3;
constexpr int kMaskBlock = 128;

// A slot is one query row of one head. The heads that share keys and a mask are worked on together.
template <int kCapacity>
struct Slots {
  int count;
  int32_t row[kCapacity], head[kCapacity];
  int32_t rank[kCapacity];  // What the keys' runs are compared with. It ascends. Under a FlashMask it is the row.
  int32_t diagonal[kCapacity], origin[kCapacity];
  float slope[kCapacity];
  uint32_t code[kCapacity];
  int64_t bias_offset[kCapacity], blocks_offset[kCapacity];

  // Slots [span.first, span.last) of `group` heads from `first_head`, counted row by row.
  void number(Range span, int64_t first_head, int64_t group) {
    count = span.size();
    for (int64_t n = 0, at = span.first / group, member = span.first % group; n < count; ++n) {
      rank[n] = row[n] = int32_t(at);
      head[n] = int32_t(first_head + member);
      if (++member == group) member = 0, ++at;
    }
  }

  // Also fills the last vector with copies of the last slot.
  void describe(const Terms* terms, int64_t batch) {
    for (int n = 0; n < vectors_for(count) * kLanes; ++n) {
      if (n >= count) row[n] = row[n - 1], head[n] = head[n - 1], rank[n] = rank[n - 1];
      if (!terms) continue;
      const Terms& t = *terms;
      const int32_t global_row = t.rows[row[n]];
      diagonal[n] = t.diagonal[row[n]];
      slope[n] = t.slopes ? t.slopes[batch * t.slopes_batch_stride + head[n]] : 0;
      if (t.origins) origin[n] = t.origins[batch * t.origins_batch_stride + head[n] * t.origins_head_stride + row[n]];
      code[n] = mix(mix(mix(uint32_t(t.row_key + batch)) + uint32_t(t.first_head + head[n])) + uint32_t(global_row));
      bias_offset[n] = batch * t.bias_strides[0] + head[n] * t.bias_strides[1] + row[n] * t.bias_strides[2];
      blocks_offset[n] = batch * t.blocks_batch_stride + head[n] / t.heads_per_blocks_head * t.blocks_head_stride +
                         global_row / kMaskBlock * t.blocks_row_stride;
    }
  }
};

template <int kCapacity>
struct Keys {
  int count, runs;
  int32_t index[kCapacity];
  int32_t starts[kMostRuns][kCapacity], ends[kMostRuns][kCapacity];
  int32_t column[kCapacity];
  uint32_t code[kCapacity];

  // Also fills the last vector with copies of the last key that nobody sees.
  void describe(const Terms* terms) {
    for (int n = count; n < vectors_for(count) * kLanes; ++n) {
      index[n] = index[n - 1];
      for (int run = 0; run < runs; ++run) starts[run][n] = ends[run][n] = 0;
    }
    for (int n = 0; terms && n < vectors_for(count) * kLanes; ++n) {
      column[n] = terms->columns[index[n]];
      code[n] = mix(uint32_t(terms->column_key + column[n]));
    }
  }
};

// `lines` lines of `vectors` vectors, kPanel floats apart. The lanes begin at the first of their slots or keys.
template <bool kSlotsInLanes, class SlotList, class KeyList>
class Grid {
 public:
  Grid(const SlotList& slots, const KeyList& keys, Range lines)
      : slots_(slots), keys_(keys), lines_(lines), vectors_(vectors_for(kSlotsInLanes ? slots.count : keys.count)) {}

  Range lines() const { return lines_; }
  int vectors() const { return vectors_; }

  // Leaves out the first and last lines whose blocks are all hidden.
  void trim_to_kept_blocks(const Terms& terms) {
    Range kept;
    each_line_of_blocks(terms, [&](int line, const Ints* lanes) {
      for (int v = 0; v < vectors_; ++v) kept = any(lanes[v]) ? kept.hull({line, line + 1}) : kept;
    });
    lines_ = kept;
  }

  // Turns scaled products into scores. `cap_slopes`, if given, receives the soft cap's derivative.
  void add_terms(const Terms& terms, float* scores, float* cap_slopes = nullptr) const {
    if (const float cap = float(terms.softcap); cap != 0) {
      each_vector([&](int, int, int at) {
        const Floats squashed = hyperbolic_tangent(load(scores + at) / cap);
        store(scores + at, squashed * cap);
        if (cap_slopes) store(cap_slopes + at, 1 - squashed * squashed);
      });
    }
    if (terms.bias) {
      each_vector([&](int line, int lane, int at) {
        const auto bias = [&](int n) { return terms.bias[bias_index(terms, line, lane + n)]; };
        const Floats biases = each_lane<Floats>(bias);
        // Adding -inf would not hide a score of NaN or +inf.
        store(scores + at, select(biases == -kInfinity, biases, load(scores + at) + biases));
      });
    }
    if (terms.origins) {
      each_vector([&](int line, int lane, int at) {
        const Ints offset = of_slots(slots_.diagonal, line, lane) - of_keys(keys_.column, line, lane);
        const Ints distance = select(offset < 0, -offset, offset), origin = of_slots(slots_.origin, line, lane);
        Floats excess = to_floats(distance - origin);
        if (terms.alibi_sqrt) {
          const Floats distance_root = root(to_floats(distance));
          excess = select(origin == 0, distance_root, excess / (distance_root + root(to_floats(origin))));
        }
        store(scores + at, load(scores + at) - of_slots(slots_.slope, line, lane) * excess);
      });
    } else if (terms.slopes) {
      each_vector([&](int line, int lane, int at) {
        Floats distance =
            magnitude(to_floats(of_slots(slots_.diagonal, line, lane) - of_keys(keys_.column, line, lane)));
        if (terms.alibi_sqrt) distance = root(distance);
        store(scores + at, load(scores + at) - of_slots(slots_.slope, line, lane) * distance);
      });
    }
    if (terms.blocks) {
      each_line_of_blocks(terms, [&](int line, const Ints* kept) {
        for (int v = 0; v < vectors_; ++v) hide_unless(kept[v], scores + (line - lines_.first) * kPanel + v * kLanes);
      });
    }
  }

  void hide_masked(float* scores) const {
    each_vector([&](int line, int lane, int at) {
      const Ints rank = of_slots(slots_.rank, line, lane);
      Ints visible{};
      for (int run = 0; run < keys_.runs; ++run) {
        visible |= (rank >= of_keys(keys_.starts[run], line, lane)) & (rank < of_keys(keys_.ends[run], line, lane));
      }
      hide_unless(visible, scores + at);
    });
  }

  // Multiplies `weights` by 0 or `boost`. `factors`, if given, receives those.
  void drop(const Terms& terms, float* weights, float boost, float* factors = nullptr) const {
    const int32_t threshold = int32_t(terms.threshold);
    each_vector([&](int line, int lane, int at) {
      const Words draw = mix(of_slots(slots_.code, line, lane) + of_keys(keys_.code, line, lane));
      const Floats factor = select(Ints(draw >> 8) >= threshold, splat(boost), Floats{});
      store(weights + at, load(weights + at) * factor);
      if (factors) store(factors + at, factor);
    });
  }

  int64_t bias_index(const Terms& terms, int line, int lane) const {
    return slots_.bias_offset[slot_at(line, lane)] + keys_.index[key_at(line, lane)] * terms.bias_strides[3];
  }

  // Calls visit(line, first lane, offset in the grid).
  template <class Visit>
  FLASHMASK_INLINE void each_vector(Visit visit) const {
    const int first = int(lines_.first), last = int(lines_.last), lanes = vectors_ * kLanes;
    for (int lane = 0; lane < lanes; lane += kLanes) {
      for (int line = first; line < last; ++line) visit(line, lane, (line - first) * kPanel + lane);
    }
  }

 private:
  static int slot_at(int line, int lane) { return kSlotsInLanes ? lane : line; }
  static int key_at(int line, int lane) { return kSlotsInLanes ? line : lane; }

  template <class T>
  FLASHMASK_INLINE static auto of_slots(const T* values, int line, int lane) {
    return kSlotsInLanes ? load(values + lane) : splat(values[line]);
  }
  template <class T>
  FLASHMASK_INLINE static auto of_keys(const T* values, int line, int lane) {
    return kSlotsInLanes ? splat(values[line]) : load(values + lane);
  }

  FLASHMASK_INLINE static void hide_unless(Ints visible, float* scores) {
    store(scores, select(visible, load(scores), splat(-kInfinity)));
  }

  // Calls visit(line, which lanes' blocks are kept). Neighbouring lines nearly always share their blocks.
  template <class Visit>
  void each_line_of_blocks(const Terms& terms, Visit visit) const {
    Ints kept[kPanelVectors] = {};
    int64_t known = -1;
    for (int line = int(lines_.first); line < lines_.last; ++line) {
      const int64_t block = kSlotsInLanes ? keys_.column[line] / kMaskBlock : slots_.blocks_offset[line];
      for (int v = 0; block != known && v < vectors_; ++v) {
        kept[v] = each_lane<Ints>([&](int n) {
          const int slot = slot_at(line, v * kLanes + n), key = key_at(line, v * kLanes + n);
          return terms.blocks[slots_.blocks_offset[slot] + keys_.column[key] / kMaskBlock] ? -1 : 0;
        });
      }
      known = block;
      visit(line, kept);
    }
  }

  const SlotList& slots_;
  const KeyList& keys_;
  Range lines_;
  int vectors_;
};

}  // namespace flashmask
