// The vector layer: all that differs between instruction sets. The rest is written on the compiler's vector types.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(FLASHMASK_AVX512) || defined(FLASHMASK_AVX2)
#include <immintrin.h>
#endif

#define FLASHMASK_INLINE inline __attribute__((always_inline))
#define FLASHMASK_UNROLL _Pragma("GCC unroll 16")

namespace flashmask {

// kTileRows[n] is the height of a register tile that is n vectors wide. A panel is kPanelVectors wide, and a
// product along the head dim is cut into strips of kStripVectors.
#if defined(FLASHMASK_AVX512)
constexpr int kLanes = 16, kPanelVectors = 3, kStripVectors = 4, kTileRows[] = {0, 8, 8, 8, 6};
#elif defined(FLASHMASK_AVX2)
constexpr int kLanes = 8, kPanelVectors = 3, kStripVectors = 2, kTileRows[] = {0, 8, 6, 4};
#elif defined(__aarch64__)
constexpr int kLanes = 4, kPanelVectors = 4, kStripVectors = 4, kTileRows[] = {0, 8, 8, 6, 4};
#else
constexpr int kLanes = 4, kPanelVectors = 2, kStripVectors = 2, kTileRows[] = {0, 8, 4};
#endif
constexpr int kPanel = kLanes * kPanelVectors, kStrip = kLanes * kStripVectors;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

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

FLASHMASK_INLINE Floats splat(float x) { return x - Floats{}; }
FLASHMASK_INLINE Ints splat(int32_t x) { return x - Ints{}; }
FLASHMASK_INLINE Words splat(uint32_t x) { return x - Words{}; }

// `condition` is the result of a comparison: all ones or all zeros in each lane.
template <class Vector>
FLASHMASK_INLINE Vector select(Ints condition, Vector yes, Vector no) {
  return Vector((condition & Ints(yes)) | (~condition & Ints(no)));
}

template <class Vector, class Function>
FLASHMASK_INLINE Vector each_lane(Function value_of) {
  Vector vector{};
  FLASHMASK_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) vector[lane] = value_of(lane);
  return vector;
}

// `larger` ignores a NaN in its first argument. `widen` and `narrow` go between 16-bit memory and 32-bit lanes.
#if defined(FLASHMASK_AVX512)

// The masked forms keep GCC 12 from warning about its own header.
constexpr uint16_t kAll = 0xFFFF;
FLASHMASK_INLINE Floats larger(Floats a, Floats b) { return _mm512_maskz_max_ps(kAll, a, b); }
FLASHMASK_INLINE Floats root(Floats x) { return _mm512_maskz_sqrt_ps(kAll, x); }
FLASHMASK_INLINE Floats to_floats(Ints x) { return _mm512_maskz_cvtepi32_ps(kAll, __m512i(x)); }
FLASHMASK_INLINE bool any(Ints x) { return _mm512_test_epi32_mask(__m512i(x), __m512i(x)) != 0; }
FLASHMASK_INLINE Words widen(const void* from) {
  return Words(_mm512_maskz_cvtepu16_epi32(kAll, load_as<__m256i>(from)));
}
FLASHMASK_INLINE void narrow(void* to, Words x) { store(to, _mm512_maskz_cvtepi32_epi16(kAll, __m512i(x))); }
FLASHMASK_INLINE Floats load_float16(const void* from) { return _mm512_maskz_cvtph_ps(kAll, load_as<__m256i>(from)); }
FLASHMASK_INLINE void store_float16(void* to, Floats x) { store(to, _mm512_maskz_cvtps_ph(kAll, x, 0)); }

#elif defined(FLASHMASK_AVX2)

FLASHMASK_INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
FLASHMASK_INLINE Floats root(Floats x) { return _mm256_sqrt_ps(x); }
FLASHMASK_INLINE Floats to_floats(Ints x) { return _mm256_cvtepi32_ps(__m256i(x)); }
FLASHMASK_INLINE bool any(Ints x) { return !_mm256_testz_si256(__m256i(x), __m256i(x)); }
FLASHMASK_INLINE Words widen(const void* from) { return Words(_mm256_cvtepu16_epi32(load_as<__m128i>(from))); }
FLASHMASK_INLINE void narrow(void* to, Words x) {
  store(to, _mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1)));
}
FLASHMASK_INLINE Floats load_float16(const void* from) { return _mm256_cvtph_ps(load_as<__m128i>(from)); }
FLASHMASK_INLINE void store_float16(void* to, Floats x) { store(to, _mm256_cvtps_ph(x, 0)); }

#else

FLASHMASK_INLINE Floats larger(Floats a, Floats b) { return select(a > b, a, b); }
FLASHMASK_INLINE Floats root(Floats x) {
  return each_lane<Floats>([&](int lane) { return std::sqrt(x[lane]); });
}
FLASHMASK_INLINE Floats to_floats(Ints x) {
  return each_lane<Floats>([&](int lane) { return float(x[lane]); });
}
FLASHMASK_INLINE bool any(Ints x) { return (x[0] | x[1] | x[2] | x[3]) != 0; }
FLASHMASK_INLINE Words widen(const void* from) {
  return each_lane<Words>([&](int lane) { return static_cast<const uint16_t*>(from)[lane]; });
}
FLASHMASK_INLINE void narrow(void* to, Words x) {
  for (int lane = 0; lane < kLanes; ++lane) static_cast<uint16_t*>(to)[lane] = uint16_t(x[lane]);
}

