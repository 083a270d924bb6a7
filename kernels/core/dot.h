// Products of integers, in the instructions that each processor has for them.
#pragma once

#include <cmath>

#include "core/simd.h"

namespace edge_tta {

// The first operand of `dot4` and `dot2`: the same four bytes in every lane, or on Arm in the first.
INLINE Ints broadcast_word(const float* word) {
#if defined(__aarch64__)
  Ints first;
  asm("ldr %s0, %1" : "=w"(first) : "m"(*reinterpret_cast<const char (*)[4]>(word)));
  return first;
#else
  int32_t bytes;
  std::memcpy(&bytes, word, 4);
  return bytes - Ints{};
#endif
}

// Their second operand. Without dot products, Arm wants the first halves of all four words before the second halves.
INLINE Ints arrange_words(Ints w) {
#if defined(__aarch64__) && !defined(__ARM_FEATURE_DOTPROD)
  return (Ints)SHUFFLE(Pairs, (Pairs)w, (Pairs)w, 0, 2, 4, 6, 1, 3, 5, 7);
#else
  return w;
#endif
}

// `dot4` adds, in each lane, the products of four quantised activations and four signed 8-bit weights. Activations
// take the levels 0 to kTopLevel and are stored XOR kLevelSign, which makes them signed where the instruction wants it.
#if defined(__AVX512VNNI__)
constexpr int kTopLevel = 255, kLevelSign = 0;
INLINE Ints dot4(Ints sum, Ints a, Ints w) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(w));  // GCC spills accumulators around the intrinsic
  return sum;
}
#elif defined(__AVXVNNI__)
constexpr int kTopLevel = 255, kLevelSign = 0;
INLINE Ints dot4(Ints sum, Ints a, Ints w) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(w));
  return sum;
}
#elif defined(__AVX2__)
// Pairs of products are summed in 16 bits, which saturate at 255 * 127 * 2 but not at 127 * 127 * 2.
constexpr int kTopLevel = 127, kLevelSign = 0;
INLINE Ints dot4(Ints sum, Ints a, Ints w) {
  return sum + (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)a, (__m256i)w), _mm256_set1_epi16(1));
}
#elif defined(__x86_64__)
constexpr int kTopLevel = 255, kLevelSign = 0;
INLINE Ints dot4(Ints sum, Ints a, Ints w) {
  const __m128i even = _mm_srai_epi16(_mm_slli_epi16((__m128i)w, 8), 8), odd = _mm_srai_epi16((__m128i)w, 8);
  return sum + (Ints)_mm_madd_epi16((__m128i)(a & 0x00ff00ff), even) +
         (Ints)_mm_madd_epi16(_mm_srli_epi16((__m128i)a, 8), odd);
}
#else
constexpr int kTopLevel = 255, kLevelSign = 0x80;
INLINE Ints dot4(Ints sum, Ints a, Ints w) {
#if defined(__ARM_FEATURE_DOTPROD)
  return vdotq_laneq_s32(sum, (int8x16_t)w, (int8x16_t)a, 0);
#elif defined(__aarch64__)
  // Weights are never -128, so a pair of products fits in 16 bits.
  const int8x16_t halves = (int8x16_t)SHUFFLE(Pairs, (Pairs)a, (Pairs)a, 0, 0, 0, 0, 1, 1, 1, 1);
  int16x8_t pairs;  // spelt out, since a tile has no register to spare
  asm("smull %1.8h, %2.8b, %3.8b\n\tsmlal2 %1.8h, %2.16b, %3.16b\n\tsadalp %0.4s, %1.8h"
      : "+w"(sum), "=&w"(pairs)
      : "w"(halves), "w"(w));
  return sum;
#else
  for (int shift = 0; shift < 32; shift += 8)
    sum += ((Ints)((Words)a << shift) >> 24) * ((Ints)((Words)w << shift) >> 24);
  return sum;
#endif
}
#endif

