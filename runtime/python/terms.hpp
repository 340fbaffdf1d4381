// The engine's data as the classes of regraft._ir.terms.
#pragma once

#include <pybind11/pybind11.h>

#include "ir/graph.hpp"

namespace regraft::impl::python {

/// Unknown becomes `...`.
pybind11::object to_python(const Graph& graph, const Term& term);
pybind11::object node_to_python(const Graph& graph, NodeId node);

}  // namespace regraft::impl::python
