// What the module hands to the kernels. Sizes and pointers have been checked; the contents have not.
//
// Kernel sources are compiled once per instruction set, and the linker keeps one copy of any inline
// function that they share: possibly one that this processor cannot run. So this header holds plain data
// and declarations only, kernels use no standard-library templates, and their headers have internal linkage.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace contrafuse {

using Size = ptrdiff_t;

enum class Dtype { float32, bfloat16, float16, int8, int32, int64 };

// Four axes, of which leading ones may have been added. Strides count elements, and the last is 1.
// An absent array has no `data`.
struct Array {
  void* data;
  Dtype dtype;
  Size batches, layers, rows, columns;
  Size batch_stride, layer_stride, row_stride;
};

struct Norm {
  Array weight;
  float eps;
};

struct Linear {
  Array weight, bias;
  Array scale;  // of each row of an int8 weight
};

constexpr Size kMostInt8Inputs = 1 << 20;

enum class Finish { store, add, gate };

// The linears of norm(x), or of x if there is no norm: side by side, or as activation(first) · second.
struct Projection {
  Finish finish;
  Array x;
  Norm norm;
  const Linear* linears;
  Array out;
  bool invariant;  // A token's bits must not depend on the other tokens.
  bool gelu;       // The activation is GELU's tanh form, and not SiLU.
};

struct Attend {
  Array qkv, table, rows, indices, cos, sin, keys, values, out;
  Norm q_norm, k_norm;
  float scale;
  bool invariant;
  Array images, gains;  // absent without an edit
  Array last, order;    // absent for causal attention, and for channels in their own order
  Size window;          // 0 for none
};

// Each is [batch, heads, tokens, head_dim].
struct FullAttention {
  Array q, k, v, out;
  float scale;
};

struct Activation {
  Array x, out;
  float linear, cubic;
};

constexpr Size kRuleColumns = 17, kRecordColumns = 7;

struct Step {
  Array main, others, table;
  Size layers_at;
  Array states, head, head_bias, head_scale;
  Norm norm;
  Array scores, record;
};

constexpr Size kChecksumKeys = 1024;

struct Region {
  const char* data;
  Size bytes;
};

struct Checksum {
  const Region* regions;
  Size count;
  Array keys, out;
};

// Raises ValueError.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

// A stack of cache-aligned buffers for each thread, which are kept for the next launch.
void* push_scratch(Size bytes);
void pop_scratch();

// Calls body(context, i) for each i below `tasks`; a free thread takes the next one.
void run_tasks(int threads, Size tasks, void (*body)(const void*, Size), const void* context);

#define CONTRAFUSE_DECLARE_KERNELS(isa)                   \
  namespace isa {                                         \
  void project(const Projection&, int threads);           \
  void attend(const Attend&, int threads);                \
  void full_attention(const FullAttention&, int threads); \
  void activate(const Activation&, int threads);          \
  void step(const Step&, int threads);                    \
  void checksum(const Checksum&, int threads);            \
  }

CONTRAFUSE_DECLARE_KERNELS(avx512bf16)
CONTRAFUSE_DECLARE_KERNELS(avx512)
CONTRAFUSE_DECLARE_KERNELS(avx2)
CONTRAFUSE_DECLARE_KERNELS(portable)

}  // namespace contrafuse
