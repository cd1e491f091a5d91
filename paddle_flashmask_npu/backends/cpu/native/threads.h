// Sharing tasks between threads. The threads live for one call, so nothing is left to break in a forked child.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "args.h"
#include "vector.h"

namespace flashmask {

// Does tasks 0, 1, ..., task_count - 1 on up to args.threads threads, and starts them in that order.
//
// Each thread calls make_worker() once, and then worker(task) for each task that it takes. So a worker can own
// scratch memory. It may throw while it is being made, and never later.
template <class MakeWorker>
void parallel_for(const PassArgs& args, int64_t task_count, MakeWorker make_worker) {
  std::atomic<int64_t> next_task{0};
  std::exception_ptr failure;
  std::mutex failure_lock;
  const auto take_tasks = [&] {
    try {
      [[maybe_unused]] const VectorScope scope;
      auto worker = make_worker();
      while (!args.interrupted()) {
        const int64_t task = next_task++;
        if (task >= task_count) break;
        worker(task);
      }
    } catch (...) {
      next_task = task_count;  // The other threads stop after their current tasks.
      const std::lock_guard<std::mutex> guard(failure_lock);
      failure = std::current_exception();
    }
  };

  const int64_t thread_count = std::min(args.threads, task_count);
  std::vector<std::thread> other_threads;
  try {
    for (int64_t i = 1; i < thread_count; ++i) other_threads.emplace_back(take_tasks);
  } catch (const std::exception&) {
    // The system has no more threads to give; those that started do all the work.
  }
  take_tasks();
  for (std::thread& thread : other_threads) thread.join();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace flashmask
