// Device memory. Paddle runs without its pool here, so each tensor is an allocation of its own, with exact bounds.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>

#include "runtime.h"

namespace fake {
namespace {

constexpr size_t kAlignment = 512, kQuarantineBytes = 32 << 20;

auto& live = *new std::map<const uint8_t*, std::shared_ptr<Block>>;

// Freed blocks rest here, so that a stale pointer doesn't at once point into the next tensor.
auto& quarantine = *new std::deque<std::shared_ptr<Block>>;
size_t quarantined_bytes = 0;

size_t padded(size_t size) { return (size / kAlignment + 1) * kAlignment; }

}  // namespace

void* allocate(int device, size_t size) {
  auto* bytes = static_cast<uint8_t*>(std::aligned_alloc(kAlignment, padded(size)));
  REQUIRE_OR(207001, bytes, "out of memory for %zu bytes", size);
  std::memset(bytes, kPoison, size);
  live[bytes] = std::make_shared<Block>(Block{{bytes, std::free}, size, device});
  counters.live_bytes += size;
  counters.peak_bytes = std::max(counters.peak_bytes, counters.live_bytes);
  return bytes;
}

void deallocate(void* address) {
  auto found = live.find(static_cast<uint8_t*>(address));
  REQUIRE(found != live.end(), "%p is not an allocation", address);
  found->second->freed_at = tick();
  counters.live_bytes -= found->second->size;
  quarantined_bytes += padded(found->second->size);
  quarantine.push_back(found->second);
  live.erase(found);
  while (quarantine.size() > 1 && quarantined_bytes > kQuarantineBytes) {
    quarantined_bytes -= padded(quarantine.front()->size);
    quarantine.pop_front();
  }
}

std::shared_ptr<Block> live_block(const void* address, size_t size, const char* name) {
  auto* first = static_cast<const uint8_t*>(address);
  auto found = live.upper_bound(first);
  bool inside = found != live.begin() && (--found, first < found->first + found->second->size);
  REQUIRE(inside, "%s is not in live device memory: it is on the host, or was freed", name);
  size_t room = found->first + found->second->size - first;
  REQUIRE(size <= room, "%s needs %zu bytes, but its buffer ends after %zu", name, size, room);
  return found->second;
}

}  // namespace fake
