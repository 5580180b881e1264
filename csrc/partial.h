// Attention of one token over a piece of its context, for all the query heads that share a KV head.
//
// Decoding has too few queries to give threads one each, so they split the context instead, and each head's
// pieces are merged afterwards.
#pragma once

#include "flash.h"

namespace contrafuse::ISA {
namespace {

// What a piece leaves for each head: head_dim unnormalised outputs, the peak score and the sum of weights.
constexpr Size partial_size(Size head_dim) { return head_dim + 2; }

template <class T>
struct Piece {
  const T *keys, *values;  // one head of the pool
  const int32_t* slots;
  Size length;
};

// out[h][c] = Σ_j weights[h][j] · value j's channel c, for n ≤ Width · kLanes channels from `channel` on.
template <int Heads, int Width, class T>
ALWAYS_INLINE void mix_values(const Piece<T>& piece, const Piece<T>& next, Size dim, Size channel, Size n,
                              const Part<T>* weights, Size stride, float* out) {
  Vec totals[Heads][Width];
  UNROLLED for (int i = 0; i < Heads * Width; ++i) totals[i / Width][i % Width] = Vec{};
  for (Size j = 0; j < piece.length; j += kPerWord<T>) {
    UNROLLED for (int i = 0; i < kPerWord<T>; ++i)
      prefetch_row(next.keys + next.slots[min(j + i, next.length - 1)] * dim + channel, n);
    const T* upper = piece.values + piece.slots[j] * dim + channel;
    const T* lower = piece.values + piece.slots[min(j + 1, piece.length - 1)] * dim + channel;
    UNROLLED for (int c = 0; c < Width; ++c) {
      const Vec value = weave(upper + c * kLanes, lower + c * kLanes, n - c * kLanes);
      UNROLLED for (int h = 0; h < Heads; ++h)
        totals[h][c] = multiply_add<T>(value, splat_word(weights + h * stride + j, 0), totals[h][c]);
    }
  }
  UNROLLED for (int h = 0; h < Heads; ++h)
    UNROLLED for (int c = 0; c < Width; ++c)
      store(out + h * partial_size(dim) + channel + c * kLanes, totals[h][c], n - c * kLanes);
}

// Memory stays busy throughout: scoring prefetches the values, and mixing prefetches the next piece's keys.
template <int Heads, class T>
ALWAYS_INLINE void attend_heads(const T* q, const Piece<T>& piece, const Piece<T>& next, Size dim, float scale,
                                float* out) {
  const Size length = piece.length, stride = round_up(length, kLanes), vectors = ceil_div(dim, kPerVec<T>);
  Scratch<Vec> staged(Heads * vectors);
  for (int h = 0; h < Heads; ++h) stage(q + h * dim, dim, staged + h * vectors);

  Scratch<float> scores(Heads * stride);
  for (Size j = 0; j < length; j += kDotRows) {
    const T* keys[kDotRows];
    UNROLLED for (int r = 0; r < kDotRows; ++r) {
      const Size offset = piece.slots[min(j + r, length - 1)] * dim;
      keys[r] = piece.keys + offset;
      prefetch_row(piece.values + offset, dim);
    }
    float tile[Heads][kDotRows];
    dot_tile<Heads>(keys, staged, dim, 0, tile);
    UNROLLED for (int h = 0; h < Heads; ++h) memcpy(scores + h * stride + j, tile[h], sizeof tile[h]);
  }

  Scratch<Part<T>> weights(Heads * stride);
  for (int h = 0; h < Heads; ++h) {
    float* const row = scores + h * stride;
    Vec peaks = splat(-kInfinity), total = {};
    for (Size j = 0; j < length; j += kLanes) {
      const Vec scaled = first(length - j, load(row + j) * (scale * kLog2E), -kInfinity);
      store(row + j, scaled);
      peaks = max(peaks, scaled);
    }
    const float peak = largest(peaks);
    for (Size j = 0; j < length; j += kLanes) {
      const Vec weight = exp2<T>(load(row + j) - peak);
      total += weight;
      store(weights + h * stride + j, weight);
    }
    out[h * partial_size(dim) + dim] = peak;
    out[h * partial_size(dim) + dim + 1] = sum(total);
  }

  Size c = 0;
  for (; c + 4 * kLanes <= dim; c += 4 * kLanes) mix_values<Heads, 4>(piece, next, dim, c, 4 * kLanes, weights, stride, out);
  for (; c < dim; c += kLanes) mix_values<Heads, 1>(piece, next, dim, c, min(kLanes, dim - c), weights, stride, out);
}

template <class T>
void attend_piece(const T* q, Size heads, const Piece<T>& piece, const Piece<T>& next, Size dim, float scale,
                  float* out) {
  const Size together = even_part(heads, kDotTokens);
  for (Size h = 0; h < heads; h += together)
    with_constant<kDotTokens>(min(together, heads - h), [&](auto count) {
      const auto run = [&](Size known) INLINED {
        attend_heads<count.value>(q + h * known, piece, next, known, scale, out + h * partial_size(known));
      };
      // The loops over a head are so short that knowing their length pays.
      dim == 64 ? run(64) : dim == 128 ? run(128) : run(dim);
    });
}

// One head's output from `count` partial results that lie `stride` floats apart. Overwrites their peaks.
template <class T>
void merge_pieces(float* partials, Size count, Size stride, Size dim, T* out) {
  float peak = -kInfinity, total = 0;
  for (Size i = 0; i < count; ++i) peak = partials[i * stride + dim] > peak ? partials[i * stride + dim] : peak;
  for (Size i = 0; i < count; ++i) {
    float* const tail = partials + i * stride + dim;
    tail[0] = exp2(splat(tail[0] - peak))[0];
    total += tail[0] * tail[1];
  }
  for (Size c = 0; c < dim; c += kLanes) {
    Vec mixed = {};
    for (Size i = 0; i < count; ++i) mixed += load(partials + i * stride + c, dim - c) * partials[i * stride + dim];
    store(out + c, mixed / total, dim - c);
  }
}

}  // namespace
}  // namespace contrafuse::ISA
