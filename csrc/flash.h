// Attention of many queries over one head's keys, a block of keys at a time, with a running softmax.
//
// Each lane is a query. Scores are Sᵀ = K · Qᵀ and the output is Oᵀ = Vᵀ · Pᵀ, so both are outer tiles that
// broadcast K and V, and the softmax never has to reduce across lanes.
#pragma once

#include "tiles.h"

namespace contrafuse::ISA {
namespace {

// One head's keys and values. Position j lies at j · stride, or at slots[j] · stride.
template <class T>
struct Context {
  const T *keys, *values;
  Size key_stride, value_stride;
  const int32_t* slots;

  ALWAYS_INLINE const T* key(Size j) const { return keys + (slots ? slots[j] : j) * key_stride; }
  ALWAYS_INLINE const T* value(Size j) const { return values + (slots ? slots[j] : j) * value_stride; }
};

template <class T>
struct Query {
  const T* q;
  T* out;
  Size visible;    // positions; no fewer than the query before it sees
  Size first = 0;  // of those, the ones before this are outside its window; likewise rising
};

constexpr Size kFlashKeys = 64;
constexpr Size kScoreStride = kFlashKeys + 8;  // so that groups do not alias in L1

// How many queries a task should take: many, as each task stages K and V again, but not so that threads idle.
constexpr Size flash_queries(Size total, int threads) {
  constexpr Size panel = kLanes * kOuterGroups;
  const Size share = ceil_div(total, 4 * threads);
  return share < panel ? round_up(share, kLanes) : min(share / panel * panel, 384);
}

template <class T>
class Flash {
 public:
  Flash(const Query<T>* queries, Size count, Size head_dim, float scale)
      : queries_(queries),
        count_(count),
        groups_(ceil_div(count, kLanes)),
        dim_(head_dim),
        channels_(round_up(head_dim, kLanes)),
        words_(ceil_div(head_dim, kPerVec<T>) * kLanes),
        scale_(scale * kLog2E),
        packed_(groups_ * words_),
        mixed_(groups_ * channels_),
        lanes_(groups_),
        keys_(kFlashKeys * words_),
        values_(kFlashKeys / kPerWord<T> * channels_),
        scores_(kOuterGroups * kScoreStride) {
    memset(mixed_, 0, groups_ * channels_ * sizeof(Vec));
    for (Size g = 0; g < groups_; ++g) {
      pack_group<T>([&](int t) { return query(g, t).q; }, kLanes, dim_, packed_ + g * words_);
      // A finite start keeps −inf − −inf away from a query whose window begins in a later block.
      lanes_[g] = {splat(-__FLT_MAX__), Vec{}, Vec{}, Ints{}, Ints{}};
      for (int t = 0; t < kLanes; ++t) {
        lanes_[g].visible[t] = query(g, t).visible;
        lanes_[g].first[t] = query(g, t).first;
      }
    }
  }

  void attend(const Context<T>& context) {
    const Size length = queries_[count_ - 1].visible;
    for (Size begin = queries_[0].first / kFlashKeys * kFlashKeys; begin < length; begin += kFlashKeys) {
      stage_block(context, begin, length);
      each_panel(groups_, [&](Size group, auto groups) {
        const Size keys = min(kFlashKeys, query(group + groups.value - 1, kLanes - 1).visible - begin);
        if (keys > 0) absorb<groups.value>(group, begin, round_up(keys, kOuterRows));
      });
    }
    for (Size g = 0; g < groups_; ++g) {
      Vec* const mixed = mixed_ + g * channels_;
      const Vec inverse = 1 / lanes_[g].total;
      for (Size c = 0; c < dim_; ++c) mixed[c] *= inverse;
      unpack_group(mixed, dim_,
                   [&](int t, Size c, Vec y) INLINED { store(query(g, t).out + c, y, dim_ - c); });
    }
  }

 private:
  struct Lanes {
    Vec peak, total;
    Vec decay;  // what the latest block shrank earlier weights by
    Ints visible, first;
  };

  // Spare lanes repeat the last query.
  const Query<T>& query(Size group, int lane) const {
    return queries_[min(group * kLanes + lane, count_ - 1)];
  }

