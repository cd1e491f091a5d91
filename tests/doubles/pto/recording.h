// Macros that record each of the kernel's instructions and flags in the trace of the core that is running.
//
// The including file has included PTO. It defines the four functions that are declared below, and before this file
// `assign`, `copy_in`, `copy_out`, `row_max`, `row_sum` and `select`, in which the two builds differ.
// An instruction with no macro here would go unchecked, so test_checks.py compares this list with the kernel.
#pragma once

#include <stdexcept>
#include <type_traits>

#include "launch.h"
#include "trace.h"

namespace stand_in {

struct RunningCore {
  int group = 0;
  int core = 0;
  Trace* trace = nullptr;
  bool records_accesses = true;
  bool knows_signal_address = false;
};
inline thread_local RunningCore running;

// Returns a tile's address in its on-chip memory.
template <class Tile>
uint64_t on_chip_address(Tile& tile);

// Runs `instruction`, whose operands are `accesses`, and returns its cycles.
template <class Instruction>
int64_t execute(const std::vector<Access>& accesses, Instruction instruction);

void on_send(int signal);
void on_await(int signal);

template <class Tile>
constexpr Memory memory_of() {
  switch (Tile::Loc) {
    case pto::TileType::Vec: return kUb;
    case pto::TileType::Mat: return kL1;
    case pto::TileType::Left: return kL0A;
    case pto::TileType::Right: return kL0B;
    default: return kL0C;
  }
}

// Adds an operand's bytes to `accesses`, unless it is a scalar. A tile counts in full, even if only part is in use.
template <class Operand>
void note(std::vector<Access>& accesses, Operand& operand, bool writes) {
  if constexpr (pto::is_tile_data_v<Operand>) {
    const uint64_t bytes = Operand::Numel * sizeof(typename Operand::DType);
    accesses.push_back({{memory_of<Operand>(), on_chip_address(operand), bytes, 1, bytes}, writes});
  } else if constexpr (pto::is_global_data_v<Operand>) {
    const uint64_t element = sizeof(typename Operand::DType);
    const int outer = Operand::layout == pto::Layout::DN ? 4 : 3;
    const int inner = 7 - outer;
    const uint64_t rows = operand.GetShape(outer);
    const auto begin = reinterpret_cast<uint64_t>(operand.data());
    const Region region{kGlobal, begin, operand.GetShape(inner) * element, rows, operand.GetStride(outer) * element};
    accesses.push_back({region, writes});
  }
}

// Bit i of `written` says whether the instruction writes its operand i.
template <class Instruction, class... Operands>
void record(const char* source, int pipe, unsigned written, Instruction instruction, Operands&&... operands) {
  const bool is_cube_pipe = pipe == kMte1 || pipe == kM || pipe == kFix;
  if (pipe != kMte2 && is_cube_pipe != (running.core == kCube)) throw std::logic_error("this core has no such pipe");
  Event event{Event::kInstruction, pipe};
  event.source = source;
  int position = 0;
  (note(event.accesses, operands, (written >> position++ & 1) != 0), ...);
  event.cycles = execute(event.accesses, [&] { instruction(operands...); });
  if (!running.records_accesses) event.accesses = std::vector<Access>();
  running.trace->push_back(std::move(event));
}

inline void record_flag(Event::Kind kind, int pipe, int waiting_pipe = 0, int id = 0) {
  running.trace->push_back(Event{kind, pipe, waiting_pipe, id});
}

inline void record_send(int pipe, uint64_t message) {
  const bool is_within_group = (message & 0xff) == 0x21 && message >> 12 == 0;
  if (!is_within_group || !running.knows_signal_address) throw std::logic_error("a signal can't be delivered");
  record_flag(Event::kSendSignal, pipe, 0, static_cast<int>(message >> 8));
  on_send(static_cast<int>(message >> 8));
}

inline void record_await(int signal) {
  record_flag(Event::kAwaitSignal, 0, 0, signal);
  on_await(signal);
}

template <class Tile = void, class Global = void, pto::AtomicType kAtomic = pto::AtomicType::AtomicNone,
          class Destination, class Source>
void recorded_store(Destination& destination, Source& source) {
  const auto store = [](auto& global, auto& tile) { copy_out<kAtomic>(global, tile); };
  record("TSTORE", running.core == kCube ? kFix : kMte3, 1, store, destination, source);
}

}  // namespace stand_in

