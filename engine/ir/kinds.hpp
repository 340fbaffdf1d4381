// Which terms fit the kinds in a signature, and which terms are types.
#pragma once

#include <optional>
#include <string>

#include "ir/dialects.hpp"
#include "ir/graph.hpp"

namespace regraft::impl {

/// Whether a value of `type` fits one item of `kind`.
bool type_fits(const Kind& kind, const Term& type);

/// Whether a literal, a value of `graph` or a list of these fits `kind`.
bool fits(const Kind& kind, const Term& argument, const Graph& graph, const Dialects& dialects);

/// Why `type` is not a well-formed type, if it is not.
std::optional<std::string> type_fault(const Term& type, const Dialects& dialects);

/// A dimension argument in its non-negative form, given the rank that it counts in. Any other
/// argument is returned as it is.
Term canonical_argument(const Graph& graph, NodeId node, std::size_t parameter, Term argument);

}  // namespace regraft::impl
