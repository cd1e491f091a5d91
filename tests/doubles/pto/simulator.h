// The kernel on Huawei's CPU simulator. Each core of a group is a thread, and each group's trace is checked for races.
//
// Where the simulator is kinder than the chip, this makes up for it: on-chip memory starts as NaNs, a short load
// leaves the rest of its tile as it was, and a reduction spoils its scratch. The simulator has no signals between
// cores, and ignores a store's atomic addition, so those two are ours.
#pragma once

#include <cstdint>
#include <cstring>
#include <pto/pto-inst.hpp>
#include <semaphore>
#include <string>
#include <thread>

#include "args.h"
#include "replay.h"

namespace stand_in {

constexpr int kPoison = 0xff;

template <class Tile>
void assign(Tile& tile, uint32_t address) {
  pto::TASSIGN(tile, address);
}

template <class Tile, class Global>
void copy_in(Tile& tile, Global& global) {
  const std::vector<typename Tile::DType> before(tile.data(), tile.data() + Tile::Numel);
  pto::TLOAD(tile, global);
  for (unsigned row = 0; row < Tile::Rows; ++row) {
    for (unsigned column = row < tile.GetValidRow() ? tile.GetValidCol() : 0; column < Tile::Cols; ++column) {
      const size_t element = pto::GetTileElementOffset<Tile>(row, column);
      tile.data()[element] = before[element];
    }
  }
}

template <pto::AtomicType kAtomic, class Global, class Tile>
void copy_out(Global& global, Tile& tile) {
  if constexpr (kAtomic == pto::AtomicType::AtomicAdd) {
    for (int row = 0; row < global.GetShape(3); ++row) {
      for (int column = 0; column < global.GetShape(4); ++column) {
        global.data()[row * global.GetStride(3) + column] += tile.data()[pto::GetTileElementOffset<Tile>(row, column)];
      }
    }
  } else {
    pto::TSTORE(global, tile);
  }
}

template <class Tile>
void spoil(Tile& tile) {
  std::memset(tile.data(), kPoison, Tile::Numel * sizeof(typename Tile::DType));
}

void row_max(auto& result, auto& values, auto& scratch) {
  pto::TROWMAX(result, values, scratch);
  spoil(scratch);
}

void row_sum(auto& result, auto& values, auto& scratch) {
  pto::TROWSUM(result, values, scratch);
  spoil(scratch);
}

void select(auto&... operands) { pto::TSEL(operands...); }

}  // namespace stand_in

#include "recording.h"

namespace stand_in {

using Kernel = void (*)(flashmask::LaunchArgs, uint64_t);

inline char* base_of(Memory memory) {
  auto& model = pto::NPUMemoryModel::Instance();
  char* const bases[] = {nullptr, model.GetUBBase(), model.GetL1Base(), model.GetL0ABase(), model.GetL0BBase(),
                         model.GetL0CBase()};
  return bases[memory];
}

template <class Tile>
uint64_t on_chip_address(Tile& tile) {
  return reinterpret_cast<char*>(tile.data()) - base_of(memory_of<Tile>());
}

// One launch, which runs when something waits for its stream.
class SimulatedLaunch : public Launch {
 public:
  SimulatedLaunch(Kernel cube, Kernel vector, int groups, const flashmask::LaunchArgs& args, uint64_t signal_address)
      : cube_(cube), vector_(vector), groups_(groups), args_(args), signal_address_(signal_address) {
    for (const uint64_t address : {args.out.address, args.lse, args.deltas, args.slopes, args.zeros, args.workspace}) {
      add_buffer(address);
    }
    for (const flashmask::SweepArgs& sweep : {args.by_queries, args.by_keys}) {
      for (const uint64_t address : {sweep.schedule, sweep.own_positions, sweep.other_positions}) add_buffer(address);
      for (int i = 0; i < 2; ++i) {
        for (const auto& tensor : {sweep.own[i], sweep.other[i], sweep.summed[i], sweep.results[i]}) {
          add_buffer(tensor.address);
        }
      }
    }
    buffers = buffers_.data();
    buffer_count = static_cast<int>(buffers_.size());
    run = [](Launch* launch) { return static_cast<SimulatedLaunch*>(launch)->run_groups(); };
    destroy = [](Launch* launch) { delete static_cast<SimulatedLaunch*>(launch); };
  }

  static inline thread_local SimulatedLaunch* current;

  void require_inside_a_buffer(const Region& region) const {
    for (const Buffer& buffer : buffers_) {
      if (buffer.begin <= region.begin && region.end() <= buffer.end) return;
    }
    throw std::out_of_range("a copy leaves its buffer in global memory");
  }

  void send(int signal) {
    for (const int core : {kFirstVector, kSecondVector}) {
      if (running.core == kCube) to_vector_[core][signal].release();
      if (running.core == core) to_cube_[core][signal].release();
    }
  }

  void await(int signal) {
    for (const int core : {kFirstVector, kSecondVector}) {
      if (running.core == kCube) to_cube_[core][signal].take();
      if (running.core == core) to_vector_[core][signal].take();
    }
  }

 private:
  struct Counter : std::counting_semaphore<> {
    Counter() : counting_semaphore(0) {}

    void take() {
      if (!try_acquire_for(std::chrono::seconds(60))) throw std::runtime_error("deadlock: a signal never came");
    }
  };

  void add_buffer(uint64_t address) {
    if (address != 0) buffers_.push_back({address, 0});
  }

  const char* run_groups() {
    for (int group = 0; group < groups_ && problem_.empty(); ++group) {
      GroupTrace trace;
      std::array<std::string, kCoreCount> errors;
      {
        std::array<std::jthread, kCoreCount> threads;
        for (int core = 0; core < kCoreCount; ++core) {
          threads[core] = std::jthread([&, core] { errors[core] = run_core(group, core, trace[core]); });
        }
      }
      for (const std::string& error : errors) problem_ += error;
      if (problem_.empty()) problem_ = Replay(trace).problem();
    }
    return problem_.c_str();
  }

  // Returns what went wrong, or "".
  std::string run_core(int group, int core, Trace& trace) {
    current = this;
    running = RunningCore{group, core, &trace};
    for (const Memory memory : {kUb, kL1, kL0A, kL0B, kL0C}) {
      std::memset(base_of(memory), kPoison, kMemoryKiB[memory] * 1024);
    }
    try {
      (core == kCube ? cube_ : vector_)(args_, signal_address_);
      return "";
    } catch (const std::exception& error) {
      return std::string(error.what()) + ". ";
    }
  }

  Kernel cube_;
  Kernel vector_;
  int groups_;
  flashmask::LaunchArgs args_;
  uint64_t signal_address_;
  std::vector<Buffer> buffers_;
  Counter to_vector_[2][16];
  Counter to_cube_[2][16];
  std::string problem_;
};

template <class Instruction>
int64_t execute(const std::vector<Access>& accesses, Instruction instruction) {
  for (const Access& access : accesses) {
    if (access.region.memory == kGlobal) SimulatedLaunch::current->require_inside_a_buffer(access.region);
  }
  instruction();
  return 0;
}

inline void on_send(int signal) { SimulatedLaunch::current->send(signal); }
inline void on_await(int signal) { SimulatedLaunch::current->await(signal); }

// Stands in for kernel<<<groups, nullptr, stream>>>(args, signal_address).
inline void launch(Kernel cube, Kernel vector, int groups, std::nullptr_t, void* stream,
                   const flashmask::LaunchArgs& args, uint64_t signal_address) {
  standInEnqueue(stream, new SimulatedLaunch(cube, vector, groups, args, signal_address));
}

}  // namespace stand_in
