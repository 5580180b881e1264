// The checksums of regions of memory, as engine/ops/torch_checksum.py defines them.
//
// A task is some adjacent blocks of one region. They are dealt into a few runs that are read in step, since
// memory serves several streams faster than one, and the runs share each load of the keys.

#include "simd.h"

namespace contrafuse::ISA {
namespace {

constexpr Size kBlockBytes = 4 * kChecksumKeys, kTaskBlocks = 256;
constexpr int kRuns = 4;
constexpr Size kPrefetchBytes = 1024;

using Longs = uint64_t __attribute__((vector_size(4 * kLanes)));

// The product of the signed low halves of each lane.
ALWAYS_INLINE Longs times_low(Longs a, Longs b) {
#if defined(__AVX512BW__)
  return Longs(_mm512_maskz_mul_epi32(0xFF, __m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Longs(_mm256_mul_epi32(__m256i(a), __m256i(b)));
#else
  const auto lane = [&](int i) INLINED { return uint64_t(int64_t(int32_t(a[i])) * int32_t(b[i])); };
  return Longs{lane(0), lane(1)};
#endif
}

ALWAYS_INLINE uint64_t scramble(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

// What Count whole blocks add to the checksum. The first lies at `data` and has the number `block` in its
// region, and each next one is `run` blocks further.
template <int Count>
uint64_t add_blocks(const char* data, Size block, Size run, const char* keys) {
  Longs totals[Count] = {};
  ROLLED_FOR (Size line = 0; line < kBlockBytes; line += kLine) {
    UNROLLED_FOR (int r = 0; r < Count; ++r) prefetch(data + r * run * kBlockBytes + line, kPrefetchBytes);
    UNROLLED_FOR (Size part = 0; part < kLine; part += sizeof(Longs)) {
      Longs key, words;
      memcpy(&key, keys + line + part, sizeof key);
      UNROLLED_FOR (int r = 0; r < Count; ++r) {
        memcpy(&words, data + r * run * kBlockBytes + line + part, sizeof words);
        totals[r] += times_low(words, key) + times_low(words >> 32, key >> 32);
      }
    }
  }
  uint64_t checksum = 0;
  UNROLLED_FOR (int r = 0; r < Count; ++r) {
    uint64_t total = uint64_t(block + r * run + 1) * 0x9E3779B97F4A7C15;
    for (int lane = 0; lane < kLanes / 2; ++lane) total += totals[r][lane];
    checksum += scramble(total);
  }
  return checksum;
}

struct Task {
  Size region, block;
  const char* data;
  Size bytes;
  uint64_t checksum;
};

uint64_t add_task(const Task& task, const char* keys) {
  const Size whole = task.bytes / kBlockBytes, run = whole / kRuns;
  uint64_t checksum = 0;
  for (Size i = 0; i < run; ++i)
    checksum += add_blocks<kRuns>(task.data + i * kBlockBytes, task.block + i, run, keys);
  for (Size i = run * kRuns; i < whole; ++i)
    checksum += add_blocks<1>(task.data + i * kBlockBytes, task.block + i, 0, keys);
  if (const Size rest = task.bytes % kBlockBytes) {
    char padded[kBlockBytes] = {};
    memcpy(padded, task.data + whole * kBlockBytes, rest);
    checksum += add_blocks<1>(padded, task.block + whole, 0, keys);
  }
  return checksum;
}

}  // namespace

void checksum(const Checksum& job, int threads) {
  constexpr Size task_bytes = kTaskBlocks * kBlockBytes;
  Size count = 0, total = 0;
  for (Size i = 0; i < job.count; ++i) {
    count += ceil_div(job.regions[i].bytes, task_bytes);
    total += job.regions[i].bytes;
  }
  Scratch<Task> tasks(count);
  Task* next = tasks;
  for (Size i = 0; i < job.count; ++i) {
    const auto [data, bytes] = job.regions[i];
    for (Size at = 0; at < bytes; at += task_bytes)
      *next++ = {i, at / kBlockBytes, data + at, min(task_bytes, bytes - at), 0};
  }
  parallel_for(threads_for(total / 4, threads), count,
               [&](Size i) { tasks[i].checksum = add_task(tasks[i], row_of<char>(job.keys)); });

  uint64_t* const out = row_of<uint64_t>(job.out);
  memset(out, 0, job.count * sizeof *out);
  for (const Task* task = tasks; task < tasks + count; ++task) out[task->region] += task->checksum;
}

}  // namespace contrafuse::ISA
