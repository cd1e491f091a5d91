// The forward pass under a FlashMask: cutting it into tasks, and finding the keys that each must visit.
//
//   for each task, a block of one bundle's slots:          in parallel, the heaviest first
//     load its queries into panels                         [dim][kPanel] each
//     for each tile of keys that the block may see:        in the order of key_order.h
//       load the keys that it does see, and their values   [kKeyTile][dim], [kKeyTile][value_dim]
//       for each panel that sees some of them:
//         do one step of the online softmax                forward_tiles.h
//     write the block's output and LSE
//
// Tiles and panels begin at fixed multiples, and a hidden key adds exact zeros. So the bits don't depend on the size
// of the blocks, which may therefore follow the number of threads.
#pragma once

#include "bundles.h"
#include "forward_tiles.h"
#include "key_order.h"
#include "mask.h"
#include "pages.h"
#include "threads.h"

namespace flashmask {

class ForwardPass {
 public:
  ForwardPass(const PassArgs& args, const MaskArgs& mask, const TableArgs* table, const ScoreTerms* terms)
      : args_(args),
        terms_(terms),
        bundles_(args, mask, table),
        splits_(choose_splits()),
        block_size_(choose_block_size()) {
    planes_.reserve(bundles_.plane_count());
    // A tile that lay in two of the table's would have to compute the gap between their live keys.
    const int64_t tile_size = table ? kTableSide : kKeyTile;
    for (int64_t i = 0; i < bundles_.plane_count(); ++i) {
      KeyOrder order(mask, {i, i + 1}, args.keys, /* must_ascend = */ table);
      planes_.emplace_back(bundles_.plane(i), std::move(order), tile_size);
    }
  }

  void compute() const {
    prepare_pages(args_, {args_.out});
    const std::vector<Task> tasks = list_tasks();
    if (splits_ > 1) {
      compute_in_splits(tasks);
    } else {
      compute_unsplit(tasks);
    }
  }

 private:
  struct Task {
    int64_t bundle;
    Range slots;
    int64_t visible_pairs;  // Its cost, for sorting.

    int64_t panel_count() const { return ceil_div(slots.size(), kPanel); }
  };

  // One plane of the mask, with the keys that it leaves visible cut into tiles.
  struct TiledPlane {
    MaskPlane runs;
    KeyOrder order;
    int64_t tile_size;
    RowBoundsTree tree;

    TiledPlane(MaskPlane plane, KeyOrder key_order, int64_t keys_in_tile)
        : runs(plane),
          order(std::move(key_order)),
          tile_size(keys_in_tile),
          tree(tile_count(), [&](int64_t tile) { return order.row_bounds(runs, positions_of({tile, tile + 1})); }) {}

    int64_t tile_count() const { return ceil_div(order.seen_count(), tile_size); }
    Range positions_of(Range tiles) const {
      return {tiles.begin * tile_size, std::min(tiles.end * tile_size, order.seen_count())};
    }
  };

  struct ThreadScratch {
    KeyTile tile;
    PanelScratch for_panels;

    explicit ThreadScratch(const PassArgs& args) : tile(args), for_panels(args) {}
  };

  // ---- Planning ----

  // Returns the number of parts into which to split the keys. It is above 1 only for a few queries on many keys, as in
  // decoding, which would otherwise leave threads idle. It shapes the sums, so it must not follow the thread count.
  int64_t choose_splits() const {
    constexpr int64_t kEnoughTasks = 32;
    constexpr int64_t kMinKeysInSplit = 4 * kKeyTile;
    const int64_t panels = bundles_.count * ceil_div(bundles_.slots, kPanel);
    return std::max<int64_t>(1, std::min(kEnoughTasks / panels, args_.keys / kMinKeysInSplit));
  }

  // Returns the slots in a task: enough to repay loading the keys, and few enough to give each thread several tasks.
  int64_t choose_block_size() const {
    if (splits_ > 1) return kPanel;
    constexpr int64_t kTasksPerThread = 4;
    const int64_t all_slots = bundles_.count * bundles_.slots;
    const int64_t for_balance = args_.threads == 1 ? bundles_.slots : all_slots / (kTasksPerThread * args_.threads);
    // Rows that lie much further apart than the number of keys that each one sees have few keys in common.
    const int64_t keys_per_row = bundles_.pairs_per_head() / args_.queries;
    const int64_t for_reuse = std::max<int64_t>(4 * keys_per_row * bundles_.heads, kKeyTile);
    const int64_t size = std::min({bundles_.slots, largest_block(args_), for_balance, for_reuse});
    return round_up(std::max<int64_t>(1, size), kPanel);
  }

