// Streams run as late as they may: only what a wait needs. So a missing wait reads poison every time, not now and then.
#include <cstdio>
#include <cstring>
#include <deque>
#include <list>
#include <thread>
#include <utility>

#include "runtime.h"

namespace fake {

struct Work {
  std::string name;
  Blocks buffers;
  std::function<bool()> step;
  uint64_t issued_at;
};

struct Stream {
  int device;
  std::deque<Work> queue;
  uint64_t after_transfers = 0;  // a tick after the last one was queued
};

namespace {

using namespace std::chrono_literals;

auto& streams = *new std::list<Stream>;
std::string& unreported_fault = *new std::string;

void fault(const std::string& message) {
  journal("\"fault\": \"" + message + "\"");
  std::fprintf(stderr, "fake-ascend: device fault: %s\n", message.c_str());  // Paddle's own error drops the message
  if (unreported_fault.empty()) unreported_fault = message;
}

void push(Stream& stream, Work work) {
  stream.queue.push_back(std::move(work));
  ++counters.pending_work;
}

bool step(Stream& stream, Work& work) {
  if (!work.buffers.empty()) note_write(stream.device, &stream, work.issued_at);
  try {
    return work.step();
  } catch (const Refusal& refusal) {
    fault(work.name + ": " + refusal.message);
    return true;
  }
}

void advance_transfers() {
  for (Stream& stream : streams) advance({&stream, stream.after_transfers});
}

// Another rank may be waiting for a transfer while this one's host does something else, so transfers can't be left
// until a wait. They are only late.
void keep_transfers_moving() {
  for (;;) {
    std::this_thread::sleep_for(50ms);
    std::lock_guard guard(lock());
    advance_transfers();
  }
}

}  // namespace

uint64_t tick() {
  static uint64_t now = 0;
  return ++now;
}

Stream* create_stream(int device) { return &streams.emplace_back(Stream{device, {}}); }

Stream& known_stream(void* handle) {
  for (Stream& stream : streams) {
    if (&stream == handle) return stream;
  }
  throw Refusal{kRuntimeError, format("%p is not one of Paddle's streams", handle)};
}

int device_of(const Stream& stream) { return stream.device; }

void enqueue(Stream& stream, const std::string& name, Blocks buffers, std::function<void()> run) {
  push(stream, {name, std::move(buffers), [run] { return run(), true; }, tick()});
}

void enqueue_transfer(Stream& stream, const std::string& name, Blocks buffers, std::function<bool()> step) {
  static std::once_flag started;
  std::call_once(started, [] { std::thread(keep_transfers_moving).detach(); });
  push(stream, {name, std::move(buffers), std::move(step), tick()});
  stream.after_transfers = tick();
}

bool is_behind(const Stream& stream, uint64_t when) {
  return !stream.queue.empty() && stream.queue.front().issued_at < when;
}

void order_after(Stream& stream, const Event& event) {
  push(stream, {"event", {}, [event] { return advance(event); }, tick()});
}

bool advance(const Event& event) {
  Stream* stream = event.stream;
  while (stream && !stream->queue.empty() && stream->queue.front().issued_at < event.recorded_at) {
    if (!step(*stream, stream->queue.front())) return false;
    stream->queue.pop_front();
    --counters.pending_work;
  }
  return true;
}

void wait_for(const Event& event) {
  while (!advance(event)) {
    advance_transfers();
    std::this_thread::sleep_for(300us);
  }
  if (!unreported_fault.empty()) throw Refusal{kDeviceFault, std::exchange(unreported_fault, "")};
}

void wait_for(Stream& stream) { wait_for(Event{&stream, tick()}); }

void wait_for_device(int device) {
  for (Stream& stream : streams) {
    if (stream.device == device) wait_for(stream);
  }
}

// Paddle's pool hands a freed buffer to the very next tensor. That is safe behind a launch on the same stream, and
// overwrites the buffer under a launch that is still queued on another one.
void note_write(int device, const Stream* writer, uint64_t when) {
  for (Stream& stream : streams) {
    if (stream.device != device || &stream == writer) continue;
    for (Work& work : stream.queue) {
      for (auto& block : work.buffers) {
        if (block->freed_at == 0 || block->freed_at > when) continue;
        std::memset(block->bytes.get(), kPoison, block->size);
        block->freed_at = UINT64_MAX;  // report it once
        fault(work.name + ": a buffer was freed before the launch was over, and another stream could reuse it");
      }
    }
  }
}

}  // namespace fake
