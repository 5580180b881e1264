// Products with int8 weights. A token is rounded to int16 multiples of a step of its own, and the sums are
// int32. They are therefore exact, so a token gets the same bits from every tile, and in any pass.
//
// The tiles hold these integers in their float registers, as bits.
#pragma once

#include "simd.h"

namespace contrafuse::ISA {
namespace {

// Reads up to 2 · kLanes weights as int16, and zeroes the rest of the register.
ALWAYS_INLINE Vec load_pairs(const int8_t* from, Size n) {
  using Bytes = int8_t __attribute__((vector_size(2 * kLanes)));
  Bytes x;
  if (n >= 2 * kLanes) {
    memcpy(&x, from, sizeof x);
  } else {
    int8_t padded[sizeof x] = {};
    memcpy(padded, from, n);
    memcpy(&x, padded, sizeof x);
  }
#if defined(__AVX512BW__)
  return Vec(_mm512_maskz_cvtepi8_epi16(~0u, __m256i(x)));
#elif defined(__AVX2__)
  return Vec(_mm256_cvtepi8_epi16(__m128i(x)));
#else
  using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
  return Vec(__builtin_convertvector(x, Shorts));
#endif
}

// Adds the two products of each lane's pairs of int16 to its int32 total.
ALWAYS_INLINE Vec multiply_add_pairs(Vec a, Vec b, Vec total) {
#if defined(__AVX512VNNI__)
  return Vec(_mm512_dpwssd_epi32(__m512i(total), __m512i(a), __m512i(b)));
#else
#if defined(__AVX512BW__)
  const Bits products = Bits(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  const Bits products = Bits(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__SSE2__)
  const Bits products = Bits(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  const auto low = [](Vec x) INLINED { return Ints(Bits(x) << 16) >> 16; };
  const Bits products = Bits(low(a) * low(b) + (Ints(a) >> 16) * (Ints(b) >> 16));
#endif
  return Vec(Bits(total) + products);
#endif
}

// Rounds a token to multiples of a step, and returns the step. It is not finite if a value is not.
template <class From>
ALWAYS_INLINE float round_token(const From* x, Size n, int16_t* to) {
  Vec peaks = {}, sizes = {};
  for (Size i = 0; i < n; i += kLanes) {
    const Vec size = Vec(Bits(load(x + i, n - i)) & 0x7FFFFFFF);
    peaks = max(peaks, size);
    sizes += size;
  }
  // A weight is at most 2^7, so no sum overflows if the multiples, with their roundings, add up to under 2^24.
  const float by_peak = largest(peaks) / 32767, by_sum = sum(sizes) / ((1 << 24) - kMostInt8Inputs);
  const float step = (by_peak > by_sum ? by_peak : by_sum) + 0x1p-120f, inverse = 1 / step;
  for (Size i = 0; i < n; i += kLanes) {
    // The sum leaves the nearest integer in the lowest bits.
    const Bits rounded = Bits(fma(load(x + i, n - i), splat(inverse), splat(0x1.8p23f)));
    write(to + i, __builtin_convertvector(rounded, Halves), n - i);
  }
  return step;
}

}  // namespace
}  // namespace contrafuse::ISA
