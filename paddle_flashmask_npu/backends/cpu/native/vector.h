// The vector layer: all that differs between instruction sets. The rest is written on the compiler's vector types,
// on which arithmetic works lane by lane, and a comparison gives all ones (true) or all zeros (false) in each lane.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#include "range.h"

#if defined(FLASHMASK_AVX512) || defined(FLASHMASK_AVX2)
#include <immintrin.h>
#endif

#define FLASHMASK_INLINE inline __attribute__((always_inline))
#define FLASHMASK_UNROLL _Pragma("GCC unroll 16")

namespace flashmask {

// ---- Sizes ----
//
// kLanes                  floats in a vector
// kPanelVectors           vectors across a panel
// kStripVectors           vectors across a strip: a piece of the head dim, for a product whose lanes run along it
// kRegisterRows[width]    rows of a product's result that fit in the registers, if it is `width` vectors wide
#if defined(FLASHMASK_AVX512)
constexpr int kLanes = 16;
constexpr int kPanelVectors = 3;
constexpr int kStripVectors = 4;
constexpr int kRegisterRows[] = {0, 8, 8, 8, 6};
#elif defined(FLASHMASK_AVX2)
constexpr int kLanes = 8;
constexpr int kPanelVectors = 3;
constexpr int kStripVectors = 2;
constexpr int kRegisterRows[] = {0, 8, 6, 4};
#elif defined(__aarch64__)
constexpr int kLanes = 4;
constexpr int kPanelVectors = 4;
constexpr int kStripVectors = 4;
constexpr int kRegisterRows[] = {0, 8, 8, 6, 4};
#else
constexpr int kLanes = 4;
constexpr int kPanelVectors = 2;
constexpr int kStripVectors = 2;
constexpr int kRegisterRows[] = {0, 8, 4};
#endif
constexpr int kPanel = kLanes * kPanelVectors;
constexpr int kStrip = kLanes * kStripVectors;

// The number of vectors that hold `count` numbers.
constexpr int vectors_for(int64_t count) { return int(ceil_div(count, kLanes)); }

// ---- What is the same everywhere ----

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
// A cast between these types, such as Ints(floats), keeps the bits. to_floats converts the values.

// Loads and stores need no alignment.
template <class Vector>
FLASHMASK_INLINE Vector load_as(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}
FLASHMASK_INLINE Floats load(const float* from) { return load_as<Floats>(from); }
FLASHMASK_INLINE Ints load(const int32_t* from) { return load_as<Ints>(from); }
FLASHMASK_INLINE Words load(const uint32_t* from) { return load_as<Words>(from); }

template <class Vector>
FLASHMASK_INLINE void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// Puts one number in every lane. Subtracting zero, unlike adding it, keeps -0 and so compiles to no arithmetic.
FLASHMASK_INLINE Floats splat(float number) { return number - Floats{}; }
FLASHMASK_INLINE Ints splat(int32_t number) { return number - Ints{}; }
FLASHMASK_INLINE Words splat(uint32_t number) { return number - Words{}; }

// `condition ? if_true : if_false` in each lane, where `condition` is the result of a comparison.
template <class Vector>
FLASHMASK_INLINE Vector select(Ints condition, Vector if_true, Vector if_false) {
  return Vector((condition & Ints(if_true)) | (~condition & Ints(if_false)));
}

// `condition ? values : 0` in each lane. Unlike a multiplication by 0, it also clears inf and NaN.
FLASHMASK_INLINE Floats zero_unless(Ints condition, Floats values) { return Floats(Ints(values) & condition); }

// The vector {value_of(0), value_of(1), ...}.
template <class Vector, class Function>
FLASHMASK_INLINE Vector from_lanes(Function value_of) {
  Vector vector{};
  FLASHMASK_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) vector[lane] = value_of(lane);
  return vector;
}

