// Attention of a few queries over a piece of one KV head's context, to be merged with the other pieces.
#pragma once

#include "edit.h"

namespace contrafuse::ISA {
namespace {

// What a piece leaves for each query: head_dim unnormalised outputs, the peak score and the sum of weights.
constexpr Size partial_size(Size head_dim) { return head_dim + 2; }

template <class T>
struct Piece {
  const T *keys, *values;  // one head of the pool
  const int32_t* slots;
  Size length;
};

template <class T>
struct PieceQuery {
  const T* q;
  float* partial;
  const Edit* edit;
  Size begin;  // the position of the piece's first key
};

// Where a piece's rows lie, and which of the next piece to prefetch beside each. The lists run on
// to whole tiles by repeating their last entry.
template <class T>
struct Rows {
  const T *const *keys, *const *values, *const *next_keys;
  Size length;
};

// partial[c] = Σ_j weights[j] · value j's channel c, for n ≤ Width · kLanes channels from `channel` on.
template <int Count, int Width, class T>
ALWAYS_INLINE void mix_values(const PieceQuery<T>* queries, const Rows<T>& rows, Size channel, Size n,
                              const Part<T>* weights, Size stride) {
  Vec totals[Count][Width];
  clear(totals);
  for (Size j = 0; j < rows.length; j += kPerWord<T>) {
    UNROLLED_FOR (int i = 0; i < kPerWord<T>; ++i) prefetch_row(rows.next_keys[j + i] + channel, n);
    const T *upper = rows.values[j] + channel, *lower = rows.values[j + kPerWord<T> - 1] + channel;
    accumulate<T>(
        totals, [&](int i) INLINED { return splat_word(weights + i * stride + j, 0); },
        [&](int c) INLINED { return weave(upper + c * kLanes, lower + c * kLanes, n - c * kLanes); });
  }
  UNROLLED_FOR (int i = 0; i < Count; ++i)
    UNROLLED_FOR (int c = 0; c < Width; ++c)
      store(queries[i].partial + channel + c * kLanes, totals[i][c], n - c * kLanes);
}

// Turns scores into weights, padded with zeros to whole registers, and notes their peak and sum.
template <class T>
void weigh(float* scores, Size length, float scale, Part<T>* weights, float* tail) {
  Vec peaks = splat(-kInfinity), total = {};
  for (Size j = 0; j < length; j += kLanes) {
    const Vec scaled = first(length - j, load(scores + j) * (scale * kLog2E), -kInfinity);
    store(scores + j, scaled);
    peaks = max(peaks, scaled);
  }
  const float peak = largest(peaks);
  for (Size j = 0; j < length; j += kLanes) {
    const Vec weight = exp2<T>(load(scores + j) - peak);
    total += weight;
    store(weights + j, weight);
  }
  tail[0] = peak;
  tail[1] = sum(total);
}

// Memory stays busy throughout: scoring prefetches the values, and mixing prefetches the next piece's keys.
template <int Count, class T>
ALWAYS_INLINE void attend_tile(const PieceQuery<T>* queries, const Rows<T> rows, Size dim, float scale) {
  const Size stride = round_up(rows.length, kLanes), vectors = ceil_div(dim, kPerVec<T>);
  Scratch<Vec> staged(Count * vectors);
  Scratch<float> scores(Count * stride);
  Scratch<Part<T>> weights(Count * stride);
  for (int i = 0; i < Count; ++i) stage(queries[i].q, dim, staged + i * vectors);

  for (Size j = 0; j < rows.length; j += kDotRows) {
    UNROLLED_FOR (int r = 0; r < kDotRows; ++r) prefetch_row(rows.values[j + r], dim);
    float tile[Count][kDotRows];
    dot_tile<Count>(rows.keys + j, staged, dim, tile, [](const T*) {});
    UNROLLED_FOR (int i = 0; i < Count; ++i) memcpy(scores + i * stride + j, tile[i], sizeof tile[i]);
  }
  for (int i = 0; i < Count; ++i) {
    if (queries[i].edit) edit_scores(*queries[i].edit, queries[i].begin, rows.length, scores + i * stride);
    weigh<T>(scores + i * stride, rows.length, scale, weights + i * stride, queries[i].partial + dim);
  }

  Size c = 0;
  for (; c + 4 * kLanes <= dim; c += 4 * kLanes)
    mix_values<Count, 4>(queries, rows, c, 4 * kLanes, weights, stride);
  for (; c < dim; c += kLanes) mix_values<Count, 1>(queries, rows, c, min(kLanes, dim - c), weights, stride);
}

template <class T>
void attend_piece(const PieceQuery<T>* queries, Size count, const Piece<T>& piece, const Piece<T>& next,
                  Size dim, float scale) {
  const Size padded = round_up(piece.length, kDotRows), together = even_part(count, kDotTokens);
  Scratch<const T*> lists(3 * padded);
  for (Size j = 0; j < padded; ++j) {
    const Size offset = piece.slots[min(j, piece.length - 1)] * dim;
    lists[j] = piece.keys + offset;
    lists[padded + j] = piece.values + offset;
    lists[2 * padded + j] = next.keys + next.slots[min(j, next.length - 1)] * dim;
  }
  const Rows<T> rows{lists, lists + padded, lists + 2 * padded, piece.length};
  for (Size i = 0; i < count; i += together)
    with_constant<kDotTokens>(min(together, count - i), [&](auto size) {
      const auto run = [&](Size known) INLINED { attend_tile<size.value>(queries + i, rows, known, scale); };
      // The loops over the commonest head are so short that knowing their length pays.
      dim == 64 ? run(64) : run(dim);
    });
}

// One query's output from `count` partial results that lie `stride` floats apart. Overwrites their peaks.
template <class T>
void merge_pieces(float* partials, Size count, Size stride, Size dim, T* out) {
  float peak = -kInfinity, total = 0;
  for (Size i = 0; i < count; ++i)
    peak = partials[i * stride + dim] > peak ? partials[i * stride + dim] : peak;
  for (Size i = 0; i < count; ++i) {
    float* const tail = partials + i * stride + dim;
    tail[0] = exp2(splat(tail[0] - peak))[0];
    total += tail[0] * tail[1];
  }
  for (Size c = 0; c < dim; c += kLanes) {
    Vec mixed = {};
    for (Size i = 0; i < count; ++i)
      mixed += load(partials + i * stride + c, dim - c) * partials[i * stride + dim];
    store(out + c, mixed / total, dim - c);
  }
}

}  // namespace
}  // namespace contrafuse::ISA
