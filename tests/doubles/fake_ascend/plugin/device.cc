// Paddle's `npu` device. It has paddle-custom-npu's hooks but not its kernels: Paddle falls back to the CPU's.
#include <dlfcn.h>
#include <execinfo.h>

#include <cstdlib>
#include <cstring>
#include <numeric>
#include <unordered_map>
#include <utility>

#include "hooks.h"

using namespace fake;

namespace {

// A kernel that falls back to the CPU waits for its copies, where the real device's kernel would not wait at all.
bool inside_fallback() {
  static auto& verdicts = *new std::unordered_map<void*, bool>;
  void* frames[32];
  for (int i = 0, depth = backtrace(frames, 32); i < depth; ++i) {
    auto [verdict, unseen] = verdicts.try_emplace(frames[i], false);
    if (Dl_info info; unseen && dladdr(frames[i], &info) && info.dli_sname) {
      verdict->second = std::strstr(info.dli_sname, "TransData") || std::strstr(info.dli_sname, "TransformData");
    }
    if (verdict->second) return true;
  }
  return false;
}

C_Status host_wait(const std::function<void()>& wait) {
  return hook([&] {
    counters.host_waits += !inside_fallback();
    wait();
  });
}

// As in paddle-custom-npu: one context a device, bound to a thread only when that thread changes its device.
thread_local int thread_device = -1;

C_Status set_device(const C_Device device) {
  if (thread_device == device->id) return C_SUCCESS;
  thread_device = device->id;
  return aclrtSetDevice(device->id) == 0 ? C_SUCCESS : C_FAILED;
}

C_Status get_device(const C_Device device) {
  if (thread_device == -1 && aclrtGetDevice(&thread_device) != 0) return C_FAILED;
  device->id = thread_device;
  return C_SUCCESS;
}

void add_devices(C_DeviceInterface& hooks) {
  hooks.initialize = hooks.finalize = [] { return C_SUCCESS; };
  hooks.init_device = hooks.set_device = set_device;
  hooks.get_device = get_device;
  hooks.deinit_device = [](C_Device) { return C_SUCCESS; };
  hooks.get_device_count = [](size_t* count) { return *count = kDevices, C_SUCCESS; };
  hooks.get_device_list = [](size_t* ids) { return std::iota(ids, ids + kDevices, 0), C_SUCCESS; };
}

struct PluginEvent : Event {
  std::vector<Event> waits;  // each stream that was told to wait for this event, and when
};

PluginEvent& as_event(C_Event event) { return *reinterpret_cast<PluginEvent*>(event); }

// paddle-custom-npu resets an event before it records it again. If a stream has yet to get past its wait for the
// earlier record, the host first waits for all that the stream holds (reset_event in its runtime/runtime.cc).
void reset(PluginEvent& event) {
  for (const Event& wait : std::exchange(event.waits, {})) {
    if (!is_behind(*wait.stream, wait.recorded_at)) continue;
    ++counters.host_waits;
    wait_for(*wait.stream);
  }
}

void add_streams(C_DeviceInterface& hooks) {
  hooks.create_stream = [](C_Device device, C_Stream* stream) {
    return hook([&] { *stream = reinterpret_cast<C_Stream>(create_stream(device->id)); });
  };
  hooks.destroy_stream = [](C_Device, C_Stream) { return C_SUCCESS; };  // events may still point at it
  hooks.create_event = [](C_Device, C_Event* event) {
    return *event = reinterpret_cast<C_Event>(new PluginEvent), C_SUCCESS;
  };
  hooks.destroy_event = [](C_Device, C_Event event) { return delete &as_event(event), C_SUCCESS; };
  hooks.record_event = [](C_Device, C_Stream stream, C_Event event) {
    return hook([&] {
      reset(as_event(event));
      static_cast<Event&>(as_event(event)) = {&known_stream(stream), tick()};
    });
  };
  hooks.stream_wait_event = [](C_Device, C_Stream stream, C_Event event) {
    return hook([&] {
      order_after(known_stream(stream), as_event(event));
      as_event(event).waits.push_back({&known_stream(stream), tick()});
    });
  };
  // A real stream moves on by itself, so polling must succeed in the end. It is not a wait.
  hooks.query_event = [](C_Device, C_Event event) {
    std::lock_guard guard(lock());
    return advance(as_event(event)) ? C_SUCCESS : C_FAILED;
  };
  // Paddle synchronizes each event that it frees. One that has been reached holds the host for no time.
  hooks.synchronize_event = [](C_Device, C_Event handle) {
    std::lock_guard guard(lock());
    Event& event = as_event(handle);
    bool is_pending = event.stream && is_behind(*event.stream, event.recorded_at);
    return (is_pending ? host_wait : hook)([&] { wait_for(event); });
  };
  hooks.synchronize_stream = [](C_Device, C_Stream stream) {
    return host_wait([&] { wait_for(known_stream(stream)); });
  };
  hooks.synchronize_device = [](C_Device device) { return host_wait([&] { wait_for_device(device->id); }); };
  // paddle-custom-npu calls back at once too, without regard to the stream.
  hooks.stream_add_callback = [](C_Device device, C_Stream stream, C_Callback callback, void* data) {
    C_Status status = C_SUCCESS;
    callback(device, stream, data, &status);
    return status;
  };
}

void add_memory(C_DeviceInterface& hooks) {
  hooks.device_memory_allocate = [](C_Device device, void** address, size_t size) {
    constexpr size_t kDescriptor = 64;  // Paddle asks for this much more than the tensor, and never uses it
    return hook([&] { *address = allocate(device->id, size - kDescriptor); });
  };
  hooks.device_memory_deallocate = [](C_Device, void* address, size_t) { return hook([&] { deallocate(address); }); };
  hooks.host_memory_allocate = [](C_Device, void** address, size_t size) {
    return (*address = std::malloc(size)) ? C_SUCCESS : C_FAILED;
  };
  hooks.host_memory_deallocate = [](C_Device, void* address, size_t) { return std::free(address), C_SUCCESS; };
  hooks.device_memory_stats = [](C_Device, size_t* total, size_t* unused) {
    return hook([&] { *unused = (*total = size_t{64} << 30) - counters.live_bytes; });
  };
  // Whatever exceeds the largest chunk bypasses Paddle's pool, so we learn each tensor's bounds and lifetime.
  hooks.device_min_chunk_size =
      hooks.device_max_chunk_size = [](C_Device, size_t* size) { return *size = 1, C_SUCCESS; };
  hooks.device_extra_padding_size = [](C_Device, size_t* size) { return *size = 0, C_SUCCESS; };
}

// Like aclrtMemcpy, the blocking copies ignore the streams: Paddle waits for its current one first.
void add_blocking_copies(C_DeviceInterface& hooks) {
  hooks.memory_copy_h2d = hooks.memory_copy_d2d = [](C_Device device, void* to, const void* from, size_t size) {
    return hook([&] {
      note_write(device->id, nullptr, tick());
      std::memmove(to, from, size);
    });
  };
  hooks.memory_copy_d2h = [](C_Device, void* to, const void* from, size_t size) {
    return hook([&] { std::memcpy(to, from, size); });
  };
}

void add_queued_copies(C_DeviceInterface& hooks) {
  hooks.async_memory_copy_h2d = [](C_Device, C_Stream stream, void* to, const void* from, size_t size) {
    return hook([&] {
      if (size == 0) return;
      counters.uploads += !inside_fallback();
      enqueue(known_stream(stream), "copy", {live_block(to, size, "a copy's target")},
              [to, staged = std::string(static_cast<const char*>(from), size)] {
                std::memcpy(to, staged.data(), staged.size());
              });
    });
  };
  hooks.async_memory_copy_d2d = [](C_Device, C_Stream stream, void* to, const void* from, size_t size) {
    return hook([&] {
      if (size == 0) return;
      Blocks buffers = {live_block(to, size, "a copy's target"), live_block(from, size, "a copy's source")};
      enqueue(known_stream(stream), "copy", buffers, [=] { std::memmove(to, from, size); });
    });
  };
  // Done at once, since nothing here could keep the host's buffer alive.
  hooks.async_memory_copy_d2h = [](C_Device, C_Stream stream, void* to, const void* from, size_t size) {
    return hook([&] {
      wait_for(known_stream(stream));
      std::memcpy(to, from, size);
    });
  };
}

}  // namespace

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>("npu");
  params->sub_device_type = const_cast<char*>("Ascend910");
  C_DeviceInterface& hooks = *params->interface;
  hooks = {};
  hooks.size = sizeof hooks;
  add_devices(hooks);
  add_streams(hooks);
  add_memory(hooks);
  add_blocking_copies(hooks);
  add_queued_copies(hooks);
  add_collectives(hooks);
}
