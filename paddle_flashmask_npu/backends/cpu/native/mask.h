// Reading a FlashMask: which keys some rows see, and which rows see some keys.
//
// This is the only file that knows how runs are stored, and how many a key can have. The passes ask it questions:
//
//   MaskPlane        the mask in the caller's memory
//   RowBounds        a quick outer bound on the rows that see a set of keys; RowBoundsTree finds live tiles with it
//   RunTable         the runs of one tile's or panel's keys, copied side by side for vector comparisons
#pragma once

#include <array>
#include <numeric>
#include <vector>

#include "args.h"
#include "range.h"
#include "vector.h"

namespace flashmask {

// A mask with more comes as one run for each key, and a table (tile_table.h).
constexpr int kMaxRuns = 3;

// One batch row and head of the mask: for each key, the runs of rows that see it.
class MaskPlane {
 public:
  // `starts` and `ends` are [runs][keys].
  MaskPlane(const int32_t* starts, const int32_t* ends, int64_t runs, int64_t keys)
      : starts_(starts), ends_(ends), runs_(runs), keys_(keys) {}

  // Plane `index` of the mask's batch * heads.
  static MaskPlane of(const MaskArgs& mask, int64_t index, int64_t keys) {
    const int64_t offset = index * mask.runs * keys;
    return MaskPlane(mask.starts + offset, mask.ends + offset, mask.runs, keys);
  }

  int runs() const { return int(runs_); }
  int64_t keys() const { return keys_; }
  Range rows_of(int run, int64_t key) const { return {starts_[run * keys_ + key], ends_[run * keys_ + key]}; }

  // Whether any of the rows sees the key.
  bool is_seen(int64_t key, Range rows) const {
    bool seen = false;
    for (int run = 0; run < runs_; ++run) seen |= !rows_of(run, key).intersect(rows).empty();
    return seen;
  }

  // From the first to the last row that sees the key.
  Range first_to_last_row(int64_t key) const {
    Range rows;
    for (int run = 0; run < runs_; ++run) rows = rows.hull(rows_of(run, key));
    return rows;
  }

  // The number of rows that see the key.
  int64_t count_rows(int64_t key) const {
    int64_t rows = 0;
    for (int run = 0; run < runs_; ++run) rows += rows_of(run, key).size();
    return rows;
  }

  // Entry i, up to `queries`, is the number of visible pairs in the rows above row i.
  //
  // Each run marks +1 after its start and -1 after its end. For a causal mask of three tokens, the marks are
  // 0 1 1 1, one running sum gives the keys of each row, 0 1 2 3, and another gives the answer, 0 1 3 6.
  std::vector<int64_t> pairs_above_each_row(int64_t queries) const {
    std::vector<int64_t> sums(queries + 2);
    for (int run = 0; run < runs_; ++run) {
      for (int64_t key = 0; key < keys_; ++key) {
        const Range rows = rows_of(run, key).intersect({0, queries});
        if (rows.empty()) continue;
        ++sums[rows.begin + 1];
        --sums[rows.end + 1];
      }
    }
    std::partial_sum(sums.begin(), sums.end(), sums.begin());
    std::partial_sum(sums.begin(), sums.end(), sums.begin());
    return sums;
  }

 private:
  const int32_t* starts_;
  const int32_t* ends_;
  int64_t runs_;
  int64_t keys_;
};

// Ranges of rows, outside which no row sees any of a set of keys.
//
// There is one range around all the keys' first runs, one around their second runs, and so on. Keys with runs
// {[0, 1), [7, 9)} and {[0, 1), [8, 10)} give [0, 1) and [7, 10), so rows 1 to 6 can skip them both.
class RowBounds {
 public:
  RowBounds() = default;

  // The bounds of the keys key_at(j), for each j in `positions`.
  template <class KeyAt>
  RowBounds(const MaskPlane& plane, Range positions, KeyAt key_at) {
    for (int run = 0; run < plane.runs(); ++run) {
      int64_t begin = INT32_MAX;
      int64_t end = 0;
      for (int64_t j = positions.begin; j < positions.end; ++j) {
        const Range rows = plane.rows_of(run, key_at(j));
        begin = std::min<int64_t>(begin, rows.empty() ? INT32_MAX : rows.begin);
        end = std::max(end, rows.end);
      }
      ranges_[run] = {begin, end};
    }
  }

  // Widens the bounds to cover another set of keys too.
  void include(const RowBounds& other) {
    for (int i = 0; i < kMaxRuns; ++i) ranges_[i] = ranges_[i].hull(other.ranges_[i]);
  }

  // Trims from both ends of `rows` those that are out of bounds. The result is empty if all are.
  Range trim(Range rows) const {
    Range trimmed;
    for (const Range& range : ranges_) trimmed = trimmed.hull(range.intersect(rows));
    return trimmed;
  }

 private:
  std::array<Range, kMaxRuns> ranges_;
};

// A binary tree of RowBounds, whose leaves are a plane's tiles of keys. It finds the tiles that some rows may see
// without visiting the rest, which keeps long sequences of short documents linear in time.
class RowBoundsTree {
 public:
  // bounds_of(tile) must return a tile's RowBounds.
  template <class BoundsOf>
  RowBoundsTree(int64_t tiles, BoundsOf bounds_of) {
    while (leaves_ < tiles) leaves_ *= 2;
    nodes_.resize(2 * leaves_);
    for (int64_t tile = 0; tile < tiles; ++tile) nodes_[leaves_ + tile] = bounds_of(tile);
    for (int64_t node = leaves_ - 1; node >= kRoot; --node) {
      nodes_[node] = nodes_[2 * node];
      nodes_[node].include(nodes_[2 * node + 1]);
    }
  }

