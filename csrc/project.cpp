// norm_project, project_add and norm_gate: out [tokens, outputs] = finish(norm(x) · weightᵀ + bias).
//
// A task is a slab of output columns, for all tokens. Its weight rows are dealt into as many long runs as a
// tile has rows, and each tile takes the next row of every run. Memory then sees a few sequential streams,
// which it serves about 40% faster than adjacent rows read in step.
//
// An invariant projection avoids the dot tile. The other two add a token's products one by one, in the order
// of the inputs, so no choice of slab, block, panel or depth changes a bit.
//
// T is the type of the weights. With int8, the other arrays have the dtype of the rows' scales.

#include "tiles.h"

namespace contrafuse::ISA {
namespace {

// Up to kFewTokens go to the dot tile. So does a last group of up to kOddTokens, to spare idle lanes.
constexpr Size kFewTokens = kLanes == 16 ? 13 : 31, kOddTokens = kLanes * 5 / 8;
constexpr Size kDotSlab = 4096, kOuterSlab = 192;  // weight rows a task
constexpr Size kPrefetchBytes = 1024;  // twice as far ahead slows a Zen 4 core by a quarter
constexpr Size kBlockTokens = 192;
constexpr Size kBlockBytes =
    400 << 10;  // of packed tokens, which should stay in L2 while tiles pass over them

// Calls body(a value of the model's dtype).
template <class T, class Body>
ALWAYS_INLINE void with_dtype(const Projection& job, const Body& body) {
  if constexpr (kInt8<T>)
    job.linears->scale.dtype == Dtype::bfloat16 ? body(bf16{}) : body(float{});
  else
    body(T{});
}

// The weight rows of some output columns. A gate's slab has the gate's rows, then the up projection's.
template <class T>
class Slab {
 public:
  Slab(const Projection& job, Size begin, Size width)
      : job_(job),
        begin_(begin),
        width_(min(width, job.out.columns - begin)),
        size_(job.finish == Finish::gate ? 2 * width_ : width_),
        rows_(size_),
        bias_(size_),
        scale_(kInt8<T> ? size_ : 0) {
    if (job.finish == Finish::gate) {
      take(job.linears[0], begin, 0, width_);
      take(job.linears[1], begin, width_, width_);
      return;
    }
    Size at = 0;
    for (const Linear* linear = job.linears; at < size_; ++linear) {
      const Size count = max(0, min(linear->weight.rows - begin, size_ - at));
      if (count) take(*linear, begin, at, count);
      at += count;
      begin = max(0, begin - linear->weight.rows);
    }
  }

  Size size() const { return size_; }

  // A tile that reaches past the end repeats the last row.
  const T* row(Size i) const { return rows_[min(i, size_ - 1)]; }

  // `step` is what the token was rounded to, if the weights are int8.
  void finish(Size token, float step, const float* totals) const {
    const auto column = [&](Size i, Size n) INLINED {
      const Vec total = load(totals + i, n), bias = load(bias_ + i, n);
      if constexpr (kInt8<T>)
        return fma(__builtin_convertvector(Ints(total), Vec) * step, load(scale_ + i, n), bias);
      return total + bias;
    };
    float* const wide = job_.out.dtype == Dtype::float32 ? row_of<float>(job_.out, token) + begin_ : nullptr;
    for (Size i = 0; i < width_; i += kLanes) {
      const Size n = width_ - i;
      Vec y = column(i, n);
      if (job_.finish == Finish::add) y += load(wide + i, n);
      if (job_.finish == Finish::gate) y = activate(y) * column(width_ + i, n);
      if (wide)
        store(wide + i, y, n);
      else
        store(row_of<bf16>(job_.out, token) + begin_ + i, y, n);
    }
  }

 private:
  ALWAYS_INLINE Vec activate(Vec x) const {
    return times_sigmoid(x, job_.gelu ? 1.5957691216f * x * (1 + 0.044715f * x * x) : x);
  }

