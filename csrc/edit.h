// An attention edit adds mean_gain · (mean over all heads of |e|) + own_gain · |e| to the scores e of image
// keys. That commutes with a positive scale, so it is applied to the bare products.
#pragma once

#include "tiles.h"

namespace contrafuse::ISA {
namespace {

constexpr Size kMeanBlock = 32;  // positions

// One token's edit. Its arrays have an entry for each position that the token sees.
struct Edit {
  const int32_t* images;  // absent if the token is not edited
  float mean_gain, own_gain;
  float* shifts;  // the first term, which is 0 for other keys; absent without a mean gain
};

// Edits one head's scores for `length` positions from `begin` on. They are padded to whole registers.
ALWAYS_INLINE void edit_scores(const Edit& edit, Size begin, Size length, float* scores) {
  for (Size j = 0; j < length; j += kLanes) {
    const Vec plain = load(scores + j);
    const Vec gain = read<Ints>(edit.images + begin + j, length - j) != 0 ? splat(edit.own_gain) : Vec{};
    const Vec shift = edit.shifts ? load(edit.shifts + begin + j, length - j) : Vec{};
    store(scores + j, fma(gain, max(-plain, plain), plain) + shift);
  }
}

// Fills the shifts of up to kMeanBlock positions from `begin` on. `q` holds all the token's heads.
template <class T>
void find_shifts(const Attend& job, const Edit& edit, const T* q, const int32_t* slots, Size begin,
                 Size length) {
  Size positions[kMeanBlock], count = 0;
  for (Size j = begin; j < begin + length; ++j) {
    edit.shifts[j] = 0;
    if (edit.images[j]) positions[count++] = j;
  }
  if (!count) return;

  const Size dim = job.keys.columns, heads = job.out.columns / dim, group = heads / job.keys.layers;
  const Size vectors = ceil_div(dim, kPerVec<T>), together = even_part(group, kDotTokens);
  const Size padded = round_up(count, kDotRows), next_head = job.keys.layer_stride * sizeof(T);
  const T* keys[kMeanBlock];
  for (Size j = 0; j < padded; ++j) {
    keys[j] = row_of<T>(job.keys, slots[positions[min(j, count - 1)]]);
    prefetch_row(keys[j], dim);
  }
  Scratch<Vec> staged(heads * vectors);
  for (Size h = 0; h < heads; ++h) stage(q + h * dim, dim, staged + h * vectors);

  float totals[kMeanBlock] = {};
  for (Size head = 0; head < heads; head += group) {
    if (head)
      for (Size j = 0; j < padded; ++j) keys[j] += job.keys.layer_stride;
    const Size ahead = head + group < heads ? next_head : 0;
    for (Size i = 0; i < group; i += together)
      with_constant<kDotTokens>(min(together, group - i), [&](auto size) {
        for (Size j = 0; j < padded; j += kDotRows) {
          float tile[size.value][kDotRows];
          dot_tile<size.value>(keys + j, staged + (head + i) * vectors, dim, tile,
                               [&](const T* line) INLINED { prefetch(line, ahead); });
          UNROLLED_FOR (int t = 0; t < size.value; ++t)
            UNROLLED_FOR (int r = 0; r < kDotRows; ++r) totals[j + r] += __builtin_fabsf(tile[t][r]);
        }
      });
  }
  for (Size j = 0; j < count; ++j) edit.shifts[positions[j]] = totals[j] * (edit.mean_gain / heads);
}

}  // namespace
}  // namespace contrafuse::ISA