// ---- What each instruction set does in its own way ----
//
// maximum                         the larger in each lane; it ignores a NaN in its first argument
// square_root, to_floats          in each lane
// any                             whether some lane is not zero
// load_16_bits, store_16_bits     between 16-bit memory and the low halves of 32-bit lanes
// load_float16, store_float16     between float16 memory and float32 lanes, rounding to the nearest even
#if defined(FLASHMASK_AVX512)

// The masked forms keep GCC 12 from warning about its own header.
constexpr uint16_t kAllLanes = 0xFFFF;
FLASHMASK_INLINE Floats maximum(Floats first, Floats second) { return _mm512_maskz_max_ps(kAllLanes, first, second); }
FLASHMASK_INLINE Floats square_root(Floats values) { return _mm512_maskz_sqrt_ps(kAllLanes, values); }
FLASHMASK_INLINE Floats to_floats(Ints values) { return _mm512_maskz_cvtepi32_ps(kAllLanes, __m512i(values)); }
FLASHMASK_INLINE bool any(Ints values) { return _mm512_test_epi32_mask(__m512i(values), __m512i(values)) != 0; }
FLASHMASK_INLINE Words load_16_bits(const void* from) {
  return Words(_mm512_maskz_cvtepu16_epi32(kAllLanes, load_as<__m256i>(from)));
}
FLASHMASK_INLINE void store_16_bits(void* to, Words values) {
  store(to, _mm512_maskz_cvtepi32_epi16(kAllLanes, __m512i(values)));
}
FLASHMASK_INLINE Floats load_float16(const void* from) {
  return _mm512_maskz_cvtph_ps(kAllLanes, load_as<__m256i>(from));
}
FLASHMASK_INLINE void store_float16(void* to, Floats values) { store(to, _mm512_maskz_cvtps_ph(kAllLanes, values, 0)); }

#elif defined(FLASHMASK_AVX2)

FLASHMASK_INLINE Floats maximum(Floats first, Floats second) { return _mm256_max_ps(first, second); }
FLASHMASK_INLINE Floats square_root(Floats values) { return _mm256_sqrt_ps(values); }
FLASHMASK_INLINE Floats to_floats(Ints values) { return _mm256_cvtepi32_ps(__m256i(values)); }
FLASHMASK_INLINE bool any(Ints values) { return !_mm256_testz_si256(__m256i(values), __m256i(values)); }
FLASHMASK_INLINE Words load_16_bits(const void* from) { return Words(_mm256_cvtepu16_epi32(load_as<__m128i>(from))); }
FLASHMASK_INLINE void store_16_bits(void* to, Words values) {
  const __m128i low_lanes = _mm256_castsi256_si128(__m256i(values));
  const __m128i high_lanes = _mm256_extracti128_si256(__m256i(values), 1);
  store(to, _mm_packus_epi32(low_lanes, high_lanes));
}
FLASHMASK_INLINE Floats load_float16(const void* from) { return _mm256_cvtph_ps(load_as<__m128i>(from)); }
FLASHMASK_INLINE void store_float16(void* to, Floats values) { store(to, _mm256_cvtps_ph(values, 0)); }

#else  // NEON and the plain build: four lanes, and no intrinsics.

FLASHMASK_INLINE Floats maximum(Floats first, Floats second) { return select(first > second, first, second); }
FLASHMASK_INLINE Floats square_root(Floats values) {
  return from_lanes<Floats>([&](int lane) { return std::sqrt(values[lane]); });
}
FLASHMASK_INLINE Floats to_floats(Ints values) {
  return from_lanes<Floats>([&](int lane) { return float(values[lane]); });
}
FLASHMASK_INLINE bool any(Ints values) { return (values[0] | values[1] | values[2] | values[3]) != 0; }
FLASHMASK_INLINE Words load_16_bits(const void* from) {
  return from_lanes<Words>([&](int lane) { return static_cast<const uint16_t*>(from)[lane]; });
}
FLASHMASK_INLINE void store_16_bits(void* to, Words values) {
  for (int lane = 0; lane < kLanes; ++lane) static_cast<uint16_t*>(to)[lane] = uint16_t(values[lane]);
}

