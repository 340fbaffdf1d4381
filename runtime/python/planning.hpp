// The engine's view of a whole step, for Python: profiles, footprints and memory statistics.
#pragma once

#include <pybind11/pybind11.h>

namespace regraft::impl::python {

void bind_planning(pybind11::module_& module);

}  // namespace regraft::impl::python