  int64_t block_count() const { return ceil_div(bundles_.slots, block_size_); }
  Range slots_of(int64_t block) const { return nth_piece(block, block_size_, bundles_.slots); }

  // Returns every task, the heaviest first, so that the threads finish together.
  std::vector<Task> list_tasks() const {
    const int64_t blocks = block_count();
    const std::vector<int64_t> pairs = count_pairs_of_blocks();
    std::vector<Task> tasks;
    tasks.reserve(bundles_.count * blocks);
    for (int64_t block = 0; block < blocks; ++block) {
      for (int64_t bundle = 0; bundle < bundles_.count; ++bundle) {
        const Range slots = slots_of(block);
        const int64_t in_runs = pairs[bundles_.plane_index_of(bundle) * blocks + block];
        const int64_t in_table = bundles_.table_of(bundle, args_.queries).most_pairs(bundles_.rows_of(slots));
        tasks.push_back({.bundle = bundle, .slots = slots, .visible_pairs = std::min(in_runs, in_table)});
      }
    }
    const auto is_heavier = [](const Task& task, const Task& other) {
      return task.visible_pairs > other.visible_pairs;
    };
    std::stable_sort(tasks.begin(), tasks.end(), is_heavier);
    return tasks;
  }

  // Returns [planes][blocks]: the visible pairs in each block's rows. A lone thread needs no order, and gets zeros.
  std::vector<int64_t> count_pairs_of_blocks() const {
    const int64_t blocks = block_count();
    std::vector<int64_t> pairs(bundles_.plane_count() * blocks);
    if (args_.threads == 1) return pairs;
    for (int64_t plane = 0; plane < bundles_.plane_count(); ++plane) {
      const std::vector<int64_t> pairs_above = bundles_.plane(plane).pairs_above_each_row(args_.queries);
      for (int64_t block = 0; block < blocks; ++block) {
        const Range rows = bundles_.rows_of(slots_of(block));
        pairs[plane * blocks + block] = pairs_above[rows.end] - pairs_above[rows.begin];
      }
    }
    return pairs;
  }

  // ---- Computing ----

  // Each task attends to all the keys, and writes its own results.
  void compute_unsplit(const std::vector<Task>& tasks) const {
    parallel_for(args_, tasks.size(), [&] {
      return [&, scratch = ThreadScratch(args_),
              panels = QueryPanels(args_, block_size_ / kPanel)](int64_t index) mutable {
        const Task& task = tasks[index];
        start_panels(task, &panels[0], scratch);
        attend_to_tiles(task, /* split = */ 0, &panels[0], scratch);
        const int64_t batch = bundles_.batch_of(task.bundle);
        for (int i = 0; i < task.panel_count(); ++i) panels[i].finish(args_, batch, scratch.for_panels);
      };
    });
  }

  // Each task is one panel, and is done once for each split of the keys. The splits are then merged, in order.
  void compute_in_splits(const std::vector<Task>& tasks) const {
    const int64_t task_count = tasks.size();
    const QueryPanels panels(args_, splits_ * task_count);  // [splits][tasks]
    parallel_for(args_, splits_ * task_count, [&] {
      return [&, scratch = ThreadScratch(args_)](int64_t index) mutable {
        const Task& task = tasks[index % task_count];
        start_panels(task, &panels[index], scratch);
        attend_to_tiles(task, /* split = */ index / task_count, &panels[index], scratch);
      };
    });

    const PanelScratch scratch(args_);
    for (int64_t i = 0; i < task_count && !args_.interrupted(); ++i) {
      for (int64_t split = 1; split < splits_; ++split) panels[i].merge(args_, panels[split * task_count + i]);
      panels[i].finish(args_, bundles_.batch_of(tasks[i].bundle), scratch);
    }
  }

