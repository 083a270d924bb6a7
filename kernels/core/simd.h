// The vector type and the few operations that differ between instruction sets. Every kernel is written once over
// these, and the whole module is compiled once for each instruction set.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace edge_tta {

using Index = int64_t;

#if defined(__AVX512F__)
constexpr Index kLanes = 16;
#elif defined(__AVX2__)
constexpr Index kLanes = 8;
#else
constexpr Index kLanes = 4;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr Index kRegisters = 32;
#else
constexpr Index kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));
// Whole registers of narrower lanes.
using SignedPairs = int16_t __attribute__((vector_size(4 * kLanes)));
using Pairs = uint16_t __attribute__((vector_size(4 * kLanes)));
using Quads = uint8_t __attribute__((vector_size(4 * kLanes)));

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

template <class To, class From>
INLINE To convert(From v) {
  return __builtin_convertvector(v, To);
}

// Reads the first `n` lanes, and leaves the rest zero.
template <class V = Vec, class T>
INLINE V load(const T* from, Index n = kLanes) {
  V v{};
  if (n >= kLanes) {
    std::memcpy(&v, from, sizeof v);
    return v;
  }
#if defined(__AVX512F__)
  const __mmask16 lanes = (1u << n) - 1;
  if constexpr (sizeof v == 64) return (V)_mm512_maskz_loadu_epi32(lanes, from);
  if constexpr (sizeof v == 32) return (V)_mm256_maskz_loadu_epi16(lanes, from);
  if constexpr (sizeof v == 16) return (V)_mm_maskz_loadu_epi8(lanes, from);
#else
  V partial{};
  std::memcpy(&partial, from, n * (sizeof v / kLanes));
  return partial;
#endif
}

template <class V, class T>
INLINE void store(T* to, V v, Index n = kLanes) {
  if (n >= kLanes) {
    std::memcpy(to, &v, sizeof v);
    return;
  }
#if defined(__AVX512F__)
  const __mmask16 lanes = (1u << n) - 1;
  if constexpr (sizeof v == 64) _mm512_mask_storeu_epi32(to, lanes, (__m512i)v);
  if constexpr (sizeof v == 32) _mm256_mask_storeu_epi16(to, lanes, (__m256i)v);
  if constexpr (sizeof v == 16) _mm_mask_storeu_epi8(to, lanes, (__m128i)v);
#else
  const V partial = v;
  std::memcpy(to, &partial, n * (sizeof v / kLanes));
#endif
}

// Four floats from each of `kLanes / 4` places, side by side.
INLINE Vec load_fours(const float* const* places, Index offset) {
#if defined(__AVX2__)
  const auto eight = [&](int i) { return _mm256_loadu2_m128(places[i + 1] + offset, places[i] + offset); };
#endif
#if defined(__AVX512F__)
  return _mm512_insertf32x8(_mm512_castps256_ps512(eight(0)), eight(2), 1);
#elif defined(__AVX2__)
  return eight(0);
#else
  return load(places[0] + offset);
#endif
}

// Compilers turn direct conversions between 8 and 32 bits into scalar code, so these spell them out.
INLINE Ints widen(Bytes v) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepu8_epi32((__m128i)v);
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)v));
#elif defined(__aarch64__)
  return (Ints)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8((uint32_t)v))));
#else
  return convert<Ints>(convert<Shorts>(v));
#endif
}
// Lanes must already lie in [0, 255].
INLINE Bytes narrow(Ints v) {
#if defined(__AVX512F__)
  return (Bytes)_mm512_cvtepi32_epi8((__m512i)v);
#elif defined(__AVX2__)
  const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
  return (Bytes)_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves));
#elif defined(__aarch64__)
  const uint16x4_t halves = vmovn_u32((uint32x4_t)v);
  return (Bytes)vget_lane_u32((uint32x2_t)vmovn_u16(vcombine_u16(halves, halves)), 0);
#else
  return convert<Bytes>(convert<Shorts>(v));
#endif
}

// Four vectors of such lanes, end to end.
INLINE Quads narrow(Ints a, Ints b, Ints c, Ints d) {
#if defined(__AVX512F__)
  const __m512i low = _mm512_packs_epi32((__m512i)a, (__m512i)b), high = _mm512_packs_epi32((__m512i)c, (__m512i)d);
  const Ints order{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return (Quads)_mm512_permutexvar_epi32((__m512i)order, _mm512_packus_epi16(low, high));
#elif defined(__AVX2__)
  const __m256i low = _mm256_packs_epi32((__m256i)a, (__m256i)b), high = _mm256_packs_epi32((__m256i)c, (__m256i)d);
  return (Quads)_mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high), (__m256i)Ints{0, 4, 1, 5, 2, 6, 3, 7});
