// The border with Python: checked views of NumPy arrays, and calls without the GIL.

#pragma once

#include <nanobind/nanobind.h>

#include <functional>
#include <vector>

#include "matrix.h"

namespace splitstep {

namespace nb = nanobind;

// Loads NumPy's C interface. Call it once, before anything else here.
void ImportNumpy();

// The arrays of one call, which it keeps alive. It must be used, and destroyed, with the GIL held.
class Arrays {
 public:
  // Any array of plain data. One that is not contiguous and aligned is copied.
  Matrix Input(nb::handle array);
  // Like `Input`, but rows have as many axes as those of the NumPy array `like`, and all earlier axes count
  // them. An array whose rows are contiguous is not copied, however far apart they lie.
  StridedRows InputRows(nb::handle array, nb::handle like);
  // A NumPy array of plain data that is contiguous, aligned and writable. Anything else throws.
  Matrix Output(nb::handle array);
  // A copy of a vector of integers. Python sees an IndexError unless each is at least 0 and below `rows`.
  Ids RowIds(nb::handle array, int64_t rows);

  // Throws unless two NumPy arrays have one dtype. `Matrix` does not tell the rarer ones apart.
  static void RequireSameDtype(nb::handle a, nb::handle b);

 private:
  std::vector<nb::object> held_;
};

// Calls `function` with the GIL released.
void WithoutGil(const std::function<void()>& function);

}  // namespace splitstep
