// Flags, which are all that orders a core's pipes, or a group's cores. Every flag that the kernel uses is set here.
//
// A core's scalar unit hands each instruction to a pipe and goes on. The pipes then run side by side:
//
//   cube core      MTE2: global memory to L1     MTE1: L1 to L0     M: multiply     FIX: L0 to global memory
//   vector core    MTE2: global memory to UB     V: arithmetic      MTE3: UB to global memory
#pragma once

#include "blocks.h"

namespace flashmask {

// ---- Between the cores of a group ----

// Each is signalled once a step. The hardware counts up to 15 signals that no one has waited for yet.
enum Signal : int32_t { kScoresReady, kWeightsReady, kProductsReady };

// Signals the other kind of core, once `kPipe` has finished what it was given. The cube core signals both vector cores.
template <pipe_t kPipe>
AICORE inline void send_signal(Signal signal) {
  constexpr int32_t kWithinGroup = 2;
  ffts_cross_core_sync(kPipe, 1 | (kWithinGroup << 4) | (signal << 8));
}

// Holds back this core's later instructions until the signal comes. The cube core needs it from both vector cores.
AICORE inline void await_signal(Signal signal) { wait_flag_dev(signal); }

// ---- Between the pipes of a core ----

// Takes turns over `kCount` buffers, which one pipe fills and another one drains, so that the two can overlap:
//
//   const int32_t buffer = ring.acquire();   the filling pipe waits until the buffer is free
//   ...fill it...
//   ring.publish(buffer);                    the draining pipe waits until it is full
//   ...drain it...
//   ring.release(buffer);
//
// A flag is one bit, named by two pipes and an event. Two rings between the same pipes need different events.
template <pipe_t kFiller, pipe_t kDrainer, int32_t kCount, int32_t kFirstEvent = 0>
class Ring {
 public:
  static_assert(kFirstEvent + kCount <= 6, "CANN keeps events 6 and 7 for itself");

  AICORE Ring() : next_(0) {}

  // Marks every buffer as free.
  AICORE void open() {
    for (int32_t buffer = 0; buffer < kCount; ++buffer) release(buffer);
  }

  AICORE int32_t acquire() {
    const int32_t buffer = next_;
    next_ = (next_ + 1) % kCount;
    wait_flag(kDrainer, kFiller, event_of(buffer));
    return buffer;
  }

  AICORE void publish(int32_t buffer) {
    set_flag(kFiller, kDrainer, event_of(buffer));
    wait_flag(kFiller, kDrainer, event_of(buffer));
  }

  AICORE void release(int32_t buffer) { set_flag(kDrainer, kFiller, event_of(buffer)); }

  // Clears every flag. One that stayed set would reach the next kernel on this core.
  AICORE void close() {
    for (int32_t buffer = 0; buffer < kCount; ++buffer) acquire();
  }

 private:
  AICORE static event_t event_of(int32_t buffer) { return static_cast<event_t>(kFirstEvent + buffer); }

  int32_t next_;
};

// ---- Within a pipe ----

// Even one pipe's instructions may overlap. This lets the earlier ones finish first.
template <pipe_t kPipe>
AICORE inline void finish_pipe() {
  pipe_barrier(kPipe);
}

// Issues a vector instruction whose result the next one may read.
#define ORDERED(instruction) \
  do {                       \
    instruction;             \
    finish_pipe<PIPE_V>();   \
  } while (false)

}  // namespace flashmask