// float16 has 5 bits of exponent, biased by 15, and 10 of fraction. float32 has 8, biased by 127, and 23.
constexpr int kExtraFractionBits = 23 - 10;
constexpr uint32_t kExtraBias = (127u - 15) << 23;
constexpr uint32_t kFloat16Infinity = 0x7C00;
constexpr uint32_t kFloat32Infinity = 0x7F800000;

// The bits of the float32 number 2^exponent.
constexpr uint32_t bits_of_power(int exponent) { return uint32_t(127 + exponent) << 23; }

FLASHMASK_INLINE Floats load_float16(const void* from) {
  constexpr uint32_t kSmallestNormal = 0x400;
  const Words bits = load_16_bits(from);
  const Words sign = (bits & 0x8000) << 16;
  const Words size = bits & 0x7FFF;
  const Words if_denormal = Words(to_floats(Ints(size)) * 0x1p-24f);
  const Words if_normal = (size << kExtraFractionBits) + kExtraBias;
  const Words if_not_finite = (size << kExtraFractionBits) | kFloat32Infinity;
  const Words unless_denormal = select(size < kFloat16Infinity, if_normal, if_not_finite);
  return Floats(select(size < kSmallestNormal, if_denormal, unless_denormal) | sign);
}

FLASHMASK_INLINE void store_float16(void* to, Floats values) {
  constexpr uint32_t kFloat16NotANumber = 0x7E00;
  const Words sign = Words(values) >> 16 & 0x8000;
  const Words size = Words(values) & 0x7FFFFFFF;
  // Adding 0.5 rounds to a multiple of 2^-24, which is a denormal float16's step.
  const Words if_denormal = Words(Floats(size) + 0.5f) - bits_of_power(-1);
  // Just under half a step, or exactly half if the last kept bit is odd, rounds to the nearest even.
  const Words rounding = 0xFFF + (size >> kExtraFractionBits & 1);
  const Words if_normal = (size - kExtraBias + rounding) >> kExtraFractionBits;
  const Words if_in_range = select(size < bits_of_power(-14), if_denormal, if_normal);
  const Words if_out_of_range = select(size > kFloat32Infinity, splat(kFloat16NotANumber), splat(kFloat16Infinity));
  store_16_bits(to, select(size < bits_of_power(16), if_in_range, if_out_of_range) | sign);
}

#endif

// ---- Packs: the 32-bit units that the matrix product reads ----
//
// kPack           numbers in a pack. The build with two serves bfloat16 calls alone.
// multiply_add    sums + the dot product of one pack with the pack in each lane
// store_packs     stores a vector's numbers as packs of neighbours: (0, 1), (2, 3), ...
// make_packs      in each lane, the pack of that lane of `first` and that lane of `second`
#if defined(FLASHMASK_BF16)

constexpr int kPack = 2;
FLASHMASK_INLINE Floats multiply_add(float pack, Floats packs, Floats sums) {
  return _mm512_dpbf16_ps(sums, __m512bh(_mm512_set1_ps(pack)), __m512bh(packs));
}
FLASHMASK_INLINE void store_packs(float* to, Floats values) { store(to, _mm512_cvtneps_pbh(values)); }
FLASHMASK_INLINE Floats make_packs(Floats first, Floats second) {
  const __m512i end_to_end = __m512i(_mm512_cvtne2ps_pbh(second, first));
  const Words interleaving = from_lanes<Words>([](int lane) { return lane | (lane + kLanes) << 16; });
  return Floats(_mm512_permutexvar_epi16(__m512i(interleaving), end_to_end));
}

#else

