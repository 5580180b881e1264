// Attention for tokens that bring few queries each, as in decoding.
//
// There are too few heads to give each thread its own, so threads split the contexts into pieces, and each
// query's pieces are merged afterwards. Adjacent tokens whose contexts start with the same slots, such as the
// branches of a request, share those pieces, so a common prefix is read once.
//
// Pieces start at fixed positions, so a token gets the same bits whatever shares its pass. Drafts need that.
#pragma once

#include "partial.h"

namespace contrafuse::ISA {
namespace {

// The first pieces are short, to give each thread some of a short context. Longer ones cost less for each key.
constexpr Size piece_length(Size begin) { return begin < 256 ? 64 : 256; }

template <class T>
struct Token {
  const T* q;  // all its heads
  T* out;
  const int32_t* slots;
  Size length;
  Edit edit;
  Size partial = 0, pieces = 0;  // its range of the partial results
};

template <class T>
class Decoding {
 public:
  Decoding(const Attend& job, Token<T>* tokens, Size count, int threads)
      : job_(job),
        dim_(job.keys.columns),
        kv_heads_(job.keys.layers),
        group_(job.out.columns / dim_ / kv_heads_),
        stride_(kv_heads_ * group_ * partial_size(dim_)),
        tokens_(tokens),
        count_(count),
        threads_(threads),
        stretches_(2 * count) {}

  void run() {
    Scratch<float> shifts(count_shifts());
    fill_shifts(shifts);
    find_stretches();
    Size keys = 0, pieces = 0, partials = 0;
    for (Size i = 0; i < stretch_count_; ++i) keys += kv_heads_ * stretches_[i].length;
    threads_ = threads_for(2 * keys * dim_, threads_);
    for (Stretch* stretch = stretches_; stretch < stretches_ + stretch_count_; ++stretch) {
      for (Size at = 0; at < stretch->length; at += piece_length(stretch->begin + at)) ++stretch->pieces;
      stretch->first_piece = stretch->tokens->pieces;
      for (Size t = 0; t < stretch->count; ++t) stretch->tokens[t].pieces += stretch->pieces;
      pieces += stretch->pieces;
    }
    for (Size t = 0; t < count_; partials += tokens_[t++].pieces) tokens_[t].partial = partials;

    Scratch<float> results(partials * stride_);
    attend_pieces(pieces, results);
    parallel_for(threads_for(partials * stride_, threads_), count_ * kv_heads_, [&](Size i) {
      const Token<T>& token = tokens_[i / kv_heads_];
      for (Size h = i % kv_heads_ * group_; h < (i % kv_heads_ + 1) * group_; ++h)
        merge_pieces(results + token.partial * stride_ + h * partial_size(dim_), token.pieces, stride_, dim_,
                     token.out + h * dim_);
    });
  }

 private:
  // Positions that `count` adjacent tokens all attend to, and in the same slots.
  struct Stretch {
    Token<T>* tokens;
    Size count, begin, length;
    Size pieces = 0, first_piece = 0;
  };

  struct Task {
    const Stretch* stretch;
    Size kv_head, index, begin;
    Piece<T> piece;
    Size middle;  // of its span of the total cost
  };

  Size count_shifts() const {
    Size total = 0;
    for (Size t = 0; t < count_; ++t) total += tokens_[t].edit.mean_gain ? tokens_[t].length : 0;
    return total;
  }

  // A mean over all heads must be known before any of them attends.
  void fill_shifts(float* shifts) {
    Size total = 0, blocks = 0;
    for (Token<T>* token = tokens_; token < tokens_ + count_; ++token) {
      if (!token->edit.mean_gain) continue;
      token->edit.shifts = shifts + total;
      total += token->length;
      blocks = max(blocks, ceil_div(token->length, kMeanBlock));
    }
    if (!total) return;
    parallel_for(threads_for(total * kv_heads_ * dim_, threads_), count_ * blocks, [&](Size i) {
      const Token<T>& token = tokens_[i / blocks];
      const Size begin = i % blocks * kMeanBlock;
      if (token.edit.shifts && begin < token.length)
        find_shifts(job_, token.edit, token.q, token.slots, begin, min(kMeanBlock, token.length - begin));
    });
  }