  // Calls visit(tile, its bounds), in ascending order, for the tiles that some of `rows` may see.
  // It skips any range of tiles for which is_wanted(range) is false. Such a range may reach past the last tile.
  template <class IsWanted, class Visit>
  void for_each_live_tile(Range rows, IsWanted is_wanted, Visit visit) const {
    descend(kRoot, {0, leaves_}, rows, is_wanted, visit);
  }

 private:
  // Does for_each_live_tile's work under one node, whose leaves are `tiles`.
  template <class IsWanted, class Visit>
  void descend(int64_t node, Range tiles, Range rows, IsWanted& is_wanted, Visit& visit) const {
    if (nodes_[node].trim(rows).empty() || !is_wanted(tiles)) return;
    if (node >= leaves_) return visit(tiles.begin, nodes_[node]);
    const int64_t middle = (tiles.begin + tiles.end) / 2;
    descend(2 * node, {tiles.begin, middle}, rows, is_wanted, visit);
    descend(2 * node + 1, {middle, tiles.end}, rows, is_wanted, visit);
  }

  static constexpr int64_t kRoot = 1;  // The children of node i are 2i and 2i + 1.
  int64_t leaves_ = 1;
  std::vector<RowBounds> nodes_;
};

// The part of a list of keys that some rows see.
struct LiveKeys {
  Range keys;          // From the first to the last key that any of the rows sees.
  bool fully_visible;  // True only if all the rows see all of those.
};

// Ranges of rows that see every one of a list of keys. It is the inner bound, as RowBounds is the outer one.
struct CommonRows {
  std::array<Range, kMaxRuns> ranges;

  // True only if all these rows see all the keys.
  bool contain(Range rows) const {
    const auto contains_rows = [&](Range range) { return range.intersect(rows) == rows; };
    return std::any_of(ranges.begin(), ranges.end(), contains_rows);
  }
};

// The runs of a list of up to kCapacity keys. Here a key is named by its position in the list.
template <int kCapacity>
class RunTable {
 public:
  // Gives key j the runs of one of a plane's keys. All the keys of a table must come from one plane.
  void copy_runs(int j, const MaskPlane& plane, int64_t key) {
    runs_ = plane.runs();
    for (int run = 0; run < plane.runs(); ++run) {
      const Range rows = plane.rows_of(run, key);
      starts_[run][j] = int32_t(rows.begin);
      ends_[run][j] = int32_t(rows.end);
    }
  }

  // Gives key j one run, in a table whose keys all have one.
  void set_only_run(int j, Range rows) {
    runs_ = 1;
    starts_[0][j] = int32_t(rows.begin);
    ends_[0][j] = int32_t(rows.end);
  }

  // Hides key j from every row.
  void hide(int j) {
    for (int run = 0; run < runs_; ++run) {
      starts_[run][j] = 0;
      ends_[run][j] = 0;
    }
  }

  // Whether each lane's row sees that lane's key. of_keys(array) must pick each lane's entry from a per-key array.
  template <class OfKeys>
  FLASHMASK_INLINE Ints is_visible(Ints rows, OfKeys of_keys) const {
    Ints visible{};
    for (int run = 0; run < runs_; ++run) visible |= (rows >= of_keys(starts_[run])) & (rows < of_keys(ends_[run]));
    return visible;
  }

  // The outer and the inner bound on the rows that see the first `count` keys.
  RowBounds row_bounds(int count) const {
    return RowBounds(MaskPlane(starts_[0], ends_[0], runs_, kCapacity), {0, count}, [](int64_t j) { return j; });
  }
  CommonRows common_rows(int count) const {
    CommonRows common;
    for (int run = 0; run < runs_; ++run) {
      common.ranges[run].begin = *std::max_element(starts_[run], starts_[run] + count);
      common.ranges[run].end = *std::min_element(ends_[run], ends_[run] + count);
    }
    return common;
  }

  // Finds which of the first `count` keys the rows see. Any keys that pad the last vector must be hidden.
  LiveKeys live_keys(int count, Range rows) const {
    const int32_t first_row = int32_t(rows.begin);
    const int32_t end_row = int32_t(rows.end);

    // Each lane keeps its own answer, over every kLanes-th key.
    Ints keys = from_lanes<Ints>([](int lane) { return lane; });
    Ints begins = splat(kCapacity);
    Ints ends{};
    Ints counts_seen_by_all{};
    for (int j = 0; j < count; j += kLanes) {
      Ints seen_by_some{};
      Ints seen_by_all{};
      for (int run = 0; run < runs_; ++run) {
        const Ints start = load(starts_[run] + j);
        const Ints end = load(ends_[run] + j);
        seen_by_some |= (start < end_row) & (end > first_row);
        seen_by_all |= (start <= first_row) & (end >= end_row);
      }
      begins = select(seen_by_some & (keys < begins), keys, begins);
      ends = select(seen_by_some, keys + 1, ends);
      counts_seen_by_all -= seen_by_all;  // True is -1.
      keys += kLanes;
    }

    // Join the lanes' answers.
    Range live = {kCapacity, 0};
    int count_seen_by_all = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      live.begin = std::min<int64_t>(live.begin, begins[lane]);
      live.end = std::max<int64_t>(live.end, ends[lane]);
      count_seen_by_all += counts_seen_by_all[lane];
    }
    return {.keys = live, .fully_visible = count_seen_by_all == live.size()};
  }

 private:
  int runs_ = 0;
  int32_t starts_[kMaxRuns][kCapacity];
  int32_t ends_[kMaxRuns][kCapacity];
};

}  // namespace flashmask