// `dot8` is two `dot4`s. AVX2 can sum both in 16 bits and widen once, for weights that pass `fits_dot8`.
#if defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
constexpr bool kHasDot8 = true;
INLINE Ints dot8(Ints sum, Ints a, Ints w, Ints b, Ints x) {
  static constexpr Ints kOnes = 0x10001 - Ints{};
  Ints first, second;  // spelt out, since a tile has no register to spare
  asm("vpmaddubsw %4, %3, %1\n\tvpmaddubsw %6, %5, %2\n\tvpaddw %2, %1, %1\n\tvpmaddwd %7, %1, %1\n\tvpaddd %1, %0, %0"
      : "+x"(sum), "=&x"(first), "=&x"(second)
      : "x"(a), "x"(w), "x"(b), "x"(x), "m"(kOnes));
  return sum;
}
// Of the four weights that meet in a 16-bit sum, those of one sign may add up to 32767 / kTopLevel.
INLINE bool fits_dot8(Ints w, Ints x) {
  const __m256i ones = _mm256_set1_epi8(1);
  const auto signed_sum = [&](Ints v) { return (SignedPairs)_mm256_maddubs_epi16(ones, (__m256i)v); };
  const auto size = [&](Ints v) { return (SignedPairs)_mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)v), ones); };
  const SignedPairs twice = size(w) + size(x) + (SignedPairs)_mm256_abs_epi16((__m256i)(signed_sum(w) + signed_sum(x)));
  return _mm256_movemask_epi8((__m256i)(twice > 2 * (32767 / kTopLevel))) == 0;
}
#else
constexpr bool kHasDot8 = false;
INLINE Ints dot8(Ints sum, Ints a, Ints w, Ints b, Ints x) { return dot4(dot4(sum, a, w), b, x); }
INLINE bool fits_dot8(Ints, Ints) { return true; }
#endif

// About how many products `dot2` takes in a given time, for each that `dot4` or `dot8` takes.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr float kDot2Speed = 0.5f;
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr float kDot2Speed = 0.125f;
#else
constexpr float kDot2Speed = 0.75f;
#endif

// Whether it also takes more than float32 does.
#if defined(__x86_64__)
constexpr bool kDot2BeatsFloats = true;
#else
constexpr bool kDot2BeatsFloats = false;
#endif

// The largest magnitude that both operands may have, if the sum over this many words is to fit in 32 bits.
inline float top_short(Index words) { return std::floor(0.99f * std::sqrt(0x1p30f / words)); }

// `dot2` adds, in each lane, the products of two pairs of signed 16-bit values.
INLINE Ints dot2(Ints sum, Ints a, Ints w) {
#if defined(__AVX512VNNI__)
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(w));
#elif defined(__AVXVNNI__)
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(w));
#elif defined(__AVX2__)
  Ints product;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(a), "x"(w));
#elif defined(__x86_64__)
  sum += (Ints)_mm_madd_epi16((__m128i)a, (__m128i)w);
#elif defined(__aarch64__) && !defined(__ARM_FEATURE_DOTPROD)
  asm("smlal %0.4s, %2.4h, %1.h[0]\n\tsmlal2 %0.4s, %2.8h, %1.h[1]" : "+w"(sum) : "x"(a), "w"(w));
#else
  a = a[0] - Ints{};
  for (int shift : {0, 16}) sum += ((Ints)((Words)a << shift) >> 16) * ((Ints)((Words)w << shift) >> 16);
#endif
  return sum;
}

// Multiplies 16-bit values by a factor between 0 and 1, and rounds to the nearest.
INLINE SignedPairs times(SignedPairs v, float factor) {
  const int16_t fraction = factor * 32768;
#if defined(__AVX512F__)
  return (SignedPairs)_mm512_mulhrs_epi16((__m512i)v, _mm512_set1_epi16(fraction));
#elif defined(__AVX2__)
  return (SignedPairs)_mm256_mulhrs_epi16((__m256i)v, _mm256_set1_epi16(fraction));
#elif defined(__aarch64__)
  return vqrdmulhq_n_s16(v, fraction);
#else
  const auto upper = [&](Words both) { return (Words)(((Ints)both >> 16) * fraction + 0x4000) << 1; };
  return (SignedPairs)((upper((Words)v) & 0xffff0000) | upper((Words)v << 16) >> 16);
#endif
}

// Rounds to 16-bit integers. Of each four, the even ones come first, as they do when a word of bytes is split in two.
template <size_t... I>
INLINE Shorts to_split_shorts(Vec v, std::index_sequence<I...>) {
  const Words rounded = (Words)(v + 12582912.f);  // adding 1.5 * 2^23 leaves the integer in the low bits
#if defined(__AVX512F__)
  const Pairs order{2 * (I / 4 * 4 + I % 2 * 2 + I / 2 % 2)...};
  return (Shorts)_mm512_castsi512_si256(_mm512_permutexvar_epi16((__m512i)order, (__m512i)rounded));
#elif defined(__AVX2__)
  const __m256i halves = _mm256_shuffle_epi8((__m256i)rounded, (__m256i)Words{(I % 2 * 0x04040404 + 0x09080100)...});
  return (Shorts)_mm256_castsi256_si128(_mm256_permute4x64_epi64(halves, 8));
#else
  return convert<Shorts>(SHUFFLE(Words, rounded, rounded, 0, 2, 1, 3));
#endif
}

}  // namespace edge_tta
