// The order in which a pass takes the keys.
//
// A panel or a tile pays for every row that sees any of its keys, so neighbours should be seen by the same rows. Keys
// that no row sees go last, where no pass loads them. The others keep their order, unless that wastes much:
//
//   key     0       1       2       3       4
//   rows    [0, 2)  none    [7, 9)  [1, 3)  [8, 9)      gives the order 0 3 2 4 | 1
//
// The order shapes the sums. It follows the mask alone.
#pragma once

#include <algorithm>
#include <vector>

#include "mask.h"

namespace flashmask {

// Here a *position* is a place in the order, and a *token* is an index into the key tensor.
class KeyOrder {
 public:
  // Orders the keys for some planes of a mask together. With `must_ascend`, seen keys keep their order.
  KeyOrder(const MaskArgs& mask, Range planes, int64_t key_count, bool must_ascend) : keys_(key_count) {
    int64_t first_hidden = key_count;
    for (int64_t token = 0; token < key_count; ++token) {
      Range rows;
      for (int64_t i = planes.begin; i < planes.end; ++i) {
        rows = rows.hull(MaskPlane::of(mask, i, key_count).first_to_last_row(token));
      }
      const int64_t position = rows.empty() ? --first_hidden : seen_count_++;
      keys_[position] = {.token = int32_t(token), .begin = int32_t(rows.begin), .end = int32_t(rows.end)};
    }
    if (!must_ascend && wastes_much()) cluster({0, seen_count_});
  }

  // The keys that some row sees are at the positions below this.
  int64_t seen_count() const { return seen_count_; }

  int32_t token(int64_t position) const { return keys_[position].token; }

  // From the first to the last row that sees a key.
  Range rows(int64_t position) const { return {keys_[position].begin, keys_[position].end}; }

  // From the first to the last token of some seen keys, in an order that ascends.
  Range tokens(Range positions) const { return {token(positions.begin), token(positions.end - 1) + 1}; }

  // Bounds on the rows that see some keys under one plane.
  RowBounds row_bounds(const MaskPlane& plane, Range positions) const {
    return RowBounds(plane, positions, [&](int64_t position) { return token(position); });
  }

 private:
  struct Key {
    int32_t token;
    int32_t begin;  // Of its rows.
    int32_t end;
  };

  static constexpr int64_t kCluster = 192;  // Keys, as in a tile of the forward pass.
  static constexpr int64_t kPanelsInCluster = 8;

  // Whether panels of neighbours would compute many more pairs than those between each key's first and last row.
  bool wastes_much() const {
    int64_t needed = 0;
    int64_t computed = 0;
    for (int64_t panel = 0; panel < ceil_div(seen_count_, kPanel); ++panel) {
      const Range positions = nth_piece(panel, kPanel, seen_count_);
      Range panel_rows;
      for (int64_t position = positions.begin; position < positions.end; ++position) {
        needed += rows(position).size();
        panel_rows = panel_rows.hull(rows(position));
      }
      computed += int64_t(panel_rows.size()) * positions.size();
    }
    const int64_t unavoidable = seen_count_ * 2 * kPanel;  // A panel's rows slant at both ends.
    return computed > needed + needed / 8 + unavoidable;
  }

  // Builds a k-d tree on the keys' first and last rows, and sorts each leaf by the last row. That sort brings a panel's
  // last rows together, so in a leaf they may lie further apart than the first rows.
  void cluster(Range positions) {
    const auto by_begin = [](const Key& key, const Key& other) { return key.begin < other.begin; };
    const auto by_end = [](const Key& key, const Key& other) { return key.end < other.end; };
    const auto first = keys_.begin() + positions.begin;
    const auto last = keys_.begin() + positions.end;
    if (positions.size() <= kCluster) return std::sort(first, last, by_end);

    const auto [earliest_begin, latest_begin] = std::minmax_element(first, last, by_begin);
    const auto [earliest_end, latest_end] = std::minmax_element(first, last, by_end);
    const int64_t spread_of_begins = latest_begin->begin - earliest_begin->begin;
    const int64_t spread_of_ends = latest_end->end - earliest_end->end;
    const int64_t half = round_up(positions.size() / 2, kCluster);
    if (spread_of_ends > kPanelsInCluster * spread_of_begins) {
      std::nth_element(first, first + half, last, by_end);
    } else {
      std::nth_element(first, first + half, last, by_begin);
    }
    cluster({positions.begin, positions.begin + half});
    cluster({positions.begin + half, positions.end});
  }

  std::vector<Key> keys_;
  int64_t seen_count_ = 0;
};

}  // namespace flashmask