  // It counts whole pieces only.
  static Size common_prefix(const int32_t* a, const int32_t* b, Size most) {
    Size n = 0;
    while (n + piece_length(n) <= most && !memcmp(a + n, b + n, piece_length(n) * sizeof *a))
      n += piece_length(n);
    return n;
  }

  // A token joins those before it if that saves reads, although their common prefix may shrink.
  void find_stretches() {
    for (Token<T>*token = tokens_, *end; token < tokens_ + count_; token = end) {
      Size shared = token->length;
      for (end = token + 1; end < tokens_ + count_; ++end) {
        const Size common = common_prefix(token->slots, end->slots, min(shared, end->length));
        if ((end - token) * common <= (end - token - 1) * shared) break;
        shared = common;
      }
      stretches_[stretch_count_++] = {token, end - token, 0, shared};
      for (; token < end; ++token)
        if (token->length > shared) stretches_[stretch_count_++] = {token, 1, shared, token->length - shared};
    }
  }

  // Each thread takes an equal cost from one list, so it knows its next piece and can prefetch it.
  void attend_pieces(Size pieces, float* results) const {
    Scratch<Task> tasks(pieces * kv_heads_);
    Size count = 0, total = 0;
    for (Size h = 0; h < kv_heads_; ++h)
      for (const Stretch* stretch = stretches_; stretch < stretches_ + stretch_count_; ++stretch)
        for (Size i = 0, begin = 0, length; i < stretch->pieces; ++i, begin += length) {
          length = min(piece_length(stretch->begin + begin), stretch->length - begin);
          const Size cost =
              length * (stretch->count * group_ + 4);  // reading a key is worth some four queries
          const Piece<T> piece{row_of<T>(job_.keys, 0, h), row_of<T>(job_.values, 0, h),
                               stretch->tokens->slots + stretch->begin + begin, length};
          tasks[count++] = {
              stretch, h, stretch->first_piece + i, stretch->begin + begin, piece, total + cost / 2};
          total += cost;
        }

    const Size share = ceil_div(total, threads_);
    parallel_for(threads_, threads_, [&](Size thread) {
      Size begin = 0, end;
      while (begin < count && tasks[begin].middle < thread * share) ++begin;
      for (end = begin; end < count && tasks[end].middle < (thread + 1) * share;) ++end;
      if (begin == end) return;
      const Piece<T>& opening = tasks[begin].piece;
      for (Size j = 0; j < opening.length; ++j) prefetch_row(opening.keys + opening.slots[j] * dim_, dim_);
      for (Size i = begin; i < end; ++i) attend_task(tasks[i], tasks[min(i + 1, end - 1)].piece, results);
    });
  }

  void attend_task(const Task& task, const Piece<T>& next, float* results) const {
    Scratch<PieceQuery<T>> queries(task.stretch->count * group_);
    Size count = 0;
    for (const Token<T>* token = task.stretch->tokens; token < task.stretch->tokens + task.stretch->count;
         ++token)
      for (Size h = task.kv_head * group_; h < (task.kv_head + 1) * group_; ++h)
        queries[count++] = {token->q + h * dim_,
                            results + (token->partial + task.index) * stride_ + h * partial_size(dim_),
                            token->edit.images ? &token->edit : nullptr, task.begin};
    attend_piece<T>(queries, count, task.piece, next, dim_, job_.scale);
  }

  const Attend& job_;
  const Size dim_, kv_heads_, group_, stride_;
  Token<T>* const tokens_;
  const Size count_;
  int threads_;
  Scratch<Stretch> stretches_;
  Size stretch_count_ = 0;
};

}  // namespace
}  // namespace contrafuse::ISA
