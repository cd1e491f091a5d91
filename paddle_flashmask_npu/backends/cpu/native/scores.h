// The mask, the score terms and dropout, applied to a grid of scores.
#pragma once

#include "args.h"
#include "functions.h"
#include "tile_table.h"
#include "tokens.h"

namespace flashmask {

// Which side of a grid lies in the lanes. The other side has a line for each of its tokens.
enum class InLanes { kSlots, kKeys };  // Forward, and backward.

// Says which slot and which key each number of a grid belongs to. It owns no numbers: its methods take an array of
// [lines().size()][kPanel] floats, whose first row is line lines().begin.
//
//                 lane 0 1 2 ...
//   lines().begin      . . . . | . . . . |      A line is a position in the tile's list of tokens,
//   ...                . . . . | . . . . |      and a lane is a position in the panel's.
//   lines().end - 1    . . . . | . . . . |
//                      <--- vectors() --->
template <InLanes kInLanes, int kSlots, int kKeys>
class ScoreGrid {
 public:
  // `runs_hide_some` may be false only if the keys' runs hide no pair of these lines.
  ScoreGrid(const SlotList<kSlots>& slots, const KeyList<kKeys>& keys, Range lines, bool runs_hide_some)
      : slots_(slots),
        keys_(keys),
        lines_(lines),
        vectors_(vectors_for(kSlotsInLanes ? slots.count : keys.count)),
        runs_hide_some_(runs_hide_some) {}

  Range lines() const { return lines_; }
  int vectors() const { return vectors_; }
  bool hides_some() const { return runs_hide_some_ || table_hides_some_; }

  // Calls visit(line, lane, at) for each vector of the grid: `lane` is its first lane, and `at` its offset in an array.
  template <class Visit>
  FLASHMASK_INLINE void for_each_vector(Visit visit) const {
    const int first_line = int(lines_.begin);
    const int end_line = int(lines_.end);
    const int lanes = vectors_ * kLanes;
    for (int lane = 0; lane < lanes; lane += kLanes) {
      for (int line = first_line; line < end_line; ++line) visit(line, lane, (line - first_line) * kPanel + lane);
    }
  }

  // Reads which pairs the table hides, and leaves out the first and last lines that it hides from every lane.
  // Call it before filling any array. With a table, the keys' tokens must ascend.
  void trim_to_table(const TablePlane& table) {
    if (!table.exists() || lines_.empty()) return;
    const Range keys = kSlotsInLanes ? lines_ : Range{0, vectors_ * kLanes};
    const Range tokens = {keys_.token[keys.begin], keys_.token[keys.end - 1] + 1};
    const Range rows = mask_rows();
    if ((kSlotsInLanes ? table.trim(rows, tokens) : table.trim(tokens, rows)).empty()) {
      lines_ = {};
      return;
    }

    table_bits_.read(table, rows, keys_.token, keys, [&](int64_t row_tile, int64_t key_tile) {
      return kSlotsInLanes ? table.pattern_of(row_tile, key_tile) : table.pattern_of(key_tile, row_tile);
    });
    lines_ = kSlotsInLanes ? table_bits_.trim_keys(keys) : slots_.find_mask_rows(table_bits_.rows_that_see(keys));
    table_hides_some_ = !lines_.empty() && !table_bits_.all_visible(mask_rows(), kSlotsInLanes ? lines_ : keys);
  }

  // Turns scale * q.k into scores, in place. `cap_derivatives`, if given, receives the soft cap's derivative.
  void apply_terms(const ScoreTerms& terms, float* scores, float* cap_derivatives = nullptr) const {
    if (float(terms.softcap) != 0) apply_softcap(float(terms.softcap), scores, cap_derivatives);
    if (terms.bias) add_bias(terms, scores);
    if (terms.origins) {
      add_alibi_from_origins(terms, scores);
    } else if (terms.slopes) {
      add_alibi(terms, scores);
    }
  }

  // Sets to -inf the scores that the keys' runs or the table hide.
  void apply_mask(float* scores) const {
    if (runs_hide_some_) hide_pairs(keys_.runs, scores);
    if (table_hides_some_) hide_pairs(table_bits_, scores);
  }

  // Multiplies `values` by 0 where dropout drops a pair, and by `kept_factor` elsewhere.
  // `factors`, if given, receives those factors.
  void apply_dropout(const ScoreTerms& terms, float* values, float kept_factor, float* factors = nullptr) const {
    const int32_t threshold = int32_t(terms.dropout_threshold);
    for_each_vector([&](int line, int lane, int at) {
      const Words hash = mix(of_slots(slots_.dropout_code, line, lane) + of_keys(keys_.dropout_code, line, lane));
      const Ints kept = Ints(hash >> 8) >= threshold;
      const Floats factor = zero_unless(kept, splat(kept_factor));
      store(values + at, load(values + at) * factor);
      if (factors) store(factors + at, factor);
    });
  }

