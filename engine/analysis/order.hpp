// Which nodes must keep their order.
#pragma once

#include <span>
#include <string>

#include "analysis/alias_analysis.hpp"
#include "ir/graph.hpp"

namespace regraft::impl {

/// The class of effects that opaque operators belong to, besides every other class.
inline constexpr std::string_view kOpaqueEffect = "opaque";

/// Whether the operator has an effect outside the classes in `ignored`.
bool has_effects(const Operator& op, std::span<const std::string> ignored);

/// Whether one operator changes hidden state that the other changes or reads.
bool effects_conflict(const Operator& a, const Operator& b, std::span<const std::string> ignored);

/// Whether one node writes or frees storage that the other touches.
bool storage_conflicts(const Graph& graph, AliasAnalysis& aliasing, NodeId a, NodeId b);

struct Dependence {
  bool holds;
  /// The work that it took to find out.
  std::size_t steps;
};

/// Whether a chain of uses leads from `source` to `node`.
Dependence dependence(const Graph& graph, NodeId node, NodeId source);

/// Whether all ranks are sure to agree on the value's size: it follows from parameters alone, or
/// is that of a gradient or of a collective's operand or result.
bool sized_alike_on_all_ranks(const Graph& graph, ValueId value);

/// The nodes strictly between two nodes, which may be given in either order.
inline auto between(const Graph& graph, NodeId a, NodeId b) {
  using Nodes = decltype(graph.nodes());
  if (graph.precedes(b, a)) std::swap(a, b);
  return std::ranges::subrange(Nodes(graph, a == b ? b : graph.next(a)).begin(),
                               Nodes(graph, b).begin());
}

}  // namespace regraft::impl