  // Positions past the end repeat the last one, and are masked.
  void stage_block(const Context<T>& context, Size begin, Size length) {
    const auto position = [&](Size j) INLINED { return min(begin + j, length - 1); };
    for (Size j = 0; j < min(kFlashKeys, round_up(length - begin, kOuterRows)); ++j) {
      prefetch_row(context.key(position(j + kFlashKeys)), dim_);
      prefetch_row(context.value(position(j + kFlashKeys)), dim_);
      stage(context.key(position(j)), dim_, reinterpret_cast<Vec*>(keys_ + j * words_));
      if (j % kPerWord<T>) continue;
      const T *upper = context.value(position(j)), *lower = context.value(position(j + 1));
      for (Size c = 0; c < dim_; c += kLanes)
        store(values_ + j / kPerWord<T> * channels_ + c, weave(upper + c, lower + c, dim_ - c));
    }
  }

  // Adds the first `keys` of the staged block to a panel's softmax and output. Each stage is a function of
  // its own, since a tile leaves no registers for another stage's constants.
  template <int Groups>
  void absorb(Size group, Size begin, Size keys) {
    score<Groups>(group, keys);
    for (int g = 0; g < Groups; ++g) soften(scores_ + g * kScoreStride, begin, keys, lanes_[group + g]);
    mix<Groups>(group, keys);
  }

  template <int Groups>
  NEVER_INLINE void score(Size group, Size keys) {
    const Size words = words_, depth = ceil_div(dim_, kPerWord<T>);
    for (Size j = 0; j < keys; j += kOuterRows) {
      const float* const rows = keys_ + j * words;
      Vec* const scores = scores_ + j;
      OuterTile<T, Groups> tile;
      clear(tile.totals);
      tile.add([&](int r, Size k) INLINED { return splat_word(rows + r * words, k); },
               packed_ + group * words, words, 0, depth);
      const Vec scale = splat(scale_);
      tile.each([&](Vec& total, int r, int g) INLINED { scores[g * kScoreStride + r] = total * scale; });
    }
  }

  template <int Groups>
  NEVER_INLINE void mix(Size group, Size keys) {
    const Size channels = channels_;
    const Lanes* const lanes = lanes_ + group;
    for (Size c = 0; c < dim_; c += kOuterRows) {
      Vec* mixed[Groups];
      UNROLLED_FOR (int g = 0; g < Groups; ++g) mixed[g] = mixed_ + (group + g) * channels + c;
      const float* const columns = values_ + c;
      OuterTile<T, Groups> tile;
      tile.each([&](Vec& total, int r, int g) INLINED { total = mixed[g][r] * lanes[g].decay; });
      tile.add([&](int r, Size k) INLINED { return splat_word(columns + k * channels, r); }, scores_,
               kScoreStride, 0, keys / kPerWord<T>);
      tile.each([&](Vec& total, int r, int g) INLINED { mixed[g][r] = total; });
    }
  }

  // Turns a group's scores into words of weights, in place.
  NEVER_INLINE static void soften(Vec* scores, Size begin, Size keys, Lanes& lanes) {
    for (Size j = max(0, lanes.visible[0] - begin); j < keys; ++j)
      scores[j] = int32_t(begin + j) < lanes.visible ? scores[j] : splat(-kInfinity);
    for (Size j = 0; j < min(keys, lanes.first[kLanes - 1] - begin); ++j)
      scores[j] = int32_t(begin + j) >= lanes.first ? scores[j] : splat(-kInfinity);
    Vec peak = lanes.peak;
    for (Size j = 0; j < keys; j += 4)
      peak = max(peak, max(max(scores[j], scores[j + 1]), max(scores[j + 2], scores[j + 3])));
    Vec total = {};
    for (Size j = 0; j < keys; j += 2) {
      const Vec upper = exp2<T>(scores[j] - peak), lower = exp2<T>(scores[j + 1] - peak);
      total += upper + lower;
      scores[j / kPerWord<T>] = weave<T>(upper, lower);
      if constexpr (kPerWord<T> == 1) scores[j + 1] = lower;
    }
    lanes.decay = exp2(lanes.peak - peak);
    lanes.peak = peak;
    lanes.total = fma(lanes.total, lanes.decay, total);
  }

  const Query<T>* const queries_;
  const Size count_, groups_, dim_, channels_, words_;
  const float scale_;
  Scratch<Vec> packed_, mixed_;  // [group][word] and [group][channel]
  Scratch<Lanes> lanes_;
  Scratch<float> keys_, values_;  // words: [key][word] and [word of keys][channel]
  Scratch<Vec> scores_;           // [group of the panel][key]
};

}  // namespace
}  // namespace contrafuse::ISA
