#include "edit/hoisting.hpp"

#include <algorithm>
#include <boost/unordered/unordered_flat_set.hpp>

#include "analysis/order.hpp"

namespace regraft::impl {
namespace {

bool is_given(const Operator& op) { return op.role == Role::param || op.role == Role::input; }

bool only_computes(const Operator& op) {
  return op.removable() && !op.traits.async && !op.traits.waits && !op.traits.collective;
}

}  // namespace

std::vector<NodeId> nodes_to_hoist(const Graph& graph, NodeId source, NodeId reader,
                                   WorkLimit& work_limit) {
  if (graph.in_backward(source) != graph.in_backward(reader)) return {};
  boost::unordered_flat_set<NodeId> found{source};
  std::vector<NodeId> pending{source};
  NodeId last_given;
  while (!pending.empty()) {
    const NodeId node = pending.back();
    pending.pop_back();
    work_limit.spend(1);
    const Operator& op = graph.op(node);
    if (node == reader || !(only_computes(op) || is_given(op))) return {};
    if (is_given(op) && (!last_given || graph.precedes(last_given, node))) last_given = node;
    for (const UseId use : graph.operands(node)) {
      const NodeId next = graph.definition(graph.value(use));
      if (!graph.precedes(next, reader) && found.insert(next).second) pending.push_back(next);
    }
  }
  // The caller gives inputs and parameters by position, so none may pass another.
  for (const NodeId node : between(graph, reader, last_given ? last_given : reader)) {
    work_limit.spend(1);
    if (is_given(graph.op(node))) found.insert(node);
  }
  std::vector<NodeId> nodes(found.begin(), found.end());
  std::ranges::sort(nodes, [&graph](NodeId a, NodeId b) { return graph.precedes(a, b); });
  return nodes;
}

}  // namespace regraft::impl
