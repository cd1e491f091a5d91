// The kernel on PTO's real 910B headers, over the cost model's stubs of the chip's intrinsics.
//
// This build computes nothing. It holds the kernel to the 910B's rules for types and layouts, and gives each
// instruction's cycles. The kernel's control flow depends only on its schedule, so the cores can run one after another.
#pragma once

#include <map>
#include <string>

#include "args.h"
#include "device_headers.h"
#include "replay.h"

namespace stand_in {

// The cost model takes address 0 to mean that a tile has no memory yet.
constexpr uint64_t kAddressBias = 1 << 20;

template <class Tile>
void assign(Tile& tile, uint32_t address) {
  pto::TASSIGN_IMPL(tile, kAddressBias + address);
}

template <pto::AtomicType kAtomic, class Global, class Tile>
void copy_out(Global& global, Tile& tile) {
  pto::TSTORE<Tile, Global, kAtomic>(global, tile);
}

void copy_in(auto&... operands) { pto::TLOAD(operands...); }
void row_max(auto&... operands) { pto::TROWMAX(operands...); }
void row_sum(auto&... operands) { pto::TROWSUM(operands...); }

// The cost model prices a select as one repeat, whatever its length. This charges the model's 2 cycles for each.
template <class Tile>
void select(Tile& result, auto&... operands) {
  pto::TSEL(result, operands...);
  constexpr int kFloatsPerRepeat = 64;
  pto::mocker::GetMutableTrace().executed_pto.back().total_cycles += 2 * (Tile::Numel / kFloatsPerRepeat - 1);
}

}  // namespace stand_in

#include "recording.h"

namespace stand_in {

using Kernel = void (*)(flashmask::LaunchArgs, uint64_t);

template <class Tile>
uint64_t on_chip_address(Tile& tile) {
  return reinterpret_cast<uint64_t>(tile.data()) - kAddressBias;
}

// The cost model is slow, so it prices each line of the kernel once for each size of copy.
template <class Instruction>
int64_t execute(const std::vector<Access>& accesses, Instruction instruction) {
  static std::map<std::pair<uint64_t, uint64_t>, int64_t> prices;
  std::pair<uint64_t, uint64_t> size;
  for (const Access& access : accesses) {
    if (access.region.memory == kGlobal) size = {access.region.rows, access.region.bytes};
  }
  const auto [price, is_new] = prices.try_emplace(size);
  if (is_new) {
    pto::mocker::ResetTrace();
    instruction();
    for (const auto& record : pto::mocker::GetTrace().executed_pto) price->second += record.total_cycles;
  }
  return price->second;
}

inline void on_send(int) {}
inline void on_await(int) {}

// Python passes this in place of the stream.
struct Request {
  int32_t group;
  int32_t checks_races;
  int32_t drops_each_wait;
  const char* report;  // JSON, which is valid until the next launch.
};

// Returns a JSON object that says, for each wait and barrier in the trace, whether there is a race without it.
inline std::string drop_each_wait(const GroupTrace& trace) {
  std::set<std::string> names;
  for (int core = 0; core < kCoreCount; ++core) {
    for (const Event& event : trace[core]) names.insert(name_of_wait(core, event));
  }
  names.erase("");
  std::string entries;
  for (const std::string& name : names) {
    const bool races = !Replay(trace, name).race().empty();
    entries += (entries.empty() ? "\"" : ", \"") + name + "\": " + (races ? "true" : "false");
  }
  return "{" + entries + "}";
}

// Returns a JSON object with the cycles for which each pipe is busy.
inline std::string busy_pipes(const Replay& replay) {
  std::string entries;
  for (const int core : {kCube, kFirstVector}) {
    for (int pipe = 0; pipe < kPipeCount; ++pipe) {
      if (replay.busy_cycles(core, pipe) == 0) continue;
      const std::string name = std::string(core == kCube ? "cube " : "vector ") + kPipeNames[pipe];
      entries += (entries.empty() ? "\"" : ", \"") + name + "\": " + std::to_string(replay.busy_cycles(core, pipe));
    }
  }
  return "{" + entries + "}";
}

// Stands in for kernel<<<groups, nullptr, stream>>>(args, signal_address), and replays the requested group.
inline void launch(Kernel cube, Kernel vector, int, std::nullptr_t, void* stream, const flashmask::LaunchArgs& args,
                   uint64_t signal_address) {
  Request& request = *static_cast<Request*>(stream);
  GroupTrace trace;
  for (int core = 0; core < kCoreCount; ++core) {
    running = RunningCore{request.group, core, &trace[core], request.checks_races != 0};
    (core == kCube ? cube : vector)(args, signal_address);
  }
  const Replay replay(trace);
  static std::string report;
  report = "{\"cycles\": " + std::to_string(replay.cycles()) + ", \"busy\": " + busy_pipes(replay);
  report += ", \"problem\": \"" + replay.problem() + "\"";
  report += ", \"races_without\": " + (request.drops_each_wait ? drop_each_wait(trace) : "{}") + "}";
  request.report = report.c_str();
}

}  // namespace stand_in

// This build runs without the Ascend double.
extern "C" int32_t rtGetC2cCtrlAddr(uint64_t* address, uint32_t*) {
  *address = stand_in::kSignalAddress;
  return 0;
}
