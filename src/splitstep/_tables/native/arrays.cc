#include "arrays.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>
#include <unistd.h>

#include <algorithm>
#include <exception>
#include <string>
#include <string_view>

namespace splitstep {
namespace {

PyArrayObject* AsArray(nb::handle object) {
  if (!PyArray_Check(object.ptr())) throw nb::type_error("Expected a NumPy array.");
  return reinterpret_cast<PyArrayObject*>(object.ptr());
}

Dtype DtypeOf(PyArrayObject* array) {
  const int type = PyArray_TYPE(array);
  const auto bytes = PyArray_ITEMSIZE(array);
  if (type == NPY_FLOAT) return Dtype::kFloat32;
  if (type == NPY_DOUBLE) return Dtype::kFloat64;
  if (type == NPY_HALF) return Dtype::kFloat16;
  if (PyTypeNum_ISSIGNED(type) && bytes >= 4) return bytes == 4 ? Dtype::kInt32 : Dtype::kInt64;
  if (PyTypeNum_ISUNSIGNED(type) && bytes == 4) return Dtype::kUint32;
  const std::string_view name = PyArray_DESCR(array)->typeobj->tp_name;
  return name == "ml_dtypes.bfloat16" && bytes == 2 ? Dtype::kBfloat16 : Dtype::kOther;
}

Matrix View(PyArrayObject* array) {
  if (PyDataType_REFCHK(PyArray_DESCR(array))) throw nb::type_error("Expected an array of plain data.");
  Matrix matrix{PyArray_BYTES(array), 1, 1, PyArray_ITEMSIZE(array), DtypeOf(array)};
  for (int axis = 0; axis < PyArray_NDIM(array); ++axis) {
    (axis == 0 ? matrix.rows : matrix.width) *= PyArray_DIM(array, axis);
  }
  return matrix;
}

nb::object Converted(nb::handle object, int flags) {
  PyObject* array = PyArray_CheckFromAny(object.ptr(), nullptr, 0, 0, flags, nullptr);
  if (!array) throw nb::python_error();
  return nb::steal(array);
}

}  // namespace

void ImportNumpy() {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
}

Matrix Arrays::Input(nb::handle array) {
  const bool ready = PyArray_Check(array.ptr()) && PyArray_ISCARRAY_RO(AsArray(array));
  held_.push_back(ready ? nb::borrow(array) : Converted(array, NPY_ARRAY_CARRAY_RO | NPY_ARRAY_NOTSWAPPED));
  return View(AsArray(held_.back()));
}

StridedRows Arrays::InputRows(nb::handle array, nb::handle like) {
  held_.push_back(Converted(array, NPY_ARRAY_ALIGNED | NPY_ARRAY_NOTSWAPPED));
  PyArrayObject* given = AsArray(held_.back());
  const int axes = PyArray_NDIM(given);
  const int leading = std::min(axes, std::max(1, axes - PyArray_NDIM(AsArray(like)) + 1));
  StridedRows result{{}, 1, View(given).dtype};
  bool contiguous = true;
  for (int axis = axes - 1; axis >= leading; --axis) {
    const int64_t size = PyArray_DIM(given, axis);
    contiguous &= size == 1 || PyArray_STRIDE(given, axis) == result.width * PyArray_ITEMSIZE(given);
    result.width *= size;
  }
  if (!contiguous) {
    Input(reinterpret_cast<PyObject*>(given));
    given = AsArray(held_.back());
  }
  result.rows = {PyArray_BYTES(given)};
  for (int axis = 0; axis < leading; ++axis) {
    const int64_t size = PyArray_DIM(given, axis), stride = PyArray_STRIDE(given, axis);
    std::vector<const char*> inner(result.rows.size() * size);
    for (size_t outer = 0; outer < result.rows.size(); ++outer) {
      for (int64_t i = 0; i < size; ++i) inner[outer * size + i] = result.rows[outer] + i * stride;
    }
    result.rows = std::move(inner);
  }
  return result;
}

Matrix Arrays::Output(nb::handle array) {
  Require(PyArray_ISCARRAY(AsArray(array)),
          "An array that is written must be contiguous, aligned and writable.");
  held_.push_back(nb::borrow(array));
  return View(AsArray(array));
}

Ids Arrays::RowIds(nb::handle array, int64_t rows) {
  const Matrix given = Input(array);
  if (given.dtype != Dtype::kInt32 && given.dtype != Dtype::kInt64) {
    throw nb::type_error("Ids must be int32 or int64.");
  }
  Require(PyArray_NDIM(AsArray(held_.back())) == 1, "Ids must be a vector.");
  Ids ids = given.dtype == Dtype::kInt32 ? Ids(given.As<int32_t>(), given.As<int32_t>() + given.rows)
                                         : Ids(given.As<int64_t>(), given.As<int64_t>() + given.rows);
  const auto outside = std::find_if(ids.begin(), ids.end(), [=](int64_t id) { return id < 0 || id >= rows; });
  if (outside != ids.end()) {
    throw std::out_of_range("The id " + std::to_string(*outside) + " is not one of " + std::to_string(rows) +
                            " rows.");
  }
  return ids;
}

void Arrays::RequireSameDtype(nb::handle a, nb::handle b) {
  Require(PyArray_EquivTypes(PyArray_DESCR(AsArray(a)), PyArray_DESCR(AsArray(b))),
          "The rows differ from the table in dtype.");
}

void WithoutGil(const std::function<void()>& function) {
  PyThreadState* state = PyEval_SaveThread();
  std::exception_ptr error;
  try {
    function();
  } catch (...) {
    error = std::current_exception();
  }
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    // An interpreter that is exiting ends its daemon threads here, by unwinding, which would abort the
    // process.
    while (true) pause();
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace splitstep
