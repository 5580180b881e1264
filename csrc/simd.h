// One register of float32, on the compiler's vector extensions, with intrinsics only where they are faster.
#pragma once

#include <string.h>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "team.h"

namespace contrafuse::ISA {
namespace {

#if defined(__AVX512BW__)
#define EACH_LANE(f) \
  f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
constexpr int kLanes = 8;
#else
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

enum class bf16 : uint16_t {};
enum class f16 : uint16_t {};

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.44269504f;
constexpr Ints kLaneIds = {EACH_LANE(+)};

ALWAYS_INLINE Vec splat(float x) { return x - Vec{}; }

ALWAYS_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512BW__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

// b if either is NaN.
ALWAYS_INLINE Vec max(Vec a, Vec b) {
#if defined(__AVX512BW__)
  return _mm512_maskz_max_ps(0xFFFF, a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#elif defined(__SSE2__)
  return _mm_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

// The first n lanes of x, then `rest`.
ALWAYS_INLINE Vec first(Size n, Vec x, float rest) {
  return n >= kLanes ? x : kLaneIds < int32_t(n) ? x : splat(rest);
}

// Reads at most n elements, and zeroes the rest of the register.
template <class Register, class T>
ALWAYS_INLINE Register read(const T* from, Size n) {
  Register x{};
  if (n >= Size(sizeof x / sizeof(T))) {
    memcpy(&x, from, sizeof x);
  } else {
#ifdef __AVX512BW__
    const uint32_t halves = (1u << n * sizeof(T) / 2) - 1;
    if constexpr (sizeof x == 64)
      x = Register(_mm512_maskz_loadu_epi16(halves, from));
    else
      x = Register(_mm256_maskz_loadu_epi16(halves, from));
#else
    T padded[sizeof x / sizeof(T)] = {};
    memcpy(padded, from, n * sizeof(T));
    memcpy(&x, padded, sizeof x);
#endif
  }
  return x;
}

template <class Register, class T>
ALWAYS_INLINE void write(T* to, Register x, Size n) {
  if (n >= kLanes) {
    memcpy(to, &x, sizeof x);
  } else {
    const Register spilled = x;  // keeps x itself in a register on the common path
    memcpy(to, &spilled, n * sizeof(T));
  }
}

ALWAYS_INLINE Vec load(const float* from, Size n = kLanes) { return read<Vec>(from, n); }

ALWAYS_INLINE Vec load(const bf16* from, Size n = kLanes) {
  const Halves x = read<Halves>(from, n);
#if defined(__AVX512BW__)
  return Vec(Bits(_mm512_maskz_cvtepu16_epi32(0xFFFF, __m256i(x))) << 16);
#elif defined(__AVX2__)
  // One byte shuffle after a broadcasting load, where widening and shifting would be two operations.
  constexpr Bits spread = Bits(kLaneIds) * 0x02020000 + 0x01008080;
  return Vec(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(x)), __m256i(spread)));
#elif defined(__SSE2__)
  return Vec(_mm_unpacklo_epi16(__m128i{}, __m128i{(long long)x, 0}));
#else
  return Vec(__builtin_convertvector(x, Bits) << 16);
#endif
}

ALWAYS_INLINE Vec load(const f16* from, Size n = kLanes) {
  const Bits x = __builtin_convertvector(read<Halves>(from, n), Bits);
  const Ints size = Ints(x & 0x7FFF);
  const Ints normal = (size << 13) + (size >= 0x7C00 ? 224 << 23 : 112 << 23);
  const Vec subnormal = __builtin_convertvector(size, Vec) * 0x1p-24f;
  return Vec(Bits(size < 0x400 ? Ints(subnormal) : normal) | (x & 0x8000) << 16);
}

ALWAYS_INLINE Vec load(const int8_t* from, Size n = kLanes) {
  Ints x = {};
  for (int i = 0; i < min(n, kLanes); ++i) x[i] = from[i];
  return __builtin_convertvector(x, Vec);
}

ALWAYS_INLINE void store(float* to, Vec x, Size n = kLanes) { write(to, x, n); }

// Rounds to the nearest, ties to even.
ALWAYS_INLINE void store(bf16* to, Vec x, Size n = kLanes) {
#ifdef __AVX512BF16__
  write(to, Halves(_mm512_cvtneps_pbh(x)), n);
#else
  const Bits rounded = (Bits(x) + 0x7FFF + (Bits(x) >> 16 & 1)) >> 16;
  write(to, __builtin_convertvector(x == x ? rounded : Bits{} + 0x7FC0, Halves), n);
#endif
}

template <class From, class To>
ALWAYS_INLINE void convert(const From* from, Size n, To* to) {
  for (Size i = 0; i < n; i += kLanes) store(to + i, load(from + i, n - i), n - i);
}

// Swaps the odd runs of Run lanes of a with the even runs of b. Transposes and reductions are made of this.
// Single lanes are interleaved within each four instead, which every instruction set does in one operation.
template <int Run>
ALWAYS_INLINE void exchange(Vec& a, Vec& b) {
#define EVEN_RUNS(i) (Run == 1 ? i % 2 * kLanes + i / 4 * 4 + i % 4 / 2 : i & Run ? kLanes + i - Run : i)
#define ODD_RUNS(i) (EVEN_RUNS(i) + (Run == 1 ? 2 : Run))
#ifdef __clang__
  const Vec even = __builtin_shufflevector(a, b, EACH_LANE(EVEN_RUNS));
  b = __builtin_shufflevector(a, b, EACH_LANE(ODD_RUNS));
#else
  const Vec even = __builtin_shuffle(a, b, Ints{EACH_LANE(EVEN_RUNS)});
  b = __builtin_shuffle(a, b, Ints{EACH_LANE(ODD_RUNS)});
#endif
  a = even;
}

template <int Run = 1>
ALWAYS_INLINE void transpose(Vec (&x)[kLanes]) {
  UNROLLED_FOR (int i = 0; i < kLanes; ++i)
    if (!(i & Run)) exchange<Run>(x[i], x[i + Run]);
  if constexpr (Run == 2)  // interleaving has left the middle two of each four in each other's place
    UNROLLED_FOR (int i = 1; i < kLanes; i += 4) {
      const Vec second = x[i + 1];
      x[i + 1] = x[i];
      x[i] = second;
    }
  if constexpr (2 * Run < kLanes) transpose<2 * Run>(x);
}

// Lane i of the result combines all lanes of x[i], for i below N. Overwrites x.
template <int N, int Run = 1, class Combine>
ALWAYS_INLINE Vec reduce(Vec* x, const Combine& combine) {
  UNROLLED_FOR (int i = 0; i < N; i += 2) {
    Vec a = x[i], b = x[min(i + 1, N - 1)];
    exchange<Run>(a, b);
    x[i / 2] = combine(a, b);
  }
  if constexpr (2 * Run < kLanes)
    return reduce<(N + 1) / 2, 2 * Run>(x, combine);
  else
    return x[0];
}

template <int N>
ALWAYS_INLINE Vec sums(Vec* x) {
  return reduce<N>(x, [](Vec a, Vec b) INLINED { return a + b; });
}

ALWAYS_INLINE float sum(Vec x) { return sums<1>(&x)[0]; }

ALWAYS_INLINE float largest(Vec x) {
  return reduce<1>(&x, [](Vec a, Vec b) INLINED { return max(a, b); })[0];
}

// 2^x for x up to 128, as accurate as a result that is stored as T needs. 0 below −126.5, and NaN for NaN.
template <class T = float>
ALWAYS_INLINE Vec exp2(Vec x) {
  // Adding this leaves the nearest integer, plus float32's exponent bias, in the lowest bits.
  constexpr float shifter = 0x1.8p23f + 127;
  x = max(splat(-127), x);
  const Vec shifted = x + shifter, f = x - (shifted - shifter);
  // Minimax polynomials for 2^f on [−½, ½], with relative errors of 3e-6 and 2e-9.
  constexpr float coarse[] = {0.00958285322f, 0.0559064262f, 0.240240986f, 0.693124193f, 1};
  constexpr float fine[] = {
      0.000153533621f, 0.00133988746f, 0.00961843736f, 0.0555033247f, 0.240226479f, 0.693147203f, 1};
  constexpr int degree = sizeof(T) == 2 ? 4 : 6;
  const float* terms = sizeof(T) == 2 ? coarse : fine;
  Vec power = splat(terms[0]);
  UNROLLED_FOR (int i = 1; i <= degree; ++i) power = fma(power, f, splat(terms[i]));
  return power * Vec(Bits(shifted) << 23);
}

// x · sigmoid(gate)
ALWAYS_INLINE Vec times_sigmoid(Vec x, Vec gate) { return x / (1 + exp2(-max(splat(-128), gate * kLog2E))); }

// to = x / sqrt(mean(x²) + eps) · weight, in float32. It may be x itself.
template <class From, class Weight, class To>
ALWAYS_INLINE void normalize(const From* x, const Weight* weight, float eps, Size n, To* to) {
  Vec squares = {};
  for (Size i = 0; i < n; i += kLanes) squares += load(x + i, n - i) * load(x + i, n - i);
  const float scale = 1 / __builtin_sqrtf(sum(squares) / n + eps);
  for (Size i = 0; i < n; i += kLanes)
    store(to + i, load(x + i, n - i) * scale * load(weight + i, n - i), n - i);
}

// Never faults, so the address may lie outside the array.
ALWAYS_INLINE void prefetch(const void* base, Size bytes = 0) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes), 0, 2);
}

template <class T>
ALWAYS_INLINE void prefetch_row(const T* row, Size n) {
  for (Size at = 0; at < Size(n * sizeof(T)); at += kLine) prefetch(row, at);
}

template <class T>
ALWAYS_INLINE T* row_of(const Array& array, Size row = 0, Size layer = 0) {
  return static_cast<T*>(array.data) + layer * array.layer_stride + row * array.row_stride;
}

}  // namespace
}  // namespace contrafuse::ISA