#elif defined(__x86_64__)
  return (Quads)_mm_packus_epi16(_mm_packs_epi32((__m128i)a, (__m128i)b), _mm_packs_epi32((__m128i)c, (__m128i)d));
#elif defined(__aarch64__)
  const uint16x8_t low = vuzp1q_u16((uint16x8_t)a, (uint16x8_t)b), high = vuzp1q_u16((uint16x8_t)c, (uint16x8_t)d);
  return (Quads)vuzp1q_u8((uint8x16_t)low, (uint8x16_t)high);
#else
  return (Quads)Words{(uint32_t)narrow(a), (uint32_t)narrow(b), (uint32_t)narrow(c), (uint32_t)narrow(d)};
#endif
}

INLINE Ints nearest(Vec v) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtps_epi32(v);
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtps_epi32(v);
#elif defined(__aarch64__)
  return vcvtnq_s32_f32(v);
#else
  return (Ints)((Words)(v + 12582912.f) - 0x4b400000);  // adding 1.5 * 2^23 leaves the integer in the low bits
#endif
}

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec vabs(Vec v) { return (Vec)((Ints)v & 0x7fffffff); }

INLINE Vec vsqrt(Vec v) {
  UNROLL
  for (int lane = 0; lane < kLanes; ++lane) v[lane] = __builtin_sqrtf(v[lane]);  // compilers make this one instruction
  return v;
}

template <class V>
INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

// Both give `b` when either is NaN.
INLINE Vec vmax(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}
INLINE Vec vmin(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_min_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

// NaN stays NaN. On Arm that lets each bound take one instruction, where `vmax` and `vmin` take two.
INLINE Vec clamp(Vec v, float low, float high) {
#if defined(__aarch64__)
  return vminq_f32(vmaxq_f32(v, splat(low)), splat(high));
#else
  return vmin(splat(high), vmax(splat(low), v));
#endif
}

constexpr auto kLaneOrder = std::make_index_sequence<kLanes>{};
template <size_t... I>
INLINE Ints lane_numbers(std::index_sequence<I...>) {
  return Ints{I...};
}
INLINE Ints lane_numbers() { return lane_numbers(kLaneOrder); }

// Keeps the first `n` lanes of `v`.
INLINE Vec first_lanes(Vec v, Index n, Vec rest = Vec{}) {
  return n >= kLanes ? v : lane_numbers() < int32_t(n) ? v : rest;
}

#if defined(__clang__)
#define SHUFFLE(Mask, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(Mask, a, b, ...) __builtin_shuffle(a, b, Mask{__VA_ARGS__})
#endif

// bfloat16 is the upper half of a float32.
template <size_t... I>
INLINE Vec from_bf16(Shorts v, std::index_sequence<I...>) {
#if defined(__AVX512F__)
  return (Vec)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, (__m512i)Words{I << 16 ...},
                                             _mm512_castsi256_si512((__m256i)v));
#elif defined(__AVX2__)
  const Words order{(I * 0x02020000 + 0x01008080)...};
  return (Vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)v), (__m256i)order);
#elif defined(__aarch64__)
  return (Vec)vshll_n_u16((uint16x4_t)v, 16);
#else
  return (Vec)(convert<Words>(v) << 16);
#endif
}
template <size_t... I>
INLINE Shorts to_bf16(Vec v, std::index_sequence<I...>) {
#if defined(__AVX512F__)
  const Pairs order{(2 * I + 1)...};
  return (Shorts)_mm512_castsi512_si256(_mm512_permutexvar_epi16((__m512i)order, (__m512i)((Words)v + 0x8000)));
#elif defined(__AVX2__)
  const Words order{(I % 2 * 0x08080808 + 0x07060302)...};
  const __m256i halves = _mm256_shuffle_epi8((__m256i)((Words)v + 0x8000), (__m256i)order);
  return (Shorts)_mm256_castsi256_si128(_mm256_permute4x64_epi64(halves, 8));
#elif defined(__aarch64__)
  return (Shorts)vaddhn_u32((uint32x4_t)v, vdupq_n_u32(0x8000));
#else
  return convert<Shorts>(((Words)v + 0x8000) >> 16);
#endif
}

// Two vectors, end to end. On AVX2 that takes half of the slow shuffles across a register.
INLINE void store_bf16(uint16_t* to, Vec a, Vec b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const auto upper = [](Vec v) { return (__m256i)(((Words)v + 0x8000) >> 16); };
  store(to, _mm256_permute4x64_epi64(_mm256_packus_epi32(upper(a), upper(b)), 0xd8));
#else
  store(to, to_bf16(a, kLaneOrder)), store(to + kLanes, to_bf16(b, kLaneOrder));
#endif
}

