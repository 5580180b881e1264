// The register tiles that every matrix product here is made of. All read the left matrix by rows, where
// it lies, so weights and the KV pool are never repacked. Sums are float32, or int32 for int8 weights.
//
// Operands are 32-bit *words*: two adjacent bfloat16 where the processor multiplies those, two adjacent int16
// for int8 weights, and otherwise a float.
#pragma once

#include "int8.h"

namespace contrafuse::ISA {
namespace {

template <class T>
struct Word {
  using Part = float;
};

#ifdef __AVX512BF16__
template <>
struct Word<bf16> {
  using Part = bf16;
};
#endif

template <>
struct Word<int16_t> {
  using Part = int16_t;
};

template <>
struct Word<int8_t> : Word<int16_t> {};

template <class T>
constexpr bool kInt8 = sizeof(T) == 1;
template <class T>
using Part = typename Word<T>::Part;
template <class T>
constexpr int kPerWord = 4 / sizeof(Part<T>);
template <class T>
constexpr int kPerVec = kLanes * kPerWord<T>;

template <class T>
ALWAYS_INLINE Vec load_words(const T* from, Size n = kPerVec<T>) {
  if constexpr (kInt8<T>)
    return load_pairs(from, n);
  else if constexpr (kPerWord<T> == 2)
    return read<Vec>(from, n);
  else
    return load(from, n);
}

ALWAYS_INLINE Vec splat_word(const void* words, Size i) {
  uint32_t word;
  memcpy(&word, static_cast<const char*>(words) + 4 * i, 4);
  return Vec(Bits{} + word);
}

template <class T>
ALWAYS_INLINE Vec multiply_add(Vec a, Vec b, Vec total) {
  if constexpr (kInt8<T>) return multiply_add_pairs(a, b, total);
#ifdef __AVX512BF16__
  if constexpr (kPerWord<T> == 2) return _mm512_dpbf16_ps(total, __m512bh(a), __m512bh(b));
#endif
  return fma(a, b, total);
}

// Copies a row as words, padded with zeros to whole registers.
template <class T>
ALWAYS_INLINE void stage(const T* from, Size n, Vec* to) {
  Size i = 0;
  for (; i + kPerVec<T> <= n; i += kPerVec<T>) *to++ = load_words(from + i);
  if (i < n) *to = load_words(from + i, n - i);
}

// Words that run down the columns of kPerWord adjacent rows, for a product that sums over rows.
template <class T>
ALWAYS_INLINE Vec weave(const T* upper, [[maybe_unused]] const T* lower, Size n = kLanes) {
#ifdef __AVX512BF16__
  if constexpr (kPerWord<T> == 2) {
    constexpr Ints order = kLaneIds * 0x10001 + (32 << 16);
    return Vec(_mm512_permutex2var_epi16(_mm512_castsi256_si512(read<__m256i>(upper, n)), __m512i(order),
                                         _mm512_castsi256_si512(read<__m256i>(lower, n))));
  }
#endif
  return load(upper, n);
}

// The same for rows that are in registers, as float32.
template <class T>
ALWAYS_INLINE Vec weave(Vec upper, [[maybe_unused]] Vec lower) {
#ifdef __AVX512BF16__
  if constexpr (kPerWord<T> == 2) {
    constexpr Ints order = kLaneIds * 0x10001 + (16 << 16);
    return Vec(_mm512_permutexvar_epi16(__m512i(order), __m512i(_mm512_cvtne2ps_pbh(lower, upper))));
  }
#endif
  return upper;
}

// totals[i][j] += a(i) · b(j). Keeps the shorter side in registers, and streams the longer past it.
template <class T, int Rows, int Columns, class A, class B>
ALWAYS_INLINE void accumulate(Vec (&totals)[Rows][Columns], const A& a, const B& b) {
  constexpr bool hold_a = Rows <= Columns;
  constexpr int shorter = min(Rows, Columns), longer = max(Rows, Columns);
  Vec held[shorter];
  UNROLLED_FOR (int h = 0; h < shorter; ++h) held[h] = hold_a ? a(h) : b(h);
  UNROLLED_FOR (int s = 0; s < longer; ++s) {
    const Vec streamed = hold_a ? b(s) : a(s);
    UNROLLED_FOR (int h = 0; h < shorter; ++h) {
      Vec& total = hold_a ? totals[h][s] : totals[s][h];
      total = multiply_add<T>(streamed, held[h], total);
    }
  }
}

template <int Rows, int Columns>
ALWAYS_INLINE void clear(Vec (&totals)[Rows][Columns]) {
  UNROLLED_FOR (int i = 0; i < Rows; ++i)
    UNROLLED_FOR (int j = 0; j < Columns; ++j) totals[i][j] = Vec{};
}

// The dot tile, for few tokens: lanes run along the sum, so none is wasted, but each total needs a reduction.
constexpr int kDotRows = 4;
constexpr int kDotTokens = kLanes == 16 ? 6 : kLanes == 8 ? 3 : 2;

// out[t][r] = rows[r] · token t of the staged x. Calls visit(address) on each cache line's worth of a row.
template <int Tokens, class T, class Visit>
ALWAYS_INLINE void dot_tile(const T* const* rows, const Vec* x, Size n, float (*out)[kDotRows],
                            const Visit& visit) {
  constexpr Size per_line = kLine / sizeof(T);
  const Size stride = ceil_div(n, kPerVec<T>);
  Vec totals[Tokens][kDotRows];
  clear(totals);
  const auto advance = [&](Size i, Size left) INLINED {
    accumulate<T>(
        totals, [&](int t) INLINED { return x[t * stride]; },
        [&](int r) INLINED { return load_words(rows[r] + i, left); });
    ++x;
  };
  Size i = 0;
  for (; i + per_line <= n; i += per_line) {
    UNROLLED_FOR (int r = 0; r < kDotRows; ++r) visit(rows[r] + i);
    ROLLED_FOR (Size j = 0; j < per_line; j += kPerVec<T>) advance(i + j, kPerVec<T>);
  }
  for (; i < n; i += kPerVec<T>) advance(i, n - i);
  constexpr int size = Tokens * kDotRows, count = min(size, kLanes);
  Vec flat[size];
  UNROLLED_FOR (int j = 0; j < size; ++j) flat[j] = totals[j / kDotRows][j % kDotRows];
  const auto add = [](Vec a, Vec b) INLINED { return kInt8<T> ? Vec(Bits(a) + Bits(b)) : a + b; };
  store(out[0], reduce<count>(flat, add), count);
  if constexpr (size > count)
    store(out[count / kDotRows], reduce<size - count>(flat + count, add), size - count);
}

// The outer tile, for many tokens: each lane is a token, kLanes of them make a group, and words of the left
// matrix are broadcast.
constexpr int kOuterRows = kLanes == 16 ? 8 : 4;
constexpr int kOuterGroups = kLanes == 4 ? 2 : 3;

template <class T, int Groups>
struct OuterTile {
  Vec totals[kOuterRows][Groups];