FLASHMASK_INLINE Floats load_float16(const void* from) {
  const Words bits = widen(from), size = bits & 0x7FFF;
  const Words normal = (size << 13) + (112u << 23), special = (size << 13) | 0x7F800000;
  const Words tiny = Words(to_floats(Ints(size)) * 0x1p-24f);
  return Floats(select(size < 0x400, tiny, select(size < 0x7C00, normal, special)) | (bits & 0x8000) << 16);
}

FLASHMASK_INLINE void store_float16(void* to, Floats x) {
  const Words size = Words(x) & 0x7FFFFFFF;
  const Words normal = (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  const Words tiny = Words(Floats(size) + 0.5f) - (126u << 23);  // The addition rounds to a multiple of 2^-24.
  const Words special = select(size > 0x7F800000, splat(0x7E00u), splat(0x7C00u));
  const Words finite = select(size < 113u << 23, tiny, normal);
  narrow(to, select(size < 143u << 23, finite, special) | (Words(x) >> 16 & 0x8000));
}

#endif

// The matrix product's cells; see operands.h. The build with two numbers in a cell serves bfloat16 calls alone.
#if defined(FLASHMASK_BF16)

constexpr int kPack = 2;
FLASHMASK_INLINE Floats multiply_add(float a, Floats b, Floats sums) {
  return _mm512_dpbf16_ps(sums, __m512bh(_mm512_set1_ps(a)), __m512bh(b));
}
FLASHMASK_INLINE void store_cells(float* to, Floats x) { store(to, _mm512_cvtneps_pbh(x)); }
FLASHMASK_INLINE Floats cells_of(Floats first, Floats last) {
  const Words interleaved = each_lane<Words>([](int lane) { return lane | (lane + kLanes) << 16; });
  return Floats(_mm512_permutexvar_epi16(__m512i(interleaved), __m512i(_mm512_cvtne2ps_pbh(last, first))));
}

#else

constexpr int kPack = 1;
FLASHMASK_INLINE Floats multiply_add(float a, Floats b, Floats sums) { return splat(a) * b + sums; }
FLASHMASK_INLINE void store_cells(float* to, Floats x) { store(to, x); }
FLASHMASK_INLINE Floats cells_of(Floats first, Floats) { return first; }

#endif

FLASHMASK_INLINE Floats load_bfloat16(const void* from) { return Floats(widen(from) << 16); }

FLASHMASK_INLINE void store_bfloat16(void* to, Floats x) {
  const Words to_even = (Words(x) + 0x7FFF + (Words(x) >> 16 & 1)) >> 16;
  narrow(to, select(x == x, to_even, splat(0x7FC0u)));
}

// Interleaves the first halves of two vectors, or from kFirst = kLanes / 2 their second halves.
template <int kFirst, int... kLane>
FLASHMASK_INLINE Floats zip(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(kFirst + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

FLASHMASK_INLINE void transpose_square(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  Floats rows[kLanes], zipped[kLanes];
  FLASHMASK_UNROLL
  for (int row = 0; row < kLanes; ++row) rows[row] = load(from + row * from_stride);
  FLASHMASK_UNROLL
  for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    FLASHMASK_UNROLL
    for (int row = 0; row < kLanes / 2; ++row) {
      zipped[2 * row] = zip<0>(rows[row], rows[row + kLanes / 2], lanes);
      zipped[2 * row + 1] = zip<kLanes / 2>(rows[row], rows[row + kLanes / 2], lanes);
    }
    FLASHMASK_UNROLL
    for (int row = 0; row < kLanes; ++row) rows[row] = zipped[row];
  }
  FLASHMASK_UNROLL
  for (int row = 0; row < kLanes; ++row) store(to + row * to_stride, rows[row]);
}

// Writes whole cache lines without first reading them, and without keeping them.
FLASHMASK_INLINE void stream_lines(char* to, const char* from, int bytes) {
#if defined(FLASHMASK_AVX512) || defined(FLASHMASK_AVX2)
  for (int at = 0; at < bytes; at += 32)
    _mm256_stream_ps(reinterpret_cast<float*>(to + at), load_as<__m256>(from + at));
#else
  std::memcpy(to, from, bytes);
#endif
}

// While it lives, this thread treats denormal numbers as zero: faint weights would cost x86 a trap each.
// Its end makes streamed lines visible to other threads.
class VectorScope {
#if defined(__x86_64__)
  const unsigned saved_ = __builtin_ia32_stmxcsr();

 public:
  VectorScope() { __builtin_ia32_ldmxcsr(saved_ | 0x8040); }
  ~VectorScope() { __builtin_ia32_ldmxcsr(saved_), __builtin_ia32_sfence(); }
#endif
};

}  // namespace flashmask