// 1 / v, to 11 bits or more.
INLINE Vec coarse_reciprocal(Vec v) {
#if defined(__AVX512F__)
  return _mm512_rcp14_ps(v);
#elif defined(__AVX2__)
  return _mm256_rcp_ps(v);
#elif defined(__aarch64__)
  const Vec estimate = vrecpeq_f32(v);
  return estimate * (Vec)vrecpsq_f32(v, estimate);
#else
  return 1.f / v;
#endif
}

// Interleaves the lower (0) or upper (1) halves of two vectors.
template <int kHalf, size_t... I>
INLINE Vec zip(Vec a, Vec b, std::index_sequence<I...>) {
  return SHUFFLE(Ints, a, b, (I / 2 + I % 2 * kLanes + kHalf * kLanes / 2)...);
}

INLINE void transpose(Vec (&rows)[kLanes]) {
  UNROLL
  for (Index round = 1; round < kLanes; round *= 2) {
    Vec next[kLanes];
    UNROLL
    for (Index i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2], kLaneOrder);
      next[2 * i + 1] = zip<1>(rows[i], rows[i + kLanes / 2], kLaneOrder);
    }
    UNROLL
    for (Index i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

template <size_t kDistance, size_t... I>
INLINE Words swap_lanes(Words v, std::index_sequence<I...>) {
  return SHUFFLE(Words, v, v, (I ^ kDistance)...);
}

// Leaves the combination of all the 32-bit lanes in each of them.
template <size_t kDistance = kLanes / 2, class V, class F>
INLINE V fold_lanes(V v, F combine) {
  v = combine(v, (V)swap_lanes<kDistance>((Words)v, kLaneOrder));
  if constexpr (kDistance > 1) return fold_lanes<kDistance / 2>(v, combine);
  return v;
}
INLINE float sum_lanes(Vec v) {
  return fold_lanes(v, [](Vec a, Vec b) { return a + b; })[0];
}
INLINE float max_lanes(Vec v) {
  return fold_lanes(v, [](Vec a, Vec b) { return vmax(a, b); })[0];
}

// One bit for each lane in which a > b.
INLINE uint32_t greater_bits(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)(a > b));
#elif defined(__x86_64__)
  return _mm_movemask_ps((__m128)(a > b));
#elif defined(__aarch64__)
  return vaddvq_s32((a > b) & Ints{1, 2, 4, 8});
#else
  const Ints bits = (a > b) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

constexpr uint32_t kAllLanes = (1u << kLanes) - 1;

INLINE Vec select_bits(uint32_t bits, Vec set, Vec clear) {
#if defined(__AVX512F__)
  return _mm512_mask_blend_ps(bits, clear, set);
#else
  return (int32_t(bits & kAllLanes) & ((Ints{} + 1) << lane_numbers())) != 0 ? set : clear;
#endif
}

// `compress` moves the lanes whose bits are set to the front; `expand` puts them back, among zeros.
#if defined(__AVX512F__)
INLINE Vec compress(Vec v, uint32_t bits) { return _mm512_maskz_compress_ps(bits, v); }
INLINE Vec expand(Vec v, uint32_t bits) { return _mm512_maskz_expand_ps(bits, v); }
#else
constexpr auto permutations(bool to_front) {
  std::array<std::array<int32_t, kLanes>, 1 << kLanes> table{};
  for (int bits = 0; bits < 1 << kLanes; ++bits) {
    for (int lane = 0, kept = 0; lane < kLanes; ++lane) {
      if (!(bits >> lane & 1)) continue;
      table[bits][to_front ? kept : lane] = to_front ? lane : kept;
      ++kept;
    }
  }
  return table;
}
template <bool kToFront>
INLINE Vec permute(Vec v, uint32_t bits) {
  static constexpr auto table = permutations(kToFront);
  const Ints order = load<Ints>(table[bits].data());
#if defined(__AVX2__)
  return _mm256_permutevar8x32_ps(v, (__m256i)order);
#elif defined(__aarch64__)
  return (Vec)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)(order * 0x04040404 + 0x03020100));
#else
  return Vec{v[order[0]], v[order[1]], v[order[2]], v[order[3]]};
#endif
}
INLINE Vec compress(Vec v, uint32_t bits) { return permute<true>(v, bits); }
INLINE Vec expand(Vec v, uint32_t bits) { return select_bits(bits, permute<false>(v, bits), Vec{}); }
#endif

}  // namespace edge_tta
