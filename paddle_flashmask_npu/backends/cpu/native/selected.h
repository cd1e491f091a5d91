// NSA's selected attention, on the same arithmetic as attention under a mask. The batch has one row.
//
// Each query row lists a few blocks of keys for each key head. Neighbouring rows list different blocks, so the only
// slots that are sure to share keys are the heads of one row's group.
#pragma once

#include <numeric>

#include "backward_tiles.h"
#include "forward_tiles.h"
#include "turns.h"

namespace flashmask {

// Calls visit(keys) for the visible part of each block that a row lists. Any other entry counts as unused.
// With blocks of 2 and a key limit of 5, the list {2, -1, 0} gives keys [4, 5) and [0, 2).
template <class Visit>
void for_each_selected_block(const PassArgs& args, const SelectionArgs& selection, int64_t row, int64_t kv_head,
                             Visit visit) {
  const Range allowed = Range{selection.first_key[row], selection.key_limit[row]}.intersect({0, args.keys});
  const int32_t* const blocks = selection.block_indices + (row * args.kv_heads + kv_head) * selection.blocks_per_row;
  for (int64_t i = 0; i < selection.blocks_per_row; ++i) {
    const int64_t first_key = allowed.begin + blocks[i] * selection.block_size;
    if (blocks[i] < 0 || first_key >= allowed.end) continue;
    visit(Range{first_key, std::min(first_key + selection.block_size, allowed.end)});
  }
}

// One thread of the forward pass. A task is one row of one key head: the heads of its group go in the lanes, and the
// keys that it lists are gathered into tiles.
class SelectedForwardWorker {
 public:
  SelectedForwardWorker(const PassArgs& args, const SelectionArgs& selection)
      : args_(args),
        selection_(selection),
        panel_count_(ceil_div(args.heads_per_kv_head(), kPanel)),
        tile_(args),
        scratch_(args),
        panels_(args, panel_count_) {}

  // Computes the output and the LSE of one task, of [kv_heads][queries].
  void operator()(int64_t task) {
    const int64_t kv_head = task / args_.queries;
    const int64_t row = task % args_.queries;
    start_panels(row, kv_head);

    const int64_t tile_size = std::min(kKeysPerTile, args_.keys);
    KeyList<kKeyTile>& gathered = tile_.keys;
    gathered.count = 0;
    for_each_selected_block(args_, selection_, row, kv_head, [&](Range keys) {
      for (int64_t key = keys.begin; key < keys.end; ++key) {
        gathered.token[gathered.count++] = int32_t(key);
        if (gathered.count == tile_size) attend_to_gathered_keys(kv_head);
      }
    });
    if (gathered.count > 0) attend_to_gathered_keys(kv_head);

    for (int64_t i = 0; i < panel_count_; ++i) panels_[i].finish(args_, /* batch = */ 0, scratch_);
  }

 private:
  static constexpr int64_t kKeysPerTile = 96;

  // Deals one row's heads of one group out to the panels, and loads their queries.
  void start_panels(int64_t row, int64_t kv_head) {
    const int64_t heads = args_.heads_per_kv_head();
    const int64_t first_slot = row * heads;
    for (int64_t i = 0; i < panel_count_; ++i) {
      const Range panel_heads = nth_piece(i, kPanel, heads);
      panels_[i].slots.assign({first_slot + panel_heads.begin, first_slot + panel_heads.end}, kv_head * heads, heads);
      panels_[i].slots.prepare(/* terms = */ nullptr, /* batch = */ 0);
      panels_[i].start(args_, /* batch = */ 0, scratch_);
    }
  }

  // Takes the tile's keys into every panel's softmax, and empties the tile. They are all visible, so need no runs.
  void attend_to_gathered_keys(int64_t kv_head) {
    tile_.load_rows(args_, /* batch = */ 0, kv_head);
    for (int64_t i = 0; i < panel_count_; ++i) {
      const ForwardGrid grid(panels_[i].slots, tile_.keys, {0, tile_.keys.count}, /* runs_hide_some = */ false);
      panels_[i].attend(args_, /* terms = */ nullptr, tile_, grid, scratch_);
    }
    tile_.keys.count = 0;
  }

