// Keeping the sums of the query's gradient in one order, so that their bits are the same on any number of threads.
#pragma once

#include <atomic>
#include <thread>
#include <utility>
#include <vector>

#include "range.h"

namespace flashmask {

// The slots to whose gradient a task may add. Only tasks of the same key head can collide.
struct Claim {
  int64_t kv_head;  // Counted over all the batch rows.
  Range slots;
};

// Makes tasks that add to the same slots do so in the order of their numbers.
//
// Each task starts with a claim on its slots. It works from the highest slot down, and shrinks its claim as it goes.
// Before it adds to any slots, it waits until no earlier task claims them:
//
//   slot      0 1 2 3 4
//   task 0    # # # . .     has finished with slots 3 and 4
//   task 1    . # # # #     may add to slots 3 and 4, and must wait for slot 2
//
// The earliest unfinished task never waits, so none waits for ever.
class Turns {
  // One task's claim. It has a cache line to itself, since other threads poll it.
  struct alignas(64) Entry {
    std::atomic<int64_t> end;
    int64_t begin;
    int64_t previous_task;  // Of the same key head, or -1.

    bool claims_any(Range slots) const {
      return !slots.intersect({begin, end.load(std::memory_order_acquire)}).empty();
    }
    bool is_finished() const { return !claims_any({0, INT64_MAX}); }
  };

 public:
  // claim_of(task) returns a task's Claim.
  template <class ClaimOf>
  Turns(int64_t task_count, int64_t kv_heads, ClaimOf claim_of) : entries_(task_count) {
    std::vector<int64_t> latest_task(kv_heads, -1);
    for (int64_t task = 0; task < task_count; ++task) {
      const Claim claim = claim_of(task);
      entries_[task].begin = claim.slots.begin;
      entries_[task].end.store(claim.slots.end, std::memory_order_relaxed);
      entries_[task].previous_task = std::exchange(latest_task[claim.kv_head], task);
    }
  }

  // One thread's view of the turns, for one task after another.
  class Taker {
   public:
    // Each unfinished task has a thread of its own, so start() never has to allocate.
    Taker(Turns& turns, int64_t threads) : entries_(turns.entries_.data()) { earlier_tasks_.reserve(threads); }

    // Begins a task, and notes which earlier ones it may have to wait for.
    void start(int64_t task) {
      task_ = task;
      while (first_unfinished_ < task && entries_[first_unfinished_].is_finished()) ++first_unfinished_;
      earlier_tasks_.clear();
      for (int64_t other = entries_[task].previous_task; other >= first_unfinished_;
           other = entries_[other].previous_task) {
        if (!entries_[other].is_finished()) earlier_tasks_.push_back(other);
      }
    }

    // Returns when no earlier task claims any of these slots.
    void wait_for(Range slots) const {
      for (const int64_t other : earlier_tasks_) {
        while (entries_[other].claims_any(slots)) std::this_thread::yield();
      }
    }

    // Gives up this task's claim on `slot` and all above it.
    void release_from(int64_t slot) { entries_[task_].end.store(slot, std::memory_order_release); }
    void release_all() { release_from(0); }

   private:
    Entry* entries_;
    int64_t task_ = 0;
    int64_t first_unfinished_ = 0;
    std::vector<int64_t> earlier_tasks_;
  };

 private:
  std::vector<Entry> entries_;
};

}  // namespace flashmask
