// A launch, as the simulator hands it to runtime.cc. The two have different compilers, so it holds only plain data.
#pragma once

#include <cstdint>

namespace stand_in {

constexpr uint64_t kSignalAddress = 0xff75;

struct Buffer {
  uint64_t begin;
  uint64_t end;  // The runtime fills it in.
};

struct Launch {
  Buffer* buffers;
  int buffer_count;
  const char* (*run)(Launch*);  // Returns what went wrong, or "".
  void (*destroy)(Launch*);
};

}  // namespace stand_in

// Takes the launch over, and queues it. Returns 0, or an error code.
extern "C" int standInEnqueue(void* stream, stand_in::Launch* launch);
