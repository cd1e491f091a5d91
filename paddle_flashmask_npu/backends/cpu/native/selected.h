// NSA's selected attention, on the same tiles. The heads of a group are the slots that share each loaded block.
#pragma once

#include <numeric>

#include "backward_tiles.h"

namespace flashmask {

// Calls visit(keys) for the visible part of each block that a row lists. Other entries count as unused.
template <class Visit>
void each_selected(const Call& call, const Selection& selection, int64_t row, int64_t kv_head, Visit visit) {
  const Range allowed = Range{selection.first_key[row], selection.key_limit[row]}.within({0, call.keys});
  const int32_t* const blocks = selection.blocks + (row * call.kv_heads + kv_head) * selection.count;
  for (int64_t n = 0; n < selection.count; ++n) {
    const int64_t first = allowed.first + blocks[n] * selection.block_size;
    if (blocks[n] >= 0 && first < allowed.last)
      visit(Range{first, std::min(first + selection.block_size, allowed.last)});
  }
}

class SelectedForward {
 public:
  SelectedForward(const Call& call, const Selection& selection)
      : call_(call),
        selection_(selection),
        count_(ceil_div(call.group(), kPanel)),
        tile_(call),
        scratch_(call),
        panels_(new QueryPanel[count_]),
        storage_(count_ * QueryPanel::storage_size(call)) {}

  static void run(const Call& call, const Selection& selection) {
    prefer_huge_pages(call.out.data, call.out.batch_stride * call.out.element_size());
    share_tasks(call, call.kv_heads * call.queries, [&] { return SelectedForward(call, selection); });
  }

  void operator()(int64_t task) {
    const int64_t kv_head = task / call_.queries, row = task % call_.queries, group = call_.group();
    for (int64_t n = 0; n < count_; ++n) {
      const Range slots = {row * group + n * kPanel, row * group + std::min((n + 1) * kPanel, group)};
      panels_[n].slots.number(slots, kv_head * group, group);
      panels_[n].slots.describe(nullptr, 0);
      panels_[n].start(call_, 0, storage_ + n * QueryPanel::storage_size(call_), scratch_);
    }
    tile_.keys.count = 0;
    each_selected(call_, selection_, row, kv_head, [&](Range keys) {
      for (int64_t key = keys.first; key < keys.last; ++key) {
        tile_.keys.index[tile_.keys.count++] = int32_t(key);
        if (tile_.keys.count == std::min<int64_t>(kTileKeys, call_.keys)) attend_to_tile(kv_head);
      }
    });
    if (tile_.keys.count) attend_to_tile(kv_head);
    for (int64_t n = 0; n < count_; ++n) panels_[n].finish(call_, 0, scratch_);
  }

 private:
  static constexpr int kTileKeys = 96;

  void attend_to_tile(int64_t kv_head) {
    tile_.load_rows(call_, 0, kv_head);
    for (int64_t n = 0; n < count_; ++n) {
      panels_[n].attend(call_, nullptr, tile_, {panels_[n].slots, tile_.keys, {0, tile_.keys.count}}, true, scratch_);
    }
    tile_.keys.count = 0;
  }

  const Call& call_;
  const Selection& selection_;
  const int64_t count_;
  KeyTile tile_;
  const PanelScratch scratch_;
  const std::unique_ptr<QueryPanel[]> panels_;
  const Buffer storage_;
};

// A task is one block of one key head, or a piece of a very long block, with all the rows that chose it.
class SelectedBackward {
 public:
  SelectedBackward(const Call& call, const Gradients& grads, const Selection& selection)
      : call_(call), grads_(grads), selection_(selection), state_(call, grads) {
    for (int64_t kv_head = 0; kv_head < call.kv_heads; ++kv_head) list_tasks(kv_head);
    std::stable_sort(tasks_.begin(), tasks_.end(),
                     [](const Task& a, const Task& b) { return a.keys.first < b.keys.first; });
  }