  const PassArgs& args_;
  const SelectionArgs& selection_;
  const int64_t panel_count_;
  KeyTile tile_;
  const PanelScratch scratch_;
  const QueryPanels panels_;
};

// Fills args.out and args.lse.
inline void selected_forward(const PassArgs& args, const SelectionArgs& selection) {
  prepare_pages(args, {args.out});
  parallel_for(args, args.kv_heads * args.queries, [&] { return SelectedForwardWorker(args, selection); });
}

// The backward pass turns the lists round. A task is one block of one key head, or a piece of a very long block, with
// its *choosers*: the rows that list it. Their slots are gathered into tiles.
class SelectedBackwardPass {
 public:
  SelectedBackwardPass(const PassArgs& args, const GradArgs& grads, const SelectionArgs& selection)
      : args_(args), grads_(grads), selection_(selection), heads_(args.heads_per_kv_head()) {
    for (int64_t kv_head = 0; kv_head < args.kv_heads; ++kv_head) add_tasks(kv_head);
    const auto is_earlier = [](const Task& task, const Task& other) { return task.keys.begin < other.keys.begin; };
    std::stable_sort(tasks_.begin(), tasks_.end(), is_earlier);
  }

  void compute() const {
    std::vector<TaskRows> task_rows;
    task_rows.reserve(tasks_.size());
    for (const Task& task : tasks_) task_rows.push_back({.kv_head = task.kv_head, .rows = rows_of(task)});
    QueryState state(args_, grads_, task_rows);

    // A key that no row lists has no task to write its gradients.
    for (const TensorView& result : {grads_.key, grads_.value}) std::memset(result.data, 0, result.bytes(args_.batch));

    Turns turns(tasks_.size(), args_.kv_heads, [&](int64_t index) {
      const Task& task = tasks_[index];
      return Claim{.kv_head = task.kv_head, .slots = slots_among_all_rows(task, {0, slot_count(task)})};
    });
    const int64_t capacity = std::min({selection_.block_size, kMaxKeysInTask, args_.keys});
    parallel_for(args_, tasks_.size(), [&] {
      return [&, block = std::make_unique<KeyBlock>(args_, grads_, nullptr, state, nullptr, capacity),
              turn = Turns::Taker(turns, args_.threads)](int64_t index) mutable {
        turn.start(index);
        compute_task(tasks_[index], *block, turn);
      };
    });
    state.gradient.finish();
  }

 private:
  static constexpr int64_t kMaxKeysInTask = 384;

  struct Task {
    int64_t kv_head;
    Range keys;
    Range choosers;  // A range of choosers_.
  };

  // Calls visit(row, keys) for each block that each row lists, in the order of the rows.
  // An unvalidated list may repeat a block, which then counts once.
  template <class Visit>
  void for_each_choice(int64_t kv_head, Visit visit) const {
    std::vector<int64_t> latest_chooser(args_.keys, -1);  // By a block's first key.
    for (int64_t row = 0; row < args_.queries; ++row) {
      for_each_selected_block(args_, selection_, row, kv_head, [&](Range keys) {
        if (std::exchange(latest_chooser[keys.begin], row) != row) visit(row, keys);
      });
    }
  }

  // Adds one key head's tasks to tasks_, and their rows to choosers_. This is a counting sort of the choices by their
  // blocks' first keys. If rows 0, 1 and 2 list blocks {0}, {0, 1} and {1}, the choosers are 0 1 | 1 2.
  void add_tasks(int64_t kv_head) {
    // Count each block's choosers, and find how far into it any of them sees. Both go by the block's first key.
    std::vector<int64_t> offsets(args_.keys + 1);
    std::vector<int64_t> end_keys(args_.keys);
    for_each_choice(kv_head, [&](int64_t, Range keys) {
      ++offsets[keys.begin + 1];
      end_keys[keys.begin] = std::max(end_keys[keys.begin], keys.end);
    });
    offsets[0] = choosers_.size();
    std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());

