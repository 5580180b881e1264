// softmax(scale · q · kᵀ) · v with no mask, as a vision tower needs. A task is some queries of one head.

#include "flash.h"

namespace contrafuse::ISA {
namespace {

template <class T>
void full_attention_as(const FullAttention& job, int threads) {
  const Size heads = job.q.batches * job.q.layers, size = flash_queries(heads * job.q.rows, threads);
  const Size per_head = ceil_div(job.q.rows, size);
  parallel_for(threads, heads * per_head, [&](Size task) {
    const Size head = task / per_head, begin = task % per_head * size, count = min(size, job.q.rows - begin);
    const auto at = [&](const Array& x, Size token) {
      return row_of<T>(x, token, head % x.layers) + head / x.layers * x.batch_stride;
    };
    Scratch<Query<T>> queries(count);
    for (Size i = 0; i < count; ++i) queries[i] = {at(job.q, begin + i), at(job.out, begin + i), job.k.rows};
    Flash<T>(queries, count, job.q.columns, job.scale)
        .attend({at(job.k, 0), at(job.v, 0), job.k.row_stride, job.v.row_stride, nullptr});
  });
}

}  // namespace

void full_attention(const FullAttention& job, int threads) {
  (job.q.dtype == Dtype::bfloat16 ? full_attention_as<bf16> : full_attention_as<float>)(job, threads);
}

}  // namespace contrafuse::ISA
