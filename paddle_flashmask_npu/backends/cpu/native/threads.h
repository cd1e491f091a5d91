// Sharing tasks between threads. They live for one call, so nothing is left to break in a forked child.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "call.h"
#include "vector.h"

namespace flashmask {

// Starts tasks 0, 1, 2... in order. Each thread makes one worker, which holds its scratch, and calls it with each
// task that it takes. A worker may throw while it is being made, and never later.
template <class MakeWorker>
void share_tasks(const Call& call, int64_t tasks, MakeWorker make_worker) {
  std::atomic<int64_t> next{0};
  std::exception_ptr failure;
  std::mutex failure_lock;
  const auto work = [&] {
    try {
      [[maybe_unused]] const VectorScope scope;
      auto worker = make_worker();
      for (int64_t task; !call.interrupted() && (task = next++) < tasks;) worker(task);
    } catch (...) {
      next = tasks;
      const std::lock_guard<std::mutex> guard(failure_lock);
      failure = std::current_exception();
    }
  };
  std::vector<std::thread> helpers;
  try {
    while (int64_t(helpers.size()) + 1 < std::min(call.threads, tasks)) helpers.emplace_back(work);
  } catch (const std::exception&) {
    // The system has no more threads to give; those that started do all the work.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
  if (failure) std::rethrow_exception(failure);
}

// Makes tasks that add to the same rows do so in the order of their numbers, so that a sum's bits are the same
// for every run and every thread count. Tasks can collide only within one chain, and each visits its span of
// positions downwards. The earliest unfinished task never waits, so none waits for ever.
class Turns {
 public:
  struct Span {
    int64_t chain, first, last;
  };

  template <class SpanOf>
  Turns(int64_t tasks, int64_t chains, SpanOf span_of) : entries_(tasks) {
    std::vector<int64_t> latest(chains, -1);
    for (int64_t task = 0; task < tasks; ++task) {
      const Span span = span_of(task);
      entries_[task].first = span.first;
      entries_[task].previous = std::exchange(latest[span.chain], task);
      entries_[task].done_from.store(span.last, std::memory_order_relaxed);
    }
  }

  // One thread's view.
  class Taker {
   public:
    Taker(Turns& turns, int64_t threads) : entries_(turns.entries_.data()) { ahead_.reserve(threads); }

    void start(int64_t task) {
      task_ = task;
      while (oldest_ < task && !entries_[oldest_].touches(0, INT64_MAX)) ++oldest_;
      ahead_.clear();
      for (int64_t other = entries_[task].previous; other >= oldest_; other = entries_[other].previous) {
        if (entries_[other].touches(0, INT64_MAX)) ahead_.push_back(other);
      }
    }
    void wait_for(int64_t first, int64_t last) const {
      for (const int64_t other : ahead_) {
        while (entries_[other].touches(first, last)) std::this_thread::yield();
      }
    }
    void done_from(int64_t position) { entries_[task_].done_from.store(position, std::memory_order_release); }

   private:
    friend class Turns;
    struct alignas(64) Entry {
      std::atomic<int64_t> done_from;
      int64_t first, previous;

      bool touches(int64_t from, int64_t to) const {
        return std::max(from, first) < std::min(to, done_from.load(std::memory_order_acquire));
      }
    };
    Entry* entries_;
    int64_t task_ = 0, oldest_ = 0;
    std::vector<int64_t> ahead_;  // Unfinished, so each has a thread of its own.
  };

 private:
  std::vector<Taker::Entry> entries_;
};

}  // namespace flashmask
