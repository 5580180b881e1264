// contrafuse._cpu: binds each op to its arrays, and runs it on the kernels of one instruction set.

#include <functional>
#include <memory>
#include <stdexcept>
#include <vector>

#include "arrays.h"

namespace contrafuse {
namespace {

struct Kernels {
  const char* name;
  bool (*supported)();
  void (*project)(const Projection&, int);
  void (*attend)(const Attend&, int);
  void (*full_attention)(const FullAttention&, int);
  void (*activate)(const Activation&, int);
  void (*step)(const Step&, int);
  void (*checksum)(const Checksum&, int);
};

#define KERNELS(isa, condition)                                                             \
  {#isa, []() -> bool { return condition; }, isa::project, isa::attend, isa::full_attention, \
   isa::activate, isa::step, isa::checksum}
#define HAS __builtin_cpu_supports
#define HAS_AVX512 (HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))

const Kernels kKernels[] = {
#ifdef CONTRAFUSE_HAS_avx512bf16
    KERNELS(avx512bf16, HAS_AVX512 && HAS("avx512bf16") && HAS("avx512vnni")),
#endif
#ifdef CONTRAFUSE_HAS_avx512
    KERNELS(avx512, HAS_AVX512),
#endif
#ifdef CONTRAFUSE_HAS_avx2
    KERNELS(avx2, HAS("avx2") && HAS("fma")),
#endif
    KERNELS(portable, true),
};

const Kernels& kernels_named(std::string_view name) {
  for (const Kernels& kernels : kKernels)
    if (name == kernels.name && kernels.supported()) return kernels;
  fail("this processor cannot run '%s'; choose one of instruction_sets()", name.data());
}

using Run = std::function<void(int threads)>;

template <class... Values>
void parse(PyObject* arguments, const char* format, Values*... values) {
  if (!PyArg_ParseTuple(arguments, format, values...)) throw PythonError{};
}

Run bind_project(const Kernels& kernels, PyObject* arguments, Arrays& arrays) {
  const char* finish;
  PyObject *x, *norm, *triples, *out;
  int invariant;
  Projection job{};
  parse(arguments, "sOOfO!Op", &finish, &x, &norm, &job.norm.eps, &PyTuple_Type, &triples, &out, &invariant);
  job.invariant = invariant;
  const std::string_view name = finish;
  job.gelu = name == "gelu";
  job.finish = name == "add" ? Finish::add : job.gelu || name == "silu" ? Finish::gate : Finish::store;
  job.x = arrays.contiguous(x, 2);
  job.norm.weight = arrays.contiguous(norm, 1);
  job.out = arrays.contiguous(out, 2);

  std::vector<Linear> linears;
  const auto take = [&](Size i, int axes) { return arrays.contiguous(PyTuple_GetItem(triples, i), axes); };
  for (Size i = 0; i + 2 < PyTuple_Size(triples); i += 3)
    linears.push_back({take(i, 2), take(i + 1, 1), take(i + 2, 1)});
  REQUIRE(!linears.empty());
  const bool int8 = linears[0].scale.data;
  const Array& typed = int8 ? linears[0].scale : linears[0].weight;
  const Dtype dtype = typed.dtype;
  const Size tokens = job.x.rows, inputs = linears[0].weight.columns;
  REQUIRE(has_model_dtype(typed) && (!int8 || inputs <= kMostInt8Inputs));
  Size outputs = 0;
  for (const auto& [weight, bias, scale] : linears) {
    REQUIRE(is(weight, int8 ? Dtype::int8 : dtype, weight.rows, inputs));
    REQUIRE(is_or_absent(bias, dtype, 1, weight.rows) && (int8 ? is(scale, dtype, 1, weight.rows) : !scale.data));
    outputs += weight.rows;
  }
  if (job.finish == Finish::gate) {
    REQUIRE(linears.size() == 2 && linears[0].weight.rows == linears[1].weight.rows);
    outputs /= 2;
  }
  REQUIRE(is_or_absent(job.norm.weight, dtype, 1, inputs));
  REQUIRE(is(job.x, job.norm.weight.data ? Dtype::float32 : dtype, tokens, inputs));
  REQUIRE(is(job.out, Dtype::float32, tokens, outputs) ||
          (job.finish != Finish::add && is(job.out, dtype, tokens, outputs)));
  return [kernel = kernels.project, job, linears](int threads) {
    Projection complete = job;
    complete.linears = linears.data();
    kernel(complete, threads);
  };
}

Run bind_attend(const Kernels& kernels, PyObject* arguments, Arrays& arrays) {
  PyObject *qkv, *table, *rows, *indices, *cos, *sin, *keys, *values, *q_norm, *k_norm, *images, *gains, *out;
  PyObject *last, *order;
  Size window;
  float q_eps, k_eps, scale;
  int invariant;
  parse(arguments, "OOOOOOOOfOfOfOOOpOnO", &qkv, &table, &rows, &indices, &cos, &sin, &keys, &values, &scale,
        &q_norm, &q_eps, &k_norm, &k_eps, &images, &gains, &out, &invariant, &last, &window, &order);
  const auto take = [&](PyObject* object, int axes) { return arrays.contiguous(object, axes); };
  const Attend job{take(qkv, 2),
                   take(table, 2),
                   take(rows, 1),
                   take(indices, 1),
                   take(cos, 2),
                   take(sin, 2),
                   take(keys, 3),
                   take(values, 3),
                   take(out, 2),
                   {take(q_norm, 1), q_eps},
                   {take(k_norm, 1), k_eps},
                   scale,
                   bool(invariant),
                   take(images, 2),
                   take(gains, 2),
                   take(last, 1),
                   take(order, 1),
                   window};
  const Dtype dtype = job.keys.dtype;
  const Size tokens = job.qkv.rows, dim = job.keys.columns, kv_width = job.keys.layers * dim;
  REQUIRE(has_model_dtype(job.keys) && dim % 2 == 0);
  REQUIRE(is(job.values, dtype, job.keys.rows, dim) && job.values.layers == job.keys.layers);
  REQUIRE(is(job.out, dtype, tokens, job.out.columns) && job.out.columns % kv_width == 0);
  REQUIRE(is(job.qkv, dtype, tokens, job.out.columns + 2 * kv_width));
  REQUIRE(job.table.data && job.table.dtype == Dtype::int32);
  REQUIRE(is(job.rows, Dtype::int32, 1, tokens) && is(job.indices, Dtype::int32, 1, tokens));
  REQUIRE(is(job.cos, Dtype::float32, tokens, dim / 2) && is(job.sin, Dtype::float32, tokens, dim / 2));
  REQUIRE(is_or_absent(job.q_norm.weight, dtype, 1, dim) && is_or_absent(job.k_norm.weight, dtype, 1, dim));
  REQUIRE(is_or_absent(job.last, Dtype::int32, 1, tokens) && is_or_absent(job.order, Dtype::int32, 1, dim));
  REQUIRE(job.window >= 0);
  REQUIRE(!job.gains.data || (is(job.gains, Dtype::float32, tokens, 2) &&
                              is(job.images, Dtype::int32, job.table.rows, job.table.columns)));
  return [kernel = kernels.attend, job](int threads) { kernel(job, threads); };
}

Run bind_full_attention(const Kernels& kernels, PyObject* arguments, Arrays& arrays) {
  PyObject *q, *k, *v, *out;
  float scale;
  parse(arguments, "OOOfO", &q, &k, &v, &scale, &out);
  const FullAttention job{arrays.strided(q, 4), arrays.strided(k, 4), arrays.strided(v, 4),
                          arrays.strided(out, 4), scale};
  const auto matches_q = [&](const Array& x, Size tokens) {
    return is(x, job.q.dtype, tokens, job.q.columns) && x.batches == job.q.batches &&
           x.layers == job.q.layers;
  };
  REQUIRE(has_model_dtype(job.q) && job.q.batches && job.q.layers && job.q.rows && job.q.columns &&
          job.k.rows);
  REQUIRE(matches_q(job.k, job.k.rows) && matches_q(job.v, job.k.rows) && matches_q(job.out, job.q.rows));
  return [kernel = kernels.full_attention, job](int threads) { kernel(job, threads); };
}

Run bind_activate(const Kernels& kernels, PyObject* arguments, Arrays& arrays) {
  PyObject *x, *out;
  float linear, cubic;
  parse(arguments, "OffO", &x, &linear, &cubic, &out);
  const Activation job{arrays.contiguous(x, 2), arrays.contiguous(out, 2), linear, cubic};
  REQUIRE(has_model_dtype(job.x) && is(job.out, job.x.dtype, job.x.rows, job.x.columns));
  return [kernel = kernels.activate, job](int threads) { kernel(job, threads); };
}

Run bind_step(const Kernels& kernels, PyObject* arguments, Arrays& arrays) {
  PyObject *main, *others, *table, *states, *head, *head_bias, *head_scale, *norm, *scores, *record;
  Size layers_at;
  float eps;
  parse(arguments, "OOOnOOOOOfOO", &main, &others, &table, &layers_at, &states, &head, &head_bias, &head_scale,
        &norm, &eps, &scores, &record);
  const Step job{arrays.strided(main, 2),
                 arrays.strided(others, 2),
                 arrays.contiguous(table, 2),
                 layers_at,
                 arrays.strided(states, 3),
                 arrays.contiguous(head, 2),
                 arrays.contiguous(head_bias, 1),
                 arrays.contiguous(head_scale, 1),
                 {arrays.contiguous(norm, 1), eps},
                 arrays.contiguous(scores, 2),
                 arrays.contiguous(record, 2)};
  const Size rows = job.table.rows, vocabulary = job.main.columns, hidden = job.states.columns;
  REQUIRE(vocabulary > 0 && vocabulary <= 1 << 24);  // the record holds ids as float32
  REQUIRE(is_float(job.main, vocabulary) && (!job.others.rows || is_float(job.others, vocabulary)));
  REQUIRE(is(job.table, Dtype::float32, rows, job.table.columns));
  REQUIRE(kRuleColumns <= layers_at && layers_at <= job.table.columns);
  REQUIRE(!job.states.data || is_float(job.states, job.head.data ? job.head.columns : vocabulary));
  if (job.head_scale.data)
    REQUIRE(is(job.head, Dtype::int8, vocabulary, hidden) && is_float(job.head_scale, vocabulary));
  else
    REQUIRE(!job.head.data || (is_float(job.head, hidden) && job.head.rows == vocabulary));
  REQUIRE(!job.head_bias.data || is_float(job.head_bias, vocabulary));
  REQUIRE(!job.norm.weight.data || is_float(job.norm.weight, hidden));
  REQUIRE(is_or_absent(job.scores, Dtype::float32, rows, vocabulary) &&
          is(job.record, Dtype::float32, rows, kRecordColumns));
  return [kernel = kernels.step, job](int threads) { kernel(job, threads); };
}

// The caller keeps the regions alive. They come as addresses, since torch never again resizes a tensor that
// has lent out a buffer.
Run bind_checksum(const Kernels& kernels, PyObject* arguments, Arrays& arrays) {
  PyObject *pairs, *keys, *out;
  parse(arguments, "O!OO", &PyList_Type, &pairs, &keys, &out);
  std::vector<Region> regions;
  for (Size i = 0; i < PyList_Size(pairs); ++i) {
    unsigned long long address;
    Size bytes;
    parse(PyList_GetItem(pairs, i), "Kn", &address, &bytes);
    REQUIRE(bytes >= 0 && (address || !bytes));
    regions.push_back({reinterpret_cast<const char*>(address), bytes});
  }
  const Checksum job{nullptr, Size(regions.size()), arrays.contiguous(keys, 1), arrays.contiguous(out, 1)};
  REQUIRE(is(job.keys, Dtype::int32, 1, kChecksumKeys) && is(job.out, Dtype::int64, 1, job.count));
  return [kernel = kernels.checksum, job, regions](int threads) {
    Checksum complete = job;
    complete.regions = regions.data();
    kernel(complete, threads);
  };
}

// Turns a C++ exception into a Python one.
template <class Body>
PyObject* guarded(const Body& body) {
  try {
    return body();
  } catch (const PythonError&) {
  } catch (const std::invalid_argument& error) {
    PyErr_Format(PyExc_ValueError, "%s", error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  }
  return nullptr;
}

// What a launch holds. It is made and destroyed under the GIL.
struct Bound {
  Run run;
  PyObject* count_threads = nullptr;
  Arrays arrays;
  ~Bound() { Py_XDECREF(count_threads); }
};

Bound* bound_of(PyObject* capsule) { return static_cast<Bound*>(PyCapsule_GetPointer(capsule, nullptr)); }

PyObject* launch(PyObject* capsule, PyObject*) {
  const Bound& bound = *bound_of(capsule);
  PyObject* const counted = PyObject_CallNoArgs(bound.count_threads);
  if (!counted) return nullptr;
  const long threads = PyLong_AsLong(counted);
  Py_DECREF(counted);
  if (threads == -1 && PyErr_Occurred()) return nullptr;

  // Not a destructor: at shutdown, taking the GIL back ends a daemon thread by unwinding through this frame.
  std::exception_ptr error;
  PyThreadState* const state = PyEval_SaveThread();
  try {
    if (threads < 1 || threads > 4096) fail("%ld threads were asked for; give from 1 to 4096", threads);
    bound.run(threads);
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  PyEval_RestoreThread(state);
  if (error) return guarded([&]() -> PyObject* { std::rethrow_exception(error); });
  Py_RETURN_NONE;
}

PyMethodDef launch_method = {"launch", launch, METH_NOARGS, "Runs the bound op."};

PyObject* bind(PyObject*, PyObject* arguments) {
  return guarded([&]() -> PyObject* {
    const char *op, *instruction_set;
    PyObject *count_threads, *operands;
    parse(arguments, "ssOO!", &op, &instruction_set, &count_threads, &PyTuple_Type, &operands);
    const std::string_view name = op;
    const auto binder = name == "project"          ? bind_project
                        : name == "attend"         ? bind_attend
                        : name == "full_attention" ? bind_full_attention
                        : name == "activate"       ? bind_activate
                        : name == "step"           ? bind_step
                        : name == "checksum"       ? bind_checksum
                                                   : nullptr;
    if (!binder)
      fail("there is no op '%s'; give project, attend, full_attention, activate, step or checksum", op);

    auto bound = std::make_unique<Bound>();
    bound->run = binder(kernels_named(instruction_set), operands, bound->arrays);
    bound->count_threads = Py_NewRef(count_threads);
    PyObject* const capsule =
        PyCapsule_New(bound.get(), nullptr, [](PyObject* self) { delete bound_of(self); });
    if (!capsule) return nullptr;
    bound.release();
    PyObject* const function = PyCFunction_New(&launch_method, capsule);
    Py_DECREF(capsule);
    return function;
  });
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  PyObject* names = PyList_New(0);
  for (const Kernels& kernels : kKernels) {
    if (!names || !kernels.supported()) continue;
    PyObject* const name = PyUnicode_FromString(kernels.name);
    if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
    Py_XDECREF(name);
  }
  return names;
}

PyMethodDef methods[] = {
    {"bind", bind, METH_VARARGS, "Checks an op's operands and returns its launch."},
    {"instruction_sets", instruction_sets, METH_NOARGS, "Those that this processor can run, best first."},
    {},
};

PyModuleDef module = {
    PyModuleDef_HEAD_INIT, "contrafuse._cpu", "The native CPU ops.", 0, methods, {}, {}, {}, {}};

}  // namespace
}  // namespace contrafuse

PyMODINIT_FUNC PyInit__cpu() { return PyModuleDef_Init(&contrafuse::module); }