  // The offset in the bias, and in its gradient, of one score's entry.
  int64_t bias_index(const ScoreTerms& terms, int line, int lane) const {
    return slots_.bias_offset[slot_at(line, lane)] + keys_.token[key_at(line, lane)] * terms.bias_key_stride;
  }

 private:
  static constexpr bool kSlotsInLanes = kInLanes == InLanes::kSlots;

  // The positions in their lists of one score's slot and key.
  static int slot_at(int line, int lane) { return kSlotsInLanes ? lane : line; }
  static int key_at(int line, int lane) { return kSlotsInLanes ? line : lane; }

  // From an array with an entry for each slot, or for each key, the entries that go with one vector of the grid.
  template <class Number>
  FLASHMASK_INLINE static auto of_slots(const Number* values, int line, int lane) {
    return kSlotsInLanes ? load(values + lane) : splat(values[line]);
  }
  template <class Number>
  FLASHMASK_INLINE static auto of_keys(const Number* values, int line, int lane) {
    return kSlotsInLanes ? splat(values[line]) : load(values + lane);
  }

  // From the mask row of the grid's first slot to that of its last.
  Range mask_rows() const {
    if (kSlotsInLanes) return slots_.mask_rows();
    return {slots_.mask_row[lines_.begin], slots_.mask_row[lines_.end - 1] + 1};
  }

  // Sets to -inf the scores of the pairs that `mask`, a RunTable or a VisibleBits, hides.
  template <class Mask>
  void hide_pairs(const Mask& mask, float* scores) const {
    for_each_vector([&](int line, int lane, int at) {
      const auto of_these_keys = [&](const auto* values) { return of_keys(values, line, lane); };
      const Ints visible = mask.is_visible(of_slots(slots_.mask_row, line, lane), of_these_keys);
      store(scores + at, select(visible, load(scores + at), splat(-kInfinity)));
    });
  }

  // score = cap * tanh(score / cap)
  void apply_softcap(float cap, float* scores, float* derivatives) const {
    for_each_vector([&](int, int, int at) {
      const Floats squashed = hyperbolic_tangent(load(scores + at) / cap);
      store(scores + at, squashed * cap);
      if (derivatives) store(derivatives + at, 1 - squashed * squashed);
    });
  }

  // score += bias
  void add_bias(const ScoreTerms& terms, float* scores) const {
    for_each_vector([&](int line, int lane, int at) {
      const Floats bias = from_lanes<Floats>([&](int i) { return terms.bias[bias_index(terms, line, lane + i)]; });
      // Adding -inf would not hide a score of NaN or +inf.
      store(scores + at, select(bias == -kInfinity, bias, load(scores + at) + bias));
    });
  }

  // How far each key lies to the left of its row's diagonal.
  FLASHMASK_INLINE Ints offsets_from_diagonal(int line, int lane) const {
    return of_slots(slots_.diagonal, line, lane) - of_keys(keys_.column, line, lane);
  }

  // score -= slope * distance, or slope * sqrt(distance)
  void add_alibi(const ScoreTerms& terms, float* scores) const {
    for_each_vector([&](int line, int lane, int at) {
      Floats distance = absolute(to_floats(offsets_from_diagonal(line, lane)));
      if (terms.alibi_sqrt) distance = square_root(distance);
      store(scores + at, load(scores + at) - of_slots(slots_.alibi_slope, line, lane) * distance);
    });
  }

  // score -= slope * (distance - origin), or slope * (sqrt(distance) - sqrt(origin))
  // Taking the row's origin off as an integer keeps the scores small and exact, however distant the keys are.
  void add_alibi_from_origins(const ScoreTerms& terms, float* scores) const {
    for_each_vector([&](int line, int lane, int at) {
      const Ints offset = offsets_from_diagonal(line, lane);
      const Ints distance = select(offset < 0, -offset, offset);
      const Ints origin = of_slots(slots_.alibi_origin, line, lane);
      Floats excess = to_floats(distance - origin);
      if (terms.alibi_sqrt) {
        // The difference of two roots would cancel, and this quotient is the same number.
        const Floats root = square_root(to_floats(distance));
        excess = select(origin == 0, root, excess / (root + square_root(to_floats(origin))));
      }
      store(scores + at, load(scores + at) - of_slots(slots_.alibi_slope, line, lane) * excess);
    });
  }

  const SlotList<kSlots>& slots_;
  const KeyList<kKeys>& keys_;
  Range lines_;
  int vectors_;
  bool runs_hide_some_;
  bool table_hides_some_ = false;
  VisibleBits<kSlots, kKeys> table_bits_;  // Set only by trim_to_table().
};

}  // namespace flashmask