constexpr int kPack = 1;
FLASHMASK_INLINE Floats multiply_add(float pack, Floats packs, Floats sums) { return splat(pack) * packs + sums; }
FLASHMASK_INLINE void store_packs(float* to, Floats values) { store(to, values); }
FLASHMASK_INLINE Floats make_packs(Floats first, Floats /* second */) { return first; }

#endif

// ---- bfloat16, which is the high half of a float32 ----

FLASHMASK_INLINE Floats load_bfloat16(const void* from) { return Floats(load_16_bits(from) << 16); }

FLASHMASK_INLINE void store_bfloat16(void* to, Floats values) {
  constexpr uint32_t kBFloat16NotANumber = 0x7FC0;
  // Just under half a step, or exactly half if the last kept bit is odd, rounds to the nearest even.
  const Words rounded = (Words(values) + 0x7FFF + (Words(values) >> 16 & 1)) >> 16;
  const Ints is_a_number = values == values;
  store_16_bits(to, select(is_a_number, rounded, splat(kBFloat16NotANumber)));
}

// ---- Moving data ----

// Interleaves half of each of two vectors, from lane kFrom on.
// With four lanes, abcd and ABCD give aAbB from lane 0, and cCdD from lane 2.
template <int kFrom, int... kLane>
FLASHMASK_INLINE Floats interleave(Floats first, Floats second, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(first, second, (kFrom + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(first, second, Ints{(kFrom + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

// Transposes kLanes x kLanes floats in the registers. Each round interleaves the top half of the rows with the bottom
// half, and log2(kLanes) rounds make a transposition:
//
//   abcd      aibj      aeim
//   efgh  ->  ckdl  ->  bfjn
//   ijkl      emfn      cgko
//   mnop      gohp      dhlp
FLASHMASK_INLINE void transpose_square(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();
  constexpr int kHalf = kLanes / 2;
  Floats rows[kLanes];
  Floats interleaved[kLanes];
  FLASHMASK_UNROLL
  for (int row = 0; row < kLanes; ++row) rows[row] = load(from + row * from_stride);
  FLASHMASK_UNROLL
  for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    FLASHMASK_UNROLL
    for (int row = 0; row < kHalf; ++row) {
      interleaved[2 * row] = interleave<0>(rows[row], rows[row + kHalf], kEachLane);
      interleaved[2 * row + 1] = interleave<kHalf>(rows[row], rows[row + kHalf], kEachLane);
    }
    FLASHMASK_UNROLL
    for (int row = 0; row < kLanes; ++row) rows[row] = interleaved[row];
  }
  FLASHMASK_UNROLL
  for (int row = 0; row < kLanes; ++row) store(to + row * to_stride, rows[row]);
}

// Copies whole, aligned cache lines without first reading the destination, and without keeping it in the caches.
FLASHMASK_INLINE void copy_past_caches(char* to, const char* from, int bytes) {
#if defined(FLASHMASK_AVX512) || defined(FLASHMASK_AVX2)
  for (int at = 0; at < bytes; at += int(sizeof(__m256))) {
    _mm256_stream_ps(reinterpret_cast<float*>(to + at), load_as<__m256>(from + at));
  }
#else
  std::memcpy(to, from, bytes);
#endif
}

// While it lives, this thread treats denormal numbers as zero: faint weights would cost x86 a trap each.
// Its end also makes what copy_past_caches wrote visible to other threads.
class VectorScope {
#if defined(__x86_64__)
 public:
  VectorScope() { __builtin_ia32_ldmxcsr(saved_control_ | kFlushResults | kFlushOperands); }
  ~VectorScope() {
    __builtin_ia32_ldmxcsr(saved_control_);
    __builtin_ia32_sfence();
  }

 private:
  static constexpr unsigned kFlushResults = 0x8000;
  static constexpr unsigned kFlushOperands = 0x40;
  const unsigned saved_control_ = __builtin_ia32_stmxcsr();
#endif
};

}  // namespace flashmask
