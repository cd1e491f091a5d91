// Multiply-adds that never leave the registers: the most that a core can do with one instruction set.
#include "../../paddle_flashmask_npu/backends/cpu/native/vector.h"

using namespace flashmask;

// Returns the number of floating-point operations done. `result` keeps the compiler from skipping them.
extern "C" double spin(int64_t rounds, float factor, float* result) {
  constexpr int kChains = 12;
  Floats sums[kChains];
  for (int chain = 0; chain < kChains; ++chain) sums[chain] = splat(float(chain));
  for (int64_t round = 0; round < rounds; ++round) {
    FLASHMASK_UNROLL
    for (int chain = 0; chain < kChains; ++chain) sums[chain] = sums[chain] * factor + 1;
  }
  FLASHMASK_UNROLL
  for (int chain = 0; chain < kChains; ++chain) *result += sums[chain][0] + sums[chain][kLanes - 1];
  return 2.0 * kChains * kLanes * rounds;
}
