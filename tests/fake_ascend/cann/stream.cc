// Streams run as late as they may: only what a wait needs. So a missing wait reads poison every time, not now and then.
#include <cstdio>
#include <cstring>
#include <deque>
#include <list>
#include <utility>

#include "runtime.h"

namespace fake {

struct Work {
  std::string name;
  Blocks buffers;
  std::function<void()> run;
  uint64_t issued_at;
};

struct Stream {
  int device;
  std::deque<Work> queue;
};

namespace {

auto& streams = *new std::list<Stream>;
std::string& unreported_fault = *new std::string;

void fault(const std::string& message) {
  journal("\"fault\": \"" + message + "\"");
  std::fprintf(stderr, "fake-ascend: device fault: %s\n", message.c_str());  // Paddle's own error drops the message
  if (unreported_fault.empty()) unreported_fault = message;
}

void run_until(Stream& stream, uint64_t when) {
  while (!stream.queue.empty() && stream.queue.front().issued_at < when) {
    Work work = std::move(stream.queue.front());
    stream.queue.pop_front();
    if (!work.buffers.empty()) note_write(stream.device, &stream, work.issued_at);
    try {
      work.run();
    } catch (const Refusal& refusal) {
      fault(work.name + ": " + refusal.message);
    }
    --counters.pending_work;
  }
}

void report_fault() {
  if (!unreported_fault.empty()) throw Refusal{kDeviceFault, std::exchange(unreported_fault, "")};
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
  stream.queue.push_back({name, std::move(buffers), std::move(run), tick()});
  ++counters.pending_work;
}

void wait_for(const Event& event) {
  if (event.stream) run_until(*event.stream, event.recorded_at);
  report_fault();
}

void wait_for(Stream& stream) { wait_for(Event{&stream, tick()}); }

void wait_for_device(int device) {
  for (Stream& stream : streams) {
    if (stream.device == device) run_until(stream, tick());
  }
  report_fault();
}

void order_after(Stream& stream, const Event& event) {
  if (event.stream) enqueue(stream, "event", {}, [event] { run_until(*event.stream, event.recorded_at); });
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
