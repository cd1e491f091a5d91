// What one core was told to do, in program order: each instruction's pipe, bytes and cycles, and each flag.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

namespace stand_in {

// In the order of PTO's own numbers.
enum Pipe { kScalar, kV, kMte1, kMte2, kMte3, kM, kAllPipes, kFix, kPipeCount };
constexpr const char* kPipeNames[] = {"S", "V", "MTE1", "MTE2", "MTE3", "M", "ALL", "FIX"};

enum Core { kFirstVector, kSecondVector, kCube, kCoreCount };

enum Memory { kGlobal, kUb, kL1, kL0A, kL0B, kL0C, kMemoryCount };
// PTO's own instructions use the last 8 KiB of UB's 192 as scratch.
constexpr uint64_t kMemoryKiB[] = {0, 184, 512, 64, 64, 128};

// `rows` stretches of `bytes`, whose beginnings lie `stride` bytes apart.
struct Region {
  Memory memory;
  uint64_t begin;
  uint64_t bytes;
  uint64_t rows;
  uint64_t stride;

  uint64_t end() const { return begin + (rows - 1) * stride + bytes; }
  auto key() const { return std::array<uint64_t, 4>{begin, bytes, rows, stride}; }

  bool overlaps(const Region& other) const {
    if (begin >= other.end() || other.begin >= end()) return false;
    for (uint64_t row = 0; row < rows; ++row) {
      const uint64_t first = begin + row * stride;
      const uint64_t other_row_end = other.begin + other.bytes;
      const uint64_t next_row = first < other_row_end ? 0 : (first - other_row_end) / other.stride + 1;
      if (next_row < other.rows && other.begin + next_row * other.stride < first + bytes) return true;
    }
    return false;
  }
};

struct Access {
  Region region;
  bool writes;
};

struct Event {
  enum Kind { kInstruction, kSetFlag, kWaitFlag, kBarrier, kSendSignal, kAwaitSignal };

  Kind kind;
  int pipe = 0;  // For a flag, the pipe that sets it.
  int waiting_pipe = 0;
  int id = 0;
  int64_t cycles = 0;
  const char* source = "";
  std::vector<Access> accesses = {};
};

using Trace = std::vector<Event>;
using GroupTrace = std::array<Trace, kCoreCount>;

}  // namespace stand_in
