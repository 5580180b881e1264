// Takes Python buffers as arrays, and holds them so that their memory outlives a launch.
//
// The Python side has explained any mistake by now. These checks are what makes the module safe by itself.
// The one exception is the checksum, which is given addresses.
#pragma once

#include <Python.h>

#include <deque>
#include <string_view>

#include "jobs.h"

namespace contrafuse {

// A Python exception is already set.
struct PythonError {};

#define REQUIRE(condition) \
  ((condition) ? void() : fail("the arrays break the op's contract; %s must hold", #condition))

class Arrays {
 public:
  Arrays() = default;
  Arrays(const Arrays&) = delete;
  ~Arrays() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
  }

  // None gives an absent array. Formats are NumPy's, with int16 standing for bfloat16.
  Array strided(PyObject* object, int axes) {
    if (object == Py_None) return {};
    Py_buffer& view = views_.emplace_back();
    if (PyObject_GetBuffer(object, &view, PyBUF_RECORDS) < 0) throw PythonError{};
    REQUIRE(view.ndim == axes && view.strides && view.format);
    const Dtype dtype = dtype_of(view.format);
    Size sizes[4] = {1, 1, 1, 1}, strides[4] = {};
    for (int i = 0; i < axes; ++i) {
      sizes[4 - axes + i] = view.shape[i];
      if (view.shape[i] < 2 || !view.len) continue;
      REQUIRE(view.strides[i] % view.itemsize == 0);
      strides[4 - axes + i] = view.strides[i] / view.itemsize;
    }
    REQUIRE(reinterpret_cast<uintptr_t>(view.buf) % view.itemsize == 0);
    REQUIRE(strides[3] == 1 || sizes[3] < 2 || !view.len);
    REQUIRE(sizes[0] <= INT32_MAX && sizes[1] <= INT32_MAX && sizes[2] <= INT32_MAX && sizes[3] <= INT32_MAX);
    return {view.buf, dtype, sizes[0], sizes[1], sizes[2], sizes[3], strides[0], strides[1], strides[2]};
  }

  Array contiguous(PyObject* object, int axes) {
    const Array array = strided(object, axes);
    if (object != Py_None) REQUIRE(views_.back().len && PyBuffer_IsContiguous(&views_.back(), 'C'));
    return array;
  }

 private:
  static Dtype dtype_of(std::string_view format) {
    if (format == "f") return Dtype::float32;
    if (format == "h") return Dtype::bfloat16;
    if (format == "e") return Dtype::float16;
    if (format == "b") return Dtype::int8;
    if (format == "q" || (format == "l" && sizeof(long) == 8)) return Dtype::int64;
    REQUIRE(format == "i");
    return Dtype::int32;
  }

  std::deque<Py_buffer> views_;
};

inline bool is(const Array& array, Dtype dtype, Size rows, Size columns) {
  return array.data && array.dtype == dtype && array.rows == rows && array.columns == columns;
}

inline bool is_or_absent(const Array& array, Dtype dtype, Size rows, Size columns) {
  return !array.data || is(array, dtype, rows, columns);
}

inline bool is_float(const Array& array, Size columns) {
  const bool integer = array.dtype == Dtype::int8 || array.dtype == Dtype::int32 || array.dtype == Dtype::int64;
  return array.data && !integer && array.columns == columns;
}

inline bool has_model_dtype(const Array& array) {
  return array.data && (array.dtype == Dtype::float32 || array.dtype == Dtype::bfloat16);
}

}  // namespace contrafuse
