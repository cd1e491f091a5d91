// The forward pass under a FlashMask. A task is a block of one team's slots: it converts each tile of keys once,
// and runs all its panels over it. Tiles and panels lie on fixed grids, and a hidden key adds exact zeros, so the
// bits don't depend on the size of the blocks.
#pragma once

#include <numeric>

#include "forward_tiles.h"
#include "threads.h"
#include "visibility.h"

namespace flashmask {

class Forward {
 public:
  Forward(const Call& call, const Mask& mask, const Terms* terms)
      : call_(call), terms_(terms), teams_(call, mask), shares_(choose_shares()), block_(choose_block(mask)) {
    trees_.reserve(teams_.planes());
    for (int64_t plane = 0; plane < teams_.planes(); ++plane) trees_.emplace_back(teams_.plane(plane), kKeyTile);
  }

  void run() {
    prefer_huge_pages(call_.out.data, call_.batch * call_.out.batch_stride * call_.out.element_size());
    const std::vector<Task> tasks = heaviest_first();
    if (shares_ > 1) return run_in_shares(tasks);
    share_tasks(call_, tasks.size(), [&] {
      return [&, worker = Worker(call_), panels = Panels(call_, block_ / kPanel)](int64_t number) mutable {
        const Task& task = tasks[number];
        start(task, panels, 0, worker);
        attend(task, {0, INT64_MAX}, panels.list.get(), worker);
        for (int n = 0; n < task.panels(); ++n) panels.list[n].finish(call_, teams_.batch(task.team), worker.scratch);
      };
    });
  }

 private:
  struct Task {
    int64_t team;
    Range slots;
    int64_t pairs;
    int64_t panels() const { return ceil_div(slots.size(), kPanel); }
  };
  struct Worker {
    KeyTile tile;
    PanelScratch scratch;
    explicit Worker(const Call& call) : tile(call), scratch(call) {}
  };
  struct Panels {
    std::unique_ptr<QueryPanel[]> list;
    Buffer storage;
    Panels(const Call& call, int64_t count)
        : list(new QueryPanel[count]), storage(count * QueryPanel::storage_size(call)) {}
  };

  // A few queries on many keys would leave threads idle, so the keys are then cut into shares too.
  int64_t choose_shares() const {
    constexpr int64_t kEnoughTasks = 32, kTilesInShare = 4;
    const int64_t panels = teams_.count * ceil_div(teams_.slots, kPanel);
    return std::max<int64_t>(1, std::min(kEnoughTasks / panels, call_.keys / (kTilesInShare * kKeyTile)));
  }

  // Large enough to repay the conversion of the keys, and small enough to give every thread several tasks.
  int64_t choose_block(const Mask& mask) const {
    if (shares_ > 1) return kPanel;
    const int64_t keys_per_row = mask.visible_pairs / (teams_.planes() * call_.queries);
    const int64_t cached = largest_block(call_);
    const int64_t shared = call_.threads == 1 ? teams_.slots : teams_.count * teams_.slots / (4 * call_.threads);
    const int64_t useful = std::max<int64_t>(4 * keys_per_row * teams_.size, kKeyTile);
    return round_up(std::max<int64_t>(1, std::min({teams_.slots, cached, shared, useful})), kPanel);
  }

  std::vector<Task> heaviest_first() const {
    const int64_t blocks = ceil_div(teams_.slots, block_);
    const auto slots_of = [&](int64_t block) {
      return Range{block * block_, std::min((block + 1) * block_, teams_.slots)};
    };
    std::vector<int64_t> pairs(teams_.planes() * blocks);
    for (int64_t n = 0; call_.threads > 1 && n < int64_t(pairs.size()); n += blocks) {
      const std::vector<int64_t> above = pairs_above_each_row(teams_.plane(n / blocks));
      for (int64_t block = 0; block < blocks; ++block) {
        const Range rows = teams_.rows_of(slots_of(block));
        pairs[n + block] = above[rows.last] - above[rows.first];
      }
    }
    std::vector<Task> tasks;
    tasks.reserve(teams_.count * blocks);
    for (int64_t block = 0; block < blocks; ++block) {
      for (int64_t team = 0; team < teams_.count; ++team) {
        tasks.push_back({team, slots_of(block), pairs[teams_.plane_of(team) * blocks + block]});
      }
    }
    std::stable_sort(tasks.begin(), tasks.end(), [](const Task& a, const Task& b) { return a.pairs > b.pairs; });
    return tasks;
  }

  std::vector<int64_t> pairs_above_each_row(const Plane& plane) const {
    std::vector<int64_t> sums(call_.queries + 2);
    for (int number = 0; number < plane.runs; ++number) {
      for (int64_t key = 0; key < plane.keys; ++key) {
        const Range run = plane.run(number, key).within({0, call_.queries});
        if (!run.empty()) ++sums[run.first + 1], --sums[run.last + 1];
      }
    }
    for (int pass = 0; pass < 2; ++pass) std::partial_sum(sums.begin(), sums.end(), sums.begin());
    return sums;
  }

