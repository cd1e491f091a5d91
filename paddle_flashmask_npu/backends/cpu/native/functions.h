// Elementary functions on vectors.
#pragma once

#include <limits>

#include "vector.h"

namespace flashmask {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNotANumber = std::numeric_limits<float>::quiet_NaN();
// Stands in for a maximum of -inf, from which -inf can't be subtracted.
constexpr float kLowest = std::numeric_limits<float>::lowest();

FLASHMASK_INLINE Floats absolute(Floats values) { return Floats(Ints(values) & INT32_MAX); }

FLASHMASK_INLINE float sum_of_lanes(Floats values) {
  float sum = 0;
  FLASHMASK_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) sum += values[lane];
  return sum;
}

// The vector whose lane j is the sum of the lanes of vectors[j]. Each round halves the vectors that are left.
FLASHMASK_INLINE Floats sums_of_lanes(Floats (&vectors)[kLanes]) {
  constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();
  FLASHMASK_UNROLL
  for (int round = 1; round <= __builtin_ctz(kLanes); ++round) {
    const int half = kLanes >> round;
    FLASHMASK_UNROLL
    for (int j = 0; j < half; ++j) {
      const Floats low_lanes = interleave<0>(vectors[j], vectors[j + half], kEachLane);
      const Floats high_lanes = interleave<kLanes / 2>(vectors[j], vectors[j + half], kEachLane);
      vectors[j] = low_lanes + high_lanes;
    }
  }
  return vectors[0];
}

// The dot product of two rows of `count` floats, each padded with zeros to whole vectors.
inline float dot_product(const float* first, const float* second, int count) {
  Floats products{};
  for (int at = 0; at < count; at += kLanes) products += load(first + at) * load(second + at);
  return sum_of_lanes(products);
}

// exp(input) for inputs below 88, to a relative 2e-7. It is exactly 1 at 0 and exactly 0 below -87, and keeps NaN.
//
// It is 2^(input * log2(e)), with that exponent split into an integer and a fraction: exp(2) = 2^2.89 = 2^3 * 2^-0.11.
FLASHMASK_INLINE Floats exponential(Floats input) {
  constexpr float kLog2e = 1.44269504f;
  // Adding this rounds to an integer, and leaves that integer plus float32's exponent bias in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Floats rounded = input * kLog2e + kRounder;
  const Floats fraction = input * kLog2e - (rounded - kRounder);
  const Floats square = fraction * fraction;
  const Floats power_of_two = Floats(Words(rounded) << 23);
  // A minimax fit of (2^fraction - 1) / fraction on [-1/2, 1/2], grouped to keep the chain of dependent steps short.
  const Floats low_terms = 0.24022242f * fraction + 0.693147f;
  const Floats high_terms = (9.671513e-3f * fraction + 5.5507336e-2f) + 1.3264727e-3f * square;
  const Floats fit = low_terms + square * high_terms;
  const Ints underflows = input < -87;
  return zero_unless(~underflows, power_of_two + power_of_two * fraction * fit);
}

FLASHMASK_INLINE Floats hyperbolic_tangent(Floats input) {
  const Floats decay = exponential(-2 * absolute(input));
  const Floats square = input * input;
  const Ints sign = Ints(input) & INT32_MIN;
  const Floats quotient = Floats(Ints((1 - decay) / (1 + decay)) | sign);
  // Near 0 that quotient cancels, and a large soft cap would magnify the error. Taylor's series serves there.
  const Floats higher_terms = ((62.f / 2835 * square - 17.f / 315) * square + 2.f / 15) * square - 1.f / 3;
  const Floats series = higher_terms * square * input + input;
  return select(square < 0.09f, series, quotient);
}

// The integer hash from which dropout.py makes its pattern, for one 32-bit word or a vector of them.
template <class Word>
FLASHMASK_INLINE Word mix(Word word) {
  word = (word ^ (word >> 16)) * 0x21F0AAADu;
  word = (word ^ (word >> 15)) * 0x735A2D97u;
  return word ^ (word >> 15);
}

}  // namespace flashmask
