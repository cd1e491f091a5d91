// A stand-in for CANN's libruntime.so, on top of the Ascend double. It puts a simulated launch on the double's stream.
#include <acl/acl.h>
#include <runtime/rt_ffts.h>

#include "../fake_ascend/cann/runtime.h"
#include "launch.h"

extern "C" {

int32_t rtGetC2cCtrlAddr(uint64_t* address, uint32_t* bytes) {
  return fake::entry(__func__, [&] {
    fake::current_device();
    *address = stand_in::kSignalAddress;
    *bytes = 32;
  });
}

// Few groups, so that each one's pipeline runs through several strips.
int aclGetDeviceCapability(uint32_t, aclDeviceInfo, int64_t* value) {
  *value = 2;
  return 0;
}

int standInEnqueue(void* stream, stand_in::Launch* launch) {
  const std::shared_ptr<stand_in::Launch> owned(launch, launch->destroy);
  return fake::entry("flashmask_kernel", [&] {
    fake::Stream& queue = fake::known_stream(stream);
    REQUIRE(fake::device_of(queue) == fake::current_device(), "the stream belongs to another device");
    fake::Blocks blocks;
    for (int i = 0; i < launch->buffer_count; ++i) {
      stand_in::Buffer& buffer = launch->buffers[i];
      blocks.push_back(fake::live_block(reinterpret_cast<void*>(buffer.begin), 1, "an argument"));
      buffer.end = reinterpret_cast<uint64_t>(blocks.back()->bytes.get()) + blocks.back()->size;
    }
    fake::enqueue(queue, "flashmask_kernel", blocks, [owned] {
      const char* problem = owned->run(owned.get());
      REQUIRE_OR(fake::kDeviceFault, *problem == '\0', "%s", problem);
    });
  });
}

}  // extern "C"