  // Each task is one panel.
  void run_in_shares(const std::vector<Task>& tasks) const {
    const int64_t count = tasks.size(), tiles = ceil_div(call_.keys, kKeyTile);
    const Panels panels(call_, count * shares_);
    share_tasks(call_, count * shares_, [&] {
      return [&, worker = Worker(call_)](int64_t number) mutable {
        const int64_t share = number / count;
        start(tasks[number % count], panels, number, worker);
        attend(tasks[number % count], {share * tiles / shares_, (share + 1) * tiles / shares_}, &panels.list[number],
               worker);
      };
    });
    const PanelScratch scratch(call_);
    for (int64_t n = 0; n < count && !call_.interrupted(); ++n) {
      for (int64_t share = 1; share < shares_; ++share) panels.list[n].absorb(call_, panels.list[share * count + n]);
      panels.list[n].finish(call_, teams_.batch(tasks[n].team), scratch);
    }
  }

  // Puts the task's slots in the panels from `first_panel` on.
  void start(const Task& task, const Panels& panels, int64_t first_panel, Worker& worker) const {
    const int64_t batch = teams_.batch(task.team);
    for (int64_t n = first_panel, first = task.slots.first; first < task.slots.last; ++n, first += kPanel) {
      QueryPanel& panel = panels.list[n];
      panel.slots.number(task.slots.within({first, first + kPanel}), teams_.first_head(task.team), teams_.size);
      panel.slots.describe(terms_, batch);
      panel.start(call_, batch, panels.storage + n * QueryPanel::storage_size(call_), worker.scratch);
    }
  }

  void attend(const Task& task, Range tiles, QueryPanel* panels, Worker& worker) const {
    const int64_t batch = teams_.batch(task.team), first_head = teams_.first_head(task.team), count = task.panels();
    const Plane plane = teams_.plane(teams_.plane_of(task.team));
    const Range rows = teams_.rows_of(task.slots);
    KeyTile& tile = worker.tile;
    trees_[teams_.plane_of(task.team)].each_tile(rows, tiles, [&](int64_t number, const Reach& reach) {
      const Range span = {number * kKeyTile, std::min((number + 1) * kKeyTile, call_.keys)};
      if (call_.interrupted()) return;
      tile.keys.count = 0;
      tile.keys.runs = int(plane.runs);
      // Keys that share a cell stay together, or the order of a sum would depend on the task's rows.
      for (int64_t first = span.first; first < span.last; first += kPack) {
        const int64_t last = std::min(first + kPack, span.last);
        if (!plane.is_seen(first, rows) && !plane.is_seen(last - 1, rows)) continue;
        for (int64_t key = first; key < last; ++key) plane.append_to(tile.keys, key);
      }
      tile.keys.describe(terms_);
      bool loaded = false;
      for (QueryPanel* panel = panels; panel < panels + count; ++panel) {
        const Range panel_rows = {panel->slots.row[0], panel->slots.row[panel->slots.count - 1] + 1};
        if (reach.within(panel_rows).empty()) continue;
        const auto [live, whole] = keys_seen(tile.keys, panel_rows);
        QueryPanel::PanelGrid grid(panel->slots, tile.keys, live);
        if (terms_ && terms_->blocks) grid.trim_to_kept_blocks(*terms_);
        if (grid.lines().empty()) continue;
        if (!std::exchange(loaded, true)) tile.load_rows(call_, batch, first_head / call_.group());
        panel->attend(call_, terms_, tile, grid, whole, worker.scratch);
      }
    });
  }

  // The span of a tile's keys that any of the rows sees, and whether all the rows see all of that span.
  static std::pair<Range, bool> keys_seen(const Keys<kKeyTile>& keys, Range rows) {
    const int32_t top = int32_t(rows.first), bottom = int32_t(rows.last);
    Ints position = each_lane<Ints>([](int lane) { return lane; }), first = splat(kKeyTile), last{}, wholly_seen{};
    for (int n = 0; n < keys.count; n += kLanes, position += kLanes) {
      Ints seen{}, whole{};
      for (int run = 0; run < keys.runs; ++run) {
        const Ints start = load(keys.starts[run] + n), end = load(keys.ends[run] + n);
        seen |= (start < bottom) & (end > top);
        whole |= (start <= top) & (end >= bottom);
      }
      first = select(seen & (position < first), position, first);
      last = select(seen, position + 1, last);
      wholly_seen -= whole;
    }
    Range live = {kKeyTile, 0};
    int whole_count = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      live = {std::min<int64_t>(live.first, first[lane]), std::max<int64_t>(live.last, last[lane])};
      whole_count += wholly_seen[lane];
    }
    return {live, whole_count == live.size()};
  }

  const Call& call_;
  const Terms* terms_;
  const Teams teams_;
  const int64_t shares_, block_;
  std::vector<ReachTree> trees_;
};

}  // namespace flashmask