#undef set_flag
#undef wait_flag
#undef set_mask_norm
#undef set_vector_mask
#define PIPE_FIX ::stand_in::kFix  // The cost model gives it the number of the scalar pipe.
#define set_flag(from, to, id) ::stand_in::record_flag(::stand_in::Event::kSetFlag, from, to, id)
#define wait_flag(from, to, id) ::stand_in::record_flag(::stand_in::Event::kWaitFlag, from, to, id)
#define pipe_barrier(pipe) ::stand_in::record_flag(::stand_in::Event::kBarrier, pipe)
#define ffts_cross_core_sync(pipe, message) ::stand_in::record_send(pipe, message)
#define wait_flag_dev(signal) ::stand_in::record_await(signal)
#define set_ffts_base_addr(address) (::stand_in::running.knows_signal_address = address == ::stand_in::kSignalAddress)
#define get_block_idx() ::stand_in::running.group
#define get_subblockid() ::stand_in::running.core
#define set_atomic_none()
#define set_mask_norm()
#define set_vector_mask(high, low)

#define STAND_IN_TEXT(line) #line
#define STAND_IN_SOURCE(name, line) name " at " __FILE_NAME__ ":" STAND_IN_TEXT(line)
#define RECORDED(name, function, pipe, written, ...)                          \
  ::stand_in::record(STAND_IN_SOURCE(name, __LINE__), ::stand_in::pipe, written, \
                     [](auto&... operands) { function(operands...); }, __VA_ARGS__)
#define ON_VECTOR(name, ...) RECORDED(#name, pto::name, kV, 0b1, __VA_ARGS__)

#define TASSIGN(tile, address) ::stand_in::assign(tile, address)
#define TSTORE ::stand_in::recorded_store
#define TLOAD(...) RECORDED("TLOAD", ::stand_in::copy_in, kMte2, 0b1, __VA_ARGS__)
#define TEXTRACT(...) RECORDED("TEXTRACT", pto::TEXTRACT, kMte1, 0b1, __VA_ARGS__)
#define TMATMUL(...) RECORDED("TMATMUL", pto::TMATMUL, kM, 0b1, __VA_ARGS__)
#define TMATMUL_ACC(...) RECORDED("TMATMUL_ACC", pto::TMATMUL_ACC, kM, 0b1, __VA_ARGS__)
#define TROWMAX(...) RECORDED("TROWMAX", ::stand_in::row_max, kV, 0b101, __VA_ARGS__)
#define TROWSUM(...) RECORDED("TROWSUM", ::stand_in::row_sum, kV, 0b101, __VA_ARGS__)
#define TSEL(...) RECORDED("TSEL", ::stand_in::select, kV, 0b10001, __VA_ARGS__)
#define TABS(...) ON_VECTOR(TABS, __VA_ARGS__)
#define TADD(...) ON_VECTOR(TADD, __VA_ARGS__)
#define TADDS(...) ON_VECTOR(TADDS, __VA_ARGS__)
#define TCOLEXPAND(...) ON_VECTOR(TCOLEXPAND, __VA_ARGS__)
#define TCOLEXPANDSUB(...) ON_VECTOR(TCOLEXPANDSUB, __VA_ARGS__)
#define TCVT(...) ON_VECTOR(TCVT, __VA_ARGS__)
#define TDIV(...) ON_VECTOR(TDIV, __VA_ARGS__)
#define TEXP(...) ON_VECTOR(TEXP, __VA_ARGS__)
#define TEXPANDS(...) ON_VECTOR(TEXPANDS, __VA_ARGS__)
#define TLOG(...) ON_VECTOR(TLOG, __VA_ARGS__)
#define TMAX(...) ON_VECTOR(TMAX, __VA_ARGS__)
#define TMAXS(...) ON_VECTOR(TMAXS, __VA_ARGS__)
#define TMUL(...) ON_VECTOR(TMUL, __VA_ARGS__)
#define TMULS(...) ON_VECTOR(TMULS, __VA_ARGS__)
#define TROWEXPANDMUL(...) ON_VECTOR(TROWEXPANDMUL, __VA_ARGS__)
#define TROWEXPANDSUB(...) ON_VECTOR(TROWEXPANDSUB, __VA_ARGS__)
#define TSQRT(...) ON_VECTOR(TSQRT, __VA_ARGS__)
#define TSUB(...) ON_VECTOR(TSUB, __VA_ARGS__)