    for (int64_t block_begin = 0; block_begin < args_.keys; ++block_begin) {
      const int64_t block_end = end_keys[block_begin];  // 0 where no listed block begins.
      for (int64_t first_key = block_begin; first_key < block_end; first_key += kMaxKeysInTask) {
        tasks_.push_back({
            .kv_head = kv_head,
            .keys = {first_key, std::min(first_key + kMaxKeysInTask, block_end)},
            .choosers = {offsets[block_begin], offsets[block_begin + 1]},
        });
      }
    }

    choosers_.resize(offsets.back());
    for_each_choice(kv_head, [&](int64_t row, Range keys) { choosers_[offsets[keys.begin]++] = int32_t(row); });
  }

  // A task numbers its own slots chooser by chooser, and each chooser's heads in order.
  int64_t slot_count(const Task& task) const { return (task.choosers.end - task.choosers.begin) * heads_; }
  int32_t row_of(const Task& task, int64_t chooser) const { return choosers_[task.choosers.begin + chooser]; }

  // From a task's first chooser to its last.
  Range rows_of(const Task& task) const { return {row_of(task, 0), choosers_[task.choosers.end - 1] + 1}; }

  // Renumbers some of a task's slots as slots of all the rows, by which tasks take turns.
  // With one head, and rows 3, 5 and 9 as choosers, [0, 2) becomes [3, 6).
  Range slots_among_all_rows(const Task& task, Range slots) const {
    if (slots.empty()) return {};
    const auto renumber = [&](int64_t slot) { return row_of(task, slot / heads_) * heads_ + slot % heads_; };
    return {renumber(slots.begin), renumber(slots.end - 1) + 1};
  }

  // Takes a task's keys through its choosers' slots, a tile at a time, from the last slot down.
  void compute_task(const Task& task, KeyBlock& block, Turns::Taker& turn) const {
    block.start(/* batch = */ 0, task.kv_head, task.keys, [](int64_t key) { return key; });
    // A chooser sees the keys below its key limit. So with that limit as its mask row, each key has just one run.
    block.set_runs([](KeyList<kPanel>& list, int64_t key) { list.append(key, Range{key + 1, INT32_MAX}); });

    for (int64_t end_slot = slot_count(task); end_slot > 0 && !args_.interrupted(); end_slot -= kQueryTile) {
      const Range slots = {std::max<int64_t>(0, end_slot - kQueryTile), end_slot};
      list_slots(task, slots, block.tile.slots);
      if (block.backward_tile(TablePlane())) {
        turn.wait_for(slots_among_all_rows(task, slots));
        block.add_to_grad_query();
      }
      turn.release_from(slots_among_all_rows(task, {0, slots.begin}).end);
    }
    turn.release_all();
    block.finish();
  }

  // Fills `list` with some of a task's slots.
  void list_slots(const Task& task, Range slots, SlotList<kQueryTile>& list) const {
    list.assign(slots, task.kv_head * heads_, heads_);
    for (int i = 0; i < list.count; ++i) {
      const int64_t chooser = list.row[i];  // assign() took the choosers for rows 0, 1, 2, ...
      list.row[i] = row_of(task, chooser);
      list.mask_row[i] = selection_.key_limit[list.row[i]];
    }
  }

  const PassArgs& args_;
  const GradArgs& grads_;
  const SelectionArgs& selection_;
  const int64_t heads_;  // Query heads for each key head.
  std::vector<Task> tasks_;
  std::vector<int32_t> choosers_;  // Rows, block after block, and ascending within a block.
};

}  // namespace flashmask
