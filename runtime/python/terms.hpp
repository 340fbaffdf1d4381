// The engine's data as the classes of regraft._ir.terms.
#pragma once

#include <pybind11/pybind11.h>

#include "edit/typing.hpp"
#include "ir/graph.hpp"

namespace regraft::impl::python {

void bind_terms(pybind11::module_& module);

/// Unknown becomes `...`.
pybind11::object to_python(const Graph& graph, const Term& term);
pybind11::object node_to_python(const Graph& graph, NodeId node);
/// Finds each value by its name. Raises TypeError for what is no term.
Term from_python(const Graph& graph, pybind11::handle given);

/// `ask(op, arguments)` gives the result types, None if it cannot tell, or a string with the reason
/// why the call is ill typed.
/// That is PyTorch's work, so PyTorch evaluates calls on constants too.
Oracle oracle_from(const pybind11::object& ask);

/// Takes code that is given a `Module`, and gives a list for each of its outputs, or None.
decltype(Oracle::evaluate) evaluator_from(const pybind11::object& run);

}  // namespace regraft::impl::python
