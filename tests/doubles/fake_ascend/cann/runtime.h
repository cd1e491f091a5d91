// What the double's libraries share: errors, contexts, device memory, streams and the journal. All in libascendcl.so.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace fake {

constexpr int kDevices = 8;
constexpr uint8_t kPoison = 0xff;  // a NaN in every float type

// CANN's own status codes.
constexpr int kNoContext = 107002, kNullArgument = 161001, kInvalidArgument = 161002, kRuntimeError = 361001,
              kDeviceFault = 507015, kInternalError = 561000;

struct Refusal {
  int code;
  std::string message;
};

[[gnu::format(printf, 1, 2)]] std::string format(const char* pattern, ...);

#define REQUIRE_OR(code, condition, ...) \
  ((condition) ? void() : throw ::fake::Refusal{code, ::fake::format(__VA_ARGS__)})
#define REQUIRE(condition, ...) REQUIRE_OR(::fake::kInvalidArgument, condition, __VA_ARGS__)

// Runs the body of a C entry point under the one lock. A Refusal becomes its code and aclGetRecentErrMsg's message.
int entry(const std::string& name, const std::function<void()>& body);
std::recursive_mutex& lock();

// The device of the calling thread's context. Refuses a thread that has none.
int current_device();

struct Counters {
  int64_t host_waits, live_handles, pending_work, live_bytes, peak_bytes, uploads;
};
extern Counters counters;

// Appends a JSON object, given without its braces, to the journal that Python reads.
void journal(const std::string& fields);

// One tensor's memory. It stays mapped while queued work holds it, even once its owner has freed it.
struct Block {
  std::unique_ptr<uint8_t, void (*)(void*)> bytes;
  size_t size;
  int device;
  uint64_t freed_at = 0;  // a tick(), or 0 while it is live
};
using Blocks = std::vector<std::shared_ptr<Block>>;

void* allocate(int device, size_t size);
void deallocate(void* address);
// The live allocation that holds all of [address, address + size).
std::shared_ptr<Block> live_block(const void* address, size_t size, const char* name);

// Orders frees against the work that is queued around them.
uint64_t tick();

struct Stream;
struct Event {
  Stream* stream = nullptr;
  uint64_t recorded_at = 0;
};

Stream* create_stream(int device);
Stream& known_stream(void* handle);
int device_of(const Stream& stream);
// Nothing runs until something waits for it. A Refusal thrown by `run` is a device fault, which fails that wait.
void enqueue(Stream& stream, const std::string& name, Blocks buffers, std::function<void()> run);
// Work that needs other processes: `step` is called until it returns true, and must not block.
void enqueue_transfer(Stream& stream, const std::string& name, Blocks buffers, std::function<bool()> step);
// Runs what it can of the work before the event, and says whether that was all.
bool advance(const Event& event);
void wait_for(const Event& event);
void wait_for(Stream& stream);
void wait_for_device(int device);
// Whether the stream has yet to get through the work that was queued before `when`.
bool is_behind(const Stream& stream, uint64_t when);
void order_after(Stream& stream, const Event& event);
// Device memory is being written by something issued at `when`, on `stream` or (null) by a blocking copy.
void note_write(int device, const Stream* stream, uint64_t when);

}  // namespace fake

extern "C" {
int aclrtSetDevice(int32_t device);
int aclrtGetDevice(int32_t* device);
int aclrtGetCurrentContext(void** context);
int aclrtSetCurrentContext(void* context);
}
