// The mask, the score terms and dropout, applied to a grid of scores.
#pragma once

#include "args.h"
#include "functions.h"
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
template <InLanes kInLanes, class Slots, class Keys>
class ScoreGrid {
 public:
  ScoreGrid(const Slots& slots, const Keys& keys, Range lines)
      : slots_(slots), keys_(keys), lines_(lines), vectors_(vectors_for(kSlotsInLanes ? slots.count : keys.count)) {}

  Range lines() const { return lines_; }
  int vectors() const { return vectors_; }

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

  // Leaves out the first and last lines that the block mask hides from every lane. Call it before filling any array.
  void trim_to_block_mask(const ScoreTerms& terms) {
    Range kept_lines;
    for_each_block_mask_line(terms, [&](int line, const Ints* kept) {
      for (int i = 0; i < vectors_; ++i) {
        if (any(kept[i])) kept_lines = kept_lines.hull({line, line + 1});
      }
    });
    lines_ = kept_lines;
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
    if (terms.block_mask) apply_block_mask(terms, scores);
  }

  // Sets to -inf the scores that the keys' runs hide.
  void apply_mask(float* scores) const {
    for_each_vector([&](int line, int lane, int at) {
      const auto of_these_keys = [&](const int32_t* values) { return of_keys(values, line, lane); };
      hide_unless(keys_.runs.is_visible(of_slots(slots_.mask_row, line, lane), of_these_keys), scores + at);
    });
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

  FLASHMASK_INLINE static void hide_unless(Ints visible, float* scores) {
    store(scores, select(visible, load(scores), splat(-kInfinity)));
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

  // Sets to -inf the scores that the block mask hides.
  void apply_block_mask(const ScoreTerms& terms, float* scores) const {
    for_each_block_mask_line(terms, [&](int line, const Ints* kept) {
      float* const line_scores = scores + (line - lines_.begin) * kPanel;
      for (int i = 0; i < vectors_; ++i) hide_unless(kept[i], line_scores + i * kLanes);
    });
  }

  // Calls visit(line, kept) for each line, where kept[i] says which lanes of vector i the block mask keeps.
  template <class Visit>
  void for_each_block_mask_line(const ScoreTerms& terms, Visit visit) const {
    Ints kept[kPanelVectors] = {};
    int64_t previous_block = -1;
    for (int line = int(lines_.begin); line < lines_.end; ++line) {
      // Neighbouring lines nearly always lie in the same block, and then share the answer.
      const int64_t block = kSlotsInLanes ? keys_.column[line] / kBlockMaskSide : slots_.block_mask_offset[line];
      if (block != previous_block) {
        for (int i = 0; i < vectors_; ++i) {
          kept[i] =
              from_lanes<Ints>([&](int lane) { return block_mask_keeps(terms, line, i * kLanes + lane) ? -1 : 0; });
        }
      }
      previous_block = block;
      visit(line, kept);
    }
  }

  bool block_mask_keeps(const ScoreTerms& terms, int line, int lane) const {
    const uint8_t* const block_row = terms.block_mask + slots_.block_mask_offset[slot_at(line, lane)];
    return block_row[keys_.column[key_at(line, lane)] / kBlockMaskSide];
  }

  const Slots& slots_;
  const Keys& keys_;
  Range lines_;
  int vectors_;
};

}  // namespace flashmask