  void take(const Linear& linear, Size from, Size to, Size count) {
    for (Size i = 0; i < count; ++i) rows_[to + i] = row_of<T>(linear.weight, from + i);
    with_dtype<T>(job_, [&](auto value) {
      using Value = decltype(value);
      if (kInt8<T>) convert(row_of<Value>(linear.scale) + from, count, scale_ + to);
      if (linear.bias.data)
        convert(row_of<Value>(linear.bias) + from, count, bias_ + to);
      else
        memset(bias_ + to, 0, count * sizeof(float));
    });
  }

  const Projection& job_;
  const Size begin_, width_, size_;
  Scratch<const T*> rows_;
  Scratch<float> bias_, scale_;
};

// Calls body(slab) on equal slabs of at most about `rows` weight rows, as many for each thread.
template <class T, class Body>
void each_slab(const Projection& job, int threads, Size rows, const Body& body) {
  const Size columns = job.out.columns, most = job.finish == Finish::gate ? rows / 2 : rows;
  const Size width = round_up(even_part(ceil_div(columns, threads), most), 8);
  parallel_for(threads, ceil_div(columns, width), [&](Size i) { body(Slab<T>(job, i * width, width)); });
}

// What the weights are multiplied by.
template <class T>
struct Operand {
  using Value = T;
};

template <>
struct Operand<int8_t> {
  using Value = int16_t;
};

// Returns a token as the weights meet it, which is in `spare` if it has to be normalised or rounded.
template <class T>
const auto* input(const Projection& job, Size token, typename Operand<T>::Value* spare, float& step) {
  const Size n = job.x.columns;
  const auto normalize_as = [&](auto value, auto* to) INLINED {
    normalize(row_of<float>(job.x, token), row_of<decltype(value)>(job.norm.weight), job.norm.eps, n, to);
    return to;
  };
  step = 1;
  if constexpr (kInt8<T>) {
    Scratch<float> normalized(n);
    with_dtype<T>(job, [&](auto value) {
      step = job.norm.weight.data ? round_token(normalize_as(value, normalized + 0), n, spare)
                                  : round_token(row_of<decltype(value)>(job.x, token), n, spare);
    });
    return spare;
  } else {
    return job.norm.weight.data ? normalize_as(T{}, spare) : row_of<T>(job.x, token);
  }
}

// totals[token][row], for the rows from `begin` to `end` of each run. It is a function of its own to keep the
// loop short: the fewer instructions between two loads, the more of them a core has in flight.
template <int Tokens, class T>
NEVER_INLINE void sweep(const Slab<T>& slab, Size begin, Size end, const Vec* x, Size n, Size ahead,
                        float* totals) {
  const Size run = ceil_div(slab.size(), kDotRows);
  for (Size i = begin; i < end; ++i) {
    const T* rows[kDotRows];
    UNROLLED_FOR (int r = 0; r < kDotRows; ++r) rows[r] = slab.row(r * run + i);
    float tile[Tokens][kDotRows];
    dot_tile<Tokens>(rows, x, n, tile, [=](const T* line) INLINED { prefetch(line, ahead); });
    float* to = totals + i;
    UNROLLED_FOR (int t = 0; t < Tokens; ++t)
      UNROLLED_FOR (int r = 0; r < kDotRows; ++r, to += run) *to = tile[t][r];
  }
}

// The tokens from `begin` on, as rows of words.
template <class T>
ALWAYS_INLINE void stage_tokens(const Projection& job, Size begin, Vec* x, float* steps) {
  const Size n = job.x.columns, stride = ceil_div(n, kPerVec<T>);
  Scratch<typename Operand<T>::Value> spare(n);
  for (Size t = begin; t < job.x.rows; ++t, x += stride) stage(input<T>(job, t, spare, *steps++), n, x);
}

// The tokens from `begin` on. Bound by memory, so each task normalises for itself and saves a barrier.
template <class T>
void project_few(const Projection& job, const Slab<T>& slab, Size begin) {
  const Size tokens = job.x.rows - begin, n = job.x.columns, stride = ceil_div(n, kPerVec<T>);
  const Size run = ceil_div(slab.size(), kDotRows), width = run * kDotRows;
  for (Size at = 0; at < kPrefetchBytes; at += kLine)
    for (int r = 0; r < kDotRows; ++r) prefetch(slab.row(r * run), at);

  Scratch<Vec> x(tokens * stride);
  Scratch<float> steps(tokens);
  stage_tokens<T>(job, begin, x, steps);

  Scratch<float> totals(tokens * width);
  // Tokens that do not fit one tile take turns on each row, while it is in cache. The later ones look further
  // ahead, to keep memory busy.
  const Size together = even_part(tokens, kDotTokens), step = together < tokens ? 1 : run;
  const Size per_token = n * sizeof(T) / tokens;
  for (Size i = 0; i < run; i += step)
    for (Size t = 0; t < tokens; t += together)
      with_constant<kDotTokens>(min(together, tokens - t), [&](auto count) INLINED {
        sweep<count.value>(slab, i, i + step, x + t * stride, n, kPrefetchBytes + t * per_token,
                           totals + t * width);
      });
  for (Size t = 0; t < tokens; ++t) slab.finish(begin + t, steps[t], totals + t * width);
}

// The same for up to kRowTokens, with the bits that project_many would give them.
template <class T>
void project_few_in_order(const Projection& job, const Slab<T>& slab, Size begin) {
  const Size tokens = job.x.rows - begin, n = job.x.columns, width = round_up(slab.size(), kLanes);
  Scratch<Vec> x(tokens * ceil_div(n, kPerVec<T>));
  Scratch<float> steps(tokens);
  stage_tokens<T>(job, begin, x, steps);

  Scratch<float> totals(tokens * width);
  with_constant<kRowTokens>(tokens, [&](auto count) {
    for (Size i = 0; i < width; i += kLanes) {
      const T* rows[kLanes];
      for (int r = 0; r < kLanes; ++r) rows[r] = slab.row(i + r);
      // The next tile's rows mostly follow each other, so they are fetched as one stream.
      const T* const next = slab.row(i + kLanes);
      Vec tile[count.value][1];
      row_tile(rows, x, n, tile,
               [=](int r, Size at) INLINED { prefetch(next, (at * kLanes + r * kPerVec<T>) * sizeof(T)); });
      UNROLLED_FOR (int t = 0; t < count.value; ++t) store(totals + t * width + i, tile[t][0]);
    }
  });
  for (Size t = 0; t < tokens; ++t) slab.finish(begin + t, steps[t], totals + t * width);
}

// Some tokens, packed for the outer tile.
struct Block {
  Size begin, tokens, groups;
  const Vec* packed;
  Size stride;
  const float* steps;
};

// totals[group][row] += the slab's rows · the block's tokens, over inputs [begin, begin + n).
template <class T>
void multiply(const Slab<T>& slab, const Block& block, Size begin, Size n, Vec* totals) {
  constexpr Size words_per_line = kLine / sizeof(T) / kPerWord<T>;
  const Size run = ceil_div(slab.size(), kOuterRows), width = run * kOuterRows;
  const Size words = ceil_div(n, kPerWord<T>), stride = ceil_div(n, kPerVec<T>);
  const bool in_place = sizeof(Part<T>) == sizeof(T) && n % kPerWord<T> == 0;
  Scratch<Vec> staged(kOuterRows * stride);
  for (Size i = 0; i < run; ++i) {
    const void *rows[kOuterRows], *next[kOuterRows];
    for (int r = 0; r < kOuterRows; ++r) {
      const T* row = slab.row(r * run + i) + begin;
      if (!in_place) stage(row, n, staged + r * stride);
      rows[r] = in_place ? static_cast<const void*>(row) : staged + r * stride;
      next[r] = slab.row(r * run + i + 1) + begin;
    }
    each_panel(block.groups, [&](Size group, auto groups) INLINED {
      Vec* const out = totals + group * width + i;
      const Vec* const packed = block.packed + group * block.stride + begin / kPerWord<T>;
      OuterTile<T, groups.value> tile;
      tile.each([&](Vec& total, int r, int g) INLINED { total = begin ? out[g * width + r * run] : Vec{}; });
      for (Size k = 0; k < words; k += words_per_line) {
        if (!group)
          for (const void* row : next) prefetch(row, k / words_per_line * kLine);
        tile.add([&](int r, Size at) INLINED { return splat_word(rows[r], at); }, packed, block.stride, k,
                 min(k + words_per_line, words));
      }
      tile.each([&](Vec& total, int r, int g) INLINED { out[g * width + r * run] = total; });
    });
  }
}

// Bound by arithmetic.
template <class T>
void project_many(const Projection& job, const Slab<T>& slab, const Block& block) {
  const Size n = job.x.columns, width = round_up(slab.size(), kOuterRows), padded = round_up(width, kLanes);
  const Size depth = round_up(even_part(n, kBlockBytes / sizeof(Vec) / block.groups * kPerWord<T>), kLine);
  Scratch<Vec> totals(block.groups * width);
  for (Size begin = 0; begin < n; begin += depth) multiply(slab, block, begin, min(depth, n - begin), totals);

  Scratch<float> by_token(kLanes * padded);
  for (Size g = 0; g < block.groups; ++g) {
    unpack_group(totals + g * width, width,
                 [&](int t, Size i, Vec y) INLINED { store(by_token + t * padded + i, y); });
    for (Size t = g * kLanes; t < min((g + 1) * kLanes, block.tokens); ++t)
      slab.finish(block.begin + t, block.steps[t], by_token + t % kLanes * padded);
  }
}

template <class T>
void project_as(const Projection& job, int threads) {
  const Size tokens = job.x.rows, n = job.x.columns;
  threads = threads_for(tokens * n * job.out.columns, threads);
  const bool in_order = job.invariant && !kInt8<T>;  // sums of integers are the same in any order
  const auto few = in_order ? project_few_in_order<T> : project_few<T>;
  if (tokens <= (in_order ? kRowTokens : kFewTokens))
    return each_slab<T>(job, threads, kDotSlab, [&](const Slab<T>& slab) { few(job, slab, 0); });

  const Size rest = tokens % kLanes, odd = rest <= (in_order ? kRowTokens : kOddTokens) ? rest : 0;
  const Size grouped = tokens - odd;
  const Size per_block = round_up(even_part(grouped, kBlockTokens), kLanes * kOuterGroups);
  const Size stride = ceil_div(n, kPerVec<T>) * kLanes;
  Scratch<Vec> packed(per_block / kLanes * stride);
  Scratch<float> steps(per_block);
  for (Size begin = 0; begin < grouped; begin += per_block) {
    const Size count = min(per_block, grouped - begin);
    const Block block{begin, count, ceil_div(count, kLanes), packed, stride, steps};
    parallel_for(threads, block.groups, [&](Size g) {
      const Size members = min(kLanes, count - g * kLanes);
      using Value = typename Operand<T>::Value;
      Scratch<Value> spare(kLanes * n);
      const Value* rows[kLanes] = {};
      for (Size t = 0; t < members; ++t)
        rows[t] = input<T>(job, begin + g * kLanes + t, spare + t * n, steps[g * kLanes + t]);
      pack_group<T>([&](int t) { return rows[t]; }, members, n, packed + g * stride);
    });
    each_slab<T>(job, threads, kOuterSlab, [&](const Slab<T>& slab) {
      project_many(job, slab, block);
      if (odd && !begin) few(job, slab, grouped);
    });
  }
}

}  // namespace

void project(const Projection& job, int threads) {
  const Dtype dtype = job.linears->weight.dtype;
  if (dtype == Dtype::int8) return project_as<int8_t>(job, threads);
  (dtype == Dtype::bfloat16 ? project_as<bf16> : project_as<float>)(job, threads);
}

}  // namespace contrafuse::ISA
