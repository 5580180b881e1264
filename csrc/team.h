// How kernels share out work and get scratch memory.
#pragma once

#include "jobs.h"

#ifdef __SANITIZE_ADDRESS__  // instrumenting unrolled tiles takes minutes
#define INLINED
#define UNROLLED_FOR for
#else
#define INLINED __attribute__((always_inline))
#define UNROLLED_FOR _Pragma("GCC unroll 32") for
#endif
#define ROLLED_FOR _Pragma("GCC unroll 1") for
#define ALWAYS_INLINE inline INLINED
#define NEVER_INLINE __attribute__((noinline))

namespace contrafuse::ISA {
namespace {

constexpr Size kLine = 64;

constexpr Size min(Size a, Size b) { return a < b ? a : b; }
constexpr Size max(Size a, Size b) { return a > b ? a : b; }
constexpr Size ceil_div(Size a, Size b) { return (a + b - 1) / b; }
constexpr Size round_up(Size a, Size b) { return ceil_div(a, b) * b; }

// The size that cuts `total` into as few parts of at most `most` as possible, and evenly.
constexpr Size even_part(Size total, Size most) { return ceil_div(total, ceil_div(total, most)); }

// Uninitialised, and valid until the end of the scope.
template <class T>
class Scratch {
 public:
  explicit Scratch(Size count) : data_(static_cast<T*>(push_scratch(count * sizeof(T)))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { pop_scratch(); }
  operator T*() const { return data_; }

 private:
  T* data_;
};

template <class Body>
void parallel_for(int threads, Size tasks, const Body& body) {
  run_tasks(
      threads, tasks, [](const void* context, Size i) { (*static_cast<const Body*>(context))(i); }, &body);
}

// Waking the team costs about as much as a pass over this many values.
constexpr int threads_for(Size values, int threads) { return values < 16384 ? 1 : threads; }

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls body(Constant<n>) for an n from 1 to Most, so that arrays of that size can live in registers.
template <int Most, class Body>
ALWAYS_INLINE void with_constant(Size n, const Body& body) {
  if constexpr (Most > 1)
    if (n < Most) return with_constant<Most - 1>(n, body);
  body(Constant<Most>{});
}

}  // namespace
}  // namespace contrafuse::ISA
