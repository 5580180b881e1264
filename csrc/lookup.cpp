// out = table[the bits of x]. bfloat16 has so few values that any activation is a table.

#include "team.h"

namespace contrafuse::ISA {

void lookup(const Lookup& job, int threads) {
  constexpr Size kTask = 1 << 16;
  const Size count = job.x.rows * job.x.columns;
  const uint16_t* const table = static_cast<const uint16_t*>(job.table.data);
  const uint16_t* const x = static_cast<const uint16_t*>(job.x.data);
  uint16_t* const out = static_cast<uint16_t*>(job.out.data);
  parallel_for(threads, ceil_div(count, kTask), [=](Size task) {
    const Size end = min(count, (task + 1) * kTask);
    UNROLLED_FOR (Size i = task * kTask; i < end; ++i) out[i] = table[x[i]];
  });
}

}  // namespace contrafuse::ISA