  // Deals the task's slots out to `panels`, and loads their queries.
  void start_panels(const Task& task, QueryPanel* panels, const ThreadScratch& scratch) const {
    const int64_t batch = bundles_.batch_of(task.bundle);
    for (int64_t i = 0; i < task.panel_count(); ++i) {
      const int64_t first_slot = task.slots.begin + i * kPanel;
      const Range slots = task.slots.intersect({first_slot, first_slot + kPanel});
      panels[i].slots.assign(slots, bundles_.first_head_of(task.bundle), bundles_.heads);
      panels[i].slots.prepare(terms_, batch);
      panels[i].start(args_, batch, scratch.for_panels);
    }
  }

  // Takes the task's panels through those tiles of one split that its rows may see.
  void attend_to_tiles(const Task& task, int64_t split, QueryPanel* panels, ThreadScratch& scratch) const {
    const TiledPlane& plane = planes_[bundles_.plane_index_of(task.bundle)];
    const TablePlane table = bundles_.table_of(task.bundle, args_.queries);
    const Range rows = bundles_.rows_of(task.slots);
    const Range split_tiles = {split * plane.tile_count() / splits_, (split + 1) * plane.tile_count() / splits_};
    // Returns a range that holds every token of these tiles that the table lets the rows see.
    const auto live_tokens = [&](Range tiles) {
      return table.exists() ? table.trim(rows, plane.order.tokens(plane.positions_of(tiles))) : Range{0, args_.keys};
    };
    const auto is_wanted = [&](Range tiles) {
      return !tiles.intersect(split_tiles).empty() && !live_tokens(tiles).empty();
    };
    plane.tree.for_each_live_tile(rows, is_wanted, [&](int64_t tile, const RowBounds& bounds) {
      if (args_.interrupted()) return;
      const Range tiles = {tile, tile + 1};
      list_seen_keys(plane, plane.positions_of(tiles), rows, live_tokens(tiles), scratch.tile.keys);
      attend_to_tile(task, bounds, table, panels, scratch);
    });
  }

  // Fills `seen` with those of the keys at `positions` that lie in `live_tokens`, and that any of the rows sees.
  void list_seen_keys(const TiledPlane& plane, Range positions, Range rows, Range live_tokens,
                      KeyList<kKeyTile>& seen) const {
    const MaskPlane runs = plane.runs;
    const auto is_seen = [&](int64_t position) {
      const int64_t token = plane.order.token(position);
      return live_tokens.contains(token) && runs.is_seen(token, rows);
    };
    seen.count = 0;
    // Keys that share a pack stay together, or the order of a sum would depend on the task's rows.
    for (int64_t first = positions.begin; first < positions.end; first += kPack) {
      const int64_t last = std::min(first + kPack, positions.end) - 1;
      if (!is_seen(first) && !is_seen(last)) continue;
      for (int64_t position = first; position <= last; ++position) seen.append(plane.order.token(position), runs);
    }
    seen.prepare(terms_);
  }

  // Takes the task's panels through the keys that scratch.tile lists, which no row outside `bounds` sees.
  void attend_to_tile(const Task& task, const RowBounds& bounds, const TablePlane& table, QueryPanel* panels,
                      ThreadScratch& scratch) const {
    KeyTile& tile = scratch.tile;
    bool is_loaded = false;  // The table may yet hide the whole tile.
    const int64_t panel_count = task.panel_count();
    for (int64_t i = 0; i < panel_count; ++i) {
      QueryPanel& panel = panels[i];
      const Range rows = panel.slots.mask_rows();
      if (bounds.trim(rows).empty()) continue;

      const LiveKeys live = tile.keys.runs.live_keys(tile.keys.count, rows);
      ForwardGrid grid(panel.slots, tile.keys, live.keys, /* runs_hide_some = */ !live.fully_visible);
      grid.trim_to_table(table);
      if (grid.lines().empty()) continue;

      if (!is_loaded) tile.load_rows(args_, bundles_.batch_of(task.bundle), bundles_.kv_head_of(task.bundle));
      is_loaded = true;
      panel.attend(args_, terms_, tile, grid, scratch.for_panels);
    }
  }

  const PassArgs& args_;
  const ScoreTerms* terms_;
  const HeadBundles bundles_;
  const int64_t splits_;
  const int64_t block_size_;
  std::vector<TiledPlane> planes_;
};

}  // namespace flashmask
