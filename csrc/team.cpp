// Threads and their scratch memory. Compiled once, for the baseline instruction set.

#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <exception>
#include <memory>
#include <new>
#include <stdexcept>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "jobs.h"

namespace contrafuse {
namespace {

constexpr std::align_val_t kCacheLine{64};

#ifdef __SANITIZE_ADDRESS__
constexpr bool kReuseScratch = false;  // a larger buffer would hide an overrun
#else
constexpr bool kReuseScratch = true;
#endif

struct Buffer {
  struct Free {
    void operator()(void* data) const { operator delete(data, kCacheLine); }
  };
  std::unique_ptr<void, Free> data;
  Size bytes = 0;
};

thread_local struct {
  std::vector<Buffer> buffers;
  size_t depth = 0;
} scratch;

}  // namespace

void fail(const char* format, ...) {
  char message[256];
  va_list values;
  va_start(values, format);
  std::vsnprintf(message, sizeof message, format, values);
  va_end(values);
  throw std::invalid_argument(message);
}

void* push_scratch(Size bytes) {
  auto& [buffers, depth] = scratch;
  if (depth == buffers.size()) buffers.emplace_back();
  Buffer& buffer = buffers[depth];
  if (buffer.bytes < bytes || !kReuseScratch) {
    buffer.data.reset(operator new(bytes, kCacheLine));
    buffer.bytes = bytes;
  }
  ++depth;
  return buffer.data.get();
}

void pop_scratch() { --scratch.depth; }

void run_tasks([[maybe_unused]] int threads, Size tasks, void (*body)(const void*, Size),
               const void* context) {
#ifdef _OPENMP
  if (threads > 1 && tasks > 1) {
    std::atomic<Size> taken{0};
    std::exception_ptr error;
    // Always the whole team: libgomp ends the threads that a smaller one leaves out.
#pragma omp parallel num_threads(threads)
    try {
      const Size team = omp_get_num_threads();
      for (Size task = omp_get_thread_num(); task < tasks; task = tasks <= team ? tasks : team + taken++)
        body(context, task);
    } catch (...) {
#pragma omp critical(contrafuse_error)
      error = std::current_exception();
    }
    if (error) std::rethrow_exception(error);
    return;
  }
#endif
  for (Size task = 0; task < tasks; ++task) body(context, task);
}

}  // namespace contrafuse
