// The largest of a row of float32 logits, with ties going to the lower id. Nothing here sorts.
#pragma once

#include "simd.h"

namespace contrafuse::ISA {
namespace {

// One bit for each lane in which a comparison held.
ALWAYS_INLINE uint32_t lanes_of(Ints held) {
#if defined(__AVX512BW__)
  return _mm512_movepi32_mask(__m512i(held));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(held));
#elif defined(__SSE2__)
  return _mm_movemask_ps(__m128(held));
#else
  return (held[0] & 1) | (held[1] & 2) | (held[2] & 4) | (held[3] & 8);
#endif
}

// Calls body(id of the first lane, values) along a row. Lanes past its end hold `padding`.
template <class T, class Body>
ALWAYS_INLINE void each_vec(const T* row, Size n, float padding, const Body& body) {
  Size i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, load(row + i));
  if (i < n) body(i, first(n - i, load(row + i, n - i), padding));
}

constexpr float kNaN = __builtin_nanf("");

// Whether no value is NaN or +inf.
template <class T>
bool is_valid(const T* row, Size n) {
  Ints invalid = {};
  each_vec(row, n, 0, [&](Size, Vec x) INLINED { invalid |= ~(x < kInfinity); });
  return !lanes_of(invalid);
}

// As torch does, takes NaN for the largest.
inline Size argmax(const float* row, Size n) {
  Vec peaks = splat(-kInfinity);
  Ints unordered = {};
  each_vec(row, n, -kInfinity, [&](Size, Vec x) INLINED {
    peaks = max(x, peaks);
    unordered |= x != x;
  });
  const float peak = lanes_of(unordered) ? kNaN : largest(peaks);
  for (Size i = 0; i < n; i += kLanes) {
    const Vec x = load(row + i, n - i);
    if (const uint32_t hits = lanes_of((x == peak) | (x != x))) return min(i + __builtin_ctz(hits), n - 1);
  }
  return 0;
}

inline Size count_from(const float* row, Size n, float least) {
  Size count = 0;
  Ints counts = {};
  each_vec(row, n, kNaN, [&](Size, Vec x) INLINED { counts -= x >= least; });
  for (int i = 0; i < kLanes; ++i) count += counts[i];
  return count;
}

// Bisects over the floats in their order: 32 counts, which suits a short list.
inline float kth_largest(const float* row, Size n, Size k) {
  const auto value = [](int64_t rank) {
    return __builtin_bit_cast(float, uint32_t(rank < 0 ? 0x80000000 - rank : rank));
  };
  int64_t low = -0x7F800000, high = 0x7F800000;
  while (low < high) {
    const int64_t middle = low + (high - low + 1) / 2;
    if (count_from(row, n, value(middle)) >= k)
      low = middle;
    else
      high = middle - 1;
  }
  return value(low);
}

// The top k are the logits above `least`, and those equal to it up to the id `last`.
struct Cut {
  float least;
  int32_t last;

  ALWAYS_INLINE Ints keeps(Size id, Vec z) const {
    return (z > least) | ((z == least) & (kLaneIds + int32_t(id) <= last));
  }
};

// Deals the row into 4k groups. The k-th largest of their maxima is reached by little more than k logits.
inline Cut cut_top(const float* z, Size n, Size k) {
  if (k >= n) return {-kInfinity, INT32_MAX};
  const Size groups = round_up(min(4 * k, n), kLanes);
  Scratch<float> values(round_up(n, kLanes));
  for (Size i = 0; i < groups; i += kLanes) store(values + i, splat(-kInfinity));
  Size group = 0;
  each_vec(z, n, -kInfinity, [&](Size, Vec x) INLINED {
    store(values + group, max(x, load(values + group)));
    group = group + kLanes == groups ? 0 : group + kLanes;
  });
  const float bound = kth_largest(values, groups, k);

  Scratch<int32_t> ids(n);
  Size count = 0;
  each_vec(z, n, kNaN, [&](Size i, Vec x) INLINED {
    for (uint32_t hits = lanes_of(x >= bound); hits; hits &= hits - 1, ++count) {
      ids[count] = i + __builtin_ctz(hits);
      values[count] = z[ids[count]];
    }
  });
  Cut cut = {kth_largest(values, count, k), -1};
  for (Size i = 0; i < count; ++i) k -= values[i] > cut.least;
  for (Size i = 0; i < count && k > 0; ++i)
    if (values[i] == cut.least) cut.last = ids[i], --k;
  return cut;
}

// Writes the ids of the top k in ascending order, and returns how many there are.
inline Size top_ids(const float* z, Size n, Size k, int32_t* ids) {
  const Cut cut = cut_top(z, n, k);
  Size count = 0;
  each_vec(z, n, kNaN, [&](Size i, Vec x) INLINED {
    if (!lanes_of(x >= cut.least)) return;
    for (uint32_t hits = lanes_of(cut.keeps(i, x)); hits && count < k; hits &= hits - 1)
      ids[count++] = i + __builtin_ctz(hits);
  });
  return count;
}

}  // namespace
}  // namespace contrafuse::ISA