  // Calls body(total, row, group) for each.
  template <class Body>
  ALWAYS_INLINE void each(const Body& body) {
    UNROLLED_FOR (int r = 0; r < kOuterRows; ++r)
      UNROLLED_FOR (int g = 0; g < Groups; ++g) body(totals[r][g], r, g);
  }

  // totals[r][g] += Σ_k left(r, k) · packed[g · stride + k]
  template <class Left>
  ALWAYS_INLINE void add(const Left& left, const Vec* packed, Size stride, Size begin, Size end) {
    ROLLED_FOR (Size k = begin; k < end; ++k)
      accumulate<T>(
          totals, [&](int r) INLINED { return left(r, k); },
          [&](int g) INLINED { return packed[g * stride + k]; });
  }
};

// The row tile, for few tokens that must round as in the outer tile: each lane is a row of the left matrix,
// and adds its words one by one. That takes a transposition, so it is slower than the dot tile.
constexpr int kRowTokens = kLanes == 16 ? 6 : kLanes == 8 ? 3 : 1;

// Lane r of totals[t] = rows[r] · token t of the staged x. Calls visit(row, index) before each load.
template <int Tokens, class T, class Visit>
ALWAYS_INLINE void row_tile(const T* const* rows, const Vec* x, Size n, Vec (&totals)[Tokens][1],
                            const Visit& visit) {
  const Size stride = ceil_div(n, kPerVec<T>);
  clear(totals);
  const auto advance = [&](Size i, Size left) INLINED {
    Vec block[kLanes];
    UNROLLED_FOR (int r = 0; r < kLanes; ++r) {
      visit(r, i);
      block[r] = load_words(rows[r] + i, left);
    }
    transpose(block);
    UNROLLED_FOR (int k = 0; k < kLanes; ++k)
      accumulate<T>(
          totals, [&](int t) INLINED { return splat_word(x + t * stride, k); },
          [&](int) INLINED { return block[k]; });
    ++x;
  };
  Size i = 0;
  for (; i + kPerVec<T> <= n; i += kPerVec<T>) advance(i, kPerVec<T>);
  if (i < n) advance(i, n - i);
}

// Calls body(first group, Constant<groups>) for each tile's worth. A lone group is slow, so 4 is 2 + 2.
template <class Body>
ALWAYS_INLINE void each_panel(Size groups, const Body& body) {
  for (Size g = 0, size; g < groups; g += size) {
    size = groups - g == 4 ? 2 : min(groups - g, kOuterGroups);
    with_constant<kOuterGroups>(size, [&](auto constant) INLINED { body(g, constant); });
  }
}

// Packs a group of up to kLanes rows, row(t), into round_up(words, kLanes) registers.
template <class T, class Row>
ALWAYS_INLINE void pack_group(const Row& row, Size tokens, Size n, Vec* packed) {
  for (Size i = 0; i < n; i += kPerVec<T>) {
    Vec block[kLanes];
    UNROLLED_FOR (int t = 0; t < kLanes; ++t) block[t] = t < tokens ? load_words(row(t) + i, n - i) : Vec{};
    transpose(block);
    UNROLLED_FOR (int k = 0; k < kLanes; ++k) *packed++ = block[k];
  }
}

// The reverse, for n float32 totals of a group: calls body(token, first column, kLanes columns).
template <class Body>
ALWAYS_INLINE void unpack_group(const Vec* totals, Size n, const Body& body) {
  for (Size i = 0; i < n; i += kLanes) {
    Vec block[kLanes];
    UNROLLED_FOR (int k = 0; k < kLanes; ++k) block[k] = i + k < n ? totals[i + k] : Vec{};
    transpose(block);
    UNROLLED_FOR (int t = 0; t < kLanes; ++t) body(t, i, block[t]);
  }
}

}  // namespace
}  // namespace contrafuse::ISA
