// out = x · sigmoid(linear · x + cubic · x³), in float32: a vision tower's tanh GELU or quick GELU.

#include "simd.h"

namespace contrafuse::ISA {
namespace {

template <class T>
void activate_as(const Activation& job, int threads) {
  constexpr Size kTask = 1 << 16;
  const Size count = job.x.rows * job.x.columns;
  parallel_for(threads, ceil_div(count, kTask), [&](Size task) {
    const T* const from = row_of<T>(job.x) + task * kTask;
    T* const to = row_of<T>(job.out) + task * kTask;
    const Size n = min(kTask, count - task * kTask);
    const Vec linear = splat(job.linear), cubic = splat(job.cubic);
    for (Size i = 0; i < n; i += kLanes) {
      const Vec x = load(from + i, n - i);
      store(to + i, times_sigmoid(x, x * fma(x * cubic, x, linear)), n - i);
    }
  });
}

}  // namespace

void activate(const Activation& job, int threads) {
  (job.x.dtype == Dtype::bfloat16 ? activate_as<bf16> : activate_as<float>)(job, threads);
}

}  // namespace contrafuse::ISA
