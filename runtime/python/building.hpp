// The builder of modules, for Python.
#pragma once

#include <pybind11/pybind11.h>

namespace regraft::impl::python {

void bind_building(pybind11::module_& module);

}  // namespace regraft::impl::python