  void run() const {
    for (const Tensor& result : {grads_.key, grads_.value})
      std::memset(result.data, 0, result.batch_stride * result.element_size());
    Turns turns(tasks_.size(), call_.kv_heads, [&](int64_t number) {
      const Task& task = tasks_[number];
      return Turns::Span{task.kv_head, position(task, 0), position(task, slots_in(task) - 1) + 1};
    });
    const int64_t capacity = std::min({selection_.block_size, kMostKeys, call_.keys});
    share_tasks(call_, tasks_.size(), [&] {
      return [&, block = std::make_unique<KeyBlock>(call_, grads_, nullptr, state_, nullptr, capacity),
              turn = Turns::Taker(turns, call_.threads)](int64_t number) mutable {
        turn.start(number);
        run_task(tasks_[number], *block, turn);
      };
    });
    state_.finish();
  }

 private:
  static constexpr int64_t kMostKeys = 384;
  struct Task {
    int64_t kv_head;
    Range keys, choosers;  // The latter within choosers_.
  };

  // A counting sort of the rows by the first key of each block that they chose.
  void list_tasks(int64_t kv_head) {
    std::vector<int64_t> cursor(call_.keys + 1), last_key(call_.keys), latest(call_.keys, -1);
    const auto each_choice = [&](int64_t pass, auto visit) {
      for (int64_t row = 0; row < call_.queries; ++row) {
        each_selected(call_, selection_, row, kv_head, [&](Range keys) {
          const int64_t mark = 2 * row + pass;  // An unvalidated list may repeat a block.
          if (std::exchange(latest[keys.first], mark) != mark) visit(row, keys);
        });
      }
    };
    cursor[0] = choosers_.size();
    each_choice(0, [&](int64_t, Range keys) {
      ++cursor[keys.first + 1];
      last_key[keys.first] = std::max(last_key[keys.first], keys.last);
    });
    std::partial_sum(cursor.begin(), cursor.end(), cursor.begin());
    for (int64_t key = 0; key < call_.keys; ++key) {
      for (int64_t first = key; first < last_key[key]; first += kMostKeys) {
        tasks_.push_back(
            {kv_head, {first, std::min(first + kMostKeys, last_key[key])}, {cursor[key], cursor[key + 1]}});
      }
    }
    choosers_.resize(cursor.back());
    each_choice(1, [&](int64_t row, Range keys) { choosers_[cursor[keys.first]++] = int32_t(row); });
  }

  int64_t slots_in(const Task& task) const { return (task.choosers.last - task.choosers.first) * call_.group(); }
  int64_t position(const Task& task, int64_t slot) const {
    return choosers_[task.choosers.first + slot / call_.group()] * call_.group() + slot % call_.group();
  }

  void run_task(const Task& task, KeyBlock& block, Turns::Taker& turn) const {
    block.start(0, task.kv_head, task.keys);
    // A slot's rank is its row's key limit, so a key is seen by the ranks above its own index.
    block.set_runs(1, [](auto& list, int64_t key) {
      list.index[list.count] = int32_t(key);
      list.starts[0][list.count] = int32_t(key + 1);
      list.ends[0][list.count++] = INT32_MAX;
    });
    Slots<kQueryTile>& slots = block.tile.slots;
    for (int64_t last = slots_in(task); last > 0 && !call_.interrupted(); last -= kQueryTile) {
      const int64_t first = std::max<int64_t>(0, last - kQueryTile);
      slots.number({first, last}, task.kv_head * call_.group(), call_.group());
      for (int n = 0; n < slots.count; ++n) {
        slots.row[n] = choosers_[task.choosers.first + slots.row[n]];
        slots.rank[n] = selection_.key_limit[slots.row[n]];
      }
      if (block.meet_tile()) {
        turn.wait_for(position(task, first), position(task, last - 1) + 1);
        block.tile.add_gradient(call_, state_, 0);
      }
      turn.done_from(first ? position(task, first - 1) + 1 : 0);
    }
    turn.done_from(0);
    block.finish();
  }

  const Call& call_;
  const Gradients& grads_;
  const Selection& selection_;
  const QueryState state_;
  std::vector<Task> tasks_;
  std::vector<int32_t> choosers_;
};

}  // namespace flashmask
