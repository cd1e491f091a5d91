// Elementary functions on vectors.
#pragma once

#include <limits>

#include "vector.h"

namespace flashmask {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNotANumber = std::numeric_limits<float>::quiet_NaN();
// Stands in for a maximum of -inf, from which -inf can't be subtracted.
constexpr float kLowest = std::numeric_limits<float>::lowest();

FLASHMASK_INLINE Floats magnitude(Floats x) { return Floats(Ints(x) & 0x7FFFFFFF); }

FLASHMASK_INLINE float sum_of_lanes(Floats x) {
  float sum = 0;
  FLASHMASK_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) sum += x[lane];
  return sum;
}

// e^x for x below 88, to a relative 2e-7. It is exactly 1 at 0 and exactly 0 below -87, and keeps NaN.
FLASHMASK_INLINE Floats exponential(Floats x) {
  constexpr float kLog2e = 1.44269504f;
  constexpr float kRounder = 0x1.8p23f + 127;  // Adding it leaves a biased exponent in the low bits.
  const Floats shifted = x * kLog2e + kRounder;
  const Floats f = x * kLog2e - (shifted - kRounder);
  // A minimax fit of (2^f - 1) / f on [-1/2, 1/2], grouped to keep the chain of dependent steps short.
  const Floats square = f * f, power = Floats(Words(shifted) << 23);
  const Floats fit =
      (0.24022242f * f + 0.693147f) + square * ((9.671513e-3f * f + 5.5507336e-2f) + 1.3264727e-3f * square);
  return Floats(Ints(power + power * f * fit) & ~(x < -87));
}

FLASHMASK_INLINE Floats hyperbolic_tangent(Floats x) {
  const Floats e = exponential(-2 * magnitude(x)), s = x * x;
  const Floats far = Floats(Ints((1 - e) / (1 + e)) | (Ints(x) & INT32_MIN));
  // Near 0 that quotient cancels, and a large soft cap would magnify the error.
  const Floats series = (((62.f / 2835 * s - 17.f / 315) * s + 2.f / 15) * s - 1.f / 3) * s * x + x;
  return select(s < 0.09f, series, far);
}

// The hash that backends/dropout.py defines, for one word or a vector of them.
template <class Word>
FLASHMASK_INLINE Word mix(Word x) {
  x = (x ^ x >> 16) * 0x21F0AAADu;
  x = (x ^ x >> 15) * 0x735A2D97u;
  return x ^ x >> 15;
}

}  // namespace flashmask
