// The table of live tiles, through which both a block mask and a mask of many runs reach the kernel.
//
// A pair is visible if the keys' runs (mask.h) and the table both say so. records.py makes the two: a mask of many runs
// becomes one run around all of each key's, and a table that hides the gaps.
//
// The table's tiles are squares of kTableSide tokens. It lists the live ones strip by strip. A strip is a row of tiles
// for the forward pass, and a column of tiles for the backward pass.
#pragma once

#include <algorithm>

#include "args.h"
#include "range.h"
#include "vector.h"

namespace flashmask {

constexpr int kTableSide = 128;
constexpr int kWordBits = 32;
constexpr int kWordsPerKey = kTableSide / kWordBits;

// The table's tiles that hold some tokens: [100, 130) gives [0, 2).
inline Range table_tiles_of(Range tokens) { return {tokens.begin / kTableSide, ceil_div(tokens.end, kTableSide)}; }

// One batch row and head of the table. `own` tokens lie on the side that is cut into strips, and `other` ones along it.
class TablePlane {
 public:
  // Stands in place of a pattern's number.
  static constexpr int32_t kWholeTile = -1;
  static constexpr int32_t kHiddenTile = -2;

  // Serves a call without a table, and hides nothing.
  TablePlane() = default;

  // Plane `index` of a table whose strips hold `own_tokens` between them.
  TablePlane(const TableArgs& table, int64_t index, int64_t own_tokens)
      : table_(&table), first_(table.first + index * ceil_div(own_tokens, kTableSide)) {}

  bool exists() const { return table_; }

  // Trims from both ends of `other` the tokens that share no live tile with any of `own`.
  Range trim(Range own, Range other) const {
    if (!table_) return other;
    if (own.empty() || other.empty()) return {};
    const Range strips = table_tiles_of(own);
    const Range wanted = table_tiles_of(other);
    Range live;
    for (int64_t strip = strips.begin; strip < strips.end; ++strip) {
      const int32_t* const begin = first_from(strip, wanted.begin);
      const int32_t* const end = first_from(strip, wanted.end);
      if (begin < end) live = live.hull({*begin, end[-1] + 1});
    }
    return other.intersect({live.begin * kTableSide, live.end * kTableSide});
  }

  // An upper bound on the visible pairs of these tokens.
  int64_t most_pairs(Range own) const {
    if (!table_) return INT64_MAX;
    const Range strips = table_tiles_of(own);
    return (first_[strips.end] - first_[strips.begin]) * kTableSide * kTableSide;
  }

  // The number of a tile's pattern, or kWholeTile or kHiddenTile.
  int32_t pattern_of(int64_t strip, int64_t tile) const {
    const int64_t entry = first_from(strip, tile) - table_->tile;
    if (entry == first_[strip + 1] || table_->tile[entry] != tile) return kHiddenTile;
    return table_->pattern ? table_->pattern[entry] : kWholeTile;
  }

  // Which of the rows [word * kWordBits, (word + 1) * kWordBits) see a key, given the pattern of their tile.
  uint32_t bits_of(int32_t pattern, uint32_t word, uint32_t key) const {
    if (pattern < 0) return pattern == kWholeTile ? UINT32_MAX : 0;
    return table_->bits[(int64_t(pattern) * kTableSide + key % kTableSide) * kWordsPerKey + word % kWordsPerKey];
  }

 private:
  // The first of a strip's entries that is `tile` or a later one.
  const int32_t* first_from(int64_t strip, int64_t tile) const {
    return std::lower_bound(table_->tile + first_[strip], table_->tile + first_[strip + 1], tile);
  }

  const TableArgs* table_ = nullptr;
  const int64_t* first_ = nullptr;
};

// What the table says about up to kRows neighbouring rows and a list of up to kKeys keys: one bit for each pair.
// Here a key is named by its position in the list.
template <int kRows, int kKeys>
class VisibleBits {
 public:
  // Looks up the bits of `rows` for some of the list's keys. pattern_of(row tile, key tile) must ask the table.
  template <class PatternOf>
  void read(const TablePlane& table, Range rows, const int32_t* tokens, Range keys, PatternOf pattern_of) {
    first_word_ = int(rows.begin / kWordBits);
    word_count_ = int(ceil_div(rows.end, kWordBits)) - first_word_;
    for (int word = 0; word < word_count_; ++word) {
      const uint32_t wanted = bits_of_rows(rows, word);
      int64_t j = keys.begin;
      while (j < keys.end) {
        const uint32_t key_tile = uint32_t(tokens[j]) / kTableSide;
        const int32_t pattern = pattern_of((first_word_ + word) / kWordsPerKey, key_tile);
        for (; j < keys.end && uint32_t(tokens[j]) / kTableSide == key_tile; ++j) {
          words_[word][j] = table.bits_of(pattern, first_word_ + word, tokens[j]) & wanted;
        }
      }
    }
  }

  // Trims from both ends of `keys` those that no row sees.
  Range trim_keys(Range keys) const {
    const auto is_seen = [&](int64_t j) {
      uint32_t rows = 0;
      for (int word = 0; word < word_count_; ++word) rows |= words_[word][j];
      return rows != 0;
    };
    while (!keys.empty() && !is_seen(keys.begin)) ++keys.begin;
    while (!keys.empty() && !is_seen(keys.end - 1)) --keys.end;
    return keys;
  }

  // From the first to the last row that sees any of `keys`.
  Range rows_that_see(Range keys) const {
    Range rows;
    for (int word = 0; word < word_count_; ++word) {
      uint32_t bits = 0;
      for (int64_t j = keys.begin; j < keys.end; ++j) bits |= words_[word][j];
      if (!bits) continue;
      rows = rows.hull({first_row_of(word) + __builtin_ctz(bits), first_row_of(word + 1) - __builtin_clz(bits)});
    }
    return rows;
  }

  // Whether all these rows see all these keys.
  bool all_visible(Range rows, Range keys) const {
    for (int word = 0; word < word_count_; ++word) {
      const uint32_t wanted = bits_of_rows(rows, word);
      for (int64_t j = keys.begin; j < keys.end; ++j) {
        if (wanted & ~words_[word][j]) return false;
      }
    }
    return true;
  }

  // Whether each lane's row sees that lane's key. of_keys(array) must pick each lane's entry from a per-key array.
  template <class OfKeys>
  FLASHMASK_INLINE Ints is_visible(Ints rows, OfKeys of_keys) const {
    const Words word_of_row = Words(rows) / kWordBits - first_word_;
    Words bits{};
    for (int word = 0; word < word_count_; ++word) bits |= of_keys(words_[word]) & Words(word_of_row == word);
    return (bits & (splat(1u) << Words(rows) % kWordBits)) != 0;
  }

 private:
  int64_t first_row_of(int word) const { return int64_t(first_word_ + word) * kWordBits; }

  // The bits of one word that stand for `rows`.
  uint32_t bits_of_rows(Range rows, int word) const {
    const Range own = rows.intersect({first_row_of(word), first_row_of(word + 1)});
    return own.empty() ? 0 : uint32_t(((uint64_t(1) << own.size()) - 1) << own.begin % kWordBits);
  }

  int first_word_;  // Words are counted from row 0, so that none lies in two tiles.
  int word_count_;
  uint32_t words_[ceil_div(kRows, kWordBits) + 1][kKeys];
};

}  // namespace flashmask
