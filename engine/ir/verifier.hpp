// What makes a graph well formed. Every graph that is read, and every rewritten one, passes this.
#pragma once

#include <optional>
#include <string>

#include "ir/dialects.hpp"
#include "ir/graph.hpp"

namespace regraft::impl {

struct Violation {
  /// Absent where the fault lies with the graph as a whole.
  NodeId node;
  std::string message;
  /// The parameter whose argument is at fault, if one is.
  std::optional<std::size_t> parameter = {};
};

/// Checks that a constant's elements fill its type.
std::optional<Violation> verify_constant(const Graph& graph, NodeId node);

/// Checks a node's result types against its operator's signature.
std::optional<Violation> verify_results(const Graph& graph, NodeId node, const Dialects& dialects);

/// Checks a node's arguments and result types against its operator's signature.
std::optional<Violation> verify_signature(const Graph& graph, NodeId node,
                                          const Dialects& dialects);

/// Checks that a node's operands are defined before it, and that unfinished values go to a wait.
std::optional<Violation> verify_operands(const Graph& graph, NodeId node);

/// Checks that each gradient has the type of its target. Rules may break this between firings.
std::optional<Violation> verify_gradients(const Graph& graph);

/// The first fault of the graph, if it has one.
std::optional<Violation> verify(const Graph& graph, const Dialects& dialects);

}  // namespace regraft::impl
