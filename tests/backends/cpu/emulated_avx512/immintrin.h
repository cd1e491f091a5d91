// The few intrinsics that the AVX-512 builds use, lane by lane as Intel's guide defines them, so that their source
// runs on any processor. SIMDe 0.7 lacks the conversions among them.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

using __m256 = float __attribute__((vector_size(32)));
using __m256i = uint16_t __attribute__((vector_size(32)));
using __m512 = float __attribute__((vector_size(64)));
using __m512bh = uint16_t __attribute__((vector_size(64)));
using __m512i = int32_t __attribute__((vector_size(64)));

template <class Vector, class Lane>
Vector zero_masked(uint16_t mask, Lane lane) {
  Vector result{};
  for (int n = 0; n < 16; ++n) result[n] = mask >> n & 1 ? lane(n) : 0;
  return result;
}

inline __m512 _mm512_maskz_max_ps(uint16_t mask, __m512 a, __m512 b) {
  return zero_masked<__m512>(mask, [&](int n) { return a[n] > b[n] ? a[n] : b[n]; });
}
inline __m512 _mm512_maskz_sqrt_ps(uint16_t mask, __m512 a) {
  return zero_masked<__m512>(mask, [&](int n) { return std::sqrt(a[n]); });
}
inline __m512 _mm512_maskz_cvtepi32_ps(uint16_t mask, __m512i a) {
  return zero_masked<__m512>(mask, [&](int n) { return float(a[n]); });
}
inline __m512i _mm512_maskz_cvtepu16_epi32(uint16_t mask, __m256i a) {
  return zero_masked<__m512i>(mask, [&](int n) { return int32_t(a[n]); });
}
inline __m256i _mm512_maskz_cvtepi32_epi16(uint16_t mask, __m512i a) {
  return zero_masked<__m256i>(mask, [&](int n) { return uint16_t(a[n]); });
}
inline __m512 _mm512_maskz_cvtph_ps(uint16_t mask, __m256i a) {
  return zero_masked<__m512>(mask, [&](int n) { return float(__builtin_bit_cast(_Float16, uint16_t(a[n]))); });
}
inline __m256i _mm512_maskz_cvtps_ph(uint16_t mask, __m512 a, int rounding) {
  if (rounding != 0) std::abort();  // Only rounding to the nearest is emulated.
  return zero_masked<__m256i>(mask, [&](int n) { return __builtin_bit_cast(uint16_t, _Float16(a[n])); });
}
inline uint16_t _mm512_test_epi32_mask(__m512i a, __m512i b) {
  uint16_t mask = 0;
  for (int n = 0; n < 16; ++n) mask |= ((a[n] & b[n]) != 0) << n;
  return mask;
}
inline __m512 _mm512_set1_ps(float a) {
  return zero_masked<__m512>(0xFFFF, [&](int) { return a; });
}
inline __m512i _mm512_permutexvar_epi16(__m512i index, __m512i a) {
  __m512bh result{};
  for (int n = 0; n < 32; ++n) result[n] = __m512bh(a)[__m512bh(index)[n] % 32];
  return __m512i(result);
}

// These treat denormal numbers as zero, whatever the control register says.
inline float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.f, x) : x; }
inline __m256i _mm512_cvtneps_pbh(__m512 a) {
  return zero_masked<__m256i>(0xFFFF, [&](int n) {
    const uint32_t bits = __builtin_bit_cast(uint32_t, flushed(a[n]));
    return uint16_t(std::isnan(a[n]) ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
  });
}
inline __m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low) {
  const __m256i halves[] = {_mm512_cvtneps_pbh(low), _mm512_cvtneps_pbh(high)};
  return __builtin_bit_cast(__m512bh, halves);
}
inline __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  const auto number = [](uint32_t bits) { return flushed(__builtin_bit_cast(float, bits << 16)); };
  for (int n = 31; n >= 0; --n) sums[n / 2] = flushed(std::fma(number(a[n]), number(b[n]), flushed(sums[n / 2])));
  return sums;
}

inline void _mm256_stream_ps(float* to, __m256 a) {
  if (reinterpret_cast<uintptr_t>(to) % 32) std::abort();  // As the instruction faults.
  std::memcpy(to, &a, sizeof a);
}
