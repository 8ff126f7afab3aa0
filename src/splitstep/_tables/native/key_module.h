// The keyed tables' part of the Python module.

#pragma once

#include <nanobind/nanobind.h>

namespace splitstep {

void BindKeys(nanobind::module_& module);

}  // namespace splitstep
