#include "analysis/stride_reach.hpp"

#include <algorithm>
#include <vector>

#include "ir/boost_graph.hpp"

namespace regraft::impl {

bool may_copy(const Operator& op) {
  const auto is_aliased = [](const Kind& result) { return !result.alias.empty(); };
  return !op.traits.view && !op.traits.async && !op.traits.waits &&
         std::ranges::any_of(op.results, is_aliased) && !op.mutates();
}

NodeId StrideReach::consumer(std::span<const UseId> uses) {
  if (graph_.strided_nodes() == 0 && graph_.mutating_nodes() == 0) return {};
  // Depth first, so that on success the stack is a path whose every node leads to the consumer.
  std::vector<std::pair<NodeId, UseId>> path;
  const auto enter = [&](NodeId node) -> NodeId {
    if (graph_.op(node).traits.strided || may_copy(graph_.op(node))) return node;
    const auto known = consumers_.find(node);
    if (known != consumers_.end() && !(known->second && graph_.erased(known->second))) {
      return known->second;
    }
    consumers_[node] = {};
    path.emplace_back(node, bgl::first_out(graph_, node));
    return {};
  };
  for (const UseId use : uses) {
    NodeId found = enter(graph_.user(use));
    while (!found && !path.empty()) {
      if (const UseId next = path.back().second) {
        path.back().second = bgl::next_out(graph_, next);
        found = enter(graph_.user(next));
      } else {
        path.pop_back();
      }
    }
    for (const auto& step : path) consumers_[step.first] = found;
    if (found) return found;
  }
  return {};
}

void StrideReach::connected(ValueId value) {
  if (consumers_.empty()) return;
  // Whatever leads to none has only users that lead to none, so the walk can stop at any other
  // node.
  std::vector<NodeId> pending{graph_.definition(value)};
  while (!pending.empty()) {
    const NodeId node = pending.back();
    pending.pop_back();
    const auto known = consumers_.find(node);
    if (known == consumers_.end() || known->second) continue;
    consumers_.erase(known);
    for (const UseId use : graph_.operands(node)) pending.push_back(source(use, graph_));
  }
}

}  // namespace regraft::impl
