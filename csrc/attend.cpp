// attend: rotate q and k, store k and v in the pool, then let each token attend to its branch's slots.
//
// Packed tokens fall into runs, each of adjacent tokens of one branch. A run with enough tokens to fill
// registers goes to flash.h; the tokens of the others go to decoding.h. All stores come first, since a branch
// may read slots that another writes.
//
// An invariant pass sends every run to flash.h. There a query has its own lane, blocks of keys start at fixed
// positions, and a masked key adds an exact zero, so a query's bits do not depend on the other queries.
//
// Edited tokens form runs of their own, which go to decoding.h in any pass.

#include "decoding.h"
#include "flash.h"

namespace contrafuse::ISA {
namespace {

constexpr Size kFewTokens = 8;     // of a run: a token and its longest draft
constexpr Size kMostEdited = 128;  // tokens at a time, which bounds the partial results of a long catch-up

struct Run {
  Size token, tokens;
  Size row, cached;
  const int32_t* slots;
  bool edited;
};

template <class T>
class Pass {
 public:
  Pass(const Attend& job, int threads)
      : job_(job),
        threads_(threads),
        dim_(job.keys.columns),
        kv_heads_(job.keys.layers),
        heads_(job.out.columns / dim_),
        group_(heads_ / kv_heads_),
        runs_(job.qkv.rows) {}

  void run() {
    Scratch<int32_t> slots(find_runs());
    copy_slots(slots);
    store_tokens();
    attend_long_runs();
    attend_short_runs();
  }

 private:
  // Returns how many slots the runs name.
  Size find_runs() {
    Size slots = 0;
    for (Size t = 0; t < job_.qkv.rows; ++t) {
      const Size row = row_of<int32_t>(job_.rows)[t], index = row_of<int32_t>(job_.indices)[t];
      if (row < 0 || row >= job_.table.rows || index < 0 || index >= job_.table.columns)
        fail("packing puts token %td at [%td, %td]; keep it inside the table of [%td, %td]", t, row, index,
             job_.table.rows, job_.table.columns);
      const Run* last = count_ ? runs_ + count_ - 1 : nullptr;
      const bool edited = edit_of(t, row).images;
      if (!last || last->row != row || last->cached + last->tokens != index || last->edited != edited) {
        runs_[count_++] = {t, 0, row, index, nullptr, edited};
        slots += index;
      }
      ++runs_[count_ - 1].tokens;
      ++slots;
    }
    return slots;
  }

  // Kernels follow a checked copy, which no other thread and no aliased output can change.
  void copy_slots(int32_t* slots) {
    for (Run* run = runs_; run < runs_ + count_; ++run) {
      const Size length = run->cached + run->tokens;
      memcpy(slots, row_of<int32_t>(job_.table, run->row), length * sizeof *slots);
      uint32_t highest = 0;
      for (Size j = 0; j < length; ++j) highest = uint32_t(slots[j]) > highest ? slots[j] : highest;
      if (highest >= min(job_.keys.rows, INT32_MAX))
        fail("packing.table[%td] names slot %d; keep it inside the pool of %td", run->row, int32_t(highest),
             job_.keys.rows);
      run->slots = slots;
      slots += length;
    }
  }

  T* pool(const Array& array, Size kv_head, Size slot = 0) const { return row_of<T>(array, slot, kv_head); }
  T* head_of(const Array& array, Size token, Size head) const {
    return row_of<T>(array, token) + head * dim_;
  }
  bool is_short(const Run& run) const {
    return run.edited || (!job_.invariant && run.tokens <= kFewTokens);
  }
  Edit edit_of(Size token, Size row) const {
    const float* const gains = job_.gains.data ? row_of<float>(job_.gains, token) : nullptr;
    if (!gains || !(gains[0] || gains[1])) return {};
    return {row_of<int32_t>(job_.images, row), gains[0], gains[1], nullptr};
  }

  // Token t of the run attends to the positions from first(run, t) up to end(run, t).
  Size first(const Run& run, Size t) const { return job_.window ? max(0, run.cached + t + 1 - job_.window) : 0; }
  Size end(const Run& run, Size t) const {
    const Size last = job_.last.data ? row_of<int32_t>(job_.last)[run.token + t] : 0;
    return min(max(last, run.cached + t) + 1, run.cached + run.tokens);
  }

