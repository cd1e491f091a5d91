// Reading a FlashMask: which keys a span of rows sees, and which rows see a span of keys.
#pragma once

#include <array>
#include <vector>

#include "scores.h"

namespace flashmask {

// One batch row and head of the mask.
struct Plane {
  const int32_t *starts, *ends;
  int64_t runs, keys;

  Range run(int64_t number, int64_t key) const { return {starts[number * keys + key], ends[number * keys + key]}; }

  bool is_seen(int64_t key, Range rows) const {
    bool seen = false;
    for (int number = 0; number < runs; ++number) seen |= !run(number, key).within(rows).empty();
    return seen;
  }

  template <class KeyList>
  void append_to(KeyList& list, int64_t key) const {
    list.index[list.count] = int32_t(key);
    for (int number = 0; number < runs; ++number) {
      list.starts[number][list.count] = starts[number * keys + key];
      list.ends[number][list.count] = ends[number * keys + key];
    }
    ++list.count;
  }
};

// For each run, the span of rows that holds that run of all the keys in some set.
struct Reach {
  std::array<Range, kMostRuns> runs;

  Reach() = default;
  Reach(const Plane& plane, Range keys) {
    for (int number = 0; number < plane.runs; ++number) {
      int64_t first = INT32_MAX, last = 0;
      for (int64_t key = keys.first; key < keys.last; ++key) {
        const Range run = plane.run(number, key);
        first = std::min<int64_t>(first, run.empty() ? INT32_MAX : run.first);
        last = std::max(last, run.last);
      }
      runs[number] = {first, last};
    }
  }

  Reach& operator|=(const Reach& other) {
    for (int number = 0; number < kMostRuns; ++number) runs[number] = runs[number].hull(other.runs[number]);
    return *this;
  }

  // The smallest span that holds all the reached rows among these.
  Range within(Range rows) const {
    Range reached;
    for (const Range& run : runs) reached = reached.hull(run.within(rows));
    return reached;
  }
};

// A team is the query heads of one batch row that share both their keys and their mask.
class Teams {
 public:
  const int64_t size, per_batch_row, count, slots;

  Teams(const Call& call, const Mask& mask)
      : size(mask.heads > call.kv_heads ? 1 : call.group()),
        per_batch_row(call.heads / size),
        count(call.batch * per_batch_row),
        slots(call.queries * size),
        call_(call),
        mask_(mask) {}

  int64_t batch(int64_t team) const { return team / per_batch_row; }
  int64_t first_head(int64_t team) const { return team % per_batch_row * size; }
  int64_t planes() const { return mask_.batch * mask_.heads; }
  int64_t plane_of(int64_t team) const {
    return batch(team) % mask_.batch * mask_.heads + first_head(team) / (call_.heads / mask_.heads);
  }
  Plane plane(int64_t number) const {
    const int64_t offset = number * mask_.runs * call_.keys;
    return {mask_.starts + offset, mask_.ends + offset, mask_.runs, call_.keys};
  }
  Range rows_of(Range span) const { return {span.first / size, ceil_div(span.last, size)}; }

 private:
  const Call& call_;
  const Mask& mask_;
};

// A binary tree of reaches over a plane's tiles of keys. It finds a span of rows' live tiles without visiting the
// rest, which keeps long sequences of short documents linear in time.
class ReachTree {
 public:
  ReachTree(const Plane& plane, int64_t tile) {
    const int64_t tiles = ceil_div(plane.keys, tile);
    while (leaves_ < tiles) leaves_ *= 2;
    nodes_.resize(2 * leaves_);
    for (int64_t n = 0; n < tiles; ++n)
      nodes_[leaves_ + n] = Reach(plane, {n * tile, std::min((n + 1) * tile, plane.keys)});
    for (int64_t n = leaves_ - 1; n > 0; --n) (nodes_[n] = nodes_[2 * n]) |= nodes_[2 * n + 1];
  }

  // Calls visit(tile, its reach) for those of the tiles that may reach the rows, in ascending order.
  template <class Visit>
  void each_tile(Range rows, Range tiles, Visit visit) const {
    descend(1, {0, leaves_}, rows, tiles, visit);
  }

 private:
  template <class Visit>
  void descend(int64_t node, Range below, Range rows, Range tiles, Visit& visit) const {
    if (below.within(tiles).empty() || nodes_[node].within(rows).empty()) return;
    if (node >= leaves_) return visit(below.first, nodes_[node]);
    const int64_t middle = (below.first + below.last) / 2;
    descend(2 * node, {below.first, middle}, rows, tiles, visit);
    descend(2 * node + 1, {middle, below.last}, rows, tiles, visit);
  }

  int64_t leaves_ = 1;
  std::vector<Reach> nodes_;
};

}  // namespace flashmask