  // `spare` has room for two heads.
  void rotate(const T* from, const Norm& norm, Size token, float* spare, T* to) const {
    const int32_t* const order = job_.order.data ? row_of<int32_t>(job_.order) : nullptr;
    convert(from, dim_, order ? spare + dim_ : spare);
    for (Size i = 0; order && i < dim_; ++i) spare[i] = spare[dim_ + min(uint32_t(order[i]), dim_ - 1)];
    if (norm.weight.data) normalize(spare, row_of<T>(norm.weight), norm.eps, dim_, spare);
    const Size half = dim_ / 2;
    for (Size i = 0; i < half; i += kLanes) {
      const Size n = half - i;
      const Vec cos = load(row_of<float>(job_.cos, token) + i, n),
                sin = load(row_of<float>(job_.sin, token) + i, n);
      const Vec low = load(spare + i, n), high = load(spare + half + i, n);
      store(to + i, low * cos - high * sin, n);
      store(to + half + i, high * cos + low * sin, n);
    }
  }

  void store_tokens() const {
    const Size tokens = job_.qkv.rows,
               size = ceil_div(tokens, threads_for(tokens * job_.qkv.columns, threads_));
    parallel_for(threads_, ceil_div(tokens, size), [&](Size task) {
      Scratch<float> spare(2 * dim_);
      const Run* run = runs_;
      for (Size t = task * size; t < min(tokens, (task + 1) * size); ++t) {
        while (t >= run->token + run->tokens) ++run;
        const Size slot = run->slots[run->cached + t - run->token];
        for (Size h = 0; h < kv_heads_; ++h) {
          rotate(head_of(job_.qkv, t, heads_ + h), job_.k_norm, t, spare, pool(job_.keys, h, slot));
          memmove(pool(job_.values, h, slot), head_of(job_.qkv, t, heads_ + kv_heads_ + h), dim_ * sizeof(T));
        }
        for (Size h = 0; h < heads_; ++h)
          rotate(head_of(job_.qkv, t, h), job_.q_norm, t, spare, head_of(job_.qkv, t, h));
      }
    });
  }

  // A run's queries for a KV head are its tokens times the heads of the group, so these share each read.
  void attend_long_runs() const {
    struct Task {
      const Run* run;
      Size begin, count;
    };
    Size total = 0, count = 0;
    for (const Run* run = runs_; run < runs_ + count_; ++run)
      total += is_short(*run) ? 0 : run->tokens * group_;
    if (!total) return;
    const Size size = flash_queries(total * kv_heads_, threads_);
    Scratch<Task> tasks(total / size + count_);
    for (const Run* run = runs_; run < runs_ + count_; ++run)
      for (Size begin = 0; !is_short(*run) && begin < run->tokens * group_; begin += size)
        tasks[count++] = {run, begin, min(size, run->tokens * group_ - begin)};

    parallel_for(threads_, count * kv_heads_, [&](Size i) {
      const Task& task = tasks[count - 1 - i / kv_heads_];  // later tokens see more, so they start first
      const Run& run = *task.run;
      const Size kv_head = i % kv_heads_;
      Scratch<Query<T>> queries(task.count);
      for (Size j = 0; j < task.count; ++j) {
        const Size t = (task.begin + j) / group_, head = kv_head * group_ + (task.begin + j) % group_;
        queries[j] = {head_of(job_.qkv, run.token + t, head), head_of(job_.out, run.token + t, head),
                      end(run, t), first(run, t)};
      }
      Flash<T>(queries, task.count, dim_, job_.scale)
          .attend({pool(job_.keys, kv_head), pool(job_.values, kv_head), dim_, dim_, run.slots});
    });
  }

  void attend_short_runs() const {
    Scratch<Token<T>> tokens(job_.qkv.rows);
    Size count = 0;
    for (const Run* run = runs_; run < runs_ + count_; ++run)
      for (Size t = 0; is_short(*run) && t < run->tokens; ++t) {
        const Size begin = first(*run, t);
        Edit edit = edit_of(run->token + t, run->row);
        if (edit.images) edit.images += begin;
        tokens[count++] = {head_of(job_.qkv, run->token + t, 0), head_of(job_.out, run->token + t, 0),
                           run->slots + begin, end(*run, t) - begin, edit};
      }
    const Size most = job_.gains.data ? kMostEdited : count;
    for (Size t = 0; t < count; t += most) Decoding<T>(job_, tokens + t, min(most, count - t), threads_).run();
  }

  const Attend& job_;
  const int threads_;
  const Size dim_, kv_heads_, heads_, group_;
  Scratch<Run> runs_;
  Size count_ = 0;
};

}  // namespace

void attend(const Attend& job, int threads) {
  if (job.keys.dtype == Dtype::bfloat16)
    Pass<bf16>(job, threads).run();
  else
    Pass<float>(job, threads).run();
}

}  // namespace contrafuse::ISA
